"""Every metric is a function of row weights, so a resample is a column of counts and sorting happens once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from calibrant.arrays import Floats, Integers
from calibrant.hashing import seed_of

# Running sums down the columns are several times slower once a block outgrows the cache.
_CELLS_AT_ONCE = 250_000
# At a true ECE of zero the bias is 1 / (√2 - 1) = 2.4 times the drift, and elsewhere less. The rest allows for the
# drift's own chance. The view `leaderboard` has the same factor.
_BIAS_PER_DRIFT = 3


@dataclass
class Statistic:
    rows: int
    # Weights of shape (rows, m) to m values.
    of: Callable[[Floats], Floats]


def unweighted(statistic: Statistic) -> float:
    return float(statistic.of(np.ones((statistic.rows, 1)))[0])


def mean_of(values: Floats) -> Statistic:
    return Statistic(len(values), lambda weights: values @ weights / weights.sum(0))


def resample(
    statistics: Sequence[Statistic], groups: Sequence[int], weights: Floats, resamples: int
) -> list[tuple[float, Floats]]:
    """Each statistic's value, and its values over resamples drawn within each group of rows.

    The draws depend only on the groups' sizes, so all methods, models and noisy copies of the
    same rows share them, and their differences are paired.
    """
    counts = [_counts(size, position, resamples) for position, size in enumerate(groups)]
    draws = np.empty((len(statistics), resamples))
    width = max(_CELLS_AT_ONCE // len(weights), 8)
    for start in range(0, resamples, width):
        block = np.concatenate([group[:, start : start + width] for group in counts]) * weights[:, None]
        for values, statistic in zip(draws, statistics, strict=True):
            values[start : start + width] = statistic.of(block)
    return [(float(s.of(weights[:, None])[0]), values) for s, values in zip(statistics, draws, strict=True)]


def interval(draws: Floats) -> tuple[float, float]:
    low, high = np.quantile(draws, [0.025, 0.975])
    return float(low), float(high)


def biased_interval(value: float, draws: Floats) -> tuple[float, float]:
    """The interval of a figure that chance pushes one way, as it pushes an ECE up, or of a difference of two.

    A resample adds chance a second time, so the draws drift from the figure, even past it. They are centred on it
    again, and the interval is stretched the other way for the drift that the figure itself has had.
    """
    drift = float(draws.mean()) - value
    low, high = interval(draws - drift)
    return low - _BIAS_PER_DRIFT * max(drift, 0), high - _BIAS_PER_DRIFT * min(drift, 0)


@lru_cache(maxsize=8)
def _counts(size: int, position: int, resamples: int) -> Integers:
    generator = np.random.default_rng(seed_of("bootstrap", size, position))
    counts = np.empty((resamples, size), np.uint8)
    for row in counts:
        row[:] = np.bincount(generator.integers(size, size=size), minlength=size)
    return np.ascontiguousarray(counts.T)
