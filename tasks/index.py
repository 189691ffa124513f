"""Stage: fit a distance on the training embeddings, and measure other sets with it."""

from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from calibrant.arrays import Floats, Integers
from calibrant.catalogue import DISTANCES
from calibrant.distances import Distance, NearestNeighbours
from calibrant.hashing import key_of
from calibrant.signals import Signal
from calibrant.storage.artifacts import Artifacts, Ref
from calibrant.storage.texts import TextSet
from calibrant.tasks.embed import Checkpoint
from calibrant.tasks.step import Step, Workplace

_VERSION = 1
_NEAREST_KEPT = 3
INDEX_FILE = "index.npz"


@dataclass(frozen=True)
class Gauge:
    """Where the store keeps one signal of one checkpoint."""

    checkpoint: Checkpoint
    train: TextSet
    signal: Signal

    @property
    def index(self) -> Ref:
        what = DISTANCES.identity(str(self.signal.distance)), self.unfitted().get_params(), self.signal.on
        return Ref("index", key_of(_VERSION, what, self.checkpoint.outputs_of(self.train), self.train.key))

    def unfitted(self) -> Distance:
        return DISTANCES.get(str(self.signal.distance))(**dict(self.signal.options))

    def values_of(self, texts: TextSet) -> Ref:
        outputs = self.checkpoint.outputs_of(texts)
        return Ref("distances", key_of(self.index, outputs)) if self.signal.distance else outputs

    def read(self, artifacts: Artifacts, texts: TextSet) -> Floats:
        name = "distances" if self.signal.distance else self.signal.on
        return np.asarray(np.load(artifacts.path(self.values_of(texts)) / f"{name}.npy"), dtype=np.float64)

    def nearest(self, artifacts: Artifacts, texts: TextSet) -> Integers | None:
        """Each row's nearest training rows, if this signal has such a thing."""
        path = artifacts.path(self.values_of(texts)) / "nearest.npy"
        return np.asarray(np.load(path)) if path.exists() else None


@dataclass(frozen=True)
class Index(Step):
    stage = "index"
    role = "GPU"
    gauge: Gauge
    sets: tuple[TextSet, ...]

    @property
    def inputs(self) -> list[Ref]:
        return [self.gauge.train.ref, *map(self.gauge.checkpoint.outputs_of, (self.gauge.train, *self.sets))]

    @property
    def outputs(self) -> list[Ref]:
        return [self.gauge.index, *map(self.gauge.values_of, self.sets)]

    @property
    def settings(self) -> dict[str, Any]:
        return {"rows": self.gauge.train.size, "on": self.gauge.signal.on, **self.gauge.unfitted().get_params()}

    def run(self, place: Workplace) -> None:
        gauge, artifacts = self.gauge, place.artifacts

        def fit(folder: Path) -> None:
            vectors = gauge.checkpoint.read(artifacts, gauge.train, gauge.signal.on)
            gauge.unfitted().fit(vectors, gauge.train.labels(artifacts)).save(folder / INDEX_FILE)

        @cache
        def fitted() -> Distance:
            distance = type(gauge.unfitted()).load(artifacts.path(gauge.index) / INDEX_FILE)
            distance.device = place.device
            return distance

        def measure(texts: TextSet, folder: Path) -> None:
            distance, vectors = fitted(), gauge.checkpoint.read(artifacts, texts, gauge.signal.on)
            if isinstance(distance, NearestNeighbours):
                lengths, rows = distance.neighbours(vectors, distance.k)
                np.save(folder / "distances.npy", lengths[:, -1])
                np.save(folder / "nearest.npy", rows[:, :_NEAREST_KEPT].astype(np.int32))
            else:
                np.save(folder / "distances.npy", distance.measure(vectors))

        artifacts.ensure(gauge.index, fit)
        for done, texts in enumerate(self.sets):
            place.report(done / len(self.sets))
            artifacts.ensure(gauge.values_of(texts), partial(measure, texts))
