"""What a suite file may say. docs/suites.md describes each key."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from calibrant.data import DATASETS
from calibrant.data.answer_table import AnswerTable
from calibrant.errors import unknown_name
from calibrant.models.recipe import Precision, Schedule
from calibrant.models.source import locate
from calibrant.suites.dataset import DatasetSpec, Limits
from calibrant.suites.parts import DistanceSpec, MethodSpec, Name, Section, TrainingSpec
from calibrant.suites.values import Count, Location, Noises, Several, Share, TablePath

__all__ = ["OWN", "Ablation", "DatasetSpec", "Limits", "ModelSpec", "Suite"]

OWN = "own"
_ANSWER_COLUMNS = ("predicted", "score", "probabilities")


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
    revision: Name | None = None
    finetune: bool | Literal["head"] | None = None
    prefix: Annotated[str, Field(max_length=1000)] = ""
    trust_pickle: bool = False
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

    @model_validator(mode="after")
    def _revision_is_on_the_hub(self) -> Self:
        if self.revision and Path(self.id).is_absolute():
            raise ValueError(f"revision pins a model on the Hub, and {self.id} is a folder; remove it")
        return self

    @property
    def location(self) -> str:
        """The folder, or the Hub id with any revision."""
        return f"{self.id}@{self.revision}" if self.revision else self.id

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


class Origin(NamedTuple):
    """The file that a suite came from: one that states a name, one named by its file, or the data of `--data`."""

    path: Path
    kind: Literal["named suite", "unnamed suite", "data"]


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
    # Null turns off the one that a table of predictions gets by default.
    reference_encoder: Location | None = None
    regression_tolerance: Annotated[float, Field(ge=0, lt=1)] = 0.02
    fail_on_regression: bool = False
    report_texts: bool = True
    ece_bins: Annotated[int, Field(ge=1, le=1000)] = 10
    resamples: Annotated[int, Field(ge=20, le=100_000)] = 1000

    _origin: Origin | None = None

    @property
    def origin(self) -> Origin | None:
        """By this a store tells two suites of one name apart."""
        return self._origin

    def coming_from(self, origin: Origin) -> Self:
        """The same suite, with its origin."""
        copy = self.model_copy()
        copy._origin = origin
        return copy

    @field_validator("reference_encoder")
    @classmethod
    def _folder_or_hub_id(cls, given: str | None, info: ValidationInfo) -> str | None:
        return given and locate(given, info.context or Path.cwd())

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
            tables = [model.label for model in models if model.predictions]
            dataset.check_models(tables, others=len(models) - len(tables))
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
