"""The base classes of methods, by what they give: a score that only ranks, a confidence, or each class's chance."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import ClassVar, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from calibrant.arrays import OUT_OF_SCOPE, Booleans, Floats, Integers, class_labels, finite, joined
from calibrant.calibrators._maths import expit, log_odds, log_softmax
from calibrant.estimator import Estimator
from calibrant.signals import SCORE, Signal

# Log-odds whose chance rounds to 0.
_IMPOSSIBLE = -800.0


@dataclass(frozen=True)
class Sample:
    """Rows to fit on. `logits` is rows × classes, and `distances` is rows × signals, of which there may be none."""

    logits: Floats
    labels: Integers
    distances: Floats

    @classmethod
    def of(cls, *parts: "Sample") -> "Sample":
        """The rows of these samples, one after another."""
        return cls(*(joined([getattr(part, each.name) for part in parts]) for each in fields(cls)))

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def correct(self) -> Booleans:
        return np.asarray(self.logits.argmax(1) == self.labels)

    def where(self, keep: Booleans) -> "Sample":
        return self if keep.all() else Sample(self.logits[keep], self.labels[keep], self.distances[keep])


@dataclass(frozen=True)
class FitRows:
    """What `_fit` is given, by kind of row. `clean` has the in-scope rows, and is never empty."""

    clean: Sample
    out_of_scope: Sample
    # Corrupted copies of in-scope rows, with their labels.
    shifted: Sample


class Detector(Estimator, ABC):
    """The base of every method. By itself it only ranks rows: a higher `score` is more in scope.

    To write a method, subclass one of three classes and override the one function that it requires:

        Detector             _score(logits, distances)       a number a row, higher where it is more in scope
        TopLabelCalibrator   _log_odds(logits, distances)    a number a row: log(p / (1 - p)) that the label is right
        Calibrator           _log_proba(logits, distances)   rows × classes of log-probabilities

    Override `_fit(rows)` too if it learns anything. All four are given arrays that have been checked. Options are the
    constructor's arguments, each kept in an attribute of its name. The class attributes below ask for more input.
    """

    # Takes one distance of the user's choice, so a suite runs it once for each of its `distances`.
    takes_distance: ClassVar[bool] = False
    # Or takes these, as the columns of `distances`.
    signals: ClassVar[tuple[Signal, ...]] = ()
    # Whether it makes do with those of its signals that can be had.
    signals_are_optional: ClassVar[bool] = False
    # A method that uses out-of-scope rows runs once for each OOD source and size.
    ood_rows: ClassVar[Literal["unused", "optional", "required"]] = "unused"
    # Noises and levels with which a suite corrupts the calibration rows for it.
    fit_noise: ClassVar[tuple[tuple[str, int], ...]] = ()
    # The classes by which the model says that a text is out of scope. Such an answer is never right.
    refusals_: Sequence[int] = ()

    def expect(self, signals: Sequence[Signal]) -> None:
        """Told before `fit` which of its optional signals the columns of `distances` will be."""

    def fit(
        self,
        logits: ArrayLike,
        labels: ArrayLike,
        distances: ArrayLike | None = None,
        *,
        shifted: ArrayLike | None = None,
    ) -> Self:
        """Fits on validation rows, and returns the method itself. Raises ValueError for bad input.

        `logits` is rows × classes. `labels` has each row's column, or -1 for a row that is out of scope.
        `distances` has a value for each row, or a column for each of several signals, for a method that takes them.
        `shifted` is true for the rows that are corrupted copies of others.
        """
        self.check_settings()
        scores, signals = self._checked(logits, distances)
        sample = Sample(scores, class_labels(labels, *scores.shape), signals)
        copies = np.zeros(len(sample), bool) if shifted is None else finite(shifted, "shifted", 1) != 0
        if len(copies) != len(sample):
            raise ValueError(f"there are {len(sample)} rows but shifted has {len(copies)}")
        outside = sample.labels == OUT_OF_SCOPE
        rows = FitRows(sample.where(~outside & ~copies), sample.where(outside), sample.where(~outside & copies))
        if not len(rows.clean):
            raise ValueError("there are no in-scope rows to fit on")
        if self.ood_rows == "required" and not len(rows.out_of_scope):
            raise ValueError(f"{type(self).__name__} needs out-of-scope rows; add some with the label -1")
        self.notes_: list[str] = []
        self._fit(rows)
        self.n_classes_, self.n_signals_ = scores.shape[1], signals.shape[1]
        return self

    def predict(self, logits: ArrayLike) -> Integers:
        """Each row's class: the column of its largest logit. No method changes that."""
        return np.asarray(finite(logits, "logits", 2).argmax(1))

    def refuses(self, logits: ArrayLike) -> Booleans:
        """For each row, whether the model's answer is that the text is out of scope."""
        return np.isin(self.predict(logits), self.refusals_)

    def score(self, logits: ArrayLike, distances: ArrayLike | None = None) -> Floats:
        """A number for each row, higher where the row is more in scope. It only ranks.

        Takes `logits` and `distances` with the columns that `fit` had, and raises ValueError otherwise.
        """
        values = self._score(*self._as_fitted(logits, distances))
        return np.where(self.refuses(logits), _IMPOSSIBLE, values) if self.refusals_ else values

    def _fit(self, rows: FitRows) -> None:
        """Keeps what it learns in attributes that end in `_`, as arrays or JSON values. Warnings go into `notes_`."""

    @abstractmethod
    def _score(self, logits: Floats, distances: Floats) -> Floats: ...

    def _checked(self, logits: ArrayLike, distances: ArrayLike | None) -> tuple[Floats, Floats]:
        scores = finite(logits, "logits", 2)
        if scores.shape[1] < 2:
            raise ValueError("logits need a column for each class, and at least two")
        if not (self.takes_distance or self.signals) or (distances is None and self.signals_are_optional):
            return scores, np.empty((len(scores), 0))
        if distances is None:
            raise ValueError(f"{type(self).__name__} needs distances; get them from calibrant.distances")
        array = np.asarray(distances)
        signals = finite(array[:, None] if array.ndim == 1 else array, "distances", 2)
        if len(signals) != len(scores):
            raise ValueError(f"logits have {len(scores)} rows but distances have {len(signals)}")
        if SCORE not in self.signals and (signals < 0).any():
            raise ValueError("distances must be >= 0")
        if signals.shape[1] != (wanted := len(self.signals) or 1) and not self.signals_are_optional:
            raise ValueError(f"{type(self).__name__} takes {wanted} distance(s) a row, not {signals.shape[1]}")
        return scores, signals

    def _as_fitted(self, logits: ArrayLike, distances: ArrayLike | None) -> tuple[Floats, Floats]:
        self.fitted_state()
        scores, signals = self._checked(logits, distances)
        if (scores.shape[1], signals.shape[1]) != (self.n_classes_, self.n_signals_):
            raise ValueError(
                f"fit had {self.n_classes_} classes and {self.n_signals_} distance(s), "
                f"but these rows have {scores.shape[1]} and {signals.shape[1]}"
            )
        return scores, signals


class TopLabelCalibrator(Detector):
    """Also gives the chance that the predicted label is right. A subclass overrides `_log_odds`, and `_fit`."""

    def confidence(self, logits: ArrayLike, distances: ArrayLike | None = None) -> Floats:
        """For each row, the chance from 0 to 1 that the predicted label is right. Takes what `score` takes.

        For example, `Platt().fit(validation_logits, validation_labels).confidence(test_logits)`.
        """
        return self._chance(logits, self._log_odds(*self._as_fitted(logits, distances)))

    def confidence_in_scope(self, logits: ArrayLike, distances: ArrayLike | None = None) -> Floats:
        """As `confidence`, for rows that are known to be in scope."""
        confidence, in_scope = self.confidence_and_scope(logits, distances)
        return confidence if in_scope is None else np.minimum(confidence / np.maximum(in_scope, 1e-300), 1)

    def in_scope(self, logits: ArrayLike, distances: ArrayLike | None = None) -> Floats | None:
        """For each row, the chance that it is in scope. None for a method that does not estimate it."""
        return None

    def label_chances(self, logits: ArrayLike, distances: ArrayLike | None = None) -> Floats:
        """Rows × classes: how likely each class is to be the right one, by which options are ranked."""
        chances = self._label_chances(*self._as_fitted(logits, distances))
        chances[:, list(self.refusals_)] = 0
        return chances

    def forgetting_own_rows(self) -> Self:
        """The calibrator as it should judge the rows that it was fitted on: without a memory of each row itself."""
        return self

    def confidence_and_scope(self, logits: ArrayLike, distances: ArrayLike | None) -> tuple[Floats, Floats | None]:
        """`confidence` and `in_scope`, for less work where they share most of it."""
        return self.confidence(logits, distances), self.in_scope(logits, distances)

    def _chance(self, logits: ArrayLike, odds: Floats) -> Floats:
        return np.asarray(expit(odds) * ~self.refuses(logits) if self.refusals_ else expit(odds))

    def _label_chances(self, logits: Floats, distances: Floats) -> Floats:
        return np.exp(log_softmax(np.asarray(logits)))

    def _score(self, logits: Floats, distances: Floats) -> Floats:
        return self._log_odds(logits, distances)

    @abstractmethod
    def _log_odds(self, logits: Floats, distances: Floats) -> Floats: ...


class Calibrator(TopLabelCalibrator):
    """Also gives a distribution over the classes. A subclass overrides `_log_proba`, and `_fit`."""

    def predict_proba(self, logits: ArrayLike, distances: ArrayLike | None = None) -> Floats:
        """Rows × classes, each row summing to 1. Takes what `score` takes."""
        return np.exp(self.predict_log_proba(logits, distances))

    def predict_log_proba(self, logits: ArrayLike, distances: ArrayLike | None = None) -> Floats:
        """The logarithm of `predict_proba`, exact where that rounds to 0 or 1."""
        return self._log_proba(*self._as_fitted(logits, distances))

    def _label_chances(self, logits: Floats, distances: Floats) -> Floats:
        return np.exp(self._log_proba(logits, distances))

    def _log_odds(self, logits: Floats, distances: Floats) -> Floats:
        return log_odds(self._log_proba(logits, distances), logits.argmax(1))

    @abstractmethod
    def _log_proba(self, logits: Floats, distances: Floats) -> Floats: ...
