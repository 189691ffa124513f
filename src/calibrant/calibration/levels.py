"""The table of errors to pick from. Its lines divide one risk, so all hold at once and any may be picked after looking.

The proposing rows choose the lines and divide the risk. They are independent of the rows that certify, so it is free.
A line that is out of reach, or that passes with ease, gets little risk, and most goes where it buys the most traffic.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from calibrant.calibration.accepting import Forecast, Scores
from calibrant.calibration.bound import Risk
from calibrant.calibration.rules import LabelledEvidence, with_accepting
from calibrant.certificate import Certificate

# Every table has these. Where the traffic accepted leaps between two, one of the finer ones shows how early.
ERROR_LEVELS = (0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4)
_FINER_LEVELS, _MOST_FINER = (0.03, 0.04, 0.06, 0.07, 0.08, 0.12, 0.25), 2
# As a share of all traffic, and the part of a leap that a finer level must have made.
_MUCH_MORE, _MOST_OF_LEAP = 0.15, 0.6
_PARTS_OF_RISK = 50


def table_of(
    asked: Certificate,
    proposing: LabelledEvidence,
    certifying: LabelledEvidence,
    *,
    oos_rate: float | None = None,
    shares: tuple[float, float] = (1.0, 1.0),
) -> Iterator[Certificate]:
    """What `with_accepting` gives for each line, from strict to loose. All hold together with `asked.confidence`."""
    stricter = None
    sizes, whole = certifying.scores(oos_rate).sizes, 1 - asked.confidence
    for level, risk in risks_of_levels(proposing.scores(oos_rate), sizes, oos_rate or 0.0, whole).items():
        line = replace(asked, max_error=level, picked=True)
        line = with_accepting(line, proposing, certifying, risk, oos_rate=oos_rate, shares=shares)
        # What keeps a stricter bound keeps this one too.
        if stricter and _accepted(stricter, proposing) > _accepted(line, proposing):
            line = replace(stricter, max_error=level)
        yield (stricter := line)


def may_be_line(max_error: float) -> bool:
    return round(max_error, 6) in (*ERROR_LEVELS, *_FINER_LEVELS)


def risks_of_levels(proposing: Scores, sizes: tuple[int, int], oos_rate: float, whole: float) -> dict[float, float]:
    """Each line's error and its risk, for certifying rows of these `sizes`. The risks add up to the `whole`."""
    smoothed, usual = proposing.smoothed(), whole / len(ERROR_LEVELS)
    forecasts = {
        level: Forecast.of(smoothed, sizes, Risk(level, oos_rate, 1 - usual), step=8)
        for level in (*ERROR_LEVELS, *_FINER_LEVELS)
    }
    levels = sorted([*ERROR_LEVELS, *_finer_levels({level: each.accepted(usual) for level, each in forecasts.items()})])
    part = whole / _PARTS_OF_RISK
    # By line and by number of parts, from 1.
    accepted = np.array([[forecasts[level].accepted(part * n) for n in range(1, _PARTS_OF_RISK)] for level in levels])
    gains, parts = np.diff(accepted), np.ones(len(levels), int)
    for _ in range(_PARTS_OF_RISK - len(levels)):
        parts[gains[np.arange(len(levels)), parts - 1].argmax()] += 1
    return dict(zip(levels, (part * parts).tolist(), strict=True))


def next_useful(certificate: Certificate, table: Iterable[Certificate]) -> Certificate | None:
    """The strictest of the looser lines that accepts much more, or that accepts anything if `certificate` does not."""
    least = (certificate.test_accepted or 0) + _MUCH_MORE if certificate.certified else 0.0
    if least > 1:
        return None
    looser = (line for line in table if line.certified and (line.max_error or 0) > (certificate.max_error or 0))
    return next((line for line in looser if (line.test_accepted or 0) >= least), None)


def _finer_levels(accepted: dict[float, float]) -> list[float]:
    leaps = {}
    for low, high in pairwise(ERROR_LEVELS):
        enough = accepted[low] + max(_MUCH_MORE, _MOST_OF_LEAP * (accepted[high] - accepted[low]))
        if early := [level for level in _FINER_LEVELS if low < level < high and accepted[level] >= enough]:
            leaps[early[0]] = accepted[early[0]] - accepted[low]
    return sorted(leaps, key=leaps.__getitem__)[-_MOST_FINER:]


def _accepted(line: Certificate, rows: LabelledEvidence) -> int:
    return int((line.decide(rows.evidence) == "accept").sum())
