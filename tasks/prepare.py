"""Stage: put a dataset's splits, and noisy copies of them, into the store."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from calibrant.data.rows import Rows
from calibrant.hashing import key_of
from calibrant.noise import NOISES
from calibrant.noise.rates import edit_rates
from calibrant.storage.artifacts import Ref
from calibrant.storage.texts import TextSet, write_rows
from calibrant.tasks.step import Step, Workplace

_NOISE_VERSION = 1


@dataclass(frozen=True)
class Prepare(Step):
    """Planning has already read the rows, so this runs in the flow's process and workers need only the store."""

    stage = "prepare"
    role = "CPU"
    stays_with_flow = True
    sets: tuple[TextSet, ...]
    rows_of: Callable[[TextSet], Rows]

    @property
    def inputs(self) -> list[Ref]:
        return []

    @property
    def outputs(self) -> list[Ref]:
        return [texts.ref for texts in self.sets]

    @property
    def settings(self) -> dict[str, Any]:
        return {"sets": len(self.sets), "rows": sum(texts.size for texts in self.sets)}

    def run(self, place: Workplace) -> None:
        for texts in self.sets:
            place.artifacts.ensure(texts.ref, partial(write_rows, self.rows_of(texts)))


@dataclass(frozen=True)
class Corrupt(Step):
    """The copy keeps its rows' order and labels, so clean and noisy rows pair up."""

    stage = "corrupt"
    role = "CPU"
    clean: TextSet
    noise: str
    level: int
    seed: int
    max_words: int | None

    @property
    def noisy(self) -> TextSet:
        how = _NOISE_VERSION, NOISES.identity(self.noise), self.level, self.seed, self.max_words
        return TextSet(key_of(how, self.clean.key), key_of(how, self.clean.text_key), self.clean.size)

    @property
    def inputs(self) -> list[Ref]:
        return [self.clean.ref]

    @property
    def outputs(self) -> list[Ref]:
        return [self.noisy.ref]

    @property
    def settings(self) -> dict[str, Any]:
        return {
            "rows": self.clean.size,
            "level": NOISES.get(self.noise).levels[self.level],
            "max_words": self.max_words,
        }

    def run(self, place: Workplace) -> None:
        place.artifacts.ensure(self.noisy.ref, partial(self._write, self.clean.read(place.artifacts)))

    def _write(self, rows: Rows, folder: Path) -> dict[str, Any]:
        clean = [side for example in rows.examples for side in example]
        noisy = NOISES.get(self.noise).apply(clean, self.level, self.seed, self.max_words)
        sides = iter(noisy)
        write_rows(Rows([tuple(next(sides) for _ in example) for example in rows.examples], rows.labels), folder)
        return edit_rates(clean, noisy)
