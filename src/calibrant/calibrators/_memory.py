"""A memory of labelled messages, and what it says about a new one."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from calibrant.arrays import Booleans, Floats, Integers

# Of the kernel exp(sharpness × (cosine - 1)), and of the ridge regression on it.
_SHARPNESS, _RIDGE = 2.0, 0.3
_SAME_TEXT = 0.9999
_ROWS_AT_ONCE = 1024
NOBODY = -1


@dataclass(frozen=True)
class Memory:
    """Embeddings of unit length, no two alike, with their true labels and whether the model answered them rightly."""

    vectors: Floats
    labels: Integers
    right: Booleans
    # A kernel ridge regression's weights: a column for each class, then one for being in scope.
    weights: Floats

    @classmethod
    def of(cls, vectors: Floats, labels: Integers, right: Booleans, classes: int) -> "Memory":
        # Exact repeats go first, since real traffic has too many rows to compare each with each.
        firsts = np.sort(np.unique(vectors, axis=0, return_index=True)[1])
        distinct = firsts[~np.triu(vectors[firsts] @ vectors[firsts].T > _SAME_TEXT, 1).any(0)]
        vectors, labels = vectors[distinct].astype(np.float32), labels[distinct]
        targets = np.column_stack([labels[:, None] == np.arange(classes), (labels >= 0) - np.mean(labels >= 0)])
        memory = cls(vectors, labels, right[distinct], np.empty(targets.shape))
        memory.weights[:] = memory._inverse @ targets
        return memory

    def entries_of(self, vectors: Floats) -> Integers:
        """For each row, the entry that is the row itself, or NOBODY."""
        similarities = vectors @ self._exact.T
        return np.where(similarities.max(1) > _SAME_TEXT, similarities.argmax(1), NOBODY)

    def recall(self, vectors: Floats, predicted: Integers, without: Integers | None = None) -> tuple[Floats, Floats]:
        """Five figures a row, all higher where its answer is more likely right, and its regression on each class.

        They are the similarity to the nearest out-of-scope entry (negated), to the nearest rightly answered one and to
        the nearest of the predicted class, and the regression on being in scope and on that class. Each row is judged
        as if the entry `without` had never been remembered.
        """
        parts = [slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(vectors), _ROWS_AT_ONCE)]
        found = [self._recall(vectors[p], predicted[p], None if without is None else without[p]) for p in parts]
        return np.concatenate([figures for figures, _ in found]), np.concatenate([votes for _, votes in found])

    def _recall(self, vectors: Floats, predicted: Integers, without: Integers | None) -> tuple[Floats, Floats]:
        similarities = vectors @ self._exact.T
        kernel = np.exp(_SHARPNESS * (similarities - 1))
        votes = kernel @ self.weights
        if without is not None:
            rows, entries = np.flatnonzero(without != NOBODY), without[without != NOBODY]
            # Removing one entry from a ridge regression has a closed form.
            influence = (kernel[rows] * self._inverse[entries]).sum(1) / self._inverse[entries, entries]
            votes[rows] -= influence[:, None] * self.weights[entries]
            similarities[rows, entries] = 0
        groups = self.labels < 0, self.right, self.labels == predicted[:, None]
        outside, right, alike = (similarities.max(1, where=members, initial=0) for members in groups)
        figures = -outside, right, alike, votes[:, -1], votes[np.arange(len(votes)), predicted]
        return np.column_stack(figures), votes[:, :-1]

    @cached_property
    def _exact(self) -> Floats:
        return self.vectors.astype(np.float64)

    @cached_property
    def _inverse(self) -> Floats:
        kernel = np.exp(_SHARPNESS * (self._exact @ self._exact.T - 1))
        return np.linalg.inv(kernel + _RIDGE * np.eye(len(kernel)))
