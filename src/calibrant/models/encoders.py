"""Frozen sentence encoders, alone or under a linear head that calibrant fitted or took from SetFit."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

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
from calibrant.models.devices import LOADING, TorchModel, autocast
from calibrant.models.formats import ENCODER, Example, ModelRecord
from calibrant.models.padding import padded_inputs, uses_types
from calibrant.models.tokens import Tokens, tokenise


class LinearHead(NamedTuple):
    """logits = embeddings @ weight.T + bias, where the embeddings are first made of length 1 if `normalises`."""

    weight: Floats
    bias: Floats
    normalises: bool = False

    def columns(self, embeddings: Tensor) -> dict[str, Tensor]:
        embeddings = nn.functional.normalize(embeddings) if self.normalises else embeddings
        logits = nn.functional.linear(embeddings, embeddings.new_tensor(self.weight), embeddings.new_tensor(self.bias))
        return {"logits": logits, "embeddings": embeddings}


class SentenceEncoder(TorchModel):
    """The format `encoder`, and with a head `head` and `setfit`. Its embeddings are `SentenceTransformer.encode`'s.

    The record's `max_length` and `prefix` take the place of the encoder's own length and default prompt.
    """

    def __init__(self, folder: Path, record: ModelRecord, head: LinearHead | None = None) -> None:
        own_processing = record.embedding == "encode"
        stages = _load(folder, own_processing)
        super().__init__(stages[0].model, stages.tokenizer, record.max_length)
        # The SentenceTransformer: the transformer, its pooling, and any dense or normalising layers.
        self.stages, self.head, self._own_processing = stages, head, own_processing
        self.precision, self.embeddings_only = record.precision, record.kind == ENCODER.name
        self.prefix = record.prefix or stages.prompts.get(stages.default_prompt_name) or ""
        self.has_template = "message" in stages[0].modality_config
        # What every batch has besides its tokens, such as the prompt's length.
        self._shared = {name: value for name, value in self._preprocess(("a",)).items() if not torch.is_tensor(value)}
        pools_prompt = all(getattr(stage, "include_prompt", True) for stage in stages)
        self._unpooled = 0 if pools_prompt else self._shared.get("prompt_length", 0)
        self._with_types = uses_types(self.model, self.tokenizer)

    @classmethod
    def with_head(cls, folder: Path, record: ModelRecord) -> Self:
        """What `save_frozen` wrote."""
        saved = load((folder / HEAD_FILE).read_bytes())
        return cls(folder, record, LinearHead(saved["weight"], saved["bias"], bool(saved["normalises"])))

    def tokenise(self, examples: Sequence[Example]) -> list[Tokens]:
        if self._own_processing:
            return [self._tokenise_one(example) for example in examples]
        if self.stages[0].do_lower_case and not self.tokenizer.is_fast:
            lowered = [tuple(map(str.lower, example)) for example in examples]
            return tokenise(self.tokenizer, lowered, self.max_length, self.prefix.lower())
        return super().tokenise(examples)

    def forward(self, texts: Sequence[Tokens]) -> dict[str, Tensor]:
        # `SentenceTransformer.encode` may pad on the left, where a text's embedding would depend on its batch.
        pad_id = max(getattr(self.model.config, "pad_token_id", None) or 0, 0)
        inputs = padded_inputs(texts, pad_id, self._with_types, self.device)
        # Only the transformer runs in the record's precision.
        with autocast(self.device, self.precision):
            features = self.stages[0](self._shared | inputs)
        return self._pooled(features, inputs["attention_mask"])

    def forward_inputs(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return self._pooled(self.stages[0](self._shared | inputs), torch.ones_like(inputs["input_ids"]))

    def _pooled(self, features: dict[str, Any], attention_mask: Tensor) -> dict[str, Tensor]:
        states = features["token_embeddings"].float()
        features = features | {"token_embeddings": states, "attention_mask": attention_mask}
        for stage in list(self.stages)[1:]:
            features = stage(features)
        embeddings = features["sentence_embedding"][:, : self.stages.truncate_dim]
        columns = self.head.columns(embeddings) if self.head else {"embeddings": embeddings}
        mask = (attention_mask * (attention_mask.cumsum(1) > self._unpooled))[..., None].float()
        return columns | {"mean_embeddings": (states * mask).sum(1) / mask.sum(1).clamp(min=1)}

    def _tokenise_one(self, example: Example) -> Tokens:
        found = self._preprocess(example)
        if not (real := found.get("attention_mask", torch.ones_like(found["input_ids"])).bool()).any():
            return tokenise(self.tokenizer, [example], self.max_length)[0]
        ids = found["input_ids"][real].numpy()
        types = found["token_type_ids"][real].numpy() if "token_type_ids" in found else np.zeros_like(ids)
        return Tokens(ids, types, len(ids) >= self.max_length)

    def _preprocess(self, example: Example) -> Any:
        limit = {"max_length": self.max_length, "truncation": True}
        return self.stages.preprocess(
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
