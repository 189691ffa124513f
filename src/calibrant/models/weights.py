"""A checkpoint's weight files, and the shapes in them, without loading the model."""

from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from zipfile import is_zipfile

from safetensors import safe_open

from calibrant.errors import InputError, one_line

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
