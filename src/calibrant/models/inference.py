"""Logits and embeddings for many texts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from calibrant.arrays import Floats
from calibrant.models.batches import in_chunks
from calibrant.models.classifier import Classifier
from calibrant.models.devices import autocast
from calibrant.models.kinds import Columns, Example, Model, ModelRecord
from calibrant.models.recipe import Precision
from calibrant.models.tokens import Encoded


@dataclass(frozen=True)
class LoadedClassifier(Model):
    """The kinds `fine_tuned` and `ready`."""

    classifier: Classifier
    precision: Precision

    @classmethod
    def load(cls, folder: Path, record: ModelRecord, device: str) -> "LoadedClassifier":
        return cls(Classifier.fine_tuned(folder, record.max_length).to(device), record.precision)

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

    def describe(distinct: list[Example], texts: list[Encoded]) -> Columns:
        words = [max(sum(len(side.split()) for side in example), 1) for example in distinct]
        return {"tokens_per_word": _tokens_per_word(classifier, texts, words)}

    return in_chunks(examples, classifier.eval().encode, forward, classifier.device, on_rows, describe)


def _tokens_per_word(classifier: Classifier, texts: list[Encoded], words: list[int]) -> Floats:
    """How finely the tokenizer had to cut what the model saw: typos fall into many pieces."""
    special = np.array(classifier.tokenizer.all_special_ids)
    special = special[special != classifier.tokenizer.unk_token_id]
    ratios = []
    for text, count in zip(texts, words, strict=True):
        ids = text.ids[~np.isin(text.ids, special)]
        if len(text.ids) >= classifier.max_length:
            count = max(len(classifier.tokenizer.decode(ids.tolist()).split()), 1)
        ratios.append(max(len(ids), 1) / count)
    return np.array(ratios, np.float32)
