"""Batches without padding.

A batch is one long row of real tokens. Only attention needs to know where a text ends, and
transformers lets us supply that function; every other layer is the stock one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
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
    # Whether attention is one masked call, or one call for each run.
    at_once: bool
    # Every layer needs the same masks, so they are built once, for each window and length.
    _masks: dict[tuple[int | None, int | None], Tensor | None] = field(default_factory=dict)

    @classmethod
    def of(cls, texts: Sequence[Encoded], device: torch.device, at_once: bool | None = None) -> "Pack":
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
        # One copy to the device, since each makes a GPU wait.
        joined = torch.as_tensor(np.concatenate(arrays), dtype=torch.long, device=device)
        token_ids, type_ids, positions, text_of, begins, sizes = joined.split([len(array) for array in arrays])
        runs = tuple((length, len(list(run))) for length, run in groupby(lengths.tolist()))
        if at_once is None:
            at_once = device.type == "cuda" and len(runs) > 2
        return cls(token_ids, type_ids, positions, text_of, begins, sizes, runs, at_once)

    @cached_property
    def grid(self) -> Tensor:
        """For each text and position, the index of its token. Past a text's end it is any valid one."""
        offsets = torch.arange(max(length for length, _ in self.runs), device=self.starts.device)
        return (self.starts[:, None] + offsets).clamp(max=len(self.token_ids) - 1)

    def window_mask(self, window: int | None, length: int) -> Tensor | None:
        """Which tokens of a text are near enough to see each other; None if all are."""
        if window is not None and length > window and (window, length) not in self._masks:
            offsets = torch.arange(length, device=self.starts.device)
            self._masks[window, length] = (offsets[:, None] - offsets).abs() < window
        return self._masks.get((window, length))

    def grid_mask(self, window: int | None) -> Tensor | None:
        """Which tokens of `grid` see each other."""
        if (window, None) not in self._masks:
            real = torch.arange(self.grid.shape[1], device=self.starts.device) < self.lengths[:, None]
            mask = real[:, None, None, :]
            if (band := self.window_mask(window, self.grid.shape[1])) is not None:
                # A filler row attends to something, or its softmax would be NaN.
                mask = mask & (band | ~real[:, None, :, None])
            self._masks[window, None] = mask
        return self._masks[window, None]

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
        attended = scaled_dot_product_attention(q, k, v, pack.window_mask(window, length), **options)
        outputs.append(attended.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)


def attend_at_once(query: Tensor, key: Tensor, value: Tensor, pack: Pack, window: int | None, **options: Any) -> Tensor:
    """One masked call, for a GPU, where a kernel launch for each length would cost more than it saves."""
    q, k, v = (part[pack.grid].transpose(1, 2) for part in (query, key, value))
    attended = scaled_dot_product_attention(q, k, v, pack.grid_mask(window), **options)
    return attended.transpose(1, 2)[pack.owners, pack.positions]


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
    attend = attend_at_once if pack.at_once else attend_by_run
    q, k, v = (part[0].transpose(0, 1) for part in (query, key, value))
    return attend(q, k, v, pack, sliding_window, dropout_p=dropout, scale=scaling)[None], None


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


HEADS: dict[str, Callable[[Any, Tensor, Tensor], Tensor]] = {
    "bert": _bert,
    "camembert": _roberta,
    "distilbert": _distilbert,
    "electra": _roberta,
    "modernbert": _modernbert,
    "roberta": _roberta,
    "xlm-roberta": _roberta,
}
