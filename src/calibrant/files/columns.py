"""Finds the wanted columns in a header, and the header among a table's first lines."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple

from calibrant.errors import InputError
from calibrant.files.expressions import folded, paths, roots

USUAL_TEXT = ("text", "message", "utterance", "sentence", "query")
USUAL_LABEL = ("label", "intent", "class", "category")
_KINDS = ("", *USUAL_LABEL, "node")
TRUE_LABEL = ("y_true", "ground_truth", *map("_".join, product(("true", "gold", "expected", "actual"), _KINDS)))
USUAL_PREDICTED = (
    *map("_".join, product(("predicted", "prediction", "pred"), _KINDS)),
    *map("_".join, product(("detected", "matched", "top"), _KINDS[1:])),
    *("y_pred", "intent_prediction", "intent_prediction.name", "intent.name"),
)
_SCORES = ("score", "confidence", "probability", "prob", "proba", "conf")
_SCORE_OF = ("", "predicted", "prediction", "pred", "intent", "top", "max", "confidence", "intent_detection")
# Where a table has several of these, the earlier is taken.
USUAL_TIME = ("time", "timestamp", "@timestamp", "datetime", "created_at", "sent_at", "received_at", "ts", "date")
USUAL_ID = ("id", "message_id", "request_id", "uuid")
# The column that tells each row of a file to label from the others.
ROW_KEY = "row_key"
TITLE_LINES = 50
_MOST_SHOWN = 16


def score_names(predicted: str | None) -> tuple[str, ...]:
    """The usual names of the score that goes with a column of predicted labels."""
    own = (predicted, f"{predicted.removesuffix('.name')}.") if predicted else ()
    return tuple(map("_".join, product((*_SCORE_OF, *own), _SCORES, ("", "%", "(%)"))))


USUAL = {
    "text": USUAL_TEXT,
    "label": USUAL_LABEL,
    "predicted": USUAL_PREDICTED,
    "score": score_names("predicted"),
    "time": USUAL_TIME,
    "id": USUAL_ID,
}


class NotATable(InputError):
    """A file with no messages in it, such as a report or a lookup list. In a folder it is skipped, and named."""

    def __init__(self, message: str, path: object = "") -> None:
        super().__init__(message)
        self.skipped = f"{Path(str(path)).name} has no column of messages, and was skipped"


class Column(NamedTuple):
    """The setting that names a column, and the user's name or JMESPath expression for it, or else the usual names."""

    setting: str
    names: tuple[str, ...]
    required: bool = True

    @property
    def expression(self) -> str:
        """What to evaluate on a record that has no column of this name."""
        return self.names[0] if len(self.names) == 1 else ""


def text_columns(names: Sequence[str] | None) -> list[Column]:
    """One column, or two for pairs."""
    return [Column("text", (name,)) for name in names] if names else [Column("text", USUAL_TEXT)]


def label_column(name: str | None) -> Column:
    """The column of true labels."""
    return Column("label", (name,) if name else USUAL_LABEL)


def time_column(name: str | None = None) -> Column:
    """Each message's time. A table may lack it, unless it is named."""
    return Column("time", (name,)) if name else Column("time", USUAL_TIME, required=False)


def id_column(name: str | None = None) -> Column:
    """Each message's id. A table may lack it, unless it is named."""
    return Column("id", (name,)) if name else Column("id", USUAL_ID, required=False)


def kept_columns(keep: Sequence[str | Column]) -> list[Column]:
    """The columns to copy. One that is given by its name must be there."""
    return [each if isinstance(each, Column) else Column("--keep", (each,)) for each in keep]


def matches(header: Sequence[str], names: Sequence[str]) -> list[int]:
    """The columns with one of these names. Case and spaces count only where they tell two columns apart."""
    if len(names) == 1 and header.count(names[0]) == 1:
        return [header.index(names[0])]
    wanted = set(map(folded, names))
    return [i for i, name in enumerate(header) if folded(name) in wanted]


@lru_cache(maxsize=256)
def positions(header: tuple[str, ...], wanted: tuple[Column, ...], where: str) -> list[int | None]:
    """Where each wanted column is, or None."""
    found = [matches(header, column.names) for column in wanted]
    for (setting, _, required), places in zip(wanted, found, strict=True):
        if required and len(places) > 1:
            both = " and ".join(repr(header[i]) for i in places[:2])
            raise InputError(f"{where}: both {both} could be the {setting}; rename one, or name it with `{setting}`")
    return [
        min(places, key=lambda i: list(map(folded, column.names)).index(folded(header[i])), default=None)
        for column, places in zip(wanted, found, strict=True)
    ]


def missing(header: Sequence[str], wanted: Sequence[Column]) -> Column | None:
    """The first required column that the header lacks. An expression needs a column to start from."""
    starts = [name.partition(".")[0] for name in header]
    lacked = (column for column in wanted if column.required and not matches(header, column.names))
    return next((each for each in lacked if not _starts_in(each.expression, starts)), None)


def _starts_in(expression: str, keys: Sequence[str]) -> bool:
    return roots(expression) != (expression,) and bool(matches(keys, roots(expression)))


def find_header(top: Sequence[Sequence[str]], wanted: Sequence[Column]) -> tuple[int, tuple[str, ...]] | None:
    """How many lines come before the rows, and the columns' names: numbers from 1 if there is no header."""
    first = next((row for row in top if any(row)), ())
    numbers = tuple(str(i + 1) for i in range(len(first)))
    if not missing(numbers, wanted) and not "".join(first).isdigit():
        return 0, numbers
    for line, row in enumerate(top):
        if not missing(row, wanted):
            # Under a full line, a lone `query` is more likely a row's label than a column's name.
            under_a_row = line and len(top[line - 1]) == len(row) > 1 and all(top[line - 1])
            named = any(len(column.names) == 1 for column in wanted if column.required)
            if named or not under_a_row or len(matches(row, (*USUAL_TEXT, *USUAL_LABEL, "id"))) > 1:
                return line + 1, tuple(row)
    return None


def is_name(cell: str) -> bool:
    """Whether it is one short word of the kind that names a column or a class, and so may be quoted in a log."""
    return bool(re.fullmatch(r"(?!.*\d{4})[\w.\-]{1,40}", cell.strip(), re.ASCII))


def no_such_column(top: Sequence[Sequence[str]], wanted: Sequence[Column], where: object) -> InputError:
    """The error for a table that starts with these lines, none of which is its header. It quotes no message."""
    header = max(top, key=lambda row: min(sum(map(bool, row)), 2), default=())
    column = missing(header, wanted) or wanted[0]
    # A row's label comes again further down, and a column's name does not.
    is_row = any(a and a == b for row in top if row is not header for a, b in zip(header, row, strict=False))
    cause, remedy = "the first line is not shown, since it may hold a message", ""
    if not is_row and (named := [name for name in header if is_name(name)]):
        below = next((row for row in top[top.index(header) + 1 :] if any(row)), ())
        inner = [path for path in paths_in(dict(zip(header, below, strict=False))) if path.strip('"') not in header]
        cause = f"the header has {_listed([*named[:8], *inner], sum(map(bool, header)) + len(inner))}"
    if is_row or any(len(cell.split()) > 2 for cell in header):
        remedy = ", or if the header is missing, as it seems, give the columns' numbers from 1"
    return _lacking(column, header, cause if any(header) else "the file is empty", remedy, where)


def no_such_path(header: Sequence[str], record: dict[str, Any], column: Column, where: object) -> InputError:
    """The error for records that lack a column, with the paths that the first of them has."""
    found = paths_in(record)
    cause = f"the first record has {_listed(found, len(found))}" if found else "no key of the first record is a name"
    return _lacking(column, header, cause, "", where)


def paths_in(record: Any, start: str = "") -> list[str]:
    """Expressions for its values, the likeliest to be wanted first. A key that may be a message is never shown."""
    every = islice(paths(record, start), 2000)
    found = [path for path, keys in every if all(is_name(key.lstrip("@")) for key in keys)]
    telling = re.compile(r"text|message|utter|query|input|content|label|intent|class|categ|score|conf|pred", re.I)
    return sorted(found, key=lambda path: not telling.search(path)) if len(found) > _MOST_SHOWN else found


def _listed(names: Sequence[str], count: int) -> str:
    others = count - len(names[:_MOST_SHOWN])
    return ", ".join(f"'{name}'" for name in names[:_MOST_SHOWN]) + (f" and {others} more" if others else "")


def _lacking(column: Column, header: Sequence[str], cause: str, remedy: str, where: object) -> InputError:
    names = " or ".join(map(repr, column.names))
    message = f"{where}: no column is called {names} ({cause}); name yours with `{column.setting}`{remedy}"
    # A table that has labels or answers has messages too, under another name, and skipping it would lose them.
    has_rows = column.setting != "text" or matches(header, (*USUAL_TEXT, *USUAL_LABEL, *TRUE_LABEL, *USUAL_PREDICTED))
    return InputError(message) if has_rows else NotATable(message, where)
