"""Finds the wanted columns in a header, and the header among a table's first lines."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from calibrant.errors import InputError

USUAL_TEXT = ("text", "message", "utterance", "sentence", "query")
USUAL_LABEL = ("label", "intent", "class", "category")
TITLE_LINES = 50


class Column(NamedTuple):
    """The setting that names a column, and the user's name for it or else the usual ones."""

    setting: str
    names: tuple[str, ...]
    required: bool = True


def text_columns(names: Sequence[str] | None) -> list[Column]:
    """One column, or two for pairs."""
    return [Column("text", (name,)) for name in names] if names else [Column("text", USUAL_TEXT)]


def label_column(name: str | None) -> Column:
    """The column of true labels."""
    return Column("label", (name,) if name else USUAL_LABEL)


def matches(header: Sequence[str], names: Sequence[str]) -> list[int]:
    """The columns with one of these names. Case and spaces count only where they tell two columns apart."""
    if len(names) == 1 and header.count(names[0]) == 1:
        return [header.index(names[0])]
    folded = set(map(_folded, names))
    return [i for i, name in enumerate(header) if _folded(name) in folded]


@lru_cache(maxsize=256)
def positions(header: tuple[str, ...], wanted: tuple[Column, ...], where: str) -> list[int | None]:
    """Where each wanted column is, or None."""
    found = [matches(header, column.names) for column in wanted]
    for (setting, _, required), places in zip(wanted, found, strict=True):
        if required and len(places) > 1:
            both = " and ".join(repr(header[i]) for i in places[:2])
            raise InputError(f"{where}: both {both} could be the {setting}; rename one, or name it with `{setting}`")
    return [places[0] if places else None for places in found]


def missing(header: Sequence[str], wanted: Sequence[Column]) -> Column | None:
    """The first required column that the header lacks."""
    return next((column for column in wanted if column.required and not matches(header, column.names)), None)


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
    setting, names, _ = missing(header, wanted) or wanted[0]
    # A row's label comes again further down, and a column's name does not.
    is_row = any(a and a == b for row in top if row is not header for a, b in zip(header, row, strict=False))
    cause, remedy = "the first line is not shown, since it may hold a message", f"name yours with `{setting}`"
    if not is_row and (named := [name for name in header if is_name(name)]):
        others = sum(map(bool, header)) - len(named[:8])
        cause = f"the header has {', '.join(map(repr, named[:8]))}" + (f" and {others} more" if others else "")
    if is_row or any(len(cell.split()) > 2 for cell in header):
        remedy += ", or if the header is missing, as it seems, give the columns' numbers from 1"
    cause = cause if any(header) else "the file is empty"
    return InputError(f"{where}: no column is called {' or '.join(map(repr, names))} ({cause}); {remedy}")


def _folded(name: str) -> str:
    return re.sub(r"[\s_\-\u200b\ufeff]+", "", name).strip("\"'").casefold()
