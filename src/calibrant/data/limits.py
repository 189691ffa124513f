"""How large a user's dataset may be. A file past a limit is refused before its rows are parsed."""

from functools import partial
from pathlib import Path

from calibrant.errors import InputError
from calibrant.files.table import tables_in

MOST_BYTES = 4 * 2**30
MOST_ROWS = 10_000_000
MOST_CLASSES = 10_000


def refuse_oversized(path: Path) -> None:
    """Takes a file or a folder of them."""
    tables = tables_in(path)
    size = sum(table.stat().st_size for table in tables)
    if size > MOST_BYTES:
        raise InputError(f"{path} is over {MOST_BYTES >> 30} GiB; give a sample of its rows")
    if sum(map(_rows_at_least, tables)) > MOST_ROWS:
        raise too_many_rows(path)


def too_many_rows(table: object) -> InputError:
    """The error for a table that is past the limit on rows."""
    return InputError(f"{table} has over {MOST_ROWS:,} rows; give a sample of them")


def _rows_at_least(table: Path) -> int:
    """A file that cannot be opened counts for nothing here: its reader says what is wrong with it."""
    import pyarrow.parquet

    try:
        if table.suffix.lower() == ".parquet":
            return int(pyarrow.parquet.read_metadata(table).num_rows)
        # A .json file may spread a row over many lines, and a workbook has no lines.
        return 0 if table.suffix.lower() in (".json", ".xlsx") else _unquoted_lines(table) - 1
    except (OSError, ValueError, pyarrow.ArrowException):
        return 0


def _unquoted_lines(table: Path) -> int:
    lines, in_quotes = 0, False
    with table.open("rb") as file:
        for block in iter(partial(file.read, 2**20), b""):
            between_quotes = block.replace(b'\\"', b"").split(b'"')
            lines += b"".join(between_quotes[in_quotes::2]).count(b"\n")
            in_quotes ^= len(between_quotes) % 2 == 0
            if lines > MOST_ROWS + 1:
                break
    return lines
