"""Reads a classifier's answer from each row of its table, for a run and for `predict` alike."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from calibrant.data.answer_table import AnswerColumns, AnswerTable
from calibrant.data.labels import class_names, match_label
from calibrant.data.rows import Example
from calibrant.errors import InputError
from calibrant.files.columns import Column, matches, text_columns
from calibrant.files.table import Record, read_table

# What Rasa, Dialogflow and Lex answer when they give up.
_FALLBACKS = ("nlu_fallback", "Default Fallback Intent", "AMAZON.FallbackIntent", "FallbackIntent")


class Answer(NamedTuple):
    """`predicted` is None for a refusal. `score` is None if the table has none, and otherwise 0 for a refusal."""

    example: Example
    predicted: str | None
    score: float | None
    # By in-scope label. Empty if the table has none.
    probabilities: dict[str, float]
    # The other cells that were asked for.
    kept: tuple[str, ...]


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
        names = (columns.predicted, columns.score, *columns.probabilities)
        # To come last in a record.
        self.wanted = [Column("predictions", (name,) if name else (), required=False) for name in names]

    def parse(self, record: Record, texts: int) -> Answer:
        """The record's first `texts` cells are its text."""
        columns, own = self._columns, len(self.wanted)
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
        return Answer(record.cells[:texts], predicted, score, probabilities, record.cells[texts:-own])

    def _label_of(self, cell: str) -> str | None:
        found = match_label(cell, self._known)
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
    keep: Sequence[str] = (),
    encoding: str | None = None,
    say: Callable[[str], None] = lambda _: None,
) -> Iterator[Answer]:
    """Streams one answer a row from a table that needs no true labels. `labels` are the classifier's classes."""
    columns = table.columns(table.header(text, encoding), [*labels, *out_of_scope], None, needs_label=False)
    parser, texts = AnswerParser(table.path, columns, labels, out_of_scope), text_columns(text)
    wanted = [*texts, *(Column("--keep", (name,)) for name in keep), *parser.wanted]
    for record in read_table(Path(table.path), wanted, encoding, say):
        yield parser.parse(record, len(texts))
