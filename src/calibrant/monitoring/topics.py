"""Topics that are commoner in a window than among an export's labelled rows.

Each mark, such as a word or the label that was answered, is tested by the likelihood ratio of its two shares. Texts
are counted once however often they were sent, since a frequent text is no evidence of a frequent topic. Only against a
sample of traffic are messages counted too. The clearest mark's messages are a topic, with those of marks that mostly
fall on them.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy

from calibrant.arrays import Booleans, Floats, Integers
from calibrant.deploy.export.reference_rows import MESSAGES, TEXTS, Mark, MarkCounts, mark_hash, marks_of
from calibrant.deploy.runtime.spelling import plain_words
from calibrant.monitoring.estimate import Interval

# For a warning and for an alarm, in standard deviations. They are high, since hundreds of marks are tested. Messages
# need more than texts, and more again where only a few texts are behind them, since one user may repeat a message.
_BY_TEXTS, _BY_MESSAGES, _BY_REPEATS = (3.9, 4.4), (4.3, 4.7), (6.0, 7.0)
_TEXTS_AGREE = 2.0
# A mark that takes two windows to show must still show in the second, and one that joins a topic must show at all.
_STILL_THERE, _JOINS_AT = 1.5, 2.5
_FEWEST_WITH_MARK, _LEAST_RATIO, _LEAST_GROWTH = 4, 2.0, 0.02
# An export leaves out the marks that fewer than three texts have, so two may have had one that it lacks.
_UNLISTED = 2.0
# A group of whose texts this part is accepted without doubt may be a known intent that has become commoner.
_KNOWN_FROM = 0.8
_MOST_TOPICS, _NAMING_WORDS, _EXAMPLES, _LONGEST_EXAMPLE = 5, 3, 3, 300


class Said(NamedTuple):
    """A message as it was answered. `identity` is equal for repeats, also where the log has no `text`."""

    identity: int
    text: str
    label: str
    nearest_intent: str
    confidence: float
    is_accepted: bool


@dataclass(frozen=True)
class Topic:
    """`members` are positions among the window's messages, one for each text, the most typical first."""

    words: tuple[str, ...]
    nearest_intent: str
    examples: tuple[str, ...]
    members: Integers
    # Of the window's messages: its share, and by how much its clearest mark's is above what was expected.
    share: float
    growth: Interval
    is_certain: bool
    looks_known: bool

    @property
    def reach(self) -> float:
        """A generous guess at its real share, since some of a topic's messages have none of its marks."""
        return min(2 * self.share, 1.0)


def growing_topics(
    window: Sequence[Said], before: Sequence[Said], reference: MarkCounts, oos_rate: float | None
) -> list[Topic]:
    """The clearest first.

    Args:
        window: Its messages, or a random sample of them, in random order.
        before: The same of the window before it, if there is one.
        reference: The export's labelled rows.
        oos_rate: The estimated share out of scope of what is counted. A change in that alone is no topic.
    """
    # A larger sample of traffic has more of its texts from the tail, whatever its topics.
    most = max(int(reference.totals[MESSAGES].sum()), 300) if reference.is_traffic else len(window) + len(before)
    window, before = window[:most], before[: max(most - len(window), 0)]
    texts = {said.identity: said for said in (*before, *window)}
    messages, sent = list(texts.values()), [Counter(said.identity for said in each) for each in (window, before)]
    now, earlier = (np.array([counts[identity] for identity in texts], float) for counts in sent)
    words = [plain_words(said.text) for said in messages]
    marks, has_mark = _marked(messages, words, reference, now)
    usual, usual_size = _usual(marks, reference, oos_rate)
    is_sure = np.array([said.is_accepted and said.confidence >= reference.in_doubt_below for said in messages])
    first_rows = {said.identity: row for row, said in reversed(list(enumerate(window)))}

    free, topics = np.ones(len(messages), bool), list[Topic]()
    while len(topics) < _MOST_TOPICS and marks:
        alone, both = (_Shares.of(has_mark, times, free, usual, usual_size) for times in (now, now + earlier))
        with_both = (both.surprise > alone.surprise) & (alone.surprise > _STILL_THERE)
        surprise = np.where(with_both, both.surprise, alone.surprise)
        surprise[MESSAGES] *= reference.is_traffic
        by_messages = np.where(surprise[TEXTS, :, None] >= _TEXTS_AGREE, _BY_MESSAGES, _BY_REPEATS)
        warning_at, alarm_at = np.moveaxis(np.stack(np.broadcast_arrays(_BY_TEXTS, by_messages)), -1, 0)
        view, lead = np.unravel_index(np.argmax(surprise / alarm_at), surprise.shape)
        if surprise[view, lead] < warning_at[view, lead]:
            break
        leading = (has_mark[:, [lead]].toarray().ravel() > 0) & free
        mostly_within = has_mark.T @ leading >= has_mark.T @ free / 2
        joining = (surprise[TEXTS] >= _JOINS_AT) & mostly_within | (np.arange(len(marks)) == lead)
        typical = has_mark @ (joining * np.maximum(surprise[TEXTS], 1)) * free
        group = [row for row in np.argsort(-typical, kind="stable")[: (typical > 0).sum()].tolist() if now[row]]
        free &= typical == 0
        excess = (both if with_both[view, lead] else alone).excess(int(view), int(lead))
        marked_share = Interval.counted(int(now[leading].sum()), len(window))
        distinct = [messages[row].text[:_LONGEST_EXAMPLE] for row in group if messages[row].text]
        topic = Topic(
            words=_naming_words(words, typical > 0, marks[lead][1]),
            nearest_intent=Counter(messages[row].nearest_intent for row in group).most_common(1)[0][0],
            # Spread over its more typical half, since the very first are often one message reworded.
            examples=tuple(distinct[:: max(len(distinct) // (2 * _EXAMPLES), 1)][:_EXAMPLES]),
            members=np.array([first_rows[messages[row].identity] for row in group]),
            share=float(now[group].sum() / len(window)),
            growth=Interval(*(excess * np.array(marked_share)).tolist()),
            is_certain=bool(surprise[view, lead] >= alarm_at[view, lead]),
            looks_known=bool(is_sure[group].mean() >= _KNOWN_FROM),
        )
        topics.append(topic)
    return topics


class _Shares(NamedTuple):
    """(TEXTS, MESSAGES) × marks: how many have each mark, of how many, in some messages and among the labelled rows."""

    seen: Floats
    size: Floats
    usual: Floats
    usual_size: Floats
    # The signed root of the likelihood ratio, or 0 where the growth is too small to matter.
    surprise: Floats

    @classmethod
    def of(
        cls, has_mark: "scipy.sparse.csc_array", times: Floats, free: Booleans, usual: Floats, usual_size: Floats
    ) -> "_Shares":
        """`times` is how often each text was sent. Only the `free` ones may have a mark."""
        weights = np.array([times > 0, times])
        seen, size = (weights * free) @ has_mark, weights.sum(1, keepdims=True)

        def likelihood(hits: Floats, rows: Floats) -> Floats:
            return np.asarray(
                scipy.special.xlogy(hits, hits / rows)
                + scipy.special.xlogy(np.maximum(rows - hits, 0), np.maximum(1 - hits / rows, 1e-300))
            )

        # Half a message less, since the ratio overstates what a few of them show.
        hits = np.maximum(seen - 0.5, 0)
        ratio = likelihood(hits, size) + likelihood(usual, usual_size) - likelihood(hits + usual, size + usual_size)
        share, usual_share = seen / size, usual / usual_size
        matters = (share >= _LEAST_RATIO * usual_share) & (share - usual_share >= _LEAST_GROWTH)
        return cls(seen, size, usual, usual_size, np.sqrt(2 * np.maximum(ratio, 0)) * matters)

    def excess(self, view: int, mark: int) -> Floats:
        """The part of a mark's messages that was not expected, and the ends of its interval, from the log ratio."""
        seen, usual = self.seen[view, mark], self.usual[view, mark]
        expected = usual / self.usual_size[view, mark] / (seen / self.size[view, 0])
        spread = 1.96 * np.sqrt(1 / seen + 1 / (usual + 1))
        return np.asarray(np.maximum(1 - expected * np.exp([0, spread, -spread]), 0))


def _marked(
    messages: Sequence[Said], words: Sequence[list[str]], reference: MarkCounts, times: Floats
) -> tuple[list[Mark], "scipy.sparse.csc_array"]:
    """The marks that enough of the window's messages have, and texts × marks of which has which."""
    numbers, kinds, columns, ends = dict[Mark, int](), set(reference.kinds.tolist()), list[int](), [0]
    for said, own in zip(messages, words, strict=True):
        found = marks_of(own, said.label, said.confidence < reference.in_doubt_below, kinds)
        columns += [numbers.setdefault(mark, len(numbers)) for mark in found]
        ends.append(len(columns))
    has_mark = scipy.sparse.csr_array((np.ones(len(columns)), columns, ends), shape=(len(messages), len(numbers)))
    kept, marks = np.flatnonzero(times @ has_mark >= _FEWEST_WITH_MARK), list(numbers)
    return [marks[each] for each in kept], scipy.sparse.csc_array(has_mark[:, kept])


def _usual(marks: Sequence[Mark], reference: MarkCounts, oos_rate: float | None) -> tuple[Floats, Floats]:
    """The labelled rows' counts of these marks, and their size, once they are weighted to the share out of scope."""
    own = reference.totals[MESSAGES] / reference.totals[MESSAGES].sum()
    weights = np.ones(2) if oos_rate is None or not own.all() else np.array([1 - oos_rate, oos_rate]) / own
    unlisted = np.zeros((1, 2, 2))
    unlisted[..., weights.argmax()] = _UNLISTED
    places = dict(zip(reference.hashes.tolist(), range(len(reference.hashes)), strict=True))
    counts = np.vstack([reference.counts, unlisted])[[places.get(mark_hash(mark), -1) for mark in marks]]
    counts = np.where((counts @ weights < _UNLISTED * weights.min() + 1e-9)[..., None], unlisted, counts)
    # A mark's share is only as certain as the rows that have it are many, so both counts are in units of their weight.
    weighed = counts @ weights
    unit, size = counts @ weights**2 / weighed, reference.totals @ weights
    return (np.minimum(weighed, size) / unit).T, (size / unit).T


def _naming_words(words: Sequence[list[str]], group: Booleans, lead: str) -> tuple[str, ...]:
    """Those that most of the group's texts have, and few of the others."""
    inside = Counter(word for row in np.flatnonzero(group).tolist() for word in words[row])
    everywhere = Counter(word for each in words for word in each if word in inside)
    telling = {word: count * (count / everywhere[word]) ** 2 for word, count in inside.items()}
    # A word of one message among several may be somebody's name.
    shared = [word for word in inside if word == lead or inside[word] >= min(2, group.sum())]
    best = sorted(shared, key=lambda word: (-telling[word], word))[:_NAMING_WORDS]
    return tuple(word for word in best if telling[word] >= telling[best[0]] / 10)
