"""Finds a model's files and reads what planning needs, without loading the model or torch."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from calibrant.errors import InputError, UnavailableError, one_line
from calibrant.hashing import file_digest, key_of
from calibrant.retrying import with_retries

_VOCABULARIES = ["tokenizer.json", "vocab.txt", "vocab.json", "*.model"]
_SETTINGS = ["config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"]
_SAFETENSORS = ["model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json"]
_TORCH_WEIGHTS = ["pytorch_model.bin", "pytorch_model-*-of-*.bin", "pytorch_model.bin.index.json"]
# These number their positions from the padding id plus one.
_OFFSET_POSITIONS = {"roberta", "xlm-roberta", "camembert", "mpnet", "longformer", "data2vec-text"}


@dataclass(frozen=True)
class ModelSource:
    """`location` is a Hub id or an absolute folder; `fingerprint` is the content of its files."""

    location: str
    fingerprint: str
    hidden_size: int
    longest_input: int | None
    # The classes of its head, when it has been fine-tuned.
    labels: tuple[str, ...] | None

    @property
    def default_length(self) -> int:
        return min(256, self.longest_input or 256)


def first_position(model_type: str, pad_id: int | None) -> int:
    return (1 if pad_id is None else pad_id) + 1 if model_type in _OFFSET_POSITIONS else 0


def inspect_model(location: str) -> ModelSource:
    folder = fetch(location)
    try:
        config: dict[str, Any] = json.loads((folder / "config.json").read_text("utf-8"))
        model_type = config["model_type"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{location} has no usable config.json ({one_line(error)}); save the model with save_pretrained"
        ) from error
    positions = config.get("max_position_embeddings", -1)
    fine_tuned = any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or [])
    names = config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
    return ModelSource(
        location=location,
        fingerprint=fingerprint(folder),
        hidden_size=config.get("hidden_size") or config.get("dim") or config.get("d_model") or 768,
        longest_input=positions - first_position(model_type, config.get("pad_token_id")) if positions > 0 else None,
        labels=tuple(str(names[i]) for i in sorted(names, key=int)) if fine_tuned else None,
    )


def locate(given: str, start: Path) -> str:
    """A folder's absolute path, or else the Hub id as it was given."""
    folder = start / Path(given).expanduser()
    return str(folder.resolve()) if given.startswith((".", "/", "~")) or folder.is_dir() else given


def fingerprint(folder: Path) -> str:
    return key_of({path.name: file_digest(path) for path in model_files(folder)})


def model_files(folder: Path) -> list[Path]:
    weights = _matching(folder, _SAFETENSORS) or _matching(folder, _TORCH_WEIGHTS)
    if not weights:
        raise InputError(f"{folder} has no model.safetensors; save the model there with save_pretrained")
    if not _matching(folder, _VOCABULARIES):
        # transformers would load a tokenizer that makes every word unknown.
        raise InputError(f"{folder} has no tokenizer files; save the tokenizer there with save_pretrained")
    return weights + _matching(folder, [*_VOCABULARIES, *_SETTINGS, "sngp.json", "sngp.safetensors"])


def fetch(location: str) -> Path:
    """The model's folder on this machine, downloaded if need be."""
    if Path(location).is_absolute():
        if not Path(location).is_dir():
            raise InputError(f"there is no model folder {location}; correct the path, or give a Hub id")
        return Path(location)
    folder = _download(location, [*_SETTINGS, *_VOCABULARIES, *_SAFETENSORS])
    return folder if _matching(folder, _SAFETENSORS) else _download(location, _TORCH_WEIGHTS)


def _download(repository: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(with_retries(lambda: snapshot_download(repository, allow_patterns=patterns)))
    except Exception as error:  # the Hub's client and its HTTP library share no base class
        hub = os.environ.get("HF_ENDPOINT", "the Hugging Face Hub")
        raise UnavailableError(
            f"model {repository!r} is not a folder and cannot be had from {hub} ({one_line(error, 100)}); "
            "check its id and the connection, set HF_TOKEN if it is private, or give a folder"
        ) from error


def _matching(folder: Path, patterns: list[str]) -> list[Path]:
    return sorted(path for pattern in patterns for path in folder.glob(pattern))
