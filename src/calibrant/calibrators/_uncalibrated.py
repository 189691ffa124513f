from typing import Literal

from calibrant.arrays import Floats
from calibrant.calibrators._base import Calibrator
from calibrant.calibrators._maths import entropy, log_softmax


class Uncalibrated(Calibrator):
    """p = softmax(logits). It detects by confidence, or by entropy, as the paper does for SNGP."""

    def __init__(self, detect_by: Literal["confidence", "entropy"] = "confidence") -> None:
        self.detect_by = detect_by

    def check_settings(self) -> None:
        if self.detect_by not in ("confidence", "entropy"):
            raise ValueError(f"detect_by must be 'confidence' or 'entropy', not {self.detect_by!r}")

    def _log_proba(self, logits: Floats, distances: Floats) -> Floats:
        return log_softmax(logits)

    def _score(self, logits: Floats, distances: Floats) -> Floats:
        return -entropy(log_softmax(logits)) if self.detect_by == "entropy" else self._log_odds(logits, distances)
