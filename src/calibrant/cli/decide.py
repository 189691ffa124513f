"""`calibrant thresholds` and `calibrant export`."""

import shlex
from argparse import Namespace

from calibrant import api
from calibrant.calibration.wording import described, no_threshold
from calibrant.certificate import Certificate
from calibrant.cli.arguments import options_of
from calibrant.cli.output import note, percent, print_rows, records, say


def thresholds(arguments: Namespace) -> int:
    frame = api.thresholds(**options_of(arguments))
    rows = records(frame)
    first, *others = certificates = list(map(Certificate.from_json, rows))
    if arguments.format != "table":
        print_rows(rows, arguments.format)
    elif others:
        _print_levels(rows[0]["method"], certificates)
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


def _print_levels(method: str, certificates: list[Certificate]) -> None:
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
    first = certificates[0]
    if not any(each.certified or each.labels_needed for each in certificates):
        note(no_threshold(certificates[-1]))
    flags = "--max-error E" if first.on_traffic else f"--max-error E --confidence {first.confidence:g}"
    say(
        f"\nWhat {method} can certify. The lines hold all at once, so pick any: `calibrant export ... {flags}`.",
        "`export --accept-at C` ships a threshold of your own instead, with no promise.",
    )
