"""What the training phrases say about a classifier's answer, by a frozen encoder's embeddings and by letters."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from calibrant.arrays import Floats, Integers, class_labels
from calibrant.calibrators._maths import log_odds, log_softmax
from calibrant.distances._base import unit_length
from calibrant.estimator import Estimator

_HASHED_NGRAMS = 2**18
_SIMILARITIES_AT_ONCE = 2**22
# Embeddings have unit length, so a head needs large weights.
_HEAD_STRENGTH = 20.0
_NEVER_SEEN = -10.0


class SecondOpinion(Estimator):
    """Five figures for each text, all higher where its predicted class is more plausible, then a head's own answer.

    The figures are the similarity to the nearest training phrase of that class and its margin over the other classes,
    both by embedding and by character TF-IDF, and a linear head's log-odds of that class. N-grams are kept as hashes.
    """

    def check_rows(self, rows: int) -> None:
        """Any number will do."""

    def fit(self, embeddings: ArrayLike, texts: Sequence[str], labels: ArrayLike, classes: int) -> Self:
        numbers = class_labels(labels, len(texts), classes)
        inside = np.flatnonzero(numbers >= 0)
        # By class, so that each class's nearest phrase is a maximum over a slice.
        self.rows_ = np.argsort(numbers[inside], kind="stable")
        kept = inside[self.rows_]
        self.classes_, self.starts_ = np.unique(numbers[kept], return_index=True)
        self.vectors_ = unit_length(np.asarray(embeddings, np.float64)[kept]).astype(np.float32)
        counts = _ngram_counts([texts[row] for row in kept])
        self.idf_ = np.log((len(kept) + 1) / (np.bincount(counts.indices, minlength=_HASHED_NGRAMS) + 1)) + 1
        self.idf_ = self.idf_.astype(np.float32)
        letters = self._weighted(counts).T.tocsr()
        self.weights_, self.phrases_, self.ngram_starts_ = letters.data, letters.indices, letters.indptr
        self._fit_head(numbers[kept], classes)
        self.__dict__.pop("_letters", None)
        return self

    def measure(
        self, embeddings: ArrayLike, texts: Sequence[str], predicted: Integers, nearest: int
    ) -> tuple[Floats, Integers]:
        """Rows × (5 + classes) values, and each text's `nearest` training rows, nearest first."""
        vectors, step = unit_length(np.asarray(embeddings, np.float64)), _SIMILARITIES_AT_ONCE // len(self.rows_) + 1
        parts = [slice(start, start + step) for start in range(0, len(vectors), step)]
        found = [self._measure(vectors[part], texts[part], predicted[part], nearest) for part in parts]
        return np.concatenate([values for values, _ in found]), np.concatenate([rows for _, rows in found])

    def _fit_head(self, labels: Integers, classes: int) -> None:
        from sklearn.linear_model import LogisticRegression

        self.head_, self.bias_ = np.zeros((classes, self.vectors_.shape[1])), np.full(classes, _NEVER_SEEN)
        self.bias_[self.classes_] = 0.0
        if len(self.classes_) > 1:
            fitted = LogisticRegression(C=_HEAD_STRENGTH, max_iter=1000, tol=1e-3).fit(self.vectors_, labels)
            # With two classes it gives only the second one's logit.
            rows = self.classes_[-len(fitted.coef_) :]
            self.head_[rows], self.bias_[rows] = fitted.coef_, fitted.intercept_

    def _measure(
        self, vectors: Floats, texts: Sequence[str], predicted: Integers, nearest: int
    ) -> tuple[Floats, Integers]:
        by_meaning = vectors.astype(np.float32) @ self.vectors_.T
        by_letters = (self._weighted(_ngram_counts(texts)) @ self._letters).toarray()
        head = log_softmax(vectors @ self.head_.T + self.bias_)
        figures = [*self._for_and_margin(by_meaning, predicted), *self._for_and_margin(by_letters, predicted)]
        count = min(nearest, len(self.rows_))
        closest = np.argpartition(-by_meaning, count - 1, axis=1)[:, :count]
        closest = np.take_along_axis(closest, np.argsort(-np.take_along_axis(by_meaning, closest, 1), axis=1), 1)
        return np.column_stack([*figures, log_odds(head, predicted), head]), self.rows_[closest].astype(np.int32)

    def _for_and_margin(self, similarities: Floats, predicted: Integers) -> tuple[Floats, Floats]:
        rows, by_class = np.arange(len(predicted)), np.zeros((len(predicted), len(self.bias_)))
        by_class[:, self.classes_] = np.maximum.reduceat(similarities, self.starts_, axis=1)
        own = by_class[rows, predicted].copy()
        by_class[rows, predicted] = -1
        return own, own - by_class.max(1)

    def _weighted(self, counts: Any) -> Any:
        from sklearn.preprocessing import normalize

        counts.data = (1 + np.log(counts.data)) * self.idf_[counts.indices]
        return normalize(counts)

    @cached_property
    def _letters(self) -> Any:
        return sparse.csr_matrix((self.weights_, self.phrases_, self.ngram_starts_), (_HASHED_NGRAMS, len(self.rows_)))


def _ngram_counts(texts: Sequence[str]) -> Any:
    from sklearn.feature_extraction.text import HashingVectorizer

    settings = {"n_features": _HASHED_NGRAMS, "alternate_sign": False, "norm": None, "dtype": np.float32}
    return HashingVectorizer(analyzer="char_wb", ngram_range=(2, 4), **settings).transform(texts)
