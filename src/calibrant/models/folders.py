"""Which files make a model: weights, config and tokenizer, and for a PEFT adapter its base model's too."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from calibrant.errors import InputError, UnavailableError
from calibrant.hashing import file_digest, key_of
from calibrant.models import hub
from calibrant.models.config import optional_json, read_json
from calibrant.models.weights import (
    ADAPTER_WEIGHTS,
    SAFETENSORS,
    TORCH_WEIGHTS,
    matching,
    refuse_other_formats,
    weight_files,
)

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
    wanted = [*_SETTINGS, *_VOCABULARIES, *SAFETENSORS, _ADAPTER, *ADAPTER_WEIGHTS, "dict.txt"]
    folder = hub.download(location, [*also, SETFIT_HEAD, SETFIT_SETTINGS, *(within + name for name in wanted)])
    if not matching(folder / subfolder, [*SAFETENSORS, *ADAPTER_WEIGHTS]):
        hub.download(location, [within + name for name in TORCH_WEIGHTS])
        # A sentence encoder may keep its weights in the folders that its modules.json names.
        if not matching(folder, [*TORCH_WEIGHTS, "modules.json"]):
            with suppress(UnavailableError):
                refuse_other_formats(location, hub.list_files(location))
    return folder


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


def base_of(folder: Path) -> Path:
    """The folder of the model that the PEFT adapter in `folder` adapts. A whole model is its own base."""
    if not (folder / _ADAPTER).exists():
        return folder
    if matching(folder, [*SAFETENSORS, *TORCH_WEIGHTS]):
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
    if not (weights := [folder / name for name in ADAPTER_WEIGHTS if (folder / name).exists()]):
        raise InputError(f"{folder} has no {ADAPTER_WEIGHTS[0]}; save the adapter there with save_pretrained")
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


def _has_tokenizer(folder: Path) -> bool:
    return bool(matching(folder, _VOCABULARIES)) or _tokenizer_class(folder) in _WITHOUT_VOCABULARY


def _tokenizer_class(folder: Path) -> str:
    settings = (optional_json(folder, name) for name in ("tokenizer_config.json", "config.json"))
    return str(next(filter(None, (each.get("tokenizer_class") for each in settings)), ""))
