"""Texts as token ids, without padding."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from calibrant.arrays import Integers

_TEXTS_AT_ONCE = 2048


class Encoded(NamedTuple):
    ids: Integers
    type_ids: Integers


def encode(tokenizer: Any, examples: Sequence[tuple[str, ...]], max_length: int) -> list[Encoded]:
    encoded = []
    for start in range(0, len(examples), _TEXTS_AT_ONCE):
        sides = [list(side) for side in zip(*examples[start : start + _TEXTS_AT_ONCE], strict=True)]
        batch = tokenizer(*sides, truncation=True, max_length=max_length, return_attention_mask=False)
        type_ids = batch.get("token_type_ids") or [[0] * len(ids) for ids in batch["input_ids"]]
        encoded += [
            Encoded(np.array(ids, np.int32), np.array(types, np.int8))
            for ids, types in zip(batch["input_ids"], type_ids, strict=True)
        ]
    return encoded
