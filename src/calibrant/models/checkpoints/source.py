"""What planning needs to know of a model: its size, whether it has a trained head, and what its classes are called."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from calibrant.models.checkpoints import folders
from calibrant.models.checkpoints.folders import fetch, model_files
from calibrant.models.checkpoints.metadata import (
    Config,
    Shapes,
    hidden_size,
    is_bert_like,
    longest_input,
    optional_json,
    quantised,
    read_config,
    read_shapes,
    weight_files,
)
from calibrant.models.recipe import Embedding

# The last layer of the heads in transformers. A model with two of these ends in the earlier one.
_LAST_LAYERS = (
    *("classifier.out_proj", "classifier.linear_out", "classifier", "classification_head.out_proj"),
    *("score.out_proj", "score", "logits_proj", "sequence_summary.summary"),
)
# Their weights may have a `classifier` too.
_OTHER_TASKS = re.compile(r"For(TokenClassification|MultipleChoice|QuestionAnswering|PreTraining)|LMHead")
# What PEFT puts before the names of the weights that it saves.
ADAPTED = "base_model.model."


@dataclass(frozen=True)
class Head:
    """A trained head of `size` logits. A lone logit z stands for two classes, as (0, z)."""

    size: int
    # One for each class; LABEL_0 and so on where config.json has no usable names.
    labels: tuple[str, ...]
    # The order of label2id, where it is another.
    other_labels: tuple[str, ...] = ()
    # Why config.json's names cannot be used, if so.
    bad_names: str = ""
    # "multi-label classification" or "regression", where its logits are not those of a softmax.
    other_task: str = ""


def read_head(config: Config, shapes: Shapes) -> Head | None:
    """The weights decide whether there is a head and how large it is, and config.json only names its outputs."""
    architectures = " ".join(map(str, config.get("architectures") or []))
    size = next((shapes[key][0] for name in _LAST_LAYERS if shapes.get(key := f"{name}.weight")), None)
    if "ForSequenceClassification" in architectures:
        size = size or len(config.get("id2label") or ()) or 2
    elif not size or _OTHER_TASKS.search(architectures):
        return None
    tasks = {"multi_label_classification": "multi-label classification", "regression": "regression"}
    task = tasks.get(str(config.get("problem_type")), "") if size > 1 else ""
    numbered = unnamed(max(size, 2))
    if not (id2label := config.get("id2label")):
        names = numbered
    elif not (names := _in_order(id2label.items() if isinstance(id2label, dict) else [])):
        return Head(size, numbered, bad_names="its id2label does not map numbers to names", other_task=task)
    elif size == len(names) == 1:
        names = numbered if names == ("LABEL_0",) else (f"not {names[0]}", names[0])
    elif len(names) != len(numbered):
        return Head(size, numbered, bad_names=f"its id2label names {len(names)} outputs", other_task=task)
    label2id = config.get("label2id")
    others = _in_order((i, name) for name, i in (label2id.items() if isinstance(label2id, dict) else []))
    differs = len(others) == len(names) and others not in (names, numbered)
    return Head(size, names, others if differs else (), other_task=task)


def unnamed(classes: int) -> tuple[str, ...]:
    """What transformers calls classes that were trained as numbers."""
    return tuple(f"LABEL_{i}" for i in range(classes))


def _in_order(pairs: Iterable[tuple[Any, Any]]) -> tuple[str, ...]:
    try:
        return tuple(name for _, name in sorted((int(number), str(name)) for number, name in pairs))
    except (TypeError, ValueError):
        return ()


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
    # The format whose files `fingerprint` covers.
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
    content = folders.digest(folder, model_files(folder))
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
