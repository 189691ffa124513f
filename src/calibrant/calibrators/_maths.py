"""Probabilities in log space, and small bounded fits.

Log space, because softmax rounds to 1 long before its log-odds stop telling rows apart.
"""

from collections.abc import Callable, Sequence

import numpy as np

from calibrant.arrays import Floats, Integers

Bounds = Sequence[tuple[float | None, float | None]]


def log_softmax(logits: Floats) -> Floats:
    shifted = logits - logits.max(1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(1, keepdims=True)))


def log_odds(log_proba: Floats, predicted: Integers) -> Floats:
    """log(p / (1 - p)) of the predicted class. Logits give the same as their log-softmax."""
    rows = np.arange(len(log_proba))
    others = log_proba.copy()
    others[rows, predicted] = -np.inf
    runner_up = others.max(1)
    rest = runner_up + np.log(np.exp(others - runner_up[:, None]).sum(1))
    return np.asarray(log_proba[rows, predicted] - rest)


def expit(values: Floats) -> Floats:
    """As SciPy's, which the runtime does without."""
    with np.errstate(over="ignore"):
        return np.asarray(1 / (1 + np.exp(-values)))


def logit(chances: Floats) -> Floats:
    with np.errstate(divide="ignore"):
        return np.asarray(np.log(chances / (1 - chances)))


def log_sigmoid(values: Floats) -> Floats:
    return -np.logaddexp(0, -values)


def mix_with_uniform(log_proba: Floats, log_weight: Floats, classes: int) -> Floats:
    """log(w × p + (1 - w) / K)."""
    with np.errstate(divide="ignore"):
        log_uniform = np.log(-np.expm1(log_weight)) - np.log(classes)
    return np.asarray(np.logaddexp(log_weight + log_proba, log_uniform))


def entropy(log_proba: Floats) -> Floats:
    return np.asarray(-(np.exp(log_proba) * log_proba).sum(1))


def traffic_weights(inside: int, outside: int, oos_rate: float) -> Floats:
    """Weights for in-scope rows followed by out-of-scope ones, so that the latter are `oos_rate` of all."""
    return np.repeat([(1 - oos_rate) / inside, oos_rate / outside], [inside, outside])


def check_oos_rate(oos_rate: float) -> None:
    if not 0 < oos_rate < 1:
        raise ValueError(f"oos_rate must be a share between 0 and 1, such as 0.22, not {oos_rate}")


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


def rising_logistic(features: Floats, targets: Floats, weights: Floats, ridge: float) -> Floats:
    """An intercept, then slopes that are never negative."""
    design, shares = with_intercept(features), weights / weights.sum()
    penalty = np.r_[0, np.full(features.shape[1], ridge)]

    def loss(theta: Floats) -> tuple[float, Floats]:
        odds = design @ theta
        value = shares @ (np.logaddexp(0, odds) - targets * odds) + penalty @ theta**2 / 2
        return float(value), (shares * (expit(odds) - targets)) @ design + penalty * theta

    return minimise(loss, np.zeros(design.shape[1]), [(None, None)] + [(0, None)] * features.shape[1])
