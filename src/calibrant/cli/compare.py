"""`calibrant compare` and `calibrant check`."""

from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from calibrant import api
from calibrant.calibration.summaries import HEADLINE_FIGURES
from calibrant.cli.arguments import options_of
from calibrant.cli.output import new_table, note, percent, plain, print_rows, records, say, show
from calibrant.errors import FAILED, UNSETTLED

Row = Mapping[str, Any]


def compare(arguments: Namespace) -> None:
    frame = api.compare(**options_of(arguments))
    if arguments.format == "table":
        _print_table(records(frame))
    else:
        print_rows(records(frame), arguments.format)
    note(*frame.attrs["notes"])


def check(arguments: Namespace) -> int:
    frame = api.check(**options_of(arguments))
    note(*frame.attrs["notes"])
    print_rows(rows := records(frame), arguments.format, as_percent=("old", "new", "worse_by", "low", "high"))
    endings = {"worse": "beyond the margin", "unsettled": "which is past the margin, on too few rows to be sure"}
    for row in (row for row in rows if row["verdict"] in endings):
        loss, low, high = (percent(row[key]) for key in ("worse_by", "low", "high"))
        note(f"{row['metric']} is worse by {loss} points (95% interval {low} to {high}), {endings[row['verdict']]}.")
    verdicts = {row["verdict"] for row in rows}
    if verdicts.isdisjoint(endings):
        note(f"Nothing is worse by more than {percent(arguments.margin)} points.")
    return FAILED if "worse" in verdicts else UNSETTLED if "unsettled" in verdicts else 0


def _print_table(rows: list[dict[str, Any]]) -> None:
    cells = {(row["series"], row["eval_set"], row["metric"]): row for row in rows}
    shown = [key for key in HEADLINE_FIGURES if any(key == each[1:] for each in cells)]
    table = new_table()
    table.add_column("Percent, on test rows", overflow="fold")
    for key in shown:
        table.add_column(HEADLINE_FIGURES[key].replace(" ", "\n"), justify="right")
    for series in dict.fromkeys(row["series"] for row in rows):
        table.add_row(plain(series), *(_cell(cells.get((series, *key))) for key in shown))
    show(table)
    say("\n* best, or tied with it.  ± half the 95% interval.")
    for floor in [row["floor"] for key, row in cells.items() if key[1:] == ("test", "ece")][:1]:
        say(f"Perfect calibration would score an ECE of about {percent(floor)} on these rows.")
    if ("traffic", "ece") in shown:
        say("Before the AUROC column, dac_plus is scored on its confidence for a text known to be in scope.")


def _cell(row: Row | None) -> str:
    if row is None:
        return ""
    mark = "" if row["rank"] == "behind" else "*"
    return f"{mark}{percent(row['value'])}±{percent((row['high'] - row['low']) / 2)}"
