"""Finds a model's folder, lists the files that decide its outputs, and fingerprints them.

A model is a folder on this machine, or `org/name` or `org/name@revision` on the Hugging Face Hub. The files of a
PEFT adapter include its base model's.
"""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from calibrant.errors import InputError, UnavailableError, one_line
from calibrant.hashing import file_digest, key_of

# config.json has other keys for every architecture.
Config = Mapping[str, Any]

_SAFETENSORS = ["model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json"]
TORCH_WEIGHTS = ["pytorch_model.bin", "pytorch_model-*-of-*.bin", "pytorch_model.bin.index.json"]
_ADAPTER_WEIGHTS = ["adapter_model.safetensors", "adapter_model.bin"]
_OTHER_FORMATS = {
    "ONNX": "*.onnx",
    "OpenVINO": "openvino_model*.xml",
    "GGUF": "*.gguf",
    "TensorFlow": "*.h5",
    "Flax": "*.msgpack",
}
FLOAT_REMEDY = "give the float model that it was made from"
_ADAPTER = "adapter_config.json"
SETFIT_HEAD, SETFIT_SETTINGS = "model_head.pkl", "config_setfit.json"
SNGP_SETTINGS, SNGP_WEIGHTS = "sngp.json", "sngp.safetensors"
# The subfolder in which a copy of an adapter keeps its base model.
_BASE = "base"
_VOCABULARIES = ["tokenizer.json", "vocab.txt", "vocab.json", "*.model", "prophetnet.tokenizer"]
_SETTINGS = [
    *("config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("bpe.codes", "emoji.json", "entity_vocab.json", "word_pronunciation.json", "word_shape.json"),
    *(SNGP_SETTINGS, SNGP_WEIGHTS),
]
# Tokenizers of bytes or characters, which have no vocabulary.
_WITHOUT_VOCABULARY = ("ByT5Tokenizer", "CanineTokenizer", "PerceiverTokenizer")
# The files of a model that was converted to ONNX.
GRAPH, WEIGHTS = "model.onnx", "model.onnx.data"
TOKENIZER, TOKENIZER_SETTINGS = "tokenizer.json", "tokenizer-settings.json"
PROBES = "probes.json"


def locate(given: str, start: Path) -> str:
    """A folder's absolute path, or else the Hub id as it was given."""
    folder = start / Path(given).expanduser()
    return str(folder.resolve()) if given.startswith((".", "/", "~")) or folder.is_dir() else given


def fetch(location: str, subfolder: str = "", also: Sequence[str] = ()) -> Path:
    """The model's folder on this machine, downloaded if need be, together with files that match `also`."""
    if Path(location).is_absolute():
        if not Path(location).is_dir():
            raise InputError(f"there is no model folder {location}; correct the path, or give a Hub id")
        return Path(location)
    within = f"{subfolder}/" if subfolder else ""
    wanted = [*_SETTINGS, *_VOCABULARIES, *_SAFETENSORS, _ADAPTER, *_ADAPTER_WEIGHTS, "dict.txt"]
    folder = download(location, [*also, SETFIT_HEAD, SETFIT_SETTINGS, *(within + name for name in wanted)])
    if not matching(folder / subfolder, [*_SAFETENSORS, *_ADAPTER_WEIGHTS]):
        download(location, [within + name for name in TORCH_WEIGHTS])
        # A sentence encoder may keep its weights in the folders that its modules.json names.
        if not matching(folder, [*TORCH_WEIGHTS, "modules.json"]):
            with suppress(UnavailableError):
                _refuse_other_formats(location, _list_files(location))
    return folder


def commit_of(location: str, folder: Path) -> str | None:
    """The Hub commit that `fetch` gave as `folder`, which the cache names after it. None for a model in a folder."""
    return None if Path(location).is_absolute() else folder.name


def model_files(folder: Path) -> list[Path]:
    """Every file that decides a transformers model's outputs. Raises InputError if one is missing."""
    base = base_of(folder)
    files = weight_files(base) + (adapter_files(folder) if base != folder else [])
    for place in dict.fromkeys([folder, base]):
        # Many folders have a dict.txt that their tokenizer does not read.
        dictionary = ["dict.txt"] if _tokenizer_class(place).startswith("Bartpho") else []
        files += matching(place, [*_VOCABULARIES, *_SETTINGS, *dictionary])
    for path in files:
        with path.open("rb") as file:
            if file.read(24) == b"version https://git-lfs.":
                raise InputError(f"{path} is only a Git LFS pointer; run `git lfs pull` in its folder")
    if not _has_tokenizer(tokenizer_folder(folder)):
        # transformers would load a tokenizer that makes every word unknown.
        raise InputError(f"{folder} has no tokenizer files; save the tokenizer there with save_pretrained")
    return files


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers would load. Raises InputError if there are none."""
    if weights := matching(folder, _SAFETENSORS) or matching(folder, TORCH_WEIGHTS):
        return weights
    _refuse_other_formats(str(folder), matching(folder, ["*", "*/*"]))
    raise InputError(f"{folder} has no model.safetensors; save the model there with save_pretrained")


def _refuse_other_formats(location: str, files: list[Path]) -> None:
    """For a model without PyTorch weights: says what it has instead."""
    for name, pattern in _OTHER_FORMATS.items():
        if any(path.match(pattern) for path in files):
            raise InputError(f"{location} holds only {name} weights; {FLOAT_REMEDY}, as PyTorch weights")


def base_of(folder: Path) -> Path:
    """The folder of the model that the PEFT adapter in `folder` adapts. A whole model is its own base."""
    if not (folder / _ADAPTER).exists():
        return folder
    if matching(folder, [*_SAFETENSORS, *TORCH_WEIGHTS]):
        raise InputError(f"{folder} holds both a whole model and a PEFT adapter; give each a folder of its own")
    if (folder / _BASE).is_dir():
        return folder / _BASE
    settings = read_json(folder / _ADAPTER)
    name, revision = str(settings.get("base_model_name_or_path") or ""), settings.get("revision")
    try:
        if not name:
            raise InputError("it names none")
        location = locate(name, folder if (folder / name).is_dir() else Path.cwd())
        return fetch(f"{location}@{revision}" if revision and not Path(location).is_absolute() else location)
    except InputError as error:
        cause = str(error).partition(";")[0]
        raise InputError(
            f"{folder} is a PEFT adapter without its base model ({cause}); "
            f"correct base_model_name_or_path in {_ADAPTER}"
        ) from error


def adapter_files(folder: Path) -> list[Path]:
    if not (weights := [folder / name for name in _ADAPTER_WEIGHTS if (folder / name).exists()]):
        raise InputError(f"{folder} has no {_ADAPTER_WEIGHTS[0]}; save the adapter there with save_pretrained")
    return [weights[0], folder / _ADAPTER]


def config_folder(folder: Path) -> Path:
    return folder if (folder / "config.json").exists() else base_of(folder)


def tokenizer_folder(folder: Path) -> Path:
    return folder if _has_tokenizer(folder) else base_of(folder)


def name_within(folder: Path, path: Path) -> str:
    """Where one of a model's files lies in a copy of its `folder`."""
    if path.parent != folder and (folder / _ADAPTER).exists():
        return f"{_BASE}/{path.name}"
    return path.relative_to(folder).as_posix()


def digest(folder: Path, files: Iterable[Path]) -> str:
    """A name for the content of a model's files."""
    return key_of({name_within(folder, path): file_digest(path) for path in files})


def matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return sorted(path for pattern in patterns for path in folder.glob(pattern))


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


def optional_json(folder: Path, pattern: str) -> Config:
    """The first file that matches `pattern`, or an empty mapping."""
    content: Config = next(map(read_json, sorted(folder.glob(pattern))), {})
    return content


def read_config(folder: Path) -> Config:
    config: Config = read_json(folder / "config.json")
    if not isinstance(config.get("model_type"), str):
        raise InputError(f"{folder} has no usable config.json (no model_type); save the model with save_pretrained")
    return config


def _has_tokenizer(folder: Path) -> bool:
    return bool(matching(folder, _VOCABULARIES)) or _tokenizer_class(folder) in _WITHOUT_VOCABULARY


def _tokenizer_class(folder: Path) -> str:
    settings = (optional_json(folder, name) for name in ("tokenizer_config.json", "config.json"))
    return str(next(filter(None, (each.get("tokenizer_class") for each in settings)), ""))


def onnx_files(folder: Path) -> list[Path]:
    files = [folder / name for name in (GRAPH, WEIGHTS, TOKENIZER, TOKENIZER_SETTINGS, PROBES)]
    if missing := [path.name for path in files if not path.is_file()]:
        raise InputError(f"{folder} lacks {missing[0]}; an ONNX export runs only the model that it was written with")
    return files


def download(location: str, patterns: Sequence[str]) -> Path:
    """The model's folder in the Hub's cache, which then holds the files that match `patterns`."""
    from huggingface_hub import snapshot_download

    with _on_hub(location) as (repository, revision):
        return Path(snapshot_download(repository, revision=revision, allow_patterns=list(patterns)))


def _list_files(location: str) -> list[Path]:
    from huggingface_hub import list_repo_files

    with _on_hub(location) as (repository, revision):
        return list(map(Path, list_repo_files(repository, revision=revision)))


def require_cached(location: str, names: Sequence[str]) -> None:
    """For files that a model may do without: each must be in the cache, or be known not to exist.

    Offline, `download` gives whatever an earlier program left in the cache.
    """
    from huggingface_hub import get_cached_repo_tree, try_to_load_from_cache
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    with _on_hub(location) as (repository, revision):
        try:
            # With a list of the files, `download` has checked for itself.
            get_cached_repo_tree(repository, revision=revision)
        except CachedRepoTreeNotFoundError:
            if absent := [name for name in names if not try_to_load_from_cache(repository, name, revision=revision)]:
                raise FileNotFoundError(f"its cached copy lacks {', '.join(absent)}") from None


@contextmanager
def _on_hub(location: str) -> Iterator[tuple[str, str | None]]:
    """Gives the repository and the revision, and turns any failure into one line."""
    repository, _, revision = location.partition("@")
    try:
        yield repository, revision or None
    except Exception as error:  # the Hub's client and its HTTP library share no base class
        hub = os.environ.get("HF_ENDPOINT", "the Hugging Face Hub")
        cause = one_line(error, 400).rpartition("is incomplete: ")[2][:150]
        raise UnavailableError(
            f"model {location!r} is not a folder and cannot be had from {hub} ({cause}); "
            "check its id and the connection, set HF_TOKEN if it is private, or give a folder"
        ) from error
