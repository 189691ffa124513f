"""What a suite file may say. Each key's docstring is its line in docs/reference/suite-keys.md."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SerializeAsAny,
    ValidationInfo,
    field_validator,
    model_validator,
)

from calibrant.calibration.spec import OWN
from calibrant.catalogue import CLASSIFIERS, METHODS
from calibrant.classifiers.base import Classifier
from calibrant.data import DATASETS
from calibrant.data.tables.dividing import TABLE_SHIFTS
from calibrant.data.tables.own import OwnData
from calibrant.errors import InputError, unknown_name
from calibrant.models.checkpoints.folders import locate
from calibrant.noise import NOISES
from calibrant.plugins.names import PartName, short_name
from calibrant.suites.parts import (
    Count,
    DistanceSpec,
    Location,
    MethodSpec,
    Metrics,
    Name,
    Noises,
    Parts,
    Section,
    Several,
    Share,
    TablePath,
    TrainingSpec,
    from_suite_folder,
    pinned,
    refuse_repeats,
    variants_of,
)
from calibrant.suites.sweeps import one_for_each

_MOST_CELLS = 100_000
_OUR_SETS = ("train", "calibration", "test", "traffic", "out_of_scope", "noise_mean", "own_source", "unlabelled")
_KEYS_OF_ANY_DATASET = {"name", "code", "limit", "noise", "ood_sources", "shifts"}


def _unused_name(shift: str) -> str:
    noise, _, level = shift.rpartition("-")
    is_noise = noise in NOISES.names() and level.isdigit()
    if shift.lower() in _OUR_SETS + TABLE_SHIFTS or shift.startswith("spare") or "/" in shift or is_noise:
        raise ValueError(f"{shift!r} is kept for one of calibrant's own sets of rows; call the shift something else")
    return shift


def _pinned_dataset(name: str, info: ValidationInfo) -> str:
    """Only a file's function is pinned. Results are keyed on a dataset's rows, whatever code read them."""
    return pinned(DATASETS, name, info) if PartName.parse(name).file else name


_DatasetName = Annotated[Name, AfterValidator(_pinned_dataset)]


class Limits(Section):
    train: Count | None = None
    validation: Count | None = None
    test: Count | None = None


class DatasetSpec(Section):
    """A built-in dataset, or your own data. A bare value is its `name`."""

    shorthand = "name"
    name: Name
    """A built-in dataset's name, or what the results call your own. `mine.py:shop` is short for
    `{name: shop, code: "mine.py:shop"}`."""
    code: Location | None = None
    """The function that reads it, as in `mine.py:shop`."""
    limit: Limits = Limits()
    """The most rows of each split, as a number or as `{train: …, validation: …, test: …}`. The sample is seeded and
    stratified."""
    noise: Noises | None = None
    """In place of the suite's `noise`."""
    ood_sources: Several[_DatasetName] | None = None
    """In place of the suite's `ood_sources`."""
    file: TablePath | None = None
    """One table, which is split 60 / 20 / 20 within each label."""
    hub: Name | None = None
    """The id of any Hub dataset. `train`, `validation` and `test` then name its splits."""
    config: Name | None = None
    """That dataset's configuration. By default its own default."""
    train: Location | Annotated[list[Location], Field(min_length=1)] | None = None
    """The table of training rows, or a list of tables, oldest first. A later label overrules an earlier one."""
    validation: Location | None = None
    """The table of validation rows. By default half of `test`."""
    test: Location | None = None
    """The table of test rows. By default half of `validation`."""
    text: Annotated[Several[Name], Field(max_length=2)] | None = None
    """The column of messages, or two for pairs. By default one called text, message, utterance, sentence or query."""
    label: Name | None = None
    """The column of labels. By default one called label, intent, class or category."""
    out_of_scope: Several[Annotated[str, Field(max_length=200)]] | None = None
    """The labels that mean out of scope. `""` says that an empty label does."""
    out_of_scope_file: TablePath | None = None
    """A table of out-of-scope messages. Half are validation rows and half test rows."""
    traffic: TablePath | None = None
    """A labelled sample of real messages."""
    group: Name | None = None
    """The column of the user or conversation, for a sample of traffic that was drawn by those. A group's rows stay
    together, and the certificate allows for their dependence."""
    slice: Annotated[Several[Name], AfterValidator(lambda names: list(dict.fromkeys(names)))] | None = None
    """The columns, such as a channel or a language, by which the results are also given. Only the tables of the rows
    that are measured need them."""
    shifts: dict[Annotated[Name, AfterValidator(_unused_name)], TablePath] = Field(default_factory=dict)
    """Further test sets, as `{name: table}`, for a built-in dataset too. Each is scored under its name."""
    encoding: Name | None = None
    """Of the dataset's text files, such as `cp1251`. By default it is detected."""
    where: Annotated[str, Field(min_length=1, max_length=2000)] | None = None
    """A JMESPath condition that picks the records to read, such as `event == 'user'`."""
    # A dataset whose classifiers all bring their own rows needs only a name.
    _needs_no_tables: bool = False
    _must_train: bool = True
    _intents: tuple[str, ...] = ()

    @classmethod
    def _keys(cls, given: dict[Any, Any]) -> dict[Any, Any]:
        if isinstance(name := given.get("name"), str) and PartName.parse(name).file:
            given = given | {"name": short_name(name), "code": name}
        return super()._keys(given)

    @field_validator("code")
    @classmethod
    def _pin(cls, given: str | None, info: ValidationInfo) -> str | None:
        return given and pinned(DATASETS, given, info)

    @field_validator("train", "validation", "test")
    @classmethod
    def _table_or_hub_split(cls, given: str | list[str] | None, info: ValidationInfo) -> str | list[str] | None:
        if given is None:
            return None
        listed = [given] if isinstance(given, str) else given
        tables = listed if info.data.get("hub") else [from_suite_folder(each, info) for each in listed]
        refuse_repeats("it", tables, "give each table once")
        return tables if tables[1:] else tables[0]

    @field_validator("limit", mode="before")
    @classmethod
    def _one_limit_for_all(cls, given: Any) -> Any:
        return given if isinstance(given, dict) else dict.fromkeys(Limits.model_fields, given)

    @model_validator(mode="after")
    def _file_goes_alone(self) -> Self:
        if self.file and (self.hub or self.train or self.validation or self.test):
            raise ValueError("file is one table to be split, so it goes with none of hub, train, validation and test")
        if self.code and (stray := sorted(self.model_fields_set - _KEYS_OF_ANY_DATASET)):
            raise ValueError(f"{stray[0]} describes tables, and {self.name} is read by your code; remove one")
        return self

    def check_models(self, models: list[Classifier]) -> None:
        """Refuses a dataset that lacks rows which its models need."""
        tables = [model.label for model in models if model.brings_rows]
        learners = [model.label for model in models if model.needs_training_rows and not model.brings_rows]
        has_rows = bool(self.traffic or self.validation or self.test)
        self._needs_no_tables = len(tables) == len(models) or (has_rows and not learners)
        self._must_train = bool(learners)
        self._intents = tuple(dict.fromkeys(filter(None, (model.intents_table for model in variants_of(models)))))
        if self.own is not None:
            return
        how_to_read = {"text", "label", "encoding", "where"} if self.shifts else set()
        if has_rows and self._intents:
            raise ValueError(f"{learners[0]} needs training rows; add file, train or hub to {self.name}")
        if stray := sorted(self.model_fields_set - _KEYS_OF_ANY_DATASET - how_to_read):
            raise ValueError(f"{stray[0]} describes your own data; add file, train or hub to {self.name}")
        if tables:
            raise ValueError(
                f"{self.name} has no train, and is for both {tables[0]} and a model; add train, or list each "
                "model's datasets"
            )
        DATASETS.get(self.code or self.name)

    @property
    def must_train(self) -> bool:
        """Whether one of its models needs training rows."""
        return self._must_train

    @property
    def own(self) -> OwnData | None:
        """The user's own data, or None for a built-in dataset."""
        if not (self.file or self.train or self.hub or self._needs_no_tables):
            return None
        settings = {field.name: getattr(self, field.name) for field in fields(OwnData) if field.name != "intents"}
        train = self.file or self.train or ("train" if self.hub else None)
        return replace(OwnData(**settings), train=train, out_of_scope=self.out_of_scope or (), intents=self._intents)


def _of_its_kind(entry: Any, info: ValidationInfo) -> Classifier:
    """An entry of `models` is of the kind whose key it has, and which knows any other kind's key that it has."""
    if isinstance(entry, str) and PartName.parse(entry).file:
        entry = {"kind": entry}
    if not isinstance(entry, dict):
        return CLASSIFIERS.get("id").model_validate(entry, context=info.context)
    entry = {key: value for key, value in entry.items() if value is not None}
    if "kind" in entry:
        return _of_named_kind(str(entry["kind"]), entry, info)
    named = [key for key in CLASSIFIERS.names() if key in entry] or ["id"]
    # One kind's key may be a setting of another, as `id` is of zero-shot's.
    if not (own := next((key for key in named if CLASSIFIERS.get(key).model_fields.keys() >= {*named}), None)):
        raise ValueError(f"{named[0]} and {named[1]} each name a classifier; give each an entry of its own")
    kinds = {own: CLASSIFIERS.get(own)}
    for other in CLASSIFIERS.names():
        # A plugin that does not load matters only to a suite that names it.
        with suppress(InputError):
            kinds[other] = CLASSIFIERS.get(other)
    for key in entry.keys() - kinds[own].model_fields:
        for other in sorted((other for other, kind in kinds.items() if key in kind.model_fields), key="id".__ne__):
            raise ValueError(f"{key} goes with {other}, and this entry has {own}; remove one")
    return _of_named_kind(own, entry, info)


def _of_named_kind(name: str, entry: dict[str, Any], info: ValidationInfo) -> Classifier:
    """A kind that is not ours is bound to its code as it is now."""
    name = pinned(CLASSIFIERS, name, info)
    code = name if PartName.parse(name).fingerprint else None
    return CLASSIFIERS.get(name).model_validate(entry | {"kind": code}, context=info.context)


class Ablation(Section):
    """More methods fitted on the same checkpoints, outside the leaderboard. A key left out is the suite's own."""

    datasets: Several[Name] | None = None
    """The names of the suite's datasets that it covers."""
    training: Several[Name] | None = None
    """The labels of the suite's training variants that it covers."""
    methods: Parts[MethodSpec] | None = None
    """The methods to fit."""
    distances: Parts[DistanceSpec] | None = None
    """The distances to give them."""
    ood_sources: Several[_DatasetName] | None = None
    """The OOD sources to give them."""
    ood_sizes: Several[Count] | None = None
    """How many rows of each source they get."""


# The suite's own methods, distances and sources: an ablation that changes nothing.
MAIN_GRID = Ablation()


class GridSize(NamedTuple):
    """The most that a suite asks for, with the length of each of its axes."""

    checkpoints: int
    cells: int
    axes: dict[str, int]

    def __str__(self) -> str:
        axes = ", ".join(f"{name}: {length:,}" for name, length in self.axes.items() if length > 1)
        size = f"The grid has up to {self.cells:,} cell(s) on {self.checkpoints:,} checkpoint(s)"
        return f"{size} ({axes})." if axes else f"{size}."


class SuiteFile(NamedTuple):
    """The YAML file or the table that a suite came from. Unless it `states_name`, the suite is named after it."""

    path: Path
    states_name: bool


class Suite(Section):
    """What to measure. Every combination of its datasets, models, training variants, seeds and methods is run."""

    name: Name
    """Runs of one name are compared over time. By default the file's stem."""
    datasets: Several[DatasetSpec]
    """Built-in datasets or your own."""
    models: Several[Annotated[SerializeAsAny[Classifier], BeforeValidator(_of_its_kind)]]
    """The classifiers to measure."""
    training: Parts[TrainingSpec] = Field(default=["standard"], validate_default=True)
    """How a model is fine-tuned: `standard`, `label_smoothing` (with `alpha`, 0.1) or `sngp`."""
    methods: Parts[MethodSpec] = Field(default=["uncalibrated", "ts", "dac", "dac_plus"], validate_default=True)
    """The calibration methods to fit and score."""
    distances: Parts[DistanceSpec] = Field(default=["knn"], validate_default=True)
    """For the methods that take a distance."""
    metrics: Metrics = Field(default_factory=list)
    """Further metrics, for the methods that give each class's probability: `classwise_ece`, or your own, as in
    `mine.py:top2_ece`."""
    noise: Noises = Field(default_factory=dict)
    """The levels of each kind of noise to score under, as in `{keyboard: [1, 3]}`."""
    noise_max_words: Count | None = None
    """The most words of a text that noise edits. By default there is no cap."""
    ood_sources: Several[_DatasetName] | None = None
    """Datasets whose training rows stand for out-of-scope messages in a fit. `own` is the dataset's own out-of-scope
    rows, other than test rows. By default each dataset names its own."""
    ood_sizes: Several[Count] = Field(default=[1000])
    """How many rows of each OOD source a fit gets."""
    ablations: list[Ablation] = Field(default_factory=list)
    """Further grids of methods on the same checkpoints."""
    seeds: Several[Annotated[int, Field(ge=0, lt=2**31)]] = Field(default=[0], max_length=1000)
    """Of training and of noise. For a model that is not fine-tuned, each but 0 also draws the rows that fit."""
    split_seed: Several[Annotated[int, Field(ge=-(2**63), lt=2**63)]] = Field(default=[0], max_length=1000)
    """Of splits and samples. Several are repeats, as `seeds` are."""
    calibration_size: Count = 1000
    """The most in-scope validation rows that fit a method."""
    oos_rate: Annotated[float, Field(ge=0, lt=1)] | None = None
    """The share of real traffic that is out of scope. Stating it adds the `traffic` figures. A certificate needs it,
    or a sample of traffic; 0 states that there is none."""
    max_error: Share | None = None
    """The share of accepted messages that may be wrong or out of scope. Stating it adds thresholds, and keeps most
    validation rows back to certify them."""
    max_error_by_intent: dict[Name, Share] = Field(default_factory=dict)
    """Stricter bounds for the messages that are given these labels, as in `{cancel_order: 0.02}`."""
    max_options: Count = 3
    """The most labels that a clarified message is offered."""
    confidence: Annotated[float, Field(ge=0.5, lt=1)] = 0.95
    """How sure the certificate is that its bounds hold."""
    max_reject: Annotated[float, Field(ge=0, lt=1)] = 0.02
    """The share of in-scope messages that may be rejected."""
    vouch: bool = False
    """Your word that the rows are a whole sample and new to the model, where calibrant cannot tell."""
    reference_encoder: Location | None = None
    """A frozen sentence encoder, which gives `dac_plus` a second opinion and a memory. By default MiniLM for a table of
    predictions or an LLM, its own encoder for zero-shot, and otherwise none. null turns it off."""
    regression_tolerance: Annotated[float, Field(ge=0, lt=1)] = 0.02
    """The loss against the baseline run that is let pass."""
    fail_on_regression: bool = False
    """Whether a larger loss exits 1, and a comparison that cannot be made or settled exits 3."""
    report_texts: bool = True
    """Whether the run's report shows messages."""
    ece_bins: Annotated[int, Field(ge=1, le=1000)] = 10
    """The number of equally wide bins in ECE."""
    resamples: Annotated[int, Field(ge=20, le=100_000)] = 1000
    """The number of bootstrap resamples behind each interval."""
    commits: dict[Location, Annotated[str, Field(pattern="^[0-9a-f]{40}$")]] = Field(default_factory=dict)
    """The commit to take for each Hub id, or `id@revision`, of a model or a reference encoder. `calibrant suite` writes
    it."""
    fingerprints: dict[str, str] = Field(default_factory=dict)
    """Of the data, models and code that a run had, as `calibrant suite` writes them. Each that differs is a warning."""

    _file: SuiteFile | None = None

    @property
    def file(self) -> SuiteFile | None:
        return self._file

    def at_commit(self, location: str) -> str:
        """A model's location, with the commit that the suite pins it to."""
        return f"{location.partition('@')[0]}@{self.commits[location]}" if location in self.commits else location

    def coming_from(self, path: Path, states_name: bool) -> Self:
        copy = self.model_copy()
        copy._file = SuiteFile(path.resolve(), states_name)
        return copy

    @field_validator("models", mode="before")
    @classmethod
    def _one_entry_for_each_model(cls, given: Any) -> Any:
        return one_for_each(given, {*CLASSIFIERS.names(), "kind"} - {"combine"})

    @field_validator("reference_encoder")
    @classmethod
    def _folder_or_hub_id(cls, given: str | None, info: ValidationInfo) -> str | None:
        return given and locate(given, info.context or Path.cwd())

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        datasets = [dataset.name for dataset in self.datasets]
        refuse_repeats("datasets", datasets, "list it once")
        if OWN in datasets:
            raise ValueError(f"{OWN!r} names a dataset's own out-of-scope rows; call the dataset something else")
        refuse_repeats("seeds", self.seeds, "list it once")
        refuse_repeats("split_seed", self.split_seed, "list it once")
        for dataset in self.datasets:
            models = [model for model in self.models if model.is_for(dataset.name)]
            refuse_repeats("models", [model.label for model in models], "give each its own name")
            if not models:
                raise ValueError(f"no model is for the dataset {dataset.name!r}; add it to a model's datasets")
            dataset.check_models(models)
        for axis in ("training", "methods", "distances"):
            refuse_repeats(axis, [part.label for part in variants_of(getattr(self, axis))], "give each its own label")
        choosers: list[Classifier | Ablation] = [*self.models, *self.ablations]
        for chooser in choosers:
            _among("dataset of this suite", chooser.datasets, datasets)
        for ablation in self.ablations:
            labels = [label for each in variants_of(self.training) for label in (each.label, each.family(each.swept))]
            _among("training variant of this suite", ablation.training, labels)
        for source in self._ood_sources():
            if not PartName.parse(source).file:
                _among("OOD source", [source], [OWN, *datasets, *DATASETS.names()])
            elif (name := short_name(source)) == OWN or self.dataset_code(name) != source:
                raise ValueError(f"more than one dataset is called {name!r}; rename your function")
        if (size := self.grid_size()).cells > _MOST_CELLS:
            raise ValueError(f"{size} The limit is {_MOST_CELLS:,} cells; sweep fewer values, or split the suite")
        return self

    def dataset_code(self, name: str) -> str:
        """What `DATASETS` knows a dataset or an OOD source by, given its name in the results."""
        listed = [dataset.code or name for dataset in self.datasets if dataset.name == name]
        return next(iter([*listed, *(source for source in self._ood_sources() if short_name(source) == name)]), name)

    def _ood_sources(self) -> list[str]:
        holders: list[Suite | DatasetSpec | Ablation] = [self, *self.datasets, *self.ablations]
        return [source for holder in holders for source in holder.ood_sources or ()]

    def grid_size(self) -> GridSize:
        """From the axes alone, so that it takes no time. A plan has fewer where a cell is impossible or repeated."""
        repeats, checkpoints, cells = len(self.seeds) * len(self.split_seed), 0, 0
        for dataset in self.datasets:
            models = variants_of(model for model in self.models if model.is_for(dataset.name))
            count = repeats * sum(model.ways_of_training(self) for model in models)
            grids = [grid for grid in (MAIN_GRID, *self.ablations) if dataset.name in (grid.datasets or [dataset.name])]
            checkpoints += count
            cells += count * sum(self._cells_in(grid, dataset) for grid in grids)
        axes = {name: len(variants_of(getattr(self, name))) for name in ("models", "training", "methods", "distances")}
        lists = ("datasets", "seeds", "split_seed", "ood_sources", "ood_sizes", "ablations")
        return GridSize(checkpoints, cells, axes | {name: len(getattr(self, name) or ()) for name in lists})

    def _cells_in(self, grid: Ablation, dataset: DatasetSpec) -> int:
        distances = len(variants_of(grid.distances or self.distances))
        sources = grid.ood_sources or dataset.ood_sources or self.ood_sources or [OWN]
        samples, cells = len(sources) * len(grid.ood_sizes or self.ood_sizes), 0
        for entry in grid.methods or self.methods:
            kind = METHODS.get(entry.name)
            of_variant = (distances if kind.takes_distance else 1) * (1 if kind.ood_rows == "unused" else samples)
            cells += len(entry.variants) * of_variant
        return cells


def _among(kind: str, names: Iterable[str] | None, known: list[str]) -> None:
    for name in names or ():
        if name not in known:
            raise unknown_name(kind, name, set(known))
