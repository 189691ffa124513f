"""Whether a new classifier is worse than an old one. `check`, the nightly gate and `thresholds` all ask it here.

Two figures decide: the accuracy in scope, and the share of traffic that is answered rightly at the same error.
Brier scores and calibration errors do not, since a classifier that is predictably wrong has good ones.
"""

from dataclasses import dataclass

import numpy as np

from calibrant.arrays import Booleans, Floats
from calibrant.calibration.contenders import Answers, Contender, Meeting, meet
from calibrant.calibration.figures import Scoring
from calibrant.calibrators._maths import traffic_weights
from calibrant.metrics._bootstrap import Statistic, interval, mean_of, resample

# Without a stated error, one of these is taken that the better side reaches only by leaving some traffic out.
_ERRORS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4)
_FEWEST_ERRORS_ALLOWED = 10
# Chance moves the answered share several times as far as the accuracy. A loss whose interval reaches 0 must be so many
# margins to be doubted.
_MARGINS_TO_DOUBT = {"accuracy": 1, "answered": 10}
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Change:
    """One figure of both classifiers. `low` to `high` is the 95% interval of `worse_by`."""

    metric: str
    n: int
    old: float
    new: float
    worse_by: float
    low: float
    high: float
    # "worse", "unsettled", "within the margin", "tie" or "better".
    verdict: str
    # Whether both were scored on the same rows.
    paired: bool = True
    # For `answered`: the share of the answers that may be wrong.
    max_error: float | None = None

    @property
    def title(self) -> str:
        return (
            self.metric if self.max_error is None else f"the share answered rightly at {100 * self.max_error:g}% errors"
        )


def changes(
    old: Contender, new: Contender, scoring: Scoring, margin: float, max_error: float | None = None
) -> tuple[list[Change], Meeting]:
    """The two figures, and the answers that gave them. Raises InputError if the two cannot be compared.

    Without `scoring.oos_rate`, traffic has the share out of scope that the new side's rows have.
    """
    meeting = meet(old, new)
    rate = float(1 - meeting.new.inside.mean()) if scoring.oos_rate is None else scoring.oos_rate
    rate = 0.0 if meeting.old.inside.all() or meeting.new.inside.all() else rate
    was, now = sides = _Traffic.of(meeting.old, rate), _Traffic.of(meeting.new, rate)
    level = max_error or new.max_error or old.max_error or _telling_error(was, now)
    accuracy = [side.accuracy(scoring.resamples) for side in sides]
    answered = [side.answered(level, scoring.resamples) for side in sides]
    found = [
        _change("accuracy", now.in_scope, accuracy, margin, meeting.paired),
        _change("answered", len(now.weights), answered, margin, meeting.paired, level),
    ]
    return found, meeting


@dataclass(frozen=True)
class _Traffic:
    """Answers with the in-scope rows first, weighted to a share out of scope."""

    answers: Answers
    in_scope: int
    weights: Floats

    @classmethod
    def of(cls, answers: Answers, oos_rate: float) -> "_Traffic":
        inside, outside = np.flatnonzero(answers.inside), np.flatnonzero(~answers.inside & (oos_rate > 0))
        weights = traffic_weights(len(inside), len(outside), oos_rate) if oos_rate else np.ones(len(inside))
        return cls(answers.take(np.r_[inside, outside]), len(inside), weights)

    def accuracy(self, resamples: int) -> tuple[float, Floats]:
        right = self.answers.right[: self.in_scope].astype(float)
        return self._resampled(mean_of(right), resamples)

    def answered(self, max_error: float, resamples: int) -> tuple[float, Floats]:
        return self._resampled(answered_share(self.answers.confidence, ~self.answers.right, max_error), resamples)

    def _resampled(self, statistic: Statistic, resamples: int) -> tuple[float, Floats]:
        """A statistic of the first rows. One user's messages are drawn together, as the sample drew them."""
        weights = self.weights[: statistic.rows]
        if self.answers.groups is None:
            strata = [size for size in (self.in_scope, statistic.rows - self.in_scope) if size]
            return resample([statistic], strata, weights, resamples)[0]
        groups, group_of = np.unique(self.answers.groups[: statistic.rows], return_inverse=True)
        of_groups = Statistic(len(groups), lambda drawn: statistic.of(drawn[group_of] * weights[:, None]))
        return resample([of_groups], [len(groups)], np.ones(len(groups)), resamples)[0]


def answered_share(confidence: Floats, wrong: Booleans, max_error: float) -> Statistic:
    """The most that any threshold answers rightly, while at most `max_error` of its answers are wrong. It is hindsight.

    If wrong answers counted too, a classifier that refuses what is out of scope would lose to one that does not.
    """
    order = np.argsort(-confidence, kind="stable")[: np.count_nonzero(confidence > 0)]
    # No threshold parts rows of equal confidence.
    ends = np.flatnonzero(np.diff(confidence[order], append=-1.0))

    def of(weights: Floats) -> Floats:
        accepted, errors = (each.cumsum(0)[ends] for each in (weights[order], weights[order] * wrong[order, None]))
        within = np.where(errors <= (max_error + _ROUNDING) * accepted, accepted - errors, 0.0)
        return np.asarray(within.max(0, initial=0.0) / weights.sum(0))

    return Statistic(len(confidence), of)


def _telling_error(*sides: _Traffic) -> float:
    """At most half of the errors that the better side makes by answering everything, if the rows can measure that."""
    fewest = min(float(np.average(~side.answers.right, weights=side.weights)) for side in sides)
    rows = min(len(side.weights) for side in sides)
    measurable = [level for level in _ERRORS if level * rows >= _FEWEST_ERRORS_ALLOWED] or [_ERRORS[-1]]
    return max((level for level in measurable if level <= fewest / 2), default=measurable[0])


def _change(
    metric: str, n: int, sides: list[tuple[float, Floats]], margin: float, paired: bool, max_error: float | None = None
) -> Change:
    (old, old_draws), (new, new_draws) = sides
    # Sets of one size share their resamples, which must not be matched up unless the rows are.
    low, high = interval((old_draws if paired else np.roll(old_draws, 1)) - new_draws)
    verdict = _verdict(old - new, low, high, margin + _ROUNDING, _MARGINS_TO_DOUBT[metric])
    return Change(metric, n, old, new, old - new, low, high, verdict, paired, max_error)


def _verdict(loss: float, low: float, high: float, margin: float, margins_to_doubt: int) -> str:
    if low > margin:
        return "worse"
    if low > _ROUNDING:
        return "unsettled" if loss > margin else "within the margin"
    if high < -_ROUNDING:
        return "better"
    return "unsettled" if loss > margins_to_doubt * margin else "tie"
