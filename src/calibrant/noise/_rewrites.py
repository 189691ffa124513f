"""Shifts that are not typos. No calibrator is fitted on them, so they test whether one generalises."""

from random import Random

import regex

from calibrant.noise._base import Corrupt, Noise, edit_words, words_to_pick

_WORD = regex.compile(r"\S+\s*")
_PUNCTUATION = regex.compile(r"\p{P}")
_MARKS = (",", ".", "!", "?", "...", "!!", "??", " -")


def _drop(share: float, max_words: int | None) -> Corrupt:
    def corrupt(text: str, random: Random) -> str:
        words = _WORD.findall(text)
        if len(words) < 2:
            return text
        dropped = set(random.sample(range(len(words)), words_to_pick(len(words), len(words) - 1, share, max_words)))
        return "".join(word for i, word in enumerate(words) if i not in dropped).rstrip()

    return corrupt


def _casing(share: float, max_words: int | None) -> Corrupt:
    return lambda text, random: edit_words(text, random, str.swapcase, share, max_words, 1)


def _punctuation(share: float, max_words: int | None) -> Corrupt:
    def corrupt(text: str, random: Random) -> str:
        bare = _PUNCTUATION.sub("", text)
        return (
            edit_words(bare, random, lambda word: word + random.choice(_MARKS), share, max_words, 1) if share else bare
        )

    return corrupt


# A level is the share of words dropped. One word always stays.
DROP = Noise({1: 0.1, 2: 0.25, 3: 0.4}, _drop)
# The share of words whose case is inverted.
CASING = Noise({1: 0.2, 2: 0.5, 3: 1.0}, _casing)
# All punctuation goes, and this share of words gains a stray mark.
PUNCTUATION = Noise({1: 0.0, 2: 0.15, 3: 0.4}, _punctuation)
