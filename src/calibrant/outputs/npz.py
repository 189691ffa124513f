"""A model's outputs from an .npz file. docs/compare.md describes the format."""

import math
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from calibrant.arrays import OUT_OF_SCOPE, Integers, as_array, class_labels
from calibrant.classes import Classes
from calibrant.errors import InputError, one_line
from calibrant.outputs.columns import DIMENSIONS, as_logits, floor_if_probabilities
from calibrant.outputs.source import OUT_OF_SCOPE_SET, TEST, OutputSource, Role, RowSet
from calibrant.text import same_text

Arrays = dict[str, Any]

_MOST_BYTES = 16 * 2**30
# Real outputs hardly compress. Texts do, being padded to the longest.
_MOST_COMPRESSION, _ALWAYS_ALLOWED_BYTES = 500, 2**28
_LEAST_ROWS = 4
_LOGITS = ("train_logits", "validation_logits", "test_logits")
# Public datasets repeat a few training texts in their test split, and published figures include them.
_PUBLIC_OVERLAP = 0.01


@dataclass(frozen=True)
class NpzFile:
    """A file's checked arrays. Each of its `splits` has `labels` and its columns, or is empty if the file lacks it."""

    classes: Classes
    splits: dict[str, Arrays]
    # Set if the file holds probabilities, which `splits` has as logits.
    probability_floor: float | None
    warnings: list[str]

    @classmethod
    def read(cls, path: Path) -> Self:
        """Raises InputError for a file that breaks the format."""
        arrays = _load(path)
        try:
            return cls.of(arrays)
        except ValueError as error:
            raise InputError(f"{path}: {error}; see docs/compare.md for the format") from error

    @classmethod
    def of(cls, arrays: Arrays) -> Self:
        """Raises ValueError."""
        if "validation_logits" not in arrays:
            raise ValueError("validation_logits is missing")
        given, warnings = as_array(arrays["validation_logits"], "validation_logits"), []
        floor = floor_if_probabilities(given)
        arrays = {name: as_logits(v, name, floor) if name in _LOGITS else v for name, v in arrays.items()}
        classes = arrays["validation_logits"].shape[1]
        names = tuple(map(_text, np.ravel(arrays.get("label_names", range(classes)))))
        if len(names) != classes:
            raise ValueError(f"label_names has {len(names)} names but the logits have {classes} columns")
        validation = _split(arrays, "validation", names, {})
        train, test = (_split(arrays, split, names, validation) for split in ("train", "test"))
        if (validation["labels"] >= 0).sum() < _LEAST_ROWS:
            raise ValueError(f"there are fewer than {_LEAST_ROWS} in-scope validation rows")
        if floor is None and given.min() >= 0 and given.max() <= 1:
            warnings.append(
                "every saved logit lies between 0 and 1, like a sigmoid's or a cosine; they are read as logits, so "
                "`uncalibrated` says nothing of the model's own scores"
            )
        if "texts" in train.keys() & test.keys():
            taught = set(map(same_text, train["texts"]))
            if (seen := np.array([same_text(text) in taught for text in test["texts"]])).mean() > _PUBLIC_OVERLAP:
                test = {name: values[~seen] for name, values in test.items()}
                warnings.append(f"{seen.sum():,} test row(s) are training texts, and were left out")
        return cls(Classes.in_order(names), {"train": train, "validation": validation, "test": test}, floor, warnings)

    @property
    def columns(self) -> frozenset[str]:
        validation, test = self.splits["validation"], self.splits["test"]
        return frozenset(validation.keys() & (test or validation).keys()) - {"labels"}

    @property
    def train_columns(self) -> frozenset[str]:
        return frozenset(self.splits["train"]) - {"labels"}

    def source(self) -> OutputSource:
        def rows(name: str, role: Role, arrays: Arrays, order: Integers | None = None) -> RowSet:
            return RowSet(
                name, role, arrays["labels"], arrays.__getitem__, draw_order=order, has_texts="texts" in arrays
            )

        train, validation, test = self.splits.values()
        generator, labels = np.random.default_rng(0), validation["labels"]
        order = np.concatenate([generator.permutation(np.flatnonzero(side)) for side in (labels >= 0, labels < 0)])
        sets = [rows("validation", Role.FIT, validation, order), *([rows("train", Role.TRAIN, train)] if train else [])]
        for name, members in ((TEST, test["labels"] >= 0), (OUT_OF_SCOPE_SET, test["labels"] < 0)) if test else ():
            if members.any():
                sets.append(rows(name, Role.EVALUATE, {key: values[members] for key, values in test.items()}))
        return OutputSource(self.classes, sets, self.columns, self.train_columns)


def _load(path: Path) -> Arrays:
    arrays, name = {}, None
    try:
        with np.load(path, allow_pickle=False) as file:
            _check_size(path, file.zip)
            for name in file.files:
                arrays[name] = file[name]
    except InputError:
        raise
    except (OSError, ValueError, TypeError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        if name and "allow_pickle" in str(error):
            raise InputError(f"{path}: {name} holds Python objects; save it as np.array(values, dtype=str)") from error
        raise InputError(
            f"{path} is not a readable .npz file ({one_line(error, 80)}); write it with np.savez"
        ) from error
    return arrays


def _check_size(path: Path, archive: Any) -> None:
    unpacked = sum(member.file_size for member in archive.infolist())
    if unpacked > _MOST_BYTES:
        raise InputError(f"{path} unpacks to over {_MOST_BYTES >> 30} GiB; save a sample of the rows")
    if unpacked > max(_ALWAYS_ALLOWED_BYTES, _MOST_COMPRESSION * path.stat().st_size):
        raise InputError(
            f"{path} unpacks to {math.ceil(unpacked / 2**20):,} MiB of nearly constant values; "
            "check that the arrays were filled in, or write it with np.savez"
        )


def _split(arrays: Arrays, split: str, names: tuple[str, ...], like: Arrays) -> Arrays:
    """The split's checked columns and `labels`, or nothing if the file lacks it. Its shapes must fit those `like`."""
    columns = {name: arrays[f"{split}_{name}"] for name in DIMENSIONS if f"{split}_{name}" in arrays}
    if not columns:
        return {}
    for needed in ("labels",) if split == "train" else ("labels", "logits"):
        if f"{split}_{needed}" not in arrays:
            raise ValueError(f"{split}_{needed} is missing")
    rows = arrays[f"{split}_labels"].size
    for name, values in columns.items():
        widths = like.get(name, values).shape[1:]
        if values.ndim != DIMENSIONS[name] or values.shape != (rows, *widths) or 0 in widths:
            raise ValueError(
                f"{split}_{name} has shape {values.shape}, which does not fit {rows} labels and the other splits"
            )
        if name != "texts" and not (values.dtype.kind in "fiu" and np.isfinite(values).all()):
            raise ValueError(f"{split}_{name} holds NaN, infinity or text")
    if "texts" in columns:
        columns["texts"] = np.array(list(map(_text, columns["texts"].tolist())), dtype=object)
    try:
        return columns | {"labels": _labels(arrays[f"{split}_labels"].ravel(), names, "label_names" in arrays)}
    except ValueError as error:
        raise ValueError(f"{split}_{error}") from error


def _labels(labels: Any, names: tuple[str, ...], are_named: bool) -> Integers:
    if labels.dtype.kind not in "US":
        return class_labels(labels, len(labels), len(names))
    number_of = {str(OUT_OF_SCOPE): OUT_OF_SCOPE} | {str(number): number for number in range(len(names))}
    number_of |= {name: number for number, name in enumerate(names)}
    given = list(map(_text, labels.tolist()))
    if unknown := [label for label in given if label not in number_of]:
        remedy = "label_names lacks it; write -1 for out of scope" if are_named else "add label_names, in column order"
        raise ValueError(f"labels has the name {unknown[0]!r}, and {remedy}")
    return np.array([number_of[label] for label in given], np.int64)


def _text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
