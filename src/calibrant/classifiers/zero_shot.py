"""Zero-shot: a message gets the intent whose descriptions are nearest to it, by a frozen sentence encoder.

The descriptions' embeddings are the weights of a linear head. So it is run, converted and exported as any head is.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field, ValidationInfo, field_validator

from calibrant.arrays import unit_length
from calibrant.classifiers.base import Checkpoint, Classifier, Planning
from calibrant.classifiers.running import RunningCheckpoint
from calibrant.data import Rows
from calibrant.data.tables.intents import Intents, words_of
from calibrant.errors import InputError
from calibrant.models.checkpoints.folders import locate
from calibrant.models.formats import DEFAULT_ENCODER, HEAD, open_model
from calibrant.outputs.source import TEST
from calibrant.signals import REFERENCE
from calibrant.storage.artifacts import Artifacts
from calibrant.suites.parts import Location, TablePath
from calibrant.suites.planned_data import PlannedData
from calibrant.suites.schema import DatasetSpec
from calibrant.tasks.embed import PlannedModel
from calibrant.tasks.step import Step, StepContext

ZERO_SHOT = "zero_shot"
# From cosines to logits. Sentence encoders are commonly trained with it, and a method then fits its own temperature.
_SCALE = 20.0


class ZeroShot(Classifier):
    """A sentence encoder that compares each message with the descriptions of the intents. It needs no training rows."""

    needs_training_rows = False

    intents: TablePath
    """A table with the columns `label` and `description`. A label may have several rows."""
    id: Location = DEFAULT_ENCODER
    """The encoder's folder or Hub id. `org/name@revision` pins a revision."""
    prefix: Annotated[str, Field(max_length=1000)] = ""
    """Goes before each message and each description, for an encoder that wants one, such as `"query: "`."""

    @field_validator("id")
    @classmethod
    def _folder_or_hub_id(cls, given: str, info: ValidationInfo) -> str:
        return locate(given, info.context or Path.cwd())

    @property
    def location(self) -> str:
        return self.id

    @property
    def label(self) -> str:
        return self.name or Path(self.id).name

    def checkpoints(self, dataset: DatasetSpec, planning: Planning) -> Iterator[Checkpoint]:
        data = planning.corpora.planned(dataset)
        if data.named[TEST].paired:
            raise InputError(f"{dataset.name} has pairs of texts, and a description is compared with one; give one")
        intents, classes = planning.once(Intents.read, self.intents).for_corpus(data.corpus)
        described = _as_rows(intents)
        if not len(data.corpus.train):
            # Distances are measured from the training rows, and the descriptions are all that it was given.
            data = PlannedData.of(dataset, data.corpora, replace(data.corpus, train=described))
        encoder = planning.once(PlannedModel.encoder, planning.suite.at_commit(self.id), "float32", self.prefix)
        step = Describe(f"{data.name}/{self.label}/{self.training_label(ZERO_SHOT)}", encoder, described)
        # Its own embeddings serve as the reference encoder's, so `dac_plus` has a memory at no further cost.
        is_stated = "reference_encoder" in planning.suite.model_fields_set
        as_reference = set() if is_stated else {REFERENCE}
        for seed in planning.suite.seeds:
            checkpoint = _Described.of(step.model, step, data.drawn_by(seed), classes, seed, ZERO_SHOT)
            columns = checkpoint.columns | as_reference
            yield replace(checkpoint, columns=columns, train_columns=columns, notes=intents.notes)


def _as_rows(intents: Intents) -> Rows:
    """Each label's own words, and its descriptions."""
    rows = [
        ((text,), number)
        for number, label in enumerate(intents.labels)
        for text in dict.fromkeys([words_of(label), *intents.texts(label)])
    ]
    return Rows([example for example, _ in rows], np.array([number for _, number in rows]))


@dataclass(frozen=True, eq=False)
class Describe(Step):
    """Stores the encoder under a head that gives the cosine with the mean of each label's descriptions."""

    stage = "finetune"
    role = "GPU"
    artifact_kind = "checkpoint"
    key_prefix = (ZERO_SHOT,)
    encoder: PlannedModel
    descriptions: Rows

    def key_parts(self) -> tuple[object, ...]:
        return self.encoder.key, self.descriptions.key

    @property
    def model(self) -> PlannedModel:
        return replace(self.encoder, trained=self.ref, format=HEAD)

    @property
    def settings(self) -> dict[str, Any]:
        return {"descriptions": len(self.descriptions), **self.model.settings}

    def build(self, context: StepContext, folder: Path) -> dict[str, Any]:
        from calibrant.models.encoders import LinearHead, save_frozen

        source, labels = self.encoder.folder(context.artifacts), self.descriptions.labels
        encoder = open_model(source, self.encoder.record(context.artifacts), context.device)
        vectors = unit_length(encoder.outputs(self.descriptions.examples)["embeddings"])
        means = unit_length(np.array([vectors[labels == label].mean(0) for label in range(labels.max() + 1)]))
        save_frozen(source, LinearHead(_SCALE * means, np.zeros(len(means)), normalises=True), folder)
        return {"device": context.device}


@dataclass(frozen=True, kw_only=True, eq=False)
class _Described(RunningCheckpoint):
    default_methods = ("uncalibrated", "ts", "dac_plus")

    notes: tuple[str, ...] = ()

    def warnings_before(self, planning: Planning) -> Iterator[str]:
        yield from self.notes
        yield from super().warnings_before(planning)

    def warnings_after(self, artifacts: Artifacts) -> Iterator[str]:
        yield from self.if_near_chance(
            artifacts, "check that each description is beside its label, in the encoder's language"
        )
        yield from self.model.warnings(artifacts, self.data.rows)
