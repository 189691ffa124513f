"""`calibrant monitor`."""

from argparse import Namespace
from typing import Any

from calibrant import api
from calibrant.cli.arguments import options_of
from calibrant.cli.output import note, percent, print_rows, records

_SHOWN_GROUPS = 3
_HEADINGS = {
    "oos_rate": "out of scope",
    "accuracy": "accuracy",
    "accepted": "accepted",
    "accepted_error": "accepted error",
    "measured_accuracy": "measured accuracy",
    "measured_accepted_error": "measured error",
}


def monitor(arguments: Namespace) -> int:
    frame = api.monitor(**options_of(arguments))
    windows = records(frame)
    if arguments.format == "table":
        figures = [name for name in _HEADINGS if frame[name].notna().any()]
        print_rows([_readable(window, figures) for window in windows], "table")
    else:
        print_rows(windows, arguments.format)
    for window in windows:
        if window["reason"]:
            note(f"{window['window']}: {window['status']}: {window['reason']}.")
    latest = frame.attrs["groups"][-1:]
    groups = [
        each for each in frame.attrs["groups"] if each["window"] == latest[0]["window"] and each["growth_low"] > 0
    ]
    if groups:
        note(f"Growing among the messages of {groups[0]['window']} that were not accepted:")
    for group in groups[:_SHOWN_GROUPS]:
        name, sizes = group["topic"] or f"group {group['rank']}", f"{group['share']:.1%}, up {group['growth']:.1%}"
        note(f"  {name} ({sizes}; nearest {group['nearest_intent']})", *(f"    {text}" for text in group["examples"]))
    note(*frame.attrs["notes"])
    if not arguments.time:
        note("The logs were one window, which can hide a recent change; --time COLUMN --every week divides them.")
    return int((frame["status"] == "alarm").any())


def _readable(window: dict[str, Any], figures: list[str]) -> dict[str, Any]:
    def figure(name: str) -> str:
        value, low, high = (window[f"{name}{end}"] for end in ("", "_low", "_high"))
        return "" if value is None else f"{percent(value)} ({percent(low)}–{percent(high)})"

    return {key: window[key] for key in ("window", "n", "status")} | {f"{_HEADINGS[n]} %": figure(n) for n in figures}
