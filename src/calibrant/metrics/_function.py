"""Any function of probabilities and labels as a statistic, so that it shares the resamples of every other figure."""

from collections.abc import Callable

import numpy as np

from calibrant.arrays import Floats, Integers
from calibrant.metrics._bootstrap import Statistic
from calibrant.metrics._calibration import FLOOR_DRAWS


class FunctionOfRows(Statistic):
    """A resample's weights are counts, so the function is given each row that many times, in arrays of its own."""

    def __init__(self, function: Callable[[Floats, Integers], float], probabilities: Floats, labels: Integers) -> None:
        self._function, self._probabilities = function, probabilities

        def of(weights: Floats) -> Floats:
            drawn = (np.repeat(np.arange(len(labels)), counts) for counts in weights.T.astype(np.int64))
            return np.array([function(probabilities[rows], labels[rows]) for rows in drawn])

        super().__init__(len(labels), of)

    def floor(self, otherwise: float) -> float:
        """What these probabilities would score on average if the labels were drawn from them, if that is defined."""
        below = np.cumsum(self._probabilities, axis=1)[:, :-1]
        labels = ((below <= chance).sum(1) for chance in np.random.default_rng(0).random((FLOOR_DRAWS, self.rows, 1)))
        values = np.array([self._function(self._probabilities.copy(), each) for each in labels])
        return float(defined.mean()) if len(defined := values[np.isfinite(values)]) else otherwise
