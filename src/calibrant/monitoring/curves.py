"""Logistic curves with their uncertainty. In every array of draws, row 0 is the best estimate."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from calibrant.arrays import Booleans, Floats

DRAWS = 400
_NEWTON_STEPS, _HALVINGS, _WIDEST_SHIFT = 25, 18, 40.0


class Interval(NamedTuple):
    """A fraction with its 95% interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, draws: Floats, least: float = 0.0) -> "Interval":
        """The best estimate, within the middle 95% of the other draws."""
        value, low, high = np.clip([draws[0], *np.quantile(draws[1:], [0.025, 0.975])], least, 1).tolist()
        return cls(value, min(low, value), max(high, value))


def logistic_draws(design: Floats, targets: Booleans, prior_spread: Floats, generator: np.random.Generator) -> Floats:
    """Draws × coefficients, from the Laplace approximation to their posterior under a normal prior around 0."""
    precision, best = np.diag(prior_spread**-2.0), np.zeros(design.shape[1])
    for _ in range(_NEWTON_STEPS):
        chance = expit(design @ best)
        curvature = (design.T * chance * (1 - chance)) @ design + precision
        best = best + np.linalg.solve(curvature, design.T @ (targets - chance) - precision @ best)
    return np.vstack([best, generator.multivariate_normal(best, np.linalg.inv(curvature), DRAWS, method="cholesky")])


def resampled(counts: Floats, generator: np.random.Generator) -> Floats:
    """Draws × cells: each cell's share of the rows, by the Bayesian bootstrap."""
    weights = np.vstack([counts, generator.gamma(counts, size=(DRAWS, len(counts)))])
    return np.asarray(weights / weights.sum(1, keepdims=True))


def shifted_to(log_odds: Floats, shares: Floats, means: Floats) -> Floats:
    """Draws × cells of chances. Each draw's log-odds are moved alike, so that its chances average to its mean."""
    odds, shift = np.exp(-np.clip(log_odds, -60, 60)), np.zeros(len(means))
    for halving in range(1, _HALVINGS + 1):
        chances = 1 / (1 + odds * np.exp(-shift)[:, None])
        shift += np.sign(means - np.einsum("dc,dc->d", shares, chances)) * _WIDEST_SHIFT / 2**halving
    return np.asarray(chances)
