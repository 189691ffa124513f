"""How an export gets its classifier's outputs for new messages: an `Answerer`, which is rebuilt by its name."""

import threading
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from calibrant._environment import survive_forks
from calibrant.arrays import OUT_OF_SCOPE, Booleans, Floats, Integers, finite
from calibrant.catalogue import ANSWERERS
from calibrant.data.labels import match_label
from calibrant.data.predictions.table import REFUSAL, Answer, AnswerColumns, AnswerParser, AnswerTable, read_answers
from calibrant.deploy.runtime.manifest import SavedAnswerer, TableColumns
from calibrant.errors import InputError
from calibrant.files.columns import Column, kept_columns, matches, text_columns
from calibrant.files.table import read_table
from calibrant.models.formats import Columns, Example, Model, ModelRecord, format_named, open_model
from calibrant.outputs.columns import ReadColumn, answers_as_columns
from calibrant.plugins.names import short_name

if TYPE_CHECKING:
    from calibrant.llm.endpoint import KeptReplies

# A column of texts that an answerer may add: why it could not answer a message, or "" if it could.
DOWN = "down"
# The end of the cause where nothing has failed here, and a message only came without an answer that it needs.
NOT_GIVEN = f"its answer is wanted for this message, and none was given; send a refusal as {REFUSAL}"


def is_outage(cause: str | None) -> bool:
    """Whether asking again may give another answer, so that no figure should rest on this one."""
    return bool(cause and not cause.endswith(NOT_GIVEN))


@dataclass(frozen=True)
class TableOptions:
    """How to read a table of messages. The fields are the flags of `calibrant predict`."""

    text: Sequence[str] | None = None
    keep: Sequence[str | Column] = ()
    encoding: str | None = None
    predicted: str | None = None
    score: str | None = None
    say: Callable[[str], None] = lambda _: None
    where: str | None = None
    # For logs. It is given the place of each line that cannot be read, and that line is left out.
    damaged: Callable[[str], None] | None = None


class Given(NamedTuple):
    """What came with some messages: the table that holds them, if any, and another classifier's answers."""

    table: Any = None
    predicted: Any = None
    scores: Any = None
    probabilities: Any = None


class Answerer(ABC):
    """An exported classifier. Threads may share it."""

    # The labels that it can answer with.
    classes: Sequence[str]

    @classmethod
    @abstractmethod
    def open(cls, saved: SavedAnswerer) -> Self:
        """From its settings, its files in `saved.folder`, and its members. It asks no server anything yet."""

    @property
    def takes(self) -> tuple[str, ...]:
        """The fields that come with each text, as `host` and the decision log name them."""
        return ()

    @abstractmethod
    def outputs(self, examples: Sequence[Example], given: Given) -> Columns:
        """Its columns for one or more messages. Raises InputError if `given` lacks something, or has too much.

        For a message that it could not answer, the column `down` has the cause, and the others any finite values.
        """

    def wanted(self, examples: Sequence[Example]) -> list[bool]:
        """For each of one or more messages, whether what it `takes` must come with it."""
        return [bool(self.takes)] * len(examples)

    def outputs_again(self, examples: Sequence[Example], stored: ReadColumn) -> Columns:
        """Its columns for rows of its own run, once its models are converted. `stored` reads what the run had."""
        return self.outputs(examples, Given())

    def read(self, path: Path, options: TableOptions) -> Iterator[Answer]:
        """Streams a table's messages, each with what must come with it."""
        if options.predicted or options.score:
            raise InputError("this export runs its own model; leave out --predicted and --score")
        texts, kept = text_columns(options.text), kept_columns(options.keep)
        records = read_table(path, [*texts, *kept], options.encoding, options.say, options.where, options.damaged)
        return (Answer(each.cells[: len(texts)], None, None, {}, each.cells[len(texts) :], each) for each in records)

    def given_with(self, rows: Sequence[Answer]) -> Given:
        """What came with rows that `read` gave."""
        return Given()

    def cells(self, row: Answer) -> dict[str, object]:
        """The same for one row, under the names by which `run` and `predict` find their columns."""
        return {}

    def given_in(self, messages: Sequence[Mapping[str, Any]]) -> Given:
        """What came with messages that have the fields of `takes`. Raises InputError if one lacks any."""
        return Given()

    def logged(self, given: Given) -> list[dict[str, object]]:
        """What the decision log keeps of `given`, for each message, once `outputs` has taken it. Empty for nothing."""
        return []

    def work_as_job(self, replies: "KeptReplies | None") -> None:  # noqa: B027
        """Nobody awaits its answers, so an LLM outlasts a rate limit. It is asked only for what `replies` lack."""

    def load(self) -> None:  # noqa: B027
        """Reads whatever it has not yet read of the export's folder."""

    def require_ready(self) -> None:  # noqa: B027
        """Raises InputError if it could answer no text."""


def open_answerer(saved: SavedAnswerer) -> Answerer:
    """Raises InputError for a kind that is not installed here."""
    if saved.name == short_name(saved.name) and saved.name not in ANSWERERS.names():
        raise InputError(
            f"this export answers with {saved.name!r}, which this calibrant does not have; upgrade calibrant, or "
            "install the package that has it"
        )
    return ANSWERERS.get(saved.name).open(saved)


class OwnModel(Answerer):
    """The model in `folder`, which must be the one of `record`. Threads may share it."""

    def __init__(self, folder: Path, record: ModelRecord | None, classes: Sequence[str] = ()) -> None:
        self._folder, self._record, self.classes = folder, record, classes
        self._model: Model | None = None
        # A tokenizer may not be used from two threads at once.
        self._in_use = threading.Lock()
        if folder.exists():
            self.require(self._fingerprint())

    @classmethod
    def open(cls, saved: SavedAnswerer) -> Self:
        assert saved.model is not None
        return cls(saved.model.folder(), saved.model.record, saved.classes)

    def require(self, fingerprint: str) -> None:
        """Raises InputError unless that is the calibrated model's fingerprint."""
        if self._record is None:
            raise InputError("this export names no model, so none can be checked; export it again with --model")
        if fingerprint != self._record.fingerprint:
            raise InputError(
                f"this is a different model (fingerprint {fingerprint}) from the one that was calibrated "
                f"({self._record.fingerprint}); use that one, or calibrate and export again"
            )

    def load(self) -> None:
        with self._in_use:
            if self._model is None and self._record is not None and self._folder.exists():
                try:
                    model = open_model(self._folder, self._record)
                finally:
                    # The folder may have been replaced since it was checked, or while it was read.
                    self.require(self._fingerprint())
                self._model = model
                survive_forks()

    def require_ready(self) -> None:
        self.load()
        if self._model is None:
            raise InputError("this export holds no model; name it with model= or --model, or use predict_outputs")

    def outputs(self, examples: Sequence[Example], given: Given) -> Columns:
        if given.predicted is not None:
            raise InputError("this export runs its own model; leave out the predicted labels")
        self.require_ready()
        assert self._model is not None
        with self._in_use:
            return self._model.outputs(examples)

    def _fingerprint(self) -> str:
        return format_named(self._record.kind).fingerprint(self._folder) if self._record else ""


@dataclass
class GivenAnswers(Answerer):
    """A classifier that runs elsewhere. A label that is none of its `classes` counts as a refusal."""

    columns: TableColumns
    classes: Sequence[str]

    @classmethod
    def open(cls, saved: SavedAnswerer) -> Self:
        # The last of a table's columns stands for a refusal.
        return cls(TableColumns.from_json(saved.settings), saved.classes[:-1])

    @property
    def takes(self) -> tuple[str, ...]:
        return tuple(name for name in ("predicted", "score", "probabilities") if getattr(self.columns, name))

    def outputs(self, examples: Sequence[Example], given: Given) -> Columns:
        columns, rows = self.columns, len(examples)
        _, predicted, scores, probabilities = self.filled(given)
        chances = _chances(probabilities, rows, len(self.classes)) if columns.probabilities else None
        if predicted is not None:
            labels = [predicted] if isinstance(predicted, str) else predicted
            numbers = _class_numbers(labels, self.classes, columns.out_of_scope)
        elif chances is not None and not columns.predicted:
            numbers = np.where(chances.any(1), chances.argmax(1), OUT_OF_SCOPE)
        else:
            raise InputError("this export calibrates another classifier's answers; pass them as predicted= and scores=")
        if len(numbers) != rows:
            raise InputError(f"there are {rows} texts; give one predicted label for each")
        if columns.score:
            scores = _scores(scores, numbers != OUT_OF_SCOPE, columns.score_range)
        else:
            scores = None if chances is None else chances[np.arange(rows), numbers]
        found = answers_as_columns(numbers, scores, chances, len(self.classes))
        return {name: np.asarray(values) for name, values in found.items()}

    def read(self, path: Path, options: TableOptions) -> Iterator[Answer]:
        own = self.columns
        table = AnswerTable(str(path), options.predicted, options.score, own.probabilities or None)
        names = ("text", "keep", "encoding", "say", "where", "damaged")
        reading: dict[str, Any] = {name: getattr(options, name) for name in names}
        for row in read_answers(table, self.classes, own.out_of_scope, fitted=(own.predicted, own.score), **reading):
            if (own.score and row.score is None) or (own.probabilities and not row.probabilities):
                raise InputError(
                    f"{path} lacks the vendor's scores, which this export needs; name their column with --score"
                )
            yield row

    def given_with(self, rows: Sequence[Answer]) -> Given:
        names = self.classes if self.columns.probabilities else ()
        chances = [[row.probabilities.get(name, 0.0) for name in names] for row in rows]
        return Given(None, [row.predicted for row in rows], [row.score or 0.0 for row in rows], chances)

    def cells(self, row: Answer) -> dict[str, object]:
        chances = {
            f"prob_{name}": row.probabilities.get(name, 0.0) for name in self.classes if self.columns.probabilities
        }
        return {"predicted": row.predicted or "", **({} if row.score is None else {"score": row.score}), **chances}

    def given_in(self, messages: Sequence[Mapping[str, Any]]) -> Given:
        # A refusal often comes without a score, and `outputs` tells which messages need one.
        if any(name not in each for each in messages for name in self.takes if name != "score"):
            raise InputError(
                f"this export calibrates another classifier's answers; send its {' and '.join(self.takes)}"
            )
        chances = np.zeros((len(messages), len(self.classes)))
        for row, each in enumerate(messages if self.columns.probabilities else ()):
            for label, chance in (each["probabilities"] or {}).items():
                if (number := match_label(label, self.classes)) is not None:
                    chances[row, number] += chance
        predicted = [each["predicted"] for each in messages] if self.columns.predicted else None
        return Given(None, predicted, [each.get("score") for each in messages], chances)

    def logged(self, given: Given) -> list[dict[str, object]]:
        _, predicted, scores, probabilities = self.filled(given)
        columns: dict[str, list[Any]] = {}
        if predicted is not None:
            labels = [predicted] if isinstance(predicted, str) else predicted
            # None and NaN stand for no answer.
            columns["predicted"] = ["" if label is None or label != label else str(label) for label in labels]
        if self.columns.score:
            columns["score"] = np.ravel(scores).tolist()
        if self.columns.probabilities:
            rows = np.asarray(probabilities).tolist()
            columns["probabilities"] = [dict(zip(self.classes, row, strict=False)) for row in rows]
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def filled(self, given: Given) -> Given:
        """With whatever its table has of the rest."""
        if given.table is None:
            return given
        table, names = given.table, list(self.columns.probabilities)
        found = {
            "predicted": column_of(table, [self.columns.predicted, "predicted"]),
            "scores": column_of(table, [self.columns.score, "score", "scores"]),
        }
        chances = None
        if names and set(names) <= set(table.keys()):
            chances = np.zeros((len(table[names[0]]), len(self.classes)))
            for column, label in (
                AnswerTable("", probabilities=names).columns(names, self.classes, None, False).probabilities.items()
            ):
                if (number := match_label(label, self.classes)) is not None:
                    chances[:, number] += np.nan_to_num(table[column])
        filling: dict[str, Any] = found | {"probabilities": chances}
        return given._replace(**{name: values for name, values in filling.items() if getattr(given, name) is None})


class WithMembers(Answerer):
    """An answerer that is made of others. It takes with each text what the member that is a vendor's table takes."""

    def __init__(self, saved: SavedAnswerer) -> None:
        self.classes = saved.classes
        self.members = {name: open_answerer(each) for name, each in saved.members.items()}
        self._taker = max(self.members.values(), key=lambda member: len(member.takes))

    @classmethod
    def open(cls, saved: SavedAnswerer) -> Self:
        return cls(saved)

    def outputs_of(self, name: str, examples: Sequence[Example], given: Given) -> Columns:
        """One member's columns. It gets `given` only if that is meant for it."""
        member = self.members[name]
        return member.outputs(examples, given if member is self._taker else Given())

    @property
    def takes(self) -> tuple[str, ...]:
        return self._taker.takes

    def read(self, path: Path, options: TableOptions) -> Iterator[Answer]:
        return self._taker.read(path, options)

    def given_with(self, rows: Sequence[Answer]) -> Given:
        return self._taker.given_with(rows)

    def cells(self, row: Answer) -> dict[str, object]:
        return self._taker.cells(row)

    def given_in(self, messages: Sequence[Mapping[str, Any]]) -> Given:
        return self._taker.given_in(messages)

    def logged(self, given: Given) -> list[dict[str, object]]:
        return self._taker.logged(given)

    def work_as_job(self, replies: "KeptReplies | None") -> None:
        for member in self.members.values():
            member.work_as_job(replies)

    def load(self) -> None:
        for member in self.members.values():
            member.load()

    def require_ready(self) -> None:
        for member in self.members.values():
            member.require_ready()


def column_of(table: Any, names: Sequence[str | None]) -> list[Any] | None:
    """The column of a DataFrame or a dictionary that has the first of these names that it knows."""
    keys = list(table.keys())
    for name in filter(None, names):
        for position in matches(list(map(str, keys)), [name]):
            values = table[keys[position]]
            return [values] if isinstance(values, str | float | int) else list(values)
    return None


def _class_numbers(predicted: Any, names: Sequence[str], out_of_scope: Sequence[str]) -> Integers:
    said = AnswerParser("", AnswerColumns(None, None, None, {}), names, out_of_scope).label_of
    labels = [said(str(label)) for label in predicted]
    number_of = {label: match_label(label, names) for label in dict.fromkeys(labels) if label is not None}
    for label in (label for label, number in number_of.items() if number is None):
        warnings.warn(f"this export knows no label {label!r}, so it takes that for a refusal", stacklevel=5)
    numbers = (None if label is None else number_of[label] for label in labels)
    return np.array([OUT_OF_SCOPE if number is None else number for number in numbers], np.int64)


def _scores(given: Any, answered: Booleans, fitted_range: Sequence[float]) -> Floats:
    if given is None or np.size(given) != len(answered):
        raise InputError(f"there are {len(answered)} texts; pass the vendor's answers as predicted= and scores=")
    try:
        # A refusal often comes without a score.
        scores = finite(np.where(answered, np.ravel(given).astype(object), 0), "scores", 1)
    except ValueError as error:
        raise InputError(f"{error}; give a number for each answer") from error
    lowest, highest = fitted_range
    if len(strays := scores[answered & (np.abs(scores - (lowest + highest) / 2) > highest - lowest)]):
        raise InputError(
            f"the score {strays[0]:g} is far outside those that were calibrated, {lowest:g} to {highest:g}; "
            "give scores on that scale"
        )
    return scores


def _chances(given: Any, rows: int, classes: int) -> Floats:
    # The last of a predictor's `label_names` stands for a refusal, and needs no column.
    if given is None or np.shape(given) not in ((rows, classes), (rows, classes + 1)):
        raise InputError(f"this export also needs probabilities=, with a column for each of {classes} classes")
    try:
        return finite(given, "probabilities", 2)[:, :classes]
    except ValueError as error:
        raise InputError(str(error)) from error
