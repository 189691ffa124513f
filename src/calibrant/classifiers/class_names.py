"""Matches a ready model's outputs to a dataset's labels: by name, because the two often number them differently."""

from collections.abc import Sequence
from dataclasses import replace

from calibrant.classes import Classes
from calibrant.data import Corpus
from calibrant.data.labels import match_label
from calibrant.errors import InputError
from calibrant.files.columns import is_name
from calibrant.models.checkpoints.source import Head, unnamed


def head_classes(model: str, head: Head, stated: Sequence[str] | None, corpus: Corpus) -> Classes:
    """The classes of the model called `model`. `stated` names its outputs in place of its own config."""
    names, data_labels = head.labels, corpus.label_names
    if head.bad_names and not stated:
        raise InputError(
            f"{model} has {head.size} output(s), but {head.bad_names}; correct its config.json, or name its "
            "classes in order with labels: [...]"
        )
    if stated and len(stated) != len(names):
        raise InputError(f"{model} has {len(names)} classes; list that many labels, in their order")
    if names == unnamed(len(names)) and any(match_label(label, list(names)) is None for label in data_labels):
        names = head.other_labels or names
    if head.size == 1 and len(data_labels) == 2:
        # A lone logit is named after the class that it stands for, and the other class has no name.
        others = [label for label in data_labels if match_label(label, [names[1]]) is None]
        names = (others[0], names[1]) if len(others) == 1 else names
    classes = match_classes(model, stated or names, data_labels)
    unused = [k for k in range(len(classes.names)) if k not in classes.column_of]
    refusals = (k for k in unused if match_label(classes.names[k], corpus.out_of_scope_labels) is not None)
    return replace(classes, refusals=tuple(refusals))


def match_classes(model: str, model_labels: Sequence[str], data_labels: Sequence[str]) -> Classes:
    names, column_of = list(model_labels), list[int]()
    for label in data_labels:
        if (column := match_label(label, model_labels)) is None or column in column_of:
            shown = ", ".join(model_labels[:4]) + (", ..." if len(names) > 4 else "")
            named = repr(label) if is_name(label) else "one of the data's labels"
            raise InputError(
                f"{model} has no class of its own for {named} (it has {shown}); name its outputs in order with "
                "labels: [...], or set finetune: true"
            )
        names[column] = label
        column_of.append(column)
    return Classes(tuple(names), tuple(column_of))
