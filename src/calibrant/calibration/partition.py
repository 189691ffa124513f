"""Which validation rows fit and choose, and which certify.

Curated rows are divided by text, and each text certifies once. In a sample of traffic every row is a draw, so it is
divided by row: a frequent text is on both sides, and certifies as often as it was sent. A sample that was drawn by
user or conversation is divided by those groups.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import regex

from calibrant.arrays import Booleans, Integers
from calibrant.calibrators._base import Sample
from calibrant.hashing import seed_of
from calibrant.outputs.source import OutputSource, Role, RowSet
from calibrant.signals import Signal
from calibrant.text import same_text

# The shares of distinct curated texts that fit beside a certificate. The rest certify, which needs more rows.
FIT_SHARE, OOS_FIT_SHARE = 1 / 3, 1 / 4
# A traffic sample is all that the calibrator can learn from, so more of it fits.
TRAFFIC_FIT_SHARE = 1 / 2
# Beyond these, a fit on traffic and a choice gain little, and take long.
_MOST_TRAFFIC_TO_FIT, _MOST_TEXTS_TO_CHOOSE = 4000, 1000


@dataclass(frozen=True)
class Partition:
    """Masks over the validation rows: a source's FIT and CERTIFY sets, one after another."""

    source: OutputSource
    labels: Integers
    # Rows that fit the calibrator when no certificate is wanted.
    usable: Booleans
    # Rows that fit the calibrator when a certificate is wanted. The method is always chosen on these.
    fitting: Booleans
    # Rows that test the thresholds. They inform no fit, memory or choice.
    certifying: Booleans
    # Traffic whose label was left blank. It fits nothing, and is wrong wherever it is accepted.
    unlabelled: Booleans
    # Rows whose text is also a training text.
    trained_on: Booleans
    # Each text's place in a seeded shuffle of the in-scope or the out-of-scope texts. Repeats share it, and so a fold.
    draw_rank: Integers

    @classmethod
    def of(cls, source: OutputSource) -> "Partition":
        sets, sampling = source.having(Role.FIT, Role.CERTIFY), source.sampling
        labels = np.concatenate([rows.labels for rows in sets])
        may_fit = np.concatenate([np.full(len(rows.labels), rows.role is Role.FIT) for rows in sets])
        identities, trained_on = _identities(sets, _known(source, sets)), _trained_on(source, sets)

        # A sample's order comes from its texts, so that the order of its file changes nothing.
        hashes = np.array([seed_of("traffic", each) for each in identities] if sampling.is_traffic else [])
        order = np.argsort(hashes, kind="stable") if sampling.is_traffic else _draw_order(sets)
        first_row_of: dict[object, int] = {}
        for row in order[np.argsort(~may_fit[order], kind="stable")].tolist():
            first_row_of.setdefault(identities[row], row)
        # For each row, the first with its text. And those first rows, in the order of the draw.
        first_row, distinct = np.array([first_row_of[each] for each in identities]), np.array([*first_row_of.values()])
        rank, fits = np.zeros(len(labels), np.int64), np.zeros(len(labels), bool)
        for inside, share in ((True, FIT_SHARE), (False, OOS_FIT_SHARE)):
            members = distinct[(labels[distinct] >= 0) == inside]
            rank[members] = np.arange(len(members))
            fits[members[: len(members) if sampling.is_divided else math.ceil(share * len(members))]] = True

        if sampling.is_traffic:
            groups = group_numbers([(rows, np.ones(len(rows.labels), bool)) for rows in sets])
            certifying = _drawn_to_certify(hashes, order, groups)
            usable = may_fit & np.isin(first_row, distinct[:_MOST_TRAFFIC_TO_FIT])
            # A sample's only CERTIFY set is that of the rows with a blank label.
            fitting, unlabelled = may_fit & ~certifying, ~may_fit
        else:
            usable, unlabelled = may_fit, np.zeros(len(labels), bool)
            fitting = (fits & may_fit)[first_row] & may_fit
            certifying = ~fitting[first_row] & ~trained_on & (first_row == np.arange(len(labels)))
        return cls(source, labels, usable, fitting, certifying, unlabelled, trained_on, rank[first_row])

    def to_fit(self, with_certificate: bool) -> Booleans:
        return self.fitting if with_certificate else self.usable

    @property
    def choosing(self) -> Booleans:
        return self.fitting & (self.draw_rank < _MOST_TEXTS_TO_CHOOSE)

    @property
    def proposing(self) -> Booleans:
        """The rows from which the thresholds to test are taken."""
        return self.fitting | (self.unlabelled & ~self.certifying)

    def folds(self, rows: Booleans, count: int) -> list[Booleans]:
        """`rows` in up to `count` parts, each with its share of the out-of-scope texts."""
        return [fold for number in range(count) if (fold := rows & (self.draw_rank % count == number)).any()]

    def by_set(self, rows: Booleans) -> list[tuple[RowSet, Booleans]]:
        """The sets that have some of these rows, each with its own mask. The first set is always among them."""
        sets = self.source.having(Role.FIT, Role.CERTIFY)
        masks = np.split(rows, np.cumsum([len(each.labels) for each in sets])[:-1])
        return [(each, mask) for each, mask in zip(sets, masks, strict=True) if mask.any() or each is sets[0]]

    def sample(self, rows: Booleans, signals: Sequence[Signal]) -> Sample:
        """The outputs of these rows. A set that has none of them is not read."""
        return Sample.of(*(self.source.sample(each, signals).where(mask) for each, mask in self.by_set(rows)))


def group_numbers(parts: Sequence[tuple[RowSet, Booleans]]) -> Integers | None:
    """For the masked rows of these sets, their groups, numbered from 0. None if they were drawn one by one."""
    groups = [rows.groups[mask] for rows, mask in parts if rows.groups is not None]
    return np.unique(np.concatenate(groups), return_inverse=True)[1] if groups else None


def _drawn_to_certify(hashes: Integers, order: Integers, groups: Integers | None) -> Booleans:
    """A plain random draw of rows or groups, whatever their texts and labels. The file's order does not change it."""
    units = np.argsort(order) if groups is None else groups
    shuffled = np.random.default_rng(seed_of(hashes[order].tolist())).permutation(units.max() + 1)
    within_limit = int(np.searchsorted(np.cumsum(np.bincount(units)[shuffled]), _MOST_TRAFFIC_TO_FIT)) + 1
    return np.isin(units, shuffled[min(math.ceil(TRAFFIC_FIT_SHARE * len(shuffled)), within_limit) :])


def _draw_order(sets: Sequence[RowSet]) -> Integers:
    starts = np.cumsum([0, *(len(rows.labels) for rows in sets)])
    orders = (np.arange(len(rows.labels)) if rows.draw_order is None else rows.draw_order for rows in sets)
    return np.concatenate([start + order for start, order in zip(starts, orders, strict=False)])


def _known(source: OutputSource, sets: Sequence[RowSet]) -> frozenset[str]:
    """The columns of the validation rows. They may have texts though the test rows, and so the source, lack them."""
    return source.columns | {"texts"} if sets[0].has_texts else source.columns - {"texts"}


def _trained_on(source: OutputSource, sets: Sequence[RowSet]) -> Booleans:
    """A false match only costs a curated row its place, so this is looser than a repeat: punctuation is ignored."""
    shared, train = _known(source, sets) & source.train_columns, source.having(Role.TRAIN)
    if not shared & {"texts", "embeddings"} and "logits" in shared:
        taught, own = _vectors(train, "logits"), _vectors(sets, "logits")
        # Rounded outputs are equal by chance.
        taught = taught if len(set(taught)) > len(taught) / 2 else []
    else:
        taught, own = (list(map(_without_punctuation, _identities(each, shared))) for each in (train, sets))
    known = set(taught)
    return np.array([identity in known for identity in own], bool)


def _without_punctuation(identity: object) -> object:
    return (regex.sub(r"[\p{P}\s]", "", identity) or identity) if isinstance(identity, str) else identity


def _vectors(sets: Sequence[RowSet], column: str) -> list[object]:
    return [vector.tobytes() for rows in sets for vector in np.asarray(rows.read(column), np.float32)]


def _identities(sets: Sequence[RowSet], columns: Collection[str]) -> list[object]:
    """For each row, a value that is equal for repeats of its text. Without texts, equal embeddings tell."""
    if "texts" in columns:
        return [same_text(text) for rows in sets for text in rows.read("texts")]
    if "embeddings" in columns:
        return _vectors(sets, "embeddings")
    return [(rows.name, row) for rows in sets for row in range(len(rows.labels))]
