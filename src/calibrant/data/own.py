"""A user's own dataset: files, or any dataset on the Hub."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from calibrant.data.corpus import Corpus
from calibrant.data.hub import HubDataset, Reader
from calibrant.data.intents import divide_by_scope
from calibrant.data.rows import NO_ROWS, Example, Rows, concatenate
from calibrant.errors import InputError, unknown_name
from calibrant.files.columns import Column, Record, label_column, positions, text_columns
from calibrant.files.structured import from_batches
from calibrant.files.table import read_table
from calibrant.hashing import seed_of

_MOST_BYTES = 4 * 2**30
_MOST_ROWS = 10_000_000
_MOST_CLASSES = 10_000
_TRAIN_SHARE = 0.6
# What the rows of the out-of-scope file are labelled. No cell can hold it, since empty labels are dropped.
_FROM_FILE = ""


@dataclass(frozen=True)
class OwnData:
    name: str
    # Paths, or with `hub` the names of splits. Those left out are cut from the others.
    train: str
    validation: str | None = None
    test: str | None = None
    hub: str | None = None
    config: str = "default"
    text: Sequence[str] | None = None
    label: str | None = None
    out_of_scope: Sequence[str] = ()
    out_of_scope_file: str | None = None

    def load(self, reader: Reader) -> Corpus:
        wanted = [*text_columns(self.text), label_column(self.label)]
        given = [
            part and self._read(reader, part, wanted, self.hub) for part in (self.train, self.validation, self.test)
        ]
        extra = self._read(reader, self.out_of_scope_file, wanted[:-1]) if self.out_of_scope_file else []
        names, number_of = self._classes({row[-1] for rows in given for row in rows or ()})

        def rows_of(cells: list[Example]) -> Rows:
            return Rows([row[:-1] for row in cells], np.array([number_of[row[-1]] for row in cells], np.int64))

        train, validation, test = _three_splits(reader, *(rows_of(rows) if rows else None for rows in given))
        validation = _once_each(validation, reader)
        strays = rows_of([(*row, _FROM_FILE) for row in dict.fromkeys(extra)]) if extra else NO_ROWS
        own, tested = strays.split(0.5, reader.seed)
        outside = {*self.out_of_scope, _FROM_FILE}
        return divide_by_scope(names, outside, train, concatenate([validation, own]), concatenate([test, tested]))

    def _classes(self, labels: set[str]) -> tuple[list[str], dict[str, int]]:
        # Spaces around labels are padding, unless they are all that tells two labels apart.
        is_padding = len({label.strip() for label in labels}) == len(labels)
        name_of = {label: label.strip() if is_padding else label for label in labels} | {_FROM_FILE: _FROM_FILE}
        names = sorted(name_of.values())
        for label in self.out_of_scope:
            if label not in names:
                raise unknown_name(f"out-of-scope label of {self.name}", label, names[1:31])
        classes = len(set(names[1:]) - set(self.out_of_scope))
        if not 2 <= classes <= _MOST_CLASSES:
            raise InputError(
                f"{self.name} has {classes} class(es), and needs 2 to {_MOST_CLASSES:,}; "
                "check the column named by `label`"
            )
        number = {name: i for i, name in enumerate(names)}
        return names, {label: number[name] for label, name in name_of.items()}

    def _read(self, reader: Reader, part: str, wanted: list[Column], hub: str | None = None) -> list[Example]:
        if not hub and Path(part).is_file() and Path(part).stat().st_size > _MOST_BYTES:
            raise InputError(f"{part} is over {_MOST_BYTES >> 30} GiB; give a sample of its rows")
        rows: list[Example] = []
        texts, origin = sum(column.setting == "text" for column in wanted), part if hub else Path(part).name
        for record in self._from_hub(reader, hub, part, wanted) if hub else read_table(Path(part), wanted):
            cells = (*(cell.strip() for cell in record.cells[:texts]), *record.cells[texts:])
            if empty := next(
                (column.setting for column, cell in zip(wanted, cells, strict=True) if not cell.strip()), None
            ):
                reader.dropped[f"no {empty} in {origin}"] += 1
            elif all(
                cell.strip().casefold() in map(str.casefold, column.names)
                for column, cell in zip(wanted, cells, strict=True)
            ):
                reader.dropped[f"a repeated header in {origin}"] += 1
            elif len(rows) == _MOST_ROWS:
                raise InputError(f"{part} has over {_MOST_ROWS:,} rows; give a sample of them")
            else:
                rows.append(cells)
        if not rows:
            raise InputError(f"{part} has no row with every one of its cells filled in; check `text` and `label`")
        return rows

    def _from_hub(self, reader: Reader, hub: str, split: str, wanted: list[Column]) -> Iterator[Record]:
        dataset, where = reader.fetch(HubDataset(hub, self.config, (), ""), split), f"{hub} ({split})"
        names = [dataset.column_names[i] for i in positions(dataset.column_names, wanted, where)]
        classes = [getattr(dataset.features[name], "names", None) for name in names]
        return from_batches(dataset.with_format("arrow").iter(4096), names, classes, where)


def _three_splits(
    reader: Reader, train: Rows | None, validation: Rows | None, test: Rows | None
) -> tuple[Rows, Rows, Rows]:
    assert train is not None
    if validation is None and test is None:
        train, rest = _split_apart(train, _TRAIN_SHARE, reader.seed)
        return train, *_split_apart(rest, 0.5, reader.seed)
    if validation is not None and test is not None:
        return train, validation, test
    # Not from train, which a model that is used as it is has seen.
    return train, *_split_apart(validation or test or NO_ROWS, 0.5, reader.seed)


def _split_apart(rows: Rows, share: float, seed: int) -> tuple[Rows, Rows]:
    """By a hash of each text, within each label.

    So repeats go to one side, or the test would reward remembering them, and new rows move few old ones.
    """
    members: dict[int, list[Example]] = defaultdict(list)
    distinct = _firsts(rows)
    for example, label in zip(distinct.examples, distinct.labels.tolist(), strict=True):
        members[label].append(example)
    chosen: set[Example] = set()
    for examples in members.values():
        examples.sort(key=lambda example: seed_of(seed, example))
        chosen.update(examples[: math.floor(share * len(examples) + 0.5)])
    keep = np.array([example in chosen for example in rows.examples], bool)
    return rows.where(keep), rows.where(~keep)


def _once_each(validation: Rows, reader: Reader) -> Rows:
    """Copies of a text are not independent draws, and would make a threshold look surer than it is."""
    distinct = _firsts(validation)
    if repeats := len(validation) - len(distinct):
        reader.dropped["a repeat of a validation text"] += repeats
    return distinct


def _firsts(rows: Rows) -> Rows:
    first_of = {example: i for i, example in reversed(list(enumerate(rows.examples)))}
    return rows.take(np.array(sorted(first_of.values()), np.int64))
