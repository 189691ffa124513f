"""Whether a checkpoint has a classification head, and what its outputs are called."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from calibrant.models.config import Config
from calibrant.models.weights import Shapes

# The last layer of the heads in transformers. A model with two of these ends in the earlier one.
_LAST_LAYERS = (
    *("classifier.out_proj", "classifier.linear_out", "classifier", "classification_head.out_proj"),
    *("score.out_proj", "score", "logits_proj", "sequence_summary.summary"),
)
# Their weights may have a `classifier` too.
_OTHER_TASKS = re.compile(r"For(TokenClassification|MultipleChoice|QuestionAnswering|PreTraining)|LMHead")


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
