"""What a suite file may say. Each key's docstring is its line in docs/reference/suite-keys.md."""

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
from calibrant.models.checkpoints.folders import locate
from calibrant.models.recipe import Precision, Schedule
from calibrant.suites.dataset import DatasetSpec, Limits
from calibrant.suites.parts import DistanceSpec, MethodSpec, Name, Section, TrainingSpec
from calibrant.suites.values import Count, Location, Noises, Several, Share, TablePath

__all__ = ["OWN", "Ablation", "DatasetSpec", "Limits", "ModelSpec", "Suite"]

OWN = "own"
_ANSWER_COLUMNS = ("predicted", "score", "probabilities")


class ModelSpec(Section):
    """A classifier to measure. A bare value is its `id`."""

    shorthand = "id"
    predictions: TablePath | None = None
    """In place of `id`, a table of any classifier's answers to real messages."""
    predicted: Name | None = None
    """That table's column of the predicted label. By default it is found by its name."""
    score: Name | None = None
    """That table's column of the classifier's score. By default it is found by its name."""
    probabilities: Name | Annotated[list[Name], Field(min_length=2)] | None = None
    """That table's columns of each label's probability: their prefix, or a list. By default found by name."""
    id: Location
    """A folder or a Hub id. `org/name@revision` pins a revision."""
    name: Name | None = None
    """What the results call it. By default the last part of `id`, or the stem of `predictions`."""
    datasets: Several[Name] | None = None
    """The names of the datasets that it runs on. By default all."""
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
    """More methods fitted on the same checkpoints, outside the leaderboard. A key left out is the suite's own."""

    datasets: Several[Name] | None = None
    """The names of the suite's datasets that it covers."""
    training: Several[Name] | None = None
    """The labels of the suite's training variants that it covers."""
    methods: Several[MethodSpec] | None = None
    """The methods to fit."""
    distances: Several[DistanceSpec] | None = None
    """The distances to give them."""
    ood_sources: Several[Name] | None = None
    """The OOD sources to give them."""
    ood_sizes: Several[Count] | None = None
    """How many rows of each source they get."""


class Origin(NamedTuple):
    """The file that a suite came from: one that states a name, one named by its file, or the data of `--data`."""

    path: Path
    kind: Literal["named suite", "unnamed suite", "data"]


class Suite(Section):
    """What to measure. Every combination of its datasets, models, training variants, seeds and methods is run."""

    name: Name
    """Runs of one name are compared over time. By default the file's stem."""
    datasets: Several[DatasetSpec]
    """Built-in datasets or your own."""
    models: Several[ModelSpec]
    """The classifiers to measure."""
    training: Several[TrainingSpec] = Field(default=["standard"], validate_default=True)
    """How a model is fine-tuned: `standard`, `label_smoothing` (with `alpha`, 0.1) or `sngp`."""
    methods: Several[MethodSpec] = Field(default=["uncalibrated", "ts", "dac", "dac_plus"], validate_default=True)
    """The calibration methods to fit and score."""
    distances: Several[DistanceSpec] = Field(default=["knn"], validate_default=True)
    """For the methods that take a distance."""
    noise: Noises = Field(default_factory=dict)
    """The levels of each kind of noise to score under, as in `{keyboard: [1, 3]}`."""
    noise_max_words: Count | None = None
    """The most words of a text that noise edits. By default there is no cap."""
    ood_sources: Several[Name] | None = None
    """Datasets whose training rows stand for out-of-scope messages in a fit. `own` is the dataset's own out-of-scope
    rows, other than test rows. By default each dataset names its own."""
    ood_sizes: Several[Count] = Field(default=[1000])
    """How many rows of each OOD source a fit gets."""
    ablations: list[Ablation] = Field(default_factory=list)
    """Further grids of methods on the same checkpoints."""
    seeds: Several[Annotated[int, Field(ge=0, lt=2**31)]] = Field(default=[0], max_length=1000)
    """Of training and of noise. Each gives its own checkpoint."""
    split_seed: int = 0
    """Of splits and samples."""
    calibration_size: Count = 1000
    """The most in-scope validation rows that fit a method."""
    oos_rate: Share | None = None
    """The share of real traffic that is out of scope. Stating it adds the `traffic` figures."""
    max_error: Share | None = None
    """The share of accepted messages that may be wrong or out of scope. Stating it adds thresholds, and keeps most
    validation rows back to certify them."""
    confidence: Annotated[float, Field(ge=0.5, lt=1)] = 0.95
    """How sure the certificate is that its bounds hold."""
    max_reject: Annotated[float, Field(ge=0, lt=1)] = 0.02
    """The share of in-scope messages that may be rejected."""
    reference_encoder: Location | None = None
    """A frozen sentence encoder, which gives `dac_plus` a second opinion and a memory. By default MiniLM for a table of
    predictions, which null turns off, and otherwise none."""
    regression_tolerance: Annotated[float, Field(ge=0, lt=1)] = 0.02
    """The loss against the baseline run that is let pass."""
    fail_on_regression: bool = False
    """Whether a larger loss exits 1."""
    report_texts: bool = True
    """Whether the run's report shows messages."""
    ece_bins: Annotated[int, Field(ge=1, le=1000)] = 10
    """The number of equally wide bins in ECE."""
    resamples: Annotated[int, Field(ge=20, le=100_000)] = 1000
    """The number of bootstrap resamples behind each interval."""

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
