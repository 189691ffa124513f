"""One model's outputs in a store, as the source that tasks and commands alike calibrate from."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from calibrant.arrays import Floats
from calibrant.catalogue import DISTANCES
from calibrant.classes import Classes
from calibrant.data.rows import stratified_order
from calibrant.hashing import key_of
from calibrant.models.kinds import FLAGS
from calibrant.outputs.meters import Measured, Meter
from calibrant.outputs.source import UNLABELLED_SET, OutputSource, Role, RowSet, Sampling
from calibrant.signals import REFERENCE, Signal
from calibrant.storage.artifacts import Artifacts, Ref
from calibrant.storage.texts import TextSet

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
    UNLABELLED_SET: Role.CERTIFY,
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


# Stores a column that the run did not, and returns the artifact that has it.
Compute = Callable[[StoredRows, str], Ref]


@dataclass(frozen=True)
class RunOutputs:
    """Where a store has one model's outputs and signals. Only `open` reads anything."""

    classes: Classes
    sets: tuple[StoredRows, ...]
    columns: frozenset[str]
    train_columns: frozenset[str]
    sampling: Sampling
    split_seed: int

    @property
    def train(self) -> StoredRows | None:
        return next((rows for rows in self.sets if rows.role is Role.TRAIN), None)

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

    def open(self, artifacts: Artifacts, device: str = "cpu", compute: Compute | None = None) -> OutputSource:
        """A signal that the store lacks is measured when it is asked for. Damage raises RunError when it is read."""
        places = {name: place for place, name in enumerate(_ROLES)}
        in_order = sorted(self.sets, key=lambda rows: places.get(rows.kind, len(places)))
        stored = {self._row_set(artifacts, rows, compute): rows for rows in in_order}
        about = self.classes, list(stored), self.columns, self.train_columns, self.sampling
        return _StoredSource(*about, run=self, stored=stored, artifacts=artifacts, device=device)

    def _row_set(self, artifacts: Artifacts, rows: StoredRows, compute: Compute | None) -> RowSet:
        artifacts.require(rows.texts.ref)
        labels = self.classes.columns(rows.texts.labels(artifacts))
        # The order in which planning draws the rows that fit, so stating a bound later gives the same partition.
        order = stratified_order(labels, self.split_seed, "limit") if rows.name == CALIBRATION else None
        has_texts = "texts" in (self.train_columns if rows.role is Role.TRAIN else self.columns)
        read = cache(partial(_read, artifacts, rows, compute))
        return RowSet(rows.name, rows.role, labels, read, rows.noise, rows.level, order, has_texts)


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


def write_outputs(chunks: Iterator[dict[str, Floats]], rows: int, device: str, folder: Path) -> dict[str, str | int]:
    """Appends to .npy files, and counts the rows with each flag. A memory map would turn a full disk into a crash."""
    flagged = dict.fromkeys(FLAGS, 0)
    with ExitStack() as stack:
        files = {}
        for chunk in chunks:
            for name in chunk.keys() & FLAGS:
                flagged[name] += int(chunk[name].sum())
            for name, values in chunk.items():
                if not np.isfinite(values).all():
                    raise FloatingPointError(f"the model's {name} hold NaN or infinity; try precision: float32")
                if name not in files:
                    files[name] = stack.enter_context((folder / f"{name}.npy").open("wb"))
                    header = {"descr": "<f4", "fortran_order": False, "shape": (rows, *values.shape[1:])}
                    np.lib.format.write_array_header_1_0(files[name], header)
                files[name].write(values.astype("<f4").tobytes())
    return {"device": device, **flagged}


def _read(artifacts: Artifacts, rows: StoredRows, compute: Compute | None, column: str) -> Any:
    if column == "texts":
        return [" ".join(example) for example in rows.texts.read(artifacts).examples]
    ref, file = rows.holding(column), f"{'embeddings' if column == REFERENCE else column}.npy"
    if rows.role not in ON_DEMAND:
        artifacts.require(ref)
    if compute and not (artifacts.path(ref) / file).exists():
        if column in FLAGS and artifacts.facts(ref).get(column) == 0:
            return np.zeros(rows.texts.size)
        ref = compute(rows, column)
    return np.load(artifacts.require(ref) / file, mmap_mode="r")
