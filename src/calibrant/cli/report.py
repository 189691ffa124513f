"""`calibrant report`."""

from argparse import Namespace

from calibrant.cli.output import note
from calibrant.dashboards.figures import write_figures
from calibrant.dashboards.page import write_page
from calibrant.dashboards.report import build_report
from calibrant.errors import InputError
from calibrant.storage.store import Store


def report(arguments: Namespace) -> None:
    store = Store(arguments.store).open()
    path = arguments.out or store.root / "report.html"
    if path.suffix.lower() not in (".html", ".htm") or not path.parent.is_dir():
        raise InputError(f"cannot write {path}; give --out an .html file in a folder that exists")
    built = build_report(store, arguments.suite, not arguments.no_texts)
    write_page(path, built)
    print(path)
    if arguments.figures:
        note(f"Wrote {write_figures(arguments.figures, built)} files to {arguments.figures}")
