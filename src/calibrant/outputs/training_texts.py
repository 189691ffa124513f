"""Tells a model's training texts from other texts, without keeping them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from calibrant.arrays import Booleans, Floats, Integers
from calibrant.hashing import seed_of

# One other text in so many passes for a training text. Whole hashes would let anyone recover a message by guessing.
_TEXTS_PER_FALSE_MATCH = 1024
_WHOLE_HASH = 2**60


@dataclass(frozen=True)
class TrainingTexts:
    """The hash of each training text, cut down to its remainder by `modulus`. They are in order."""

    digests: Integers
    modulus: int

    @classmethod
    def of(cls, texts: Sequence[str], with_repeats: bool = False) -> Self:
        modulus = _TEXTS_PER_FALSE_MATCH * (len(texts) + 1)
        digests = _hashes(texts) % modulus
        return cls(np.sort(digests) if with_repeats else np.unique(digests), modulus)

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path) as saved:
            return cls(saved["digests"], int(saved.get("modulus", _WHOLE_HASH)))

    def save(self, path: Path) -> None:
        np.savez(path, digests=self.digests, modulus=self.modulus)

    def include(self, texts: Iterable[str]) -> Booleans:
        """For each text, whether the model was trained on it."""
        return self.count(texts) > 0

    def count(self, texts: Iterable[str]) -> Integers:
        """For each text, how many of the rows had it. Only one made `with_repeats` counts past 1."""
        digests = _hashes(texts) % self.modulus
        return np.searchsorted(self.digests, digests, "right") - np.searchsorted(self.digests, digests)

    def unreadable(self, flagged: Floats, texts: Sequence[str]) -> Booleans:
        """The texts that the tokenizer `flagged`, but for training texts: to a model, 👎 is the 👍 that it learnt."""
        unreadable = np.array(flagged, bool)
        unreadable[unreadable] = ~self.include(texts[row] for row in np.flatnonzero(unreadable).tolist())
        return unreadable


def _hashes(texts: Iterable[str]) -> Integers:
    return np.fromiter(map(seed_of, texts), np.int64)
