from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from calibrant.arrays import Floats, Integers, class_labels
from calibrant.estimator import Estimator

_ROWS_AT_ONCE = 4096


class Distance(Estimator, ABC):
    """Never negative, and larger further from the training set. A subclass overrides `_fit` and `_measure`."""

    # Where to compute, for those that can use a GPU. It changes no result, so it is not a setting.
    device = "cpu"
    # True in an export, which meets small batches inside someone else's process, and so searches with numpy alone.
    is_served = False

    def fit(self, embeddings: ArrayLike, labels: ArrayLike | None = None) -> Self:
        """Learns from the training embeddings, rows × width. Rows with the label -1 are left out."""
        vectors = _matrix(embeddings)
        self.check_settings()
        self.check_rows(len(vectors))
        if not len(vectors):
            raise ValueError("there are no training embeddings")
        classes = np.zeros(len(vectors), np.int64) if labels is None else class_labels(labels, len(vectors), 2**31)
        inside = classes >= 0
        if not inside.all():
            return self.fit(vectors[inside], classes[inside])
        self._fit(vectors, classes)
        self.n_features_in_ = vectors.shape[1]
        return self

    def measure(self, embeddings: ArrayLike) -> Floats:
        """One distance for each row of `embeddings`."""
        return np.concatenate([np.empty(0), *(self._measure(chunk) for chunk in self._queries(embeddings))])

    def _queries(self, embeddings: ArrayLike) -> Iterator[Floats]:
        self.fitted_state()
        vectors = _matrix(embeddings)
        if vectors.shape[1] != self.n_features_in_:
            raise ValueError(f"embeddings have {vectors.shape[1]} columns, but had {self.n_features_in_} in fit")
        return chunks(vectors)

    @abstractmethod
    def _fit(self, vectors: Floats, labels: Integers) -> None:
        """`vectors` may be a file mapped into memory, in any float type: read it through `chunks`."""

    @abstractmethod
    def _measure(self, vectors: Floats) -> Floats: ...


def chunks(vectors: Floats) -> Iterator[Floats]:
    for start in range(0, len(vectors), _ROWS_AT_ONCE):
        chunk = np.asarray(vectors[start : start + _ROWS_AT_ONCE], dtype=np.float64)
        if not np.isfinite(chunk).all():
            row = start + int(np.isfinite(chunk).all(1).argmin())
            raise ValueError(f"row {row} of the embeddings is a non-finite vector")
        yield chunk


def _matrix(embeddings: ArrayLike) -> Floats:
    vectors = np.asarray(embeddings)
    if vectors.ndim != 2 or vectors.dtype.kind not in "fiu":
        raise ValueError(f"embeddings must be a matrix of numbers, one row a text, not of shape {vectors.shape}")
    return vectors
