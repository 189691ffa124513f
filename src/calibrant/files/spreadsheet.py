"""CSV that a spreadsheet can open safely."""

import csv
import re
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

# A spreadsheet would run a cell that starts with one of these.
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?", re.ASCII)


def write_csv(file: TextIO, lines: Iterable[Sequence[Any]]) -> None:
    """A text that would run as a formula gets a leading apostrophe."""
    csv.writer(file).writerows([_inert(value) for value in line] for line in lines)


def _inert(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value) else value
