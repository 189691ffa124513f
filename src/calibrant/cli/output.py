"""Rows as a table, CSV or JSON on standard output. Everything else goes to standard error."""

import json
import math
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from calibrant.dashboards.blocks import percent
from calibrant.files.spreadsheet import write_csv

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_UNBOUNDED = 10_000


def plain(text: object, style: str = "") -> Text:
    """Users' text, with neither markup nor terminal codes taking effect."""
    return Text(_CONTROL.sub(" ", str(text)), style)


def note(*messages: object) -> None:
    """Lines on standard error."""
    with suppress(BrokenPipeError):
        for message in messages:
            print(_CONTROL.sub(" ", str(message)), file=sys.stderr, flush=True)


def say(*lines: str, end: str = "\n") -> None:
    """Lines on standard output. A reader that has gone away changes no command's verdict."""
    with suppress(BrokenPipeError):
        print(*lines, sep="\n", end=end)


def records(frame: Any) -> list[dict[str, Any]]:
    """A DataFrame's rows, with None for what is missing."""
    rows = frame.astype(object).where(frame.notna(), None).to_dict("records")
    return [{name: cell.tolist() if hasattr(cell, "tolist") else cell for name, cell in row.items()} for row in rows]


def print_rows(
    rows: Sequence[dict[str, Any]], form: str, columns: Sequence[str] | None = None, as_percent: Sequence[str] = ()
) -> None:
    """In the format that --format names. `columns` are for a result that may have no rows."""
    columns = list(columns or (rows[0] if rows else ()))
    if form == "json":
        say(json.dumps(jsonable(list(rows)), ensure_ascii=False, indent=1))
    elif form == "csv":
        with suppress(BrokenPipeError):
            write_csv(sys.stdout, [columns, *([row.get(name) for name in columns] for row in rows)])
    else:
        headings = []
        for name in columns:
            is_number = any(isinstance(row.get(name), int | float | Decimal) for row in rows)
            title = plain(f"{name} %" if name in as_percent else name)
            headings.append(Column(title, justify="right" if is_number else "left", overflow="fold"))
        shown = {name: percent if name in as_percent else _readable for name in columns}
        _draw(headings, ([plain(shown[name](row[name])) for name in columns] for row in rows))


def print_figures(corner: str, headings: Iterable[str], lines: Iterable[Sequence[Text | str]]) -> None:
    """A table for people, each of whose lines has a name and then its figures."""
    figures = (Column(heading.replace(" ", "\n"), justify="right", no_wrap=True) for heading in headings)
    _draw([Column(corner, overflow="fold"), *figures], lines)


def _draw(columns: list[Column], lines: Iterable[Sequence[Text | str]]) -> None:
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for line in lines:
        table.add_row(*line)
    console = Console(width=None if sys.stdout.isatty() else _UNBOUNDED, highlight=False)
    with console.capture() as drawn:
        console.print(table)
    say(drawn.get(), end="")


def jsonable(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): jsonable(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(each) for each in value]
    if isinstance(value, Decimal):
        return int(value) if value == value.to_integral_value() else float(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else str(value)


def _readable(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4f}".rstrip("0").rstrip(".") if abs(value) >= 1e-3 else f"{value:.3g}"
    return "" if value is None else str(value)
