"""`calibrant thresholds` and `calibrant export`."""

import shlex
from argparse import Namespace
from typing import Any

from calibrant import api
from calibrant.calibration.summaries import described, no_threshold
from calibrant.certificate import Certificate
from calibrant.cli.arguments import options_of
from calibrant.cli.output import note, percent, print_rows, records, say

_USUAL = (("method", "dac_plus"),)


def thresholds(arguments: Namespace) -> int:
    frame = api.thresholds(**options_of(arguments))
    rows = records(frame)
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


def _print_levels(method: str, certificates: list[Certificate], arguments: Namespace) -> None:
    def line(each: Certificate) -> dict[str, object]:
        accepted = percent(each.test_accepted) if each.certified and each.test_accepted is not None else None
        lacking = each.labels_needed or (None if each.certified else "out of reach")
        return {
            "max_error": each.max_error,
            "accept_at": each.accept_at,
            "accepted %": accepted,
            "more labels": lacking,
        }

    print_rows(list(map(line, certificates)), "table")
    if not any(each.certified or each.labels_needed for each in certificates):
        note(no_threshold(certificates[-1]))
    # A line that failed for a reason of its own has no number of labels to show for it.
    note(*(no_threshold(each) for each in certificates if "contradict" in (each.advice or "")))
    commands = [_export_command(arguments, each) for each in certificates if each.certified]
    if commands:
        say(
            f"\nWhat {method} can certify. The lines hold all at once, so pick any. Each ships with its command:",
            *commands,
        )


def _export_command(arguments: Namespace, line: Certificate) -> str:
    """With the flags that gave this line. Its confidence is higher than was asked, since the lines share the risk."""
    options: dict[str, Any] = options_of(arguments) | {"max_error": line.max_error, "confidence": line.confidence}
    words = ["calibrant", "export", options.pop("outputs"), "--out", "bot", *["--vouch"] * options.pop("vouch")]
    stated = {name: value for name, value in options.items() if value is not None and (name, value) not in _USUAL}
    return "  " + shlex.join([*words, *(f"--{name.replace('_', '-')}={value}" for name, value in stated.items())])
