"""The choice of method: the lowest top-label Brier score on held-out folds of the rows that never certify."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from calibrant.arrays import Floats
from calibrant.calibration.calibrate import out_of_fold
from calibrant.calibration.partition import Partition
from calibrant.calibration.spec import Spec
from calibrant.errors import InputError, RunError, UnavailableError
from calibrant.metrics import auroc
from calibrant.metrics._bootstrap import interval, mean_of, resample

K = TypeVar("K", bound=Hashable)

_FOLDS, _RESAMPLES = 4, 200


@dataclass(frozen=True)
class Standing:
    """A method's Brier score on validation rows, and whether the chosen one beat it by more than chance."""

    validation_brier: float
    chosen: bool
    clearly_behind: bool


@dataclass(frozen=True)
class Choice(Generic[K]):
    """The standing of each candidate that could be judged."""

    standings: Mapping[K, Standing]

    @property
    def best(self) -> K | None:
        return next((key for key, standing in self.standings.items() if standing.chosen), None)


def held_out_brier(partition: Partition, spec: Spec) -> Floats | None:
    """The score, followed by its bootstrap draws. None if the method only ranks, or cannot be fitted on a fold.

    Out-of-scope rows count where their share of the traffic is known.
    """
    rows, outside, errors = partition.choosing, partition.labels < 0, np.zeros(len(partition.labels))
    rate = _share_out_of_scope(partition, spec)
    scored = rows if rate else rows & ~outside
    try:
        for other, fold in out_of_fold(partition, spec, rows, _FOLDS):
            if len(held_out := partition.sample(fold & scored, other.signals)):
                confidence = other.calibrator.confidence(held_out.logits, held_out.distances)
                errors[fold & scored] = (confidence - held_out.correct) ** 2
    except UnavailableError:
        raise
    except (InputError, RunError):
        return None
    groups = [(errors[scored & side], share) for side, share in ((~outside, 1 - rate), (outside, rate)) if share]
    weights = np.concatenate([np.full(len(values), share / len(values)) for values, share in groups])
    statistic = mean_of(np.concatenate([values for values, _ in groups]))
    ((value, draws),) = resample([statistic], [len(values) for values, _ in groups], weights, _RESAMPLES)
    return np.append(value, draws)


def validation_error(partition: Partition, spec: Spec) -> float:
    """The share of wrong answers among the rows of `held_out_brier`. To choose among checkpoints, add it to that score.

    The top-label score alone favours a model that is always wrong and knows it. The sum is the Brier score over all
    classes, when the rest of the probability is spread over many.
    """
    right = partition.sample(partition.choosing & (partition.labels >= 0), ()).correct
    return 1 - (1 - _share_out_of_scope(partition, spec)) * float(right.mean())


def _share_out_of_scope(partition: Partition, spec: Spec) -> float:
    outside = partition.labels[partition.choosing] < 0
    if partition.source.sampling.is_traffic and spec.oos_rate is None:
        return float(outside.mean())
    return (spec.oos_rate or 0.0) if outside.any() else 0.0


def held_out_auroc(partition: Partition, spec: Spec) -> float | None:
    """By this the settings of a method that only ranks are chosen, on the same rows and folds.

    It is of in-scope rows against out-of-scope ones, or without any of those, of right answers against wrong ones.
    """
    rows, inside = partition.choosing, partition.labels >= 0
    scores, right = np.zeros(len(rows)), np.zeros(len(rows), bool)
    try:
        for other, fold in out_of_fold(partition, spec, rows, _FOLDS):
            held_out = partition.sample(fold, other.signals)
            scores[fold], right[fold] = other.method.score(held_out.logits, held_out.distances), held_out.correct
    except UnavailableError:
        raise
    except (InputError, RunError):
        return None
    good = right if inside[rows].all() else inside
    return auroc(scores[rows & good], scores[rows & ~good]) if (rows & good).any() and (rows & ~good).any() else None


def choose(scores: Mapping[K, Floats | None]) -> Choice[K]:
    """From each candidate's `held_out_brier`. Of equal ones, the first wins."""
    judged = {key: score for key, score in scores.items() if score is not None}
    best = min(judged, key=lambda key: round(float(judged[key][0]), 12), default=None)
    return Choice({
        key: Standing(float(score[0]), key == best, best is not None and interval(score[1:] - judged[best][1:])[0] > 0)
        for key, score in judged.items()
    })  # fmt: skip
