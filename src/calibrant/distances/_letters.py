"""Character n-grams as hashes, equal to those of scikit-learn's `HashingVectorizer(analyzer="char_wb")`.

Written out, so that an export answers where scikit-learn is not installed.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import chain

import mmh3
import numpy as np

from calibrant.arrays import Integers

HASHED_NGRAMS = 2**18
_LENGTHS = (2, 3, 4)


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


def _hash(ngram: str) -> int:
    return abs(mmh3.hash(ngram.encode(errors="surrogatepass"))) % HASHED_NGRAMS
