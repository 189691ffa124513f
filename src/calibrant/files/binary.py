"""Parquet and xlsx."""

import json
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import islice
from typing import Any
from zipfile import ZipFile

from calibrant.errors import InputError
from calibrant.files.columns import TITLE_LINES, Column, find_header, missing, no_such_column, positions
from calibrant.files.source import Row, Source, as_text

_EXCEL_ROWS = 2**20


def read_parquet(source: Source) -> Iterator[Row]:
    """Reads only the wanted columns."""
    from pyarrow.parquet import ParquetFile

    with ParquetFile(source.path) as file:
        yield from read_arrow(
            file.schema_arrow, lambda names: file.iter_batches(1024, columns=names), source.wanted, str(source.path)
        )


def read_arrow(schema: Any, batches: Callable[..., Any], wanted: tuple[Column, ...], where: str) -> Iterator[Row]:
    """`datasets` stores classes as numbers, with their names in the schema and -1 for no label."""
    header = tuple(schema.names)
    if missing(header, wanted):
        raise no_such_column([header], wanted, where)
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    picked = {i: header[i] for i in positions(header, wanted, where) if i is not None}
    classes = [dict(enumerate(features.get(name, {}).get("names") or ())) for name in picked.values()]
    columns = ([batch[name].to_pylist() for name in picked.values()] for batch in batches(list(picked.values())))
    for number, row in enumerate((row for batch in columns for row in zip(*batch, strict=True)), 1):
        values = (names.get(value) if names else value for value, names in zip(row, classes, strict=True))
        yield Row(f"row {number}", header, dict(zip(picked, values, strict=True)))


def read_workbook(source: Source) -> Iterator[Row]:
    """Reads the one sheet that has the wanted columns."""
    import openpyxl

    with ZipFile(source.path) as archive, warnings.catch_warnings(action="ignore"):
        source.refuse_over(1024, sum(member.file_size for member in archive.infolist()))
        workbook = openpyxl.load_workbook(source.path, read_only=True, data_only=True)
    with closing(workbook):
        tops = {sheet: list(islice(_cells(sheet), TITLE_LINES)) for sheet in workbook.worksheets}
        found = [(sheet, *header) for sheet, top in tops.items() if (header := find_header(top, source.wanted))]
        if not found:
            raise no_such_column([row for top in tops.values() for row in top], source.wanted, source.path)
        if len(found) > 1:
            both = " and ".join(repr(sheet.title) for sheet, *_ in found[:2])
            raise InputError(f"{source.path}: sheets {both} both hold rows; save each in a file of its own")
        sheet, start, names = found[0]
        for number, row in islice(enumerate(_cells(sheet), 1), start, None):
            if number > _EXCEL_ROWS:
                raise InputError(f"{source.path} has rows past {_EXCEL_ROWS:,}, where a sheet ends; save it as CSV")
            if "".join(row).strip():
                yield Row(f"row {number}", names, row + [""] * (len(names) - len(row)))


def _cells(sheet: Any) -> Iterator[list[str]]:
    from openpyxl.utils.escape import unescape

    # Some programs record a wrong size, which would cut the sheet short.
    sheet.reset_dimensions()
    for row in sheet.iter_rows(values_only=True):
        # An emoji is escaped as two halves, which UTF-16 joins.
        yield [unescape(as_text(v)).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass") for v in row]
