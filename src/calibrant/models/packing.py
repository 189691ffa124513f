"""Batches without padding.

A batch is one long row of real tokens. Only attention needs to know where a text ends, and
transformers lets us supply that function; every other layer is the stock one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from calibrant.models.tokens import Encoded

PACKED_ATTENTION = "calibrant_packed"


@dataclass(frozen=True)
class Pack:
    token_ids: Tensor
    type_ids: Tensor
    positions: Tensor
    # For each token, the index of its text.
    owners: Tensor
    starts: Tensor
    lengths: Tensor
    # (length, count) for each run of equally long texts.
    runs: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, texts: Sequence[Encoded], device: torch.device) -> "Pack":
        lengths = np.array([len(text.ids) for text in texts])
        starts = np.cumsum(lengths) - lengths
        owners = np.repeat(np.arange(len(texts)), lengths)
        arrays = (
            np.concatenate([text.ids for text in texts]),
            np.concatenate([text.type_ids for text in texts]),
            np.arange(lengths.sum()) - starts[owners],
            owners,
            starts,
            lengths,
        )
        tensors = [torch.as_tensor(array, dtype=torch.long, device=device) for array in arrays]
        runs = tuple((length, len(list(run))) for length, run in groupby(lengths.tolist()))
        return cls(tensors[0], tensors[1], tensors[2], tensors[3], tensors[4], tensors[5], runs)

    def mean(self, states: Tensor) -> Tensor:
        sums = states.new_zeros(len(self.lengths), states.shape[1], dtype=torch.float32)
        return sums.index_add(0, self.owners, states.float()) / self.lengths[:, None]


def attend_by_run(query: Tensor, key: Tensor, value: Tensor, pack: Pack, window: int | None, **options: Any) -> Tensor:
    """Equally long neighbours form a batch that needs neither padding nor a mask."""
    sizes = [length * count for length, count in pack.runs]
    outputs = []
    for (length, count), *parts in zip(
        pack.runs, query.split(sizes), key.split(sizes), value.split(sizes), strict=True
    ):
        q, k, v = (part.unflatten(0, (count, length)).transpose(1, 2) for part in parts)
        attended = scaled_dot_product_attention(q, k, v, _window_mask(length, window, q.device), **options)
        outputs.append(attended.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)


def attend_at_once(query: Tensor, key: Tensor, value: Tensor, pack: Pack, window: int | None, **options: Any) -> Tensor:
    """One masked call, for a GPU, where a kernel launch for each length would cost more than it saves."""
    longest = max(length for length, _ in pack.runs)
    offsets = torch.arange(longest, device=query.device)
    tokens = (pack.starts[:, None] + offsets).clamp(max=len(query) - 1)
    real = offsets < pack.lengths[:, None]
    mask = real[:, None, None, :]
    if (band := _window_mask(longest, window, query.device)) is not None:
        # A filler row attends to something, or its softmax would be NaN.
        mask = mask & (band | ~real[:, None, :, None])
    q, k, v = (part[tokens].transpose(1, 2) for part in (query, key, value))
    return scaled_dot_product_attention(q, k, v, mask, **options).transpose(1, 2)[pack.owners, pack.positions]


def _window_mask(length: int, window: int | None, device: torch.device) -> Tensor | None:
    if window is None or length <= window:
        return None
    offsets = torch.arange(length, device=device)
    return (offsets[:, None] - offsets).abs() < window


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
    attend = attend_at_once if query.is_cuda and len(pack.runs) > 2 else attend_by_run
    q, k, v = (part[0].transpose(0, 1) for part in (query, key, value))
    return attend(q, k, v, pack, sliding_window, dropout_p=dropout, scale=scaling)[None], None


AttentionInterface.register(PACKED_ATTENTION, _packed_attention)
