"""Stage: put splits, noisy copies of them, saved outputs and SetFit models into the store."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from calibrant.arrays import Floats
from calibrant.data.corpus import Rows
from calibrant.hashing import key_of
from calibrant.models.checkpoints.source import ModelSource
from calibrant.models.formats import SETFIT
from calibrant.noise import NOISES
from calibrant.noise.rates import edit_rates
from calibrant.outputs.columns import save_column
from calibrant.storage.artifacts import Ref
from calibrant.storage.texts import TextSet, write_rows
from calibrant.tasks.step import Step, StepContext


@dataclass(frozen=True, eq=False)
class Prepare(Step):
    stage = "prepare"
    stays_with_flow = True
    rows: Mapping[TextSet, Rows]

    @property
    def outputs(self) -> list[Ref]:
        return [texts.ref for texts in self.rows]

    @property
    def settings(self) -> dict[str, Any]:
        return {"sets": len(self.rows), "rows": sum(texts.size for texts in self.rows)}

    def run(self, context: StepContext) -> None:
        for texts, rows in self.rows.items():
            context.artifacts.ensure(texts.ref, partial(write_rows, rows))


@dataclass(frozen=True, eq=False)
class StoreOutputs(Step):
    stage = "prepare"
    version = 1
    stays_with_flow = True
    columns: Mapping[Ref, Mapping[str, Floats]]

    @property
    def outputs(self) -> list[Ref]:
        return list(self.columns)

    @property
    def settings(self) -> dict[str, Any]:
        return {"sets": len(self.columns)}

    def run(self, context: StepContext) -> None:
        for ref in self.columns:
            context.artifacts.ensure(ref, partial(self._save, ref))

    def _save(self, ref: Ref, folder: Path) -> None:
        for name, values in self.columns[ref].items():
            save_column(folder, name, values)


@dataclass(frozen=True)
class UnpickleHead(Step):
    """Copies a SetFit model into the store with its head as plain arrays, so that nothing later meets a pickle."""

    stage = "prepare"
    artifact_kind = "checkpoint"
    key_prefix = (SETFIT.name,)
    source: ModelSource

    def key_parts(self) -> tuple[object, ...]:
        return (self.source.fingerprint,)

    @property
    def settings(self) -> dict[str, Any]:
        return {"kind": SETFIT.name}

    def build(self, context: StepContext, folder: Path) -> None:
        from calibrant.models.checkpoints.setfit import read_setfit_head
        from calibrant.models.encoders import save_frozen

        published = self.source.unchanged_folder()
        save_frozen(published, read_setfit_head(published)[0], folder)


@dataclass(frozen=True)
class Corrupt(Step):
    """The copy keeps its rows' order and labels, so clean and noisy rows pair up."""

    stage = "corrupt"
    clean: TextSet
    noise: str
    level: int
    seed: int
    max_words: int | None

    @property
    def parts(self) -> list[str | None]:
        return [self.noise]

    @property
    def noisy(self) -> TextSet:
        how = self.version, NOISES.identity(self.noise), self.level, self.seed, self.max_words
        return TextSet(key_of(how, self.clean.key), key_of(how, self.clean.text_key), self.clean.size)

    @property
    def inputs(self) -> list[Ref]:
        return [self.clean.ref]

    @property
    def ref(self) -> Ref:
        return self.noisy.ref

    @property
    def settings(self) -> dict[str, Any]:
        return {
            "rows": self.clean.size,
            "level": NOISES.get(self.noise).levels[self.level],
            "max_words": self.max_words,
        }

    def build(self, context: StepContext, folder: Path) -> dict[str, Any]:
        rows = self.clean.read(context.artifacts)
        clean = [side for example in rows.examples for side in example]
        noisy = NOISES.get(self.noise).apply(clean, self.level, self.seed, self.max_words)
        sides = iter(noisy)
        write_rows(Rows([tuple(next(sides) for _ in example) for example in rows.examples], rows.labels), folder)
        return edit_rates(clean, noisy)
