"""Ways to corrupt a text. Each is seeded by the text itself, so order and threads do not matter."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from calibrant.catalogue import Registry
from calibrant.hashing import seed_of
from calibrant.plugins import checks

__all__ = ["Corrupt", "Noise"]

# A text and its own generator, to the corrupted text.
Corrupt = Callable[[str, Random], str]


@dataclass(frozen=True)
class Noise:
    """`make(levels[level], max_words)` gives the function that corrupts one text."""

    levels: Mapping[int, Any]
    make: Callable[[Any, int | None], Corrupt]

    def apply(self, texts: Sequence[str], level: int, seed: int, max_words: int | None = None) -> list[str]:
        """A noisy copy of each text, which depends only on that text, the level and the seed."""
        corrupt = self.make(self.levels[level], max_words)
        return [corrupt(text, Random(seed_of(seed, level, text))) for text in texts]


NOISES: Registry[Noise] = Registry(
    "noise",
    "calibrant.noises",
    checks.instance_of("calibrant.noise.Noise"),
    {
        "keyboard": "calibrant.noise._builtin:KEYBOARD",
        "random": "calibrant.noise._builtin:RANDOM",
        "ocr": "calibrant.noise._builtin:OCR",
        "drop": "calibrant.noise._builtin:DROP",
        "casing": "calibrant.noise._builtin:CASING",
        "punctuation": "calibrant.noise._builtin:PUNCTUATION",
    },
)
