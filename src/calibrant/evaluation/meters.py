"""Fits and measures any signal in one way, for the flow, for saved outputs and for exported calibrators."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from calibrant.arrays import Floats, Integers, finite
from calibrant.catalogue import DISTANCES
from calibrant.distances import NearestNeighbours, UnfamiliarWords
from calibrant.signals import Signal

# From `logits`, `embeddings`, `mean_embeddings`, `tokens_per_word` or `texts` to that column of some rows.
Columns = Callable[[str], Any]

_NEAREST_KEPT = 3


@dataclass(frozen=True)
class Reading:
    values: Floats
    # Each row's nearest training rows, for a signal that has such a thing.
    nearest: Integers | None = None


@dataclass(frozen=True)
class Meter:
    signal: Signal
    # None when the signal needs no training set.
    estimator: Any

    @classmethod
    def unfitted(cls, signal: Signal) -> "Meter":
        if signal.distance is None:
            return cls(signal, None)
        kind = UnfamiliarWords if signal.on == "texts" else DISTANCES.get(signal.distance)
        return cls(signal, kind(**dict(signal.options)))

    @classmethod
    def load(cls, signal: Signal, path: Path, device: str = "cpu") -> "Meter":
        meter = cls.unfitted(signal)
        if meter.estimator is None:
            return meter
        estimator = type(meter.estimator).load(path)
        estimator.device = device
        return cls(signal, estimator)

    def fit(self, train: Columns, labels: Integers) -> "Meter":
        """`labels` are numbered as the model's columns are."""
        if self.estimator is not None:
            self.estimator.fit(train(self.signal.on), labels)
        return self

    def save(self, path: Path) -> None:
        if self.estimator is not None:
            self.estimator.save(path)

    def measure(self, rows: Columns) -> Reading:
        estimator, column = self.estimator, rows(self.signal.on)
        if estimator is None:
            return Reading(finite(column, self.signal.on, 1))
        if isinstance(estimator, UnfamiliarWords):
            return Reading(estimator.measure(column, np.argmax(rows("logits"), axis=1)))
        if isinstance(estimator, NearestNeighbours):
            lengths, nearest = estimator.neighbours(column, max(estimator.k, _NEAREST_KEPT))
            return Reading(lengths[:, estimator.k - 1], nearest[:, :_NEAREST_KEPT].astype(np.int32))
        return Reading(estimator.measure(column))
