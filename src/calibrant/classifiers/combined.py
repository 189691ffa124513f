"""A combination of a suite's other classifiers. It learns from the rows that fit, and never from those that certify.

So that a method is fitted on honest outputs, a row that fits is answered by the fit without its fold. A row that is
scored is answered by a fit that has not met its text. Every other row gets the whole fit, which is the export's.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, model_validator

from calibrant.arrays import OUT_OF_SCOPE, Booleans, Integers
from calibrant.calibration.combining import Lesson
from calibrant.calibration.partition import Partition
from calibrant.classes import Classes
from calibrant.classifiers.base import Checkpoint, Classifier, Planning, checkpoint_name
from calibrant.classifiers.predictions import Table
from calibrant.data.corpus import Rows, concatenate
from calibrant.data.labels import match_label
from calibrant.data.predictions.table import REFUSAL
from calibrant.deploy.runtime.manifest import Origin, SavedAnswerer
from calibrant.errors import InputError, unknown_name
from calibrant.hashing import key_of
from calibrant.models.formats import DEFAULT_ENCODER
from calibrant.outputs.columns import ASKED, FOLD, GIVEN, GIVEN_PROBABILITIES, NO_FOLD
from calibrant.outputs.source import OUT_OF_SCOPE_SET, TEST, OutputSource, RowSet, Sampling
from calibrant.storage.artifacts import Artifacts, Ref
from calibrant.storage.runs.run_outputs import TRAIN, VALIDATION_ROLES, StoredRows, draw_order
from calibrant.storage.texts import TextSet
from calibrant.suites.parts import Name, Several, refuse_repeats
from calibrant.suites.planned_data import PlannedData
from calibrant.suites.schema import DatasetSpec
from calibrant.tasks.ask import COSTS
from calibrant.tasks.combine import ApplyCombination, FitCombination, Heard, PickTexts, Stored
from calibrant.tasks.embed import Embed, PlannedModel
from calibrant.tasks.prepare import Prepare
from calibrant.tasks.step import Step
from calibrant.text import same_text

_FEWEST_TEXTS, _FEWEST_FOLDS = 10, 3


class Combined(Classifier):
    """A combination of other entries of `models`."""

    needs_training_rows = False

    combine: Several[Name]
    """The names of its members. It also has a head on the reference encoder, and the labelled rows that fit."""
    ask: Annotated[dict[Name, Annotated[float, Field(ge=0, le=1)]], Field(min_length=1)] | None = None
    """One costly member, and the share of the messages that it sees, as in `{llm: 0.25}`. A list of shares is a sweep.
    Unless it is a table, that member is not scored by itself."""

    @model_validator(mode="wrap")
    @classmethod
    def _shares_as_a_sweep(cls, given: Any, validate: Any) -> Any:
        ask = given.get("ask") if isinstance(given, dict) else None
        if ask is not None and not all(isinstance(each, dict) for each in (ask if isinstance(ask, list) else [ask])):
            raise ValueError("ask names a member with its share, as in ask: {llm: 0.25}")
        if isinstance(ask, dict) and len(ask) == 1:
            ((member, shares),) = ask.items()
            given = given | {"ask": [{member: share} for share in shares]} if isinstance(shares, list) else given
        return validate(given)

    @model_validator(mode="after")
    def _asks_one_member(self) -> Self:
        refuse_repeats("combine", self.combine, "list it once")
        if len(self.ask or ()) > 1:
            raise ValueError("ask takes one costly member; the others answer every message")
        if self.costly and self.costly not in self.combine:
            raise unknown_name("member", self.costly, self.combine)
        return self

    @property
    def costly(self) -> str | None:
        return next(iter(self.ask or ()), None)

    @property
    def asks_sparingly(self) -> tuple[str, ...]:
        return tuple(self.ask or ())

    @property
    def location(self) -> str:
        return "+".join(self.combine)

    @property
    def label(self) -> str:
        return self.name or "combined"

    def _value(self, key: str) -> Any:
        return self.ask[str(self.costly)] if key == "ask" and self.ask else super()._value(key)

    def _with_lists(self, dumped: dict[str, Any]) -> dict[str, Any]:
        return super()._with_lists(dumped) | ({"ask": {self.costly: self._axes["ask"]}} if "ask" in self._axes else {})

    def checkpoints(self, dataset: DatasetSpec, planning: Planning) -> Iterator[Checkpoint]:
        if "combine" in self.swept:
            raise InputError(f"{self.label} has several lists of members; give each an entry of its own")
        suite = planning.suite
        encoder = suite.reference_encoder if "reference_encoder" in suite.model_fields_set else DEFAULT_ENCODER
        if encoder is None:
            raise InputError(f"{self.label} has a head on the reference encoder; remove `reference_encoder: null`")
        reference = planning.once(PlannedModel.encoder, suite.at_commit(encoder))
        # A costly member comes last.
        names = sorted(self.combine, key=lambda name: name == self.costly)
        for found in zip(*(self._member(name, dataset, planning) for name in names), strict=True):
            members = dict(zip(names, found, strict=True))
            data, table = self._rows_of(members), next((each for each in found if each.origin.table), None)
            columns = {"texts", "logits", "score", "chance", "probabilities", FOLD, ASKED}
            columns |= {"unreadable"} & {
                c for name, each in members.items() if name != self.costly for c in each.columns
            }
            if table:
                columns |= {GIVEN, *([GIVEN_PROBABILITIES] if "probabilities" in table.columns else [])}
            checkpoint = _Combination(
                data=data,
                classes=Classes.in_order(data.corpus.label_names),
                seed=found[0].seed,
                trained_elsewhere=any(each.trained_elsewhere for each in found),
                columns=frozenset(columns),
                train_columns=frozenset({"texts"}),
                origin=Origin(),
                label=self.label,
                members=members,
                encoder=reference,
                share=self._value("ask"),
            )
            yield replace(checkpoint, origin=Origin(answerer=checkpoint.saved_answerer()))

    def _member(self, name: str, dataset: DatasetSpec, planning: Planning) -> list[Checkpoint]:
        """One checkpoint for each seed."""
        others = {each.label: each for each in planning.suite.models if each.is_for(dataset.name)}
        if name not in others:
            raise unknown_name(f"model of {dataset.name} to combine", name, others.keys() - {self.label})
        if isinstance(entry := others[name], Combined):
            raise InputError(f"{self.label} cannot have the combination {name} as a member; list that one's members")
        found = list(entry.checkpoints(dataset, planning))
        if len(entry.variants) > 1 or len(found) != len(planning.suite.seeds):
            raise InputError(f"{name} has several variants, and {self.label} can combine only one; keep the best")
        if found[0].answerer is None:
            raise InputError(f"{name} is saved outputs, which cannot answer a new message; take it out of {self.label}")
        return found

    def _rows_of(self, members: dict[str, Checkpoint]) -> PlannedData:
        """A table's, or else those of the member that may have seen the most. No other may have been taught them."""
        if len(tables := [name for name, each in members.items() if each.origin.table]) > 1:
            raise InputError(f"{tables[0]} and {tables[1]} are both tables, and {self.label} can be given only one")
        first = max(members, key=lambda n: (n in tables, members[n].trained_elsewhere, TRAIN in members[n].data.sets))
        data = members[first].data
        for name, member in members.items():
            ours, its = data.corpus, member.data.corpus
            same_split = (ours.validation.key, ours.test.key) == (its.validation.key, its.test.key)
            if not (data.sampling.is_traffic or same_split):
                raise InputError(
                    f"{first} and {name} divide {data.spec.name} differently, so one may have learnt from the other's "
                    f"test rows; give {self.label} a dataset with its own train, validation and test tables"
                )
        return data


@dataclass(frozen=True, kw_only=True, eq=False)
class _Combination(Checkpoint):
    default_methods = ("uncalibrated", "platt", "dac_plus")
    default_reference_encoder = DEFAULT_ENCODER
    # Even without a costly member, since no method that takes a score learns from noisy copies.
    is_costly = True

    label: str
    members: dict[str, Checkpoint]
    encoder: PlannedModel
    # Of the messages that the last member sees. None if it is not costly.
    share: float | None

    @property
    def answers_new_texts(self) -> bool:  # type: ignore[override]
        return all(member.answers_new_texts for member in self.members.values())

    @property
    def sampling(self) -> Sampling:
        of_members = [member.sampling for member in self.members.values()]
        return replace(
            self.data.sampling,
            may_have_trained=any(each.may_have_trained for each in of_members),
            came_with_answers=any(each.came_with_answers for each in of_members),
        )

    @property
    def reference(self) -> PlannedModel:
        """What embeds the messages."""
        return self.encoder if self._embedding_member is None else self._embedding_member[1]

    @cached_property
    def _embedding_member(self) -> tuple[int, PlannedModel] | None:
        """The place and the model of a member that is a head on its encoder, and sees every message."""
        found = ((at, self.members[name].embedder(self.encoder)) for at, name in enumerate(self._in_full))
        return next((each for each in found if each[1] != self.encoder), None)

    def embedder(self, reference: PlannedModel) -> PlannedModel:
        return self.reference if reference == self.encoder else reference

    def saved_answerer(self) -> SavedAnswerer:
        members = {name: saved for name, each in self.members.items() if (saved := each.answerer)}
        scored = ["score" in each.columns for each in self.members.values()]
        settings: dict[str, Any] = {"ask": self.share, "scored": scored}
        settings |= {"embedder": self._embedding_member[0]} if self._embedding_member else {}
        encoder = None if self._embedding_member else self.encoder.saved
        return SavedAnswerer("combined", self.classes.names, settings, encoder, members, self._fit.ref)

    def outputs_of(self, texts: TextSet) -> Ref:
        return self.outputs_for(TEST, texts)

    def outputs_for(self, name: str, texts: TextSet) -> Ref:
        """On traffic, the rows that certify are scored too, and may then be answered by another fit."""
        what = self._fit.ref, self.share, texts.key, name if name in VALIDATION_ROLES else ""
        return Ref("outputs", key_of(ApplyCombination.stage, *what))

    def steps(self, name: str, sets: Sequence[TextSet]) -> list[Step]:
        return self.steps_for(name, [StoredRows(TEST, texts, self.outputs_of(texts)) for texts in sets])

    def steps_for(self, name: str, needed: Sequence[StoredRows]) -> list[Step]:
        answered = [rows for rows in needed if rows.name != TRAIN]
        texts = tuple(dict.fromkeys(rows.texts for rows in answered))
        train = [self.data.train] if TRAIN in self.data.sets else []
        before = [step for member in self._in_full for step in self._steps_of(member, texts)]
        before.append(Embed(f"{name}/reference", self.reference, (*train, *texts)))
        sets = {rows.outputs: (self._heard(rows.texts), self._folds_of(rows)) for rows in answered}
        fit, share = replace(self._fit, subject=f"{name}/fit"), 1.0 if self.share is None else self.share
        table = next((at for at, each in enumerate(self.members.values()) if each.origin.table), None)
        if not self._spared:
            return [*before, fit, ApplyCombination(name, fit.ref, sets, share, table)]
        pick = PickTexts(f"{name}/pick", fit.ref, sets, share, fitting := TextSet.of(self._fitting))
        costly = tuple((each, self._stored(self._spared, each)) for each in (fitting, pick.picked))
        return [
            *before,
            Prepare(f"{name}/fitting", {fitting: self._fitting}),
            *self._steps_of(self._spared, [fitting], f"/for-{self.label}-to-fit"),
            fit,
            pick,
            *self._steps_of(self._spared, [pick.picked], f"/for-{self.label}-{share:g}"),
            ApplyCombination(name, fit.ref, sets, share, table, costly),
        ]

    def described(self, artifacts: Artifacts) -> dict[str, Any]:
        settings: dict[str, Any] = {"members": list(self.members), "rows": len(self._fitting)}
        if self.share is not None:
            settings |= {"costly": [*self.members][-1], "ask": self.share, "asked": self._share_asked(artifacts)}
        if self._spared and artifacts.has(heard := self._stored(self._spared, TextSet.of(self._fitting)).ref):
            # What one message costs that is put to it, since the run has no rows of that member's own.
            facts = artifacts.facts(heard)
            settings |= {name: facts[name] / facts["rows"] for name in COSTS if facts.get(name) is not None}
        return {"model_fingerprint": key_of(self._fit.ref, self.share), "settings": settings}

    def warnings_before(self, planning: Planning) -> Iterator[str]:
        """The other members are models of the run, and speak for themselves."""
        for warning in self.members[self._spared].warnings_before(planning) if self._spared else ():
            yield f"{self._spared}: {warning}"
        for name, member in self.members.items():
            if isinstance(member, Table) and member.blanks and self.share != 0:
                yield (
                    f"{member.blanks:,} empty answer(s) of {name} are measured as refusals, but an export clarifies a "
                    f"message whose wanted answer is empty; send it each refusal as {REFUSAL}, or it will accept less"
                )

    def warnings_after(self, artifacts: Artifacts) -> Iterator[str]:
        if self._spared:
            for warning in self.members[self._spared].warnings_about(artifacts, [TextSet.of(self._fitting)]):
                yield f"{self._spared}: {warning}"

    def _share_asked(self, artifacts: Artifacts) -> float:
        """Of the test traffic, at the stated share out of scope or else at its own."""
        sets = [(name, self.data.sets[name]) for name in (TEST, OUT_OF_SCOPE_SET) if name in self.data.sets]
        shares = [artifacts.facts(self.outputs_for(name, texts))["asked"] / texts.size for name, texts in sets]
        rate = self.data.corpora.suite.oos_rate
        weights = [texts.size for _, texts in sets] if rate is None or len(sets) == 1 else [1 - rate, rate]
        return float(np.average(shares, weights=weights))

    @property
    def _spared(self) -> str | None:
        """The costly member, unless it is a table, whose answers are all there."""
        name, member = [*self.members.items()][-1]
        return name if self.share is not None and member.answers_new_texts else None

    @property
    def _in_full(self) -> list[str]:
        return [name for name in self.members if name != self._spared]

    def _steps_of(self, name: str, sets: Sequence[TextSet], purpose: str = "") -> list[Step]:
        member = self.members[name]
        subject = checkpoint_name(self.data, name, member.training, member.seed) + (purpose or f"/for-{self.label}")
        # Its training rows may be others than the combination's.
        return [Prepare(member.data.name, member.data.rows), *member.steps(subject, sets)]

    def _stored(self, name: str, texts: TextSet) -> Stored:
        member = self.members[name]
        read = ("score",) if self.share is not None and name == [*self.members][-1] else ("score", "unreadable")
        return Stored(member.outputs_of(texts), ("logits", *(column for column in read if column in member.columns)))

    def _heard(self, texts: TextSet) -> Heard:
        return Heard(
            texts, self.reference.outputs_of(texts), tuple(self._stored(name, texts) for name in self._in_full)
        )

    @cached_property
    def _fit(self) -> FitCombination:
        data, lesson = self.data, self._lesson
        if len(set(lesson.texts[lesson.labels >= 0])) < _FEWEST_TEXTS or len(set(lesson.folds)) < _FEWEST_FOLDS:
            raise InputError(
                f"too few rows of {data.spec.name} fit for {self.label} to learn from: it needs {_FEWEST_TEXTS} "
                f"in-scope texts, from {_FEWEST_FOLDS} groups or more; label a few hundred messages"
            )
        return FitCombination(
            self.label,
            lesson,
            tuple((self._heard(data.sets[name]), mask) for name, mask in self._fits.items()),
            self._stored(self._spared, TextSet.of(self._fitting)) if self._spared else None,
            Heard(data.train, self.reference.outputs_of(data.train), ()) if TRAIN in data.sets else None,
            tuple(map(self._class_of, self.members.values())),
            len(self.classes.names),
        )

    def _class_of(self, member: Checkpoint) -> tuple[int, ...]:
        """The class of each of a member's logits.

        A table's label may be a class only because a certifying row has it. Until a row teaches it, it is a refusal.
        """
        taught = {*self._lesson.labels.tolist(), *self.data.corpus.train.labels.tolist()}
        found = [
            None if column in member.classes.refusals else match_label(name, self.classes.names)
            for column, name in enumerate(member.classes.names)
        ]
        return tuple(OUT_OF_SCOPE if k is None or (member.origin.table and k not in taught) else k for k in found)

    @cached_property
    def _partition(self) -> Partition:
        """The one that every later command will find."""

        def row_set(name: str, rows: Rows) -> RowSet:
            texts, order = [" ".join(each) for each in rows.examples], draw_order(name, rows.labels, self.data.seed)
            return RowSet(
                name, VALIDATION_ROLES[name], rows.labels, lambda _: texts, draw_order=order, groups=rows.groups
            )

        sets = [row_set(name, self.data.named[name]) for name in VALIDATION_ROLES if name in self.data.named]
        return Partition.of(OutputSource(self.classes, sets, frozenset({"texts"}), frozenset(), self.sampling))

    @cached_property
    def _fits(self) -> dict[str, Booleans]:
        """By set, the rows that fit."""
        return {rows.name: mask for rows, mask in self._partition.by_set(self._partition.fitting)}

    @cached_property
    def _fitting(self) -> Rows:
        return concatenate(self.data.named[name].where(mask) for name, mask in self._fits.items())

    @cached_property
    def _lesson(self) -> Lesson:
        return Lesson.of(self._partition, _identities(self._fitting))

    def _folds_of(self, rows: StoredRows) -> Integers:
        """For each row of a set, the fold whose fit answers for it."""
        folds, learnt = np.full(rows.texts.size, NO_FOLD), self._lesson.folds
        # On traffic, the sets that are scored are validation sets again. A noisy copy goes by its clean rows.
        clean = self.data.sets.get(TEST if rows.noise else rows.name)
        if clean and rows.name not in VALIDATION_ROLES:
            fold_of = dict(zip(_identities(self._fitting), learnt.tolist(), strict=True))
            folds[:] = [fold_of.get(text, NO_FOLD) for text in _identities(self.data.rows[clean])]
        of_set = np.repeat(list(self._fits), [mask.sum() for mask in self._fits.values()])
        for name in compress(self._fits, (self.data.sets[name] == clean for name in self._fits)):
            folds[self._fits[name]] = learnt[of_set == name]
        return folds


def _identities(rows: Rows) -> list[str]:
    return [same_text(" ".join(example)) for example in rows.examples]
