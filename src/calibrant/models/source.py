"""Finds a model's files and reads what planning needs, without loading the model or torch."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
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
    # Where a sentence encoder's authors cut its texts.
    own_length: int | None = None

    @property
    def default_length(self) -> int:
        return self.own_length or min(256, self.longest_input or 256)


def first_position(model_type: str, pad_id: int | None) -> int:
    return (1 if pad_id is None else pad_id) + 1 if model_type in _OFFSET_POSITIONS else 0


def longest_input(config: Mapping[str, Any]) -> int | None:
    """How many tokens a model of this config.json takes, if it has a limit."""
    positions: int = config.get("max_position_embeddings", -1)
    return positions - first_position(config["model_type"], config.get("pad_token_id")) if positions > 0 else None


def read_json(path: Path, shape: type = dict) -> Any:
    """One of a model's JSON files, which must hold a `shape`."""
    try:
        content = json.loads(path.read_bytes())
        if not isinstance(content, shape):
            raise ValueError(f"it holds no {shape.__name__}")
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(
            f"{path.parent} has no usable {path.name} ({one_line(error)}); save the model with save_pretrained"
        ) from error
    return content


def inspect_model(location: str) -> ModelSource:
    folder = fetch(location)
    read_json(folder / "config.json")
    return describe(location, folder, fingerprint(folder))


def describe(location: str, folder: Path, content: str) -> ModelSource:
    config = read_json(folder / "config.json")
    if "model_type" not in config:
        raise InputError(f"{location} has no usable config.json (no model_type); save the model with save_pretrained")
    fine_tuned = any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or [])
    names = config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
    return ModelSource(
        location=location,
        fingerprint=content,
        hidden_size=config.get("hidden_size") or config.get("dim") or config.get("d_model") or 768,
        longest_input=longest_input(config),
        labels=tuple(str(names[i]) for i in sorted(names, key=int)) if fine_tuned else None,
    )


def locate(given: str, start: Path) -> str:
    """A folder's absolute path, or else the Hub id as it was given."""
    folder = start / Path(given).expanduser()
    return str(folder.resolve()) if given.startswith((".", "/", "~")) or folder.is_dir() else given


def fingerprint(folder: Path) -> str:
    return digest(folder, model_files(folder))


def digest(folder: Path, files: Iterable[Path]) -> str:
    """A name for the content of some of a folder's files."""
    return key_of({path.relative_to(folder).as_posix(): file_digest(path) for path in files})


def weight_files(folder: Path) -> list[Path]:
    weights = matching(folder, _SAFETENSORS) or matching(folder, _TORCH_WEIGHTS)
    if not weights:
        raise InputError(f"{folder} has no model.safetensors; save the model there with save_pretrained")
    return weights


def model_files(folder: Path) -> list[Path]:
    weights = weight_files(folder)
    if not matching(folder, _VOCABULARIES):
        # transformers would load a tokenizer that makes every word unknown.
        raise InputError(f"{folder} has no tokenizer files; save the tokenizer there with save_pretrained")
    return weights + matching(folder, [*_VOCABULARIES, *_SETTINGS, "sngp.json", "sngp.safetensors"])


def fetch(location: str, subfolder: str = "", also: Sequence[str] = ()) -> Path:
    """The model's folder on this machine, downloaded if need be, together with files that match `also`."""
    if Path(location).is_absolute():
        if not Path(location).is_dir():
            raise InputError(f"there is no model folder {location}; correct the path, or give a Hub id")
        return Path(location)
    within = f"{subfolder}/" if subfolder else ""
    folder = _download(location, [*also, *(within + name for name in (*_SETTINGS, *_VOCABULARIES, *_SAFETENSORS))])
    if not matching(folder / subfolder, _SAFETENSORS):
        _download(location, [within + name for name in _TORCH_WEIGHTS])
    return folder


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


def matching(folder: Path, patterns: list[str]) -> list[Path]:
    return sorted(path for pattern in patterns for path in folder.glob(pattern))
