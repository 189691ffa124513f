"""Methods for a table of predictions, where a vendor's score stands in the place of logits."""

import numpy as np

from calibrant.arrays import Floats
from calibrant.calibrators._base import Detector, FitRows, TopLabelCalibrator
from calibrant.calibrators._maths import logit
from calibrant.calibrators._solvers import rising_logistic, with_intercept
from calibrant.calibrators._top_label import TrafficPlatt, answered_traffic, softened
from calibrant.signals import Signal

SCORE = Signal(None, "score")
# Many vendors answer with exactly 1.
_NEARLY_CERTAIN = 1e-3


def score_features(scores: Floats, are_chances: bool) -> Floats:
    """The score itself, so that none is clipped, and its log-odds where the fitting rows' scores were chances."""
    odds = logit(scores.clip(_NEARLY_CERTAIN, 1 - _NEARLY_CERTAIN)) if are_chances else np.zeros(len(scores))
    return np.column_stack([scores, odds])


def look_like_chances(scores: Floats) -> bool:
    return bool(((scores >= 0) & (scores <= 1 + 1e-6)).all())


class GivenScore(Detector):
    """A vendor's score that is no probability, and so only ranks."""

    signals = (SCORE,)
    signals_are_distances = False

    def _score(self, logits: Floats, distances: Floats) -> Floats:
        return distances[:, 0]


class GivenChance(TopLabelCalibrator):
    """A vendor's score from 0 to 1, taken at its word."""

    signals = (SCORE,)
    signals_are_distances = False

    def _log_odds(self, logits: Floats, distances: Floats) -> Floats:
        return np.asarray(logit(distances[:, 0].clip(1e-15, 1 - 1e-15)))


class ScorePlatt(TrafficPlatt):
    """A rising logistic curve from a vendor's score, of any scale, to the chance that its answer is right."""

    signals = (SCORE,)
    signals_are_distances = False

    def _fit(self, rows: FitRows) -> None:
        answered, weights = answered_traffic(self, rows, self.oos_rate)
        self.are_chances_ = look_like_chances(answered.distances)
        features = score_features(answered.distances[:, 0], self.are_chances_)
        self.centre_, self.spread_ = features.mean(0), np.where(features.std(0) > 1e-12, features.std(0), 1.0)
        self.curve_ = rising_logistic((features - self.centre_) / self.spread_, softened(answered.correct), weights, 0)

    def _log_odds(self, logits: Floats, distances: Floats) -> Floats:
        features = score_features(distances[:, 0], self.are_chances_)
        return np.asarray(with_intercept((features - self.centre_) / self.spread_) @ self.curve_)
