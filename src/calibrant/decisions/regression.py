"""Whether a retrained model is worse than the last one, on the same test rows."""

from typing import Any

from calibrant.decisions.comparison import figures_on_test, verdict, worsening
from calibrant.decisions.fitting import fit_saved
from calibrant.errors import InputError
from calibrant.evaluation.figures import Scoring
from calibrant.evaluation.saved import SavedOutputs

_WATCHED = ("accuracy", "brier", "auroc")
# Of the old model's in-scope test rows.
_LEAST_SHARED = 0.5


def check(old: SavedOutputs, new: SavedOutputs, method: str, margin: float) -> list[dict[str, Any]]:
    """Each model gets its own calibrator, as it would when deployed."""
    _keep_shared_rows(old, new)
    # Neither may win through a signal that only it saved.
    old.ignored = new.ignored = frozenset(old.validation.columns.keys() ^ new.validation.columns.keys())
    before, after = (
        {f.metric: f for f in figures_on_test(saved, fit_saved(saved, method, None), Scoring())} for saved in (old, new)
    )
    if "accuracy" not in after:
        raise InputError(f"{method} only ranks and gives no confidence; use a method such as dac_plus")
    watched = ["brier_top" if name == "brier" and name not in after else name for name in _WATCHED]
    return [
        {"metric": name, "n": after[name].n, "old": before[name].value, "new": after[name].value}
        | dict(zip(("worse_by", "low", "high"), worsening(after[name], before[name]), strict=True))
        | {"verdict": verdict(after[name], before[name], margin + 1e-9)}
        for name in watched
        if name in after
    ]


def _keep_shared_rows(old: SavedOutputs, new: SavedOutputs) -> None:
    """New data moves some rows between splits. With texts, those that both tested on can still be paired."""
    tests = old.required_test(), new.required_test()
    has_texts = all("texts" in test.columns for test in tests)
    keys = []
    for saved, test in zip((old, new), tests, strict=True):
        names = [saved.label_names[label] if label >= 0 else None for label in test.labels]
        keys.append(list(zip(test.columns["texts"] if has_texts else names, names, strict=True)))
    if keys[0] == keys[1]:
        return
    positions = [{key: row for row, key in enumerate(each)} for each in keys]
    shared = [key for key in positions[0] if key in positions[1]]
    if not has_texts or sum(label is not None for _, label in shared) < _LEAST_SHARED * (tests[0].labels >= 0).sum():
        raise InputError(
            "the two models were not scored on the same test rows, so they cannot be paired; "
            "keep one test set, in one order and with the same label names"
        )
    old.test, new.test = (test.take([at[key] for key in shared]) for test, at in zip(tests, positions, strict=True))
