"""The commands that print what the API's function of the same name finds out about a classifier."""

import shlex
from argparse import Namespace
from itertools import groupby

from rich.text import Text

from calibrant import api
from calibrant.calibration.figures import ALWAYS_SCORED
from calibrant.calibration.regression import Change
from calibrant.calibration.spec import split_errors
from calibrant.calibration.summaries import HEADLINE_FIGURES, described, no_threshold, threshold_in_words
from calibrant.certificate import Certificate
from calibrant.cli.arguments import options_of
from calibrant.cli.output import note, plain, print_figures, print_rows, records, say
from calibrant.dashboards.blocks import Row, command_line, percent, with_ends
from calibrant.errors import FAILED, UNSETTLED

_SHOWN_GROUPS = 3
_MONITORED = {
    "oos_rate": "out of scope",
    "accuracy": "accuracy",
    "accepted": "accepted",
    "accepted_error": "accepted error",
    "measured_accuracy": "measured accuracy",
    "measured_accepted_error": "measured error",
}


def compare(arguments: Namespace) -> None:
    frame = api.compare(**options_of(arguments))
    if arguments.format == "table":
        _print_comparison(records(frame))
    else:
        print_rows(records(frame), arguments.format)
    note(*frame.attrs["notes"])


def _print_comparison(rows: list[Row]) -> None:
    cells: dict[str, dict[tuple[str, str], str]] = {}
    for row in rows:
        mark, margin = "" if row["rank"] == "behind" else "*", percent((row["high"] - row["low"]) / 2)
        cells.setdefault(row["series"], {})[row["eval_set"], row["metric"]] = f"{mark}{percent(row['value'])}±{margin}"
    further = {("test", row["metric"]): row["metric"] for row in rows if row["metric"] not in ALWAYS_SCORED}
    titles = HEADLINE_FIGURES | further
    shown = [key for key in titles if any(key in line for line in cells.values())]
    lines = ([plain(series), *(plain(line.get(key, "")) for key in shown)] for series, line in cells.items())
    print_figures("Percent, on test rows", (titles[key] for key in shown), lines)
    say("\n* best, or tied with it.  ± half the 95% interval.")
    for floor in [row["floor"] for row in rows if (row["eval_set"], row["metric"]) == ("test", "ece")][:1]:
        say(f"Perfect calibration would score an ECE of about {percent(floor)} on these rows.")
    if ("traffic", "ece") in shown:
        say("Before the AUROC column, dac_plus is scored on its confidence for a text known to be in scope.")


def thresholds(arguments: Namespace) -> int:
    frame = api.thresholds(**options_of(arguments))
    rows = records(frame)
    if "classifier" in frame:
        _print_side_by_side(rows, frame.attrs["which"], arguments)
        note(*frame.attrs["notes"])
        is_table_of_errors = frame["max_error"].nunique() > 1
        return int(not (is_table_of_errors or frame["ship"].any()))
    first, *others = certificates = list(map(Certificate.from_json, rows))
    if arguments.format != "table":
        print_rows(rows, arguments.format)
    elif others:
        _print_levels(rows[0]["method"], certificates, arguments)
    elif first.certified:
        say(f"Method: {rows[0]['method']}", *described(first))
    note(*frame.attrs["notes"])
    if others:
        return 0
    note(*_advice(first) if first.certified else [no_threshold(first)])
    return int(not first.certified)


def _print_levels(method: str, certificates: list[Certificate], arguments: Namespace) -> None:
    rows: list[Row] = []
    for each in certificates:
        accepted, lacking = (percent(each.test_accepted), None) if each.certified else (None, "out of reach")
        threshold = {"max_error": each.max_error, "accept_at": each.accept_at and threshold_in_words(each.accept_at, 4)}
        rows.append(threshold | {"accepted %": accepted, "more labels": each.labels_needed or lacking})
    print_rows(rows, "table")
    if not any(each.certified or each.labels_needed for each in certificates):
        note(no_threshold(certificates[-1]))
    # A line that failed for a reason of its own has no number of labels to show for it.
    note(*(no_threshold(each) for each in certificates if "contradict" in (each.advice or "")))
    if certified := [each for each in certificates if each.certified]:
        say(f"\nWhat {method} can certify. The lines hold all at once, so pick any. Each ships with its command:")
    outputs, given, by_intent = _asked_of_export(arguments)
    for each in certified:
        options = given | {"max_error": [each.max_error, *by_intent], "picked": True}
        say("  " + command_line("export", outputs, "--out", "bot", **options))


def _asked_of_export(arguments: Namespace) -> tuple[str, Row, list[str]]:
    """What an `export` command repeats of these arguments: the outputs, the options, and the bounds by intent."""
    given = {name: value for name, value in options_of(arguments).items() if (name, value) != ("method", "dac_plus")}
    by_intent = [f"{intent}={error}" for intent, error in split_errors(given["max_error"])[1].items()]
    return given.pop("outputs"), given, by_intent


def _print_side_by_side(rows: list[Row], which: dict[str, Row], arguments: Namespace) -> None:
    if arguments.format != "table":
        print_rows(rows, arguments.format)
    elif shipped := sorted((row for row in rows if row["ship"]), key=lambda row: row["max_error"]):
        levels = sorted({row["max_error"] for row in rows} - {None})
        accepted = {(row["classifier"], row["max_error"]): row["test_accepted"] for row in rows if row["certified"]}
        lines: list[list[Text | str]] = [
            [plain(name), *(percent(accepted.get((name, level))) or "-" for level in levels)] for name in which
        ]
        print_figures("Percent accepted", (f"{100 * level:g}% errors" for level in levels), lines)
        say("\nThe certificates hold all at once, so pick any. For each error, this ships the one that accepts most:")
        outputs, given, by_intent = _asked_of_export(arguments)
        del given["max_error"], given["picked"]
        for row in shipped:
            # Its confidence is higher than was asked, since the models share the risk.
            options = {"max_error": [row["max_error"], *by_intent], "confidence": row["confidence"]}
            words = "export", outputs, "--out", "bot", "--picked" if row["picked"] else "--no-picked"
            say("  " + command_line(*words, **given | which[row["classifier"]] | options))


def export(arguments: Namespace) -> None:
    written = api.export(**options_of(arguments))
    note(*written.notes)
    if written.certificate is None:
        note("It has no thresholds, so it gives no decision; add --max-error or --accept-at for one.")
    else:
        say(*described(written.certificate))
        note(*_advice(written.certificate))
    if written.conversion:
        say(*written.conversion.described())
    say(f"Wrote {written.folder}, with {written.method}")
    if written.mlflow:
        tracking, model = written.mlflow
        serve = f"mlflow models serve --env-manager local -m {model}"
        say("Serve it with:", f"MLFLOW_TRACKING_URI={shlex.quote(tracking)} {serve}")


def _advice(certificate: Certificate) -> list[str]:
    return [f"warning: {certificate.advice}"] if certificate.advice else []


def check(arguments: Namespace) -> int:
    frame = api.check(**options_of(arguments))
    note(*frame.attrs["notes"])
    in_percent = "old", "new", "worse_by", "low", "high", "max_error"
    print_rows(rows := records(frame), arguments.format, as_percent=in_percent)
    endings = {"worse": "beyond the margin", "unsettled": "which is past the margin, on too few rows to be sure"}
    for change in (Change(**row) for row in rows if row["verdict"] in endings):
        loss, low, high = map(percent, (change.worse_by, change.low, change.high))
        note(f"{change.title} is worse by {loss} points (95% interval {low} to {high}), {endings[change.verdict]}.")
    verdicts = {row["verdict"] for row in rows}
    if verdicts.isdisjoint(endings):
        note(f"Nothing is worse by more than {percent(arguments.margin)} points, as far as these rows can tell.")
        for change in (Change(**row) for row in rows if row["high"] > arguments.margin):
            note(f"They do not rule out a loss of {percent(change.high)} points in {change.title}.")
    return FAILED if "worse" in verdicts else UNSETTLED if "unsettled" in verdicts else 0


def monitor(arguments: Namespace) -> int:
    frame = api.monitor(**options_of(arguments))
    windows = records(frame)
    apart = ["export_id"] if frame["export_id"].nunique() > 1 else []
    if arguments.format == "table":
        cells = {f"{title} %": with_ends(name) for name, title in _MONITORED.items() if frame[name].notna().any()}
        rows = [row | {title: cell(row) for title, cell in cells.items()} for row in windows]
        print_rows(rows, "table", [*apart, "window", "n", "status", *cells])
    else:
        print_rows(windows, arguments.format)
    for (status, reason), alike in groupby(windows, lambda row: (row["status"], row["reason"])):
        first, *others = (row["window"] for row in alike)
        if reason:
            note(f"{' to '.join([first, *others[-1:]])}: {status}: {reason}.")
    judged = [row["key"] for row in windows if row["accuracy"] is not None]
    if growing := [each for each in frame.attrs["groups"] if each["key"] in judged[-1:]]:
        note(f"Growing in {growing[0]['window']}:")
    for group in growing[:_SHOWN_GROUPS]:
        name, sizes = group["topic"] or f"group {group['rank']}", f"{group['share']:.1%}, up {group['growth']:.1%}"
        note(f"  {name} ({sizes}; nearest {group['nearest_intent']})", *(f"    {text}" for text in group["examples"]))
    note(*frame.attrs["notes"])
    return int(frame.attrs["status"] == "alarm")
