"""Padded batches, for models that cannot be packed."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from calibrant.models.tokens import Encoded


def uses_types(model: Any) -> bool:
    """Whether the model tells the two texts of a pair apart by token types."""
    takes_types = "token_type_ids" in inspect.signature(model.base_model.forward).parameters
    return takes_types and getattr(model.config, "type_vocab_size", 0) > 1


def padded_inputs(model: Any, texts: Sequence[Encoded], pad_id: int) -> dict[str, Tensor]:
    """Arguments for `model`. Padding goes on the right, where it moves no token's position."""

    def pad(rows: list[Any], filler: int) -> Tensor:
        return pad_sequence([torch.as_tensor(row, dtype=torch.long) for row in rows], True, filler).to(model.device)

    inputs = {
        "input_ids": pad([text.ids for text in texts], pad_id),
        "attention_mask": pad([[1] * len(text.ids) for text in texts], 0),
    }
    return inputs | ({"token_type_ids": pad([text.type_ids for text in texts], 0)} if uses_types(model) else {})
