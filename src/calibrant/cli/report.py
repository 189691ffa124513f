"""`calibrant report`."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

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
    if (figures := arguments.figures) and figures.exists() and not figures.is_dir():
        raise InputError(f"{figures} is a file; give --figures a folder")
    built = build_report(store, arguments.suite, not arguments.no_texts)
    sources = [] if arguments.no_texts else [store.results]
    with _writing(path, "--out"):
        write_page(path, built, *sources)
    print(path)
    if figures:
        with _writing(figures, "--figures"):
            note(f"Wrote {write_figures(figures, built, *sources)} files to {figures}")


@contextmanager
def _writing(path: Path, flag: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path} ({error.strerror}); give {flag} another place") from error
