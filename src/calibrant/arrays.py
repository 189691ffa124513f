"""Array types, and the checks that public functions make on entry."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.floating[Any]]
Integers = NDArray[np.integer[Any]]
Booleans = NDArray[np.bool_]

OUT_OF_SCOPE = -1
# In a sample of traffic, a row whose label was left blank among rows that have one.
UNLABELLED = -2


@dataclass(frozen=True, eq=False)
class OneHot:
    """Stands for logits that only mark an answer: a 1 in each row's column, and zeros that take no memory.

    `np.asarray` spells them out.
    """

    columns: Integers
    width: int

    @classmethod
    def logits(cls, columns: Integers, width: int) -> Floats:
        """The column -1 is the last."""
        return cast(Floats, cls(np.asarray(columns, np.int64) % width, width))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width

    def __len__(self) -> int:
        return len(self.columns)

    def __getitem__(self, rows: Integers | Booleans | slice) -> "OneHot":
        return OneHot(self.columns[rows], self.width)

    def argmax(self, axis: int) -> Integers:
        assert axis == 1
        return self.columns.copy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Floats:
        return np.asarray(self.columns[:, None] == np.arange(self.width), dtype or np.float64)


def float64(values: Any) -> Floats:
    """A `OneHot` stays as it is."""
    return cast(Floats, values) if isinstance(values, OneHot) else np.asarray(values, np.float64)


def joined(parts: Sequence[Any]) -> Any:
    """`np.concatenate`, which would spell a `OneHot` out."""
    if all(isinstance(part, OneHot) for part in parts):
        return OneHot(np.concatenate([part.columns for part in parts]), parts[0].width)
    return np.concatenate(parts)


def untensored(values: Any) -> Any:
    """A torch tensor as an array, whatever its type, device and gradient. Anything else stays as it is."""
    return values.detach().cpu().double().numpy() if hasattr(values, "detach") else values


def as_array(values: ArrayLike, name: str) -> Floats:
    try:
        return np.asarray(untensored(values), dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of numbers") from error


def finite(values: ArrayLike, name: str, ndim: int) -> Floats:
    if isinstance(values, OneHot):
        return float64(values)
    array = as_array(values, name)
    if array.ndim != ndim:
        raise ValueError(f"{name} must have {ndim} dimension(s), but its shape is {array.shape}")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} holds NaN or infinite values")
    return array


def class_labels(values: ArrayLike, rows: int, classes: int) -> Integers:
    labels = finite(values, "labels", 1)
    if len(labels) != rows:
        raise ValueError(f"there are {rows} rows but {len(labels)} labels")
    if ((labels != np.round(labels)) | (labels < OUT_OF_SCOPE) | (labels >= classes)).any():
        raise ValueError(f"labels must be whole numbers from 0 to {classes - 1}, or -1 for out of scope")
    return labels.astype(np.int64)


def unit_length(vectors: Floats) -> Floats:
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-300))
