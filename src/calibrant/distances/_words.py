import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from hashlib import blake2b
from typing import Self

import numpy as np
import regex
from numpy.typing import ArrayLike

from calibrant.arrays import Floats, Integers, class_labels
from calibrant.estimator import Estimator

# Scripts that are written without spaces count by the character.
_WORD = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]|[\w--[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]]+", regex.V1
)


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
        return self

    def measure(self, texts: Sequence[str], predicted: ArrayLike) -> Floats:
        self.fitted_state()
        classes = class_labels(predicted, len(texts), 2**31)
        owners, words = _words_of(texts)
        found = _find(self.words_, words)
        weights = np.full(len(words), self.unseen_weight_)
        weights[found >= 0] = self.weights_[found[found >= 0]]
        unfamiliar = _find(self.pairs_, words + classes[owners]) < 0
        total = np.bincount(owners, weights, len(texts))
        # A text with no words is as unfamiliar as can be.
        share = np.bincount(owners, weights * unfamiliar, len(texts)) / np.maximum(total, 1e-300)
        return np.where(np.bincount(owners, minlength=len(texts)) > 0, share, 1.0)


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


def _find(ordered: Integers, values: Integers) -> Integers:
    """Each value's position, or -1."""
    if not len(ordered):
        return np.full(len(values), -1)
    positions = np.searchsorted(ordered, values).clip(max=len(ordered) - 1)
    return np.where(ordered[positions] == values, positions, -1)
