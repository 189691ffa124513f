"""What a checkpoint's JSON files say, read without transformers."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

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
