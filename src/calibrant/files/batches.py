"""Answers that lack their messages, as a batch's output does, joined by id to the tables beside them."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from calibrant.errors import InputError
from calibrant.files.columns import USUAL_TEXT, Column, matches
from calibrant.files.expressions import search
from calibrant.files.folders import FileName, files_in, open_bytes
from calibrant.files.formats import explaining, rows_of
from calibrant.files.known_layouts import LAYOUTS, Layout
from calibrant.files.layouts import recognise, with_columns
from calibrant.files.table_file import Row, TableFile, as_text, row_of


def requests_among(files: list[Path]) -> set[Path]:
    """Those of a folder's tables whose rows come with the answers in another, and so are not read by themselves."""
    requests = set()
    for layout in (each for each in LAYOUTS if each.joined_by):
        for folder in {file.parent for file in files if _starts_with_key(file, layout.joined_by)}:
            tables = list(_tables_with(layout.joined_by, folder))
            if any(its is layout for _, its in tables):
                requests |= {table.path for table, its in tables if its is not layout}
    return requests


def _starts_with_key(file: Path, key: str) -> bool:
    """A glance, since most folders hold no batch. What is wrong with a file is said when it is read."""
    with suppress(InputError), explaining(file), open_bytes(file) as content:
        return FileName.of(file).format in (".jsonl", ".json") and f'"{key}"'.encode() in content.read(4096)
    return False


def _tables_with(key: str, folder: Path) -> Iterator[tuple[TableFile, Layout | None]]:
    """The folder's own tables that have this column, each with its layout."""
    for path in files_in(folder, deep=False):
        table = TableFile(path, (Column(key, (key,)),))
        with suppress(InputError), explaining(path):
            # A .json file would be read whole to find that out.
            is_worth_opening = FileName.of(path).format != ".json" or _starts_with_key(path, key)
            for first in islice(rows_of(table), is_worth_opening):
                if matches(first.header, [key]):
                    yield table, recognise([first.record], path)


def joined(rows: Iterator[Row], layout: Layout, source: TableFile) -> Iterator[Row]:
    """Each answer with the columns of its request."""
    key = layout.joined_by
    tables = list(_tables_with(key, source.path.parent))
    others = [(table, its) for table, its in tables if its is not layout]
    if not (requests := _requests(others, key)):
        raise InputError(
            f"{source.path} has answers but no messages; put the batch's input file, "
            f"or a table with {key} and text, in the same folder"
        )
    names = ", ".join(table.path.name for table, _ in others)
    source.say(f"the answers were joined by {key} to {names}")
    outputs = [table for table, its in tables if its is layout]
    answered = {as_text(search(key, row.record)) for table in outputs for row in rows_of(table)}
    if unanswered := len(requests.keys() - answered):
        source.say(f"{unanswered} request(s) of {names} have no answer, and were left out; add the batch's error file")
    for row in rows:
        request = None if row.is_damaged else requests.get(as_text(search(key, row.record)))
        yield row_of(request | row.record, row.place) if request else row


def _requests(tables: list[tuple[TableFile, Layout | None]], key: str) -> dict[str, dict[str, Any]]:
    """Their cells by id. A plain table's text overrules a prompt, which may have instructions around the message."""
    prompts: dict[str, dict[str, Any]] = {}
    plain: dict[str, dict[str, Any]] = {}
    for table, layout in tables:
        for row in with_columns(layout, rows_of(table)) if layout else rows_of(table):
            cells = dict(row.record)
            for i in matches(row.header, USUAL_TEXT)[:1]:
                cells["text"] = cells.pop(row.header[i])
            earlier = (prompts if layout else plain).setdefault(as_text(search(key, row.record)), {})
            if any(earlier.get(name, cells[name]) != cells[name] for name in ("text", "label") if name in cells):
                raise InputError(
                    f"{table.path}, {row.place}: another request in this folder has the same {key}; "
                    "put each batch's input and output in a folder of their own"
                )
            earlier |= cells
    return {name: prompts.get(name, {}) | plain.get(name, {}) for name in prompts or plain}
