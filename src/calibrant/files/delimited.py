"""CSV and TSV, whatever the delimiter and whatever stands above the header."""

import csv
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from calibrant.errors import InputError
from calibrant.files.columns import Column, Record, has_all, is_too_late_for_header, no_such_column, positions
from calibrant.files.encoding import encoding_of

LONGEST_CELL = 1_000_000
_DELIMITERS = ",;\t|"


def read_delimited(path: Path, wanted: Sequence[Column]) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))
    encoding = encoding_of(path)
    header_line, delimiter, header = _find_header(path, encoding, wanted)
    picked = positions(header, wanted, f"{path}, line {header_line}")
    literal = delimiter == "\t" and _quotes_are_literal(path, encoding, header_line, len(header))
    named = max(i for i, name in enumerate(header) if name.strip()) + 1
    line = header_line + 1
    with path.open(encoding=encoding) as file:
        quoting: Any = csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL
        reader = csv.reader(
            islice(file, header_line, None), delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=True
        )
        try:
            for fields in reader:
                if any(field.strip(" \t\x1a") for field in fields):
                    if len(fields) < named or any(field.strip() for field in fields[named:]):
                        raise InputError(
                            f"{path}: line {line} has {len(fields)} fields, header has {named}; put quotes around a "
                            f"text that holds {delimiter!r}, and remove lines that are not rows"
                        )
                    yield Record(f"line {line}", tuple(fields[i] for i in picked))
                line = header_line + reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{path}, line {line}: a quote is not closed, or a cell is too long ({error}); "
                'put the text in quotes, and write a quote inside it as ""'
            ) from error


def _find_header(path: Path, encoding: str, wanted: Sequence[Column]) -> tuple[int, str, list[str]]:
    widest: list[str] = []
    with path.open(encoding=encoding) as file:
        for number, line in enumerate(iter(lambda: file.readline(LONGEST_CELL), ""), 1):
            if is_too_late_for_header(number):
                break
            # For a file of one column, in which any delimiter fits, its extension decides.
            for delimiter in ("\t" if path.suffix.lower() in (".tsv", ".txt") else "") + _DELIMITERS:
                with suppress(csv.Error):
                    header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                    if has_all(header, wanted):
                        return number, delimiter, header
                    if not widest[1:] and len(header) > len(widest):
                        widest = header
    raise no_such_column(widest, wanted, str(path))


def _quotes_are_literal(path: Path, encoding: str, header_line: int, width: int) -> bool:
    """Most programs write TSV without quoting. Then each line is a whole row, and a stray quote must not join two."""
    stray = False
    with path.open(encoding=encoding) as file:
        for line in islice(file, header_line, None):
            fields = line.rstrip("\n").split("\t")
            if line.strip() and len(fields) != width:
                return False
            stray = stray or any(field.startswith('"') and not _is_quoted(field) for field in fields)
    return stray


def _is_quoted(field: str) -> bool:
    return len(field) > 1 and field.endswith('"') and '"' not in field[1:-1].replace('""', "")
