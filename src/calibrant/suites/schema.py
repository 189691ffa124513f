"""What a suite file may say. docs/suites.md describes each key."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PrivateAttr,
    ValidationInfo,
    field_validator,
    model_validator,
)

from calibrant.data import DATASETS
from calibrant.data.answer_table import AnswerTable
from calibrant.data.own import TABLE_SHIFTS, OwnData
from calibrant.errors import unknown_name
from calibrant.models.recipe import Precision, Schedule
from calibrant.models.source import locate
from calibrant.noise import NOISES
from calibrant.suites.parts import DistanceSpec, MethodSpec, Name, Section, TrainingSpec

T = TypeVar("T")

OWN = "own"
_OUR_SETS = {"train", "calibration", "test", "traffic", "out_of_scope", "noise_mean", "own_source", *TABLE_SHIFTS}
_ANSWER_COLUMNS = ("predicted", "score", "probabilities")
Count = Annotated[int, Field(ge=1)]
Location = Annotated[str, Field(min_length=1)]
Share = Annotated[float, Field(gt=0, lt=1)]
# A list of at least one, which may be written as a bare value.
Several = Annotated[list[T], BeforeValidator(lambda v: v if isinstance(v, list) else [v]), Field(min_length=1)]


def _known_levels(noise: dict[str, list[int]]) -> dict[str, list[int]]:
    for name, levels in noise.items():
        known = sorted(NOISES.get(name).levels)
        if wrong := [level for level in levels if level not in known]:
            raise ValueError(f"{name} has no level {wrong[0]}; use {', '.join(map(str, known))}")
    return {name: sorted(set(levels)) for name, levels in noise.items()}


def _unused_name(shift: str) -> str:
    noise, _, level = shift.rpartition("-")
    is_noise = noise in NOISES.names() and level.isdigit()
    if shift.lower() in _OUR_SETS or shift.startswith("spare") or "/" in shift or is_noise:
        raise ValueError(f"{shift!r} is kept for one of calibrant's own sets of rows; call the shift something else")
    return shift


def _from_suite_folder(given: str, info: ValidationInfo) -> str:
    return str(((info.context or Path.cwd()) / Path(given).expanduser()).resolve())


Noises = Annotated[dict[str, Several[int]], AfterValidator(_known_levels)]
TablePath = Annotated[Location, AfterValidator(_from_suite_folder)]


class Limits(Section):
    train: Count | None = None
    validation: Count | None = None
    test: Count | None = None


class DatasetSpec(Section):
    shorthand = "name"
    name: Name
    limit: Limits = Limits()
    noise: Noises | None = None
    ood_sources: Several[Name] | None = None
    # The rest describe the user's own data.
    file: TablePath | None = None
    hub: Name | None = None
    config: Name | None = None
    train: Location | None = None
    validation: Location | None = None
    test: Location | None = None
    text: Annotated[Several[Name], Field(max_length=2)] | None = None
    label: Name | None = None
    out_of_scope: Several[Name] | None = None
    out_of_scope_file: TablePath | None = None
    traffic: TablePath | None = None
    shifts: dict[Annotated[Name, AfterValidator(_unused_name)], TablePath] = Field(default_factory=dict)
    encoding: Name | None = None
    # Tables of predictions bring their own rows, so a dataset that has no other model needs only a name.
    _only_predictions: bool = PrivateAttr(default=False)

    @field_validator("train", "validation", "test")
    @classmethod
    def _table_or_hub_split(cls, given: str | None, info: ValidationInfo) -> str | None:
        return given if given is None or info.data.get("hub") else _from_suite_folder(given, info)

    @field_validator("limit", mode="before")
    @classmethod
    def _one_limit_for_all(cls, given: Any) -> Any:
        return given if isinstance(given, dict) else dict.fromkeys(Limits.model_fields, given)

    @model_validator(mode="after")
    def _known(self) -> Self:
        if self.file and (self.hub or self.train or self.validation or self.test):
            raise ValueError("file is one table to be split, so it goes with none of hub, train, validation and test")
        return self

    def check_models(self, models: list["ModelSpec"]) -> None:
        """Refuses a dataset that lacks the rows which its models need."""
        self._only_predictions = all(model.predictions for model in models)
        if self.own is not None:
            return
        if stray := sorted(self.model_fields_set - {"name", "limit", "noise", "ood_sources"}):
            raise ValueError(f"{stray[0]} describes your own data; add file, train or hub to {self.name}")
        if table := next((model for model in models if model.predictions), None):
            raise ValueError(
                f"{self.name} has no train, and is for both {table.label} and a model; add train, or list each "
                "model's datasets"
            )
        DATASETS.get(self.name)

    @property
    def own(self) -> OwnData | None:
        """The user's own data, or None for a built-in dataset."""
        if not (self.file or self.train or self.hub or self._only_predictions):
            return None
        return OwnData(
            name=self.name,
            train=self.file or self.train or ("train" if self.hub else None),
            validation=self.validation,
            test=self.test,
            hub=self.hub,
            config=self.config,
            text=self.text,
            label=self.label,
            out_of_scope=self.out_of_scope or (),
            out_of_scope_file=self.out_of_scope_file,
            traffic=self.traffic,
            shifts=self.shifts,
            encoding=self.encoding,
        )


class ModelSpec(Section):
    shorthand = "id"
    # A table of any classifier's answers, and its columns. Its path is then the id.
    predictions: TablePath | None = None
    predicted: Name | None = None
    score: Name | None = None
    probabilities: Name | Annotated[list[Name], Field(min_length=2)] | None = None
    id: Location
    name: Name | None = None
    datasets: Several[Name] | None = None
    finetune: bool | None = None
    labels: Several[Name] | None = None
    learning_rate: Share | None = None
    epochs: Annotated[Count, Field(le=10_000)] | None = None
    batch_size: Annotated[Count, Field(le=10_000_000)] = 32
    weight_decay: Annotated[float, Field(ge=0)] = 0.01
    schedule: Schedule = "linear"
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.06
    max_grad_norm: Annotated[float, Field(gt=0)] = 1.0
    max_length: Annotated[int, Field(ge=8, le=1_000_000)] | None = None
    precision: Precision | Literal["auto"] = "auto"

    @classmethod
    def _keys(cls, given: dict[Any, Any]) -> dict[Any, Any]:
        keys = [key for key, value in super()._keys(given).items() if value != cls.model_fields[key].default]
        if not (table := given.get("predictions")):
            if stray := [key for key in keys if key in _ANSWER_COLUMNS]:
                raise ValueError(f"{stray[0]} names a column in a table of predictions; add predictions")
            return given
        allowed = {"predictions", "name", "datasets", *_ANSWER_COLUMNS}
        if stray := [key for key in keys if key not in allowed and (key, given[key]) != ("id", table)]:
            raise ValueError(f"{stray[0]} is for a model, and predictions is a table of answers; remove one")
        return given | {"id": table}

    @field_validator("id")
    @classmethod
    def _folder_or_hub_id(cls, given: str, info: ValidationInfo) -> str:
        return info.data.get("predictions") or locate(given, info.context or Path.cwd())

    @property
    def label(self) -> str:
        return self.name or (Path(self.id).stem if self.predictions else Path(self.id).name)

    @property
    def answers(self) -> AnswerTable | None:
        """The table of predictions, if that is what this classifier is."""
        if self.predictions is None:
            return None
        return AnswerTable(self.predictions, self.predicted, self.score, self.probabilities)

    def is_for(self, dataset: str) -> bool:
        return self.datasets is None or dataset in self.datasets


class Ablation(Section):
    """More cells on the same checkpoints. An axis left out is the suite's own."""

    datasets: Several[Name] | None = None
    training: Several[Name] | None = None
    methods: Several[MethodSpec] | None = None
    distances: Several[DistanceSpec] | None = None
    ood_sources: Several[Name] | None = None
    ood_sizes: Several[Count] | None = None


class Suite(Section):
    name: Name
    datasets: Several[DatasetSpec]
    models: Several[ModelSpec]
    training: Several[TrainingSpec] = Field(default=["standard"], validate_default=True)
    methods: Several[MethodSpec] = Field(default=["uncalibrated", "ts", "dac", "dac_plus"], validate_default=True)
    distances: Several[DistanceSpec] = Field(default=["knn"], validate_default=True)
    noise: Noises = Field(default_factory=dict)
    noise_max_words: Count | None = None
    ood_sources: Several[Name] | None = None
    ood_sizes: Several[Count] = Field(default=[1000])
    ablations: list[Ablation] = Field(default_factory=list)
    seeds: Several[Annotated[int, Field(ge=0, lt=2**31)]] = Field(default=[0], max_length=1000)
    split_seed: int = 0
    calibration_size: Count = 1000
    oos_rate: Share | None = None
    max_error: Share | None = None
    confidence: Annotated[float, Field(ge=0.5, lt=1)] = 0.95
    max_reject: Annotated[float, Field(ge=0, lt=1)] = 0.02
    report_texts: bool = True
    ece_bins: Annotated[int, Field(ge=1, le=1000)] = 10
    resamples: Annotated[int, Field(ge=20, le=100_000)] = 1000

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        datasets = [dataset.name for dataset in self.datasets]
        _distinct("datasets", datasets, "list it once")
        if OWN in datasets:
            raise ValueError(f"{OWN!r} names a dataset's own out-of-scope rows; call the dataset something else")
        _distinct("seeds", self.seeds, "list it once")
        for dataset in self.datasets:
            models = [model for model in self.models if model.is_for(dataset.name)]
            _distinct("models", [model.label for model in models], "give each its own name")
            if not models:
                raise ValueError(f"no model is for the dataset {dataset.name!r}; add it to a model's datasets")
            dataset.check_models(models)
        for axis in ("training", "methods", "distances"):
            _distinct(axis, [part.label for part in getattr(self, axis)], "give each its own label")
        choosers: list[ModelSpec | Ablation] = [*self.models, *self.ablations]
        for chooser in choosers:
            _among("dataset of this suite", chooser.datasets, datasets)
        for ablation in self.ablations:
            _among("training variant of this suite", ablation.training, [t.label for t in self.training])
        holders: list[Suite | DatasetSpec | Ablation] = [self, *self.datasets, *self.ablations]
        for holder in holders:
            _among("OOD source", holder.ood_sources, [OWN, *datasets, *DATASETS.names()])
        return self


def _distinct(axis: str, names: list[Any], remedy: str) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{axis} has {repeated[0]!r} twice; {remedy}")


def _among(kind: str, names: Iterable[str] | None, known: list[str]) -> None:
    for name in names or ():
        if name not in known:
            raise unknown_name(kind, name, set(known))
