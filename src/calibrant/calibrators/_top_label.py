"""Maps from one number, the predicted label's log-odds or a vendor's score, to the chance that the label is right."""

import numpy as np

from calibrant.arrays import Booleans, Floats
from calibrant.calibrators._base import Detector, FitRows, Sample, TopLabelCalibrator
from calibrant.calibrators._maths import check_oos_rate, log_odds, logit, traffic_weights
from calibrant.calibrators._solvers import rising_logistic, with_intercept
from calibrant.signals import SCORE

# Many vendors answer with exactly 1.
_NEARLY_CERTAIN = 1e-3


def softened(correct: Booleans) -> Floats:
    """Platt's targets, a little short of 0 and 1."""
    return np.asarray(np.where(correct, 1 - 1 / (correct.sum() + 2), 1 / ((~correct).sum() + 2)))


class Platt(TopLabelCalibrator):
    """confidence = sigmoid(a + b × log-odds), b ≥ 0, on Platt's softened targets, which keep the fit finite."""

    def _fit(self, rows: FitRows) -> None:
        self._fit_curve(rows.clean, np.ones(len(rows.clean)))

    def _fit_curve(self, rows: Sample, weights: Floats) -> None:
        fitted = rising_logistic(log_odds(rows.logits)[:, None], softened(rows.correct), weights, 0.0)
        self.intercept_, self.slope_ = map(float, fitted)

    def _log_odds(self, logits: Floats, distances: Floats) -> Floats:
        return self.intercept_ + self.slope_ * log_odds(logits)


class TrafficPlatt(Platt):
    """Platt scaling on traffic, where an out-of-scope row is wrong. Without `oos_rate`, the rows keep their shares."""

    ood_rows = "optional"

    def __init__(self, oos_rate: float | None = None) -> None:
        self.oos_rate = oos_rate

    def check_settings(self) -> None:
        check_oos_rate(self.oos_rate)

    def _fit(self, rows: FitRows) -> None:
        both, sizes = Sample.of(rows.clean, rows.out_of_scope), (len(rows.clean), len(rows.out_of_scope))
        weights = traffic_weights(*sizes, self.oos_rate) if self.oos_rate and all(sizes) else np.ones(len(both))
        if not (answered := ~self.refuses(both.logits)).any():
            raise ValueError("the model refused every row to fit on; check the predicted labels")
        self._fit_curve(both.where(answered), weights[answered])


class Isotonic(TopLabelCalibrator):
    """The rising function of the log-odds that has the least squared error."""

    def _fit(self, rows: FitRows) -> None:
        from sklearn.isotonic import IsotonicRegression

        fitted = IsotonicRegression().fit(log_odds(rows.clean.logits), rows.clean.correct.astype(float))
        self.knots_, self.levels_ = fitted.X_thresholds_, fitted.y_thresholds_

    def _log_odds(self, logits: Floats, distances: Floats) -> Floats:
        return np.asarray(logit(np.interp(log_odds(logits), self.knots_, self.levels_).clip(1e-9, 1 - 1e-9)))


def score_features(scores: Floats, are_chances: bool) -> Floats:
    """The score itself, so that none is clipped, and its log-odds where the fitting rows' scores were chances."""
    odds = logit(scores.clip(_NEARLY_CERTAIN, 1 - _NEARLY_CERTAIN)) if are_chances else np.zeros(len(scores))
    return np.column_stack([scores, odds])


def look_like_chances(scores: Floats) -> bool:
    return bool(((scores >= 0) & (scores <= 1 + 1e-6)).all())


class GivenScore(Detector):
    """A vendor's score that is no probability, and so only ranks."""

    signals = (SCORE,)

    def _score(self, logits: Floats, distances: Floats) -> Floats:
        return distances[:, 0]


class GivenChance(TopLabelCalibrator):
    """A vendor's score from 0 to 1, taken at its word."""

    signals = (SCORE,)

    def _log_odds(self, logits: Floats, distances: Floats) -> Floats:
        return np.asarray(logit(distances[:, 0].clip(1e-15, 1 - 1e-15)))


class ScorePlatt(TrafficPlatt):
    """A rising logistic curve from a vendor's score, of any scale, to the chance that its answer is right."""

    signals = (SCORE,)

    def _fit_curve(self, rows: Sample, weights: Floats) -> None:
        self.are_chances_ = look_like_chances(rows.distances)
        features = score_features(rows.distances[:, 0], self.are_chances_)
        self.centre_, self.spread_ = features.mean(0), np.where(features.std(0) > 1e-12, features.std(0), 1.0)
        self.curve_ = rising_logistic((features - self.centre_) / self.spread_, softened(rows.correct), weights, 0)

    def _log_odds(self, logits: Floats, distances: Floats) -> Floats:
        features = score_features(distances[:, 0], self.are_chances_)
        return np.asarray(with_intercept((features - self.centre_) / self.spread_) @ self.curve_)
