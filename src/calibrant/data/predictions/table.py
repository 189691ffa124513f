"""A table of some classifier's answers: which column holds what, and each row's answer, for a run and `predict`."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from calibrant.data.corpus import Example
from calibrant.data.labels import class_names, match_label
from calibrant.errors import InputError
from calibrant.files.columns import (
    TRUE_LABEL,
    USUAL_LABEL,
    USUAL_PREDICTED,
    Column,
    kept_columns,
    label_column,
    matches,
    no_such_column,
    no_such_path,
    paths_in,
    score_names,
    text_columns,
)
from calibrant.files.listing import each_table
from calibrant.files.table import Record, has_column, read_table
from calibrant.files.table_file import Say, silent

_PROBABILITY_PREFIX = re.compile(r"(p|probs?|probas?|probability|probabilities|scores?|confidence)[_.: ]", re.I)
LABEL_LIKE = (*TRUE_LABEL, *USUAL_LABEL)

# Any export reads it as a refusal.
REFUSAL = "NO_MATCH"
# What Rasa, Dialogflow and Lex answer when they give up.
_FALLBACKS = (
    "nlu_fallback",
    "Default Fallback Intent",
    "Default Negative Intent",
    REFUSAL,
    "AMAZON.FallbackIntent",
    "FallbackIntent",
)


@dataclass(frozen=True)
class AnswerColumns:
    """The names of the columns that were used. `probabilities` maps a column to the label that it is for."""

    label: str | None
    predicted: str | None
    score: str | None
    probabilities: Mapping[str, str]

    @cached_property
    def wanted(self) -> list[Column]:
        """Those that hold the answer, to come last in a record."""
        names = (self.predicted, self.score, *self.probabilities)
        return [Column("predictions", (name,) if name else (), required=False) for name in names]


@dataclass(frozen=True)
class AnswerTable:
    """Columns that are not named are found by their usual names. `probabilities` is a prefix or a list."""

    path: str
    predicted: str | None = None
    score: str | None = None
    probabilities: str | Sequence[str] | None = None

    def header(self, text: Sequence[str] | None, encoding: str | None, label: str | None = None) -> list[str]:
        """The names of a file's columns but for the text's, and the expressions that stand for columns."""
        return self.header_of(self.first_records(text, encoding), text, label)

    def first_records(self, text: Sequence[str] | None, encoding: str | None, is_log: bool = False) -> list[Record]:
        """Enough of a file's to show its columns. Raises InputError if one that is named is not there."""
        named = [Column(key, (name,)) for key, name in (("predicted", self.predicted), ("score", self.score)) if name]
        wanted, damaged = [*text_columns(text), *named], silent if is_log else None
        return list(islice(read_table(Path(self.path), wanted, encoding, damaged=damaged), 1000))

    def header_of(self, first: list[Record], text: Sequence[str] | None, label: str | None = None) -> list[str]:
        names = dict.fromkeys(name for header in dict.fromkeys(record.header for record in first) for name in header)
        texts = [name for column in text_columns(text) for name in column.names]
        header = [name for name in names if name and not matches([name], texts)]
        named = (self.predicted, self.score, label if _has(first, label) else None) if first else ()
        return header + [name for name in dict.fromkeys(named) if name and not matches(header, [name])]

    def columns(
        self,
        header: list[str],
        labels: Sequence[str],
        label: str | None,
        needs_label: bool,
        first: Sequence[Record] = (),
    ) -> AnswerColumns:
        """`labels` are those known so far, and `label` is the user's name for the column of true ones.

        An error shows the paths that the `first` records have.
        """
        free = list(header)

        def lacking(column: Column) -> InputError:
            if first and paths_in(record := first[0].row.record):
                return no_such_path(header, record, column, self.path)
            return no_such_column([header], [column], self.path)

        def take(setting: str, names: Sequence[str]) -> str | None:
            found = [free[i] for i in matches(free, names)]
            if len(found) > 1:
                both = " and ".join(map(repr, found[:2]))
                raise InputError(f"{self.path}: both {both} could be `{setting}`; name the right one with it")
            return free.pop(free.index(found[0])) if found else None

        predicted = take("predicted", [self.predicted] if self.predicted else USUAL_PREDICTED)
        truth = take("label", [label] if label else TRUE_LABEL)
        score = take("score", [self.score] if self.score else score_names(predicted))
        probabilities = self._probabilities(free, labels)
        if not truth and not label and (needs_label or predicted or probabilities):
            # Where nothing needs the truth, a second column like it is no fault.
            truth = take("label", USUAL_LABEL) if needs_label or len(matches(free, USUAL_LABEL)) == 1 else None
        if not predicted and not probabilities:
            # A bot's own log calls its answer the intent.
            predicted = take("predicted", USUAL_LABEL)
        if header and needs_label and not truth:
            raise InputError(f"{lacking(label_column(label))}, or give the true labels as `traffic`")
        if header and not predicted and not probabilities:
            raise lacking(Column("predicted", ("predicted", "prediction")))
        return AnswerColumns(truth, predicted, score, probabilities)

    def _probabilities(self, free: list[str], labels: Sequence[str]) -> dict[str, str]:
        def after(prefix: str, columns: Sequence[str]) -> dict[str, str]:
            return {name: name.removeprefix(prefix).lstrip("_.: ") for name in columns if name.startswith(prefix)}

        def known(found: dict[str, str]) -> dict[str, str]:
            return {name: label for name, label in found.items() if match_label(label, labels) is not None}

        if self.probabilities is None:
            prefixes = sorted({match[0] for name in free if (match := _PROBABILITY_PREFIX.match(name))})
            choices = [*(after(prefix, free) for prefix in prefixes), known({name: name for name in free})]
            return next((found for found in choices if len(known(found)) > 1), {})
        if isinstance(prefix := self.probabilities, str):
            if len(found := after(prefix, free)) < 2:
                raise InputError(f"{self.path}: no two columns start with {prefix!r}; check `probabilities`")
            return found
        if absent := [name for name in self.probabilities if name not in free]:
            raise no_such_column([free], [Column("probabilities", (absent[0],))], self.path)
        # Listed columns may share a prefix too: that which leaves the most known labels.
        first = self.probabilities[0]
        choices = [after(first[:length], self.probabilities) for length in range(len(first))]
        return max((found for found in choices if len(found) == len(choices[0])), key=lambda found: len(known(found)))


# Every name by which a column of true labels, answers or scores is found.
ANSWER_LIKE = (*LABEL_LIKE, *USUAL_PREDICTED, *score_names("predicted"))


class Answer(NamedTuple):
    """`predicted` is None for a refusal. `score` is None if the table has none, and otherwise 0 for a refusal."""

    example: Example
    predicted: str | None
    score: float | None
    # By in-scope label. Empty if the table has none.
    probabilities: dict[str, float]
    # The other cells that were asked for.
    kept: tuple[str, ...]
    # Where it came from, with its other columns.
    record: Record | None = None
    # Whether the answer was left empty, and so may be missing and no refusal.
    is_blank: bool = False


def is_blank(label: object) -> bool:
    """Whether an answer is None, NaN or empty, as a value or as it was written to a table."""
    return str(label).strip() in ("", "nan", "NaN", "null", "<NA>") or label is None


def is_fallback(label: str) -> bool:
    """Whether a label is a vendor's name for having no answer."""
    return bool(matches([label], _FALLBACKS))


class AnswerParser:
    """Turns records into answers. A predicted label that means one of `labels` is spelt as it is there."""

    def __init__(self, path: str, columns: AnswerColumns, labels: Sequence[str], out_of_scope: Sequence[str]) -> None:
        self._path, self._columns = path, columns
        self._known, self._out_of_scope = list(dict.fromkeys([*labels, *out_of_scope])), out_of_scope
        self._classes = class_names(columns.probabilities.values())
        self.label_of = lru_cache(maxsize=2**15)(self._label_of)

    def parse(self, record: Record, texts: int) -> Answer:
        """The record's first `texts` cells are its text."""
        columns, own = self._columns, len(self._columns.wanted)
        said, scored, *cells = record.cells[-own:]
        # Two columns may spell one class.
        chances: dict[str, float] = defaultdict(float)
        for (column, name), cell in zip(columns.probabilities.items(), cells, strict=True):
            chances[self._classes[name]] += self._probability(cell, column, record)
        if columns.predicted:
            predicted = self.label_of(said)
        else:
            predicted = self.label_of(max(chances, key=chances.__getitem__)) if any(chances.values()) else None
        probabilities = {label: min(chance, 1.0) for name, chance in chances.items() if (label := self.label_of(name))}
        score = None
        if predicted is None:
            score = 0.0 if columns.score or cells else None
        elif columns.score:
            score = self._number(scored, columns.score, record)
        elif cells:
            score = probabilities.get(predicted, 0.0)
        blank = is_blank(said) if columns.predicted else not any(chances.values())
        return Answer(record.cells[:texts], predicted, score, probabilities, record.cells[texts:-own], record, blank)

    def _label_of(self, cell: str) -> str | None:
        if (found := match_label(cell, self._known)) is None and "/" in cell[1:]:
            # Rasa's faq/delivery, where the class is faq.
            found = match_label(cell.partition("/")[0], self._known)
        label = cell.strip() if found is None else self._known[found]
        # LUIS's name for no intent is None, and so is Python's.
        means_nothing = not label or (found is None and label.lower() in ("none", "null", "nan"))
        is_outside = match_label(label, self._out_of_scope) is not None
        return None if means_nothing or is_outside or is_fallback(label) else label

    def _probability(self, cell: str, column: str, record: Record) -> float:
        # Vendors list only their top few classes.
        chance = self._number(cell, column, record) if cell.strip() else 0.0
        if not 0 <= chance <= 1 + 1e-6:
            raise InputError(
                f"{self._path}, {record.place}: {column!r} is not a probability from 0 to 1; give the predicted "
                "label and one `score`, in columns that are not named after classes"
            )
        return chance

    def _number(self, cell: str, column: str, record: Record) -> float:
        text = re.sub(r"[\s']", "", cell).replace("\N{MINUS SIGN}", "-")
        # Of a point and a comma, the earlier groups thousands.
        text = text.replace(".", "").replace(",", ".") if text.rfind(",") > text.rfind(".") else text.replace(",", "")
        try:
            number = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            raise InputError(
                f"{self._path}, {record.place}: the score in {column!r} is not a finite number; correct it, "
                "or name the right column with `score`"
            )
        return number


def read_answers(
    table: AnswerTable,
    labels: Sequence[str],
    out_of_scope: Sequence[str] = (),
    *,
    text: Sequence[str] | None = None,
    keep: Sequence[str | Column] = (),
    encoding: str | None = None,
    say: Say = silent,
    where: str | None = None,
    damaged: Say | None = None,
    fitted: tuple[str | None, str | None] = (None, None),
) -> Iterator[Answer]:
    """Streams one answer a row from tables that need no true labels. `labels` are the classifier's classes.

    `fitted` are the columns of the label and the score that a run had. They are taken in each file that has them.
    """
    texts = text_columns(text)

    def read(file: Path, say: Say) -> Iterator[Answer]:
        own = replace(table, path=str(file))
        first = own.first_records(text, encoding, is_log=damaged is not None)
        # A usual name may mean something else in a known layout: Dialogflow's `intent.name` is a path.
        guessed = ANSWER_LIKE if first and first[0].row.layout else ()
        predicted, score = (
            name if _has(first, name) and not matches([name or ""], guessed) else None for name in fitted
        )
        own = replace(own, predicted=own.predicted or predicted, score=own.score or score)
        own = own if first else AnswerTable(own.path)
        columns = own.columns(own.header_of(first, text), [*labels, *out_of_scope], None, False, first)
        parser = AnswerParser(own.path, columns, labels, out_of_scope)
        for record in read_table(file, [*texts, *kept_columns(keep), *columns.wanted], encoding, say, where, damaged):
            try:
                answer = parser.parse(record, len(texts))
            except InputError:
                if damaged is None:
                    raise
                damaged(f"{file.name}, {record.place}")
            else:
                yield answer

    return each_table(Path(table.path), read, say)


def _has(records: list[Record], name: str | None) -> bool:
    return bool(name) and any(has_column(record.row, Column("", (str(name),))) for record in records)
