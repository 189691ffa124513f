"""Which of a message's words look misspelt. An export keeps what that takes, and the decision log has the count."""

from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Self

import numpy as np

from calibrant.arrays import Integers
from calibrant.distances._texts import word_hash, words_in

_MOST_ODD_WORDS = 3


class Spelling:
    """Tells typos from new words: a word is odd if it has a run of three letters that no known text has."""

    def __init__(self, trigrams: Integers) -> None:
        self.trigrams, self._known = trigrams, frozenset(trigrams.tolist())
        self._is_odd = lru_cache(2**15)(lambda word: not self._known.issuperset(_trigrams(word)))

    @classmethod
    def of(cls, texts: Iterable[str]) -> Self:
        """The spelling of these texts."""
        words = {word for text in texts for word in plain_words(text)}
        return cls(np.unique(np.array([each for word in words for each in _trigrams(word)], np.int64)))

    @classmethod
    def load(cls, path: Path) -> Self:
        """From an export's reference rows."""
        with np.load(path) as saved:
            return cls(saved["trigrams"])

    def odd_words(self, text: str) -> int:
        """How many of the text's words are odd, up to three. It is 0 if no text is known."""
        return min(sum(map(self._is_odd, words_in(text))), _MOST_ODD_WORDS) if self._known else 0


def plain_words(text: str) -> list[str]:
    """A text's distinct words, but for those with a digit, such as the number of a card or of an order."""
    return [word for word in words_in(text) if not any(map(str.isdigit, word))]


def _trigrams(word: str) -> list[int]:
    # Order numbers and dates are new in every message.
    return [] if word.isdigit() else [word_hash(f" {word} "[start : start + 3]) for start in range(len(word))]
