"""Batches for any architecture, through its stock forward pass. Each text gets what it would get alone."""

import inspect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from calibrant.models.tokens import Encoded

Position = Literal["first", "last", "mean"]


class Forward(NamedTuple):
    logits: Tensor
    # The last layer's state that the head reads ([CLS] in BERT), and its mean over the tokens.
    state: Tensor
    mean: Tensor

    def agrees_with(self, other: "Forward") -> bool:
        return all(torch.allclose(a, b, rtol=1e-3, atol=1e-4) for a, b in zip(self, other, strict=True))


def uses_types(model: Any, tokenizer: Any) -> bool:
    """Whether the tokenizer gives token types, and the model has a use for them."""
    takes = "token_type_ids" in inspect.signature(model.base_model.forward).parameters
    return takes and getattr(model.config, "type_vocab_size", 2) > 1 and "token_type_ids" in tokenizer("a")


def padded_inputs(texts: Sequence[Encoded], pad_id: int, with_types: bool, device: torch.device) -> dict[str, Tensor]:
    """A model's arguments. Padding goes on the right, where it moves no token's position."""

    def pad(rows: list[Any], filler: int) -> Tensor:
        return pad_sequence([torch.as_tensor(row, dtype=torch.long) for row in rows], True, filler).to(device)

    inputs = {
        "input_ids": pad([text.ids for text in texts], pad_id),
        "attention_mask": pad([[1] * len(text.ids) for text in texts], 0),
    }
    return inputs | ({"token_type_ids": pad([text.type_ids for text in texts], 0)} if with_types else {})


class StockForward:
    """Learns from `probes` which state the model's head reads, and whether padding changes its answers."""

    def __init__(self, model: Any, tokenizer: Any, probes: Sequence[Encoded], position: Position | None) -> None:
        self._model = model
        self._config = model.config.get_text_config()
        self._with_types = uses_types(model, tokenizer)
        self.position = position or self._position_read(probes[0])
        with torch.no_grad():
            self.pads = False
            self.unpadded = self(probes)
            self.pads = True
            try:
                self.pads = self(probes).agrees_with(self.unpadded)
            except (IndexError, RuntimeError, ValueError):
                self.pads = False

    def __call__(self, texts: Sequence[Encoded]) -> Forward:
        groups = defaultdict(list)
        for row, text in enumerate(texts):
            # An encoder-decoder refuses a batch whose texts differ in their number of end tokens.
            groups[self.pads or len(text.ids), int(self._ends(text).sum())].append(row)
        results = [self._batch([texts[row] for row in rows]) for rows in groups.values()]
        order = np.argsort(np.concatenate(list(groups.values()))).tolist()
        return results[0] if len(results) == 1 else Forward(*(torch.cat(p)[order] for p in zip(*results, strict=True)))

    def _batch(self, texts: Sequence[Encoded]) -> Forward:
        logits, states, mask = self._run(texts)
        # Funnel and Perceiver have no state for each token.
        mask = mask if mask.shape == states.shape[:2] else mask.new_ones(states.shape[:2])
        mean = (states.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        if self.position == "last":
            return Forward(logits, states[range(len(texts)), [self._last(text) for text in texts]], mean)
        return Forward(logits, states[:, 0] if self.position == "first" else mean, mean)

    def _run(self, texts: Sequence[Encoded]) -> tuple[Tensor, Tensor, Tensor]:
        outputs: list[Any] = []
        hook = self._model.base_model.register_forward_hook(lambda _, inputs, output: outputs.append(output))
        with hook, self._pad_id(texts) as pad_id:
            inputs = padded_inputs(texts, pad_id, self._with_types, self._model.device)
            logits = self._model(**inputs, return_dict=True).logits
        # Canine's head reads a state from before the last layer, which only its pooler gives out.
        canine = self._config.model_type == "canine"
        states = outputs[-1].pooler_output[:, None] if canine else outputs[-1].last_hidden_state
        return logits, states, inputs["attention_mask"]

    @contextmanager
    def _pad_id(self, texts: Sequence[Encoded]) -> Iterator[int]:
        """A decoder finds a text's end by the padding id. Without one, any id that ends no text will do."""
        own = getattr(self._config, "pad_token_id", None)
        if own is not None and own >= 0:
            yield own
            return
        taken = {int(text.ids[-1]) for text in texts}
        self._config.pad_token_id = spare = next(i for i in count() if i not in taken)
        try:
            yield spare
        finally:
            self._config.pad_token_id = own

    def _ends(self, text: Encoded) -> Any:
        end = getattr(self._config, "eos_token_id", None) if self._model.config.is_encoder_decoder else None
        return np.isin(text.ids, -1 if end is None else end)

    def _last(self, text: Encoded) -> int:
        ends = self._ends(text)
        candidates = ends if ends.any() else text.ids != getattr(self._config, "pad_token_id", None)
        return int((np.arange(len(candidates)) * candidates).argmax())

    def _position_read(self, probe: Encoded) -> Position:
        """The logits have a gradient only at the states that the head reads."""
        with torch.enable_grad():
            logits, states, _ = self._run([probe])
            (gradient,) = torch.autograd.grad(logits[0, 0], states, allow_unused=True)
        read = [] if gradient is None else gradient[0].any(-1).nonzero()[:, 0].tolist()
        return "mean" if len(read) > 1 else "last" if any(read) else "first"
