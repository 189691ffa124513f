"""Maps from the predicted label's log-odds to the chance that it is right."""

import numpy as np
from scipy.special import logit

from calibrant.arrays import Floats
from calibrant.calibrators._base import FitRows, TopLabelCalibrator
from calibrant.calibrators._maths import log_odds
from calibrant.calibrators._solvers import rising_logistic


def _top_odds(logits: Floats) -> Floats:
    return log_odds(logits, logits.argmax(1))


class Platt(TopLabelCalibrator):
    """confidence = sigmoid(a + b × log-odds), b ≥ 0, on Platt's softened targets, which keep the fit finite."""

    def _fit(self, rows: FitRows) -> None:
        correct = rows.clean.correct
        targets = np.where(correct, 1 - 1 / (correct.sum() + 2), 1 / ((~correct).sum() + 2))
        fitted = rising_logistic(_top_odds(rows.clean.logits)[:, None], targets, np.ones(len(targets)), 0.0)
        self.intercept_, self.slope_ = map(float, fitted)

    def _log_odds(self, logits: Floats, distances: Floats) -> Floats:
        return self.intercept_ + self.slope_ * _top_odds(logits)


class Isotonic(TopLabelCalibrator):
    """The rising function of the log-odds that has the least squared error."""

    def _fit(self, rows: FitRows) -> None:
        from sklearn.isotonic import IsotonicRegression

        fitted = IsotonicRegression().fit(_top_odds(rows.clean.logits), rows.clean.correct.astype(float))
        self.knots_, self.levels_ = fitted.X_thresholds_, fitted.y_thresholds_

    def _log_odds(self, logits: Floats, distances: Floats) -> Floats:
        return np.asarray(logit(np.interp(_top_odds(logits), self.knots_, self.levels_).clip(1e-9, 1 - 1e-9)))
