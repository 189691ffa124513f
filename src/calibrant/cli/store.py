"""The commands that read a store or look after it: `sql`, `report`, `suite`, `baseline` and `store ...`."""

import sys
from argparse import Namespace
from dataclasses import asdict
from typing import Any

from calibrant import api
from calibrant.cli.output import note, print_rows
from calibrant.errors import InputError, RunError, one_line
from calibrant.storage import housekeeping
from calibrant.storage.mlflow_mirror import mark_pending, mirror_pending
from calibrant.storage.results import compaction
from calibrant.storage.results.database import connect
from calibrant.storage.results.database_file import export_database, refresh_database
from calibrant.storage.results.monitor_results import mark_windows_pending, mirror_windows
from calibrant.storage.results.named_queries import answer, named_queries
from calibrant.storage.results.tables import create_tables
from calibrant.storage.runs.history import accept_baseline
from calibrant.storage.store import Store


def sql(arguments: Namespace) -> None:
    if arguments.list:
        print_rows([{"name": name, "shows": each.purpose} for name, each in named_queries().items()], arguments.format)
        return
    if not arguments.query:
        raise InputError("give a query, as in `calibrant sql 'FROM summary'`, or see `calibrant sql --list`")
    text = sys.stdin.read().strip() if arguments.query == "-" else arguments.query
    # Not through the API's DataFrame, which would turn decimals, lists and nulls into other things.
    if (table := answer(Store(arguments.store), text)).column_names:
        print_rows(table.to_pylist(), arguments.format, table.column_names)


def suite(arguments: Namespace) -> None:
    print(api.suite(arguments.run, store=arguments.store), end="")


def report(arguments: Namespace) -> None:
    # Here, because they import SciPy, which a query should not wait for.
    from calibrant.dashboards.figures import check_folder, write_figures
    from calibrant.dashboards.page import write_page
    from calibrant.dashboards.report import build_report

    store = Store(arguments.store).open()
    path = arguments.out or store.root / "report.html"
    if path.suffix.lower() not in (".html", ".htm") or not path.parent.is_dir():
        raise InputError(f"cannot write {path}; give --out an .html file in a folder that exists")
    if figures := arguments.figures:
        check_folder(figures)
    built = build_report(store, arguments.suite, not arguments.no_texts)
    sources = [] if arguments.no_texts else [store.results]
    try:
        write_page(path, built, *sources)
    except OSError as error:
        raise InputError(f"cannot write {path} ({error.strerror}); give --out another place") from error
    print(path)
    if figures:
        note(f"Wrote {write_figures(figures, built, *sources)} files to {figures}")


def size(arguments: Namespace) -> None:
    rows = housekeeping.sizes(Store(arguments.store).open())
    _print_sizes([*rows, {"part": "total", "bytes": sum(row["bytes"] for row in rows)}], "part", arguments.format)


def clean(arguments: Namespace) -> None:
    # Not through `create`, whose test write would fail on the full disk that this command is for.
    store = Store(arguments.store).open()
    create_tables(store)
    rows = housekeeping.clean(store, arguments.dry_run)
    _print_sizes(rows, "path", arguments.format)
    verb = "Would free" if arguments.dry_run else "Freed"
    note(f"{verb} {sum(row['bytes'] for row in rows) / 1e6:.1f} MB. Results are kept.")


def compact(arguments: Namespace) -> None:
    merged = compaction.compact(_writable(arguments))
    print_rows(list(map(asdict, merged)), arguments.format, ["table", "files_merged", "rows"])


def verify(arguments: Namespace) -> int:
    damage = housekeeping.verify(Store(arguments.store).open())
    if arguments.format == "table":
        # Lines, because a table would fold the paths.
        lines = [f"{each.path} is damaged; {each.remedy}" for each in damage]
        print(*lines or ["Every artifact and result matches its checksum."], sep="\n")
    else:
        print_rows(list(map(asdict, damage)), arguments.format, ["path", "remedy"])
    return int(bool(damage))


def baseline(arguments: Namespace) -> None:
    suite, run_id = accept_baseline(_writable(arguments), arguments.run)
    print(f"Run {run_id} is now the baseline of {suite}.")


def mirror(arguments: Namespace) -> None:
    store = _writable(arguments)
    with connect(store) as connection:
        for (run_id,) in connection.execute("SELECT run_id FROM runs").fetchall():
            mark_pending(store, run_id)
    mark_windows_pending(store)
    try:
        mirror_windows(store)
        note(f"Mirrored {mirror_pending(store)} run(s) to MLflow.")
    except Exception as error:  # MLflow raises its own errors, SQLAlchemy's and its HTTP client's
        raise RunError(
            f"MLflow was not updated ({one_line(error, 120)}); check MLFLOW_TRACKING_URI, or move a damaged "
            f"{store.root / 'mlflow'} aside, and try again"
        ) from error


def merge(arguments: Namespace) -> int:
    merged = api.merge(arguments.other, store=arguments.store)
    remedy = "copy it again, or run its suite again in that store, then repeat the merge"
    note(*(f"{path} is damaged, and was not taken; {remedy}" for path in merged.damaged), *merged.notes)
    print(f"Took {len(merged.runs)} run(s) and {merged.artifacts} artifact(s) into {Store(arguments.store).root}.")
    for suite, run_id in merged.pooled.items():
        print(f"Run {run_id} pools both stores' results for {suite}.")
    return int(bool(merged.damaged))


def export(arguments: Namespace) -> None:
    export_database(Store(arguments.store).open(), arguments.file, arguments.texts)
    note(f"Wrote {arguments.file}" + ("" if arguments.texts else ", without the messages, which --texts adds"))


def _writable(arguments: Namespace) -> Store:
    store = Store(arguments.store).open_to_write()
    refresh_database(store)
    return store


def _print_sizes(rows: list[dict[str, Any]], name: str, form: str) -> None:
    if form == "table":
        print_rows([{name: row[name], "MB": round(row["bytes"] / 1e6, 1)} for row in rows], form, [name, "MB"])
    else:
        print_rows(rows, form, [name, "bytes"])
