"""A transformers classifier that gives logits and embeddings in one pass, for training and for inference."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load_file, save_model
from torch import Tensor, nn

from calibrant.models.checkpoints.folders import SNGP_SETTINGS, SNGP_WEIGHTS, matching, read_json
from calibrant.models.checkpoints.loading import last_layer, load_for_training, load_tokenizer, load_trained
from calibrant.models.checkpoints.source import first_position
from calibrant.models.devices import LOADING, TorchModel, autocast
from calibrant.models.fast.packing import PACKED_ATTENTION, PACKED_HEADS, Pack
from calibrant.models.formats import ModelRecord
from calibrant.models.padding import BatchOutputs, PaddedForward
from calibrant.models.recipe import Embedding, SngpSettings
from calibrant.models.sngp import SngpHead
from calibrant.models.tokens import Tokens

_PROBES = [("this is a short one",), ("the probe's second text is longer than a local attention window " * 8,), ("hi",)]


class TransformerNetwork(TorchModel):
    """The format `ready`: any sequence classifier. It is packed where its family allows, and padded otherwise."""

    def __init__(
        self, model: Any, tokenizer: Any, max_length: int, sngp: SngpHead | None = None, embedding: Embedding = "head"
    ) -> None:
        super().__init__(model, tokenizer, max_length)
        self.sngp = sngp
        self.eval()
        last_layer(model)[1].register_forward_hook(_float32_logits)
        probes = self.tokenise(_PROBES)
        self._padded = PaddedForward(model, tokenizer, probes, embedding)
        self.packed = self._start_packing(probes)

    @classmethod
    def pretrained(
        cls, folder: Path, labels: Sequence[str], max_length: int, seed: int, sngp: SngpSettings | None = None
    ) -> Self:
        """The model in `folder` under a seeded head for `labels`."""
        with LOADING:
            torch.default_generator.manual_seed(seed)
            model = load_for_training(folder, labels)
            head = SngpHead(model.config.get_text_config().hidden_size, len(labels), sngp) if sngp else None
            return cls(model, load_tokenizer(folder, model), max_length, head)

    @classmethod
    def load(cls, folder: Path, record: ModelRecord) -> Self:
        """The classifier in `folder`, as it is."""
        with LOADING:
            model, head = load_trained(folder), None
            if matching(folder, [SNGP_SETTINGS, SNGP_WEIGHTS]):
                settings = SngpSettings(**read_json(folder / SNGP_SETTINGS))
                head = SngpHead(model.config.get_text_config().hidden_size, model.config.num_labels, settings)
                head.load_state_dict(load_file(folder / SNGP_WEIGHTS))
            network = cls(model, load_tokenizer(folder, model), record.max_length, head, record.embedding)
        network.prefix, network.precision = record.prefix, record.precision
        return network

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        if self.sngp is not None:
            (folder / SNGP_SETTINGS).write_text(json.dumps(asdict(self.sngp.settings)))
            save_model(self.sngp, str(folder / SNGP_WEIGHTS))

    def forward(self, texts: Sequence[Tokens]) -> dict[str, Tensor]:
        with autocast(self.device, self.precision):
            return self._columns(self._packed(texts) if self.packed else self._padded(texts))

    def forward_inputs(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return self._columns(self._padded.run(inputs))

    def _columns(self, outputs: BatchOutputs) -> dict[str, Tensor]:
        """A lone logit z comes as (0, z)."""
        logits = outputs.logits if self.sngp is None else self.sngp(outputs.embeddings)
        return outputs._asdict() | {"logits": nn.functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits}

    def _packed(self, texts: Sequence[Tokens]) -> BatchOutputs:
        pack, config = Pack(texts, self.device), self.model.config
        # Left out, the types would be cut from a buffer that is shorter than the pack.
        types = getattr(config, "type_vocab_size", 0)
        states = self.model.base_model(
            input_ids=pack.token_ids[None],
            position_ids=pack.positions[None] + first_position(config.model_type, config.pad_token_id),
            pack=pack,
            **({"token_type_ids": pack.type_ids.clamp(max=types - 1)[None]} if types else {}),
        ).last_hidden_state[0]
        first, mean = states[pack.starts], pack.mean(states)
        with autocast(self.device, "float32"):
            logits = PACKED_HEADS[config.model_type](self.model, first.float(), mean)
        return BatchOutputs(logits, mean if self._padded.position == "mean" else first, mean)

    @torch.no_grad()
    def _start_packing(self, probes: list[Tokens]) -> bool:
        """Packs only if this very model then gives what it gives for each text alone."""
        if self.model.config.model_type not in PACKED_HEADS:
            return False
        stock = self.model.config._attn_implementation
        self.model.set_attn_implementation(PACKED_ATTENTION)
        with suppress(TypeError, RuntimeError, IndexError):
            if self._packed(probes).agrees_with(self._padded.unpadded):
                return True
        self.model.set_attn_implementation(stock)
        return False


def _float32_logits(layer: Any, inputs: tuple[Tensor, ...], logits: Tensor) -> Tensor:
    """In 16 bits, logits come in steps of 0.03 or more, which a threshold on another device would not find."""
    if logits.dtype == torch.float32:
        return logits
    with autocast(logits.device, "float32"):
        return nn.functional.linear(inputs[0].float(), layer.weight, layer.bias)
