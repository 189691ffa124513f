"""Batches without padding.

A batch is one long row of real tokens. Only attention needs to know where a text ends, and
transformers lets us supply that function; every other layer is the stock one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from calibrant.models.tokens import Tokens

PACKED_ATTENTION = "calibrant_packed"


class Pack:
    """The tokens of `texts`, one after another."""

    def __init__(self, texts: Sequence[Tokens], device: torch.device) -> None:
        def tensor(values: Any) -> Tensor:
            return torch.as_tensor(values, dtype=torch.long, device=device)

        lengths = np.array([len(text.ids) for text in texts])
        starts, offsets = np.cumsum(lengths) - lengths, np.arange(lengths.max())
        is_real = offsets < lengths[:, None]
        self.token_ids = tensor(np.concatenate([text.ids for text in texts]))
        self.type_ids = tensor(np.concatenate([text.type_ids for text in texts]))
        self.starts, self.lengths = tensor(starts), tensor(lengths)
        # For each token, the index of its text and its position there.
        self.owners, self.positions = map(tensor, is_real.nonzero())
        # For each text and position, the index of its token. Past a text's end it is any valid one.
        self.grid = tensor((starts[:, None] + offsets).clip(max=lengths.sum() - 1))
        self._is_real = tensor(is_real).bool()

    def mask(self, window: int | None) -> Tensor:
        """Which tokens of `grid` see each other, if none sees further than `window`."""
        keys = self._is_real[:, None, None, :]
        if window is None:
            return keys
        offsets = torch.arange(self.grid.shape[1], device=self.grid.device)
        is_near = (offsets[:, None] - offsets).abs() < window
        # A filler attends to something, or its softmax would be NaN.
        return keys & (is_near | ~self._is_real[:, None, :, None])

    def mean(self, states: Tensor) -> Tensor:
        sums = states.new_zeros(len(self.lengths), states.shape[1], dtype=torch.float32)
        return sums.index_add(0, self.owners, states.float()) / self.lengths[:, None]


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
    rows = pack.grid.flatten()
    q, k, v = (
        part[0].transpose(0, 1).index_select(0, rows).unflatten(0, pack.grid.shape).transpose(1, 2)
        for part in (query, key, value)
    )
    attended = scaled_dot_product_attention(q, k, v, pack.mask(sliding_window), dropout_p=dropout, scale=scaling)
    return attended.transpose(1, 2)[pack.owners, pack.positions][None], None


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
