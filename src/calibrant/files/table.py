"""The one reader of users' tables: the wanted columns of a file of any supported kind, a folder or a zip."""

import json
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from calibrant.errors import InputError
from calibrant.files.batches import joined
from calibrant.files.columns import USUAL_TEXT, Column, matches, no_such_path, paths_in, positions
from calibrant.files.expressions import check_condition, from_json, holds, meets_broken_json, search
from calibrant.files.folders import FileName, is_file
from calibrant.files.formats import READERS, explaining, rows_of, too_long
from calibrant.files.layouts import PASSED, SEVERAL, peek, project_file, unwrap, with_columns
from calibrant.files.listing import READ_AS, each_table, tables_in
from calibrant.files.table_file import LONGEST_CELL, Row, Say, TableFile, as_text, row_of, silent
from calibrant.text import mend_text

__all__ = ["NO_ROW", "TABLE_SUFFIXES", "Record", "has_column", "read_table", "records_of", "tables_in"]

TABLE_SUFFIXES = tuple(READERS)
NO_ROW = Row("", (), ())


class Record(NamedTuple):
    """The wanted cells of a row, with the `place`, `header` and `part` of its `Row`, and the file that it is in."""

    place: str
    cells: tuple[str, ...]
    header: tuple[str, ...]
    part: str
    file: Path
    # Why the label's cell is empty although somebody looked at the row, or that the label means out of scope.
    about_label: str = ""
    # Equal for the rows that are several people's labels for one message.
    task: str | None = None
    row: Row = NO_ROW
    # The positions in `header` of the wanted columns.
    taken: Sequence[int | None] = ()
    # The user or conversation, in a sample that was drawn by those.
    group: str = ""
    # Its cells of the columns that results are sliced by, or why its file has none.
    slices: tuple[str, ...] | InputError = ()

    @property
    def others(self) -> dict[str, str]:
        """The row's other columns, as text. A list is written as JSON, but a vendor's are left out."""
        return {
            name: _shown(value)
            for i, (name, value) in enumerate(zip(self.row.header, self.row.values, strict=False))
            if name.strip() and i not in self.taken and not (self.row.layout and isinstance(value, dict | list))
        }


def read_table(
    path: Path,
    wanted: Sequence[Column],
    encoding: str | None = None,
    say: Say = silent,
    where: str | None = None,
    damaged: Say | None = None,
) -> Iterator[Record]:
    """Streams the rows for which `where` holds. `say` is given a line for whatever was assumed or left out.

    With `damaged`, the tables are logs: a line that cannot be read is left out, and its place is given to `damaged`.
    """

    def read(file: Path, say: Say) -> Iterator[Record]:
        source = TableFile(file, tuple(wanted), encoding, say, is_log=damaged is not None)
        with explaining(file):
            yield from records_of(_laid_out(source), source, where, damaged)

    return each_table(path, read, say)


def _laid_out(source: TableFile) -> Iterator[Row]:
    """The file's rows, with the columns of its layout if that is a known one."""
    rows = rows_of(source)
    _, beside, named = project_file(source.path) or (None, None, {})
    if beside:
        about = json.loads(TableFile(beside, ()).whole(16)) if is_file(beside) else None
        shared = named | {"about": about or {"displayName": named["intent"]}}
        rows = (row_of(shared | row.record, row.place) for row in rows)
    layouts, rows = unwrap(rows, source.path, source.say)
    first, rows = peek(rows, 1)
    if layouts:
        source.say(source.path.name + READ_AS + ", in ".join(layout.name for layout in reversed(layouts)))
        if layouts[-1].joined_by and first and not has_column(first[0], source.wanted[0]):
            rows = joined(rows, layouts[-1], source)
    return with_columns(layouts[-1], rows, source.say) if layouts and layouts[-1].gives_columns else rows


def records_of(
    rows: Iterator[Row], source: TableFile, where: str | None = None, damaged: Say | None = None
) -> Iterator[Record]:
    """A row that lacks a key has an empty cell there, provided that one of the first 10,000 has it."""
    file, wanted, part = source.path, source.wanted, FileName.of(source.path).table.stem
    rows = _with_wanted(_picked(rows, where, source) if where else rows, source)
    header, picked, plain_cells = None, list[int | None](), None
    for row in rows:
        try:
            if row.values is None:
                raise _broken_json(source, row)
            if row.header != header:
                header, picked = row.header, positions(row.header, wanted, str(file))
                plain_cells = _plain_cells(row, picked, wanted)
            cells = plain_cells(row.values) if plain_cells else None
            cells, about_label = (cells, "") if cells else _cells(row, picked, source)
        except InputError:
            if damaged is None or (row.values is not None and row.header != header):
                raise
            damaged(f"{file.name}, {row.place}")
        else:
            yield Record(row.place, cells, row.header, row.part or part, file, about_label, row.task, row, picked)


def _picked(rows: Iterator[Row], where: str, source: TableFile) -> Iterator[Row]:
    first, rows = peek(rows, 1000)
    check_condition(where, {key: None for row in first for key in row.record})
    count = left_out = 0
    for count, row in enumerate(rows, 1):  # noqa: B007
        if row.is_damaged or holds(where, row.record):
            yield row
        else:
            left_out += 1
    if left_out:
        hint = "; a table's cells are text, so compare them with a text in single quotes" if left_out == count else ""
        source.say(f"`where` left out {left_out} of the {count} record(s) of {source.path.name}{hint}")


def has_column(row: Row, column: Column) -> bool:
    """By its name, or as an expression that finds something."""
    return bool(matches(row.header, column.names)) or _found(column.names, row) is not None


def _found(names: Sequence[str], row: Row) -> Any:
    """What a name that is no column gives as an expression."""
    if len(names) != 1:
        return None
    if row.layout and names[0] in row.record:
        # A column that gave way to the layout's, whose name may be no expression.
        return row.record[names[0]]
    return search(names[0], row.record) if row.layout or _may_be_nested(names[0], row) else None


def _may_be_nested(name: str, row: Row) -> bool:
    """False of an optional column that the row simply lacks."""
    return not name.isidentifier() or name in (row.nested or ())


def _with_wanted(rows: Iterator[Row], source: TableFile) -> Iterator[Row]:
    """The same rows, once it is known that they have the required columns, and messages in that of the text."""
    lacked, first = [column for column in source.wanted if column.required], []
    for row in islice(rows, 10_000):
        first.append(row)
        lacked = lacked if row.is_damaged else [column for column in lacked if not has_column(row, column)]
        if not lacked and len(first) >= 20:
            break
    whole = [row for row in first if not row.is_damaged]
    if lacked and whole:
        fullest = max(whole[:20], key=lambda row: len(row.header))
        raise no_such_path(fullest.header, fullest.record, lacked[0], source.path)
    texts = [(row.header[i], row.values[i]) for row in whole[:20] for i in matches(row.header, USUAL_TEXT)[:1]]
    if texts and source.wanted[0].names == USUAL_TEXT and all(isinstance(from_json(each), dict) for _, each in texts):
        name, inner = texts[0][0], paths_in(dict(texts[:1]))
        raise InputError(
            f"{source.path}: the cells of {name!r} are JSON, not messages; name the text in them with `text`, "
            f"as one of {', '.join(inner[:16])}"
        )
    return chain(first, rows)


def _plain_cells(
    row: Row, picked: Sequence[int | None], wanted: Sequence[Column]
) -> Callable[[Sequence[Any]], tuple[str, ...] | None] | None:
    """A quick way to what `_cells` gives, for the rows with this header. It gives None for a row that needs more."""
    absent = [column.names for i, column in zip(picked, wanted, strict=True) if i is None]
    if row.layout or any(len(names) == 1 and _may_be_nested(names[0], row) for names in absent):
        return None
    texts = [n for n, column in enumerate(wanted) if column.setting == "text"]
    labels = [n for n, column in enumerate(wanted) if column.setting == "label"]

    def plain_cells(values: Sequence[Any]) -> tuple[str, ...] | None:
        cells = []
        for i in picked:
            if type(value := "" if i is None else values[i]) is not str:
                if type(value) is list or type(value) is dict:
                    return None
                value = as_text(value)
            cells.append(value)
        if len(whole := "".join(cells)) > LONGEST_CELL or (not whole.isprintable() and whole != mend_text(whole)):
            return None
        for n in labels:
            if not cells[n][:1].isalnum():
                return None
        for n in texts:
            cells[n] = cells[n].strip()
        return tuple(cells)

    return plain_cells


def _cells(row: Row, picked: Sequence[int | None], source: TableFile) -> tuple[tuple[str, ...], str]:
    cells, about_label = [], ""
    for i, (setting, names, _) in zip(picked, source.wanted, strict=True):
        value = _found(names, row) if i is None else row.values[i]
        if value is None and i is None and len(names) == 1 and _is_broken(names[0], row):
            raise _broken_json(source, row)
        if setting == "label":
            labels = _labels(value)
            is_told = row.about_label != PASSED or not labels
            value, about_label = (None, SEVERAL) if labels[1:] else (labels, row.about_label if is_told else "")
        if type(value) is not str:
            value = _single(value, setting, row, source)
        if len(value) > LONGEST_CELL:
            raise too_long(f"{source.path}, {row.place}")
        if "\r" in value or not value.isascii():
            value = mend_text(value)
        cells.append(value.strip() if setting == "text" else value)
    return tuple(cells), about_label


def _is_broken(name: str, row: Row) -> bool:
    return not name.isidentifier() and meets_broken_json(name, row.record)


def _broken_json(source: TableFile, row: Row) -> InputError:
    return InputError(
        f"{source.path}, {row.place}: the JSON in a cell is cut or damaged; correct it, or remove the row"
    )


def _labels(value: Any) -> list[Any]:
    """The distinct labels in a cell: it may list those of several people, or be Label Studio's `{"choices": [...]}`."""
    value = from_json(value)
    if isinstance(value, dict) and len(value) == 1:
        return _labels(*value.values())
    if isinstance(value, list):
        return list({as_text(label): label for each in value for label in _labels(each)}.values())
    return [value] if as_text(value).strip() else []


def _single(value: Any, setting: str, row: Row, source: TableFile) -> str:
    if isinstance(value, list) and len(value) < 2:
        value = value[0] if value else None
    if not isinstance(value, dict | list):
        return as_text(value)
    if setting not in ("text", "label", "predicted", "score", "predictions"):
        return _shown(value)
    raise InputError(
        f"{source.path}, {row.place}: a cell holds several values; name one of them, "
        f"such as {', '.join([path for path in paths_in(row.record) if '.' in path or '[' in path][:8])}"
    )


def _shown(value: Any) -> str:
    is_nested = isinstance(value, dict | list)
    return mend_text(json.dumps(value, ensure_ascii=False, default=str) if is_nested else as_text(value))
