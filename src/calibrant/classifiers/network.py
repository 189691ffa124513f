"""A model that calibrant runs itself, from a folder or the Hub: fine-tuned, as it is, or frozen under a new head."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from calibrant.classes import Classes
from calibrant.classifiers.base import AS_IS, Checkpoint, Classifier, Planning, checkpoint_name
from calibrant.classifiers.running import RunningCheckpoint
from calibrant.data import Corpus
from calibrant.data.labels import match_label
from calibrant.errors import InputError
from calibrant.files.columns import is_name
from calibrant.models.checkpoints.folders import SETFIT_HEAD, SETFIT_SETTINGS, fetch, locate, matching
from calibrant.models.checkpoints.source import Head, ModelSource, inspect_encoder, inspect_model, unnamed
from calibrant.models.formats import HEAD, SETFIT
from calibrant.models.recipe import (
    DEFAULT_HEAD_SPEEDUP,
    Precision,
    Recipe,
    Schedule,
    default_epochs,
    default_learning_rate,
)
from calibrant.suites.parts import Count, Location, Name, Several, Share, TrainingSpec, variants_of
from calibrant.suites.planned_data import PlannedData
from calibrant.suites.schema import DatasetSpec, Suite
from calibrant.tasks.embed import PlannedModel
from calibrant.tasks.finetune import FineTune, FitHead
from calibrant.tasks.prepare import UnpickleHead

_RECIPE_KEYS = ("learning_rate", "epochs", "batch_size", "weight_decay", "schedule", "warmup", "max_grad_norm")


class Network(Classifier):
    """A model to run. A bare value is its `id`."""

    shorthand = "id"
    id: Location
    """A folder or a Hub id. `org/name@revision` pins a revision."""
    revision: Name | None = None
    """The Hub commit, tag or branch. By default `main`."""
    finetune: bool | Literal["head"] | None = None
    """`true` trains all of it, `head` only a linear head, and `false` nothing. By default a model is fine-tuned unless
    it already has a classification head."""
    prefix: Annotated[str, Field(max_length=1000)] = ""
    """Goes before each text, for a model that wants one, such as `"query: "`."""
    trust_pickle: bool = False
    """Consent to open a SetFit head, which is a pickle and can run any code."""
    labels: Several[Name] | None = None
    """The names of a ready model's outputs, in order. By default its `id2label`. They are matched to the data by
    name."""
    learning_rate: Share | None = None
    """AdamW's rate for the whole model. By default 5e-5 × (768 / width)², kept within 1e-5 and 5e-4, and ten times that
    for the last layer."""
    epochs: Annotated[Count, Field(le=10_000)] | None = None
    """By default 3, or up to 20 if that is needed to reach 300 steps."""
    batch_size: Annotated[Count, Field(le=10_000_000)] = 32
    """Rows in a training step."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.01
    """AdamW's decay, of matrices only."""
    schedule: Schedule = "linear"
    """After the warm-up, the rate falls to zero (`linear`) or stays (`constant`)."""
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.06
    """The share of the steps over which the rate rises."""
    max_grad_norm: Annotated[float, Field(gt=0)] = 1.0
    """The length to which the gradient is clipped."""
    max_length: Annotated[int, Field(ge=8, le=1_000_000)] | None = None
    """The tokens at which a text is cut. By default 256, or a sentence encoder's own limit."""
    precision: Precision | Literal["auto"] = "auto"
    """`float32`, `bfloat16` or `float16`. `auto` is the device's fastest, which a CPU uses for training only."""

    @field_validator("id")
    @classmethod
    def _folder_or_hub_id(cls, given: str, info: ValidationInfo) -> str:
        return locate(given, info.context or Path.cwd())

    @model_validator(mode="after")
    def _revision_is_on_the_hub(self) -> Self:
        if self.revision and Path(self.id).is_absolute():
            raise ValueError(f"revision pins a model on the Hub, and {self.id} is a folder; remove it")
        return self

    @property
    def location(self) -> str:
        return f"{self.id}@{self.revision}" if self.revision else self.id

    @property
    def label(self) -> str:
        return self.name or Path(self.id).name

    def ways_of_training(self, suite: Suite) -> int:
        return 1 if self.finetune in (False, "head") else len(variants_of(suite.training))

    def checkpoints(self, dataset: DatasetSpec, planning: Planning) -> Iterator[Checkpoint]:
        source = planning.once(_inspect, planning.suite.at_commit(self.location), self.finetune, self.trust_pickle)
        as_is, longest = self._is_used_as_is(source), source.longest_input
        if self.max_length and longest and self.max_length > longest:
            raise InputError(f"{self.id} takes at most {longest} tokens, not {self.max_length}; lower max_length")
        data, precision = planning.corpora.planned(dataset, train_is_seen=as_is), self._output_precision(planning)
        model = PlannedModel(
            source, None, self.max_length or source.default_length, precision, source.format, self.prefix
        )
        plan = self._as_is if as_is else self._with_head if self.finetune == "head" else self._fine_tuned
        return plan(model, data, planning)

    def _as_is(self, model: PlannedModel, data: PlannedData, planning: Planning) -> Iterator[Checkpoint]:
        assert model.source.head is not None
        classes = head_classes(self.id, model.source.head, self.labels, data.corpus)
        if classes.refusals and len(learnt := data.corpus.out_of_scope_train) and not data.corpus.is_cut_from_train:
            # It has a class for these rows, so it was trained on them.
            unseen = data.corpus.out_of_scope_own.without(set(learnt.examples))
            data = PlannedData.of(data.spec, data.corpora, replace(data.corpus, out_of_scope_own=unseen))
        step = UnpickleHead(self.label, model.source) if model.format == SETFIT else None
        for seed in planning.suite.seeds:
            yield RunningCheckpoint.of(
                replace(model, trained=step.ref if step else None), step, data.drawn_by(seed), classes, seed, AS_IS
            )

    def _with_head(self, encoder: PlannedModel, data: PlannedData, planning: Planning) -> Iterator[Checkpoint]:
        """The fit is deterministic, so the seeds share one head."""
        names = data.corpus.label_names
        step = FitHead(f"{data.name}/{self.label}/{self.training_label(HEAD.name)}", data.train, names, encoder)
        for seed in planning.suite.seeds:
            yield RunningCheckpoint.of(step.model, step, data.drawn_by(seed), Classes.in_order(names), seed, HEAD.name)

    def _fine_tuned(self, model: PlannedModel, data: PlannedData, planning: Planning) -> Iterator[Checkpoint]:
        names, artifacts = data.corpus.label_names, planning.artifacts
        for training, seed in product(variants_of(planning.suite.training), planning.suite.seeds):
            name = checkpoint_name(data, self.label, self.training_label(training.label), seed)
            recipes = (self._recipe(model, data, training, seed, each) for each in self._training_precisions(planning))
            steps = [FineTune(name, data.train, names, model.source, recipe, self.prefix) for recipe in recipes]
            # Reuse a stored model of any allowed precision, float32 first: another CPU must not train it again.
            stored = [each for each in steps if artifacts is not None and artifacts.has(each.ref)]
            step = min(stored, key=lambda each: each.recipe.precision != "float32", default=steps[0])
            trained = replace(model, trained=step.ref)
            yield RunningCheckpoint.of(trained, step, data, Classes.in_order(names), seed, training.label)

    def _output_precision(self, planning: Planning) -> Precision:
        if self.precision != "auto":
            return self.precision
        # So that an export gives what was certified on any CPU.
        return "float32" if "cpu" in planning.device.split(", ") else planning.precision

    def _training_precisions(self, planning: Planning) -> Sequence[Precision]:
        """Those that will do, the preferred one first."""
        if self.precision == "auto" and "cpu" in planning.device.split(", "):
            return [planning.precision, "float32", "bfloat16"]
        return [self._output_precision(planning)]

    def _recipe(
        self, model: PlannedModel, data: PlannedData, training: TrainingSpec, seed: int, precision: Precision
    ) -> Recipe:
        settings: dict[str, Any] = {key: getattr(self, key) for key in _RECIPE_KEYS} | training.recipe_settings
        settings["learning_rate"] = self.learning_rate or default_learning_rate(model.source.hidden_size)
        settings["epochs"] = self.epochs or default_epochs(data.train.size, self.batch_size)
        # A stated rate is the whole model's, and SNGP's head is scaled to suit the encoder's rate.
        settings["head_speedup"] = 1.0 if self.learning_rate or training.name == "sngp" else DEFAULT_HEAD_SPEEDUP
        return Recipe(max_length=model.max_length, seed=seed, precision=precision, **settings)

    def _is_used_as_is(self, source: ModelSource) -> bool:
        stated = [key for key in _RECIPE_KEYS if getattr(self, key) != Network.model_fields[key].default]
        if self.finetune == "head" and stated:
            raise InputError(
                f"{self.id} stays frozen, so {stated[0]} would do nothing; remove it, or set finetune: true"
            )
        if self.finetune is False and source.head is None:
            raise InputError(f"{self.id} has no classification head, so it cannot be used as it is; set finetune: true")
        if self.finetune or source.head is None:
            return False
        if source.head.other_task:
            raise InputError(
                f"{self.id} was trained for {source.head.other_task}, so its outputs are not chances of one label; "
                "set finetune: true"
            )
        if self.finetune is None and (given := sorted(self.model_fields_set & {"learning_rate", "epochs"})):
            raise InputError(
                f"{self.id} is already fine-tuned, so {given[0]} would do nothing; remove it, or set finetune: true"
            )
        return True


def _inspect(location: str, finetune: bool | str | None, trust_pickle: bool) -> ModelSource:
    """The model at `location`, read in the format that its files and `finetune` make it."""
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


def head_classes(model: str, head: Head, stated: Sequence[str] | None, corpus: Corpus) -> Classes:
    """The classes of the model called `model`. `stated` names its outputs in place of its own config.

    They are matched to the data's labels by name, because the two often number them differently.
    """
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
