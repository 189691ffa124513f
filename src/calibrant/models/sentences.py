"""A frozen sentence encoder, which sentence-transformers runs."""

import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from calibrant.errors import InputError
from calibrant.models.batches import in_batches
from calibrant.models.cpu_layers import lay_out_weights
from calibrant.models.devices import LOADING, autocast
from calibrant.models.kinds import Columns, Example, Model, ModelRecord
from calibrant.models.loading import check_vocabulary, copy_into_memory
from calibrant.models.padding import padded_inputs, uses_types
from calibrant.models.sentence_files import PLAIN_SETTINGS, body_folder, has_own_processing
from calibrant.models.tokens import Encoded, encode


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
        mask = attention_mask[..., None].float()
        mask[:, : self._unpooled] = 0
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
        model = SentenceTransformer(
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
