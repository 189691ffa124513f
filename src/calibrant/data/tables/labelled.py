"""A user's labelled rows: the numbers of their classes, and the warnings about them, which never quote a text."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np

from calibrant.arrays import OUT_OF_SCOPE, UNLABELLED
from calibrant.data.corpus import Corpus, Example, Rows, SliceCells
from calibrant.data.hub import Reader
from calibrant.data.labels import class_names, label_key, match_label
from calibrant.errors import InputError
from calibrant.files.columns import is_name
from calibrant.files.table_file import GARBLED
from calibrant.text import same_text

# The label of out-of-scope rows that have none written.
NO_CLASS = ""
MOST_CLASSES = 10_000
_ENOUGH_TO_CALIBRATE = 200
_REMEDIES = {
    "label": 'label them, or if no class fits them say so with --out-of-scope "" (in a suite, out_of_scope: "")',
    "text": "fill it in, or remove those that are not messages",
    "answer": "add their answers to the table of predictions",
}


class Labelled(NamedTuple):
    """A row, with a `place` such as "train.csv, line 7". One of traffic that `lacks` something has no label."""

    example: Example
    label: str | None
    place: str
    lacks: str = ""
    # Its file says that its label means out of scope, as an agent does of its fallback intent.
    is_outside: bool = False
    group: str = ""
    slices: SliceCells = ()


@dataclass(frozen=True)
class Numbering:
    """Every class in order, those of them that are out of scope, and the class of each spelling."""

    names: list[str]
    outside: frozenset[str]
    number_of: Mapping[str | None, int]

    @classmethod
    def of(
        cls, tables: Sequence[list[Labelled]], predicted: Iterable[str], out_of_scope: Iterable[str], dataset: str
    ) -> "Numbering":
        """A class takes its commonest spelling in the first table that has it. Refuses classes that cannot be meant."""
        commonest = (label for table in tables for label, _ in Counter(row.label for row in table).most_common())
        name_of = class_names([NO_CLASS, *filter(None, commonest), *sorted(predicted)])
        names, outside = sorted(set(name_of.values())), {NO_CLASS}
        for label in out_of_scope:
            if (found := match_label(label, names)) is None:
                known = cite(names[1:], [row for table in tables for row in table], most=30)
                raise InputError(f"unknown out-of-scope label of {dataset} {label!r}; use one of: {known}")
            outside.add(names[found])
        inside = {label_key(name) for name in names if name not in outside}
        if not 2 <= len(inside) <= MOST_CLASSES:
            raise InputError(
                f"{dataset} has {len(inside)} class(es), and needs 2 to {MOST_CLASSES:,}; "
                "check the column named by `label`"
            )
        # On a scale that has a sign it is a class. Elsewhere it stands for no label, or for no class.
        if "-1" in inside and "-2" not in inside and not inside <= {"-1", "0", "1"}:
            raise InputError(
                f"{dataset} has the label -1; name it with `out_of_scope` if no class fits those rows, "
                "empty it if they are unlabelled, or rename it if it is a class"
            )
        number = {name: i for i, name in enumerate(names)}
        return cls(names, frozenset(outside), {label: number[name] for label, name in name_of.items()})

    def rows(self, table: list[Labelled]) -> Rows:
        """Numbered among all classes, out-of-scope ones included."""
        numbers = [self.number_of.get(row.label, UNLABELLED) for row in table]
        slices = [row.slices for row in table] if any(row.slices for row in table) else None
        return Rows([row.example for row in table], np.array(numbers, np.int64), slices=slices)

    def by_scope(self, table: list[Labelled]) -> Rows:
        """Numbered among the in-scope classes, with -1 for the others and -2 for no label."""
        rows, inside = self.rows(table), np.array([name not in self.outside for name in self.names])
        numbers = np.where(inside, np.cumsum(inside) - 1, OUT_OF_SCOPE)
        # Numbered, so that no user's id reaches the store.
        groups = np.unique([row.group for row in table], return_inverse=True)[1] if table and table[0].group else None
        return replace(
            rows, labels=np.where(rows.labels == UNLABELLED, UNLABELLED, numbers[rows.labels]), groups=groups
        )

    def shift(self, name: str, table: list[Labelled], reader: Reader) -> Rows:
        """The in-scope rows of a table that adds no class of its own."""
        find = cache(lambda label: match_label(label, self.names))
        spelling = {number: label for label, number in self.number_of.items()}
        known = self.by_scope([row._replace(label=spelling[i]) for row in table if (i := find(row.label)) is not None])
        inside = known.where(known.labels != OUT_OF_SCOPE)
        if not len(inside):
            raise InputError(f"no row of the shift {name} has one of the dataset's classes; check its labels")
        reader.dropped[f"an unknown label in the shift {name}"] += len(table) - len(known)
        reader.dropped[f"out of scope in the shift {name}"] += len(known) - len(inside)
        return inside


def cite(labels: Sequence[str], rows: Collection[Labelled], most: int = 5) -> str:
    """Lists labels. One that may be a message in the wrong column, since no two texts share it, is told by its line."""

    def shown(label: str) -> str:
        places = {row.example: row.place for row in rows if row.label and label_key(row.label) == label_key(label)}
        if is_name(label) or len(places) > 1:
            return repr(label)
        return next((f"the label at {place}" for place in places.values()), "a label that is only predicted")

    return ", ".join(map(shown, labels[:most])) + (f" and {len(labels) - most} more" if labels[most:] else "")


def calibration_warning(rows: int) -> str | None:
    """A line if so few rows calibrate that the fit cannot be trusted."""
    if rows >= _ENOUGH_TO_CALIBRATE:
        return None
    return f"only {rows} rows calibrate, too few to trust the fit; give it at least {_ENOUGH_TO_CALIBRATE}"


def about_sample(traffic: list[Labelled]) -> Iterator[str]:
    """The rows that cannot be judged."""
    for lacks, remedy in _REMEDIES.items():
        if places := [row.place for row in traffic if row.lacks == lacks]:
            yield (
                f"{len(places)} row(s) of traffic have no {lacks}, such as {places[0]}; they count as wrong in the "
                f"certificate and are left out of the figures, so {remedy}"
            )


def about_rows(rows: list[Labelled], numbering: Numbering) -> Iterator[str]:
    """What shows only before repeats are dropped and rows are divided."""
    first: dict[str, Labelled] = {}
    conflicts: dict[str, str] = {}
    for row in rows:
        earlier = first.setdefault(text := same_text(*row.example), row)
        if numbering.number_of[earlier.label] != numbering.number_of[row.label]:
            conflicts.setdefault(text, f"{earlier.place} and at {row.place}")
    if conflicts:
        where = next(iter(conflicts.values()))
        yield f"{len(conflicts)} text(s) have two labels, such as that at {where}; keep the right one"
    if garbled := [row.place for row in first.values() if any(map(GARBLED.search, row.example))]:
        yield (
            f"{len(garbled)} text(s) look garbled, such as that at {garbled[0]}; "
            "they are used as they are, so export them again as UTF-8"
        )
    spellings = Counter(numbering.number_of[label] for label in {row.label for row in rows})
    merged = sorted(numbering.names[number] for number, count in spellings.items() if count > 1)
    # That 1.0 is 1 needs no saying.
    if merged := [name for name in merged if any(map(str.isalpha, name))]:
        yield f"several spellings were read as one class for {cite(merged, rows)}; rename any that is another class"


def about_splits(corpus: Corpus, rows: list[Labelled]) -> Iterator[str]:
    """What shows once they are divided."""
    if set(map(label_key, corpus.label_names)) == {"-1", "0", "1"}:
        yield "the label '-1' is taken for a class; name it with `out_of_scope`, or empty it if it means no label"
    trained = {same_text(*example) for example in corpus.train.examples}
    if seen := sum(same_text(*example) in trained for example in corpus.traffic.examples):
        yield (
            f"{seen} of {len(corpus.traffic)} traffic texts are also in train, which is fine if people send them; "
            "if they were copied there from this sample they flatter the figures, so remove them from train"
        )
    splits, remedy = {"train": corpus.train, "validation": corpus.validation, "test": corpus.test}, "remove the class"
    if len(corpus.traffic):
        # A sample of traffic is expected to miss the rarer classes.
        splits, remedy = {"train": corpus.train} if trained else {}, "name it with `out_of_scope`"
    elif not trained:
        del splits["train"]
    for name, split in splits.items():
        present = set(split.labels.tolist())
        if missing := [label for number, label in enumerate(corpus.label_names) if number not in present]:
            yield f"{name} has no rows of {cite(missing, rows)}; add some, or {remedy}"
