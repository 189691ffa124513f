"""Reads a checkpoint's JSON settings and the shapes of its weights, without loading the model."""

import json
from collections.abc import Iterable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

from safetensors import safe_open

from calibrant.errors import InputError, one_line

# config.json has other keys for every architecture.
Config = Mapping[str, Any]

# These number their positions from the padding id plus one.
_OFFSET_POSITIONS = {
    *("camembert", "data2vec-text", "ibert", "longformer", "luke", "mpnet", "roberta", "roberta-prelayernorm"),
    *("xlm-roberta", "xlm-roberta-xl", "xmod"),
}
# Their heads read the first token, and padding on the right changes nothing.
_BERT_LIKE = _OFFSET_POSITIONS | {
    *("albert", "bert", "deberta", "deberta-v2", "distilbert", "electra", "ernie", "megatron-bert", "modernbert"),
    *("rembert", "roformer", "squeezebert"),
}
SAFETENSORS = ["model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json"]
TORCH_WEIGHTS = ["pytorch_model.bin", "pytorch_model-*-of-*.bin", "pytorch_model.bin.index.json"]
ADAPTER_WEIGHTS = ["adapter_model.safetensors", "adapter_model.bin"]
_OTHER_FORMATS = {
    "ONNX": "*.onnx",
    "OpenVINO": "openvino_model*.xml",
    "GGUF": "*.gguf",
    "TensorFlow": "*.h5",
    "Flax": "*.msgpack",
}
_FLOAT_REMEDY = "give the float model that it was made from"

Shapes = dict[str, tuple[int, ...]]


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


def first_position(model_type: str, pad_id: int | None) -> int:
    return (1 if pad_id is None else pad_id) + 1 if model_type in _OFFSET_POSITIONS else 0


def longest_input(config: Config) -> int | None:
    """How many tokens the model takes, if it has a limit."""
    positions = _size(config, "max_position_embeddings", "n_positions", "max_seq_len")
    return positions and positions - first_position(config["model_type"], config.get("pad_token_id"))


def hidden_size(config: Config) -> int:
    return _size(config, "hidden_size", "dim", "d_model", "n_embd", "emb_dim") or 768


def is_bert_like(config: Config) -> bool:
    """Whether its head is known to read the first token, whatever padding follows."""
    return config["model_type"] in _BERT_LIKE and config.get("classifier_pooling") != "mean"


def _size(config: Config, *names: str) -> int | None:
    sizes = ((config.get("text_config") or config).get(name) for name in names)
    return next((size for size in sizes if isinstance(size, int) and size > 0), None)


def matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return sorted(path for pattern in patterns for path in folder.glob(pattern))


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers would load. Raises InputError if there are none."""
    if weights := matching(folder, SAFETENSORS) or matching(folder, TORCH_WEIGHTS):
        return weights
    refuse_other_formats(str(folder), matching(folder, ["*", "*/*"]))
    raise InputError(f"{folder} has no model.safetensors; save the model there with save_pretrained")


def refuse_other_formats(location: str, files: list[Path]) -> None:
    """For a model without PyTorch weights: says what it has instead."""
    for name, pattern in _OTHER_FORMATS.items():
        if any(path.match(pattern) for path in files):
            raise InputError(f"{location} holds only {name} weights; {_FLOAT_REMEDY}, as PyTorch weights")


def quantised(folder: Path) -> InputError:
    return InputError(f"{folder} holds quantised weights; {_FLOAT_REMEDY}")


def read_shapes(files: Iterable[Path]) -> Shapes:
    """The shape of each tensor by name. Raises InputError for damaged or quantised files."""
    shapes: Shapes = {}
    for path in (path for path in files if path.suffix != ".json"):
        try:
            tensors = _safetensors(path) if path.suffix == ".safetensors" else _torch_tensors(path)
        except Exception as error:  # a damaged pickle can raise anything
            raise InputError(f"{path} cannot be read ({one_line(error, 80)}); download or save it again") from error
        if any("_packed_params" in name or (name.endswith("weight") and not real) for name, _, real in tensors):
            raise quantised(path.parent)
        shapes |= {name: shape for name, shape, _ in tensors}
    return shapes


# Both give each tensor's name, its shape, and whether it holds floats of 16 bits or more.
def _safetensors(path: Path) -> list[tuple[str, tuple[int, ...], bool]]:
    with safe_open(path, "numpy") as file:
        parts = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        floats = ("F16", "BF16", "F32", "F64")
        return [(name, tuple(part.get_shape()), part.get_dtype() in floats) for name, part in parts.items()]


def _torch_tensors(path: Path) -> list[tuple[str, tuple[int, ...], bool]]:
    # Only this older format needs torch, which the modules that import this one must do without.
    torch = import_module("torch")
    state = torch.load(path, "cpu", weights_only=True, mmap=is_zipfile(path))
    return [
        (name, tuple(value.shape), value.is_floating_point()) if torch.is_tensor(value) else (name, (), False)
        for name, value in state.items()
    ]
