"""`calibrant run`."""

from argparse import Namespace
from typing import TYPE_CHECKING

from calibrant import api
from calibrant.cli.arguments import options_of
from calibrant.cli.output import new_table, note, plain, print_rows, show
from calibrant.cli.progress import ProgressBars
from calibrant.dashboards.blocks import HEADINGS, HOW_TO_READ
from calibrant.storage.store import Store

if TYPE_CHECKING:
    from calibrant.flows.run.summary import Summary

_MOST_FAILURES_SHOWN = 10


def run(arguments: Namespace) -> int:
    with ProgressBars() as bars:
        summary = api.run(**options_of(arguments), watcher=bars)
    _print_notes(summary, Store(arguments.store))
    if arguments.format == "table":
        _print_table(summary)
    else:
        print_rows(summary.rows, arguments.format)
    return summary.exit_code


def _print_notes(summary: "Summary", store: Store) -> None:
    failures = [problem for problem in summary.problems if problem.kind == "failed"]
    others = [problem for problem in summary.problems if problem.kind != "failed"]
    for problem in others + failures[:_MOST_FAILURES_SHOWN]:
        note(f"{problem.kind}: {problem.subject}: {problem.message}")
    if failures:
        note(f"{len(failures)} step(s) did not finish (see the view `failures`); the next run does only those.")
    note(f"Run {summary.run_id} is in {store.root}. Look further with `calibrant sql` or `calibrant ui`.")
    if store.report_of(summary.run_id).exists():
        note(f"Report: {store.report_of(summary.run_id)}")
    note("")


def _print_table(summary: "Summary") -> None:
    if not summary.rows:
        return
    table = new_table()
    table.add_column("Percent", overflow="fold")
    for metric in summary.metrics:
        table.add_column(HEADINGS[metric].replace(" ", "\n"), justify="right", no_wrap=True)
    for title, lines in summary.groups().items():
        table.add_row(plain(title, "bold"))
        for method, *values in lines:
            table.add_row(plain(f"  {method}"), *values)
    show(table)
    note(HOW_TO_READ)
