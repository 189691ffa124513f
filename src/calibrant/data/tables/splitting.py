"""Cuts the splits that a user's own dataset lacks from those that it has, and keeps each text to one of them."""

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np

from calibrant.data.corpus import LEAKED, Corpus
from calibrant.data.hub import Reader
from calibrant.data.rows import Example, Rows
from calibrant.hashing import seed_of
from calibrant.text import same_text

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
