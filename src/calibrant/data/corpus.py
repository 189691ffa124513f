"""Texts with their labels, the seeded ways to divide them, and a dataset that has been divided."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from calibrant.arrays import OUT_OF_SCOPE, Booleans, Integers
from calibrant.errors import InputError
from calibrant.hashing import key_of, seed_of

# One text, or the two of a pair.
Example = tuple[str, ...]
# A row's cells of the columns that results are sliced by, or why its table has none.
SliceCells = tuple[str, ...] | InputError
LEAKED = "validation text also in train or test"


@dataclass(frozen=True, eq=False)
class Rows:
    """Texts, each as a tuple of one or two strings, with their labels' numbers. -1 is out of scope."""

    examples: Sequence[Example]
    labels: Integers
    # For a sample of traffic that was drawn by user or conversation: a number for each of those.
    groups: Integers | None = None
    # They are in no key, since they change no model and no fit.
    slices: Sequence[SliceCells] | None = None

    def __len__(self) -> int:
        return len(self.examples)

    @cached_property
    def text_key(self) -> str:
        """Names what depends on the texts alone, such as their embeddings."""
        return key_of(self.examples)

    @cached_property
    def key(self) -> str:
        return key_of(self.text_key, self.labels.tolist(), *([] if self.groups is None else [self.groups.tolist()]))

    @property
    def paired(self) -> bool:
        return bool(self.examples) and len(self.examples[0]) == 2

    def take(self, indices: Integers) -> "Rows":
        groups = None if self.groups is None else self.groups[indices]
        slices = self.slices and [self.slices[i] for i in indices.tolist()]
        return Rows([self.examples[i] for i in indices.tolist()], self.labels[indices], groups, slices)

    def slice(self, start: int, stop: int) -> "Rows":
        return Rows(self.examples[start:stop], self.labels[start:stop])

    def where(self, keep: Booleans) -> "Rows":
        return self.take(np.flatnonzero(keep))

    def out_of_scope(self) -> "Rows":
        return replace(self, labels=np.full(len(self), OUT_OF_SCOPE))

    def joined(self) -> "Rows":
        """Pairs as single texts, for a model that was trained on single texts."""
        return Rows([(" ".join(example),) for example in self.examples], self.labels) if self.paired else self

    def without(self, examples: set[Example]) -> "Rows":
        return self.where(np.array([example not in examples for example in self.examples], dtype=bool))

    def distinct(self) -> "Rows":
        """The first of each text's exact copies."""
        first_of = {example: i for i, example in reversed(list(enumerate(self.examples)))}
        return self.take(np.array(sorted(first_of.values()), np.int64))

    def split(self, share: float, seed: int) -> tuple["Rows", "Rows"]:
        return self.divide(math.ceil(round(share * len(self), 6)), seed, "split")

    def at_most(self, count: int | None, seed: int) -> "Rows":
        return self if count is None or count >= len(self) else self.divide(count, seed)[0]

    def divide(self, count: int, seed: int, purpose: str = "limit") -> tuple["Rows", "Rows"]:
        """`count` rows and the rest, each stratified by label and in the original order."""
        order = self.stratified_order(seed, purpose)
        return self.take(np.sort(order[:count])), self.take(np.sort(order[count:]))

    def stratified_order(self, seed: int, purpose: str) -> Integers:
        """A shuffle in which every prefix has each class in its proportion."""
        return stratified_order(self.labels, seed, purpose)


def stratified_order(labels: Integers, seed: int, purpose: str) -> Integers:
    """A seeded shuffle of the rows that have these labels, in which every prefix has each class in its proportion."""
    shuffled = np.random.default_rng(seed_of(seed, purpose)).permutation(len(labels))
    position = np.empty(len(labels))
    for label in np.unique(labels):
        members = np.flatnonzero(labels[shuffled] == label)
        position[members] = (np.arange(len(members)) + 0.5) / len(members)
    return shuffled[np.argsort(position, kind="stable")]


def concatenate(parts: Iterable[Rows]) -> Rows:
    parts = list(parts)
    is_sliced = any(part.slices for part in parts)
    return Rows(
        [example for part in parts for example in part.examples],
        np.concatenate([np.empty(0, np.int64), *(part.labels for part in parts)]),
        slices=[cells for part in parts for cells in part.slices or [()] * len(part)] if is_sliced else None,
    )


NO_ROWS = concatenate([])


@dataclass(frozen=True)
class Corpus:
    """A dataset, divided into the rows that train, calibrate and test."""

    label_names: tuple[str, ...]
    train: Rows
    validation: Rows
    test: Rows
    # Rows that detection is scored against.
    out_of_scope_test: Rows = NO_ROWS
    # Out-of-scope rows that a calibrator may see: the OOD source `own`.
    out_of_scope_own: Rows = NO_ROWS
    # Other domains with the same labels, loaded on demand.
    shifts: Mapping[str, Callable[[], Rows]] = field(default_factory=dict)
    # Shifts that are skipped, not fatal, when they cannot be had.
    optional_shifts: frozenset[str] = frozenset()
    default_ood_source: str = "own"
    # Rows left out, by reason.
    dropped: Mapping[str, int] = field(default_factory=dict)
    # Labelled real messages: in their file's order, with repeats, -1 for out of scope and -2 for no label.
    traffic: Rows = NO_ROWS
    out_of_scope_labels: tuple[str, ...] = ()
    # What was assumed, ignored or doubted while reading the user's tables, a line each.
    notes: tuple[str, ...] = ()
    # The out-of-scope rows of the training table. They are among `out_of_scope_own` too.
    out_of_scope_train: Rows = NO_ROWS
    # Whether the validation rows were cut from the training table.
    is_cut_from_train: bool = False
    # Of the in-scope and the out-of-scope rows that a user adds to their files, the shares that become validation rows.
    validation_shares: tuple[float, float] = (1.0, 1.0)

    def without_leaks(self, already_dropped: Mapping[str, int]) -> "Corpus":
        """Public splits repeat some texts. No exact copy may calibrate, and the test rows stay as published."""
        taken = {*self.train.examples, *self.test.examples, *self.out_of_scope_test.examples}
        validation, own = self.validation.without(taken), self.out_of_scope_own.without(taken)
        leaked = len(self.validation) - len(validation) + len(self.out_of_scope_own) - len(own)
        dropped = {**already_dropped, LEAKED: already_dropped.get(LEAKED, 0) + leaked}
        return replace(self, validation=validation, out_of_scope_own=own, dropped=dropped)


def divide_by_scope(
    names: Sequence[str],
    out_of_scope: Collection[str],
    train: Rows,
    validation: Rows,
    test: Rows,
    default_ood_source: str = "own",
) -> Corpus:
    """Takes the out-of-scope classes out of each split, and numbers the remaining ones from 0."""
    kept = np.array([name not in out_of_scope for name in names])
    renumbered = np.cumsum(kept) - 1

    def inside(rows: Rows) -> Rows:
        rows = rows.where(kept[rows.labels])
        return replace(rows, labels=renumbered[rows.labels])

    def outside(rows: Rows) -> Rows:
        return rows.where(~kept[rows.labels]).out_of_scope()

    return Corpus(
        tuple(name for name in names if name not in out_of_scope),
        inside(train),
        inside(validation),
        inside(test),
        out_of_scope_test=outside(test),
        out_of_scope_own=concatenate([outside(train), outside(validation)]),
        out_of_scope_train=outside(train),
        default_ood_source=default_ood_source,
        out_of_scope_labels=tuple(name for name in names if name and name in out_of_scope),
    )
