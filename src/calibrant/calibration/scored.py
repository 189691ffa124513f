"""What a fitted method makes of a set of rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calibrant.arrays import Floats, Integers
from calibrant.calibrators import Calibrator, Detector, TopLabelCalibrator
from calibrant.calibrators._base import Sample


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

    @classmethod
    def joined(cls, parts: Sequence["Scored"]) -> "Scored":
        present = [name for name in vars(parts[0]) if all(vars(part)[name] is not None for part in parts)]
        return cls(**{name: np.concatenate([vars(part)[name] for part in parts]) for name in present})

    def take(self, rows: Integers) -> "Scored":
        return Scored(**{name: values[rows] for name, values in vars(self).items() if values is not None})

    @property
    def correct(self) -> Floats:
        return np.asarray(self.predicted == self.labels, dtype=np.float64)


def apply_method(method: Detector, sample: Sample) -> Scored:
    logits, labels, distances = sample.logits, sample.labels, sample.distances
    predicted, score = method.predict(logits), method.score(logits, distances)
    if not isinstance(method, TopLabelCalibrator):
        return Scored(labels, predicted, score)
    confidence = method.confidence(logits, distances)
    if not isinstance(method, Calibrator):
        return Scored(labels, predicted, score, method.confidence_in_scope(logits, distances), confidence)
    log_proba, rows = method.predict_log_proba(logits, distances), np.arange(len(labels))
    proba = np.minimum(np.exp(log_proba), 1)
    top = np.where(method.refuses(logits), 0.0, proba[rows, predicted])
    if (labels < 0).any():
        return Scored(labels, predicted, score, top, confidence)
    brier = np.maximum((proba**2).sum(1) - 2 * proba[rows, labels] + 1, 0)
    return Scored(labels, predicted, score, top, confidence, -log_proba[rows, labels], brier)
