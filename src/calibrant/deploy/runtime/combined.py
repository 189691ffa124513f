"""An exported combination. It asks a costly member only where that is wanted, and is down wherever a member is."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from calibrant.arrays import Booleans, Floats, Integers
from calibrant.data.predictions.table import LABEL_LIKE, REFUSAL, Answer, AnswerTable, is_blank
from calibrant.deploy.runtime.answerers import (
    DOWN,
    NOT_GIVEN,
    Answerer,
    Given,
    GivenAnswers,
    OwnModel,
    TableOptions,
    WithMembers,
)
from calibrant.deploy.runtime.manifest import SavedAnswerer
from calibrant.errors import InputError
from calibrant.files.columns import USUAL_PREDICTED, Column
from calibrant.files.table import has_column
from calibrant.models.formats import Columns, Example
from calibrant.outputs.columns import ASKED, FOLD, NO_FOLD, ReadColumn, given_column, member_column
from calibrant.outputs.combination import COMBINATION_FILE, Combination, Messages, spread_out
from calibrant.signals import REFERENCE

# From a member's place and the rows that it is asked about, to its columns for all rows.
_Hear = Callable[[int, Booleans], dict[str, Any]]


class CombinedAnswers(WithMembers):
    """A vendor's blank answer counts as missing, since a call that failed looks the same. A refusal must be named."""

    def __init__(self, saved: SavedAnswerer) -> None:
        super().__init__(saved)
        assert saved.folder
        self._saved, self._names, self._share = saved, list(saved.members), saved.settings["ask"]
        # Without an encoder of its own, it takes the embeddings of the member at this place.
        self._embedder: int | None = saved.settings.get("embedder")
        self._encoder = OwnModel(saved.model.folder(), saved.model.record) if saved.model else None
        self._combination = Combination.load(Path(saved.folder) / COMBINATION_FILE)
        self._table = next((each for each in self.members.values() if isinstance(each, GivenAnswers)), None)

    def load(self) -> None:
        super().load()
        if self._encoder:
            self._encoder.load()

    def outputs(self, examples: Sequence[Example], given: Given) -> Columns:
        if self._table is None and given.predicted is not None:
            raise InputError("this export asks its own classifiers; leave out the predicted labels")
        folds = np.full(len(examples), NO_FOLD)
        return self._combined(examples, folds, lambda at, rows: self._hear(at, examples, rows, given))

    def outputs_again(self, examples: Sequence[Example], stored: ReadColumn) -> Columns:
        """A member without a model is asked only about the rows that the converted models newly want it for."""

        def hear(at: int, rows: Booleans) -> dict[str, Any]:
            if self._saved.members[self._names[at]].models:
                return self._hear(at, examples, rows, Given())
            names = ("logits", "score") if self._saved.settings["scored"][at] else ("logits",)
            known = {name: np.array(stored(member_column(at, name))) for name in names}
            if self.members[self._names[at]] is self._table or at < len(self._names) - 1:
                return known
            new = rows & ~np.asarray(stored(ASKED))
            said = self._hear(at, examples, new, Given())
            for name in names:
                known[name][new] = said[name][new]
            return said | known

        kept = ("logits", "score") if self._table else ()
        found = self._combined(examples, np.asarray(stored(FOLD)), hear)
        return found | {given_column(name): stored(given_column(name)) for name in kept}

    def wanted(self, examples: Sequence[Example]) -> list[bool]:
        if self._share is None or self.members[self._names[-1]] is not self._table:
            return [self._table is not None] * len(examples)
        folds = np.full(len(examples), NO_FOLD)
        *_, asked = self._before_costly(examples, folds, lambda at, rows: self._hear(at, examples, rows, Given()))
        return list(map(bool, asked))

    def _before_costly(
        self, examples: Sequence[Example], folds: Integers, hear: _Hear
    ) -> tuple[Messages, list[dict[str, Any]], Booleans]:
        """The messages, the members' columns, and the rows for which the last one is wanted.

        That one has not been heard yet, unless it embeds the messages.
        """
        last = len(self._names) - 1
        members = [hear(at, np.ones(len(examples), bool)) for at in range(last + (self._embedder == last))]
        embedded = self._encoder.outputs(examples, Given()) if self._encoder else members[self._embedder or 0]
        messages = Messages([" ".join(example) for example in examples], embedded["embeddings"])
        wanted = self._combination.wanted(messages, members[:last], folds, 1 if self._share is None else self._share)
        return messages, members, wanted & (_first_cause(members, len(examples)) == "")

    def _combined(self, examples: Sequence[Example], folds: Integers, hear: _Hear) -> Columns:
        messages, members, wanted = self._before_costly(examples, folds, hear)
        if len(members) < len(self._names):
            members.append(hear(len(members), wanted))
        if self._share is not None:
            members[-1].pop("unreadable", None)
        down = _first_cause(members, len(examples))
        found: dict[str, Any] = self._combination.columns(messages, members, folds, wanted & (down == ""))
        return found | {REFERENCE: messages.embeddings, DOWN: down}

    def _hear(self, at: int, examples: Sequence[Example], rows: Booleans, given: Given) -> dict[str, Any]:
        name, down = self._names[at], np.full(len(rows), "", object)
        if self._table and self.members[name] is self._table:
            given, has_answer = _answers_in(self._table, given, len(rows))
            down[rows & ~has_answer] = f"{name}: {NOT_GIVEN}"
            rows = rows & has_answer
            given = Given(None, *(None if each is None else list(compress(each, rows)) for each in given[1:]))
        said: dict[str, Any] = self.outputs_of(name, list(compress(examples, rows)), given) if rows.any() else {}
        if DOWN in said:
            down[rows] = [cause and f"{name}: {cause}" for cause in said[DOWN]]
        width, has_score = len(self._saved.members[name].classes), self._saved.settings["scored"][at]
        columns: dict[str, Any] = spread_out(said, rows, width, has_score) | {DOWN: down}
        if "unreadable" in said:
            columns["unreadable"] = np.zeros(len(rows))
            columns["unreadable"][rows] = said["unreadable"]
        return columns | ({"embeddings": said["embeddings"]} if at == self._embedder else {})

    def read(self, path: Path, options: TableOptions) -> Iterator[Answer]:
        """A table without answers is read too, which shows for which messages they are wanted."""
        if self._table and not (options.predicted or options.score) and _has_no_answers(path, options, self._table):
            return (row._replace(is_blank=True) for row in Answerer.read(self, path, options))
        return super().read(path, options)

    def given_with(self, rows: Sequence[Answer]) -> Given:
        return super().given_with(list(map(_with_named_refusal, rows)))

    def cells(self, row: Answer) -> dict[str, object]:
        return super().cells(_with_named_refusal(row))

    def given_in(self, messages: Sequence[Mapping[str, Any]]) -> Given:
        return super().given_in([dict.fromkeys(self.takes) | dict(each) for each in messages])

    def logged(self, given: Given) -> list[dict[str, object]]:
        if self._table is None:
            return []
        given = self._table.filled(given)
        if (present := next((each for each in given[1:] if each is not None), None)) is None:
            return []
        return super().logged(_answers_in(self._table, given, 1 if isinstance(present, str) else len(present))[0])


def _first_cause(members: Sequence[Mapping[str, Any]], rows: int) -> Any:
    causes = np.full(rows, "", object)
    for columns in members:
        causes = np.where(causes == "", columns.get(DOWN, ""), causes)
    return causes


def _answers_in(table: GivenAnswers, given: Given, rows: int) -> tuple[Given, Booleans]:
    """What was given, with a blank for whatever was left out, and the rows that have an answer."""
    _, predicted, scores, chances = table.filled(given)
    predicted = [predicted] if isinstance(predicted, str) else predicted
    scores = [None] * rows if scores is None else np.ravel(np.array(scores, object)).tolist()
    if any(each is not None and len(each) != rows for each in (predicted, scores, chances)):
        raise InputError(f"there are {rows} texts; give one answer for each, and None where there is none")
    has_answer = np.array([not is_blank(each) for each in ([None] * rows if predicted is None else predicted)], bool)
    # Beside a label, probabilities that were left out are the table's to refuse.
    if table.columns.probabilities and (chances is not None or not has_answer.any()):
        chances = _as_rows([None] * rows if chances is None else chances, len(table.classes))
    if predicted is None and not table.columns.predicted:
        return Given(None, None, scores, chances), np.asarray(chances.any(1))
    return Given(None, [None] * rows if predicted is None else list(predicted), scores, chances), has_answer


def _as_rows(chances: Any, classes: int) -> Floats:
    """With zeros for None and NaN."""
    rows = chances.to_numpy() if hasattr(chances, "to_numpy") else chances
    blank = np.zeros(next((np.size(row) for row in rows if row is not None), classes))
    try:
        found = np.array([blank if row is None else row for row in rows], float).reshape(len(rows), -1)
    except (TypeError, ValueError) as error:
        raise InputError(f"give probabilities as {classes} numbers for each text, or None for one without") from error
    return np.where(np.isnan(found), 0, found)


def _has_no_answers(path: Path, options: TableOptions, table: GivenAnswers) -> bool:
    first = AnswerTable(str(path)).first_records(options.text, options.encoding, bool(options.damaged))
    names = filter(None, (table.columns.predicted, *table.columns.probabilities, *USUAL_PREDICTED, *LABEL_LIKE))
    columns = [Column("", (name,)) for name in names]
    return not any(has_column(record.row, column) for record in first for column in columns)


def _with_named_refusal(row: Answer) -> Answer:
    return row if row.predicted or row.is_blank else row._replace(predicted=REFUSAL)
