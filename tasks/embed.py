"""Stage: a checkpoint's logits and embeddings for sets of texts, with the model loaded once."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from calibrant.deploy.runtime.manifest import SavedModel
from calibrant.hashing import key_of
from calibrant.models.checkpoints.source import ModelSource, inspect_encoder
from calibrant.models.formats import ENCODER, FLAGS, HEAD, Model, ModelFormat, ModelRecord, open_model
from calibrant.models.recipe import Precision
from calibrant.storage.artifacts import Artifacts, Ref
from calibrant.storage.runs.run_outputs import write_outputs
from calibrant.storage.texts import TextSet
from calibrant.tasks.step import Step, StepContext


@dataclass(frozen=True)
class PlannedModel:
    """A model that a run will use: `source` as it is, or the artifact `trained` that a step makes of it."""

    source: ModelSource
    trained: Ref | None
    max_length: int
    precision: Precision
    format: ModelFormat
    prefix: str = ""

    @classmethod
    def encoder(cls, location: str, precision: Precision = "float32", prefix: str = "") -> "PlannedModel":
        """The frozen sentence encoder at a Hub id or an absolute path. Its one column is `embeddings`."""
        source = inspect_encoder(location)
        return cls(source, None, source.default_length, precision, ENCODER, prefix)

    @property
    def key(self) -> str:
        return key_of(self.trained or self.source.fingerprint, *self.settings.values())

    @property
    def settings(self) -> dict[str, str | int]:
        """How it is run: its record without the fingerprint."""
        return {name: value for name, value in self._record("").to_json().items() if name != "fingerprint"}

    @property
    def saved(self) -> SavedModel:
        """How a run's record names it."""
        trained = self.trained.key if self.trained else None
        return SavedModel(self.source.location, self._record(self.source.fingerprint), trained, self.source.commit)

    def embeds_as(self, encoder: "PlannedModel") -> bool:
        """Whether it is a head on `encoder` that reads texts alike. Its embeddings then point the same way."""
        ours, its = ((each.source.fingerprint, each.max_length, each.prefix) for each in (self, encoder))
        return self.format == HEAD and ours == its

    def folder(self, artifacts: Artifacts) -> Path:
        return artifacts.path(self.trained) if self.trained else self.source.unchanged_folder()

    def record(self, artifacts: Artifacts) -> ModelRecord:
        """What an export says of it. A trained model must be in the store."""
        return self._record(self.format.fingerprint(self.folder(artifacts))) if self.trained else self.saved.record

    def _record(self, fingerprint: str) -> ModelRecord:
        embedding = self.source.embedding
        return ModelRecord(fingerprint, self.max_length, self.precision, self.format.name, self.prefix, embedding)

    def outputs_of(self, texts: TextSet) -> Ref:
        return Ref("outputs", key_of(Embed.version, self.key, texts.text_key))

    def flagged(self, artifacts: Artifacts, texts: TextSet) -> dict[str, int]:
        """How many of the texts have each of `FLAGS`. Empty unless their stored outputs say."""
        facts = artifacts.facts(outputs) if artifacts.has(outputs := self.outputs_of(texts)) else {}
        return {name: facts[name] for name in FLAGS if name in facts}

    def warnings(self, artifacts: Artifacts, sets: Iterable[TextSet]) -> Iterator[str]:
        """What the model did not see of the texts in `sets`."""
        counted = [(texts.size, counts) for texts in set(sets) if (counts := self.flagged(artifacts, texts))]
        rows = sum(size for size, _ in counted)
        messages = {
            "unreadable": "hold nothing that the tokenizer can read, so they all look alike to the model; "
            "choose a model that knows their script or emoji",
            "cut": f"were cut at {self.max_length} tokens; raise max_length if the model takes more",
        }
        for name, message in messages.items():
            if count := sum(counts[name] for _, counts in counted):
                yield f"{count:,} of {rows:,} texts ({count / rows:.1%}) {message}"

    def read(self, artifacts: Artifacts, texts: TextSet, column: str) -> Any:
        return np.load(artifacts.path(self.outputs_of(texts)) / f"{column}.npy", mmap_mode="r")


@dataclass(frozen=True)
class Embed(Step):
    stage = "embed"
    role = "GPU"
    version = 1
    model: PlannedModel
    sets: tuple[TextSet, ...]

    @property
    def inputs(self) -> list[Ref]:
        trained = [self.model.trained] if self.model.trained else []
        return trained + [texts.ref for texts in self.sets]

    @property
    def outputs(self) -> list[Ref]:
        return [self.model.outputs_of(texts) for texts in self.sets]

    @property
    def settings(self) -> dict[str, Any]:
        sizes = {"sets": len(self.sets), "rows": sum(texts.size for texts in self.sets)}
        return sizes | self.model.settings

    def run(self, context: StepContext) -> None:
        planned, artifacts = self.model, context.artifacts
        missing = [texts for texts in self.sets if not artifacts.has(planned.outputs_of(texts))]
        on_rows = context.row_counter(sum(texts.size for texts in missing))

        @cache
        def model() -> Model:
            return open_model(planned.folder(artifacts), planned.record(artifacts), context.device)

        def write(texts: TextSet, folder: Path) -> dict[str, Any]:
            examples = texts.read(artifacts).examples
            return write_outputs(model().chunks(examples, on_rows), len(examples), context.device, folder)

        for texts in missing:
            artifacts.ensure(planned.outputs_of(texts), partial(write, texts))
