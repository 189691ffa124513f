import numpy as np
from numpy.typing import ArrayLike

from calibrant.arrays import Floats
from calibrant.calibrators._base import Calibrator, FitRows, Sample
from calibrant.calibrators._maths import (
    check_oos_rate,
    log_odds,
    log_sigmoid,
    log_softmax,
    mix_with_uniform,
    traffic_weights,
)
from calibrant.calibrators._solvers import minimise, rising_logistic, with_intercept
from calibrant.calibrators._temperature import best_temperature, note_bound, temperature_bounds, unit_of
from calibrant.signals import Signal

_RIDGE = 1e-3
# The share of out-of-scope traffic to allow for when the user states none.
UNSTATED_RATE = 0.03
IDLE_RATE = "oos_rate had no effect, because there were no out-of-scope rows to fit on; add some"


class DacPlus(Calibrator):
    """A confidence that holds on clean text, under noise and out of scope. docs/evidence/dac-plus.md has the evidence.

    With x the standardised distances, and every slope at least 0:

        in scope   p = w × softmax(logits / T) + (1 - w) / K,  T = exp(c + e·x),  w = sigmoid(-a - b·x)
        scope      s = sigmoid(-f - g·x + h × log-odds of p), the chance that the row is in scope

    Both are fitted by log loss; s needs out-of-scope rows, and is 1 without them. With `oos_rate`,
    `predict_proba` is p and `confidence` is s × max p. Without it, both come from s × p + (1 - s) / K,
    with s fitted for 3% out-of-scope traffic. Corrupted copies get `shift_weight` of the in-scope loss.

    `distances` may have any number of columns, or be left out.
    """

    signals = (
        Signal("knn_whitened"),
        Signal("unfamiliar_words", "texts"),
        Signal(None, "tokens_per_word"),
        Signal("mahalanobis_normalised", "mean_embeddings"),
    )
    signals_are_optional = True
    ood_rows = "optional"
    fit_noise = (("random", 2), ("random", 3))

    def __init__(self, oos_rate: float | None = None, shift_weight: float = 0.5) -> None:
        self.oos_rate = oos_rate
        self.shift_weight = shift_weight

    def check_settings(self) -> None:
        check_oos_rate(self.oos_rate)
        if not 0 <= self.shift_weight < 1:
            raise ValueError(f"shift_weight must be at least 0 and below 1, not {self.shift_weight}")

    def in_scope(self, logits: ArrayLike, distances: ArrayLike | None = None) -> Floats | None:
        """s for each row, or None if it was fitted without out-of-scope rows."""
        rows = self._as_fitted(logits, distances)
        return None if self.scope_ is None else np.exp(self._log_scope(self._in_scope(*rows), *rows))

    def _label_chances(self, logits: Floats, distances: Floats) -> Floats:
        return np.exp(self._in_scope(logits, distances))

    def _fit(self, rows: FitRows) -> None:
        self._fit_scales(rows)
        inside = Sample.of(rows.clean, rows.shifted)
        share = self.shift_weight if len(rows.shifted) else 0.0
        weights = traffic_weights(len(rows.clean), len(rows.shifted), share)
        self._fit_gate(inside, weights, rows.clean)
        if rows.clean.correct.all():
            self.notes_.append("no calibration row was a mistake, so the confidence is a guess; calibrate on more rows")
        self.scope_: Floats | None = None
        if len(rows.out_of_scope):
            self._fit_scope(rows)
        elif self.oos_rate is not None:
            self.notes_.append(IDLE_RATE)

    def _fit_scales(self, rows: FitRows) -> None:
        typical = rows.clean.distances.mean(0)
        self.typical_ = np.where(typical > 0, typical, 1.0)
        clean = np.log1p(rows.clean.distances / self.typical_)
        # A signal that barely varies on clean rows must not be blown up.
        self.centre_, self.spread_ = clean.mean(0), np.maximum(clean.std(0), 0.02)
        # Nearer than the clean rows come, as a repeat of a training text is, earns no more confidence.
        self.lowest_ = np.quantile(clean, 0.01, axis=0)

    def _standardised(self, distances: Floats) -> Floats:
        return np.asarray((np.maximum(np.log1p(distances / self.typical_), self.lowest_) - self.centre_) / self.spread_)

    def _fit_gate(self, inside: Sample, weights: Floats, clean: Sample) -> None:
        design, rows = with_intercept(self._standardised(inside.distances)), np.arange(len(inside))
        slopes, classes = design.shape[1] - 1, inside.logits.shape[1]
        # A Gaussian prior: the model as it is, with a gate that is nearly open. It matters only for few rows.
        prior = np.r_[np.log(unit_of(clean.logits)), np.zeros(slopes), -4.0, np.full(slopes, 0.3)]
        penalty = np.r_[1, np.full(slopes, 4), 0.25, np.full(slopes, 1)] / len(clean)

        def loss(theta: Floats) -> tuple[float, Floats]:
            log_temperature, doubt = design @ theta[: slopes + 1], design @ theta[slopes + 1 :]
            log_soft = log_softmax(inside.logits * np.exp(-_bounded(log_temperature))[:, None])
            kept = log_sigmoid(-doubt) + log_soft[rows, inside.labels]
            log_truth = np.logaddexp(kept, log_sigmoid(doubt) - np.log(classes))
            # The share of the true class's probability that comes from the model, not from the uniform.
            trusted = np.exp(kept - log_truth)
            by_temperature = trusted * (log_soft[rows, inside.labels] - (np.exp(log_soft) * log_soft).sum(1))
            by_temperature *= log_temperature == _bounded(log_temperature)
            by_doubt = trusted - np.exp(log_sigmoid(-doubt))
            gradient = np.r_[(weights * by_temperature) @ design, (weights * by_doubt) @ design]
            offset = theta - prior
            return float(penalty @ offset**2 / 2 - weights @ log_truth), gradient + penalty * offset

        start = np.r_[prior[0] if clean.correct.all() else np.log(best_temperature(clean)), prior[1:]]
        rising = [(0.0, 20.0)] * slopes
        bounds = [tuple(np.log(temperature_bounds(clean.logits))), *rising, (-20.0, 20.0), *rising]
        self.temperature_, self.gate_ = np.split(minimise(loss, start, bounds), 2)
        note_bound(np.exp(self.temperature_[0]), clean.logits, self.notes_)

    def _fit_scope(self, rows: FitRows) -> None:
        rate = self.oos_rate or UNSTATED_RATE
        both = Sample.of(rows.clean, rows.out_of_scope)
        weights = traffic_weights(len(rows.clean), len(rows.out_of_scope), rate)
        features = self._scope_features(self._in_scope(both.logits, both.distances), both.logits, both.distances)
        self.scope_ = rising_logistic(features, both.labels < 0, weights, _RIDGE * 4 * rate * (1 - rate))

    def _in_scope(self, logits: Floats, distances: Floats) -> Floats:
        design = with_intercept(self._standardised(distances))
        log_soft = log_softmax(logits * np.exp(-_bounded(design @ self.temperature_))[:, None])
        return mix_with_uniform(log_soft, log_sigmoid(-design @ self.gate_)[:, None])

    def _scope_features(self, in_scope: Floats, logits: Floats, distances: Floats) -> Floats:
        return np.column_stack([self._standardised(distances), -log_odds(in_scope, logits.argmax(1))])

    def _log_scope(self, in_scope: Floats, logits: Floats, distances: Floats) -> Floats:
        if self.scope_ is None:
            return np.zeros(len(logits))
        return log_sigmoid(-with_intercept(self._scope_features(in_scope, logits, distances)) @ self.scope_)

    def _log_proba(self, logits: Floats, distances: Floats) -> Floats:
        in_scope = self._in_scope(logits, distances)
        if self.oos_rate is not None:
            return in_scope
        return mix_with_uniform(in_scope, self._log_scope(in_scope, logits, distances)[:, None])

    def _log_odds(self, logits: Floats, distances: Floats) -> Floats:
        if self.oos_rate is None:
            return super()._log_odds(logits, distances)
        in_scope = self._in_scope(logits, distances)
        right = log_sigmoid(log_odds(in_scope, logits.argmax(1))) + self._log_scope(in_scope, logits, distances)
        return np.asarray(right - np.log(-np.expm1(right)))


def _bounded(log_temperature: Floats) -> Floats:
    return np.clip(log_temperature, -20, 20)
