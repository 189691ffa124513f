"""Stage: put a linear head on a frozen sentence encoder, by fitting one or by taking SetFit's."""

import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from calibrant.hashing import key_of
from calibrant.models.checkpoints.source import ModelSource
from calibrant.models.formats import HEAD
from calibrant.storage.artifacts import Ref
from calibrant.storage.runs.run_outputs import write_outputs
from calibrant.storage.texts import TextSet
from calibrant.tasks.embed import PlannedModel
from calibrant.tasks.finetune import planned_files
from calibrant.tasks.step import Step, Workplace

_VERSION = 1


@dataclass(frozen=True)
class FitHead(Step):
    """Also stores the training rows' outputs, which it has to compute, so that `Embed` need not."""

    stage = "finetune"
    role = "GPU"
    encoder: PlannedModel
    train: TextSet
    label_names: tuple[str, ...]

    @property
    def ref(self) -> Ref:
        return Ref("checkpoint", key_of(HEAD.name, _VERSION, self.encoder.key, self.train.key, self.label_names))

    @property
    def checkpoint(self) -> PlannedModel:
        return replace(self.encoder, trained=self.ref, kind=HEAD.name)

    @property
    def inputs(self) -> list[Ref]:
        return [self.train.ref]

    @property
    def outputs(self) -> list[Ref]:
        return [self.ref]

    @property
    def settings(self) -> dict[str, Any]:
        return {"rows": self.train.size, **self.checkpoint.settings}

    def run(self, place: Workplace) -> None:
        place.artifacts.ensure(self.ref, lambda folder: self._fit(place, folder))

    def _fit(self, place: Workplace, folder: Path) -> dict[str, Any]:
        from calibrant.models.encoders import SentenceEncoder, features, save_frozen, with_logits
        from calibrant.models.training.linear import fit_head

        source, rows = planned_files(self.encoder.source), self.train.read(place.artifacts)
        encoder = SentenceEncoder.load(source, self.encoder.record(place.artifacts), place.device)
        started, done = time.monotonic(), 0

        def advance(more: int) -> None:
            nonlocal done
            done += more
            place.report(min(done / len(rows), 1.0) / 2)

        chunks = list(features(encoder, rows.examples, advance))
        embeddings = np.concatenate([chunk["embeddings"] for chunk in chunks])
        head, penalty = fit_head(embeddings, rows.labels, len(self.label_names), lambda f: place.report(0.5 + f / 2))
        save_frozen(source, head, folder)
        outputs = (with_logits(head, chunk) for chunk in chunks)
        place.artifacts.ensure(
            self.checkpoint.outputs_of(self.train), lambda draft: write_outputs(outputs, len(rows), place.device, draft)
        )
        return {"penalty": penalty, "seconds": time.monotonic() - started, "device": place.device}


@dataclass(frozen=True)
class UnpickleHead(Step):
    """Copies a SetFit model into the store with its head as plain arrays, so that nothing later meets a pickle."""

    stage = "prepare"
    role = "CPU"
    model: ModelSource

    @property
    def ref(self) -> Ref:
        return Ref("checkpoint", key_of(self.model.kind, _VERSION, self.model.fingerprint))

    @property
    def inputs(self) -> list[Ref]:
        return []

    @property
    def outputs(self) -> list[Ref]:
        return [self.ref]

    @property
    def settings(self) -> dict[str, Any]:
        return {"kind": self.model.kind}

    def run(self, place: Workplace) -> None:
        place.artifacts.ensure(self.ref, self._copy)

    def _copy(self, folder: Path) -> None:
        from calibrant.models.checkpoints.setfit import read_setfit_head
        from calibrant.models.encoders import save_frozen

        source = planned_files(self.model)
        save_frozen(source, read_setfit_head(source)[0], folder)
