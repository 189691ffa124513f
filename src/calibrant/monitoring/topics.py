"""Groups of similar messages that are commoner in a window than the reference rows would have them.

A group starts as the messages that share a word which has grown. It then takes every message whose words are near
its own by TF-IDF, in the window and among the reference rows alike.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from calibrant.arrays import Booleans, Floats, Integers
from calibrant.deploy.reference_rows import ReferenceRows
from calibrant.distances._words import word_hash, words_in
from calibrant.monitoring.curves import Interval

_GROUPS, _STARTS, _ROUNDS, _FEWEST_MESSAGES, _NAMING_WORDS = 5, 12, 2, 5, 3
_NEAR = 0.25


@dataclass(frozen=True)
class Topic:
    """`members` are positions among the texts, the most typical first. Shares are of the whole window."""

    words: tuple[str, ...]
    members: Integers
    share: float
    # Less the share that was expected.
    growth: Interval


def growing_topics(texts: Sequence[str], weight: float, reference: ReferenceRows, expected: Floats) -> list[Topic]:
    """The topics among `texts` that have grown, by falling growth.

    Args:
        texts: Messages that were not accepted, or a random sample of them.
        weight: The share of the window that each of them stands for.
        reference: The rows to compare with.
        expected: The share of the window that each reference row stands for, and 0 for one that is accepted.
    """
    names, has_word = _words_by_row(texts, reference, expected > 0)
    # Positive for the window's messages, and negative for the reference rows.
    signed = np.r_[np.full(len(texts), weight), -expected[expected > 0]]
    vectors, free = _tf_idf(has_word), np.ones(len(signed), bool)
    topics = []
    for _ in range(_GROUPS):
        surprise = _surprise(has_word.T @ (signed * free), has_word.T @ (signed**2 * free), weight)
        starts = (has_word[:, [word]].toarray().ravel() > 0 for word in np.argsort(-surprise, kind="stable")[:_STARTS])
        groups = [_spread(start & free, vectors, free, len(texts)) for start in starts]
        groups = [group for group in groups if (group[: len(texts)] > 0).sum() >= _FEWEST_MESSAGES]
        nearness = max(groups, key=lambda group: _growth(signed[group > 0]).low, default=None)
        if nearness is None or (growth := _growth(signed[nearness > 0])).value <= 0:
            break
        inside, free = nearness[: len(texts)], free & (nearness == 0)
        members = np.argsort(-inside, kind="stable")[: (inside > 0).sum()]
        typical = np.asarray(vectors[members].sum(0)).ravel() * np.maximum(surprise, 0)
        words = tuple(names[word] for word in np.argsort(-typical, kind="stable")[:_NAMING_WORDS] if typical[word] > 0)
        topics.append(Topic(words, members, len(members) * weight, growth))
    return sorted(topics, key=lambda topic: -topic.growth.value)


def _words_by_row(
    texts: Sequence[str], reference: ReferenceRows, wanted: Booleans
) -> tuple[list[str], sparse.csc_array]:
    """The texts' words, and which rows have each word: the texts, and then the wanted reference rows."""
    pairs = [(row, word) for row, text in enumerate(texts) for word in words_in(text)]
    hashes = {word: word_hash(word) for word in {word for _, word in pairs}}
    kept = wanted[reference.word_rows]
    rows = np.r_[[row for row, _ in pairs], len(texts) + (np.cumsum(wanted) - 1)[reference.word_rows[kept]]]
    seen = np.array([hashes[word] for _, word in pairs], np.int64)
    distinct, columns = np.unique(np.r_[seen, reference.words[kept]], return_inverse=True)
    shape = len(texts) + int(wanted.sum()), len(distinct)
    name_of = {number: word for word, number in hashes.items()}
    names = [name_of.get(number, "") for number in distinct.tolist()]
    return names, sparse.csc_array((np.ones(len(rows)), (rows.astype(np.int64), columns)), shape)


def _tf_idf(has_word: sparse.csc_array) -> sparse.csr_array:
    weighted = has_word.multiply(np.log((has_word.shape[0] + 1) / has_word.sum(0)))
    lengths = np.sqrt(weighted.power(2).sum(1))
    return sparse.csr_array(weighted.multiply(1 / np.maximum(lengths, 1e-12)[:, None]))


def _surprise(growth: Floats, variance: Floats, weight: float) -> Floats:
    return np.asarray(growth / np.sqrt(variance + _FEWEST_MESSAGES * weight**2))


def _spread(members: Booleans, vectors: sparse.csr_array, free: Booleans, messages: int) -> Floats:
    """Each row's similarity to the group that grows out of `members`, and 0 for a row that is not in it."""
    for _ in range(_ROUNDS):
        centre = vectors.T @ (members & (np.arange(len(members)) < messages))
        nearness = vectors @ (centre / max(float(np.linalg.norm(centre)), 1e-12))
        members = (nearness >= _NEAR) & free
    return np.asarray(nearness * members)


def _growth(signed: Floats) -> Interval:
    growth, margin = float(signed.sum()), 1.96 * float(np.linalg.norm(signed))
    return Interval(growth, growth - margin, growth + margin)
