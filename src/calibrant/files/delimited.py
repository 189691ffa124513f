"""CSV and TSV, whatever the delimiter and whatever stands above the header."""

import csv
from collections.abc import Iterable, Iterator
from itertools import islice
from statistics import median_low
from typing import Any

from calibrant.errors import InputError
from calibrant.files.columns import TITLE_LINES, find_header, no_such_column
from calibrant.files.nested import is_fasttext, read_fasttext
from calibrant.files.source import Row, Source

LONGEST_CELL = 1_000_000


def read_delimited(source: Source) -> Iterator[Row]:
    """Blank lines are not rows, but `""` in a table of one column is."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))
    top = [line[:LONGEST_CELL] for line in islice(source.lines(), TITLE_LINES)]
    if is_fasttext(top):
        yield from read_fasttext(source)
        return
    start, header, delimiter = _layout(source, top)
    literal = delimiter == "\t" and _quotes_are_literal(islice(source.lines(), start, None), len(header))
    quoting: Any = csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL
    lines = islice(source.lines(), start, None)
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=True)
    named = max(i for i, name in enumerate(header) if name.strip()) + 1
    line, side_notes = start + 1, 0
    try:
        for fields in reader:
            if "".join(fields).strip(" \t\x1a") or (len(fields) == named == 1 and fields != ["\x1a"]):
                has_note = any(field.strip() for field in fields[named:])
                if len(fields) < named or (has_note and len(fields) > len(header)):
                    raise InputError(
                        f"{source.path}: line {line} has {len(fields)} fields, header has {named}; put quotes around "
                        f"a text that holds {delimiter!r}, and remove lines that are not rows"
                    )
                side_notes += has_note
                yield Row(f"line {line}", header, fields)
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{source.path}, line {line}: a quote is not closed, or a cell is too long ({error}); "
            'put the text in quotes, and write a quote inside it as ""'
        ) from error
    if side_notes:
        source.say(f"{source.path.name} has {side_notes} note(s) in a column with no name, which were ignored")


def _layout(source: Source, top: list[str]) -> tuple[int, tuple[str, ...], str]:
    # For a file of one column, in which any delimiter fits, its extension decides.
    delimiters = ",;\t|" if source.path.suffix.lower() == ".csv" else "\t,;|"
    split = {d: [next(csv.reader([line], delimiter=d, skipinitialspace=True)) for line in top] for d in delimiters}
    usual = max(split, key=lambda d: median_low([len(row) for row in split[d] if row] or [0]))
    found = [(*header, d) for d in delimiters if (header := find_header(split[d], source.wanted))]
    if not found:
        raise no_such_column(split[usual], source.wanted, source.path)
    return min(found, key=lambda layout: (layout[0], layout[0] == 0 and layout[2] != usual))


def _quotes_are_literal(lines: Iterable[str], width: int) -> bool:
    """Most programs write TSV without quoting. Then each line is a whole row, and a stray quote must not join two."""
    stray = False
    for line in lines:
        fields = line.rstrip("\n").split("\t")
        if line.strip() and len(fields) != width:
            return False
        stray = stray or any(field.startswith('"') and not _is_quoted(field) for field in fields)
    return stray


def _is_quoted(field: str) -> bool:
    return len(field) > 1 and field.endswith('"') and '"' not in field[1:-1].replace('""', "")
