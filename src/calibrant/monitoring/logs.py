"""Logs as an export answers them. A scored log holds about 30 bytes a message, and no text."""

from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from hashlib import blake2b
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np

from calibrant.arrays import Floats, Integers
from calibrant.data.predictions.table import Answer
from calibrant.deploy.export.reference_rows import Readings
from calibrant.deploy.runtime.answerers import TableOptions
from calibrant.deploy.runtime.predictor import Predictor
from calibrant.deploy.runtime.spelling import Spelling
from calibrant.errors import InputError
from calibrant.monitoring.times import NO_TIME, read_time, zone_named

# In the order of `Scores`, as the module `array` names their types.
_TYPES = "QIIdfBH"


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

    def options(self, say: Callable[[str], None] = lambda _: None) -> TableOptions:
        return TableOptions(self.text, [self.time] if self.time else [], self.encoding, self.predicted, self.score, say)


@dataclass(frozen=True)
class Scores:
    """A value for each message."""

    # A hash of its text, its time and the classifier's label.
    identity: Integers
    # Its time under each order of day and month.
    day_first: Integers
    month_first: Integers
    confidence: Floats
    in_scope: Floats
    odd_words: Integers
    # The class of the nearest training example, or else the answered one.
    intent: Integers

    @property
    def readings(self) -> Readings:
        """What the estimates are made from."""
        return Readings(self.confidence, self.in_scope, self.odd_words)

    def save(self, path: Path) -> None:
        """As an .npz file."""
        np.savez(path, **vars(self))

    @classmethod
    def load(cls, paths: Sequence[Path]) -> Self:
        """Saved scores, one file after another."""

        def column(path: Path, name: str) -> Any:
            with np.load(path) as saved:
                return saved[name]

        return cls(*(np.concatenate([column(path, each.name) for path in paths]) for each in fields(cls)))


def score_log(
    predictor: Predictor, spelling: Spelling, path: Path, form: LogFormat, say: Callable[[str], None]
) -> Scores:
    """Streams one file through the export. Raises InputError for a time that cannot be read."""
    zone, columns = zone_named(form.timezone), [array(kind) for kind in _TYPES]
    class_of = {name: number for number, name in enumerate(predictor.label_names)}
    for row, (message, answer) in enumerate(predictor.predict_file(path, form.options(say)), 1):
        cell, text = "".join(message.kept).strip(), " ".join(message.example)
        cell = "" if cell.lower() in ("null", "none", "nat", "\\n") else cell
        times = read_time(cell, zone, form.time_format) if cell else (NO_TIME, NO_TIME)
        if cell and not any(times):
            raise InputError(
                f"{path}, row {row}: cannot read {cell[:40]!r} as a date with its year and a clear time zone; "
                'correct it, or give --time-format a pattern such as "%d/%m/%y %H:%M"'
            )
        digest = blake2b(f"{cell}\0{answer.label}\0{text}".encode(errors="replace"), digest_size=8).digest()
        in_scope = np.nan if answer.in_scope is None else answer.in_scope
        intent = class_of[answer.nearest[0].label if answer.nearest else answer.label]
        values = int.from_bytes(digest), *times, answer.confidence, in_scope, spelling.odd_words(text), intent
        for column, value in zip(columns, values, strict=True):
            column.append(value)  # type: ignore[arg-type]
    return Scores(*(np.frombuffer(column, column.typecode) for column in columns))


@dataclass(frozen=True)
class Logs:
    """The scores of several files, with the way back to their texts. `sizes` has each file's number of rows."""

    scores: Scores
    sizes: Mapping[Path, int]
    predictor: Predictor
    form: LogFormat

    def sample(self, rows: Integers, count: int) -> Integers:
        """Up to `count` of these rows at random. They are the same messages in whatever order the files have them."""
        in_order = rows[np.argsort(self.scores.identity[rows], kind="stable")]
        return in_order[np.random.default_rng(0).choice(len(rows), min(count, len(rows)), replace=False)]

    def messages(self, rows: Integers) -> dict[int, Answer]:
        """Reads these rows again. A file that has none of them is not opened."""
        found: dict[int, Answer] = {}
        start = 0
        for path, size in self.sizes.items():
            if wanted := set(rows[(rows >= start) & (rows < start + size)].tolist()):
                read = islice(self.predictor.read_messages(path, self.form.options()), max(wanted) - start + 1)
                found |= {row: message for row, message in enumerate(read, start) if row in wanted}
                if not wanted <= found.keys():
                    raise InputError(f"{path} was cut short while it was read; run again")
            start += size
        return found

    def usual_intent(self, rows: Integers) -> str:
        """The intent that most of these rows are nearest to."""
        return self.predictor.label_names[int(np.bincount(self.scores.intent[rows]).argmax())]
