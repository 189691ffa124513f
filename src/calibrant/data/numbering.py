"""Numbers the labels of a user's tables."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np

from calibrant.arrays import OUT_OF_SCOPE
from calibrant.data.hub import Reader
from calibrant.data.labelled import Labelled
from calibrant.data.labels import class_names, match_label
from calibrant.data.limits import MOST_CLASSES
from calibrant.data.rows import Rows
from calibrant.errors import InputError, unknown_name

# The label of the out-of-scope file's rows. No cell can hold it, since rows with an empty label are dropped.
NO_LABEL = ""


@dataclass(frozen=True)
class Numbering:
    """Every class in order, those of them that are out of scope, and the class of each spelling."""

    names: list[str]
    outside: frozenset[str]
    number_of: Mapping[str, int]

    @classmethod
    def of(cls, labels: Collection[str], out_of_scope: Iterable[str], dataset: str) -> "Numbering":
        """Refuses an out-of-scope label that no row has, and too few or too many classes."""
        name_of = class_names(labels) | {NO_LABEL: NO_LABEL}
        names, outside = sorted(set(name_of.values())), {NO_LABEL}
        for label in out_of_scope:
            if (found := match_label(label, names, loosely=False)) is None:
                raise unknown_name(f"out-of-scope label of {dataset}", label, names[1:31])
            outside.add(names[found])
        if not 2 <= len(names) - len(outside) <= MOST_CLASSES:
            raise InputError(
                f"{dataset} has {len(names) - len(outside)} class(es), and needs 2 to {MOST_CLASSES:,}; "
                "check the column named by `label`"
            )
        number = {name: i for i, name in enumerate(names)}
        return cls(names, frozenset(outside), {label: number[name] for label, name in name_of.items()})

    def rows(self, table: Labelled) -> Rows:
        """Numbered among all classes, out-of-scope ones included."""
        return Rows([row[:-1] for row in table], np.array([self.number_of[row[-1]] for row in table], np.int64))

    def by_scope(self, table: Labelled) -> Rows:
        """Numbered among the in-scope classes, with -1 for the others."""
        rows, inside = self.rows(table), np.array([name not in self.outside for name in self.names])
        return Rows(rows.examples, np.where(inside, np.cumsum(inside) - 1, OUT_OF_SCOPE)[rows.labels])

    def shift(self, name: str, table: Labelled, reader: Reader) -> Rows:
        """The in-scope rows of a table that adds no class of its own."""
        find = cache(lambda label: match_label(label, self.names, loosely=False))
        spelling = {number: label for label, number in self.number_of.items()}
        known = self.by_scope([(*row[:-1], spelling[i]) for row in table if (i := find(row[-1])) is not None])
        inside = known.where(known.labels != OUT_OF_SCOPE)
        if not len(inside):
            raise InputError(f"no row of the shift {name} has one of the dataset's classes; check its labels")
        reader.dropped[f"an unknown label in the shift {name}"] += len(table) - len(known)
        reader.dropped[f"out of scope in the shift {name}"] += len(known) - len(inside)
        return inside
