"""Signals that compare a text with the training texts of its predicted class: by words, letters and embeddings."""

import unicodedata
import warnings
from collections.abc import Sequence
from functools import cached_property, lru_cache
from hashlib import blake2b
from itertools import chain
from typing import Self

import mmh3
import numpy as np
import regex
from numpy.typing import ArrayLike

from calibrant.arrays import Floats, Integers, class_labels, unit_length
from calibrant.calibrators._maths import log_odds, log_softmax
from calibrant.estimator import Estimator

# Scripts that are written without spaces count by the character.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}"
_WORD = regex.compile(rf"[{UNSPACED}]|[\w--[{UNSPACED}]]+", regex.V1)
_SIMILARITIES_AT_ONCE = 2**22
# Embeddings have unit length, so a head needs large weights.
_HEAD_STRENGTH = 20.0
_NEVER_SEEN = -10.0
HASHED_NGRAMS = 2**18
_LENGTHS = (2, 3, 4)


class UnfamiliarWords(Estimator):
    """The share of a text's words that no training text of its predicted class has, rare words counting more.

    A word weighs log((N + 1) / (n + 1)) when n of the N training texts have it. Words are kept as hashes.
    """

    def fit(self, texts: Sequence[str], labels: ArrayLike) -> Self:
        classes = class_labels(labels, len(texts), 2**31)
        owners, words = _words_of(texts)
        owners, words = owners[classes[owners] >= 0], words[classes[owners] >= 0]
        self.words_, counts = np.unique(words, return_counts=True)
        self.unseen_weight_ = float(np.log((classes >= 0).sum() + 1))
        self.weights_ = self.unseen_weight_ - np.log(counts + 1)
        self.pairs_ = np.unique(words + classes[owners])
        self.__dict__.pop("_lookups", None)
        return self

    def measure(self, texts: Sequence[str], predicted: ArrayLike) -> Floats:
        self.fitted_state()
        classes = class_labels(predicted, len(texts), 2**31)
        (weight_of, pairs), shares = self._lookups, np.ones(len(texts))
        for row, (text, label) in enumerate(zip(texts, classes.tolist(), strict=True)):
            words, total, unfamiliar = words_in(text), 0.0, 0.0
            for word in map(word_hash, words):
                total += (weight := weight_of.get(word, self.unseen_weight_))
                unfamiliar += 0.0 if word + label in pairs else weight
            # A text with no words is as unfamiliar as can be.
            if words:
                shares[row] = unfamiliar / max(total, 1e-300)
        return shares

    @cached_property
    def _lookups(self) -> tuple[dict[int, float], frozenset[int]]:
        """For one message, a search of the arrays would take several times as long."""
        return dict(zip(self.words_.tolist(), self.weights_.tolist(), strict=True)), frozenset(self.pairs_.tolist())


def words_in(text: str) -> list[str]:
    """The distinct words of a text, in lower case."""
    return list(dict.fromkeys(_WORD.findall(unicodedata.normalize("NFKC", str(text)).casefold())))


@lru_cache(2**16)
def word_hash(word: str) -> int:
    """62 bits that stand for a word."""
    return int.from_bytes(blake2b(word.encode(), digest_size=8).digest()) >> 2


def _words_of(texts: Sequence[str]) -> tuple[Integers, Integers]:
    """Each text's distinct words as hashes, with room to add a class's number, and whose each is."""
    pairs = [(owner, word_hash(word)) for owner, text in enumerate(texts) for word in words_in(text)]
    owners, words = np.array(pairs, np.int64).reshape(-1, 2).T
    return owners, words


def find(ordered: Integers, values: Integers) -> Integers:
    """Each value's position, or -1."""
    if not len(ordered):
        return np.full(len(values), -1)
    positions = np.searchsorted(ordered, values).clip(max=len(ordered) - 1)
    return np.where(ordered[positions] == values, positions, -1)


class SecondOpinion(Estimator):
    """Five figures for each text, all higher where its predicted class is more plausible, then a head's own answer.

    The figures are the similarity to the nearest training phrase of that class and its margin over the other classes,
    both by embedding and by character TF-IDF, and a linear head's log-odds of that class. N-grams are kept as hashes.
    """

    def fit(self, embeddings: ArrayLike, texts: Sequence[str], labels: ArrayLike, classes: int) -> Self:
        numbers = class_labels(labels, len(texts), classes)
        inside = np.flatnonzero(numbers >= 0)
        # By class, so that each class's nearest phrase is a maximum over a slice.
        self.rows_ = np.argsort(numbers[inside], kind="stable")
        kept = inside[self.rows_]
        self.classes_, self.starts_ = np.unique(numbers[kept], return_index=True)
        self.vectors_ = unit_length(np.asarray(embeddings, np.float64)[kept]).astype(np.float32)
        self._fit_letters([texts[row] for row in kept])
        self.head_, self.bias_ = linear_head(self.vectors_, numbers[kept], classes)
        return self

    def measure(
        self, embeddings: ArrayLike, texts: Sequence[str], predicted: Integers, nearest: int
    ) -> tuple[Floats, Integers]:
        """Rows × (5 + classes) values, and each text's `nearest` training rows, nearest first."""
        vectors, step = unit_length(np.asarray(embeddings, np.float64)), _SIMILARITIES_AT_ONCE // len(self.rows_) + 1
        parts = [slice(start, start + step) for start in range(0, len(vectors), step)]
        found = [self._measure(vectors[part], texts[part], predicted[part], nearest) for part in parts]
        return np.concatenate([values for values, _ in found]), np.concatenate([rows for _, rows in found])

    def _fit_letters(self, texts: Sequence[str]) -> None:
        """Keeps, n-gram by n-gram, the phrases that have it and its weight in each."""
        phrases, ngrams, counts = ngram_counts(texts)
        having = np.bincount(ngrams, minlength=HASHED_NGRAMS)
        self.idf_ = (np.log((len(texts) + 1) / (having + 1)) + 1).astype(np.float32)
        order = np.argsort(ngrams, kind="stable")
        self.weights_, self.phrases_ = self._weighted(phrases, ngrams, counts)[order], phrases[order].astype(np.int32)
        self.ngram_starts_ = np.r_[0, np.cumsum(having)]

    def _measure(
        self, vectors: Floats, texts: Sequence[str], predicted: Integers, nearest: int
    ) -> tuple[Floats, Integers]:
        by_meaning = vectors.astype(np.float32) @ self.vectors_.T
        by_letters = self._by_letters(texts)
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

    def _by_letters(self, texts: Sequence[str]) -> Floats:
        """Each text's cosine with each training phrase."""
        owners, ngrams, counts = ngram_counts(texts)
        starts, ends = self.ngram_starts_[ngrams].tolist(), self.ngram_starts_[ngrams + 1].tolist()
        weights = self._weighted(owners, ngrams, counts)
        cosines = np.zeros((len(texts), len(self.rows_)), np.float32)
        for owner, start, end, weight in zip(owners.tolist(), starts, ends, weights, strict=True):
            np.add.at(cosines[owner], self.phrases_[start:end], weight * self.weights_[start:end])
        return cosines

    def _weighted(self, owners: Integers, ngrams: Integers, counts: Integers) -> Floats:
        """TF-IDF, of unit length for each owner."""
        weights = (1 + np.log(counts)) * self.idf_[ngrams]
        return np.asarray(weights / np.sqrt(np.bincount(owners, weights**2))[owners], np.float32)


def linear_head(vectors: Floats, labels: Integers, classes: int) -> tuple[Floats, Floats]:
    """A logistic regression's weights and biases, for embeddings of unit length."""
    from sklearn.linear_model import LogisticRegression

    head, bias, seen = np.zeros((classes, vectors.shape[1])), np.full(classes, _NEVER_SEEN), np.unique(labels)
    bias[seen] = 0.0
    if len(seen) > 1:
        # With about one phrase for each class, scikit-learn suspects a regression.
        warnings.filterwarnings("ignore", "The number of unique classes is greater", UserWarning)
        fitted = LogisticRegression(C=_HEAD_STRENGTH, max_iter=1000, tol=1e-3).fit(vectors, labels)
        # With two classes it gives only the second one's logit.
        rows = seen[-len(fitted.coef_) :]
        head[rows], bias[rows] = fitted.coef_, fitted.intercept_
    return head, bias


def ngram_counts(texts: Sequence[str]) -> tuple[Integers, Integers, Integers]:
    """For each distinct n-gram of each text, in the texts' order: the text's position, the n-gram and its count.

    The hashes are those of scikit-learn's `HashingVectorizer(analyzer="char_wb")`, which the runtime does not have.
    """
    by_text = [list(chain.from_iterable(map(_ngrams_of, text.lower().split()))) for text in texts]
    owners = np.repeat(np.arange(len(texts)), [len(ngrams) for ngrams in by_text])
    ngrams = np.fromiter(chain.from_iterable(by_text), np.int64, len(owners))
    pairs, counts = np.unique(owners * HASHED_NGRAMS + ngrams, return_counts=True)
    return pairs // HASHED_NGRAMS, pairs % HASHED_NGRAMS, counts


@lru_cache(2**14)
def _ngrams_of(word: str) -> tuple[int, ...]:
    padded = f" {word} "
    ngrams = (padded[start : start + n] for n in _LENGTHS for start in range(len(padded) - n + 1))
    return tuple(abs(mmh3.hash(ngram.encode(errors="surrogatepass"))) % HASHED_NGRAMS for ngram in ngrams)
