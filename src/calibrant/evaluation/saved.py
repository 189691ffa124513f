"""A model's saved outputs, from an .npz file or from a run, and the signals measured on them."""

import zipfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from calibrant.arrays import Integers, class_labels, finite
from calibrant.calibrators import Detector
from calibrant.errors import InputError, one_line
from calibrant.evaluation.meters import Meter
from calibrant.evaluation.outputs import Outputs
from calibrant.models.kinds import ModelRecord
from calibrant.signals import Signal

_COLUMNS = {"logits": 2, "embeddings": 2, "mean_embeddings": 2, "tokens_per_word": 1, "texts": 1}
_MOST_BYTES = 64 * 2**30


@dataclass(frozen=True, eq=False)
class Split:
    columns: dict[str, Any]
    labels: Integers

    def take(self, rows: list[int]) -> "Split":
        columns = {k: [v[row] for row in rows] if isinstance(v, list) else v[rows] for k, v in self.columns.items()}
        return Split(columns, self.labels[rows])


@dataclass(frozen=True)
class SavedModel:
    location: str
    record: ModelRecord


@dataclass
class SavedOutputs:
    label_names: tuple[str, ...]
    train: Split | None
    # Its rows labelled -1 are the OOD source.
    validation: Split
    test: Split | None
    # Corrupted copies of the first rows of validation.
    shifted: tuple[Split, ...] = ()
    model: SavedModel | None = None
    # Columns to do without, though they are there.
    ignored: frozenset[str] = frozenset()
    _meters: dict[Signal, Meter] = field(default_factory=dict)
    _readings: dict[tuple[Signal, Split], Any] = field(default_factory=dict)

    def can_measure(self, signal: Signal) -> bool:
        splits = [self.validation, *([self.test] if self.test else []), *([self.train] if signal.distance else [])]
        return signal.on not in self.ignored and all(split and signal.on in split.columns for split in splits)

    def signals_for(self, method: Detector) -> tuple[Signal, ...]:
        wanted = (Signal("knn"),) if method.takes_distance else method.signals
        found = tuple(filter(self.can_measure, wanted))
        if found != wanted and not method.signals_are_optional:
            raise InputError("it needs embeddings; save them for the train, validation and test rows")
        return found

    def meter(self, signal: Signal) -> Meter:
        if signal not in self._meters:
            train = self.train or self.validation
            try:
                self._meters[signal] = Meter.unfitted(signal).fit(train.columns.__getitem__, train.labels)
            except ValueError as error:
                raise InputError(f"cannot fit {signal}: {error}") from error
        return self._meters[signal]

    def outputs(self, split: Split, signals: tuple[Signal, ...]) -> Outputs:
        for signal in signals:
            if (signal, split) not in self._readings:
                self._readings[signal, split] = self.meter(signal).measure(split.columns.__getitem__).values
        distances = np.array([self._readings[signal, split] for signal in signals]).reshape(
            len(signals), len(split.labels)
        )
        return Outputs(np.asarray(split.columns["logits"], np.float64), split.labels, distances.T)

    def required_test(self) -> Split:
        if self.test is None or not (self.test.labels >= 0).any():
            raise InputError("there are no in-scope test rows to score on; save test_logits and test_labels too")
        return self.test


def read_npz(path: Path) -> SavedOutputs:
    arrays = _arrays(path)
    try:
        return _checked(arrays)
    except ValueError as error:
        raise InputError(f"{path}: {error}; see docs/compare.md for the format") from error


def _arrays(path: Path) -> dict[str, Any]:
    name = None
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MOST_BYTES:
                raise InputError(f"{path} unpacks to over {_MOST_BYTES >> 30} GiB; save a sample of the rows")
        arrays = {}
        with np.load(path, allow_pickle=False) as file:
            for name in file.files:
                arrays[name] = file[name]
        return arrays
    except InputError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise InputError(f"{path}: {name} holds Python objects; save it as np.array(values, dtype=str)") from error
        raise InputError(
            f"{path} is not a readable .npz file ({one_line(error, 80)}); write it with np.savez"
        ) from error


def _checked(arrays: dict[str, Any]) -> SavedOutputs:
    for name in ("validation_logits", "validation_labels"):
        if name not in arrays:
            raise ValueError(f"{name} is missing")
    classes = finite(arrays["validation_logits"], "validation_logits", 2).shape[1]
    if classes < 2:
        raise ValueError("logits need a column for each class, and at least two")
    names = tuple(map(_text, np.ravel(arrays.get("label_names", range(classes)))))
    if len(names) != classes:
        raise ValueError(f"label_names has {len(names)} names but the logits have {classes} columns")
    train, validation, test = (_split(arrays, split, classes) for split in ("train", "validation", "test"))
    if validation is None or (validation.labels >= 0).sum() < 4:
        raise ValueError("there are fewer than 4 in-scope validation rows")
    return SavedOutputs(names, train, validation, test)


def _split(arrays: dict[str, Any], split: str, classes: int) -> Split | None:
    columns = {name: arrays[f"{split}_{name}"] for name in _COLUMNS if f"{split}_{name}" in arrays}
    if not columns:
        return None
    for needed in ("labels",) if split == "train" else ("labels", "logits"):
        if f"{split}_{needed}" not in arrays:
            raise ValueError(f"{split}_{needed} is missing")
    rows = arrays[f"{split}_labels"].size
    for name, values in columns.items():
        like = arrays.get(f"validation_{name}", values)
        if values.ndim != _COLUMNS[name] or values.shape != (rows, *like.shape[1:]):
            raise ValueError(
                f"{split}_{name} has shape {values.shape}, which does not fit {rows} labels and the other splits"
            )
        if name != "texts" and not (values.dtype.kind in "fiu" and np.isfinite(values).all()):
            raise ValueError(f"{split}_{name} holds NaN, infinity or text")
    logits = columns.get("logits", np.empty((0, classes)))
    if len(logits) > 1 and logits.min() >= 0 and np.allclose(logits.sum(1, dtype=float), 1, atol=0.01):
        raise ValueError(f"every row of {split}_logits sums to 1, like probabilities; save their logarithms")
    if "texts" in columns:
        columns["texts"] = list(map(_text, columns["texts"].tolist()))
    try:
        return Split(columns, class_labels(arrays[f"{split}_labels"], rows, classes))
    except ValueError as error:
        raise ValueError(f"{split}_{error}") from error


def _text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
