"""A tokenizer of transformers, saved so that it runs without transformers."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from calibrant.models.onnx_files import TOKENIZER, TOKENIZER_SETTINGS

# What transformers keeps outside tokenizer.json.
_SETTINGS = ("all_special_ids", "unk_token_id", "eos_token_id", "truncation_side", "split_special_tokens")


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    """As it is in memory, which may differ from its own tokenizer.json."""
    (folder / TOKENIZER).write_text(tokenizer.backend_tokenizer.to_str(), "utf-8")
    settings = {name: getattr(tokenizer, name) for name in _SETTINGS}
    (folder / TOKENIZER_SETTINGS).write_text(json.dumps(settings), "utf-8")


class _Batch(dict[str, list[list[int]]]):
    def __init__(self, encodings: list[Any]) -> None:
        super().__init__(input_ids=[each.ids for each in encodings], token_type_ids=[e.type_ids for e in encodings])
        self.encodings = encodings


class PlainTokenizer:
    """As much of a transformers tokenizer as `calibrant.models.tokens` uses. It always cuts at `max_length`."""

    def __init__(self, folder: Path, max_length: int) -> None:
        settings = json.loads((folder / TOKENIZER_SETTINGS).read_text("utf-8"))
        self.all_special_ids: list[int] = settings["all_special_ids"]
        self.unk_token_id, self.eos_token_id = settings["unk_token_id"], settings["eos_token_id"]
        self._backend = Tokenizer.from_file(str(folder / TOKENIZER))
        # The file has a padding and a length of its own, which transformers overrules too.
        self._backend.no_padding()
        self._backend.enable_truncation(max_length, direction=settings["truncation_side"])
        self._backend.encode_special_tokens = settings["split_special_tokens"]

    def __call__(self, *sides: Sequence[str], **_: object) -> _Batch:
        return _Batch([self._backend.encode(*example) for example in zip(*sides, strict=True)])

    def decode(self, ids: list[int]) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=False))
