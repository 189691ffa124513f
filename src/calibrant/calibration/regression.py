"""Whether a new model is worse than an old one, on the test rows that they share."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from calibrant.calibration.calibrate import Calibration
from calibrant.calibration.figures import TRAFFIC, Scoring, all_figures, verdict, worsening
from calibrant.calibration.scored import Scored
from calibrant.errors import InputError
from calibrant.outputs.source import OUT_OF_SCOPE_SET, TEST, Role

# Of the old model's in-scope test rows.
_LEAST_SHARED = 0.5


@dataclass(frozen=True)
class Change:
    """One figure of both models. `low` to `high` is the 95% interval of `worse_by`, from paired resamples."""

    metric: str
    n: int
    old: float
    new: float
    worse_by: float
    low: float
    high: float
    # "worse" or "better" when the whole interval is past the margin, and otherwise "tie".
    verdict: str


def changes(old: Calibration, new: Calibration, scoring: Scoring, margin: float) -> list[Change]:
    """Accuracy, Brier score and AUROC, each model under its own calibrator. Raises InputError if rows do not pair."""
    _ = old.calibrator, new.calibrator
    before, after = (
        {(figure.eval_set, figure.metric): figure for figure in all_figures(sets, scoring)}
        for sets in _paired(old, new)
    )
    shared = before.keys() & after.keys()
    brier = "brier" if (TEST, "brier") in shared else "brier_top"
    watched = {
        "accuracy": (TEST, "accuracy"),
        brier: (TEST, brier),
        "auroc": (OUT_OF_SCOPE_SET, "auroc"),
        "traffic_brier": (TRAFFIC, "brier"),
    }
    pairs = {name: (before[key], after[key]) for name, key in watched.items() if key in shared}
    return [
        Change(name, now.n, was.value, now.value, *worsening(now, was), verdict(now, was, margin + 1e-9))
        for name, (was, now) in pairs.items()
    ]


def _paired(old: Calibration, new: Calibration) -> tuple[dict[str, Scored], dict[str, Scored]]:
    """New data moves some rows between splits. With texts, those that both tested on can still be paired."""
    has_texts = all(rows.has_texts for each in (old, new) for rows in each.source.having(Role.EVALUATE))
    before, after = {}, {}
    for name in (name for name in (TEST, OUT_OF_SCOPE_SET) if name in old.scored and name in new.scored):
        was, now = (_positions(each, name, has_texts) for each in (old, new))
        shared = [key for key in was if key in now]
        if (not has_texts and list(was) != list(now)) or (name == TEST and len(shared) < _LEAST_SHARED * len(was)):
            raise InputError(
                "the two models were not scored on the same test rows, so they cannot be paired; "
                "keep one test set, in one order and with the same label names"
            )
        if shared:
            before[name] = old.scored[name].take(np.array([was[key] for key in shared]))
            after[name] = new.scored[name].take(np.array([now[key] for key in shared]))
    return before, after


def _positions(calibration: Calibration, name: str, has_texts: bool) -> dict[object, int]:
    """Each row by its text, its label, and how often that pair came before."""
    rows, names = calibration.source.named(name), [*calibration.source.classes.names, None]
    assert rows is not None
    labels = [names[label] for label in rows.labels]
    positions, seen = dict[object, int](), Counter[object]()
    for row, key in enumerate(zip(rows.read("texts") if has_texts else labels, labels, strict=True)):
        positions[key, seen[key]] = row
        seen[key] += 1
    return positions
