"""One model's outputs in a store, as the source that tasks and commands alike calibrate from."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from calibrant.arrays import Floats, Integers
from calibrant.catalogue import DISTANCES
from calibrant.classes import Classes
from calibrant.data.corpus import stratified_order
from calibrant.deploy.runtime.manifest import Origin, SavedAnswerer, SavedModel
from calibrant.errors import InputError, RunError
from calibrant.hashing import key_of
from calibrant.models.formats import FLAGS, Model, format_named
from calibrant.outputs.columns import load_column
from calibrant.outputs.fitted_signal import FittedSignal, SignalValues
from calibrant.outputs.source import UNLABELLED_SET, OutputSource, Role, RowSet, Sampling
from calibrant.signals import REFERENCE, Signal
from calibrant.storage.artifacts import Artifacts, Ref
from calibrant.storage.texts import TextSet

_log = logging.getLogger("calibrant")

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
    "source/": Role.OOD_SOURCE,
}
VALIDATION_ROLES = {name: role for name, role in _ROLES.items() if role in (Role.FIT, Role.CERTIFY)}
_INDEX_VERSION = 1
# A run embeds these sets only if one of its methods reads them.
ON_DEMAND = (Role.TRAIN, Role.COPY, Role.OOD_SOURCE)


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

    def artifact_with(self, column: str) -> Ref:
        return self.reference if column == REFERENCE and self.reference else self.outputs


@dataclass(frozen=True)
class RunOutputs:
    """Where a store has one model's outputs and signals. Only `open` reads anything."""

    classes: Classes
    sets: tuple[StoredRows, ...]
    columns: frozenset[str]
    train_columns: frozenset[str]
    sampling: Sampling
    split_seed: int
    origin: Origin

    @property
    def train(self) -> StoredRows | None:
        return next((rows for rows in self.sets if rows.role is Role.TRAIN), None)

    def index_of(self, signal: Signal) -> Ref:
        """The signal's estimator, fitted on the training rows."""
        assert self.train is not None
        name = signal.distance if signal.on in ("texts", REFERENCE) else DISTANCES.identity(str(signal.distance))
        what = name, signal.on, FittedSignal.unfitted(signal).estimator.get_params()
        rows = self.train.artifact_with(signal.on), self.train.texts.key, self.classes.column_of
        classes = [len(self.classes.names)] if signal.on == REFERENCE else []
        return Ref("index", key_of(_INDEX_VERSION, what, (*rows, *classes)))

    def values_of(self, signal: Signal, *sets: StoredRows) -> list[Ref]:
        """For each set, the artifact that holds the signal's values."""
        if signal.distance is None:
            return [rows.artifact_with(signal.on) for rows in sets]
        index = self.index_of(signal)
        return [distances_between(index, rows.outputs) for rows in sets]

    def located_origin(self, artifacts: Artifacts) -> Origin:
        """The origin with its files' present folders. The record has only their artifacts, since a store may move."""
        origin = self.origin
        model, reference = (each and _located_model(each, artifacts) for each in (origin.model, origin.reference))
        answerer = origin.answerer and located(origin.answerer, artifacts)
        return replace(origin, model=model, reference=reference, answerer=answerer)

    def open(self, artifacts: Artifacts, device: str = "cpu") -> OutputSource:
        """A column or a signal that the store lacks is computed when it is asked for. Damage then raises RunError."""
        reader = _ColumnReader(artifacts, self)
        places = {name: place for place, name in enumerate(_ROLES)}
        in_order = sorted(self.sets, key=lambda rows: places.get(rows.kind, len(places)))
        stored = {self._row_set(artifacts, rows, reader): rows for rows in in_order}
        about = self.classes, list(stored), self.columns, self.train_columns, self.sampling
        return _StoredSource(
            *about, vocabulary=reader.vocabulary, run=self, stored=stored, artifacts=artifacts, device=device
        )

    def _row_set(self, artifacts: Artifacts, rows: StoredRows, reader: "_ColumnReader") -> RowSet:
        artifacts.require(rows.texts.ref)
        labels = self.classes.columns(rows.texts.labels(artifacts))
        order = draw_order(rows.name, labels, self.split_seed)
        has_texts = "texts" in (self.train_columns if rows.role is Role.TRAIN else self.columns)
        read, examples = cache(partial(reader.read, rows)), lambda: rows.texts.read(artifacts).examples
        groups = rows.texts.groups(artifacts) if self.sampling.is_traffic else None
        return RowSet(rows.name, rows.role, labels, read, rows.noise, rows.level, order, has_texts, examples, groups)


def draw_order(name: str, labels: Integers, split_seed: int) -> Integers | None:
    """The order in which planning draws the rows that fit, so stating a bound later gives the same partition."""
    return stratified_order(labels, split_seed, "limit") if name == CALIBRATION else None


def located(answerer: SavedAnswerer, artifacts: Artifacts) -> SavedAnswerer:
    """With the present folders of its files and models, and of its members'."""

    def locate(each: SavedAnswerer) -> SavedAnswerer:
        folder = each.artifact and str(artifacts.require(Ref(*each.artifact)))
        return replace(each, folder=folder, model=each.model and _located_model(each.model, artifacts))

    return answerer.changed(locate)


def _located_model(model: SavedModel, artifacts: Artifacts) -> SavedModel:
    if model.artifact is None:
        return model
    folder = artifacts.require(Ref("checkpoint", model.artifact))
    record = replace(model.record, fingerprint=format_named(model.record.kind).fingerprint(folder))
    return replace(model, location=str(folder), record=record)


def distances_between(index: Ref, outputs: Ref) -> Ref:
    return Ref("distances", key_of(index, outputs))


@dataclass
class _StoredSource(OutputSource):
    run: RunOutputs = field(kw_only=True)
    stored: Mapping[RowSet, StoredRows] = field(kw_only=True)
    artifacts: Artifacts = field(kw_only=True)
    device: str = field(kw_only=True)

    def _fit_signal(self, signal: Signal) -> FittedSignal:
        if signal.distance and self.artifacts.path(index := self.run.index_of(signal)).exists():
            return FittedSignal.load(signal, self.artifacts.require(index) / INDEX_FILE, self.device)
        return super()._fit_signal(signal)

    def _measure(self, signal: Signal, rows: RowSet) -> SignalValues:
        (ref,) = self.run.values_of(signal, self.stored[rows])
        if not signal.distance or not self.artifacts.path(ref).exists():
            return super()._measure(signal, rows)
        values, nearest = (self.artifacts.require(ref) / f"{name}.npy" for name in ("distances", "nearest"))
        return SignalValues(np.load(values), np.load(nearest) if nearest.exists() else None)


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


class _ColumnReader:
    """Reads a set's columns. For one that the run did not store, it runs the model or the reference encoder."""

    def __init__(self, artifacts: Artifacts, run: RunOutputs) -> None:
        self._artifacts, self._run = artifacts, run
        self._model = cache(self._open)

    def read(self, rows: StoredRows, column: str) -> Any:
        artifacts, ref = self._artifacts, rows.artifact_with(column)
        if column == "texts":
            return [" ".join(example) for example in rows.texts.read(artifacts).examples]
        if rows.role in ON_DEMAND and not artifacts.path(ref).exists():
            artifacts.ensure(ref, partial(self._embed, rows, column))
        values = load_column(artifacts.require(ref), "embeddings" if column == REFERENCE else column)
        if values is not None:
            return values
        if column not in FLAGS:
            raise RunError(f"{artifacts.path(ref)} has no {column}; run its suite again")
        # Earlier releases stored at most the number of flagged rows. Unless that is 0, the model must say which.
        if artifacts.facts(ref).get(column) == 0:
            return np.zeros(rows.texts.size)
        return self._model(is_reference=False).outputs(rows.texts.read(artifacts).examples)[column]

    def vocabulary(self) -> list[str]:
        """Empty without a model. A run's stored outputs stay usable when its model has been moved or replaced."""
        try:
            saved = self._run.located_origin(self._artifacts).model
            return format_named(saved.record.kind).load(saved.folder(), saved.record).whole_words() if saved else []
        except InputError:
            _log.warning("The run's model is gone or has changed, so only its training words count as known words")
            return []

    def _open(self, is_reference: bool) -> Model:
        saved = self._run.origin.reference if is_reference else self._run.origin.model
        if saved is None and self._run.origin.answerer:
            raise InputError("this method needs rows that the run did not score; add it to the suite's methods")
        if saved is None:
            raise InputError("the store no longer has the run's outputs; run its suite again")
        return _located_model(saved, self._artifacts).open()

    def _embed(self, rows: StoredRows, column: str, folder: Path) -> dict[str, Any]:
        is_reference = rows.artifact_with(column) != rows.outputs
        model, examples = self._model(is_reference=is_reference), rows.texts.read(self._artifacts).examples
        _log.warning("Embedding %d rows (%s) that the run's own methods did not need", len(examples), rows.name)
        return write_outputs(model.chunks(examples, lambda _: None), len(examples), "cpu", folder)
