"""Whether a fine-tuned model is fit to be calibrated, judged on validation rows."""

from dataclasses import dataclass

import numpy as np

from calibrant.arrays import Floats, Integers
from calibrant.calibrators._maths import log_softmax

_CONFIDENCE_GAP = 0.15
# Of the way from always answering the commonest class to being always right.
_LEAST_SKILL = 0.1


@dataclass(frozen=True)
class Health:
    accuracy: float
    confidence: float
    loss: float
    chance: float

    @classmethod
    def of(cls, logits: Floats, labels: Integers) -> "Health":
        log_proba = log_softmax(logits.astype(np.float64))
        return cls(
            accuracy=float((logits.argmax(1) == labels).mean()),
            confidence=float(np.exp(log_proba.max(1)).mean()),
            loss=float(-log_proba[np.arange(len(labels)), labels].mean()),
            chance=float(np.bincount(labels).max() / len(labels)),
        )

    def warning(self, smoothing: float = 0.0, is_sngp: bool = False) -> str | None:
        """Label smoothing and SNGP's mean-field logits give up confidence on purpose."""
        if self.accuracy < self.chance + _LEAST_SKILL * (1 - self.chance):
            return (
                f"the model is near chance ({self.accuracy:.0%} right on validation rows; always answering the "
                f"commonest class gets {self.chance:.0%}); give it more rows or epochs, or another learning_rate"
            )
        if self.accuracy - self.confidence > _CONFIDENCE_GAP * (2 if is_sngp else 1) + smoothing:
            return (
                f"the model is under-trained ({self.accuracy:.0%} right on validation rows but only "
                f"{self.confidence:.0%} confident); raise epochs or learning_rate, or set schedule: constant"
            )
        return None
