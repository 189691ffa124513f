"""A window's share out of scope, accuracy and accepted error, from its readings and the reference rows.

Traffic is taken to be a mixture of the reference's in-scope and out-of-scope rows. With g a message's chance of being
out of scope, the mixture's share is

    (mean g in the window - mean g in scope) / (mean g out of scope - mean g in scope)

which is right however g is calibrated (Bella et al. 2010), and as precise as EM (Saerens et al. 2002) when g is the
chance at that very share. So the two are iterated.

Uncertainty is carried as arrays of draws, in each of which row 0 is the best estimate.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy

from calibrant.arrays import Booleans, Floats, Integers
from calibrant.deploy.export.reference_rows import Readings, ReferenceRows

_DRAWS, _PROPOSALS = 400, 2000
_NEWTON_STEPS, _HALVINGS, _WIDEST_SHIFT = 25, 15, 40.0
# The columns of a cell: messages that are alike in all of these are counted together.
_ONE, _SCOPE, _RIGHT, _CONFIDENT, _REFUSED = range(5)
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

    @classmethod
    def counted(cls, hits: int, rows: int) -> "Interval":
        """Clopper and Pearson's."""
        low = scipy.special.betaincinv(hits, rows - hits + 1, 0.025) if hits else 0.0
        high = scipy.special.betaincinv(hits + 1, rows - hits, 0.975) if hits < rows else 1.0
        return cls(hits / rows, float(low), float(high))

    def widened(self, down: float, up: float) -> "Interval":
        return Interval(self.value, max(self.low - down, 0.0), min(self.high + up, 1.0))


def _logistic_draws(design: Floats, targets: Booleans, generator: np.random.Generator) -> Floats:
    """Draws × coefficients, from their posterior under a normal prior around 0 and half a row of each outcome.

    Laplace's approximation only proposes them. Where no row is wrong, half of it lies where nearly all would be.
    """
    cells, places, rows = np.unique(design, axis=0, return_inverse=True, return_counts=True)
    half = rows / max(2 * len(design), 1)
    hits, trials = np.bincount(places.ravel(), targets, len(cells)) + half, rows + 2 * half
    precision, best = np.diag(_PRIOR_SPREAD**-2.0), np.zeros(design.shape[1])
    for _ in range(_NEWTON_STEPS):
        chance = scipy.special.expit(cells @ best)
        curvature = (cells.T * trials * chance * (1 - chance)) @ cells + precision
        best = best + np.linalg.solve(curvature, cells.T @ (hits - trials * chance) - precision @ best)
    steps = generator.normal(size=(_PROPOSALS, len(best)))
    proposed = best + steps @ np.linalg.cholesky(np.linalg.inv(curvature)).T
    log_odds = proposed @ cells.T
    posterior = log_odds @ hits - np.logaddexp(0, log_odds) @ trials - ((proposed / _PRIOR_SPREAD) ** 2).sum(1) / 2
    weights = scipy.special.softmax(posterior + (steps**2).sum(1) / 2)
    return np.vstack([best, generator.choice(proposed, _DRAWS, p=weights)])


def _resampled(counts: Floats, squares: Floats, generator: np.random.Generator) -> Floats:
    """Draws × cells: each cell's share of the rows, by the Bayesian bootstrap.

    `squares` sums the squared sizes of the clusters in each cell, and equals `counts` if every row stands alone.
    """
    scale = np.maximum(squares, 1) / np.maximum(counts, 1)
    weights = np.vstack([counts, generator.gamma(counts / scale, scale, size=(_DRAWS, len(counts)))])
    return np.asarray(weights / weights.sum(1, keepdims=True))


def _counted(values: np.ndarray, clusters: Integers) -> tuple[Floats, Floats, Floats]:
    """The distinct rows of `values`, how often each comes, and the `squares` of `_resampled`."""
    units, sizes = np.unique(np.column_stack([values, clusters]), axis=0, return_counts=True)
    distinct, places = np.unique(units[:, :-1], axis=0, return_inverse=True)
    counts, squares = (np.asarray(np.bincount(places.ravel(), each), np.float64) for each in (sizes, sizes**2))
    return distinct, counts, squares


def _shifted_to(log_odds: Floats, shares: Floats, means: Floats) -> Floats:
    """Draws × cells of chances. Each draw's log-odds are moved alike, so that its chances average to its mean."""
    odds, shift = np.exp(-np.clip(log_odds, -60, 60)), np.zeros(len(means))
    for halving in range(1, _HALVINGS + 1):
        chances = 1 / (1 + odds * np.exp(-shift)[:, None])
        shift += np.sign(means - np.einsum("dc,dc->d", shares, chances)) * _WIDEST_SHIFT / 2**halving
    return np.asarray(chances)


@dataclass(frozen=True)
class Estimate:
    """Shares of a window. One is None where the export lacks out-of-scope rows, or accepts nothing."""

    oos_rate: Interval | None
    accuracy: Interval
    accepted_error: Interval | None
    # By how much the window has more messages than the mixture with chances near a half, and with odd words.
    borderline: Interval
    misspelt: Interval

    def doubting(self, unlike: float, accepted: float) -> "Estimate":
        """With intervals that allow anything of a share of the messages, which are `unlike` the reference rows.

        `accepted` is the share of the window that was accepted.
        """
        error, rate = self.accepted_error, self.oos_rate
        return replace(
            self,
            oos_rate=rate and rate.widened(unlike, unlike),
            accuracy=self.accuracy.widened(unlike, unlike),
            accepted_error=error and error.widened(error.low, unlike / accepted) if unlike else error,
        )


class TrafficMixture:
    """An export's reference rows, fitted once to estimate any window. `accept_at` is its threshold, if it has one."""

    def __init__(self, reference: ReferenceRows, accept_at: float | None) -> None:
        self.reference, self._accept_at, generator = reference, accept_at, np.random.default_rng(0)
        self.knows_scope = bool(min(reference.outside.sum(), (~reference.outside).sum()) >= _FEWEST_OF_A_KIND)
        self._outside = outside = reference.outside & self.knows_scope
        self._cells = self._cells_of(reference.readings)
        self._knows_refusals = self._cells[:, _REFUSED].sum() >= _FEWEST_OF_A_KIND
        answered = ~outside & (self._cells[:, _REFUSED] == 0)
        self._right = _logistic_draws(self._cells[answered], reference.correct[answered], generator)
        self._out_of_scope = _logistic_draws(self._cells, outside, generator)
        # Draws × rows, for the in-scope rows and for the others.
        kinds = ~outside, outside if self.knows_scope else ~outside
        self._kinds = [_resampled(rows * 1.0, rows * 1.0, generator) for rows in kinds]

    def estimate(self, window: Readings, is_accepted: Booleans, texts: Integers) -> Estimate:
        """`texts` is equal for repeats. The same messages, in any order, give the same estimate."""
        generator = np.random.default_rng(1)
        # A sample of traffic has met the frequent texts. Otherwise a text is one draw, however often it is sent.
        clusters = np.arange(len(window)) if self.reference.marks.is_traffic else texts
        cells, counts, squares = _counted(np.column_stack([self._cells_of(window), is_accepted]), clusters)
        cells, accepted, shares = cells[:, :-1], cells[:, -1] == 1, _resampled(counts, squares, generator)
        rate: Floats = np.zeros(_DRAWS + 1)
        right = scipy.special.expit(self._right @ cells.T) * (1 - cells[:, _REFUSED])
        # The mixture cannot place refusals if the reference has hardly any, so they are counted as out of scope.
        placed = shares * (self._knows_refusals | (cells[:, _REFUSED] == 0))
        rest = placed.sum(1, keepdims=True)
        placed = np.where(rest > 0, placed / np.maximum(rest, 1e-300), shares)
        if self.knows_scope:
            rate = self._oos_rate(cells, placed)
            right *= 1 - _shifted_to(self._out_of_scope @ cells.T, placed, np.clip(rate, 1e-4, 1 - 1e-4))

        def share_right(among: Booleans | slice) -> Floats:
            """Draws, with the luck of the rows themselves."""
            chances, own = right[:, among], shares[:, among] / shares[:, among].sum(1, keepdims=True)
            spread = np.sqrt(chances * (1 - chances) @ squares[among]) / counts[among].sum()
            return np.asarray((own * chances).sum(1) + np.r_[0, generator.normal(size=_DRAWS)] * spread)

        mixed = (1 - rate[:, None]) * self._kinds[0] + rate[:, None] * self._kinds[1]
        # Clearer messages than the reference's, such as repeats of remembered ones, do no harm.
        gaps = [_gaps(abs(cells[:, each]), placed, abs(self._cells[:, each]), mixed) for each in (_SCOPE, _RIGHT)]
        odd, times, odd_squares = _counted(window.odd_words, clusters)
        odd_shares, usual_odd = _resampled(times, odd_squares, generator), self.reference.readings.odd_words
        return Estimate(
            oos_rate=Interval.of(1 - rest[:, 0] * (1 - rate)) if self.knows_scope else None,
            accuracy=Interval.of(share_right(slice(None))),
            accepted_error=Interval.of(1 - share_right(accepted)) if accepted.any() and self._accept_at else None,
            borderline=_largest(np.hstack(gaps)),
            misspelt=_largest(-_gaps(odd[:, 0], odd_shares, usual_odd, mixed)),
        )

    def oos_rate_of(self, readings: Readings) -> float:
        """The best estimate alone."""
        return float(self._oos_rate(self._cells_of(readings), np.full((1, len(readings)), 1 / len(readings)))[0])

    def _oos_rate(self, cells: Floats, shares: Floats) -> Floats:
        best, rate = self._out_of_scope[0], np.array([0.5])
        for _ in range(3):
            # At the extremes, a few rows in one tail would decide.
            shift = scipy.special.logit(np.clip(rate[0], 0.1, 0.9)) - scipy.special.logit(self._outside.mean())
            inside, outside = (kind @ scipy.special.expit(self._cells @ best + shift) for kind in self._kinds)
            seen = shares @ scipy.special.expit(cells @ best + shift)
            rate = np.clip((seen - inside) / np.maximum(outside - inside, 1e-9), 0, 1)
        return rate

    def _cells_of(self, readings: Readings) -> Floats:
        confidence, refused = readings.confidence.astype(np.float64), readings.confidence == 0
        has_scope = ~np.isnan(readings.in_scope)
        in_scope = np.where(has_scope, readings.in_scope, 0.5)
        right = np.where(has_scope, np.minimum(confidence / np.maximum(in_scope, 1e-30), 1), confidence)
        chances = np.column_stack([in_scope, np.where(refused, 0.5, right)])
        log_odds = np.clip(scipy.special.logit(chances), -_LARGEST_LOG_ODDS, _LARGEST_LOG_ODDS)
        log_odds = np.round(log_odds / _STEP) * _STEP + 0.0
        # No decision: it lets the curves fit the rows on either side of the threshold.
        return np.column_stack([np.ones(len(readings)), log_odds, confidence >= (self._accept_at or np.inf), refused])


def _gaps(seen: np.ndarray, seen_shares: Floats, known: np.ndarray, known_shares: Floats) -> Floats:
    """Draws × values: the window's share at or below each value, less the reference's."""
    values = np.union1d(seen, known)
    return np.asarray(seen_shares @ (seen[:, None] <= values) - known_shares @ (known[:, None] <= values))


def _largest(gaps: Floats) -> Interval:
    return Interval.of(gaps[:, gaps[0].argmax()])
