"""Character noise through nlpaug. A level is (share of words, share of a word's characters)."""

from collections.abc import Callable
from functools import partial
from random import Random
from typing import Any

from calibrant.noise._base import Corrupt, Noise, edit_words


def _through_nlpaug(
    augmenter: str, actions: tuple[str, ...], level: tuple[float, float], max_words: int | None
) -> Corrupt:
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
            action: Callable[[str], Any] = getattr(chosen, chosen.action)
            return str(action(word))

        return edit_words(text, random, edit, word_share, max_words, augmenters[0].min_char)

    return corrupt


KEYBOARD = Noise(
    {1: (0.1, 0.1), 2: (0.3, 0.1), 3: (0.3, 0.3), 4: (0.5, 0.1), 5: (0.5, 0.5)},
    partial(_through_nlpaug, "KeyboardAug", ()),
)
RANDOM = Noise(
    {1: (0.1, 0.1), 2: (0.2, 0.1), 3: (0.6, 0.4)},
    partial(_through_nlpaug, "RandomCharAug", ("insert", "delete", "swap")),
)
OCR = Noise({1: (0.1, 0.3), 2: (0.3, 0.3), 3: (0.5, 0.3)}, partial(_through_nlpaug, "OcrAug", ()))
