"""Cuts the splits that a user's own dataset lacks from those that it has."""

import math
from collections import defaultdict

import numpy as np

from calibrant.data.hub import Reader
from calibrant.data.rows import Example, Rows
from calibrant.hashing import seed_of

_TRAIN_SHARE = 0.6


def three_splits(train: Rows, validation: Rows, test: Rows, seed: int) -> tuple[Rows, Rows, Rows]:
    """Train, validation and test, of which the last two may be given empty."""
    if len(validation) and len(test):
        return train, validation, test
    if len(validation) or len(test):
        # Not from train, which a model that is used as it is has seen.
        return train, *split_apart(validation if len(validation) else test, 0.5, seed)
    train, rest = split_apart(train, _TRAIN_SHARE, seed)
    return train, *split_apart(rest, 0.5, seed)


def split_apart(rows: Rows, share: float, seed: int) -> tuple[Rows, Rows]:
    """By a hash of each text, within each label.

    So repeats go to one side, or the test would reward remembering them, and new rows move few old ones.
    """
    members: dict[int, list[Example]] = defaultdict(list)
    distinct = firsts(rows)
    for example, label in zip(distinct.examples, distinct.labels.tolist(), strict=True):
        members[label].append(example)
    chosen: set[Example] = set()
    for examples in members.values():
        examples.sort(key=lambda example: seed_of(seed, example))
        chosen.update(examples[: math.floor(share * len(examples) + 0.5)])
    keep = np.array([example in chosen for example in rows.examples], bool)
    return rows.where(keep), rows.where(~keep)


def once_each(validation: Rows, reader: Reader) -> Rows:
    """Copies of a text are not independent draws, and would make a threshold look surer than it is."""
    distinct = firsts(validation)
    if repeats := len(validation) - len(distinct):
        reader.dropped["a repeat of a validation text"] += repeats
    return distinct


def firsts(rows: Rows) -> Rows:
    """The first row of each text."""
    first_of = {example: i for i, example in reversed(list(enumerate(rows.examples)))}
    return rows.take(np.array(sorted(first_of.values()), np.int64))
