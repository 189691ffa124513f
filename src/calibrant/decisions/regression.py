"""Whether a retrained model is worse than the last one, on the same test rows."""

from typing import Any

from calibrant.decisions.comparison import figures_on_test, verdict, worsening
from calibrant.decisions.fitting import fit_saved
from calibrant.errors import InputError
from calibrant.evaluation.figures import Scoring
from calibrant.evaluation.saved import SavedOutputs

_WATCHED = ("accuracy", "brier", "auroc")


def check(old: SavedOutputs, new: SavedOutputs, method: str, margin: float) -> list[dict[str, Any]]:
    """Each model gets its own calibrator, as it would when deployed."""
    _require_same_rows(old, new)
    # Neither may win through a signal that only it saved.
    old.ignored = new.ignored = frozenset(old.validation.columns.keys() ^ new.validation.columns.keys())
    before, after = (
        {f.metric: f for f in figures_on_test(saved, fit_saved(saved, method, None), Scoring())} for saved in (old, new)
    )
    if "accuracy" not in after:
        raise InputError(f"{method} only ranks and gives no confidence; use a method such as dac_plus")
    watched = ["brier_top" if name == "brier" and name not in after else name for name in _WATCHED]
    return [
        {"metric": name, "old": before[name].value, "new": after[name].value}
        | dict(zip(("worse_by", "low", "high"), worsening(after[name], before[name]), strict=True))
        | {"verdict": verdict(after[name], before[name], margin + 1e-9)}
        for name in watched
        if name in after
    ]


def _require_same_rows(old: SavedOutputs, new: SavedOutputs) -> None:
    tests = old.required_test(), new.required_test()
    names = [
        [saved.label_names[label] if label >= 0 else None for label in test.labels]
        for saved, test in zip((old, new), tests, strict=True)
    ]
    texts = [test.columns.get("texts") for test in tests]
    if names[0] != names[1] or (None not in texts and texts[0] != texts[1]):
        raise InputError(
            "the two models were not scored on the same test rows, so they cannot be paired; "
            "keep one test set, in one order and with the same label names"
        )
