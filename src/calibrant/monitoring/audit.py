"""What audit labels say of the answers that were served, in one window and pooled over many."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from scipy.optimize import brentq
from scipy.special import betaln, xlog1py, xlogy

from calibrant.data.labels import match_label
from calibrant.deploy.runtime.predictor import Predictor
from calibrant.errors import InputError
from calibrant.files.table_file import Say
from calibrant.monitoring.estimate import Interval
from calibrant.monitoring.logs import Logs, key_name, key_number
from calibrant.monitoring.sheets import FilledRow, read_audit
from calibrant.monitoring.times import NO_TIME
from calibrant.text import same_text

_RISK = 0.05
# The beta distribution over which the likelihood is mixed. Any is valid, and this is tightest for errors near 10%.
_PRIOR = (1.0, 9.0)
# An audit may have so many rows that the logs lack, as when a spreadsheet has spoilt them.
_MOST_STRAYS = 0.05


class Outcome(NamedTuple):
    """A labelled message. `is_out_of_scope` is None if it was served by an export whose labels are not known."""

    export_id: str
    row_key: str
    time: int
    is_accepted: bool
    is_right: bool
    is_out_of_scope: bool | None


@dataclass(frozen=True)
class AuditFigures:
    """Figures from labelled rows of random samples."""

    labelled: int
    oos_rate: Interval | None
    accuracy: Interval
    accepted_error: Interval | None

    @classmethod
    def of(cls, outcomes: Sequence[Outcome]) -> Self | None:
        if not (rows := len(outcomes)):
            return None
        outside = [each.is_out_of_scope for each in outcomes if each.is_out_of_scope is not None]
        wrong = [not each.is_right for each in outcomes if each.is_accepted]
        return cls(
            rows,
            Interval.counted(sum(outside), len(outside)) if outside else None,
            Interval.counted(sum(each.is_right for each in outcomes), rows),
            confidence_sequence(sum(wrong), len(wrong)) if wrong else None,
        )


def confidence_sequence(hits: int, rows: int) -> Interval:
    """An interval that holds the true share at every number of rows at once, so that one may look after each label.

    It is Robbins's: the shares whose likelihood is at least `_RISK` times the mixture of all likelihoods. Their ratio
    is a martingale, so by Ville's inequality the true share ever falls out with a chance of at most `_RISK`.
    """
    least = np.log(_RISK) + betaln(_PRIOR[0] + hits, _PRIOR[1] + rows - hits) - betaln(*_PRIOR)

    def room(share: float) -> float:
        return float(xlogy(hits, share) + xlog1py(rows - hits, -share) - least)

    def end(towards: float) -> float:
        return round(towards) if room(towards) >= 0 else float(brentq(room, hits / rows, towards))

    return Interval(hits / rows, float(end(1e-12)), float(end(1 - 1e-12)))


def read_outcomes(path: Path, logs: Logs, predictor: Predictor, known: Collection[str], say: Say) -> list[Outcome]:
    """Joins labelled audits to what the logs say was served. Raises InputError for an audit of other logs.

    `known` are the keys of rows that an earlier pass joined, whose lines may have been rotated away since.
    """
    rows = read_audit(path, predictor, say)
    if not rows:
        say(f"{path} has no labelled row of a random sample, so nothing was measured.")
        return []
    keys = _keys_of(rows, logs)
    entries = {int(entry["key"]): entry for entry in logs.with_keys(list(filter(None, keys)))}
    earliest = min(time for quarters in logs.quarters.values() for time in quarters)
    lost = [row for row, key in zip(rows, keys, strict=True) if key not in entries and row.key not in known]
    strays = [row for row in lost if not NO_TIME < row.time < earliest]
    if len(lost) == len(rows) or len(strays) > _MOST_STRAYS * len(rows):
        raise InputError(
            f"{len(lost):,} of the {len(rows):,} labelled rows are not in these logs, such as {lost[0].place}; "
            "give --labels with the logs, and the export, that the audit was drawn from"
        )
    if lost:
        say(
            f"warning: {len(lost):,} labelled row(s) are not in these logs, such as {lost[0].place}, and were left out."
        )
    # Notes go to Prefect, so they quote no cell.
    outcomes, unknown_labels = [], dict[str, str]()
    for row, key in zip(rows, keys, strict=True):
        if key in entries:
            entry = entries[key]
            export, answered = (logs.names.get(int(entry[name]), "") for name in ("export", "label"))
            classes = predictor.answerer.classes if export == predictor.id else [answered]
            number = match_label(row.label, classes) if row.label else None
            outside = number is None if row.label and export == predictor.id else None
            if outside:
                unknown_labels.setdefault(row.label, row.place)
            is_right = bool(number is not None and classes[number] == answered and entry["confidence"] > 0)
            accepted = bool(entry["accepted"] and entry["decided"])
            outcomes.append(Outcome(export, row.key or key_name(key), int(entry["time"]), accepted, is_right, outside))
    if unknown_labels:
        places = "; ".join(list(unknown_labels.values())[:8])
        say(f"{len(unknown_labels)} label(s) that the classifier lacks count as out of scope, as in {places}.")
    return outcomes


def _keys_of(rows: Sequence[FilledRow], logs: Logs) -> list[int]:
    """Each row's message, or 0. One whose key is not in the logs, as after they were sorted, goes by text and time."""
    keys = [key_number(row.key or "") for row in rows]
    present = set(logs.with_keys(keys)["key"].tolist())
    # A key vouches for its logs better than a text alone does.
    sought = {
        number: (same_text(*row.example), row.time)
        for number, row in enumerate(rows)
        if keys[number] not in present and (row.time != NO_TIME or not row.key)
    }
    free, wanted = defaultdict[tuple[str, int], list[int]](list), set(sought.values())
    for message in logs.each() if wanted else ():
        text = same_text(*message.answer.example)
        for each in wanted & {(text, message.time), (text, NO_TIME)}:
            free[each] += {key_number(message.key)} - present
    # Keys are hashes, so their order prefers no window.
    for found in free.values():
        found.sort()
    for number, each in sought.items():
        keys[number] = free[each].pop() if free[each] else 0
    return keys
