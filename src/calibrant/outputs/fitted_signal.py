"""Fits and measures any signal in one way, for runs, for saved outputs and for exports."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from calibrant.arrays import Floats, Integers, finite
from calibrant.catalogue import DISTANCES
from calibrant.distances import DamagedWords, NearestNeighbours, UnfamiliarWords
from calibrant.distances._texts import SecondOpinion
from calibrant.outputs.columns import ReadColumn
from calibrant.signals import DAMAGE, REFERENCE, Signal

_NEAREST_KEPT = 3
# The signals that read more than one column of embeddings, by the column that they are on.
_SPECIAL = {"texts": UnfamiliarWords, REFERENCE: SecondOpinion}


class SignalValues(NamedTuple):
    """A signal's values for some rows and, if it has such a thing, each row's nearest training rows."""

    values: Floats
    nearest: Integers | None = None


@dataclass(frozen=True)
class FittedSignal:
    """A signal with the estimator that measures it. That is None where a column is the signal itself."""

    signal: Signal
    estimator: Any

    @classmethod
    def unfitted(cls, signal: Signal) -> "FittedSignal":
        if signal.distance is None:
            return cls(signal, None)
        kind = DamagedWords if signal == DAMAGE else _SPECIAL.get(signal.on) or DISTANCES.get(signal.distance)
        return cls(signal, kind(**dict(signal.options)))

    @classmethod
    def load(cls, signal: Signal, path: Path, device: str | None = None) -> "FittedSignal":
        """An export's is loaded without a `device`."""
        fitted = cls.unfitted(signal)
        if fitted.estimator is None:
            return fitted
        estimator = type(fitted.estimator).load(path)
        estimator.device, estimator.is_served = device or "cpu", device is None
        return cls(signal, estimator)

    def fit(
        self, train: ReadColumn, labels: Integers, classes: int, vocabulary: Callable[[], Iterable[str]] = tuple
    ) -> "FittedSignal":
        """`labels` are numbered as the model's `classes` columns are. `vocabulary` gives its tokenizer's words."""
        if isinstance(self.estimator, DamagedWords):
            self.estimator.fit(train("texts"), vocabulary())
        elif isinstance(self.estimator, SecondOpinion):
            self.estimator.fit(train(REFERENCE), train("texts"), labels, classes)
        elif self.estimator is not None:
            self.estimator.fit(train(self.signal.on), labels)
        return self

    def save(self, path: Path) -> None:
        if self.estimator is not None:
            self.estimator.save(path)

    def measure(self, rows: ReadColumn) -> SignalValues:
        estimator, column = self.estimator, rows(self.signal.on)
        if estimator is None:
            return SignalValues(finite(column, self.signal.on, 2 if self.signal.on == REFERENCE else 1))
        if isinstance(estimator, UnfamiliarWords):
            return SignalValues(estimator.measure(column, rows("logits").argmax(1)))
        if isinstance(estimator, SecondOpinion):
            return SignalValues(*estimator.measure(column, rows("texts"), rows("logits").argmax(1), _NEAREST_KEPT))
        if not isinstance(estimator, NearestNeighbours):
            return SignalValues(estimator.measure(column))
        lengths, nearest = estimator.measure_with_rows(column, _NEAREST_KEPT)
        # One search gives both, unless a plugin measures in a way of its own.
        is_stock = all(getattr(type(estimator), f) is getattr(NearestNeighbours, f) for f in ("measure", "_measure"))
        return SignalValues(lengths if is_stock else estimator.measure(column), nearest.astype(np.int32))
