"""The columns by which results are sliced: their cells as they are read, and the slices that those make."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from calibrant.arrays import Integers
from calibrant.data.corpus import Example, Rows, SliceCells
from calibrant.data.labels import class_names, label_key
from calibrant.errors import InputError
from calibrant.files.columns import Column
from calibrant.files.table import Record
from calibrant.text import same_text

BLANK, RARE = "(blank)", "(rare values)"
FEWEST_ROWS, MOST_SLICES = 10, 50


def slice_columns(names: Sequence[str] | None, required: bool = False) -> list[Column]:
    return [Column("slice", (name,), required) for name in names or ()]


def with_slices(
    records: Iterable[Record], at: int, read_requiring: Callable[[Path], Iterator[Record]]
) -> Iterator[Record]:
    """Moves the cells from `at` on to each record's `slices`.

    A file that lacks one of the columns gives its records the error instead, since only rows that are measured need
    them. `read_requiring` reads a file so that it raises that error.
    """

    @cache
    def refusal(file: Path) -> InputError | None:
        try:
            next(read_requiring(file), None)
        except InputError as error:
            return error
        return None

    for record in records:
        cells = record.cells[at:]
        slices: SliceCells = cells if all(cells) else refusal(record.file) or cells
        yield record._replace(cells=record.cells[:at], slices=slices)


@dataclass(frozen=True, eq=False)
class Slicing:
    """One column's slices, the largest first, and the place among them of each row, by the name of its set."""

    column: str
    names: tuple[str, ...]
    numbers: Mapping[str, Integers]
    # How many values went into the slice `RARE`.
    pooled: int

    @classmethod
    def of(cls, column: str, cells: Mapping[str, Sequence[str]], examples: Sequence[Example]) -> "Slicing":
        """`examples` are those of all the sets' rows, one set after another."""
        written = [" ".join(cell.split()) for of_set in cells.values() for cell in of_set]
        name_of = {cell: name if label_key(cell) else BLANK for cell, name in class_names(_by_size(written)).items()}
        values, texts = [name_of[cell] for cell in written], defaultdict[str, set[str]](set)
        for value, example in zip(values, examples, strict=True):
            if len(texts[value]) < 2:
                texts[value].add(same_text(*example))
        sizes = Counter(values)
        # A value that few rows have, or only one text, may be an id or a message, and so never reaches the store.
        common = [name for name in _by_size(values) if sizes[name] >= FEWEST_ROWS and len(texts[name]) > 1]
        kept = [name for name in common if name not in (BLANK, RARE)][:MOST_SLICES] + [BLANK] * (BLANK in sizes)
        names = (*kept, *[RARE] * (len(kept) < len(sizes)))
        place = {name: number for number, name in enumerate(kept)}
        numbers = np.array([place.get(value, len(kept)) for value in values], np.int64)
        ends = np.cumsum([len(of_set) for of_set in cells.values()])[:-1]
        return cls(column, names, dict(zip(cells, np.split(numbers, ends), strict=True)), len(sizes) - len(kept))

    @property
    def can_compare(self) -> bool:
        return len(self.names) > 1 and bool(set(self.names) - {BLANK, RARE})

    @property
    def warning(self) -> str | None:
        """It quotes no value."""
        rule = f"a slice needs {FEWEST_ROWS} rows with more than one text, and a column has at most {MOST_SLICES}"
        if not self.can_compare:
            cause = (
                f"its {self.pooled:,} value(s) are too rare, since {rule}"
                if self.pooled
                else "all rows have the same value, or none"
            )
            return f"nothing is sliced by {self.column}: {cause}; name a column with a few values, such as a channel"
        if self.pooled:
            return f"{self.pooled:,} value(s) of {self.column} count together as {RARE}, since {rule}"
        return None


def slicings(columns: Sequence[str], sets: Mapping[str, Rows]) -> list[Slicing]:
    """For the sets of rows that are measured. Raises InputError if the table of one of those rows lacks a column."""
    cells: dict[str, list[tuple[str, ...]]] = {name: [] for name in sets}
    for name, rows in sets.items():
        for of_row in rows.slices or [()] * len(rows):
            if isinstance(of_row, InputError):
                raise of_row
            cells[name].append(of_row or ("",) * len(columns))
    examples = [example for rows in sets.values() for example in rows.examples]
    return [
        Slicing.of(column, {name: [row[at] for row in rows] for name, rows in cells.items()}, examples)
        for at, column in enumerate(columns)
    ]


def _by_size(values: Iterable[str]) -> list[str]:
    """The commonest first, whatever their order."""
    sizes = Counter(values)
    return sorted(sizes, key=lambda value: (-sizes[value], value))
