"""Numbers the labels of a user's tables."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from calibrant.arrays import OUT_OF_SCOPE, UNLABELLED
from calibrant.data.hub import Reader
from calibrant.data.labels import class_names, label_key, match_label
from calibrant.data.rows import Rows
from calibrant.data.tables.reading import MOST_CLASSES, NO_CLASS, Labelled
from calibrant.errors import InputError
from calibrant.files.columns import is_name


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
        return Rows([row.example for row in table], np.array(numbers, np.int64))

    def by_scope(self, table: list[Labelled]) -> Rows:
        """Numbered among the in-scope classes, with -1 for the others and -2 for no label."""
        rows, inside = self.rows(table), np.array([name not in self.outside for name in self.names])
        numbers = np.where(inside, np.cumsum(inside) - 1, OUT_OF_SCOPE)
        return Rows(rows.examples, np.where(rows.labels == UNLABELLED, UNLABELLED, numbers[rows.labels]))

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
