"""Logits and embeddings for many texts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch import Tensor

from calibrant.models.batches import in_batches
from calibrant.models.classifier import Classifier
from calibrant.models.cpu_layers import lay_out_weights
from calibrant.models.devices import autocast
from calibrant.models.kinds import Columns, Example, Model, ModelRecord
from calibrant.models.recipe import Precision
from calibrant.models.tokens import Encoded, describe_tokens


@dataclass(frozen=True)
class LoadedClassifier(Model):
    """The kinds `fine_tuned` and `ready`."""

    classifier: Classifier
    precision: Precision

    @classmethod
    def load(cls, folder: Path, record: ModelRecord, device: str) -> "LoadedClassifier":
        classifier = Classifier.fine_tuned(folder, record.max_length, record.embedding)
        classifier.prefix = record.prefix
        lay_out_weights(classifier.to(device).model.base_model, record.precision)
        return cls(classifier, record.precision)

    def chunks(self, examples: Sequence[Example], on_rows: Callable[[int], None]) -> Iterator[Columns]:
        return infer(self.classifier, examples, self.precision, on_rows)


def infer(
    classifier: Classifier,
    examples: Sequence[Example],
    precision: Precision = "float32",
    on_rows: Callable[[int], None] = lambda rows: None,
) -> Iterator[Columns]:
    """Yields the outputs of consecutive chunks of rows."""

    def forward(batch: list[Encoded]) -> dict[str, Tensor]:
        with autocast(classifier.device, precision):
            return dict(zip(("logits", "embeddings", "mean_embeddings"), classifier(batch), strict=True))

    describe = partial(describe_tokens, classifier.tokenizer, classifier.max_length, bool(classifier.prefix))
    return in_batches(examples, classifier.eval().encode, forward, classifier.device, on_rows, describe)
