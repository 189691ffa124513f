"""The built-in noises: typos through nlpaug, and rewrites.

No calibrator is fitted on the rewrites, so they test whether one generalises.
"""

import math
from collections.abc import Callable
from functools import partial
from random import Random

import regex

from calibrant.noise import Corrupt, Noise

# nlpaug's tokens, except that combining marks stay in their word.
_TOKEN = regex.compile(r"\w+|\S")
_WORD = regex.compile(r"\S+\s*")
_PUNCTUATION = regex.compile(r"\p{P}")
_MARKS = (",", ".", "!", "?", "...", "!!", "??", " -")


def _words_to_pick(tokens: int, eligible: int, share: float, max_words: int | None) -> int:
    """nlpaug's rule: its probabilities are counts, rounded up, over all tokens including punctuation."""
    return min(max(math.ceil(share * tokens), 1), eligible, max_words or eligible)


def _edit_words(
    text: str, random: Random, edit: Callable[[str], str], share: float, max_words: int | None, shortest: int = 1
) -> str:
    """Edits some words in place. nlpaug's own whole-text call would also re-space the untouched ones."""
    tokens = list(_TOKEN.finditer(text))
    eligible = [token for token in tokens if len(token[0]) >= shortest and token[0][0].isalnum()]
    picked = random.sample(eligible, _words_to_pick(len(tokens), len(eligible), share, max_words))
    pieces, done = [], 0
    for token in sorted(picked, key=lambda token: token.start()):
        pieces += [text[done : token.start()], edit(token[0])]
        done = token.end()
    return "".join([*pieces, text[done:]])


def _typos(augmenter: str, actions: tuple[str, ...], level: tuple[float, float], max_words: int | None) -> Corrupt:
    from nlpaug.augmenter import char

    word_share, character_share = level
    options = {"aug_char_p": character_share, "tokenizer": lambda word: [word], "reverse_tokenizer": "".join}
    kind = getattr(char, augmenter)
    augmenters = [kind(action=action, **options) for action in actions] or [kind(**options)]

    def corrupt(text: str, random: Random) -> str:
        def edit(word: str) -> str:
            chosen = random.choice(augmenters)
            # nlpaug draws everything through this method, and from the global generator otherwise.
            chosen.sample = random.sample
            return str(getattr(chosen, chosen.action)(word))

        return _edit_words(text, random, edit, word_share, max_words, augmenters[0].min_char)

    return corrupt


def _drop(share: float, max_words: int | None) -> Corrupt:
    def corrupt(text: str, random: Random) -> str:
        words = _WORD.findall(text)
        if len(words) < 2:
            return text
        dropped = set(random.sample(range(len(words)), _words_to_pick(len(words), len(words) - 1, share, max_words)))
        return "".join(word for i, word in enumerate(words) if i not in dropped).rstrip()

    return corrupt


def _casing(share: float, max_words: int | None) -> Corrupt:
    return lambda text, random: _edit_words(text, random, str.swapcase, share, max_words)


def _punctuation(share: float, max_words: int | None) -> Corrupt:
    def corrupt(text: str, random: Random) -> str:
        bare = _PUNCTUATION.sub("", text)
        if not share:
            return bare
        return _edit_words(bare, random, lambda word: word + random.choice(_MARKS), share, max_words)

    return corrupt


# A level of these three is (share of words, share of a word's characters).
KEYBOARD = Noise(
    {1: (0.1, 0.1), 2: (0.3, 0.1), 3: (0.3, 0.3), 4: (0.5, 0.1), 5: (0.5, 0.5)}, partial(_typos, "KeyboardAug", ())
)
RANDOM = Noise(
    {1: (0.1, 0.1), 2: (0.2, 0.1), 3: (0.6, 0.4)}, partial(_typos, "RandomCharAug", ("insert", "delete", "swap"))
)
OCR = Noise({1: (0.1, 0.3), 2: (0.3, 0.3), 3: (0.5, 0.3)}, partial(_typos, "OcrAug", ()))
# The share of words dropped. One word always stays.
DROP = Noise({1: 0.1, 2: 0.25, 3: 0.4}, _drop)
# The share of words whose case is inverted.
CASING = Noise({1: 0.2, 2: 0.5, 3: 1.0}, _casing)
# All punctuation goes, and this share of words gains a stray mark.
PUNCTUATION = Noise({1: 0.0, 2: 0.15, 3: 0.4}, _punctuation)
