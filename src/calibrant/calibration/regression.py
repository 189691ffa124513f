"""Whether a new model is worse than an old one: on the test rows that they share, or else each on its own."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from calibrant.calibration.calibrate import Calibration
from calibrant.calibration.figures import TRAFFIC, Figure, Scored, Scoring, all_figures, verdict, worsening
from calibrant.outputs.source import OUT_OF_SCOPE_SET, TEST, Role

# Of the old model's rows, in scope and out of scope alike.
_LEAST_SHARED = 0.5


@dataclass(frozen=True)
class Change:
    """One figure of both models. `low` to `high` is the 95% interval of `worse_by`."""

    metric: str
    n: int
    old: float
    new: float
    worse_by: float
    low: float
    high: float
    # "worse" or "better" when the whole interval is past the margin. Otherwise "unsettled" if the loss itself is past
    # it, and "tie" if not.
    verdict: str
    # Whether both were scored on the same rows.
    paired: bool = True


def changes(old: Calibration, new: Calibration, scoring: Scoring, margin: float) -> list[Change]:
    """Accuracy, Brier score and AUROC, each model under its own calibrator. Raises InputError if one only ranks."""
    _ = old.calibrator, new.calibrator
    paired = _paired(old, new)
    sides = paired or [{name: each.scored[name] for name in _tested(old, new)} for each in (old, new)]
    before, after = ({(each.eval_set, each.metric): each for each in all_figures(sets, scoring)} for sets in sides)
    shared = before.keys() & after.keys()
    brier = "brier" if (TEST, "brier") in shared else "brier_top"
    watched = {
        "accuracy": (TEST, "accuracy"),
        brier: (TEST, brier),
        "auroc": (OUT_OF_SCOPE_SET, "auroc"),
        "traffic_brier": (TRAFFIC, "brier"),
    }
    return [
        _change(name, before[key], after[key], margin, bool(paired)) for name, key in watched.items() if key in shared
    ]


def _change(name: str, was: Figure, now: Figure, margin: float, paired: bool) -> Change:
    # Sets of one size share their resamples, which must not be matched up unless the rows are.
    was = was if paired else replace(was, draws=np.roll(was.draws, 1))
    (worse_by, low, high), found = worsening(now, was), verdict(now, was, margin + 1e-9)
    found = "unsettled" if found == "tie" and worse_by > margin + 1e-9 else found
    return Change(name, now.n, was.value, now.value, worse_by, low, high, found, paired)


def _tested(old: Calibration, new: Calibration) -> list[str]:
    return [name for name in (TEST, OUT_OF_SCOPE_SET) if name in old.scored and name in new.scored]


def _paired(old: Calibration, new: Calibration) -> list[dict[str, Scored]] | None:
    """The rows that both were tested on, or None if those are too few. New data moves some rows between splits."""
    has_texts = all(rows.has_texts for each in (old, new) for rows in each.source.having(Role.EVALUATE))
    before, after = {}, {}
    for name in _tested(old, new):
        was, now = (_positions(each, name, has_texts) for each in (old, new))
        shared = [key for key in was if key in now]
        if (not has_texts and list(was) != list(now)) or len(shared) < _LEAST_SHARED * len(was):
            return None
        before[name] = old.scored[name].take(np.array([was[key] for key in shared]))
        after[name] = new.scored[name].take(np.array([now[key] for key in shared]))
    return [before, after]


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
