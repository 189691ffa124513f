"""Planning, second part: whether a model is fine-tuned or used as it is, and with which settings."""

from collections.abc import Sequence

from calibrant.classes import Classes
from calibrant.data.labels import match_label
from calibrant.errors import InputError
from calibrant.models.checkpoints.encoder_folders import inspect_encoder
from calibrant.models.checkpoints.folders import SETFIT_HEAD, SETFIT_SETTINGS, fetch
from calibrant.models.checkpoints.metadata import matching
from calibrant.models.checkpoints.source import Head, ModelSource, inspect_model, unnamed
from calibrant.models.recipe import DEFAULT_HEAD_SPEEDUP, Recipe, default_epochs, default_learning_rate
from calibrant.suites.parts import TrainingSpec
from calibrant.suites.schema import ModelSpec

_RECIPE_KEYS = ("learning_rate", "epochs", "batch_size", "weight_decay", "schedule", "warmup", "max_grad_norm")


def inspect(location: str, finetune: bool | str | None, trust_pickle: bool) -> ModelSource:
    """The model at `location`, read as the kind that its files and `finetune` make it."""
    if finetune == "head":
        return inspect_encoder(location)
    if finetune or not matching(fetch(location), [SETFIT_HEAD, SETFIT_SETTINGS]):
        return inspect_model(location)
    if not trust_pickle:
        raise InputError(
            f"{location} is a SetFit model, whose head is a pickle that can run any code; if you trust it, set "
            "trust_pickle: true (--trust-pickle), or else train a new head with finetune: head (--head)"
        )
    from calibrant.models.checkpoints.setfit import inspect_setfit

    return inspect_setfit(location)


def is_used_as_is(spec: ModelSpec, source: ModelSource) -> bool:
    stated = [key for key in _RECIPE_KEYS if getattr(spec, key) != ModelSpec.model_fields[key].default]
    if spec.finetune == "head" and stated:
        raise InputError(f"{spec.id} stays frozen, so {stated[0]} would do nothing; remove it, or set finetune: true")
    if spec.finetune is False and source.labels is None:
        raise InputError(f"{spec.id} has no classification head, so it cannot be used as it is; set finetune: true")
    if spec.finetune or source.head is None:
        return False
    if source.head.other_task:
        raise InputError(
            f"{spec.id} was trained for {source.head.other_task}, so its outputs are not chances of one label; "
            "set finetune: true"
        )
    if spec.finetune is None and (given := sorted(spec.model_fields_set & {"learning_rate", "epochs"})):
        raise InputError(
            f"{spec.id} is already fine-tuned, so {given[0]} would do nothing; remove it, or set finetune: true"
        )
    return True


def max_length(spec: ModelSpec, source: ModelSource) -> int:
    longest = source.longest_input
    if spec.max_length and longest and spec.max_length > longest:
        raise InputError(f"{spec.id} takes at most {longest} tokens, not {spec.max_length}; lower max_length")
    return spec.max_length or source.default_length


def recipe(spec: ModelSpec, source: ModelSource, rows: int, training: TrainingSpec, seed: int) -> Recipe:
    return Recipe(
        learning_rate=spec.learning_rate or default_learning_rate(source.hidden_size),
        epochs=spec.epochs or default_epochs(rows, spec.batch_size),
        batch_size=spec.batch_size,
        weight_decay=spec.weight_decay,
        schedule=spec.schedule,
        warmup=spec.warmup,
        max_grad_norm=spec.max_grad_norm,
        max_length=max_length(spec, source),
        seed=seed,
        # A stated rate is the whole model's, and SNGP's head is scaled to suit the encoder's rate.
        head_speedup=1.0 if spec.learning_rate or training.name == "sngp" else DEFAULT_HEAD_SPEEDUP,
        **training.recipe_settings,
    )


def head_classes(spec: ModelSpec, head: Head, data_labels: Sequence[str]) -> Classes:
    """The classes of a model that is used as it is."""
    if head.bad_names and not spec.labels:
        raise InputError(
            f"{spec.id} has {head.size} output(s), but {head.bad_names}; correct its config.json, or name its "
            "classes in order with labels: [...]"
        )
    names = head.labels
    if names == unnamed(len(names)) and any(match_label(label, list(names)) is None for label in data_labels):
        names = head.other_labels or names
    if (
        head.size == 1
        and len(others := [label for label in data_labels if match_label(label, [names[1]]) is None]) == 1
    ):
        # A lone logit is named after the class that it stands for, and the other class has no name.
        names = (others[0], names[1]) if len(data_labels) == 2 else names
    return match_classes(spec, names, data_labels)


def match_classes(spec: ModelSpec, model_labels: Sequence[str], data_labels: Sequence[str]) -> Classes:
    """By name, because a model and a dataset often number the same classes differently."""
    if spec.labels and len(spec.labels) != len(model_labels):
        raise InputError(f"{spec.id} has {len(model_labels)} classes; list that many labels, in their order")
    names = list(spec.labels or model_labels)
    columns = [match_label(label, names) for label in data_labels]
    if None in columns or len(set(columns)) < len(columns):
        unmatched = next(
            label for label, c in zip(data_labels, columns, strict=True) if c is None or columns.count(c) > 1
        )
        shown = ", ".join(names[:4]) + (", ..." if len(names) > 4 else "")
        raise InputError(
            f"{spec.id} has no class of its own for {unmatched!r} (it has {shown}); name its outputs in order with "
            "labels: [...], or set finetune: true"
        )
    column_of = tuple(column for column in columns if column is not None)
    for label, column in zip(data_labels, column_of, strict=True):
        names[column] = label
    return Classes(tuple(names), column_of)
