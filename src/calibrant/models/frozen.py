"""A frozen sentence encoder under a linear head, which calibrant fitted or took from SetFit."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load, save_file
from safetensors.torch import save_file as save_tensors
from torch import Tensor

from calibrant.models.batches import in_batches
from calibrant.models.kinds import ENCODER, Columns, Example, Model, ModelRecord
from calibrant.models.linear import LinearHead
from calibrant.models.sentence_files import HEAD_FILE
from calibrant.models.sentences import SentenceEncoder
from calibrant.models.tokens import Encoded, describe_tokens
from calibrant.models.weights import TORCH_WEIGHTS, matching


@dataclass(frozen=True)
class LoadedFrozen(Model):
    """The kinds `head` and `setfit`."""

    encoder: SentenceEncoder
    head: LinearHead

    @classmethod
    def load(cls, folder: Path, record: ModelRecord, device: str) -> "LoadedFrozen":
        return cls(SentenceEncoder.load(folder, record, device), load_head(folder))

    def chunks(self, examples: Sequence[Example], on_rows: Callable[[int], None]) -> Iterator[Columns]:
        return map(partial(with_logits, self.head), features(self.encoder, examples, on_rows))


def features(
    encoder: SentenceEncoder, examples: Sequence[Example], on_rows: Callable[[int], None]
) -> Iterator[Columns]:
    """Every column that needs no head, for consecutive chunks of rows."""

    def forward(batch: list[Encoded]) -> dict[str, Tensor]:
        return dict(zip(("embeddings", "mean_embeddings"), encoder(batch), strict=True))

    describe = partial(describe_tokens, encoder.tokenizer, encoder.max_length, encoder.adds_tokens)
    return in_batches(examples, encoder.encode, forward, encoder.body.device, on_rows, describe)


def with_logits(head: LinearHead, columns: Columns) -> Columns:
    embeddings = columns["embeddings"]
    if head.normalises:
        embeddings = embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True).clip(min=1e-12)
    logits = (embeddings @ head.weight.T + head.bias).astype(np.float32)
    return {"logits": logits} | columns | {"embeddings": embeddings}


def load_head(folder: Path) -> LinearHead:
    saved = load((folder / HEAD_FILE).read_bytes())
    return LinearHead(saved["weight"], saved["bias"], bool(saved["normalises"]))


def save_frozen(encoder_folder: Path, head: LinearHead, target: Path) -> None:
    """Writes the encoder and its head to `target`, with no pickle among them."""
    ENCODER.copy(encoder_folder, target)
    for folder in {path.parent for path in target.rglob("*.bin")}:
        state: dict[str, Tensor] = {}
        for path in matching(folder, TORCH_WEIGHTS):
            state |= torch.load(path, "cpu", weights_only=True) if path.suffix == ".bin" else {}
            path.unlink()
        save_tensors({name: value.contiguous().clone() for name, value in state.items()}, folder / "model.safetensors")
    save_file(
        {name: np.array(part, np.float32, order="C") for name, part in head._asdict().items()}, target / HEAD_FILE
    )
