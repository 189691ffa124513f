"""The source that every calibration reads: sets of rows with explicit roles, and the signals measured on them."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import Self

import numpy as np

from calibrant.arrays import Booleans, Integers, float64
from calibrant.calibrators._base import Sample
from calibrant.classes import Classes
from calibrant.errors import InputError
from calibrant.outputs.columns import FOLD, GIVEN, GIVEN_PROBABILITIES, ReadColumn, given_column
from calibrant.outputs.fitted_signal import FittedSignal, SignalValues
from calibrant.outputs.training_texts import TrainingTexts
from calibrant.signals import Signal
from calibrant.text import clean_text

TEST, OUT_OF_SCOPE_SET, UNLABELLED_SET = "test", "out_of_scope", "unlabelled"


class Role(Enum):
    """What a set of rows may be used for."""

    # The model's training rows, from which distances are measured.
    TRAIN = auto()
    # Validation rows that may fit a calibrator. The partition keeps some back when thresholds are wanted.
    FIT = auto()
    # Validation rows that never fit a calibrator.
    CERTIFY = auto()
    # A noisy copy of the first FIT set, row for row.
    COPY = auto()
    # Another dataset's rows, which stand for out-of-scope text in a fit.
    OOD_SOURCE = auto()
    # Rows that are only scored.
    EVALUATE = auto()


@dataclass(frozen=True, eq=False)
class RowSet:
    """Rows and a model's outputs for them. `labels` are numbered as the logits' columns, and -1 is out of scope."""

    name: str
    role: Role
    labels: Integers
    read: ReadColumn
    noise: str | None = None
    level: int | None = None
    # For a FIT set, a seeded order of its rows: the first ones are never kept back to certify.
    draw_order: Integers | None = None
    has_texts: bool = True
    # Gives the two sides of each pair, where the column `texts` has them joined.
    read_examples: Callable[[], Sequence[tuple[str, ...]]] | None = None
    # For a sample that was drawn by user or conversation: a number that is equal for the rows of each.
    groups: Integers | None = None

    def examples(self) -> Sequence[tuple[str, ...]]:
        """The rows as a model takes them. Raises InputError if their texts were not saved."""
        if not self.has_texts:
            raise InputError(f"the {self.name} rows have no texts for the model to read; save every split's")
        return self.read_examples() if self.read_examples else [(clean_text(text),) for text in self.read("texts")]


@dataclass(frozen=True)
class Sampling:
    """How the validation rows came about."""

    # Planning has already moved the rows that certify from the FIT sets to the CERTIFY sets.
    is_divided: bool = False
    # They are a sample of real traffic, and are also the sets `test` and `out_of_scope`.
    is_traffic: bool = False
    # Of the in-scope and the out-of-scope rows that a user adds to their files, the shares that become validation rows.
    validation_shares: tuple[float, float] = (1.0, 1.0)
    # They were cut from a table that the model, which was trained elsewhere, may have learnt from.
    may_have_trained: bool = False
    # Their table had the classifier's answers in it, so whoever wrote it could pick rows by outcome.
    came_with_answers: bool = False
    # Only in migrated runs: the traffic had rows with a blank label, which were not kept.
    lost_its_blanks: bool = False


@dataclass
class OutputSource:
    """One model's outputs on one dataset. Signals are fitted and measured on first use."""

    classes: Classes
    sets: Sequence[RowSet]
    # Those that the validation and evaluated rows have, and those that the training rows have.
    columns: frozenset[str]
    train_columns: frozenset[str]
    sampling: Sampling = field(default_factory=Sampling)
    # Gives the words that the model's tokenizer has whole. It may have to load the model.
    vocabulary: Callable[[], Sequence[str]] = field(default=tuple, kw_only=True)
    _fitted: dict[Signal, FittedSignal] = field(default_factory=dict, kw_only=True)
    _measured: dict[tuple[Signal, RowSet], SignalValues] = field(default_factory=dict, kw_only=True)

    def having(self, *roles: Role) -> list[RowSet]:
        return [rows for rows in self.sets if rows.role in roles]

    def named(self, name: str) -> RowSet | None:
        return next((rows for rows in self.sets if rows.name == name), None)

    def without(self, columns: Collection[str]) -> Self:
        """The same source, as if it lacked these columns."""
        return replace(self, columns=self.columns - set(columns))

    def as_given(self) -> "OutputSource":
        """For a combination, its vendor's answers, or no `score` if it has no vendor. Otherwise itself."""
        if FOLD not in self.columns:
            return self
        if GIVEN not in self.columns:
            return self.without({"score"})

        def of_vendor(rows: RowSet) -> RowSet:
            return replace(
                rows, read=lambda name: rows.read(given_column(name) if name in ("logits", "score") else name)
            )

        classes = Classes((*self.classes.names, ""), self.classes.column_of, refusals=(len(self.classes.names),))
        columns = frozenset({"texts", "logits", "score", *["probabilities"] * (GIVEN_PROBABILITIES in self.columns)})
        return OutputSource(classes, list(map(of_vendor, self.sets)), columns, self.train_columns, self.sampling)

    def fitted(self, signal: Signal) -> FittedSignal:
        """The signal, fitted on the training rows."""
        if signal not in self._fitted:
            try:
                self._fitted[signal] = self._fit_signal(signal)
            except ValueError as error:
                raise InputError(f"cannot fit {signal}: {error}") from error
        return self._fitted[signal]

    def measure(self, signal: Signal, rows: RowSet) -> SignalValues:
        if (signal, rows) not in self._measured:
            self._measured[signal, rows] = self._measure(signal, rows)
        return self._measured[signal, rows]

    def sample(self, rows: RowSet, signals: Sequence[Signal]) -> Sample:
        """What a calibrator takes: logits, labels, and the signals side by side."""
        values = [self.measure(signal, rows).values for signal in signals]
        distances = np.column_stack([np.empty((len(rows.labels), 0)), *values])
        return Sample(float64(rows.read("logits")), rows.labels, distances)

    @cached_property
    def training_texts(self) -> TrainingTexts:
        return TrainingTexts.of(
            [text for rows in self.having(Role.TRAIN) if rows.has_texts for text in rows.read("texts")]
        )

    def unreadable(self, rows: RowSet) -> Booleans:
        """The rows that the model cannot read, as a predictor finds them."""
        if "unreadable" not in self.columns or not np.any(flagged := rows.read("unreadable")):
            return np.zeros(len(rows.labels), bool)
        return self.training_texts.unreadable(flagged, rows.read("texts"))

    def _fit_signal(self, signal: Signal) -> FittedSignal:
        fitted = FittedSignal.unfitted(signal)
        for train in self.having(Role.TRAIN):
            fitted.fit(train.read, train.labels, len(self.classes.names), self.vocabulary)
        return fitted

    def _measure(self, signal: Signal, rows: RowSet) -> SignalValues:
        return self.fitted(signal).measure(rows.read)
