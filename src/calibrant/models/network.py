"""A transformers classifier that gives logits and embeddings in one pass, for training and for inference."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from calibrant.models.checkpoints.folders import SNGP_SETTINGS, SNGP_WEIGHTS, matching, read_json
from calibrant.models.checkpoints.loading import last_layer, load_for_training, load_tokenizer, load_trained
from calibrant.models.checkpoints.source import first_position
from calibrant.models.devices import LOADING, autocast, in_batches, in_float32
from calibrant.models.fast.cpu_layers import lay_out_weights
from calibrant.models.fast.packing import HEADS, PACKED_ATTENTION, Pack
from calibrant.models.fast.shortcuts import can_keep_first_only, first_only
from calibrant.models.formats import Columns, Example, Model, ModelRecord
from calibrant.models.padding import Forward, Position, StockForward
from calibrant.models.recipe import Embedding, Precision, SngpSettings
from calibrant.models.sngp import SngpHead
from calibrant.models.tokens import Encoded, describe_tokens, encode

_PROBES = [("this is a short one",), ("the probe's second text is longer than a local attention window " * 8,), ("hi",)]


class TransformerNetwork(nn.Module):
    """Any sequence classifier of transformers. It is packed where its family allows, and padded otherwise."""

    def __init__(
        self, model: Any, tokenizer: Any, max_length: int, sngp: SngpHead | None = None, embedding: Embedding = "head"
    ) -> None:
        super().__init__()
        self.model: Any = model
        self.tokenizer = tokenizer
        self.max_length = max_length
        self.sngp = sngp
        self.prefix = ""
        self.eval()
        last_layer(model)[1].register_forward_hook(_float32_logits)
        probes = self.encode(_PROBES)
        self._stock = StockForward(model, tokenizer, probes, "first" if embedding == "first" else None)
        self.packed = self._start_packing(probes)
        self._shortens = self.packed and can_keep_first_only(model)

    @classmethod
    def pretrained(
        cls, folder: Path, labels: Sequence[str], max_length: int, seed: int, sngp: SngpSettings | None = None
    ) -> "TransformerNetwork":
        """The model in `folder` under a seeded head for `labels`."""
        with LOADING:
            torch.default_generator.manual_seed(seed)
            model = load_for_training(folder, labels)
            head = SngpHead(model.config.get_text_config().hidden_size, len(labels), sngp) if sngp else None
            return cls(model, load_tokenizer(folder, model), max_length, head)

    @classmethod
    def fine_tuned(cls, folder: Path, max_length: int, embedding: Embedding = "head") -> "TransformerNetwork":
        """The classifier in `folder`, as it is."""
        with LOADING:
            model, head = load_trained(folder), None
            if matching(folder, [SNGP_SETTINGS, SNGP_WEIGHTS]):
                settings = SngpSettings(**read_json(folder / SNGP_SETTINGS))
                head = SngpHead(model.config.get_text_config().hidden_size, model.config.num_labels, settings)
                head.load_state_dict(load_file(folder / SNGP_WEIGHTS))
            return cls(model, load_tokenizer(folder, model), max_length, head, embedding)

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        if self.sngp is not None:
            (folder / SNGP_SETTINGS).write_text(json.dumps(asdict(self.sngp.settings)))
            save_file({k: v.contiguous() for k, v in self.sngp.state_dict().items()}, folder / SNGP_WEIGHTS)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def position(self) -> Position:
        """Which of a text's states is its embedding."""
        return self._stock.position

    def encode(self, examples: Sequence[tuple[str, ...]]) -> list[Encoded]:
        return encode(self.tokenizer, examples, self.max_length, self.prefix)

    def forward(self, texts: Sequence[Encoded]) -> Forward:
        """Fastest when `texts` are sorted by length. A lone logit z comes as (0, z)."""
        result = self._packed(Pack.of(texts, self.device)) if self.packed else self._stock(texts)
        logits = result.logits if self.sngp is None else self.sngp(result.state)
        return result._replace(logits=nn.functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits)

    def logits(self, texts: Sequence[Encoded]) -> Tensor:
        """The logits of `forward` for training, with less work."""
        if not self._shortens:
            return self.forward(texts).logits
        pack = Pack.of(texts, self.device)
        with first_only(self.model, pack.starts):
            first = self._states(pack)
        return self._head(first, first) if self.sngp is None else self.sngp(first)

    def _packed(self, pack: Pack) -> Forward:
        states = self._states(pack)
        first, mean = states[pack.starts], pack.mean(states)
        return Forward(self._head(first, mean), mean if self._stock.position == "mean" else first, mean)

    def _head(self, first: Tensor, mean: Tensor) -> Tensor:
        with in_float32(first.device):
            return HEADS[self.model.config.model_type](self.model, first.float(), mean.float())

    def _states(self, pack: Pack) -> Tensor:
        config = self.model.config
        # Left out, the types would be cut from a buffer that is shorter than the pack.
        types = getattr(config, "type_vocab_size", 0)
        states: Tensor = self.model.base_model(
            input_ids=pack.token_ids[None],
            position_ids=pack.positions[None] + first_position(config.model_type, config.pad_token_id),
            pack=pack,
            **({"token_type_ids": pack.type_ids.clamp(max=types - 1)[None]} if types else {}),
        ).last_hidden_state[0]
        return states

    @torch.no_grad()
    def _start_packing(self, probes: list[Encoded]) -> bool:
        """Packs only if this very model then gives what it gives for each text alone, in a CPU's form and a GPU's."""
        config = self.model.config
        if config.model_type not in HEADS:
            return False
        stock = config._attn_implementation
        self.model.set_attn_implementation(PACKED_ATTENTION)
        try:
            packs = (Pack.of(probes, self.device, at_once) for at_once in (False, True))
            agrees = all(self._packed(pack).agrees_with(self._stock.unpadded) for pack in packs)
        except (TypeError, RuntimeError, IndexError):
            agrees = False
        if not agrees:
            self.model.set_attn_implementation(stock)
        return agrees


def _float32_logits(layer: Any, inputs: tuple[Tensor, ...], logits: Tensor) -> Tensor:
    """In 16 bits, logits come in steps of 0.03 or more, which a threshold on another device would not find."""
    if logits.dtype == torch.float32:
        return logits
    with in_float32(logits.device):
        return nn.functional.linear(inputs[0].float(), layer.weight, layer.bias)


@dataclass(frozen=True)
class LoadedNetwork(Model):
    """The formats `fine_tuned` and `ready`."""

    network: TransformerNetwork
    precision: Precision

    @classmethod
    def load(cls, folder: Path, record: ModelRecord, device: str) -> "LoadedNetwork":
        network = TransformerNetwork.fine_tuned(folder, record.max_length, record.embedding)
        network.prefix = record.prefix
        lay_out_weights(network.to(device).model.base_model, record.precision)
        return cls(network, record.precision)

    def chunks(self, examples: Sequence[Example], on_rows: Callable[[int], None]) -> Iterator[Columns]:
        return infer(self.network, examples, self.precision, on_rows)


def infer(
    network: TransformerNetwork,
    examples: Sequence[Example],
    precision: Precision = "float32",
    on_rows: Callable[[int], None] = lambda rows: None,
) -> Iterator[Columns]:
    """Yields the outputs of consecutive chunks of rows."""

    def forward(batch: list[Encoded]) -> dict[str, Tensor]:
        with autocast(network.device, precision):
            return dict(zip(("logits", "embeddings", "mean_embeddings"), network(batch), strict=True))

    describe = partial(describe_tokens, network.tokenizer, network.max_length, bool(network.prefix))
    return in_batches(examples, network.eval().encode, forward, network.device, on_rows, describe)
