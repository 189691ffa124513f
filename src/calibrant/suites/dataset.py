"""What a suite may say of a dataset. Each key's docstring is its line in docs/reference/suite-keys.md."""

from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    Field,
    PrivateAttr,
    ValidationInfo,
    field_validator,
    model_validator,
)

from calibrant.data import DATASETS
from calibrant.data.tables.own import TABLE_SHIFTS, OwnData
from calibrant.noise import NOISES
from calibrant.suites.parts import Count, Location, Name, Noises, Section, Several, TablePath, from_suite_folder

_OUR_SETS = {
    "train",
    "calibration",
    "test",
    "traffic",
    "out_of_scope",
    "noise_mean",
    "own_source",
    "unlabelled",
    *TABLE_SHIFTS,
}


def _unused_name(shift: str) -> str:
    noise, _, level = shift.rpartition("-")
    is_noise = noise in NOISES.names() and level.isdigit()
    if shift.lower() in _OUR_SETS or shift.startswith("spare") or "/" in shift or is_noise:
        raise ValueError(f"{shift!r} is kept for one of calibrant's own sets of rows; call the shift something else")
    return shift


class Limits(Section):
    train: Count | None = None
    validation: Count | None = None
    test: Count | None = None


class DatasetSpec(Section):
    """A built-in dataset, or your own data. A bare value is its `name`."""

    shorthand = "name"
    name: Name
    """A built-in dataset's name, or what the results call your own."""
    limit: Limits = Limits()
    """The most rows of each split, as a number or as `{train: …, validation: …, test: …}`. The sample is seeded and
    stratified."""
    noise: Noises | None = None
    """In place of the suite's `noise`."""
    ood_sources: Several[Name] | None = None
    """In place of the suite's `ood_sources`."""
    file: TablePath | None = None
    """One table, which is split 60 / 20 / 20 within each label."""
    hub: Name | None = None
    """The id of any Hub dataset. `train`, `validation` and `test` then name its splits."""
    config: Name | None = None
    """That dataset's configuration. By default its own default."""
    train: Location | None = None
    """The table of training rows."""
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
    shifts: dict[Annotated[Name, AfterValidator(_unused_name)], TablePath] = Field(default_factory=dict)
    """Further test sets, as `{name: table}`. Each is scored under its name."""
    encoding: Name | None = None
    """Of the dataset's text files, such as `cp1251`. By default it is detected."""
    # A dataset whose classifiers all bring their own rows needs only a name.
    _needs_no_tables: bool = PrivateAttr(default=False)

    @field_validator("train", "validation", "test")
    @classmethod
    def _table_or_hub_split(cls, given: str | None, info: ValidationInfo) -> str | None:
        return given if given is None or info.data.get("hub") else from_suite_folder(given, info)

    @field_validator("limit", mode="before")
    @classmethod
    def _one_limit_for_all(cls, given: Any) -> Any:
        return given if isinstance(given, dict) else dict.fromkeys(Limits.model_fields, given)

    @model_validator(mode="after")
    def _known(self) -> Self:
        if self.file and (self.hub or self.train or self.validation or self.test):
            raise ValueError("file is one table to be split, so it goes with none of hub, train, validation and test")
        return self

    def check_models(self, tables: list[str], others: int) -> None:
        """Refuses a dataset that lacks rows which its models need: `tables` bring their own, and `others` do not."""
        self._needs_no_tables = not others
        if self.own is not None:
            return
        if stray := sorted(self.model_fields_set - {"name", "limit", "noise", "ood_sources"}):
            raise ValueError(f"{stray[0]} describes your own data; add file, train or hub to {self.name}")
        if tables:
            raise ValueError(
                f"{self.name} has no train, and is for both {tables[0]} and a model; add train, or list each "
                "model's datasets"
            )
        DATASETS.get(self.name)

    @property
    def own(self) -> OwnData | None:
        """The user's own data, or None for a built-in dataset."""
        if not (self.file or self.train or self.hub or self._needs_no_tables):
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
