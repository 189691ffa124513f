"""Frozen sentence encoders, alone or under a linear head that calibrant fitted or took from SetFit."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.numpy import load, save_file
from safetensors.torch import save_file as save_tensors
from torch import Tensor, nn

from calibrant.arrays import Floats
from calibrant.errors import InputError
from calibrant.models.checkpoints.encoder_folders import HEAD_FILE, PLAIN_SETTINGS, body_folder, has_own_processing
from calibrant.models.checkpoints.folders import TORCH_WEIGHTS, matching
from calibrant.models.checkpoints.loading import check_vocabulary, copy_into_memory
from calibrant.models.devices import LOADING, autocast, in_batches
from calibrant.models.fast.cpu_layers import lay_out_weights
from calibrant.models.formats import ENCODER, Columns, Example, Model, ModelRecord
from calibrant.models.padding import padded_inputs, uses_types
from calibrant.models.tokens import Encoded, describe_tokens, encode


class SentenceEncoder(nn.Module, Model):
    """The format `encoder`. Its embeddings are those of `SentenceTransformer.encode`.

    The record's `max_length` and `prefix` take the place of the encoder's own length and default prompt.
    """

    def __init__(self, folder: Path, record: ModelRecord) -> None:
        super().__init__()
        self.max_length, self.precision = record.max_length, record.precision
        self._own_processing = record.embedding == "encode"
        self.model = model = _load(folder, self._own_processing)
        self.tokenizer = model.tokenizer
        self.prefix = record.prefix or model.prompts.get(model.default_prompt_name) or ""
        self.has_template = "message" in model[0].modality_config
        self.adds_tokens = bool(self.prefix) or self.has_template
        # What every batch has besides its tokens, such as the prompt's length.
        self._shared = {name: value for name, value in self._preprocess(("a",)).items() if not torch.is_tensor(value)}
        pools_prompt = all(getattr(module, "include_prompt", True) for module in model)
        self._unpooled = 0 if pools_prompt else self._shared.get("prompt_length", 0)
        self._with_types = uses_types(self.body, self.tokenizer)
        self.eval()

    @classmethod
    def load(cls, folder: Path, record: ModelRecord, device: str) -> "SentenceEncoder":
        """The encoder of `record`, ready to run on `device`."""
        encoder = cls(folder, record).to(device)
        lay_out_weights(encoder.body, record.precision)
        return encoder

    @property
    def body(self) -> Any:
        """The transformers model."""
        return self.model[0].model

    def chunks(self, examples: Sequence[Example], on_rows: Callable[[int], None]) -> Iterator[Columns]:
        return in_batches(
            examples, self.encode, lambda batch: {"embeddings": self(batch)[0]}, self.body.device, on_rows
        )

    def encode(self, examples: Sequence[Example]) -> list[Encoded]:
        """Token ids, with the prefix."""
        if self._own_processing:
            return [self._encode_one(example) for example in examples]
        if self.model[0].do_lower_case and not self.tokenizer.is_fast:
            lowered = [tuple(map(str.lower, example)) for example in examples]
            return encode(self.tokenizer, lowered, self.max_length, self.prefix.lower())
        return encode(self.tokenizer, examples, self.max_length, self.prefix)

    def forward(self, texts: Sequence[Encoded]) -> tuple[Tensor, Tensor]:
        """One batch's embeddings, and its states' means. Only the transformer runs in the record's precision."""
        # `SentenceTransformer.encode` may pad on the left, where a text's embedding would depend on its batch.
        pad_id = max(getattr(self.body.config, "pad_token_id", None) or 0, 0)
        inputs = padded_inputs(texts, pad_id, self._with_types, self.body.device)
        with autocast(self.body.device, self.precision):
            features = self.transform(inputs)
        return self.pool(features, inputs["attention_mask"])

    def transform(self, inputs: dict[str, Tensor]) -> Any:
        return self.model[0](self._shared | inputs)

    def pool(self, features: dict[str, Any], attention_mask: Tensor) -> tuple[Tensor, Tensor]:
        """What `forward` gives, from what `transform` gave."""
        states = features["token_embeddings"].float()
        features = features | {"token_embeddings": states, "attention_mask": attention_mask}
        for module in list(self.model)[1:]:
            features = module(features)
        mask = (attention_mask * (attention_mask.cumsum(1) > self._unpooled))[..., None].float()
        mean = (states * mask).sum(1) / mask.sum(1).clamp(min=1)
        return features["sentence_embedding"][:, : self.model.truncate_dim], mean

    def _encode_one(self, example: Example) -> Encoded:
        found = self._preprocess(example)
        if not (real := found.get("attention_mask", torch.ones_like(found["input_ids"])).bool()).any():
            return encode(self.tokenizer, [example], self.max_length)[0]
        ids = found["input_ids"][real].numpy()
        types = found["token_type_ids"][real].numpy() if "token_type_ids" in found else np.zeros_like(ids)
        return Encoded(ids, types, len(ids) >= self.max_length)

    def _preprocess(self, example: Example) -> Any:
        limit = {"max_length": self.max_length, "truncation": True}
        return self.model.preprocess(
            [example if len(example) > 1 else example[0]],
            prompt=self.prefix,
            processing_kwargs={"text": limit, "common": limit, "chat_template": limit},
        )


def _load(folder: Path, own_processing: bool) -> Any:
    # It takes seconds to import, which no other format should pay.
    from sentence_transformers import SentenceTransformer

    logging.getLogger("sentence_transformers").setLevel(logging.ERROR)
    body, float32 = body_folder(folder), {"dtype": torch.float32}
    with LOADING:
        model: Any = SentenceTransformer(
            str(folder), device="cpu", local_files_only=True, trust_remote_code=False, model_kwargs=float32
        )
        if not own_processing and has_own_processing(folder):
            # This record was calibrated without those settings, and its thresholds hold only without them.
            safe = {"trust_remote_code": False}
            options = {"model_kwargs": float32 | safe, "config_kwargs": dict(safe), "processor_kwargs": dict(safe)}
            model[0] = type(model[0])(str(body), do_lower_case=model[0].do_lower_case, **options, **PLAIN_SETTINGS)
            for module in list(model)[1:]:
                module.module_input_name = module.module_output_name = "sentence_embedding"
        # sentence-transformers leaves missing weights random, and does not say which they are.
        transformer = model[0].model
        report = transformer.from_pretrained(body, config=transformer.config, output_loading_info=True)[1]
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
        raise InputError(f"{folder} has no weights for {missing[0]}, which would be random; save the encoder again")
    tokenizer = model.tokenizer
    check_vocabulary(body, tokenizer, transformer)
    # It asks for a padding token even for one text.
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token or tokenizer.unk_token
    copy_into_memory(model)
    return model


class LinearHead(NamedTuple):
    """logits = embeddings @ weight.T + bias, where the embeddings are first made of length 1 if `normalises`."""

    weight: Floats
    bias: Floats
    normalises: bool = False


@dataclass(frozen=True)
class EncoderWithHead(Model):
    """The formats `head` and `setfit`."""

    encoder: SentenceEncoder
    head: LinearHead

    @classmethod
    def load(cls, folder: Path, record: ModelRecord, device: str) -> "EncoderWithHead":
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
