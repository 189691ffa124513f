"""Tells a damaged word from a new one."""

import unicodedata
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from typing import Self

import mmh3
import numpy as np
import regex

from calibrant.arrays import Floats, Integers
from calibrant.distances._texts import UNSPACED, find
from calibrant.estimator import Estimator

# Markup, handles, hashtags and addresses.
_NO_PROSE = regex.compile(r"</?\w+ ?/?>|(?<!\S)(?:[^\w\s]*[@#]\w+[^\w\s]*|\S*(?:://|www\.|\w@\w+\.\w)\S*)(?!\S)")
# A stray digit or symbol stays in its word, as a slip of the finger leaves it.
_LETTER = rf"[\w--[{UNSPACED}]]"
_WORD = regex.compile(rf"[{UNSPACED}]|{_LETTER}+(?:[#$%&*+<=>@^|~]+{_LETTER}+)*", regex.V1)
_MEASURE_OR_CODE = regex.compile(r"\d+\p{L}{1,4}|\p{L}+\d\d+")
_STRETCHED = regex.compile(r"(\p{L})\1\1+")
_SHORTEST, _LONGEST = 4, 24


class DamagedWords(Estimator):
    """The share of a text's words that look mistyped, as opposed to merely new. One more word is counted than it has.

    A word is known if a training text or the model's `vocabulary` has it. An unknown one is damaged if it is one edit
    from a training word, or has a run of three letters that no known word has. Names, acronyms, measures, plurals of
    known words, stretched words, handles, hashtags and addresses are never damaged. Words are kept as hashes.
    """

    def fit(self, texts: Sequence[str], vocabulary: Iterable[str] = ()) -> Self:
        trained = {word.casefold() for text in texts for word in _words_of(text)}
        known = trained | {word.casefold() for word in vocabulary}
        self.known_ = _hashes(known)
        self.runs_ = _hashes({run for word in known if word.isalpha() for run in _runs_of_three(word)})
        self.near_ = _hashes({form for word in trained if word.isalpha() for form in _less_one_letter(word)})
        return self

    def measure(self, texts: Sequence[str]) -> Floats:
        self.fitted_state()
        is_damaged, shares = cache(self._is_damaged), np.zeros(len(texts))
        for row, text in enumerate(texts):
            words, is_shouted = _words_of(text), str(text).isupper()
            plain = (word for place, word in enumerate(words) if not _is_name(word, place, is_shouted))
            shares[row] = sum(is_damaged(word.casefold()) for word in plain) / (len(words) + 1)
        return shares

    def _is_damaged(self, word: str) -> bool:
        if len(word) < _SHORTEST or _hash(word) in self._known or _MEASURE_OR_CODE.fullmatch(word):
            return False
        forms = word.removesuffix("s"), _STRETCHED.sub(r"\1", word), _STRETCHED.sub(r"\1\1", word)
        if sum(map(str.isalpha, word)) < 2 or any(_hash(form) in self._known for form in forms):
            return False
        is_near_miss = (find(self.near_, _hashes(_less_one_letter(word))) >= 0).any()
        return bool(is_near_miss or (find(self.runs_, _hashes(_runs_of_three(word))) < 0).any())

    @cached_property
    def _known(self) -> frozenset[int]:
        return frozenset(self.known_.tolist())


def _words_of(text: str) -> list[str]:
    """A handle or an address counts as a word that is too short to be damaged."""
    words = _WORD.findall(_NO_PROSE.sub(" x ", unicodedata.normalize("NFKC", str(text))))
    return [word for word in words if any(map(str.isalpha, word))]


def _is_name(word: str, place: int, is_shouted: bool) -> bool:
    """A capital inside the text, or an acronym."""
    return word.isalpha() and ((place > 0 and word.istitle()) or (word.isupper() and not is_shouted))


def _runs_of_three(word: str) -> set[str]:
    return {f" {word} "[start : start + 3] for start in range(len(word))}


def _less_one_letter(word: str) -> set[str]:
    """Two words share one of these if a letter was added, dropped, replaced or swapped."""
    cuts = range(len(word) + 1) if len(word) <= _LONGEST else ()
    return {word[:cut] + word[cut + 1 :] for cut in cuts}


def _hash(word: str) -> int:
    return mmh3.hash(word.encode(errors="surrogatepass"))


def _hashes(words: Iterable[str]) -> Integers:
    return np.unique(np.fromiter(map(_hash, words), np.int32))
