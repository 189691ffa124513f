"""Groups of similar messages that are commoner in a window than the reference rows would have them.

A group starts as the messages that share a word which has grown. It then takes every message whose words are near
its own by TF-IDF. The reference has only a count for each word, so a group's growth is read from its words: if it has
grown by g, a word that a part p of its messages have has grown by g × p. That is fitted by weighted least squares.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.preprocessing import normalize

from calibrant.arrays import Booleans, Floats, Integers
from calibrant.deploy.export.reference_rows import ReferenceRows
from calibrant.deploy.runtime.spelling import plain_words
from calibrant.distances._texts import word_hash
from calibrant.monitoring.estimate import Interval

_GROUPS, _STARTS, _ROUNDS, _FEWEST_MESSAGES, _NAMING_WORDS = 5, 12, 2, 5, 3
_NEAR = 0.25
# A group's growth is read from the words that this part of its messages have.
_TYPICAL = 0.2


@dataclass(frozen=True)
class Topic:
    """`members` are positions among the texts, the most typical first. Shares are of the whole window."""

    words: tuple[str, ...]
    members: Integers
    share: float
    # Less the share that was expected.
    growth: Interval


def growing_topics(texts: Sequence[str], share: float, reference: ReferenceRows, expected: Floats) -> list[Topic]:
    """The topics among `texts` that have grown, by falling growth.

    Args:
        texts: Messages that were not accepted, or a random sample of them.
        share: The share of the window that they stand for together.
        reference: The rows to compare with.
        expected: The share of the window that each reference row stands for, and 0 for one that is accepted.
    """
    if not any(map(plain_words, texts)):
        return []
    weight = float(share) / len(texts)
    counter = CountVectorizer(analyzer=plain_words, dtype=np.float64)
    has_word, names = sparse.csc_array(counter.fit_transform(texts)), counter.get_feature_names_out().tolist()
    usual, variance = (_sum_by_word(names, reference, expected**power) for power in (1, 2))
    vectors = sparse.csr_array(normalize(has_word.multiply(np.log((len(texts) + 1) / has_word.sum(0)))))
    free, topics = np.ones(len(texts), bool), []
    for _ in range(_GROUPS):
        seen = weight * (has_word.T @ free)
        surprise = (seen - usual) / np.sqrt(weight * seen + variance + _FEWEST_MESSAGES * weight**2)
        starts = (has_word[:, [word]].toarray().ravel() > 0 for word in np.argsort(-surprise, kind="stable")[:_STARTS])
        groups = [_spread(start & free, vectors, free) for start in starts]
        groups = [group for group in groups if (group > 0).sum() >= _FEWEST_MESSAGES]
        grown = [(_growth(group > 0, free, has_word, weight, usual, variance), group) for group in groups]
        best = max(grown, key=lambda each: each[0].low, default=None)
        if best is None or best[0].value <= 0:
            break
        growth, nearness = best
        members, free = np.argsort(-nearness, kind="stable")[: (nearness > 0).sum()], free & (nearness == 0)
        typical = np.asarray(vectors[members].sum(0)).ravel() * np.maximum(surprise, 0)
        words = tuple(names[word] for word in np.argsort(-typical, kind="stable")[:_NAMING_WORDS] if typical[word] > 0)
        topics.append(Topic(words, members, len(members) * weight, growth))
        # The part of the group that was expected leaves the reference with it.
        usual = np.maximum(usual - (weight - growth.value / len(members)) * (has_word.T @ (nearness > 0)), 0)
    return sorted(topics, key=lambda topic: -topic.growth.value)


def _sum_by_word(names: Sequence[str], reference: ReferenceRows, values: Floats) -> Floats:
    """For each of these words, the sum of the values of the reference rows that have it."""
    hashes, places = np.unique(reference.words, return_inverse=True)
    sums = dict(zip(hashes.tolist(), np.bincount(places, values[reference.word_rows]).tolist(), strict=True))
    return np.array([sums.get(word_hash(name), 0.0) for name in names])


def _spread(members: Booleans, vectors: sparse.csr_array, free: Booleans) -> Floats:
    """Each text's similarity to the group that grows out of `members`, and 0 for a text that is not in it."""
    for _ in range(_ROUNDS):
        centre = vectors.T @ members
        nearness = vectors @ (centre / max(float(np.linalg.norm(centre)), 1e-12))
        members = (nearness >= _NEAR) & free
    return np.asarray(nearness * members)


def _growth(
    members: Booleans, free: Booleans, has_word: sparse.csc_array, weight: float, usual: Floats, variance: Floats
) -> Interval:
    """`usual` is the share of the window that should have each word, and `variance` is that of this figure."""
    inside, seen = has_word.T @ members, has_word.T @ free
    # A word tells more, the fewer messages outside the group have it. With a lower power, common words drown it.
    telling = (inside / np.maximum(seen, 1)) ** 3 * (inside >= _TYPICAL * members.sum())
    scores, share = has_word @ telling * free, weight * members.sum()
    if not (scale := scores[members].mean()):
        return Interval(0.0, 0.0, 0.0)
    growth = min((weight * scores.sum() - telling @ usual) / scale, share)
    # Words are taken to come together in the reference rows as they do in the window, less its growth.
    old = scores * np.where(members, 1 - max(growth, 0) / share, 1)
    spread = np.sqrt(weight**2 * scores @ scores + telling @ variance * (old @ scores) / max(old.sum(), 1e-12)) / scale
    return Interval(float(growth), float(growth - 1.96 * spread), float(growth + 1.96 * spread))
