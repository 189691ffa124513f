"""Small bounded optimisations, which raise when they fail."""

from collections.abc import Callable, Sequence

import numpy as np

from calibrant.arrays import Booleans, Floats
from calibrant.calibrators._maths import expit

Bounds = Sequence[tuple[float | None, float | None]]


def minimise(loss: Callable[[Floats], tuple[float, Floats]], start: Floats, bounds: Bounds) -> Floats:
    """`loss` gives its value and its gradient."""
    from scipy.optimize import minimize

    result = minimize(loss, start, jac=True, bounds=bounds, method="L-BFGS-B", options={"ftol": 1e-12, "gtol": 1e-7})
    lows, highs = np.array(bounds, dtype=float).T
    blocked = ((result.x <= lows) & (result.jac > 0)) | ((result.x >= highs) & (result.jac < 0))
    # The line search also gives up when it is already at the bottom, which is no failure.
    if not np.isfinite(result.fun) or not (result.success or np.abs(result.jac[~blocked]).max(initial=0) < 1e-4):
        raise RuntimeError(f"the fit did not converge: {result.message}")
    return np.asarray(result.x)


def with_intercept(features: Floats) -> Floats:
    return np.column_stack([np.ones(len(features)), features])


def rising_logistic(features: Floats, targets: Floats | Booleans, weights: Floats, ridge: float) -> Floats:
    """An intercept, then slopes that are never negative."""
    design, shares = with_intercept(features), weights / weights.sum()
    penalty = np.r_[0, np.full(features.shape[1], ridge)]

    def loss(theta: Floats) -> tuple[float, Floats]:
        odds = design @ theta
        value = shares @ (np.logaddexp(0, odds) - targets * odds) + penalty @ theta**2 / 2
        return float(value), (shares * (expit(odds) - targets)) @ design + penalty * theta

    return minimise(loss, np.zeros(design.shape[1]), [(None, None)] + [(0, None)] * features.shape[1])
