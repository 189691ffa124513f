"""Stage: fit a distance on the training embeddings, and measure other sets with it."""

from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from calibrant.arrays import Floats, Integers
from calibrant.catalogue import DISTANCES
from calibrant.classes import Classes
from calibrant.evaluation.meters import Meter
from calibrant.hashing import key_of
from calibrant.signals import Signal
from calibrant.storage.artifacts import Artifacts, Ref
from calibrant.storage.texts import TextSet
from calibrant.tasks.embed import Checkpoint
from calibrant.tasks.step import Step, Workplace

_VERSION = 1
INDEX_FILE = "index.npz"


@dataclass(frozen=True)
class Gauge:
    """Where the store keeps one signal of one checkpoint."""

    checkpoint: Checkpoint
    classes: Classes
    train: TextSet
    signal: Signal

    @cached_property
    def index(self) -> Ref:
        name = self.signal.distance if self.signal.on == "texts" else DISTANCES.identity(str(self.signal.distance))
        what = name, self.signal.on, self.unfitted().estimator.get_params()
        rows = self.checkpoint.outputs_of(self.train), self.train.key, self.classes.column_of
        return Ref("index", key_of(_VERSION, what, rows))

    def unfitted(self) -> Meter:
        return Meter.unfitted(self.signal)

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
        sets = self.gauge.train, *self.sets
        return [*(texts.ref for texts in sets), *map(self.gauge.checkpoint.outputs_of, sets)]

    @property
    def outputs(self) -> list[Ref]:
        return [self.gauge.index, *map(self.gauge.values_of, self.sets)]

    @property
    def settings(self) -> dict[str, Any]:
        return {
            "rows": self.gauge.train.size,
            "on": self.gauge.signal.on,
            **self.gauge.unfitted().estimator.get_params(),
        }

    def run(self, place: Workplace) -> None:
        gauge, artifacts = self.gauge, place.artifacts

        def fit(folder: Path) -> None:
            labels = gauge.classes.columns(gauge.train.labels(artifacts))
            gauge.unfitted().fit(partial(gauge.checkpoint.read, artifacts, gauge.train), labels).save(
                folder / INDEX_FILE
            )

        @cache
        def fitted() -> Meter:
            return Meter.load(gauge.signal, artifacts.path(gauge.index) / INDEX_FILE, place.device)

        def measure(texts: TextSet, folder: Path) -> None:
            reading = fitted().measure(partial(gauge.checkpoint.read, artifacts, texts))
            np.save(folder / "distances.npy", reading.values)
            if reading.nearest is not None:
                np.save(folder / "nearest.npy", reading.nearest)

        artifacts.ensure(gauge.index, fit)
        for done, texts in enumerate(self.sets):
            place.report(done / len(self.sets))
            artifacts.ensure(gauge.values_of(texts), partial(measure, texts))
