"""Metrics that depend only on the order of the scores."""

import numpy as np
import scipy

from calibrant.arrays import Booleans, Floats, Integers
from calibrant.metrics._bootstrap import Statistic


class _Side:
    """The positive rows, or the negative ones, from the highest score down. Tied rows form one level."""

    def __init__(self, scores: Floats, members: Booleans) -> None:
        self._levels, level = np.unique(-scores[members], return_inverse=True)
        # An empty level on top gives the sums a zero to start from.
        places = level + 1, np.flatnonzero(members)
        shape = len(self._levels) + 1, len(scores)
        self._members = scipy.sparse.csr_array((np.ones(len(level)), places), shape=shape)
        self._last: tuple[Floats, Floats, Floats] | None = None

    def sweep(self, weights: Floats) -> tuple[Floats, Floats]:
        """The weight at each level, and its sum down to each level."""
        if self._last is None or self._last[0] is not weights:
            at_level = self._members @ weights
            self._last = weights, at_level, np.cumsum(at_level, axis=0)
        return self._last[1:]

    def reach(self, other: "_Side", ties: bool = True) -> Integers:
        """For each level of `other`, the last of this side's that is accepted with it, or before it."""
        return np.append(0, self._levels.searchsorted(other._levels, "right" if ties else "left"))


class Ranking:
    """Rows are accepted from the highest score down, and tied rows together."""

    def __init__(self, scores: Floats, positive: Booleans) -> None:
        self._positive, self._negative = _Side(scores, positive), _Side(scores, ~positive)
        self._false_with, self._true_with = self._negative.reach(self._positive), self._positive.reach(self._negative)
        self._true_before = self._positive.reach(self._negative, ties=False)
        self.auroc = Statistic(len(scores), self._auroc)
        self.prauc = Statistic(len(scores), self._prauc)
        self.fpr95 = Statistic(len(scores), self._fpr95)
        self.aurc = Statistic(len(scores), self._aurc)

    def _sweep(self, weights: Floats) -> tuple[Floats, Floats, Floats, Floats]:
        return *self._positive.sweep(weights), *self._negative.sweep(weights)

    def _auroc(self, weights: Floats) -> Floats:
        _, true, negative, false = self._sweep(weights)
        beaten = _dot(negative, true.take(self._true_before, 0) + true.take(self._true_with, 0)) / 2
        return np.asarray(beaten / (true[-1] * false[-1]))

    def _prauc(self, weights: Floats) -> Floats:
        positive, true, _, false = self._sweep(weights)
        return np.asarray(_dot(positive, _share(true, false.take(self._false_with, 0))) / true[-1])

    def _fpr95(self, weights: Floats) -> Floats:
        _, true, _, false = self._sweep(weights)
        # With whole counts this is exact wherever it is whole, which a product with 0.95 is not.
        level = [np.searchsorted(column, column[-1] * 19 / 20) for column in true.T]
        return np.asarray(false[self._false_with[level], np.arange(false.shape[1])] / false[-1])

    def _aurc(self, weights: Floats) -> Floats:
        positive, true, negative, false = self._sweep(weights)
        at_positives = _dot(positive, _share(false.take(self._false_with, 0), true))
        at_negatives = _dot(negative, _share(false, true.take(self._true_with, 0)))
        return np.asarray((at_positives + at_negatives) / (true[-1] + false[-1]))


def prauc_by_line(scores: Floats, positives: int) -> Floats:
    """The PRAUC of many candidate scores at once, one candidate a line, whose first columns are the positives."""
    precisions = np.empty(len(scores))
    for line, (every, own) in enumerate(zip(np.sort(-scores), np.sort(-scores[:, :positives]), strict=True)):
        precisions[line] = (own.searchsorted(own, "right") / every.searchsorted(own, "right")).mean()
    return precisions


def _dot(left: Floats, right: Floats) -> Floats:
    return np.asarray(np.einsum("ij,ij->j", left, right))


def _share(part: Floats, rest: Floats) -> Floats:
    whole = part + rest
    # A resample can leave the top levels empty.
    whole += 1e-300
    return np.divide(part, whole, out=whole)
