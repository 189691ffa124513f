"""Stage: train on a set of rows, either a whole model or a linear head on a frozen sentence encoder."""

import os
import time
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from calibrant.models.checkpoints.source import ModelSource
from calibrant.models.formats import HEAD
from calibrant.models.recipe import Recipe
from calibrant.storage.artifacts import Ref
from calibrant.storage.runs.run_outputs import write_outputs
from calibrant.storage.texts import TextSet
from calibrant.tasks.embed import PlannedModel
from calibrant.tasks.step import Step, StepContext


@dataclass(frozen=True)
class _Training(Step):
    stage = "finetune"
    role = "GPU"
    artifact_kind = "checkpoint"
    train: TextSet
    label_names: tuple[str, ...]

    @property
    def inputs(self) -> list[Ref]:
        return [self.train.ref]


@dataclass(frozen=True)
class FineTune(_Training):
    source: ModelSource
    recipe: Recipe
    prefix: str = ""

    @property
    def version(self) -> int:
        return 2 if self._affected_by_v1_bugs() else 1

    def _affected_by_v1_bugs(self) -> bool:
        """The first version padded on the left, kept an old head in its old order, and gave SNGP the first token."""
        source, names = self.source, self.label_names
        kept_head = source.head is not None and source.head.size == len(names) and source.head.labels != names
        return source.pads_left or kept_head or (self.recipe.sngp is not None and source.embedding != "first")

    def key_parts(self) -> tuple[object, ...]:
        recipe = asdict(self.recipe)
        if self.recipe.head_speedup == 1:
            # Stored checkpoints were named without it.
            del recipe["head_speedup"]
        return self.source.fingerprint, self.train.key, self.label_names, recipe, *filter(None, [self.prefix])

    @property
    def settings(self) -> dict[str, Any]:
        recipe = asdict(self.recipe)
        sngp = recipe.pop("sngp") or {}
        return {"rows": self.train.size, **recipe, **sngp}

    def run(self, context: StepContext) -> None:
        super().run(context)
        self._snapshot(context).unlink(missing_ok=True)

    def build(self, context: StepContext, folder: Path) -> dict[str, Any]:
        from calibrant.models.network import TransformerNetwork
        from calibrant.models.training.finetune import fine_tune

        recipe, rows, snapshot = self.recipe, self.train.read(context.artifacts), self._snapshot(context)
        network = TransformerNetwork.pretrained(
            self.source.unchanged_folder(), self.label_names, recipe.max_length, recipe.seed, recipe.sngp
        ).to(context.device)
        network.prefix = self.prefix
        started, resumed = time.monotonic(), snapshot.exists()
        losses = fine_tune(
            network,
            rows.examples,
            rows.labels,
            recipe,
            snapshot=snapshot,
            snapshot_seconds=float(os.environ.get("CALIBRANT_SNAPSHOT_SECONDS", "120")),
            on_step=lambda done, total: context.report(done / total),
        )
        network.save(folder)
        return {
            "epoch_losses": losses,
            "seconds": time.monotonic() - started,
            "resumed": resumed,
            "packed": network.packed,
            "device": context.device,
        }

    def _snapshot(self, context: StepContext) -> Path:
        return context.store.work / "snapshots" / f"{self.ref.key}.safetensors"


@dataclass(frozen=True)
class FitHead(_Training):
    """Also stores the training rows' outputs, which it has to compute, so that `Embed` need not."""

    key_prefix = (HEAD.name,)
    encoder: PlannedModel

    def key_parts(self) -> tuple[object, ...]:
        return self.encoder.key, self.train.key, self.label_names

    @property
    def model(self) -> PlannedModel:
        """The encoder under the head that this step fits."""
        return replace(self.encoder, trained=self.ref, format=HEAD)

    @property
    def settings(self) -> dict[str, Any]:
        return {"rows": self.train.size, **self.model.settings}

    def build(self, context: StepContext, folder: Path) -> dict[str, Any]:
        import torch

        from calibrant.models.encoders import SentenceEncoder, save_frozen
        from calibrant.models.training.linear import fit_head

        source, rows = self.encoder.folder(context.artifacts), self.train.read(context.artifacts)
        # Opened as a head's encoder, it gives every column but the logits.
        record = replace(self.encoder.record(context.artifacts), kind=HEAD.name)
        encoder, started = SentenceEncoder(source, record).on_device(context.device), time.monotonic()
        columns = encoder.outputs(rows.examples, context.row_counter(len(rows), share=0.5))
        embeddings = columns["embeddings"]
        head, penalty = fit_head(embeddings, rows.labels, len(self.label_names), lambda f: context.report(0.5 + f / 2))
        save_frozen(source, head, folder)
        columns["logits"] = head.columns(torch.as_tensor(embeddings))["logits"].numpy()
        write = partial(write_outputs, iter([columns]), len(rows), context.device)
        context.artifacts.ensure(self.model.outputs_of(self.train), write)
        return {"penalty": penalty, "seconds": time.monotonic() - started, "device": context.device}
