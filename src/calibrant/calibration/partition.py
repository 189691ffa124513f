"""Which validation rows fit and choose, and which certify. No text is on both sides."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calibrant.arrays import Booleans, Integers
from calibrant.calibrators._base import Sample
from calibrant.hashing import seed_of
from calibrant.outputs.source import OutputSource, Role, RowSet
from calibrant.signals import Signal

# The shares of distinct validation texts that fit beside a certificate. The rest certify, which needs more rows.
FIT_SHARE, OOS_FIT_SHARE = 1 / 3, 1 / 4
# A traffic sample is all that the calibrator can learn from, so more of it fits.
_TRAFFIC_FIT_SHARE = 1 / 2
# Beyond these, a fit on traffic and a choice gain little, and take long.
_MOST_TRAFFIC_TEXTS, _MOST_CHOOSING_TEXTS = 4000, 1000


@dataclass(frozen=True)
class Partition:
    """Masks over the validation rows: a source's FIT and CERTIFY sets, one after another."""

    source: OutputSource
    labels: Integers
    # The rows that fit when no thresholds are wanted.
    offered: Booleans
    # Those of them that fit when thresholds are wanted. They alone ever choose a method.
    fitting: Booleans
    # The other rows, but for traffic that is also a training text.
    held_out: Booleans
    # One of those for each text.
    certifying: Booleans
    # Each text's turn among the in-scope or the out-of-scope texts. Repeats share it, and so share a fold.
    turn: Integers

    @classmethod
    def of(cls, source: OutputSource) -> "Partition":
        sets = source.having(Role.FIT, Role.CERTIFY)
        labels = np.concatenate([rows.labels for rows in sets])
        offered = np.concatenate([np.full(len(rows.labels), rows.role is Role.FIT) for rows in sets])
        identities = [identity for rows in sets for identity in _identities(source, rows)]
        if source.sampling.is_traffic:
            order: Integers = np.argsort([seed_of("traffic", identity) for identity in identities], kind="stable")
        else:
            order = _draw_order(sets)
            order = order[np.argsort(~offered[order], kind="stable")]
        # Each row's text, as the row that stands for it.
        first_of: dict[object, int] = {}
        for row in order.tolist():
            first_of.setdefault(identities[row], row)
        text, distinct = np.array([first_of[identity] for identity in identities]), np.array([*first_of.values()])
        turn, fits = np.zeros(len(labels), np.int64), np.zeros(len(labels), bool)
        for inside, share in ((True, FIT_SHARE), (False, OOS_FIT_SHARE)):
            members = distinct[(labels[distinct] >= 0) == inside]
            turn[members] = np.arange(len(members))
            fits[members[: len(members) if source.sampling.is_divided else math.ceil(share * len(members))]] = True
        if source.sampling.is_traffic:
            # Whatever their labels, so that the certifying rows are a plain random sample of the traffic.
            fits[:] = False
            fits[distinct[: min(math.ceil(_TRAFFIC_FIT_SHARE * len(distinct)), _MOST_TRAFFIC_TEXTS)]] = True
            offered = np.isin(text, distinct[:_MOST_TRAFFIC_TEXTS])
        fitting = (fits & offered)[text] & offered
        held_out = ~fitting & ~fitting[text] & ~_were_trained_on(source, identities)
        certifying = held_out & (text == np.arange(len(labels)))
        return cls(source, labels, offered, fitting, held_out, certifying, turn[text])

    @property
    def choosing(self) -> Booleans:
        return self.fitting & (self.turn < _MOST_CHOOSING_TEXTS)

    def folds(self, rows: Booleans, count: int) -> list[Booleans]:
        """`rows` in up to `count` parts, each with its share of the out-of-scope texts."""
        return [fold for number in range(count) if (fold := rows & (self.turn % count == number)).any()]

    def sample(self, rows: Booleans, signals: Sequence[Signal]) -> Sample:
        """The outputs of these rows. A set that has none of them is not read."""
        sets = self.source.having(Role.FIT, Role.CERTIFY)
        masks = np.split(rows, np.cumsum([len(each.labels) for each in sets])[:-1])
        wanted = [(each, mask) for each, mask in zip(sets, masks, strict=True) if mask.any() or each is sets[0]]
        return Sample.of(*(self.source.sample(each, signals).where(mask) for each, mask in wanted))


def _draw_order(sets: Sequence[RowSet]) -> Integers:
    starts = np.cumsum([0, *(len(rows.labels) for rows in sets)])
    orders = (np.arange(len(rows.labels)) if rows.draw_order is None else rows.draw_order for rows in sets)
    return np.concatenate([start + order for start, order in zip(starts, orders, strict=False)])


def _were_trained_on(source: OutputSource, identities: list[object]) -> Booleans:
    """Owners add labelled traffic to their training phrases. Other validation rows were kept apart when planning."""
    trained = source.having(Role.TRAIN) if source.sampling.is_traffic else []
    taught = {identity for rows in trained for identity in _identities(source, rows)}
    return np.array([identity in taught for identity in identities], bool)


def _identities(source: OutputSource, rows: RowSet) -> list[object]:
    """Equal for repeats of a text, whatever their case and spacing. Without texts, equal embeddings tell."""
    if rows.has_texts:
        return [" ".join(text.casefold().split()) for text in rows.read("texts")]
    if "embeddings" in source.columns:
        return [vector.tobytes() for vector in rows.read("embeddings")]
    return [(rows.name, row) for row in range(len(rows.labels))]
