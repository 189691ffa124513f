"""CSV that a spreadsheet can open safely."""

import csv
import re
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

# A spreadsheet would run a cell that starts with one of these.
# It is guarded behind apostrophes too, so that a text's own can be told from the guard.
_FORMULA = re.compile(r"'*(?:[\t\r]|\s*[=+\-@])")
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?", re.ASCII)


def write_csv(file: TextIO, lines: Iterable[Sequence[Any]]) -> None:
    """A text that would run as a formula gets a leading apostrophe."""
    csv.writer(file).writerows([_inert(value) for value in line] for line in lines)


def as_typed(cell: str) -> str:
    """A cell that `write_csv` wrote, without the apostrophe that it may have added."""
    return cell[1:] if _inert(cell[1:]) == cell else cell


def _inert(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value) else value
