"""Numbers the labels of a user's tables, cuts the splits that they lack, and keeps each text to one split."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from calibrant.arrays import OUT_OF_SCOPE, UNLABELLED
from calibrant.data.corpus import LEAKED, Corpus, Example, Rows
from calibrant.data.hub import Reader
from calibrant.data.labels import class_names, label_key, match_label
from calibrant.data.tables.reading import MOST_CLASSES, NO_CLASS, Labelled
from calibrant.errors import InputError
from calibrant.files.columns import is_name
from calibrant.hashing import seed_of
from calibrant.text import same_text

_TRAIN_SHARE = 0.6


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


def three_splits(train: Rows, validation: Rows, test: Rows, seed: int) -> tuple[Rows, Rows, Rows]:
    """Train, validation and test, of which the last two may be given empty."""
    if len(validation) and len(test):
        return train, validation, test
    if len(validation) or len(test):
        # Not from train, which a model that is used as it is has seen.
        return train, *split_apart(validation if len(validation) else test, 0.5, seed)
    train, rest = split_apart(train, _TRAIN_SHARE, seed)
    return train, *split_apart(rest, 0.5, seed)


def validation_shares(held_out_tables: int, has_out_of_scope_file: bool) -> tuple[float, float]:
    """Of the in-scope and the out-of-scope rows that a user adds, the shares that become validation rows."""
    inside = ((1 - _TRAIN_SHARE) / 2, 0.5, 1.0)[held_out_tables]
    # A single table's out-of-scope training rows calibrate too.
    return inside, 0.5 if has_out_of_scope_file else inside + _TRAIN_SHARE * (not held_out_tables)


def split_apart(rows: Rows, share: float, seed: int) -> tuple[Rows, Rows]:
    """By a hash of each text, within each label.

    So repeats go to one side, or the test would reward remembering them, and new rows move few old ones.
    """
    members: dict[int, list[Example]] = defaultdict(list)
    spellings = _first_spellings(rows)
    distinct = firsts(Rows(spellings, rows.labels))
    for example, label in zip(distinct.examples, distinct.labels.tolist(), strict=True):
        members[label].append(example)
    chosen: set[Example] = set()
    for examples in members.values():
        examples.sort(key=lambda example: seed_of(seed, example))
        chosen.update(examples[: math.floor(share * len(examples) + 0.5)])
    keep = np.array([example in chosen for example in spellings], bool)
    return rows.where(keep), rows.where(~keep)


def texts_of(*parts: Rows) -> set[str]:
    """Their texts, whatever the case and spacing."""
    return {same_text(*example) for rows in parts for example in rows.examples}


def unseen(rows: Rows, seen: set[str], reason: str, reader: Reader) -> Rows:
    """The rows whose text is not among `texts_of` some others. The rest are counted."""
    kept = rows.where(np.array([same_text(*example) not in seen for example in rows.examples], bool))
    return _counted(rows, kept, reason, reader)


def once_each(rows: Rows, kind: str, reader: Reader) -> Rows:
    """Copies of a text are not independent draws, and would make a threshold look surer than it is."""
    return _counted(rows, firsts(_in_one_spelling(rows)), f"a repeat of {kind} text", reader)


def without_overlap(corpus: Corpus, trained: set[str], reader: Reader) -> Corpus:
    """No row that trained is tested, and none that trained or is tested calibrates."""
    test, strays = (
        unseen(rows, trained, "test text also in train", reader) for rows in (corpus.test, corpus.out_of_scope_test)
    )
    tested = texts_of(test, strays)
    # The training table's out-of-scope rows are in `trained`, and are themselves here to calibrate.
    own = unseen(corpus.out_of_scope_own, tested | texts_of(corpus.train), LEAKED, reader)
    return replace(
        corpus,
        validation=unseen(corpus.validation, tested | trained, LEAKED, reader),
        test=test,
        out_of_scope_test=strays,
        # Planning takes out exact copies, after it has drawn its sample.
        out_of_scope_own=_counted(own, _in_one_spelling(own), "a repeat of an out-of-scope text", reader),
    )


def firsts(rows: Rows) -> Rows:
    """Without exact copies."""
    first_of = {example: i for i, example in reversed(list(enumerate(rows.examples)))}
    return rows.take(np.array(sorted(first_of.values()), np.int64))


def _first_spellings(rows: Rows) -> list[Example]:
    """Each row's text, as the first row with the same text spells it."""
    first: dict[str, Example] = {}
    return [first.setdefault(same_text(*example), example) for example in rows.examples]


def _in_one_spelling(rows: Rows) -> Rows:
    return rows.without(set(rows.examples).difference(_first_spellings(rows)))


def _counted(rows: Rows, kept: Rows, reason: str, reader: Reader) -> Rows:
    if len(kept) < len(rows):
        reader.dropped[reason] += len(rows) - len(kept)
    return kept
