"""Metrics that depend only on the order of the scores."""

import numpy as np
from scipy import sparse

from calibrant.arrays import Booleans, Floats
from calibrant.metrics._bootstrap import Statistic


class Ranking:
    """Rows from the highest score down. Tied rows form one level and are accepted together."""

    def __init__(self, scores: Floats, positive: Booleans) -> None:
        order = np.argsort(-scores, kind="stable")
        ranked, rows = scores[order], len(scores)
        level = np.cumsum(np.r_[False, ranked[1:] != ranked[:-1]])
        self._members = [
            sparse.csr_array((np.ones(side.sum()), (level[side], order[side])), shape=(level[-1] + 1, rows))
            for side in (positive[order], ~positive[order])
        ]
        self._last: tuple[Floats, list[Floats]] | None = None
        self.auroc = Statistic(rows, self._auroc)
        self.prauc = Statistic(rows, self._prauc)
        self.fpr95 = Statistic(rows, self._fpr95)
        self.aurc = Statistic(rows, self._aurc)

    @classmethod
    def of_groups(cls, inside: Floats, outside: Floats) -> "Ranking":
        return cls(np.r_[inside, outside], np.arange(len(inside) + len(outside)) < len(inside))

    def sweep(self, weights: Floats) -> list[Floats]:
        """Positive and negative weight at each level, then both summed down to each level."""
        if self._last is None or self._last[0] is not weights:
            at_level = [members @ weights for members in self._members]
            self._last = weights, [*at_level, *(np.cumsum(part, axis=0) for part in at_level)]
        return self._last[1]

    def _auroc(self, weights: Floats) -> Floats:
        positive, negative, true, false = self.sweep(weights)
        beaten = _dot(negative, true) - _dot(negative, positive) / 2
        return np.asarray(beaten / (true[-1] * false[-1]))

    def _prauc(self, weights: Floats) -> Floats:
        positive, _, true, false = self.sweep(weights)
        return np.asarray(_dot(positive, _share(true, false)) / true[-1])

    def _fpr95(self, weights: Floats) -> Floats:
        _, _, true, false = self.sweep(weights)
        # Whole counts times 20 and 19 are exact, where 0.95 is not.
        level = (true * 20 >= true[-1] * 19).argmax(0)
        return np.asarray(false[level, np.arange(false.shape[1])] / false[-1])

    def _aurc(self, weights: Floats) -> Floats:
        positive, negative, true, false = self.sweep(weights)
        return np.asarray(_dot(positive + negative, _share(false, true)) / (true[-1] + false[-1]))


def _dot(left: Floats, right: Floats) -> Floats:
    return np.asarray(np.einsum("ij,ij->j", left, right))


def _share(part: Floats, rest: Floats) -> Floats:
    # A resample can leave the top levels empty.
    return part / np.maximum(part + rest, 1e-300)
