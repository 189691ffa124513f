"""Which unlabelled messages to label for a certificate, and what their labels certify, round after round.

The error among the accepted depends on no message below the threshold. So labels are drawn only from above a floor,
where they are a random sample for every threshold that is not below it. Each bounded intent is a stratum with its own
floor and size, and all other labels together are one more.

The floors, the thresholds to test, and the size and the risk of every round are fixed before any label is seen, from
messages that are never drawn. Each round tests all the labels so far, and the rounds' risks add up to the whole.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np

from calibrant.arrays import Booleans, Floats, Integers
from calibrant.calibration.accepting import Scores, just_below
from calibrant.calibration.bound import Risk, passes
from calibrant.calibration.rules import LabelledEvidence, in_tens, limits_of, with_accepting, with_counts
from calibrant.certificate import ANY_ANSWER, NO_ANSWER, Certificate, Evidence, IntentBound

BELOW_FLOOR = -1
# The first round's part of the risk, and each later round's part of what is left.
_FIRST_RISK, _LATER_RISK = 0.8, 2 / 3
# The floor is where the confidences foretell this multiple of the bound. It keeps at least a share of a stratum, since
# a calibrator may be too modest.
_ERROR_AT_FLOOR, _LEAST_SHARE = 1.2, 0.1
# A first round is the smallest of these that should accept this part of what endless labels would.
_SIZES, _ENOUGH = (50, 100, 150, 200, 300, 400, 500, 650, 800, 1000, 1500, 2000), 0.8
# The search divides its risk between several starts, so a forecast counts on this part of it.
_RISK_AT_HAND = 0.5
_SHARES_FORECAST = np.linspace(1, 0.05, 39)
_MOST_ROUNDS_AHEAD = 3


@dataclass(frozen=True)
class Messages:
    """Messages in the order of their draw, as an export sees them."""

    confidence: Floats
    unreadable: Booleans
    # The column of the classifier's label.
    predicted: Integers
    # Equal for messages that are drawn together. Without groups, each message has its own.
    unit: Integers
    # The export has learnt from the message, so a right answer to it shows nothing.
    learnt: Booleans
    # 1 or 0 by its label, and until then the chance that its confidence gives.
    wrong: Floats

    def __len__(self) -> int:
        return len(self.confidence)

    def take(self, rows: Booleans | Integers) -> Self:
        return type(self)(*(column[rows] for column in vars(self).values()))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    @property
    def evidence(self) -> Evidence:
        return Evidence(self.confidence, None, self.unreadable, self.predicted)

    def labelled(self, in_groups: bool) -> LabelledEvidence:
        """A learnt message counts only if it is wrong. That can raise the error, and never lower it."""
        counted = ~self.learnt | (self.wrong == 1)
        evidence, everything = replace(self.evidence, confidence=self.confidence * counted), np.ones(len(self), bool)
        groups = np.unique(self.unit, return_inverse=True)[1] if in_groups else None
        return LabelledEvidence(evidence, self.wrong, everything, ~everything, groups)


class Stratum(NamedTuple):
    """`size` is the number of units that the first round draws from `floor` up."""

    floor: float
    size: int


def risk_of_round(number: int, confidence: float) -> float:
    """Rounds count from 1."""
    later = (1 - _FIRST_RISK) * _LATER_RISK * (1 - _LATER_RISK) ** (number - 2)
    return (1 - confidence) * (_FIRST_RISK if number == 1 else later)


def growth_of_round(number: int) -> int:
    """Its size, in first rounds. It has less of the risk than the one before, so one of equal size would add little."""
    return int(2 ** (number - 1))


@dataclass(frozen=True)
class Aim:
    """All that is fixed before the first label. `strata` has one for each of `asked.intents`, and then the others'."""

    asked: Certificate
    planning: Messages
    in_groups: bool
    strata: tuple[Stratum, ...]

    @classmethod
    def of(cls, asked: Certificate, planning: Messages, in_groups: bool = False, rows: int | None = None) -> Self:
        """The first round has `rows` messages, or else as many as the confidences suggest."""
        scores, stratum_of = planning.evidence.acceptance_score, _strata_of(asked, planning.evidence)
        limits = limits_of(asked, risk_of_round(1, asked.confidence))
        floors = [_floor(scores[stratum_of == at], limit.max_error) for at, limit in enumerate(limits)]
        aim = cls(asked, planning, in_groups, tuple(Stratum(floor, 0) for floor in floors))
        members = aim._members(planning)
        needs = np.array([aim._need(each, limit) for each, limit in zip(members, limits, strict=True)])
        if rows is not None and needs.any():
            needs = _divided(rows, needs)
        sizes = (math.ceil(need / _rows_a_unit(each)) for need, each in zip(needs.tolist(), members, strict=True))
        return replace(aim, strata=tuple(map(Stratum, floors, sizes)))

    def strata_of(self, messages: Messages) -> Integers:
        """Each message's stratum, or BELOW_FLOOR."""
        strata, floors = _strata_of(self.asked, messages.evidence), np.array([each.floor for each in self.strata])
        return np.where(messages.evidence.acceptance_score >= floors[strata], strata, BELOW_FLOOR)

    def draw(self, shuffled: Messages, earlier: Sequence[Messages] = ()) -> tuple[Booleans, bool]:
        """Which of the `shuffled` messages the round after the `earlier` ones takes, and whether they were enough."""
        strata, drawn, is_full = self.strata_of(shuffled), np.zeros(len(shuffled), bool), True
        before = Messages.joined([shuffled.take(drawn), *earlier])
        for at, (stratum, taken) in enumerate(zip(self.strata, self._members(before), strict=True)):
            free = (strata == at) & ~np.isin(shuffled.unit, taken.unit)
            size = stratum.size * growth_of_round(len(earlier) + 1)
            units = list(dict.fromkeys(shuffled.unit[free].tolist()))[:size]
            drawn |= free & np.isin(shuffled.unit, units)
            is_full &= len(units) == size
        return drawn, is_full

    def certificate(self, rounds: Sequence[Messages]) -> Certificate:
        """From each round's labelled messages. Every threshold is the loosest that any round has certified."""
        pooled = list(accumulate(rounds, lambda *both: Messages.joined(both)))
        risks = [risk_of_round(number, self.asked.confidence) for number in range(1, len(rounds) + 1)]
        floor = min(stratum.floor for stratum in self.strata)
        found = [
            with_accepting(self.asked, self._proposing, rows.labelled(self.in_groups), risk, floor=floor)
            for rows, risk in zip(pooled, risks, strict=True)
        ]
        of_rounds = ([*(intent.accept_at for intent in each.intents), each.accept_at] for each in found)
        loosest = [min(filter(None, each), default=None) for each in zip(*of_rounds, strict=True)]
        thresholds = [at and max(at, stratum.floor) for at, stratum in zip(loosest, self.strata, strict=True)]
        lacking = [None if at else self._lacking(rounds, stratum) for stratum, at in enumerate(thresholds)]
        intents = tuple(
            IntentBound(each.label, each.column, each.max_error, accept_at, labels)
            for each, accept_at, labels in zip(self.asked.intents, thresholds, lacking, strict=False)
        )
        accept_at = thresholds[-1]
        certificate = replace(self.asked, certified=accept_at is not None, accept_at=accept_at, intents=intents)
        certificate = replace(certificate, labels_needed=lacking[-1], aimed_from=floor, rounds=len(rounds))
        return with_counts(certificate, pooled[-1].labelled(self.in_groups))

    def forecast(self, rounds: Sequence[Messages], drawn: Messages | None = None) -> list[float]:
        """For each stratum, the share of all messages that it should accept after one more round.

        The errors are those of the labelled `rounds`, or before the first, those that the confidences foretell. The
        round is `drawn`, or else of its full size.
        """
        known = self._members(Messages.joined(rounds or [self.planning]))
        so_far = [len(each) if rounds else 0 for each in known]
        more = self._rows_of_round(len(rounds) + 1) if drawn is None else list(map(len, self._members(drawn)))
        limits = limits_of(self.asked, risk_of_round(len(rounds) + 1, self.asked.confidence))
        return [
            self._reach(rows, size, limit) * len(planned) / len(self.planning)
            for rows, size, limit, planned in zip(
                known, np.add(so_far, more).tolist(), limits, self._members(self.planning), strict=True
            )
        ]

    def rows_of_round(self, number: int) -> int:
        """How many messages it draws. With groups, about how many."""
        return sum(self._rows_of_round(number))

    def _rows_of_round(self, number: int) -> list[int]:
        pairs = zip(self.strata, self._members(self.planning), strict=True)
        return [round(stratum.size * _rows_a_unit(rows)) * growth_of_round(number) for stratum, rows in pairs]

    def _members(self, messages: Messages) -> list[Messages]:
        strata = self.strata_of(messages)
        return [messages.take(strata == at) for at in range(len(self.strata))]

    @cached_property
    def _proposing(self) -> LabelledEvidence:
        """The planning messages above the floors, repeated until the strata have the shares that they are drawn in."""
        members, sizes = self._members(self.planning), self._rows_of_round(1)
        scale = max(len(rows) / size for rows, size in zip(members, sizes, strict=True) if size)
        parts = []
        for rows, size in zip(members, sizes, strict=True):
            copy, row = np.divmod(np.arange(round(size * scale)), max(len(rows), 1))
            # Each copy is of other groups, or the groups would look larger than they are.
            parts.append(replace(rows.take(row), unit=rows.unit[row] + copy))
        return Messages.joined(parts).labelled(self.in_groups)

    def _need(self, members: Messages, limit: Risk) -> int:
        if not len(members):
            return 0
        best = self._reach(members, 100 * _SIZES[-1], limit)
        return next((size for size in _SIZES if self._reach(members, size, limit) >= _ENOUGH * best > 0), _SIZES[-1])

    def _reach(self, members: Messages, size: int, limit: Risk) -> float:
        """The share of a stratum that so many labels should certify, if they err as these `members` do."""
        scores, level = members.labelled(self.in_groups).scores(None), _RISK_AT_HAND * (1 - limit.confidence)
        for threshold in _thresholds(scores):
            if passes(scores.expected(threshold, limit.max_error, size, 0), limit, level):
                return float((members.confidence >= threshold).mean())
        return 0.0

    def _lacking(self, rounds: Sequence[Messages], stratum: int) -> int | None:
        """The messages of the further rounds that should certify a stratum. None if no few rounds will."""
        rows, size, total = self._members(Messages.joined(rounds))[stratum], 0, 0
        for number in range(len(rounds) + 1, len(rounds) + 1 + _MOST_ROUNDS_AHEAD):
            size, total = size + self._rows_of_round(number)[stratum], total + self.rows_of_round(number)
            limit = limits_of(self.asked, risk_of_round(number, self.asked.confidence))[stratum]
            if self._reach(rows, len(rows) + size, limit):
                return in_tens(total)
        return None


def _strata_of(asked: Certificate, evidence: Evidence) -> Integers:
    strata = np.full(len(evidence.confidence), len(asked.intents))
    for at, intent in enumerate(asked.intents):
        strata[evidence.answered_with(intent)] = at
    return strata


def _divided(rows: int, needs: Integers) -> Integers:
    """By need. But nothing is certified unless the last stratum is, so no needy intent may take its half."""
    others = max(math.ceil(rows * needs[-1] / needs.sum()), min(needs[-1], rows // 2))
    intents = needs[:-1].cumsum() * (rows - others) // max(needs[:-1].sum(), 1)
    return np.asarray(np.diff(np.r_[0, intents, rows]))


def _floor(scores: Floats, max_error: float) -> float:
    """A stratum that the planning messages lack gets a floor that no confidence reaches."""
    if not len(falling := -np.sort(-scores[scores > 0])):
        return NO_ANSWER
    errors = np.cumsum(1 - falling) / np.arange(1, len(falling) + 1)
    kept = max(int((errors <= _ERROR_AT_FLOOR * max_error).sum()), math.ceil(_LEAST_SHARE * len(falling)))
    return max(just_below(float(falling[kept - 1])), ANY_ANSWER)


def _thresholds(scores: Scores) -> list[float]:
    """From loose to strict."""
    values = scores.values[scores.values > 0]
    return np.unique(np.quantile(values, 1 - _SHARES_FORECAST, method="lower")).tolist() if len(values) else []


def _rows_a_unit(messages: Messages) -> float:
    return len(messages) / len(np.unique(messages.unit)) if len(messages) else 1.0
