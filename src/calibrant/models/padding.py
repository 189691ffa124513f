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

from calibrant.models.recipe import Embedding
from calibrant.models.tokens import Tokens


class BatchOutputs(NamedTuple):
    logits: Tensor
    # The last layer's state that the head reads ([CLS] in BERT), and its mean over the tokens.
    embeddings: Tensor
    mean_embeddings: Tensor

    def agrees_with(self, other: "BatchOutputs") -> bool:
        return all(torch.allclose(a, b, rtol=1e-3, atol=1e-4) for a, b in zip(self, other, strict=True))


def uses_types(model: Any, tokenizer: Any) -> bool:
    """Whether the tokenizer gives token types, and the model has a use for them."""
    takes = "token_type_ids" in inspect.signature(model.base_model.forward).parameters
    return takes and getattr(model.config, "type_vocab_size", 2) > 1 and "token_type_ids" in tokenizer("a")


def padded_inputs(texts: Sequence[Tokens], pad_id: int, with_types: bool, device: torch.device) -> dict[str, Tensor]:
    """A model's arguments. Padding goes on the right, where it moves no token's position."""

    def pad(rows: list[Any], filler: int) -> Tensor:
        return pad_sequence([torch.as_tensor(row, dtype=torch.long) for row in rows], True, filler).to(device)

    inputs = {
        "input_ids": pad([text.ids for text in texts], pad_id),
        "attention_mask": pad([[1] * len(text.ids) for text in texts], 0),
    }
    return inputs | ({"token_type_ids": pad([text.type_ids for text in texts], 0)} if with_types else {})


class PaddedForward:
    """Learns from `probes` which state the model's head reads, and whether padding changes its answers."""

    def __init__(self, model: Any, tokenizer: Any, probes: Sequence[Tokens], embedding: Embedding) -> None:
        self._model, self._config = model, model.config.get_text_config()
        self._with_types = uses_types(model, tokenizer)
        self.position = "first" if embedding == "first" else self._position_read(probes[0])
        with torch.no_grad():
            self._pads = False
            self.unpadded = self(probes)
            self._pads = True
            try:
                self._pads = self(probes).agrees_with(self.unpadded)
            except (IndexError, RuntimeError, ValueError):
                self._pads = False

    def __call__(self, texts: Sequence[Tokens]) -> BatchOutputs:
        groups, results = defaultdict(list), []
        for row, text in enumerate(texts):
            # An encoder-decoder refuses a batch whose texts differ in their number of end tokens.
            groups[self._pads or len(text.ids), int(self._is_end(torch.as_tensor(text.ids)).sum())].append(row)
        for rows in groups.values():
            with self._inputs([texts[row] for row in rows]) as inputs:
                results.append(self.run(inputs))
        order = np.argsort(np.concatenate(list(groups.values()))).tolist()
        return BatchOutputs(*(torch.cat(parts)[order] for parts in zip(*results, strict=True)))

    def run(self, inputs: dict[str, Tensor]) -> BatchOutputs:
        logits, states = self._logits_and_states(inputs)
        mask = inputs.get("attention_mask")
        # Funnel and Perceiver have no state for each token.
        if mask is None or mask.shape != states.shape[:2]:
            mean = states.float().mean(1)
        else:
            mean = (states.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        if self.position == "last":
            return BatchOutputs(logits, states[torch.arange(len(states)), self._last(inputs["input_ids"])], mean)
        return BatchOutputs(logits, states[:, 0] if self.position == "first" else mean, mean)

    def _logits_and_states(self, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        outputs: list[Any] = []
        with self._model.base_model.register_forward_hook(lambda _, inputs, output: outputs.append(output)):
            logits = self._model(**inputs, return_dict=True).logits
        # Canine's head reads a state from before the last layer, which only its pooler gives out.
        canine = self._config.model_type == "canine"
        return logits, outputs[-1].pooler_output[:, None] if canine else outputs[-1].last_hidden_state

    @contextmanager
    def _inputs(self, texts: Sequence[Tokens]) -> Iterator[dict[str, Tensor]]:
        """A decoder finds a text's end by the padding id. One without it is lent an id that ends no text."""
        own, taken = getattr(self._config, "pad_token_id", None), {int(text.ids[-1]) for text in texts}
        if own is None or own < 0:
            self._config.pad_token_id = next(i for i in count() if i not in taken)
        try:
            yield padded_inputs(texts, self._config.pad_token_id, self._with_types, self._model.device)
        finally:
            self._config.pad_token_id = own

    def _is_end(self, ids: Tensor) -> Tensor:
        end = getattr(self._config, "eos_token_id", None) if self._model.config.is_encoder_decoder else None
        return (ids[..., None] == ids.new_tensor(-1 if end is None else end)).any(-1)

    def _last(self, ids: Tensor) -> Tensor:
        """An encoder-decoder's head reads the last end token, and a decoder's the last that is not padding."""
        ends, padding = self._is_end(ids), getattr(self._config, "pad_token_id", None)
        candidates = ends | (~ends.any(1, keepdim=True) & (ids != (-1 if padding is None else padding)))
        return (torch.arange(ids.shape[1], device=ids.device) * candidates).argmax(1)

    def _position_read(self, probe: Tokens) -> Literal["first", "last", "mean"]:
        """The logits have a gradient only at the states that the head reads."""
        with torch.enable_grad(), self._inputs([probe]) as inputs:
            logits, states = self._logits_and_states(inputs)
            (gradient,) = torch.autograd.grad(logits[0, 0], states, allow_unused=True)
        read = [] if gradient is None else gradient[0].any(-1).nonzero()[:, 0].tolist()
        return "mean" if len(read) > 1 else "last" if any(read) else "first"
