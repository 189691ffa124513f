"""One file of logs as entries, which hold about 50 bytes a line and no text.

A decision log says what was served, so no model runs on it. Any other table of messages is scored by the export.
"""

import json
import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import mmh3
import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json

from calibrant.data.labels import match_label
from calibrant.data.predictions.table import Answer, AnswerColumns, AnswerParser, is_blank
from calibrant.deploy.runtime import decision_log
from calibrant.deploy.runtime.answerers import TableOptions, is_outage
from calibrant.deploy.runtime.predictor import Predictor
from calibrant.deploy.runtime.spelling import Spelling
from calibrant.errors import InputError, RunError
from calibrant.files.columns import Column, id_column, time_column
from calibrant.files.expressions import check_condition, holds, search
from calibrant.files.folders import BROKEN_STREAM, open_bytes
from calibrant.files.formats import explaining
from calibrant.files.table import read_table
from calibrant.files.table_file import Say, silent
from calibrant.monitoring.times import NO_TIME, read_time, zone_named
from calibrant.text import clean_text, same_text

MESSAGE, TEXTLESS, DAMAGED = range(3)
# `time` takes the day to come first where a date leaves that open. A name is a hash, which `LogFile.names` spells out.
ENTRY = np.dtype(
    [
        *(("kind", "u1"), ("row", "u4"), ("time", "u4"), ("month_first", "u4"), ("export", "u4")),
        # A hash of the message, and one that its repeats share.
        *(("key", "u8"), ("text", "u4")),
        # The names of the answer, of the nearest training example's label, and of a vendor's label that is new.
        *(("label", "u4"), ("nearest", "u4"), ("unknown", "u4")),
        # An export without thresholds decides nothing, and is taken to accept what is more likely right than wrong.
        *(("confidence", "f4"), ("in_scope", "f4"), ("decided", "?"), ("accepted", "?")),
        # The classifier could not be asked, so its figures say nothing of the message.
        ("down", "?"),
        *(("odd_words", "u1"), ("file", "u4")),
    ]
)
Entries = NDArray[np.void]
NO_NAME = 0
ENTRIES_AT_ONCE = 2**16
_NOTHING = (0, 0, NO_NAME, NO_NAME, NO_NAME, 0.0, 0.0, False, False, False, 0, 0)
_SCORED_AT_ONCE, _LONGEST_NAME, _MOST_NAMES = 1024, 80, 20_000
_NO_COLUMNS = AnswerColumns(None, None, None, {})
_TEXTS = ("text", "text_pair")
_SERVED = ("export", "label", "confidence", "decision")


@dataclass(frozen=True)
class LogFormat:
    """How to read the logs. The fields are those of `calibrant.monitor`."""

    time: str | None = None
    timezone: str = "UTC"
    time_format: str | None = None
    text: Sequence[str] | None = None
    predicted: str | None = None
    score: str | None = None
    encoding: str | None = None
    where: str | None = None
    since: str | None = None


class Served(NamedTuple):
    """What an export answered."""

    label: str
    confidence: float
    unreadable: bool


# A row's number, its key, its message, its other columns, and the answer that the reading export gave it.
Line = tuple[int, int, Answer, Mapping[str, Any], Served | None]


def name_hash(name: str) -> int:
    return mmh3.hash(name.encode(errors="replace"), signed=False) or 1


class _Names(dict[str | None, int]):
    """Each name's hash. A wrong column could give a new name in every line, so only so many are remembered."""

    def __missing__(self, name: str | None) -> int:
        number = name_hash(name) if name else NO_NAME
        if len(self) < _MOST_NAMES:
            self[name] = number
        return number


class LogFile(ABC):
    """A file whose lines can be read as entries, and read again for their texts."""

    def __init__(self, path: Path, predictor: Predictor, form: LogFormat) -> None:
        self.path, self._predictor, self._form, self._zone = path, predictor, form, zone_named(form.timezone)
        self._names, table = _Names(), predictor.manifest.table
        parser = AnswerParser("", _NO_COLUMNS, predictor.answerer.classes, table.out_of_scope if table else ())
        self._label_of, self._if_unknown = parser.label_of, lru_cache(_MOST_NAMES)(self._name_if_unknown)
        self._timed, self._mistimed, self._first_mistimed = 0, 0, ""

    @property
    def names(self) -> list[str]:
        """Of the exports and labels in the entries so far."""
        return [name for name in self._names if name]

    def entries(self, say: Say) -> Iterator[Entries]:
        """Some at a time. Raises InputError if most of the times cannot be read."""
        lines = self._entries(say)
        while len(chunk := np.fromiter(islice(lines, ENTRIES_AT_ONCE), ENTRY)):
            yield chunk
        if self._mistimed > self._timed:
            raise InputError(
                f"{self.path}, {self._first_mistimed} as a date with its year and a clear time zone; name the column "
                'of times with --time, or give --time-format a pattern such as "%d/%m/%y %H:%M"'
            )

    @abstractmethod
    def _entries(self, say: Say) -> Iterator[tuple[Any, ...]]:
        """A tuple of ENTRY's fields for each line."""

    @abstractmethod
    def messages(self, rows: Container[int]) -> Iterator[Line]:
        """Reads these rows again."""

    def _times(self, cell: str, row: int) -> tuple[int, int] | None:
        """None if the cell is neither blank nor a time."""
        if cell[-1:] == "Z" and not self._form.time_format:
            # Nearly every line of a long log, so it gets the short way.
            try:
                if 0 < (seconds := int(datetime.fromisoformat(cell).timestamp())) < 2**32:
                    self._timed += 1
                    return seconds, seconds
            except ValueError:
                pass
        if cell.strip().lower() in ("", "null", "none", "nat", "\\n"):
            return NO_TIME, NO_TIME
        if any(times := read_time(cell.strip(), self._zone, self._form.time_format)):
            self._timed += 1
            return times
        self._mistimed += 1
        self._first_mistimed = self._first_mistimed or f"row {row + 1}: cannot read {cell[:40]!r}"
        return None

    def _name_if_unknown(self, predicted: object) -> int:
        """The name of a vendor's label that the export lacks."""
        label = self._label_of(str(predicted or ""))
        is_known = label is None or match_label(label, self._predictor.answerer.classes) is not None
        return NO_NAME if is_known else self._names[str(label)[:_LONGEST_NAME]]


def open_log(path: Path, predictor: Predictor, form: LogFormat, spelling: Spelling | None) -> LogFile:
    """Without `spelling`, a table of messages is not scored."""
    with explaining(path), open_bytes(path) as file, suppress(*BROKEN_STREAM):
        # A crash or a rotation may have cut the first lines.
        first = [_parsed(file.readline(2**20)) for _ in range(8)]
        if any(line and line.keys() >= {*_SERVED} for line in first):
            return DecisionLog(path, predictor, form, is_as_written=True)
    with suppress(InputError, StopIteration):
        next(read_table(path, [Column(name, (name,)) for name in _SERVED], form.encoding, damaged=silent))
        return DecisionLog(path, predictor, form, is_as_written=False)
    return MessageTable(path, predictor, form, spelling)


class DecisionLog(LogFile):
    """As a predictor wrote it, or else turned into another kind of table, which is slower to read."""

    def __init__(self, path: Path, predictor: Predictor, form: LogFormat, is_as_written: bool) -> None:
        super().__init__(path, predictor, form)
        self._is_as_written = is_as_written

    def _entries(self, say: Say) -> Iterator[tuple[Any, ...]]:
        names, where = self._names, self._form.where
        times, export = (NO_TIME, NO_TIME), NO_NAME
        if where:
            check_condition(where, {key: None for _, line in islice(self._lines(), 1000) for key in line or ()})
        for row, line in self._lines():
            if where and line and not holds(where, line):
                continue
            if line and "decision" not in line:
                # The server's own log may share the file.
                yield TEXTLESS, row, *times, export, *_NOTHING
                continue
            try:
                time, text, key = self._identity(line, row)
                confidence, in_scope = float(line["confidence"]), line.get("in_scope")
                labels = names[line["label"]], names[line.get("nearest_label")], self._if_unknown(line.get("predicted"))
                figures = _figures(confidence, in_scope, line["decision"])
                odd_words = min(abs(int(line.get("odd_words") or 0)), 255)
                if not 0 <= confidence <= 1 or not line["export"] or (own := self._times(time, row)) is None:
                    raise ValueError
                times, export = own, names[line["export"]]
            except (KeyError, TypeError, ValueError, AttributeError):
                yield DAMAGED, row, *times, export, *_NOTHING
            else:
                yield MESSAGE, row, *times, export, key, text, *labels, *figures, bool(line.get("down")), odd_words, 0

    def messages(self, rows: Container[int]) -> Iterator[Line]:
        for row, line in self._lines(rows):
            with suppress(KeyError, TypeError, ValueError, AttributeError):
                example = tuple(clean_text(str(line[name])) for name in _TEXTS if line.get(name) is not None)
                chances, score = line.get("probabilities") or {}, line.get("score")
                chances = json.loads(chances) if isinstance(chances, str) else chances
                # A vendor that gives only probabilities answers with the likeliest label.
                likeliest = max(chances, key=lambda label: chances[label]) if any(chances.values()) else None
                said = line.get("predicted", likeliest)
                predicted = self._label_of(str(said or ""))
                score = None if "score" not in line else float(score or 0) if predicted else 0.0
                answer = Answer(example, predicted, score, chances, (), None, is_blank(said))
                other = {name: value for name, value in line.items() if name not in decision_log.FIELDS or name == "id"}
                yield row, self._identity(line, row)[2], answer, other, self._served(line)

    def _served(self, line: dict[str, Any]) -> Served | None:
        if line["export"] != self._predictor.id or line.get("down") or line["label"] not in self._predictor.label_names:
            return None
        # In a table it is a text.
        is_unreadable = str(line.get("unreadable")).lower() not in ("false", "f", "0", "none")
        return Served(line["label"], float(line["confidence"]), is_unreadable)

    def _identity(self, line: dict[str, Any], row: int) -> tuple[str, int, int]:
        """Its time as it is written, and the hashes of its text and of itself. Callers may use one id many times."""
        time = search(self._form.time, line) if self._form.time else line.get("time")
        text = line.get("text_hash") or line.get("text")
        own = f"{line['export']}\0{line.get('id') or row}\0{time}\0{text}".encode(errors="replace")
        key = mmh3.hash64(own, signed=False)[0]
        return "" if time is None else str(time), name_hash(str(text)) if text else key >> 32, key

    def _lines(self, rows: Container[int] | None = None) -> Iterator[tuple[int, dict[str, Any]]]:
        """A line that cannot be read is empty."""
        if not self._is_as_written:
            yield from ((row, line) for row, line in enumerate(self._records()) if rows is None or row in rows)
            return
        row = 0
        try:
            with open_bytes(self.path) as file:
                for row, line in enumerate(file):
                    if (rows is None or row in rows) and not line.isspace():
                        yield row, _parsed(line)
        except BROKEN_STREAM:
            yield row + 1, {}

    def _records(self) -> Iterator[dict[str, Any]]:
        damaged, wanted = list[str](), [Column(name, (name,)) for name in _SERVED]
        for record in read_table(self.path, wanted, self._form.encoding, damaged=damaged.append):
            yield from ({} for _ in damaged)
            damaged.clear()
            yield {name: cell for name, cell in record.others.items() if cell} | dict(
                zip(_SERVED, record.cells, strict=True)
            )
        yield from ({} for _ in damaged)


def _figures(confidence: float, in_scope: float | None, decision: str | None) -> tuple[float, float, bool, bool]:
    accepted = decision == "accept" if decision else confidence >= 0.5
    return confidence, math.nan if in_scope is None else float(in_scope), bool(decision), accepted


def _parsed(line: bytes) -> dict[str, Any]:
    try:
        found = from_json(line)
    except ValueError:
        try:
            # Half a character, a byte-order mark, or the zeros that a truncation leaves before a line.
            found = json.loads(line.lstrip(b"\0").decode("utf-8-sig"))
        except (ValueError, RecursionError):
            return {}
    return found if type(found) is dict else {}


class MessageTable(LogFile):
    """Texts, and for a vendor's export its answers. Their entries are those of the export that reads them."""

    def __init__(self, path: Path, predictor: Predictor, form: LogFormat, spelling: Spelling | None) -> None:
        super().__init__(path, predictor, form)
        self._spelling = spelling

    def _entries(self, say: Say) -> Iterator[tuple[Any, ...]]:
        lines, export, times = enumerate(self._lines(say)), self._names[self._predictor.id], (NO_TIME, NO_TIME)
        while batch := list(islice(lines, _SCORED_AT_ONCE)):
            messages = []
            for row, (key, answer) in batch:
                own = answer and self._times(answer.kept[0], row)
                times = own if own and (any(own) or (answer and any(answer.example))) else times
                if answer and own and any(answer.example):
                    messages.append(((MESSAGE, row, *times, export, key), answer))
                else:
                    yield TEXTLESS if own else DAMAGED, row, *times, export if any(times) else NO_NAME, *_NOTHING
            scored = self._scored([answer for _, answer in messages])
            yield from ((*start, *rest) for (start, _), rest in zip(messages, scored, strict=True))

    def messages(self, rows: Container[int]) -> Iterator[Line]:
        for row, (key, answer) in enumerate(self._lines(silent)):
            if answer and answer.record and row in rows:
                other = ({"id": answer.kept[1]} if answer.kept[1] else {}) | answer.record.others
                yield row, key, answer._replace(record=None), other, None

    def _lines(self, say: Say) -> Iterator[tuple[int, Answer | None]]:
        """Each line's key and its message, or None if it cannot be read."""
        form, damaged, key = self._form, list[str](), 0
        options = TableOptions(form.text, [time_column(form.time), id_column()], form.encoding, form.predicted)
        options = replace(options, score=form.score, say=say, where=form.where, damaged=damaged.append)
        for answer in self._predictor.read_messages(self.path, options):
            yield from ((0, None) for _ in damaged)
            damaged.clear()
            # Without an id a line goes by all that came before it, so that a copy of a file still counts once.
            own = "\0".join((answer.kept[1] or f"after {key}", answer.kept[0], *answer.example))
            key = mmh3.hash64(own.encode(errors="replace"), signed=False)[0]
            yield key, answer
        yield from ((0, None) for _ in damaged)

    def _scored(self, answers: list[Answer]) -> Iterator[tuple[Any, ...]]:
        """The fields from `text` on."""
        texts = [name_hash(same_text(*answer.example)) for answer in answers]
        if self._spelling is None:
            yield from ((text, *_NOTHING[2:]) for text in texts)
            return
        # The monitor reports a label that is new as an alarm.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            predictions = self._predictor.predict_rows(answers)
        for cause in filter(is_outage, (each.down for each in predictions)):
            raise RunError(f"{self.path} cannot be scored, since the export's classifier is down: {cause}")
        for text, answer, found in zip(texts, answers, predictions, strict=True):
            labels = self._names[found.label], self._names[found.nearest[0].label if found.nearest else None]
            figures = _figures(found.confidence, found.in_scope, found.decision)
            odd_words = self._spelling.odd_words(" ".join(answer.example))
            yield text, *labels, self._if_unknown(answer.predicted), *figures, bool(found.down), odd_words, 0
