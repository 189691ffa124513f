"""The folder of a model that was converted to ONNX."""

from pathlib import Path

from calibrant.errors import InputError

GRAPH, WEIGHTS = "model.onnx", "model.onnx.data"
TOKENIZER, TOKENIZER_SETTINGS = "tokenizer.json", "tokenizer-settings.json"
PROBES = "probes.json"


def onnx_files(folder: Path) -> list[Path]:
    files = [folder / name for name in (GRAPH, WEIGHTS, TOKENIZER, TOKENIZER_SETTINGS, PROBES)]
    if missing := [path.name for path in files if not path.is_file()]:
        raise InputError(f"{folder} lacks {missing[0]}; an ONNX export runs only the model that it was written with")
    return files
