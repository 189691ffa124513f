"""A window's share out of scope, accuracy and accepted error, from its readings and the reference rows.

Traffic is taken to be a mixture of the reference's in-scope and out-of-scope rows. With g a message's chance of being
out of scope, the mixture's share is

    (mean g in the window - mean g in scope) / (mean g out of scope - mean g in scope)

which is right however g is calibrated (Bella et al. 2010), and as precise as EM (Saerens et al. 2002) when g is the
chance at that very share. So the two are iterated.

Uncertainty is carried as arrays of draws, in each of which row 0 is the best estimate.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from calibrant.arrays import Booleans, Floats
from calibrant.deploy.export.reference_rows import Readings, ReferenceRows, is_accepted

_DRAWS = 400
_NEWTON_STEPS, _HALVINGS, _WIDEST_SHIFT = 25, 18, 40.0
# The columns of a cell: messages that are alike in all of these are counted together.
_ONE, _SCOPE, _RIGHT, _ACCEPTED, _REFUSED = range(5)
_PRIOR_SPREAD = np.array([10.0, 2.0, 2.0, 1.0, 3.0])
_STEP, _LARGEST_LOG_ODDS = 0.5, 12.0
_FEWEST_OF_A_KIND = 10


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


def _logistic_draws(design: Floats, targets: Booleans, prior_spread: Floats, generator: np.random.Generator) -> Floats:
    """Draws × coefficients, from the Laplace approximation to their posterior under a normal prior around 0."""
    precision, best = np.diag(prior_spread**-2.0), np.zeros(design.shape[1])
    for _ in range(_NEWTON_STEPS):
        chance = expit(design @ best)
        curvature = (design.T * chance * (1 - chance)) @ design + precision
        best = best + np.linalg.solve(curvature, design.T @ (targets - chance) - precision @ best)
    return np.vstack([best, generator.multivariate_normal(best, np.linalg.inv(curvature), _DRAWS, method="cholesky")])


def _resampled(counts: Floats, generator: np.random.Generator) -> Floats:
    """Draws × cells: each cell's share of the rows, by the Bayesian bootstrap."""
    weights = np.vstack([counts, generator.gamma(counts, size=(_DRAWS, len(counts)))])
    return np.asarray(weights / weights.sum(1, keepdims=True))


def _shifted_to(log_odds: Floats, shares: Floats, means: Floats) -> Floats:
    """Draws × cells of chances. Each draw's log-odds are moved alike, so that its chances average to its mean."""
    odds, shift = np.exp(-np.clip(log_odds, -60, 60)), np.zeros(len(means))
    for halving in range(1, _HALVINGS + 1):
        chances = 1 / (1 + odds * np.exp(-shift)[:, None])
        shift += np.sign(means - np.einsum("dc,dc->d", shares, chances)) * _WIDEST_SHIFT / 2**halving
    return np.asarray(chances)


@dataclass(frozen=True)
class Estimate:
    """Shares of a window. One is None where the export lacks out-of-scope rows or thresholds, or accepts nothing."""

    oos_rate: Interval | None
    accuracy: Interval
    accepted: Interval | None
    accepted_error: Interval | None
    # By how much the window has more messages than the mixture with chances near a half, and with odd words.
    borderline: Interval
    misspelt: Interval


class TrafficMixture:
    """An export's reference rows, fitted once to estimate any window. `accept_at` is its threshold, if it has one."""

    def __init__(self, reference: ReferenceRows, accept_at: float | None) -> None:
        self.reference, self._accept_at, generator = reference, accept_at, np.random.default_rng(0)
        self.knows_scope = bool(min(reference.outside.sum(), (~reference.outside).sum()) >= _FEWEST_OF_A_KIND)
        self._outside = outside = reference.outside & self.knows_scope
        self._cells = self._cells_of(reference.readings)
        self._knows_refusals = self._cells[:, _REFUSED].sum() >= _FEWEST_OF_A_KIND
        answered = ~outside & (self._cells[:, _REFUSED] == 0)
        self._right = _logistic_draws(self._cells[answered], reference.correct[answered], _PRIOR_SPREAD, generator)
        self._out_of_scope = _logistic_draws(self._cells, outside, _PRIOR_SPREAD, generator)
        # Draws × rows, for the in-scope rows and for the others.
        kinds = ~outside, outside if self.knows_scope else ~outside
        self._kinds = [_resampled(rows * 1.0, generator) for rows in kinds]

    def estimate(self, window: Readings) -> Estimate:
        """The same readings, in any order, give the same estimate."""
        generator = np.random.default_rng(1)
        cells, counts = self._counted(window)
        shares = _resampled(counts, generator)
        rate: Floats = np.zeros(_DRAWS + 1)
        right = expit(self._right @ cells.T) * (1 - cells[:, _REFUSED])
        # The mixture cannot place refusals if the reference has hardly any, so they are counted as out of scope.
        placed = shares * (self._knows_refusals | (cells[:, _REFUSED] == 0))
        rest = placed.sum(1, keepdims=True)
        placed = np.where(rest > 0, placed / np.maximum(rest, 1e-300), shares)
        if self.knows_scope:
            rate = self._oos_rate(cells, placed)
            right *= 1 - _shifted_to(self._out_of_scope @ cells.T, placed, np.clip(rate, 1e-4, 1 - 1e-4))
        accepted, error = cells[:, _ACCEPTED] == 1, None
        if accepted.any():
            error = Interval.of(1 - _mean(right[:, accepted], shares[:, accepted], counts[accepted].sum(), generator))
        mixed = (1 - rate[:, None]) * self._kinds[0] + rate[:, None] * self._kinds[1]
        # Clearer messages than the reference's, such as repeats of remembered ones, do no harm.
        gaps = [_gaps(abs(cells[:, each]), placed, abs(self._cells[:, each]), mixed) for each in (_SCOPE, _RIGHT)]
        odd, times = np.unique(window.odd_words, return_counts=True)
        usual_odd = self.reference.readings.odd_words
        return Estimate(
            oos_rate=Interval.of(1 - rest[:, 0] * (1 - rate)) if self.knows_scope else None,
            accuracy=Interval.of(_mean(right, shares, len(window), generator)),
            accepted=None if self._accept_at is None else Interval.of(shares @ accepted),
            accepted_error=error,
            borderline=_largest(np.hstack(gaps)),
            misspelt=_largest(-_gaps(odd, _resampled(times * 1.0, generator), usual_odd, mixed)),
        )

    def expected_unaccepted(self, estimate: Estimate) -> Floats:
        """Each reference row's share of a window that has this estimate, and 0 for a row that is accepted."""
        rate = estimate.oos_rate.value if estimate.oos_rate else 0.0
        shares = (1 - rate) * self._kinds[0][0] + rate * self._kinds[1][0]
        return np.asarray(shares * ~self.accepts(self.reference.readings))

    def accepts(self, readings: Readings) -> Booleans:
        """Which of these messages the export accepts."""
        return is_accepted(readings.confidence, self._accept_at)

    def _oos_rate(self, cells: Floats, shares: Floats) -> Floats:
        best, rate = self._out_of_scope[0], np.array([0.5])
        for _ in range(3):
            # At the extremes, a few rows in one tail would decide.
            shift = logit(np.clip(rate[0], 0.1, 0.9)) - logit(self._outside.mean())
            inside, outside = (kind @ expit(self._cells @ best + shift) for kind in self._kinds)
            rate = np.clip((shares @ expit(cells @ best + shift) - inside) / np.maximum(outside - inside, 1e-9), 0, 1)
        return rate

    def _cells_of(self, readings: Readings) -> Floats:
        confidence, refused = readings.confidence.astype(np.float64), readings.confidence == 0
        has_scope = ~np.isnan(readings.in_scope)
        in_scope = np.where(has_scope, readings.in_scope, 0.5)
        right = np.where(has_scope, np.minimum(confidence / np.maximum(in_scope, 1e-30), 1), confidence)
        chances = np.column_stack([in_scope, np.where(refused, 0.5, right)])
        log_odds = np.round(np.clip(logit(chances), -_LARGEST_LOG_ODDS, _LARGEST_LOG_ODDS) / _STEP) * _STEP + 0.0
        accepted = self.accepts(readings) & (self._accept_at is not None)
        return np.column_stack([np.ones(len(readings)), log_odds, accepted, refused])

    def _counted(self, window: Readings, chunk: int = 20_000) -> tuple[Floats, Floats]:
        """The window's distinct cells and how many messages each has. A chunk at a time keeps memory low."""
        chunks = np.array_split(np.arange(len(window)), len(window) // chunk + 1)
        found = [np.unique(self._cells_of(window.take(rows)), axis=0, return_counts=True) for rows in chunks]
        cells, places = np.unique(np.concatenate([each[0] for each in found]), axis=0, return_inverse=True)
        return cells, np.bincount(places.ravel(), np.concatenate([each[1] for each in found])).astype(np.float64)


def _mean(chances: Floats, shares: Floats, rows: float, generator: np.random.Generator) -> Floats:
    """Draws of the share of rows that come out right, with the luck of the rows themselves."""
    shares = shares / shares.sum(1, keepdims=True)
    luck = np.r_[0, generator.normal(size=_DRAWS)] * np.sqrt((shares * chances * (1 - chances)).sum(1) / rows)
    return np.asarray((shares * chances).sum(1) + luck)


def _gaps(seen: np.ndarray, seen_shares: Floats, known: np.ndarray, known_shares: Floats) -> Floats:
    """Draws × values: the window's share at or below each value, less the reference's."""
    values = np.union1d(seen, known)
    return np.asarray(seen_shares @ (seen[:, None] <= values) - known_shares @ (known[:, None] <= values))


def _largest(gaps: Floats) -> Interval:
    return Interval.of(gaps[:, gaps[0].argmax()])
