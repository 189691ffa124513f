"""The checkpoint of a model that calibrant runs, and what it can tell of that model's health."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from calibrant.calibrators._maths import log_softmax
from calibrant.classes import Classes
from calibrant.classifiers.base import Checkpoint, Planning
from calibrant.deploy.runtime.manifest import Origin
from calibrant.models.checkpoints.source import unnamed
from calibrant.storage.artifacts import Artifacts, Ref
from calibrant.storage.texts import TextSet
from calibrant.suites.planned_data import PlannedData
from calibrant.tasks.embed import Embed, PlannedModel
from calibrant.tasks.finetune import FineTune
from calibrant.tasks.step import Step

_CONFIDENCE_GAP = 0.15
# Of the way from always answering the commonest class to being always right.
_LEAST_SKILL = 0.1


@dataclass(frozen=True, kw_only=True, eq=False)
class RunningCheckpoint(Checkpoint):
    model: PlannedModel
    # The step that makes the model's folder in the store, unless it is used from where it lies.
    making: Step | None

    @classmethod
    def of(
        cls, model: PlannedModel, making: Step | None, data: PlannedData, classes: Classes, seed: int, training: str
    ) -> Self:
        columns = frozenset({"texts", "unreadable", *model.format.columns})
        return cls(
            data=data,
            classes=classes,
            seed=seed,
            training=training,
            trained_elsewhere=model.source.was_tuned,
            columns=columns,
            train_columns=columns,
            origin=Origin(model.saved),
            model=model,
            making=making,
        )

    @property
    def finetune(self) -> FineTune | None:
        return self.making if isinstance(self.making, FineTune) else None

    def embedder(self, reference: PlannedModel) -> PlannedModel:
        return self.model if self.model.embeds_as(reference) else reference

    def method_options(self, method: str) -> dict[str, Any]:
        is_sngp = self.finetune is not None and self.finetune.recipe.sngp is not None
        return {"detect_by": "entropy"} if is_sngp and method == "uncalibrated" else {}

    def outputs_of(self, texts: TextSet) -> Ref:
        return self.model.outputs_of(texts)

    def steps(self, name: str, sets: Sequence[TextSet]) -> list[Step]:
        return [*filter(None, [self.making]), Embed(name, self.model, tuple(sets))]

    def described(self, artifacts: Artifacts) -> dict[str, Any]:
        model, finetune = self.model, self.finetune
        recipe = finetune.settings | {"training_precision": finetune.recipe.precision} if finetune else {}
        trained = artifacts.facts(model.trained) if model.trained else {}
        return {
            "checkpoint": model.trained.key if model.trained else None,
            "model_fingerprint": model.source.fingerprint,
            "settings": recipe | model.settings,
            "device": trained.get("device"),
            "train_seconds": trained.get("seconds"),
            **{f"validation_{name}": value for name, value in self._health(artifacts).items()},
        }

    def warnings_before(self, planning: Planning) -> Iterator[str]:
        head, model = self.model.source.head, self.model
        if head and head.other_labels and head.labels != unnamed(len(head.labels)) and not self.finetune:
            yield (
                f"its id2label ({', '.join(head.labels[:4])}) and label2id ({', '.join(head.other_labels[:4])}) "
                "disagree, and id2label is used unless you give labels: [...]"
            )
        if planning.device == "cpu" and model.precision != "float32":
            from calibrant.models.devices import lacks_native

            if lacks_native(model.precision):
                yield f"this CPU only emulates {model.precision}, which is slower than float32; remove precision"
        elif (planning.precision, model.precision) == ("float16", "bfloat16"):
            yield f"{planning.device} only emulates bfloat16, which is slower than float32; remove precision"
        yield from try_model(model, self.data, planning, self.classes.names if self.finetune else None)

    def warnings_after(self, artifacts: Artifacts) -> Iterator[str]:
        accuracy, confidence, _ = self._health(artifacts).values()
        recipe = self.finetune.recipe if self.finetune else None
        # Label smoothing and SNGP's mean-field logits give up confidence on purpose.
        allowed_gap = (
            _CONFIDENCE_GAP * (2 if recipe.sngp else 1) + recipe.label_smoothing if recipe else _CONFIDENCE_GAP
        )
        if near_chance := self.if_near_chance(artifacts, "give it more rows or epochs, or another learning_rate"):
            yield from near_chance
        elif accuracy - confidence > allowed_gap:
            yield (
                f"the model is under-trained ({accuracy:.0%} right on validation rows but only "
                f"{confidence:.0%} confident); raise epochs or learning_rate, or set schedule: constant"
            )
        yield from self.model.warnings(artifacts, self.data.rows)

    def if_near_chance(self, artifacts: Artifacts, remedy: str) -> list[str]:
        """A warning, or none."""
        accuracy, labels = self._health(artifacts)["accuracy"], self.data.calibration.labels(artifacts)
        if accuracy >= (chance := np.bincount(labels).max() / len(labels)) + _LEAST_SKILL * (1 - chance):
            return []
        return [
            f"the model is near chance ({accuracy:.0%} right on validation rows; always answering the "
            f"commonest class gets {chance:.0%}); {remedy}"
        ]

    def _health(self, artifacts: Artifacts) -> dict[str, float]:
        texts = self.data.calibration
        labels = self.classes.columns(texts.labels(artifacts))
        log_proba = log_softmax(self.model.read(artifacts, texts, "logits").astype(np.float64))
        return {
            "accuracy": float((log_proba.argmax(1) == labels).mean()),
            "confidence": float(np.exp(log_proba.max(1)).mean()),
            "loss": float(-log_proba[np.arange(len(labels)), labels].mean()),
        }


def try_model(
    model: PlannedModel, data: PlannedData, planning: Planning, new_labels: tuple[str, ...] | None = None
) -> list[str]:
    """Loads a model once, so that it fails now and not in the run, and returns warnings about it."""
    if planning.artifacts is not None and model.flagged(planning.artifacts, data.calibration):
        # It has run before.
        return []
    planning.before_trial()
    from calibrant.models.trial import load_once

    return load_once(model.source, model.max_length, new_labels)
