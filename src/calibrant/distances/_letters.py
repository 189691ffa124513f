"""Character n-grams as hashes, equal to those of scikit-learn's `HashingVectorizer(analyzer="char_wb")`.

Written out, so that an export answers where scikit-learn is not installed.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import chain

import numpy as np

from calibrant.arrays import Integers

HASHED_NGRAMS = 2**18
_LENGTHS = (2, 3, 4)
_LOW_32 = 2**32 - 1


def ngram_counts(texts: Sequence[str]) -> tuple[Integers, Integers, Integers]:
    """For each distinct n-gram of each text, in the texts' order: the text's position, the n-gram and its count."""
    by_text = [list(chain.from_iterable(map(_ngrams_of, text.lower().split()))) for text in texts]
    owners = np.repeat(np.arange(len(texts)), [len(ngrams) for ngrams in by_text])
    ngrams = np.fromiter(chain.from_iterable(by_text), np.int64, len(owners))
    pairs, counts = np.unique(owners * HASHED_NGRAMS + ngrams, return_counts=True)
    return pairs // HASHED_NGRAMS, pairs % HASHED_NGRAMS, counts


@lru_cache(2**14)
def _ngrams_of(word: str) -> tuple[int, ...]:
    padded = f" {word} "
    return tuple(_hash(padded[start : start + n]) for n in _LENGTHS for start in range(len(padded) - n + 1))


@lru_cache(2**15)
def _hash(ngram: str) -> int:
    """By the magnitude of the signed 32-bit MurmurHash3, with a seed of 0."""
    data, state = ngram.encode(errors="surrogatepass"), 0
    for start in range(0, len(data), 4):
        block = data[start : start + 4]
        state ^= _rotated(int.from_bytes(block, "little") * 0xCC9E2D51 & _LOW_32, 15) * 0x1B873593 & _LOW_32
        if len(block) == 4:
            state = (_rotated(state, 13) * 5 + 0xE6546B64) & _LOW_32
    state ^= len(data)
    state = (state ^ state >> 16) * 0x85EBCA6B & _LOW_32
    state = (state ^ state >> 13) * 0xC2B2AE35 & _LOW_32
    state ^= state >> 16
    return min(state, 2**32 - state) % HASHED_NGRAMS


def _rotated(value: int, bits: int) -> int:
    return (value << bits | value >> (32 - bits)) & _LOW_32
