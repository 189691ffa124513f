"""Stage: fit a combination, pick the texts for its costly member, and give its outputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from calibrant.arrays import OUT_OF_SCOPE, Booleans, Floats, Integers
from calibrant.calibration.combining import Lesson, fit_combination
from calibrant.data.corpus import Rows
from calibrant.hashing import key_of
from calibrant.outputs.columns import given_column, load_column
from calibrant.outputs.combination import COMBINATION_FILE, Combination, Messages, spread_out
from calibrant.storage.artifacts import Artifacts, Ref
from calibrant.storage.texts import TextSet, write_rows
from calibrant.tasks.step import Step, StepContext


class Stored(NamedTuple):
    """An artifact of outputs, and those of its columns that a combination reads."""

    ref: Ref
    columns: tuple[str, ...]

    def read(self, artifacts: Artifacts) -> dict[str, Floats]:
        stored = {name: load_column(artifacts.path(self.ref), name) for name in self.columns}
        found = {name: np.array(values) for name, values in stored.items() if values is not None}
        # Earlier releases did not store which texts a model cannot read.
        return found | {name: np.zeros(len(found["logits"])) for name in self.columns if name not in found}


@dataclass(frozen=True, eq=False)
class Heard:
    """A set of texts, with the reference encoder's outputs, and those of each member that answers all of it."""

    texts: TextSet
    reference: Ref
    members: tuple[Stored, ...]

    @property
    def refs(self) -> list[Ref]:
        return [self.texts.ref, self.reference, *(each.ref for each in self.members)]

    def messages(self, artifacts: Artifacts) -> Messages:
        texts = [" ".join(example) for example in self.texts.read(artifacts).examples]
        return Messages(texts, np.load(artifacts.path(self.reference) / "embeddings.npy"))

    def columns(self, artifacts: Artifacts) -> list[dict[str, Floats]]:
        return [each.read(artifacts) for each in self.members]


@dataclass(frozen=True, eq=False)
class FitCombination(Step):
    """It learns from the masked rows of `validation`. `costly` has the answers of a member that heard only those."""

    stage = "combine"
    artifact_kind = "combination"
    lesson: Lesson
    validation: tuple[tuple[Heard, Booleans], ...]
    costly: Stored | None
    train: Heard | None
    class_of: tuple[tuple[int, ...], ...]
    classes: int

    @property
    def version(self) -> int:
        return 2

    def key_parts(self) -> tuple[object, ...]:
        masks = [np.flatnonzero(mask).tolist() for _, mask in self.validation]
        return self.inputs, masks, self.lesson.folds.tolist(), self.class_of, self.classes

    @property
    def inputs(self) -> list[Ref]:
        read = [ref for heard, _ in self.validation for ref in heard.refs]
        return [*read, *(self.train.refs if self.train else ()), *([self.costly.ref] if self.costly else ())]

    @property
    def settings(self) -> dict[str, Any]:
        return {"rows": len(self.lesson.labels), "members": len(self.class_of)}

    def build(self, context: StepContext, folder: Path) -> None:
        artifacts, fitting = context.artifacts, np.concatenate([mask for _, mask in self.validation])
        texts, embeddings = zip(*(heard.messages(artifacts) for heard, _ in self.validation), strict=True)
        messages = Messages(list(compress(chain(*texts), fitting)), np.concatenate(embeddings)[fitting])
        members = [
            {name: np.concatenate([each[name] for each in sets])[fitting] for name in sets[0]}
            for sets in zip(*(heard.columns(artifacts) for heard, _ in self.validation), strict=True)
        ]
        members += [self.costly.read(artifacts)] if self.costly else []
        train = Messages([], messages.embeddings[:0]), self.lesson.labels[:0]
        if self.train:
            train = self.train.messages(artifacts), self.train.texts.labels(artifacts)
        combination = fit_combination(self.lesson, messages, members, self.class_of, train, self.classes)
        combination.save(folder / COMBINATION_FILE)


@dataclass(frozen=True, eq=False)
class _WithCombination(Step):
    stage = "combine"
    combination: Ref
    # By the combination's outputs for them: texts, and the fold whose fit answers for each.
    sets: Mapping[Ref, tuple[Heard, Integers]]
    # Of the messages that the last member is asked about.
    share: float

    @property
    def inputs(self) -> list[Ref]:
        return [self.combination, *(ref for heard, _ in self.sets.values() for ref in heard.refs)]

    @property
    def settings(self) -> dict[str, Any]:
        return {"sets": len(self.sets), "rows": sum(len(folds) for _, folds in self.sets.values()), "ask": self.share}

    def fitted(self, artifacts: Artifacts) -> Combination:
        return Combination.load(artifacts.path(self.combination) / COMBINATION_FILE)


@dataclass(frozen=True, eq=False)
class PickTexts(_WithCombination):
    """Writes the texts that the costly member is wanted for, and was not asked about for the fit, as `picked`."""

    fitting: TextSet

    @cached_property
    def picked(self) -> TextSet:
        """Its size is the most that it can have."""
        key, sizes = key_of("picked", self.version, list(self.sets)), {heard.texts for heard, _ in self.sets.values()}
        return TextSet(key, key, max(sum(texts.size for texts in sizes) - self.fitting.size, 1) if self.share else 1)

    @property
    def ref(self) -> Ref:
        return self.picked.ref

    @property
    def inputs(self) -> list[Ref]:
        return [*super().inputs, self.fitting.ref]

    def build(self, context: StepContext, folder: Path) -> None:
        artifacts, combination = context.artifacts, self.fitted(context.artifacts)
        known, new = self.fitting.read(artifacts).examples, dict[tuple[str, ...], None]()
        for ref, (heard, folds) in self.sets.items():
            wanted = combination.wanted(heard.messages(artifacts), heard.columns(artifacts), folds, self.share)
            np.save(folder / f"{ref.key}.npy", wanted)
            new |= dict.fromkeys(heard.texts.read(artifacts).where(wanted).examples)
        # No model takes an empty set.
        examples = sorted(new.keys() - set(known)) or known[:1]
        write_rows(Rows(examples, np.full(len(examples), OUT_OF_SCOPE)), folder)


@dataclass(frozen=True, eq=False)
class ApplyCombination(_WithCombination):
    """`costly` has a costly member's answers to the rows that fit, and then to those that `PickTexts` picked."""

    # The place of the member that is a vendor's table.
    table: int | None
    costly: tuple[tuple[TextSet, Stored], ...] = ()

    @property
    def inputs(self) -> list[Ref]:
        return [*super().inputs, *(ref for texts, stored in self.costly for ref in (texts.ref, stored.ref))]

    @property
    def outputs(self) -> list[Ref]:
        return list(self.sets)

    def run(self, context: StepContext) -> None:
        combination = self.fitted(context.artifacts)
        for done, ref in enumerate(self.sets):
            context.report(done / len(self.sets))
            context.artifacts.ensure(ref, partial(self._write, combination, context.artifacts, ref))

    def _write(self, combination: Combination, artifacts: Artifacts, ref: Ref, folder: Path) -> dict[str, Any]:
        heard, folds = self.sets[ref]
        messages, members = heard.messages(artifacts), heard.columns(artifacts)
        if self.costly:
            asked = np.load(artifacts.path(self.costly[-1][0].ref) / f"{ref.key}.npy")
            members.append(self._answers(artifacts, heard.texts.read(artifacts), asked))
        else:
            asked = combination.wanted(messages, members[:-1], folds, self.share)
        given = {} if self.table is None else {given_column(name): each for name, each in members[self.table].items()}
        for name, values in (combination.columns(messages, members, folds, asked) | given).items():
            np.save(folder / f"{name}.npy", values)
        return {"asked": int(asked.sum())}

    def _answers(self, artifacts: Artifacts, rows: Rows, asked: Booleans) -> dict[str, Floats]:
        examples = [each for texts, _ in self.costly for each in texts.read(artifacts).examples]
        place_of, parts = {each: at for at, each in enumerate(examples)}, [s.read(artifacts) for _, s in self.costly]
        places = [place_of[example] for example in rows.where(asked).examples]
        said = {name: np.concatenate([part[name] for part in parts])[places] for name in parts[0]}
        return spread_out(said, asked, parts[0]["logits"].shape[1], "score" in said)
