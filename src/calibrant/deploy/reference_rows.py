"""The labelled rows that an export keeps for `calibrant monitor`. They hold figures and hashes, and no text."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Self

import numpy as np

from calibrant.arrays import Booleans, Floats, Integers
from calibrant.distances._words import word_hash, words_in

_MOST_ODD_WORDS = 3


@dataclass(frozen=True)
class Readings:
    """What can be seen of messages without their labels, a value for each."""

    confidence: Floats
    # NaN if the method gives no such chance.
    in_scope: Floats
    odd_words: Integers

    def __len__(self) -> int:
        return len(self.confidence)

    def take(self, rows: Integers | Booleans) -> "Readings":
        """The readings of these rows."""
        return Readings(self.confidence[rows], self.in_scope[rows], self.odd_words[rows])


class Spelling:
    """Tells typos from new words: a word is odd if it has a run of three letters that no known text has."""

    def __init__(self, trigrams: Integers) -> None:
        self.trigrams, self._known = trigrams, frozenset(trigrams.tolist())
        self._is_odd = lru_cache(2**15)(lambda word: not self._known.issuperset(_trigrams(word)))

    @classmethod
    def of(cls, texts: Iterable[str]) -> Self:
        """The spelling of these texts."""
        words = {word for text in texts for word in words_in(text)}
        return cls(np.unique(np.array([each for word in words for each in _trigrams(word)], np.int64)))

    def odd_words(self, text: str) -> int:
        """How many of the text's words are odd, up to three. It is 0 if no text is known."""
        return min(sum(map(self._is_odd, words_in(text))), _MOST_ODD_WORDS) if self._known else 0


@dataclass(frozen=True)
class ReferenceRows:
    """Rows that the calibrator met as it meets traffic, with what their labels say."""

    readings: Readings
    outside: Booleans
    correct: Booleans
    # The hash of each word of each row, and the row that has it. Both are empty if the rows had no texts.
    words: Integers
    word_rows: Integers
    spelling: Spelling

    def save(self, path: Path) -> None:
        """As an .npz file."""
        labelled = {name: getattr(self, name) for name in ("outside", "correct", "words", "word_rows")}
        np.savez_compressed(path, trigrams=self.spelling.trigrams, **vars(self.readings), **labelled)

    @classmethod
    def load(cls, path: Path) -> Self:
        """From the file that `save` wrote."""
        with np.load(path) as saved:
            readings = Readings(saved["confidence"], saved["in_scope"], saved["odd_words"])
            labelled = saved["outside"], saved["correct"], saved["words"], saved["word_rows"]
            return cls(readings, *labelled, Spelling(saved["trigrams"]))


def _trigrams(word: str) -> list[int]:
    # Order numbers and dates are new in every message.
    return [] if word.isdigit() else [word_hash(f" {word} "[start : start + 3]) for start in range(len(word))]
