"""Reads what planning needs of a model, without loading it."""

from dataclasses import dataclass
from pathlib import Path

from calibrant.models import folders
from calibrant.models.config import hidden_size, is_bert_like, longest_input, optional_json, read_config

# Callers outside this package find a model's files through this module.
from calibrant.models.folders import fetch as fetch
from calibrant.models.folders import locate as locate
from calibrant.models.folders import model_files as model_files
from calibrant.models.labels import Head, read_head
from calibrant.models.recipe import Embedding
from calibrant.models.weights import quantised, read_shapes, weight_files

# What PEFT puts before the names of the weights that it saves.
ADAPTED = "base_model.model."


@dataclass(frozen=True)
class ModelSource:
    """`location` is a Hub id or an absolute folder; `fingerprint` is the content of its files."""

    location: str
    fingerprint: str
    hidden_size: int
    longest_input: int | None
    # None until it has been fine-tuned.
    head: Head | None = None
    embedding: Embedding = "first"
    pads_left: bool = False
    # Where a sentence encoder's authors cut its texts.
    own_length: int | None = None
    # The kind whose files `fingerprint` covers.
    kind: str = "ready"

    @property
    def labels(self) -> tuple[str, ...] | None:
        return self.head.labels if self.head else None

    @property
    def default_length(self) -> int:
        return self.own_length or min(256, self.longest_input or 256)


def inspect_model(location: str) -> ModelSource:
    """The transformers model or PEFT adapter at a Hub id or an absolute path. Raises InputError for bad files."""
    folder = fetch(location)
    content = fingerprint(folder)
    config = read_config(folders.config_folder(folder))
    tokenizer = optional_json(folders.tokenizer_folder(folder), "tokenizer_config.json")
    pads_left = tokenizer.get("padding_side") == "left" or config["model_type"] == "xlnet"
    return ModelSource(
        location=location,
        fingerprint=content,
        hidden_size=hidden_size(config),
        longest_input=longest_input(config),
        head=head_of(folder),
        embedding="first" if is_bert_like(config) and not pads_left else "head",
        pads_left=pads_left,
    )


def head_of(folder: Path) -> Head | None:
    """The trained head of the model or adapter in `folder`, if it has one."""
    base, config = folders.base_of(folder), read_config(folders.config_folder(folder))
    if config.get("quantization_config"):
        raise quantised(base)
    shapes = read_shapes(weight_files(base))
    if base == folder:
        return read_head(config, shapes)
    adapted = {key.removeprefix(ADAPTED): shape for key, shape in read_shapes(folders.adapter_files(folder)).items()}
    # The task that the base model was saved for says nothing about the adapter's.
    return read_head({**config, "architectures": None}, adapted) or read_head(config, shapes)


def fingerprint(folder: Path) -> str:
    """A name for the content of the transformers model in `folder`."""
    return folders.digest(folder, model_files(folder))
