"""JSON Lines, JSON, Parquet and xlsx."""

import json
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from calibrant.errors import InputError, one_line
from calibrant.files.columns import Column, Record, as_text, has_all, is_too_late_for_header, no_such_column, positions
from calibrant.files.encoding import encoding_of

# These formats are read whole.
_MOST_BYTES_AT_ONCE = 2**30


def read_json_lines(path: Path, wanted: Sequence[Column]) -> Iterator[Record]:
    with path.open(encoding=encoding_of(path)) as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                yield _record(_parsed(line, path, number), wanted, path, f"line {number}")


def read_json(path: Path, wanted: Sequence[Column]) -> Iterator[Record]:
    _refuse_large(path, path.stat().st_size)
    text = path.read_text(encoding_of(path))
    first, _, rest = text.strip().partition("\n")
    if first.rstrip().endswith("}") and rest.lstrip().startswith("{") and first.startswith("{"):
        yield from read_json_lines(path, wanted)
        return
    content = _parsed(text, path, 1)
    if isinstance(content, dict):
        lists = [value for value in content.values() if isinstance(value, list)]
        content = lists[0] if len(lists) == 1 else content
    if not isinstance(content, list):
        raise InputError(f"{path} is not a list of rows; write it as [{{...}}, {{...}}], or as JSON Lines")
    for number, item in enumerate(content, 1):
        yield _record(item, wanted, path, f"item {number}")


def read_parquet(path: Path, wanted: Sequence[Column]) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            schema = file.schema_arrow
            features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
            names = [schema.names[i] for i in positions(schema.names, wanted, str(path))]
            classes = [features.get(name, {}).get("names") for name in names]
            yield from from_batches(file.iter_batches(4096, columns=names), names, classes, str(path))
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not readable Parquet ({one_line(error, 80)}); write it again") from error


def from_batches(
    batches: Iterable[Any], names: list[str], classes: list[list[str] | None], where: str
) -> Iterator[Record]:
    """`classes` has the names behind a column of class numbers, in which -1 means no label."""
    rows = (row for batch in batches for row in zip(*(batch[name].to_pylist() for name in names), strict=True))
    for number, row in enumerate(rows, 1):
        values = (v if not c or v is None else c[v] if v >= 0 else None for v, c in zip(row, classes, strict=True))
        yield Record(f"row {number}", tuple(as_text(value, f"{where}, row {number}") for value in values))


def read_workbook(path: Path, wanted: Sequence[Column]) -> Iterator[Record]:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            _refuse_large(path, sum(member.file_size for member in archive.infolist()))
        with warnings.catch_warnings(action="ignore"):
            workbook = openpyxl.load_workbook(path, read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError, SyntaxError) as error:
        raise InputError(f"{path} is not an xlsx workbook ({one_line(error, 80)}); save it again as one") from error
    try:
        sheet, start, header = _only_sheet(workbook, wanted, path)
        picked = positions(header, wanted, f"{path}, row {start}")
        for number, row in islice(_sheet_rows(sheet), start, None):
            if any(cell.strip() for cell in row):
                yield Record(f"row {number}", tuple(row[i] if i < len(row) else "" for i in picked))
    finally:
        workbook.close()


def _only_sheet(workbook: Any, wanted: Sequence[Column], path: Path) -> tuple[Any, int, list[str]]:
    found, widest = [], list[str]()
    for sheet in workbook.worksheets:
        # Some programs record a wrong size, which would cut the sheet short.
        sheet.reset_dimensions()
        top = list(takewhile(lambda row: not is_too_late_for_header(row[0]), _sheet_rows(sheet)))
        found += [(sheet, number, row) for number, row in top if has_all(row, wanted)][:1]
        widest = max([widest, *(row for _, row in top)], key=lambda row: sum(map(bool, row)))
    if not found:
        raise no_such_column(widest, wanted, str(path))
    if len(found) > 1:
        raise InputError(
            f"{path}: sheets {found[0][0].title!r} and {found[1][0].title!r} both hold rows; "
            "save each in a file of its own"
        )
    return found[0]


def _sheet_rows(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    return enumerate(([as_text(value, "") for value in row] for row in sheet.iter_rows(values_only=True)), 1)


def _record(item: Any, wanted: Sequence[Column], path: Path, place: str) -> Record:
    where = f"{path}, {place}"
    if not isinstance(item, dict):
        raise InputError(f'{where}: this is not an object; write each row as {{"text": ..., "label": ...}}')
    values = list(item.values())
    return Record(place, tuple(as_text(values[i], where) for i in positions(list(item), wanted, where)))


def _parsed(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {first_line + error.lineno - 1}: {error.msg}; correct the JSON there"
        ) from error
    except RecursionError as error:
        raise InputError(f"{path}, line {first_line}: the JSON is nested too deeply; give flat rows") from error


def _refuse_large(path: Path, size: int) -> None:
    if size > _MOST_BYTES_AT_ONCE:
        raise InputError(f"{path} holds over 1 GiB, the limit for this format; save it as CSV, JSON Lines or Parquet")
