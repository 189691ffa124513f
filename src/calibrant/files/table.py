"""Reads the wanted columns of a file of any supported kind, or of a folder of such files."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from calibrant.errors import InputError
from calibrant.files.columns import Column, missing, no_such_column, positions
from calibrant.files.formats import LONGEST_CELL, read_delimited, read_json, read_parquet, read_rasa, read_workbook
from calibrant.files.table_file import Row, TableFile, as_text
from calibrant.text import clean_text, mend_text

_READERS = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt", ".train", ".valid", ".test"), read_delimited),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), read_json),
    **dict.fromkeys((".yml", ".yaml"), read_rasa),
    ".parquet": read_parquet,
    ".xlsx": read_workbook,
}
TABLE_SUFFIXES = tuple(_READERS)


class Record(NamedTuple):
    """The wanted cells of a row, with the `place`, `header` and `part` of its `Row`, and the file that it is in."""

    place: str
    cells: tuple[str, ...]
    header: tuple[str, ...]
    part: str
    file: Path


def tables_in(path: Path) -> list[Path]:
    """The file itself, or a folder's tables without hidden files, Excel's lock files and a README."""
    inside = (file for file in sorted(path.rglob("*")) if file.suffix.lower() in _READERS and file.is_file())
    tables = [f for f in inside if not any(p.startswith((".", "~$", "README")) for p in f.relative_to(path).parts)]
    if not tables and not path.is_file():
        raise InputError(f"there is no {'table in' if path.is_dir() else 'file'} {path}; correct the path")
    return tables or [path]


def read_table(
    path: Path, wanted: Sequence[Column], encoding: str | None = None, say: Callable[[str], None] = lambda _: None
) -> Iterator[Record]:
    """Streams the rows. `say` is given a line for whatever was assumed or ignored."""
    for file in tables_in(path):
        if file.suffix.lower() not in _READERS:
            raise InputError(f"cannot tell the format of {file}; save it as one of {', '.join(_READERS)}")
        rows = _READERS[file.suffix.lower()](TableFile(file, tuple(wanted), encoding, say))
        try:
            yield from records_of(rows, tuple(wanted), str(file), file.stem)
        except InputError:
            raise
        except ModuleNotFoundError as error:  # calibrant-runtime leaves out the larger readers
            needed = str(error.name).partition(".")[0].replace("ruamel", "ruamel.yaml")
            raise InputError(f"reading {file} needs {needed}; install it, or save the table as .csv") from error
        except PermissionError as error:
            raise InputError(f"cannot read {file}; check its permissions") from error
        except Exception as error:  # on a damaged file, the parsers of zip, XML and Parquet raise errors of any kind
            # Not its message, which may quote a cell.
            cause = type(error).__name__
            raise InputError(f"{file} is not readable as {file.suffix} ({cause}); save it again") from error


def records_of(rows: Iterator[Row], wanted: tuple[Column, ...], where: str, part: str = "") -> Iterator[Record]:
    """A row that lacks a key has an empty cell there, provided that one of the first 10,000 has them all."""
    first = []
    for row in islice(rows, 10_000):
        first.append(row)
        if not missing(row.header, wanted):
            break
    else:
        if first:
            raise no_such_column([max((row.header for row in first), key=len)], wanted, where)
    file = Path(where)
    header, tidy = None, [clean_text if column.setting == "text" else mend_text for column in wanted]
    for row in chain(first, rows):
        if row.header != header:
            header, picked = row.header, positions(row.header, wanted, where)
        values = ("" if i is None else _single(row.values[i], where, row.place) for i in picked)
        cells = tuple(clean(value) for clean, value in zip(tidy, values, strict=True))
        yield Record(row.place, cells, row.header, row.part or part, file)


def _single(value: Any, where: str, place: str) -> str:
    if isinstance(value, list) and len(value) < 2:
        value = value[0] if value else None
    if isinstance(value, dict | list):
        raise InputError(f"{where}, {place}: a cell holds several values; give one text and one label a row")
    if len(text := as_text(value)) > LONGEST_CELL:
        raise InputError(f"{where}, {place}: a cell has over {LONGEST_CELL:,} characters; shorten it")
    return text
