"""Texts as token ids, without padding, and what the tokens say about a text."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from calibrant.arrays import Integers
from calibrant.models.formats import Columns, Example

_TEXTS_AT_ONCE = 2048


class Tokens(NamedTuple):
    """One example's tokens."""

    ids: Integers
    type_ids: Integers
    # Whether the text went on past `max_length`.
    cut: bool = False


def tokenise(tokenizer: Any, examples: Sequence[Example], max_length: int, prefix: str = "") -> list[Tokens]:
    # No model takes a text of no tokens, which is what GPT-2's tokenizer makes of an empty one.
    nothing = [tokenizer.eos_token_id or tokenizer.unk_token_id or 0]
    texts = []
    for start in range(0, len(examples), _TEXTS_AT_ONCE):
        sides = [list(side) for side in zip(*examples[start : start + _TEXTS_AT_ONCE], strict=True)]
        sides[0] = [prefix + text for text in sides[0]]
        batch = tokenizer(*sides, truncation=True, max_length=max_length, return_attention_mask=False)
        all_types = batch.get("token_type_ids")
        for row, ids in enumerate(batch["input_ids"]):
            types = all_types[row] if ids and all_types else [0] * len(ids or nothing)
            cut = len(ids) >= max_length and (not batch.encodings or bool(batch.encodings[row].overflowing))
            texts.append(Tokens(np.array(ids or nothing, np.int32), np.array(types, np.int8), cut))
    return texts


def describe_tokens(
    tokenizer: Any, max_length: int, adds_tokens: bool, examples: Sequence[Example], texts: Sequence[Tokens]
) -> Columns:
    """The columns `tokens_per_word`, `unreadable` and `cut`, for `examples` that the model saw as `texts`.

    The first is how finely the tokenizer had to cut what the model saw: typos fall into many pieces. A text is
    unreadable if the model sees nothing of it, or no letter but some unknown token: 👎 then looks just like 👍.
    Tokens that the model adds to every text, as a prefix or a chat template does, are not counted.
    """
    unknown = tokenizer.unk_token_id
    special = set(map(int, tokenizer.all_special_ids)) - {unknown}
    # GPT-2's unknown token is its end token, and its tokenizer of bytes knows every text.
    unknown = None if unknown == tokenizer.eos_token_id else unknown
    rows = []
    bare = tokenise(tokenizer, examples, max_length) if adds_tokens else texts
    for example, text, shown in zip(examples, bare, texts, strict=True):
        ids = [i for i in text.ids.tolist() if i not in special]
        seen = tokenizer.decode(ids) if len(text.ids) >= max_length else " ".join(example)
        known = [i for i in ids if i != unknown]
        unreadable = not known or (known != ids and not any(map(str.isalpha, tokenizer.decode(known))))
        rows.append((max(len(ids), 1) / max(len(seen.split()), 1), unreadable, shown.cut))
    return dict(zip(("tokens_per_word", "unreadable", "cut"), np.array(rows, np.float32).T, strict=True))
