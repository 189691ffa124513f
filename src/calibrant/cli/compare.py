"""`calibrant compare` and `calibrant check`."""

from argparse import Namespace
from typing import Any

import numpy as np

from calibrant.cli.output import new_table, note, percent, plain, print_rows, show
from calibrant.cli.sources import open_outputs
from calibrant.data.advice import calibration_warning
from calibrant.decisions import comparison, regression
from calibrant.evaluation.figures import Scoring

_SHOWN = {
    ("test", "ece"): "ECE",
    ("test", "brier_top"): "Brier",
    ("out_of_scope", "auroc"): "AUROC",
    ("traffic", "ece"): "traffic ECE",
    ("traffic", "brier"): "traffic Brier",
}
_DIMENSIONS = ("run_id", "suite", "dataset", "model", "training", "seed")


def compare(arguments: Namespace) -> None:
    saved, run = open_outputs(arguments.outputs, arguments)
    result = comparison.compare(saved, Scoring(arguments.oos_rate or None))
    rows, own = result.rows(), int(np.sum(saved.validation.labels < 0))
    if arguments.format == "table":
        _print_table(rows)
    else:
        dimensions = run.dimensions if run else dict.fromkeys(_DIMENSIONS)
        for row in rows:
            uses_ood = own and result.fits[row["method"]].method.ood_rows != "unused"
            row |= {"ood_source": "own" if uses_ood else None, "ood_size": own if uses_ood else None}
        print_rows([dimensions | row | {"noise": None, "noise_level": None} for row in rows], arguments.format)
    remarks = [f"left out {reason}" for reason in result.left_out]
    remarks += [f"{label}: {remark}" for label, fitted in result.fits.items() for remark in fitted.method.notes_]
    for remark in filter(None, [calibration_warning(len(saved.validation.labels) - own), *remarks]):
        note(f"warning: {remark}")
    for label in result.fits:
        worse = [_SHOWN[key] for key, row in _shown(rows, label).items() if row["versus_uncalibrated"] == "worse"]
        if worse:
            note(f"{label} is worse than no calibration in {', '.join(worse)}.")
    note(f"Use {result.chosen}: it has the lowest Brier score on held-out validation rows.")


def check(arguments: Namespace) -> int:
    given = arguments.old, arguments.new
    (old, old_run), (new, new_run) = (open_outputs(name, arguments) for name in given)
    rows = regression.check(old, new, arguments.method, arguments.margin)
    names = [run.dimensions["run_id"] if run else name for name, run in zip(given, (old_run, new_run), strict=True)]
    note(f"{names[1]} against {names[0]}, on the {rows[0]['n']:,} in-scope test rows that they share.")
    print_rows(rows, arguments.format, as_percent=("old", "new", "worse_by", "low", "high"))
    worse = [row for row in rows if row["verdict"] == "worse"]
    for row in worse:
        points = [percent(row[key]) for key in ("worse_by", "low", "high")]
        note("{} is worse by {} points (95% interval {} to {}), beyond the margin.".format(row["metric"], *points))
    if not worse:
        note(f"Nothing is significantly worse by more than {percent(arguments.margin)} points.")
    return int(bool(worse))


def _shown(rows: list[dict[str, Any]], method: str) -> dict[tuple[str, str], dict[str, Any]]:
    found = {(row["eval_set"], row["metric"]): row for row in rows if row["method"] == method}
    return {key: found[key] for key in _SHOWN if key in found}


def _print_table(rows: list[dict[str, Any]]) -> None:
    table, baseline = new_table(), _shown(rows, comparison.BASELINE)
    table.add_column("Percent, on test rows", overflow="fold")
    for key in baseline:
        table.add_column(_SHOWN[key].replace(" ", "\n"), justify="right")
    for method in dict.fromkeys(row["method"] for row in rows):
        shown = _shown(rows, method)
        table.add_row(plain(method), *(_cell(shown[key]) if key in shown else "" for key in baseline))
    show(table)
    print(
        "\n* best, or tied with it.  ± half the 95% interval.  Brier is top-label.\n"
        f"Perfect calibration would score an ECE of about {percent(baseline['test', 'ece']['floor'])} on these rows."
    )
    if ("traffic", "ece") in baseline:
        print("In the first two columns, dac_plus is scored on its confidence for a text known to be in scope.")


def _cell(row: dict[str, Any]) -> str:
    mark = "" if row["rank"] == "behind" else "*"
    return f"{mark}{percent(row['value'])}±{percent((row['high'] - row['low']) / 2)}"
