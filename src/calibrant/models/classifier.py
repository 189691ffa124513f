"""A Hugging Face classifier that gives logits and embeddings in one pass."""

import inspect
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from calibrant.errors import InputError
from calibrant.models.devices import LOADING
from calibrant.models.first_only import can_keep_first_only, first_only
from calibrant.models.heads import HEADS
from calibrant.models.packing import PACKED_ATTENTION, Pack
from calibrant.models.recipe import SngpSettings
from calibrant.models.sngp import SngpHead
from calibrant.models.source import first_position
from calibrant.models.tokens import Encoded, encode

_PROBES = [("a short one",), ("the probe's second text is longer than a local attention window " * 8,), ("hi",)]


class Forward(NamedTuple):
    logits: Tensor
    # The last layer's first ([CLS]) state, and its mean over the tokens.
    first: Tensor
    mean: Tensor


def first_token(mask: Tensor) -> Tensor:
    """Where each text starts, whichever side was padded."""
    return mask.int().argmax(-1)


class Classifier(nn.Module):
    def __init__(self, model: Any, tokenizer: Any, max_length: int, sngp: SngpHead | None = None) -> None:
        super().__init__()
        self.model: Any = model
        self.tokenizer = tokenizer
        self.max_length = max_length
        self.sngp = sngp
        takes_types = "token_type_ids" in inspect.signature(model.base_model.forward).parameters
        self._uses_types = takes_types and getattr(model.config, "type_vocab_size", 0) > 1
        self.eval()
        self.packed = self._start_packing()
        self._shortens = self.packed and can_keep_first_only(model)

    @classmethod
    def pretrained(
        cls, folder: Path, labels: Sequence[str], max_length: int, seed: int, sngp: SngpSettings | None = None
    ) -> "Classifier":
        """The encoder in `folder` under a new, seeded head."""
        with LOADING:
            torch.default_generator.manual_seed(seed)
            model = AutoModelForSequenceClassification.from_pretrained(
                folder,
                dtype=torch.float32,
                id2label=dict(enumerate(labels)),
                label2id={name: i for i, name in enumerate(labels)},
                ignore_mismatched_sizes=True,
            )
            head = SngpHead(model.config.hidden_size, len(labels), sngp) if sngp else None
            return cls(model, AutoTokenizer.from_pretrained(folder), max_length, head)

    @classmethod
    def fine_tuned(cls, folder: Path, max_length: int) -> "Classifier":
        with LOADING:
            model, report = AutoModelForSequenceClassification.from_pretrained(
                folder, dtype=torch.float32, output_loading_info=True
            )
            if report["missing_keys"]:
                raise InputError(
                    f"{folder} has no weights for {min(report['missing_keys'])}, which would be random; "
                    "set finetune: true"
                )
            head = None
            if (folder / "sngp.json").exists():
                settings = SngpSettings(**json.loads((folder / "sngp.json").read_text()))
                head = SngpHead(model.config.hidden_size, model.config.num_labels, settings)
                head.load_state_dict(load_file(folder / "sngp.safetensors"))
            return cls(model, AutoTokenizer.from_pretrained(folder), max_length, head)

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        if self.sngp is not None:
            (folder / "sngp.json").write_text(json.dumps(asdict(self.sngp.settings)))
            save_file({k: v.contiguous() for k, v in self.sngp.state_dict().items()}, folder / "sngp.safetensors")

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def encode(self, examples: Sequence[tuple[str, ...]]) -> list[Encoded]:
        return encode(self.tokenizer, examples, self.max_length)

    def forward(self, texts: Sequence[Encoded]) -> Forward:
        """Fastest when `texts` are sorted by length."""
        result = self._packed(texts) if self.packed else self._padded(texts)
        return result if self.sngp is None else result._replace(logits=self.sngp(result.first))

    def logits(self, texts: Sequence[Encoded]) -> Tensor:
        """The logits of `forward`, with less work."""
        if not self._shortens:
            return self.forward(texts).logits
        first = self._first_states(texts)
        return HEADS[self.model.config.model_type](self.model, first, first) if self.sngp is None else self.sngp(first)

    def _first_states(self, texts: Sequence[Encoded]) -> Tensor:
        pack = Pack.of(texts, self.device)
        with first_only(self.model, pack.starts):
            return self._states(pack)

    def _packed(self, texts: Sequence[Encoded]) -> Forward:
        pack = Pack.of(texts, self.device)
        states = self._states(pack)
        first, mean = states[pack.starts], pack.mean(states)
        return Forward(HEADS[self.model.config.model_type](self.model, first, mean), first, mean)

    def _states(self, pack: Pack) -> Tensor:
        config = self.model.config
        states: Tensor = self.model.base_model(
            input_ids=pack.token_ids[None],
            position_ids=pack.positions[None] + first_position(config.model_type, config.pad_token_id),
            pack=pack,
            **({"token_type_ids": pack.type_ids[None]} if self._uses_types else self._no_types(pack)),
        ).last_hidden_state[0]
        return states

    def _no_types(self, pack: Pack) -> dict[str, Tensor]:
        # Left out, they would be cut from a buffer that is shorter than the pack.
        has_types = getattr(self.model.config, "type_vocab_size", 0) == 1
        return {"token_type_ids": torch.zeros_like(pack.type_ids)[None]} if has_types else {}

    def _padded(self, texts: Sequence[Encoded]) -> Forward:
        def pad(rows: list[Any], filler: int) -> Tensor:
            tensors = [torch.as_tensor(row, dtype=torch.long) for row in rows]
            padded = pad_sequence(tensors, True, filler, self.tokenizer.padding_side)
            return padded.to(self.device)

        mask = pad([[1] * len(text.ids) for text in texts], 0)
        output = self.model(
            input_ids=pad([text.ids for text in texts], self.tokenizer.pad_token_id or 0),
            attention_mask=mask,
            output_hidden_states=True,
            **({"token_type_ids": pad([text.type_ids for text in texts], 0)} if self._uses_types else {}),
        )
        states = output.hidden_states[-1]
        mean = (states.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return Forward(output.logits, states[torch.arange(len(texts)), first_token(mask)], mean)

    @torch.no_grad()
    def _start_packing(self) -> bool:
        """Packs only if this very model then gives what it gives padded."""
        config = self.model.config
        if config.model_type not in HEADS:
            return False
        probes = self.encode(_PROBES)
        expected = self._padded(probes)
        stock = config._attn_implementation
        self.model.set_attn_implementation(PACKED_ATTENTION)
        try:
            pairs = zip(self._packed(probes), expected, strict=True)
            agrees = all(torch.allclose(ours, theirs, rtol=1e-3, atol=1e-4) for ours, theirs in pairs)
        except (TypeError, RuntimeError, IndexError):
            agrees = False
        if not agrees:
            self.model.set_attn_implementation(stock)
        return agrees
