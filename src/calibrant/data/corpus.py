"""A dataset, divided for the benchmark."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from calibrant.data.rows import NO_ROWS, Rows, concatenate

LEAKED = "validation text also in train or test"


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
    # Whether the validation and test rows were cut from the training table.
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
        return Rows(rows.examples, renumbered[rows.labels])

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
