"""One model's outputs in a store, as the source that tasks and commands alike calibrate from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np

from calibrant.catalogue import DISTANCES
from calibrant.classes import Classes
from calibrant.data.rows import stratified_order
from calibrant.hashing import key_of
from calibrant.outputs.meters import Measured, Meter
from calibrant.outputs.source import OutputSource, Role, RowSet, Sampling
from calibrant.signals import REFERENCE, Signal
from calibrant.storage.artifacts import Artifacts, Ref
from calibrant.storage.texts import TextSet, read_column

INDEX_FILE = "index.npz"
TRAIN, CALIBRATION, OWN_SOURCE = "train", "calibration", "own_source"
SPARE_VALIDATION, SPARE_OUT_OF_SCOPE = "spare_validation", "spare_out_of_scope"
# By the row sets' stored names, in the order of a source. A name that ends in / is a prefix.
_ROLES = {
    TRAIN: Role.TRAIN,
    CALIBRATION: Role.FIT,
    SPARE_VALIDATION: Role.CERTIFY,
    OWN_SOURCE: Role.FIT,
    SPARE_OUT_OF_SCOPE: Role.CERTIFY,
    f"{CALIBRATION}/": Role.COPY,
    "source/": Role.SOURCE,
}
_INDEX_VERSION = 1
# A run embeds these sets only if one of its methods reads them.
ON_DEMAND = (Role.TRAIN, Role.COPY, Role.SOURCE)


@dataclass(frozen=True)
class StoredRows:
    """A named set of texts, with the artifacts that hold the model's and the reference encoder's outputs for it."""

    name: str
    texts: TextSet
    outputs: Ref
    reference: Ref | None = None
    noise: str | None = None
    level: int | None = None

    @property
    def kind(self) -> str:
        """Its name, or that name's prefix."""
        return "".join(self.name.partition("/")[:2])

    @property
    def role(self) -> Role:
        return _ROLES.get(self.kind, Role.EVALUATE)

    def holding(self, column: str) -> Ref:
        return self.reference if column == REFERENCE and self.reference else self.outputs


Embedder = Callable[[StoredRows, str], None]


@dataclass(frozen=True)
class RunOutputs:
    """Where a store has one model's outputs and signals. Only `open` reads anything."""

    classes: Classes
    sets: tuple[StoredRows, ...]
    columns: frozenset[str]
    sampling: Sampling
    split_seed: int

    @property
    def train(self) -> StoredRows | None:
        return next((rows for rows in self.sets if rows.role is Role.TRAIN), None)

    @property
    def train_columns(self) -> frozenset[str]:
        # A table of predictions has no answers for the training rows.
        columns = self.columns & {"texts", REFERENCE} if "score" in self.columns else self.columns
        return columns if self.train else frozenset()

    def index_of(self, signal: Signal) -> Ref:
        """The signal's estimator, fitted on the training rows."""
        assert self.train is not None
        name = signal.distance if signal.on in ("texts", REFERENCE) else DISTANCES.identity(str(signal.distance))
        what = name, signal.on, Meter.unfitted(signal).estimator.get_params()
        rows = self.train.holding(signal.on), self.train.texts.key, self.classes.column_of
        return Ref(
            "index", key_of(_INDEX_VERSION, what, (*rows, len(self.classes.names)) if signal.on == REFERENCE else rows)
        )

    def values_of(self, signal: Signal, rows: StoredRows) -> Ref:
        """The artifact that holds the signal's values for these rows."""
        return (
            Ref("distances", key_of(self.index_of(signal), rows.outputs))
            if signal.distance
            else rows.holding(signal.on)
        )

    def open(self, artifacts: Artifacts, device: str = "cpu", embed: Embedder | None = None) -> OutputSource:
        """A signal that the store lacks is computed when it is asked for. Damage raises RunError when it is read.

        `embed` stores a column that is read of an `ON_DEMAND` set, if the run did not.
        """
        places = {name: place for place, name in enumerate(_ROLES)}
        in_order = sorted(self.sets, key=lambda rows: places.get(rows.kind, len(places)))
        stored = {self._row_set(artifacts, rows, embed): rows for rows in in_order}
        columns = self.columns, self.train_columns
        return _StoredSource(
            self.classes,
            list(stored),
            *columns,
            self.sampling,
            run=self,
            stored=stored,
            artifacts=artifacts,
            device=device,
        )

    def _row_set(self, artifacts: Artifacts, rows: StoredRows, embed: Embedder | None) -> RowSet:
        artifacts.require(rows.texts.ref)
        labels = self.classes.columns(rows.texts.labels(artifacts))
        # The order in which planning draws the rows that fit, so stating a bound later gives the same partition.
        order = stratified_order(labels, self.split_seed, "limit") if rows.name == CALIBRATION else None
        return RowSet(
            rows.name, rows.role, labels, cache(partial(_read, artifacts, rows, embed)), rows.noise, rows.level, order
        )


@dataclass
class _StoredSource(OutputSource):
    run: RunOutputs = field(kw_only=True)
    stored: Mapping[RowSet, StoredRows] = field(kw_only=True)
    artifacts: Artifacts = field(kw_only=True)
    device: str = field(kw_only=True)

    def _fit_meter(self, signal: Signal) -> Meter:
        if signal.distance and self.artifacts.path(index := self.run.index_of(signal)).exists():
            return Meter.load(signal, self.artifacts.require(index) / INDEX_FILE, self.device)
        return super()._fit_meter(signal)

    def _measure(self, signal: Signal, rows: RowSet) -> Measured:
        if (
            not signal.distance
            or not self.artifacts.path(ref := self.run.values_of(signal, self.stored[rows])).exists()
        ):
            return super()._measure(signal, rows)
        values, nearest = (self.artifacts.require(ref) / f"{name}.npy" for name in ("distances", "nearest"))
        return Measured(np.load(values), np.load(nearest) if nearest.exists() else None)


def sampling_of(settings: Mapping[str, Any], dataset: str, is_traffic: bool) -> Sampling:
    """From a suite's settings, as the view `runs` keeps them."""
    datasets: Sequence[Mapping[str, Any]] = settings["datasets"]
    given = {key for each in datasets if each["name"] == dataset for key, value in each.items() if value}
    if is_traffic or {"validation", "test"} <= given or not given & {"file", "train", "hub"}:
        inside = outside = 1.0
    else:
        # One table is split 60 / 20 / 20, and its out-of-scope training rows calibrate too. Otherwise one is halved.
        inside, outside = (0.5, 0.5) if given & {"validation", "test"} else (0.2, 0.8)
    outside = 0.5 if "out_of_scope_file" in given and not is_traffic else outside
    return Sampling(settings["max_error"] is not None and not is_traffic, is_traffic, (inside, outside))


def _read(artifacts: Artifacts, rows: StoredRows, embed: Embedder | None, column: str) -> Any:
    if column != "texts":
        if embed and rows.role in ON_DEMAND and not artifacts.path(rows.holding(column)).exists():
            embed(rows, column)
        artifacts.require(rows.holding(column))
    return read_column(artifacts, rows.texts, rows.holding(column), "embeddings" if column == REFERENCE else column)
