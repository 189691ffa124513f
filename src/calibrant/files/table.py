"""Reads the wanted columns of a file of any supported kind."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from calibrant.errors import InputError
from calibrant.files.columns import Column, Record
from calibrant.files.delimited import LONGEST_CELL, read_delimited
from calibrant.files.structured import read_json, read_json_lines, read_parquet, read_workbook

_READERS = {
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".txt": read_delimited,
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".json": read_json,
    ".parquet": read_parquet,
    ".xlsx": read_workbook,
}
TABLE_SUFFIXES = tuple(_READERS)


def read_table(path: Path, wanted: Sequence[Column]) -> Iterator[Record]:
    if not path.is_file():
        raise InputError(f"there is no file {path}; correct the path")
    if path.suffix.lower() not in _READERS:
        raise InputError(f"cannot tell the format of {path}; save it as one of {', '.join(_READERS)}")
    try:
        for record in _READERS[path.suffix.lower()](path, wanted):
            if max(map(len, record.cells)) > LONGEST_CELL:
                raise InputError(f"{path}, {record.place}: a cell has over {LONGEST_CELL:,} characters; shorten it")
            yield Record(record.place, tuple(map(_tidy, record.cells)))
    except PermissionError as error:
        raise InputError(f"cannot read {path}; check its permissions") from error


def _tidy(cell: str) -> str:
    """The same text from every platform. JSON can hold half a character, which no tokenizer takes."""
    return cell.replace("\r\n", "\n").replace("\r", "\n").encode(errors="replace").decode()
