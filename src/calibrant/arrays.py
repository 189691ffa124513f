"""Array types, and the checks that public functions make on entry."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.floating[Any]]
Integers = NDArray[np.integer[Any]]
Booleans = NDArray[np.bool_]

OUT_OF_SCOPE = -1


def finite(values: ArrayLike, name: str, ndim: int) -> Floats:
    try:
        array = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of numbers") from error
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
