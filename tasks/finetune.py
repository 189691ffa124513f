"""Stage: fine-tune a model on a training set."""

import os
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from calibrant.errors import InputError
from calibrant.hashing import key_of
from calibrant.models.checkpoints.source import ModelSource
from calibrant.models.formats import FORMATS
from calibrant.models.recipe import Recipe
from calibrant.storage.artifacts import Ref
from calibrant.storage.texts import TextSet
from calibrant.tasks.step import Step, Workplace

_VERSION = 1


def planned_files(model: ModelSource) -> Path:
    """The model's folder, provided that it still holds what the keys were computed from."""
    kind = FORMATS[model.kind]
    folder = kind.fetch(model.location)
    if kind.fingerprint(folder) != model.fingerprint:
        raise InputError(f"the files of {model.location} have changed since the run was planned; run it again")
    return folder


@dataclass(frozen=True)
class Finetune(Step):
    stage = "finetune"
    role = "GPU"
    model: ModelSource
    train: TextSet
    label_names: tuple[str, ...]
    recipe: Recipe
    prefix: str = ""

    @property
    def ref(self) -> Ref:
        recipe = asdict(self.recipe)
        if self.recipe.head_speedup == 1:
            # Stored checkpoints were named without it.
            del recipe["head_speedup"]
        parts = self.model.fingerprint, self.train.key, self.label_names, recipe, *filter(None, [self.prefix])
        return Ref("checkpoint", key_of(_VERSION + self._was_wrong(), *parts))

    def _was_wrong(self) -> bool:
        """The first version padded on the left, kept an old head in its old order, and gave SNGP the first token."""
        model, names = self.model, self.label_names
        kept_head = model.head is not None and model.head.size == len(names) and model.head.labels != names
        return model.pads_left or kept_head or (self.recipe.sngp is not None and model.embedding != "first")

    @property
    def inputs(self) -> list[Ref]:
        return [self.train.ref]

    @property
    def outputs(self) -> list[Ref]:
        return [self.ref]

    @property
    def settings(self) -> dict[str, Any]:
        recipe = asdict(self.recipe)
        sngp = recipe.pop("sngp") or {}
        return {"rows": self.train.size, **recipe, **sngp}

    def run(self, place: Workplace) -> None:
        snapshot = place.store.work / "snapshots" / f"{self.ref.key}.safetensors"
        place.artifacts.ensure(self.ref, lambda folder: self._train(place, snapshot, folder))
        snapshot.unlink(missing_ok=True)

    def _train(self, place: Workplace, snapshot: Path, folder: Path) -> dict[str, Any]:
        from calibrant.models.network import TransformerNetwork
        from calibrant.models.training.finetune import fine_tune

        recipe, rows = self.recipe, self.train.read(place.artifacts)
        network = TransformerNetwork.pretrained(
            planned_files(self.model), self.label_names, recipe.max_length, recipe.seed, recipe.sngp
        ).to(place.device)
        network.prefix = self.prefix
        started, resumed = time.monotonic(), snapshot.exists()
        losses = fine_tune(
            network,
            rows.examples,
            rows.labels,
            recipe,
            snapshot=snapshot,
            snapshot_seconds=float(os.environ.get("CALIBRANT_SNAPSHOT_SECONDS", "120")),
            on_step=lambda done, total: place.report(done / total),
        )
        network.save(folder)
        return {
            "epoch_losses": losses,
            "seconds": time.monotonic() - started,
            "resumed": resumed,
            "packed": network.packed,
            "device": place.device,
        }
