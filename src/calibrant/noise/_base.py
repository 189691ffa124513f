import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

import regex

from calibrant.hashing import seed_of

# A text and its own generator, to the corrupted text.
Corrupt = Callable[[str, Random], str]

# nlpaug's tokens, except that combining marks stay in their word.
TOKEN = regex.compile(r"\w+|\S")


@dataclass(frozen=True)
class Noise:
    """`make(levels[level], max_words)` gives the function that corrupts one text."""

    levels: Mapping[int, Any]
    make: Callable[[Any, int | None], Corrupt]

    def apply(self, texts: Sequence[str], level: int, seed: int, max_words: int | None = None) -> list[str]:
        """A noisy copy of each text, which depends only on that text, the level and the seed."""
        corrupt = self.make(self.levels[level], max_words)
        return [corrupt(text, Random(seed_of(seed, level, text))) for text in texts]


def words_to_pick(tokens: int, eligible: int, share: float, max_words: int | None) -> int:
    """nlpaug's rule: its probabilities are counts, rounded up, over all tokens including punctuation."""
    return min(max(math.ceil(share * tokens), 1), eligible, max_words or eligible)


def edit_words(
    text: str, random: Random, edit: Callable[[str], str], share: float, max_words: int | None, shortest: int
) -> str:
    """Edits some words in place. nlpaug's own whole-text call would also re-space the untouched ones."""
    tokens = list(TOKEN.finditer(text))
    eligible = [token for token in tokens if len(token[0]) >= shortest and token[0][0].isalnum()]
    picked = random.sample(eligible, words_to_pick(len(tokens), len(eligible), share, max_words))
    pieces, done = [], 0
    for token in sorted(picked, key=lambda token: token.start()):
        pieces += [text[done : token.start()], edit(token[0])]
        done = token.end()
    return "".join([*pieces, text[done:]])
