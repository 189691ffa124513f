"""Batches without padding.

A batch is one long row of real tokens. Only attention needs to know where a text ends, and
transformers lets us supply that function; every other layer is the stock one. On a GPU, a batch with little
padding keeps it, because attention then reads the row in place, where a packed one is copied four times a layer.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from calibrant.arrays import Integers
from calibrant.models.tokens import Tokens

PACKED_ATTENTION = "calibrant_packed"
# The padding that is worth those copies on a GPU: in tokens, and as a share of the batch. Both are estimates.
_LEAST_PADDING = 2048
_LEAST_SHARE = 0.2


def packing_pays(lengths: Integers, device: torch.device) -> bool:
    padded = len(lengths) * lengths.max()
    return device.type == "cpu" or bool(padded - lengths.sum() >= max(_LEAST_PADDING, _LEAST_SHARE * padded))


class Pack:
    """The tokens of `texts`, one after another. Unless it `is_tight`, fillers make each as long as the longest."""

    def __init__(self, texts: Sequence[Tokens], device: torch.device) -> None:
        def tensor(values: Any) -> Tensor:
            return torch.as_tensor(values, dtype=torch.long, device=device)

        lengths = np.array([len(text.ids) for text in texts])
        starts, offsets = np.cumsum(lengths) - lengths, np.arange(lengths.max())
        is_real = offsets < lengths[:, None]
        # For each text and position, the index of its token. Past a text's end it is any valid one.
        grid = (starts[:, None] + offsets).clip(max=lengths.sum() - 1)
        self.is_tight = packing_pays(lengths, device)
        in_row = is_real if self.is_tight else np.ones_like(is_real)
        self.token_ids = tensor(np.concatenate([text.ids for text in texts])[grid[in_row]])
        self.type_ids = tensor(np.concatenate([text.type_ids for text in texts])[grid[in_row]])
        # For each token of the row, the index of its text and its position there.
        owners, positions = in_row.nonzero()
        self._owners, self.positions = tensor(owners), tensor(positions)
        self.starts, self.lengths = tensor(np.flatnonzero(positions == 0)), tensor(lengths)
        self._grid, self._is_real = tensor(grid), tensor(is_real).bool()

    def on_grid(self, row: Tensor) -> Tensor:
        """From (tokens, ...) to (texts, longest, ...)."""
        padded = row.index_select(0, self._grid.flatten()) if self.is_tight else row
        return torch.unflatten(padded, 0, self._grid.shape)

    def in_row(self, grid: Tensor) -> Tensor:
        return grid[self._owners, self.positions] if self.is_tight else grid.flatten(0, 1)

    def mask(self, window: int | None) -> Tensor:
        """Which tokens of the grid see each other, if none sees further than `window`."""
        keys = self._is_real[:, None, None, :]
        if window is None:
            return keys
        offsets = torch.arange(self._grid.shape[1], device=self._grid.device)
        is_near = (offsets[:, None] - offsets).abs() < window
        # A filler attends to something, or its softmax would be NaN.
        return keys & (is_near | ~self._is_real[:, None, :, None])

    def mean(self, states: Tensor) -> Tensor:
        if not self.is_tight:
            return (self.on_grid(states.float()) * self._is_real[..., None]).sum(1) / self.lengths[:, None]
        sums = states.new_zeros(len(self.lengths), states.shape[1], dtype=torch.float32)
        return sums.index_add(0, self._owners, states.float()) / self.lengths[:, None]


def _packed_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    pack: Pack,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes (1, heads, tokens, width), and attends within each text on the pack's padded grid."""
    q, k, v = (pack.on_grid(part[0].transpose(0, 1)).transpose(1, 2) for part in (query, key, value))
    attended = scaled_dot_product_attention(q, k, v, pack.mask(sliding_window), dropout_p=dropout, scale=scaling)
    return pack.in_row(attended.transpose(1, 2))[None], None


AttentionInterface.register(PACKED_ATTENTION, _packed_attention)


# Each packable family's own head, applied by hand: the stock forward pass would see one text per pack.
def _bert(model: Any, first: Tensor, mean: Tensor) -> Any:
    return model.classifier(model.dropout(model.bert.pooler(first[:, None])))


def _roberta(model: Any, first: Tensor, mean: Tensor) -> Any:
    return model.classifier(first[:, None])


def _distilbert(model: Any, first: Tensor, mean: Tensor) -> Any:
    return model.classifier(model.dropout(torch.relu(model.pre_classifier(first))))


def _modernbert(model: Any, first: Tensor, mean: Tensor) -> Any:
    return model.classifier(model.drop(model.head(mean if model.config.classifier_pooling == "mean" else first)))


PACKED_HEADS: dict[str, Callable[[Any, Tensor, Tensor], Tensor]] = {
    "bert": _bert,
    "camembert": _roberta,
    "distilbert": _distilbert,
    "electra": _roberta,
    "modernbert": _modernbert,
    "roberta": _roberta,
    "xlm-roberta": _roberta,
}
