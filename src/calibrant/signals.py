"""The per-text measurements that a calibrator can ask for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from calibrant.plugins.names import short_name

# The column of a frozen reference encoder's embeddings.
REFERENCE = "reference_embeddings"


@dataclass(frozen=True)
class Signal:
    """A distance, by its name in the catalogue, measured on the texts or on one of the model's outputs.

    With no distance, the output is the signal itself.
    """

    distance: str | None
    on: str = "embeddings"
    # A value may be a list, which has no hash.
    options: tuple[tuple[str, Any], ...] = field(default=(), hash=False)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Signal":
        return cls(fields["distance"], fields["on"], tuple((name, value) for name, value in fields["options"]))

    def __str__(self) -> str:
        options = ",".join(f"{name}={value}" for name, value in self.options)
        name = self.distance and short_name(self.distance) + (f"({options})" if options else "")
        return self.on if name is None else f"{name}:mean" if self.on == "mean_embeddings" else name


# A vendor's score. Unlike a distance, it may be negative.
SCORE = Signal(None, "score")
# The share of a text's words that look mistyped. It takes the words that the model's tokenizer knows.
DAMAGE = Signal("damaged_words", "texts")
