"""Finds the wanted columns in a header."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from calibrant.errors import InputError

_USUAL_TEXT = ("text", "message", "utterance", "sentence", "query")
_USUAL_LABEL = ("label", "intent", "class", "category")
_TITLE_LINES = 50


@dataclass(frozen=True)
class Column:
    # The setting that names it.
    setting: str
    # The user's name for it, or the usual ones.
    names: tuple[str, ...]


@dataclass(frozen=True)
class Record:
    # Where to look in the file, as in "line 7".
    place: str
    cells: tuple[str, ...]


def text_columns(names: Sequence[str] | None) -> list[Column]:
    return [Column("text", (name,)) for name in names] if names else [Column("text", _USUAL_TEXT)]


def label_column(name: str | None) -> Column:
    return Column("label", (name,) if name else _USUAL_LABEL)


def has_all(header: Sequence[str], wanted: Sequence[Column]) -> bool:
    return all(_candidates(header, column) for column in wanted)


def is_too_late_for_header(line: int) -> bool:
    return line > _TITLE_LINES


def positions(header: Sequence[str], wanted: Sequence[Column], where: str) -> list[int]:
    found = []
    for column in wanted:
        candidates = _candidates(header, column)
        if not candidates:
            raise no_such_column(header, wanted, where)
        if len(candidates) > 1:
            names = " and ".join(repr(header[i]) for i in candidates[:2])
            raise InputError(
                f"{where}: both {names} could be the {column.setting}; rename one, or name it with `{column.setting}`"
            )
        found.append(candidates[0])
    return found


def no_such_column(header: Sequence[str], wanted: Sequence[Column], where: str) -> InputError:
    missing = next(column for column in wanted if not _candidates(header, column))
    shown = ", ".join(repr(name[:30]) for name in header[:8]) or "nothing"
    return InputError(
        f"{where}: no column is called {' or '.join(map(repr, missing.names))} (the header has {shown}); "
        f"name yours with `{missing.setting}`"
    )


def as_text(value: Any, where: str) -> str:
    """A typed cell as it would be shown. Spreadsheets and pandas store the label 1 as 1.0."""
    if isinstance(value, dict | list):
        raise InputError(f"{where}: a cell holds a {type(value).__name__}; give one text or one label a cell")
    if value is None or value != value:
        return ""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def _candidates(header: Sequence[str], column: Column) -> list[int]:
    exact = [i for i, name in enumerate(header) if (name,) == column.names]
    return exact or [i for i, name in enumerate(header) if _folded(name) in map(_folded, column.names)]


def _folded(name: str) -> str:
    return re.sub(r"[\s_\-\u200b\ufeff]+", "", name).strip("\"'").casefold()
