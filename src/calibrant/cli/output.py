"""Rows as a table, CSV or JSON on standard output. Everything else goes to standard error."""

import json
import math
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from calibrant.files.spreadsheet import write_csv

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_UNBOUNDED = 10_000


def plain(text: object, style: str = "") -> Text:
    """Users' text, with neither markup nor terminal codes taking effect."""
    return Text(_CONTROL.sub(" ", str(text)), style)


def note(*messages: str) -> None:
    """Lines on standard error."""
    with suppress(BrokenPipeError):
        for message in messages:
            print(_CONTROL.sub(" ", message), file=sys.stderr, flush=True)


def say(*lines: str, end: str = "\n") -> None:
    """Lines on standard output. A reader that has gone away changes no command's verdict."""
    with suppress(BrokenPipeError):
        print(*lines, sep="\n", end=end)


def show(renderable: Any) -> None:
    console = Console(width=None if sys.stdout.isatty() else _UNBOUNDED, highlight=False)
    with console.capture() as drawn:
        console.print(renderable)
    say(drawn.get(), end="")


def records(frame: Any) -> list[dict[str, Any]]:
    """A DataFrame's rows, with None for what is missing."""
    return list(frame.astype(object).where(frame.notna(), None).to_dict("records"))


def new_table() -> Table:
    return Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)


def percent(fraction: float) -> str:
    return f"{fraction * 100:z.1f}"


def print_rows(
    rows: Sequence[dict[str, Any]], form: str, columns: Sequence[str] | None = None, as_percent: Sequence[str] = ()
) -> None:
    columns = list(columns or (rows[0] if rows else ()))
    if form == "json":
        say(json.dumps(jsonable(list(rows)), ensure_ascii=False, indent=1))
    elif form == "csv":
        with suppress(BrokenPipeError):
            write_csv(sys.stdout, [columns, *([row.get(name) for name in columns] for row in rows)])
    else:
        table = new_table()
        for name in columns:
            numeric = any(isinstance(row.get(name), int | float | Decimal) for row in rows)
            table.add_column(
                plain(f"{name} %" if name in as_percent else name),
                justify="right" if numeric else "left",
                overflow="fold",
            )
        for row in rows:
            table.add_row(*(plain((percent if name in as_percent else _readable)(row[name])) for name in columns))
        show(table)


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
