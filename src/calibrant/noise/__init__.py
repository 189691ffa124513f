"""Ways to corrupt a text. Each is seeded by the text itself, so order and threads do not matter."""

from calibrant.noise._base import Corrupt, Noise
from calibrant.registry import Registry

__all__ = ["Corrupt", "Noise"]

NOISES: Registry[Noise] = Registry(
    "noise",
    "calibrant.noises",
    {
        "keyboard": "calibrant.noise._typos:KEYBOARD",
        "random": "calibrant.noise._typos:RANDOM",
        "ocr": "calibrant.noise._typos:OCR",
        "drop": "calibrant.noise._rewrites:DROP",
        "casing": "calibrant.noise._rewrites:CASING",
        "punctuation": "calibrant.noise._rewrites:PUNCTUATION",
    },
)
