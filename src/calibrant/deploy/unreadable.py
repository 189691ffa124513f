"""Texts that the tokenizer cannot read. To the model 👎 is the 👍 that it learnt, so only that very text is trusted."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from calibrant.arrays import Booleans, Floats, Integers
from calibrant.hashing import seed_of


def save_digests(training_texts: Iterable[str], path: Path) -> None:
    """Digests tell the training texts from others in an export without texts too."""
    np.savez(path, digests=np.unique(_digests(training_texts)))


def load_digests(path: Path) -> Integers:
    with np.load(path) as saved:
        return np.asarray(saved["digests"])


def untrusted_rows(unreadable: Floats, texts: Sequence[str], training_digests: Integers) -> Integers:
    """The rows that the model flagged as `unreadable`, but for those whose text was in training."""
    rows = np.flatnonzero(unreadable)
    return rows[~were_trained_on((texts[row] for row in rows.tolist()), training_digests)] if len(rows) else rows


def were_trained_on(texts: Iterable[str], training_digests: Integers) -> Booleans:
    return np.isin(_digests(texts), training_digests)


def _digests(texts: Iterable[str]) -> Integers:
    return np.fromiter(map(seed_of, texts), np.int64)
