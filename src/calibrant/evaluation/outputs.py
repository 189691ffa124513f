"""A model's outputs on a set of rows, before and after a method."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calibrant.arrays import Booleans, Floats, Integers
from calibrant.calibrators import Calibrator, Detector, TopLabelCalibrator


@dataclass(frozen=True)
class Outputs:
    logits: Floats
    labels: Integers
    # A column for each of the method's signals.
    distances: Floats

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: Integers | Booleans | slice) -> "Outputs":
        return Outputs(self.logits[rows], self.labels[rows], self.distances[rows])


def stack(parts: Sequence[Outputs]) -> Outputs:
    return Outputs(*(np.concatenate([getattr(p, name) for p in parts]) for name in ("logits", "labels", "distances")))


def fit_method(method: Detector, rows: Outputs, shifted: Sequence[Outputs] = ()) -> Detector:
    everything = stack([rows, *shifted])
    is_copy = np.arange(len(everything)) >= len(rows)
    return method.fit(everything.logits, everything.labels, everything.distances, shifted=is_copy)


@dataclass(frozen=True)
class Scored:
    """Per row. What a method does not give is None."""

    labels: Integers
    predicted: Integers
    score: Floats
    # The chance of being right for a row known to be in scope, and for one from the traffic.
    # They differ only for a method that was told the share of out-of-scope traffic.
    confidence: Floats | None = None
    traffic_confidence: Floats | None = None
    log_loss: Floats | None = None
    brier: Floats | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def correct(self) -> Floats:
        return np.asarray(self.predicted == self.labels, dtype=np.float64)


def apply_method(method: Detector, outputs: Outputs) -> Scored:
    logits, labels, distances = outputs.logits, outputs.labels, outputs.distances
    predicted, score = method.predict(logits), method.score(logits, distances)
    if not isinstance(method, TopLabelCalibrator):
        return Scored(labels, predicted, score)
    confidence = method.confidence(logits, distances)
    if not isinstance(method, Calibrator):
        return Scored(labels, predicted, score, confidence, confidence)
    log_proba, rows = method.predict_log_proba(logits, distances), np.arange(len(labels))
    proba = np.minimum(np.exp(log_proba), 1)
    if (labels < 0).any():
        return Scored(labels, predicted, score, proba[rows, predicted], confidence)
    brier = np.maximum((proba**2).sum(1) - 2 * proba[rows, labels] + 1, 0)
    return Scored(labels, predicted, score, proba[rows, predicted], confidence, -log_proba[rows, labels], brier)
