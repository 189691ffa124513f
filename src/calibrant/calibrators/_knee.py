"""The knee of a trade-off between two costs."""

import numpy as np

from calibrant.arrays import Floats, Integers

_TIE = 1e-12


def pareto_front(x: Floats, y: Floats) -> Integers:
    """Indices of the points that nothing dominates, by rising x. Of repeated points, the first."""
    order = np.lexsort((y, x))
    best_before = np.r_[np.inf, np.minimum.accumulate(y[order])[:-1]]
    return np.asarray(order[y[order] < best_before])


def knee(x: Floats, y: Floats) -> int | None:
    """The maximum of Kneedle's difference curve on the front, the lower x on a tie. None if it has no bend.

    kneed's own answer is the first bend, not the largest, and is None on ties.
    """
    front = pareto_front(x, y)
    if len(front) < 3:
        return None
    from kneed import KneeLocator

    gaps = KneeLocator(x[front], y[front], curve="convex", direction="decreasing").y_difference
    return int(front[np.argmax(gaps >= gaps.max() - _TIE)]) if gaps.max() > _TIE else None
