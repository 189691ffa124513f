"""The default method. docs/evidence/dac-plus.md has the reasons for its form, and the evidence."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self, cast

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
from calibrant.calibrators._temperature import best_temperature, note_bound
from calibrant.signals import DAMAGE, Signal

_SCOPE_RIDGE = 1e-3
# In rows' worth of log loss.
_GATE_RIDGE = 0.05
IDLE_RATE = "oos_rate had no effect, because there were no out-of-scope rows to fit on; add some"


class DacPlus(Calibrator):
    """A confidence that holds on clean text, under noise, in a new domain and out of scope.

    With x the standardised distances, m the share of damaged words beyond the usual, and every slope at least 0:

        in scope   p = w × softmax(logits / T) + (1 - w) / K,  T = T₀ exp(m² (c + e·x)),  w = exp(-m² (a + b·x))
        scope      s = sigmoid(-f - g·x + h × log-odds of p), less what the damage explains

    T₀ is temperature scaling's, so that is what an undamaged text gets, however new its words are. The rest of p is
    fitted on corrupted copies, which get `shift_weight` of the loss. s is the chance that the row is in scope, and
    needs out-of-scope rows. `predict_proba` is p. With `oos_rate`, `confidence` is s × max p. Without it no rate is
    assumed: `confidence` is max p, and s enters only `score`, which ranks.

    `distances` may have any number of columns, or be left out. If the last is `DamagedWords`'s, say so before `fit`
    with `expect(DacPlus.signals)`. Otherwise m is 1 when there are `shifted` rows, and a new domain is doubted too.
    """

    signals = (
        Signal("knn_whitened"),
        Signal("unfamiliar_words", "texts"),
        Signal(None, "tokens_per_word"),
        Signal("mahalanobis_normalised", "mean_embeddings"),
        DAMAGE,
    )
    signals_are_optional = True
    ood_rows = "optional"
    fit_noise = (("random", 2), ("random", 3))
    # Where m comes from: the last column, or nowhere, so that it is always 0 or always 1.
    damage_: Literal["measured", "none", "assumed"] = "assumed"
    heating_: Floats
    doubt_: Floats
    scope_: Floats | None

    def __init__(self, oos_rate: float | None = None, shift_weight: float = 0.5) -> None:
        self.oos_rate = oos_rate
        self.shift_weight = shift_weight

    @classmethod
    def load(cls, path: Path | str) -> Self:
        return cast(Self, super().load(path).as_saved())

    def as_saved(self) -> "DacPlus":
        """Itself, or the form that answers as it did if it was fitted by release 0.1 or 0.2."""
        if "usual_damage_" in vars(self):
            return self
        from calibrant.calibrators._dac_plus_saved import SavedDacPlus

        return SavedDacPlus.of(self)

    def check_settings(self) -> None:
        check_oos_rate(self.oos_rate)
        if not 0 <= self.shift_weight < 1:
            raise ValueError(f"shift_weight must be at least 0 and below 1, not {self.shift_weight}")

    def expect(self, signals: Sequence[Signal]) -> None:
        self.damage_ = "measured" if DAMAGE in signals else "none"

    def in_scope(self, logits: ArrayLike, distances: ArrayLike | None = None) -> Floats | None:
        """s for each row. None without `oos_rate`, or if it was fitted without out-of-scope rows."""
        rows = self._as_fitted(logits, distances)
        return np.exp(log_sigmoid(self._scope_odds(*rows))) if self._gives_scope else None

    def confidence_and_scope(self, logits: ArrayLike, distances: ArrayLike | None) -> tuple[Floats, Floats | None]:
        # A subclass may have its own way to either.
        if type(self) is not DacPlus or not self._gives_scope:
            return super().confidence_and_scope(logits, distances)
        rows = self._as_fitted(logits, distances)
        certainty = self._certainty(*rows)
        scope = self._scope_given(certainty, rows[1])
        return self._chance(logits, odds_of_both(certainty, scope)), np.exp(log_sigmoid(scope))

    @property
    def _gives_scope(self) -> bool:
        return self.scope_ is not None and self.oos_rate is not None

    def _fit(self, rows: FitRows) -> None:
        clean = rows.clean
        self._fit_scales(clean)
        if clean.correct.all():
            self.notes_.append("no calibration row was a mistake, so the confidence is a guess; calibrate on more rows")
            clean = Sample.of(clean, _likeliest_mistake(clean))
        self.base_temperature_ = best_temperature(clean)
        note_bound(self.base_temperature_, clean.logits, self.notes_)
        self._fit_gate(rows)
        self.scope_ = None
        if len(rows.out_of_scope):
            self._fit_scope(rows)
        elif self.oos_rate is not None:
            self.notes_.append(IDLE_RATE)

    def _fit_scales(self, clean: Sample) -> None:
        is_measured = self.damage_ == "measured"
        self.usual_damage_ = float(clean.distances[:, -1].mean()) if is_measured else 0.0
        distances = clean.distances[:, :-1] if is_measured else clean.distances
        self.typical_ = np.where(distances.mean(0) > 0, distances.mean(0), 1.0)
        scaled = np.log1p(distances / self.typical_)
        # A signal that barely varies on clean rows must not be blown up.
        self.centre_, self.spread_ = scaled.mean(0), np.maximum(scaled.std(0), 0.02)
        # Nearer than the clean rows come, as a repeat of a training text is, earns no more confidence.
        self.lowest_ = np.quantile(scaled, 0.01, axis=0)

    def _standardised(self, distances: Floats) -> Floats:
        """x, which leaves the damage out."""
        scaled = np.log1p(distances[:, : len(self.typical_)] / self.typical_)
        return np.asarray((np.maximum(scaled, self.lowest_) - self.centre_) / self.spread_)

    def _damage(self, distances: Floats) -> Floats:
        """The share of damaged words beyond that of a usual clean row, where it is measured."""
        if self.damage_ != "measured":
            return np.zeros(len(distances))
        return np.asarray(np.maximum(distances[:, -1] - self.usual_damage_, 0))

    def _gate_features(self, distances: Floats) -> Floats:
        damage = np.ones(len(distances)) if self.damage_ == "assumed" else self._damage(distances)
        # Squared, because one odd word among many is slang or a term of art as often as it is a typo.
        return np.asarray(damage[:, None] ** 2 * with_intercept(self._standardised(distances).clip(0)))

    def _fit_gate(self, rows: FitRows) -> None:
        inside = Sample.of(rows.clean, rows.shifted)
        design, truth = self._gate_features(inside.distances), (np.arange(len(inside)), inside.labels)
        self.heating_, self.doubt_ = np.zeros((2, design.shape[1]))
        if not (len(rows.shifted) and self.shift_weight and design.any()):
            return
        weights = traffic_weights(len(rows.clean), len(rows.shifted), self.shift_weight)
        logits, classes = inside.logits / self.base_temperature_, inside.logits.shape[1]

        def loss(theta: Floats) -> tuple[float, Floats]:
            heat, doubt = (design @ half for half in np.split(theta, 2))
            log_soft = log_softmax(logits * np.exp(-heat)[:, None])
            # A hair of doubt keeps the gradient finite where the model is sure and wrong.
            doubt += 1e-6
            log_truth = np.logaddexp(log_soft[truth] - doubt, np.log(-np.expm1(-doubt) / classes))
            # The share of the true class's probability that comes from the model, not from the uniform.
            trusted = np.exp(log_soft[truth] - doubt - log_truth)
            by_heat = trusted * (log_soft[truth] - (np.exp(log_soft) * log_soft).sum(1))
            by_doubt = trusted - np.exp(-doubt - log_truth) / classes
            gradient = np.r_[(weights * by_heat) @ design, (weights * by_doubt) @ design]
            penalty = _GATE_RIDGE / len(rows.clean) * theta
            return float(penalty @ theta / 2 - weights @ log_truth), gradient + penalty

        count = 2 * design.shape[1]
        self.heating_, self.doubt_ = np.split(minimise(loss, np.full(count, 0.01), [(0.0, 200.0)] * count), 2)

    def _fit_scope(self, rows: FitRows) -> None:
        # Without a rate the curve only ranks, and both sides weigh the same.
        rate, both = self.oos_rate or 0.5, Sample.of(rows.clean, rows.out_of_scope)
        weights = traffic_weights(len(rows.clean), len(rows.out_of_scope), rate)
        features = self._scope_features(self._certainty(both.logits, both.distances), both.distances)
        self.scope_ = scope = rising_logistic(features, both.labels < 0, weights, _SCOPE_RIDGE * 4 * rate * (1 - rate))
        inside = Sample.of(rows.clean, rows.shifted)
        certainty = self._certainty(inside.logits, inside.distances)
        odds = -with_intercept(self._scope_features(certainty, inside.distances)) @ scope
        self.scope_by_damage_ = slope_on_damage(odds, self._damage(inside.distances))

    def _certainty(self, logits: Floats, distances: Floats) -> Floats:
        """The log-odds of max p."""
        return log_odds(self._in_scope(logits, distances), logits.argmax(1))

    def _scope_features(self, certainty: Floats, distances: Floats) -> Floats:
        return np.column_stack([self._standardised(distances), -certainty])

    def _scope_odds(self, logits: Floats, distances: Floats) -> Floats:
        """The log-odds of s."""
        return self._scope_given(self._certainty(logits, distances), distances)

    def _scope_given(self, certainty: Floats, distances: Floats) -> Floats:
        assert self.scope_ is not None
        odds, rate = -with_intercept(self._scope_features(certainty, distances)) @ self.scope_, self.oos_rate or 0.5
        return allowing_for_damage(odds, self._damage(distances), self.scope_by_damage_, np.log((1 - rate) / rate))

    def _in_scope(self, logits: Floats, distances: Floats) -> Floats:
        """log p."""
        design = self._gate_features(distances)
        temperature = self.base_temperature_ * np.exp(np.minimum(design @ self.heating_, 20))
        return mix_with_uniform(log_softmax(logits / temperature[:, None]), -(design @ self.doubt_)[:, None])

    def _label_chances(self, logits: Floats, distances: Floats) -> Floats:
        return np.exp(self._in_scope(logits, distances))

    def _log_proba(self, logits: Floats, distances: Floats) -> Floats:
        return self._in_scope(logits, distances)

    def _log_odds(self, logits: Floats, distances: Floats) -> Floats:
        odds = log_odds(self._log_proba(logits, distances), logits.argmax(1))
        return odds_of_both(odds, self._scope_odds(logits, distances)) if self._gives_scope else odds

    def _score(self, logits: Floats, distances: Floats) -> Floats:
        odds = self._certainty(logits, distances)
        return odds if self.scope_ is None else odds_of_both(odds, self._scope_given(odds, distances))


def _likeliest_mistake(rows: Sample) -> Sample:
    """The least certain row, as if its runner-up had been right. Without any mistake, the best temperature is 0."""
    row = [log_odds(rows.logits).argmin()]
    return Sample(rows.logits[row], rows.logits[row].argsort(1)[:, -2], rows.distances[row])


def odds_of_both(first: Floats, second: Floats) -> Floats:
    """From the log-odds of two chances, those of their product."""
    both = np.minimum(log_sigmoid(first) + log_sigmoid(second), -1e-300)
    return np.asarray(both - np.log(-np.expm1(both)))


def slope_on_damage(odds: Floats, damage: Floats) -> float:
    """How log-odds move with the root of the damage, over in-scope rows and their corrupted copies."""
    spread = np.sqrt(damage) - np.sqrt(damage).mean()
    return float(spread @ odds / (spread @ spread)) if np.ptp(damage) else 0.0


def allowing_for_damage(odds: Floats, damage: Floats, slope: float, uninformed: Floats | float) -> Floats:
    """For a curve that was fitted on clean rows, to which a typo looks like any other strange word.

    What the damage alone does to its log-odds is taken back. The rest counts for less as the text gets harder to
    read, and gives way to what is known without the curve. The root is there since the first typo moves them most.
    """
    root = np.sqrt(np.minimum(damage, 1))
    return np.asarray((1 - root) * (odds - slope * root) + root * uninformed)
