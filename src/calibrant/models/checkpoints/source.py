"""What planning needs to know of a model: its size, whether it has a trained head, and what its classes are called.

It is read from the settings and the shapes of the weights, without loading the model.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

from safetensors import safe_open

from calibrant.errors import InputError, one_line
from calibrant.models.checkpoints import encoder_folders, folders
from calibrant.models.checkpoints.folders import Config, optional_json, read_config, weight_files
from calibrant.models.formats import ENCODER, READY, ModelFormat
from calibrant.models.recipe import Embedding

Shapes = dict[str, tuple[int, ...]]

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


@dataclass(frozen=True)
class ModelSource:
    """A model as it was given: `location` is a Hub id or an absolute folder."""

    location: str
    format: ModelFormat
    fingerprint: str
    hidden_size: int
    longest_input: int | None
    # The `max_length` of a suite that states none.
    default_length: int
    embedding: Embedding
    # None until it has been fine-tuned.
    head: Head | None = None
    pads_left: bool = False
    # Whether it has been trained for some classes, even if its head is not used.
    was_tuned: bool = False
    # For a model on the Hub.
    commit: str | None = None

    def unchanged_folder(self) -> Path:
        """Its folder, provided that it still holds what a run's keys were computed from."""
        folder = self.format.fetch(self.location)
        if self.format.fingerprint(folder) != self.fingerprint:
            raise InputError(f"the files of {self.location} have changed since the run was planned; run it again")
        return folder


def inspect_model(location: str) -> ModelSource:
    """The transformers model or PEFT adapter at a Hub id or an absolute path. Raises InputError for bad files."""
    folder = READY.fetch(location)
    fingerprint, config = READY.fingerprint(folder), read_config(folders.config_folder(folder))
    tokenizer = optional_json(folders.tokenizer_folder(folder), "tokenizer_config.json")
    pads_left = tokenizer.get("padding_side") == "left" or config["model_type"] == "xlnet"
    reads_first = config["model_type"] in _BERT_LIKE and config.get("classifier_pooling") != "mean" and not pads_left
    longest = longest_input(config)
    return ModelSource(
        location=location,
        format=READY,
        fingerprint=fingerprint,
        hidden_size=_hidden_size(config),
        longest_input=longest,
        default_length=min(256, longest or 256),
        embedding="first" if reads_first else "head",
        head=(head := head_of(folder)),
        was_tuned=head is not None,
        pads_left=pads_left,
        commit=folders.commit_of(location, folder),
    )


def inspect_encoder(location: str) -> ModelSource:
    """The sentence encoder at a Hub id or an absolute path. Raises InputError for bad files."""
    folder = ENCODER.fetch(location)
    fingerprint, body = ENCODER.fingerprint(folder), encoder_folders.body_folder(folder)
    config = read_config(body)
    has_head = _read_head(config, read_shapes(weight_files(body))) is not None
    longest = longest_input(config)
    return ModelSource(
        location=location,
        format=ENCODER,
        fingerprint=fingerprint,
        hidden_size=_hidden_size(config),
        longest_input=longest,
        default_length=min(filter(None, [encoder_folders.stated_length(folder), longest]), default=512),
        # It is part of a stored result's key, so only the encoders that need "encode" have it.
        embedding="encode" if encoder_folders.has_own_processing(folder) else "first",
        was_tuned=has_head or bool(folders.matching(folder, [folders.SETFIT_HEAD, folders.SETFIT_SETTINGS])),
        commit=folders.commit_of(location, folder),
    )


def head_of(folder: Path) -> Head | None:
    """The trained head of the model or adapter in `folder`, if it has one."""
    base, config = folders.base_of(folder), read_config(folders.config_folder(folder))
    if config.get("quantization_config"):
        raise _quantised(base)
    shapes = read_shapes(weight_files(base))
    if base == folder:
        return _read_head(config, shapes)
    adapted = {key.removeprefix(ADAPTED): shape for key, shape in read_shapes(folders.adapter_files(folder)).items()}
    # The task that the base model was saved for says nothing about the adapter's.
    return _read_head({**config, "architectures": None}, adapted) or _read_head(config, shapes)


def _read_head(config: Config, shapes: Shapes) -> Head | None:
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


def first_position(model_type: str, pad_id: int | None) -> int:
    return (1 if pad_id is None else pad_id) + 1 if model_type in _OFFSET_POSITIONS else 0


def longest_input(config: Config) -> int | None:
    """How many tokens the model takes, if it has a limit."""
    positions = _size(config, "max_position_embeddings", "n_positions", "max_seq_len")
    return positions and positions - first_position(config["model_type"], config.get("pad_token_id"))


def _hidden_size(config: Config) -> int:
    return _size(config, "hidden_size", "dim", "d_model", "n_embd", "emb_dim") or 768


def _size(config: Config, *names: str) -> int | None:
    sizes = ((config.get("text_config") or config).get(name) for name in names)
    return next((size for size in sizes if isinstance(size, int) and size > 0), None)


def _quantised(folder: Path) -> InputError:
    return InputError(f"{folder} holds quantised weights; {folders.FLOAT_REMEDY}")


def read_shapes(files: Iterable[Path]) -> Shapes:
    """The shape of each tensor by name. Raises InputError for damaged or quantised files."""
    shapes: Shapes = {}
    for path in (path for path in files if path.suffix != ".json"):
        try:
            tensors = _safetensors(path) if path.suffix == ".safetensors" else _torch_tensors(path)
        except Exception as error:  # a damaged pickle can raise anything
            raise InputError(f"{path} cannot be read ({one_line(error, 80)}); download or save it again") from error
        if any("_packed_params" in name or (name.endswith("weight") and not real) for name, _, real in tensors):
            raise _quantised(path.parent)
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
