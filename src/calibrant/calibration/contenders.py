"""Two classifiers' answers to the same rows, on which neither was trained or fitted."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from calibrant.arrays import Booleans, Floats, Integers
from calibrant.calibration.calibrate import Calibration
from calibrant.calibration.partition import group_numbers
from calibrant.data.labels import match_label
from calibrant.errors import InputError
from calibrant.outputs.source import OUT_OF_SCOPE_SET, TEST, OutputSource, Role, RowSet
from calibrant.text import same_text

# The label of a row that is out of scope, and the answer of a classifier that refuses.
NO_INTENT = ""
# Of the smaller side's texts, for two sides that cannot answer each other's rows.
_LEAST_SHARED = 0.5
_FEWEST_ROWS_LEFT = 20
_MOST_LISTED = 5

Names = NDArray[np.object_]
# For each of some texts, whether it is among certain rows.
TextTest = Callable[[Sequence[str]], Booleans]
# The columns that a classifier answers the chosen rows of a set with, and its confidences.
Answering = Callable[[RowSet, Booleans], tuple[Integers, Floats]]


@dataclass(frozen=True)
class Answers:
    """For each row its true intent, the classifier's, and its confidence. A confidence of 0 is never accepted."""

    truth: Names
    said: Names
    confidence: Floats
    # For a sample that was drawn by user or conversation.
    groups: Integers | None = None

    def __len__(self) -> int:
        return len(self.truth)

    @property
    def inside(self) -> Booleans:
        return np.asarray(self.truth != NO_INTENT)

    @property
    def right(self) -> Booleans:
        return np.asarray((self.said == self.truth) & self.inside)

    def take(self, rows: Integers | Booleans) -> "Answers":
        groups = None if self.groups is None else self.groups[rows]
        return Answers(self.truth[rows], self.said[rows], self.confidence[rows], groups)


def _no_text(texts: Sequence[str]) -> Booleans:
    return np.zeros(len(texts), bool)


@dataclass(frozen=True)
class Contender:
    """One side of a comparison: a classifier under its calibrator."""

    name: str
    # The intent of each of its columns.
    columns: tuple[str, ...]
    # What it was certified for, if anything.
    max_error: float | None = None
    # None for an export, which has no test rows.
    calibration: Calibration | None = None
    trained_on: TextTest = _no_text
    fitted_on: TextTest = _no_text
    # Its way to answer another side's rows. It raises InputError, with the remedy, if it has none.
    answering: Callable[[OutputSource], Answering] | None = None
    notes: Sequence[str] = ()
    # Whether its own sample of traffic is scored by fits on half of it.
    by_halves: bool = False

    @classmethod
    def of(cls, name: str, calibration: Calibration, **more: Any) -> Self:
        """Raises InputError for a method that only ranks."""
        _, source = calibration.calibrator, calibration.source
        trained = [text for rows in source.having(Role.TRAIN) if rows.has_texts for text in rows.read("texts")]
        seen = _among(list(map(same_text, trained))), _among(calibration.fitted_texts)
        columns = intents_of(source.classes.names, source.classes.refusals)
        return cls(name, columns, calibration.spec.max_error, calibration, *seen, **more)

    @property
    def intents(self) -> set[str]:
        return set(self.columns) - {NO_INTENT}

    @property
    def test_sets(self) -> list[RowSet]:
        named = map(self.calibration.source.named, (TEST, OUT_OF_SCOPE_SET)) if self.calibration else ()
        return [rows for rows in named if rows]

    @property
    def texts(self) -> list[str] | None:
        """Of its test rows. None if they were not saved."""
        sets = self.test_sets
        return [text for rows in sets for text in rows.read("texts")] if all(rows.has_texts for rows in sets) else None

    def own_answers(self) -> Answers:
        """To its test rows. On a sample of traffic, each row's confidence is from a fit without its text."""
        if self.calibration is None:
            return Answers(self.named([]), self.named([]), np.empty(0))
        source, sets = self.calibration.source, self.test_sets
        is_halved = self.by_halves and source.sampling.is_traffic
        scored = self.calibration.scored_by_halves if is_halved else self.calibration.scored
        labels, said, confidence = (
            np.concatenate([getattr(scored[rows.name], column) for rows in sets])
            for column in ("labels", "predicted", "traffic_confidence")
        )
        unreadable = np.concatenate([source.unreadable(rows) for rows in sets])
        groups = group_numbers([(rows, np.ones(len(rows.labels), bool)) for rows in sets])
        return Answers(self.named(labels), self.named(said), np.where(unreadable, 0.0, confidence), groups)

    def named(self, columns: Integers | Sequence[int]) -> Names:
        return np.array([*self.columns, NO_INTENT], object)[np.asarray(columns, np.int64)]


def intents_of(names: Sequence[str], refusals: Sequence[int]) -> tuple[str, ...]:
    return tuple(NO_INTENT if column in refusals else name for column, name in enumerate(names))


def _among(known: Sequence[str]) -> TextTest:
    distinct = set(known)
    return lambda texts: np.array([same_text(text) in distinct for text in texts], bool)


@dataclass(frozen=True)
class Meeting:
    """Both sides' answers. If `paired`, they are to the same rows in the same order."""

    old: Answers
    new: Answers
    paired: bool
    notes: Sequence[str] = ()
    # Empty unless one side has an intent that the other lacks.
    about_intents: Sequence[str] = ()


def meet(old: Contender, new: Contender) -> Meeting:
    """Raises InputError if no rows are left on which both can be judged."""
    old = replace(old, columns=tuple(_as_spelt_by(new.columns, name) for name in old.columns))
    if not (old.calibration and new.calibration) and old.intents.isdisjoint(new.intents):
        raise InputError(f"{old.name} and {new.name} have no label in common; check two models of the same task")
    # A certified calibrator has learnt from half of its sample, so its rival must not learn from more.
    exports = [side for side in (old, new) if side.calibration is None]
    if all(side.max_error is not None for side in exports or (old, new)):
        old, new = replace(old, by_halves=True), replace(new, by_halves=True)
    meeting = _on_same_rows(old, new) or _each_on_its_own(old, new)
    was, old_notes = _excused(meeting.old, old.intents - new.intents, "old")
    now, new_notes = _excused(meeting.new, new.intents - old.intents, "new")
    about_intents = [*new_notes, *old_notes, *_on_shared_intents(old.intents & new.intents, meeting)]
    return Meeting(was, now, meeting.paired, [*old.notes, *new.notes, *meeting.notes], about_intents)


def _as_spelt_by(columns: Sequence[str], name: str) -> str:
    return name if not name or (found := match_label(name, columns)) is None else columns[found]


class _Visit(NamedTuple):
    """A guest's answers to the test rows of a host."""

    answers: Answers
    # The rows that it has answered, and those of them that are among its own test rows.
    answered: Booleans
    its_own: Booleans


def _on_same_rows(old: Contender, new: Contender) -> Meeting | None:
    """The new side's rows if the old can answer them, or else the reverse, or else those that they share."""
    places = cache(lambda at_new: _places(new, old) if at_new else _places(old, new))
    reasons = []
    for host, guest in ((host, guest) for host, guest in ((new, old), (old, new)) if host.calibration):
        try:
            return _judged(old, new, host, _visit(host, guest, places(host is new)))
        except _CannotAnswerError as error:
            reasons.append(str(error))
    if not (old.calibration and new.calibration):
        raise InputError(reasons[0])
    old_texts, new_texts = ({*map(same_text, side.texts or ())} for side in (old, new))
    if not (shared := len(old_texts & new_texts)) or shared < _LEAST_SHARED * min(len(old_texts), len(new_texts)):
        return None
    its_own = places(True) >= 0
    return _judged(old, new, new, _Visit(old.own_answers().take(places(True)), its_own, its_own))


class _CannotAnswerError(Exception):
    pass


def _places(host: Contender, guest: Contender) -> Integers:
    """Where each of the host's test rows is among the guest's, or -1. The repeats of a text are matched in order."""
    texts, others = host.texts, guest.texts
    if texts is None or others is None:
        mine, theirs = host.own_answers().truth, guest.own_answers().truth
        return np.arange(len(mine)) if np.array_equal(mine, theirs) else np.full(len(mine), -1)
    rows_of, seen, places = defaultdict(list), Counter[str](), []
    for row, text in enumerate(map(same_text, others)):
        rows_of[text].append(row)
    for text in map(same_text, texts):
        rows = rows_of.get(text, [-1])
        places.append(rows[min(seen[text], len(rows) - 1)])
        seen[text] += 1
    return np.array(places, np.int64)


def _visit(host: Contender, guest: Contender, places: Integers) -> _Visit:
    """The guest's model is run only on the rows that are not its own test rows too."""
    assert host.calibration is not None
    own, its_own = guest.own_answers(), places >= 0
    truth, said, confidence = host.own_answers().truth, guest.named([-1] * len(places)), np.zeros(len(places))
    for filled, known in ((truth, own.truth), (said, own.said), (confidence, own.confidence)):
        filled[its_own] = known[places[its_own]]
    if not its_own.all():
        if guest.answering is None or host.texts is None:
            raise _CannotAnswerError(f"the test rows of {host.name} have no texts for a model to read; save them")
        try:
            answer = guest.answering(host.calibration.source)
        except InputError as error:
            raise _CannotAnswerError(str(error)) from error
        masks = np.split(~its_own, np.cumsum([len(rows.labels) for rows in host.test_sets])[:-1])
        parts = [answer(rows, chosen) for rows, chosen in zip(host.test_sets, masks, strict=True) if chosen.any()]
        columns, confidence[~its_own] = map(np.concatenate, zip(*parts, strict=True))
        said[~its_own] = guest.named(columns)
    return _Visit(Answers(truth, said, confidence), np.ones_like(its_own), its_own)


def _judged(old: Contender, new: Contender, host: Contender, visit: _Visit) -> Meeting:
    guest, texts = old if host is new else new, host.texts
    own = host.own_answers()
    visiting = replace(visit.answers, groups=own.groups)
    was, now = (visiting, own) if host is new else (own, visiting)
    # The new side's labels are the later ones. But an intent that it only renamed is still the old side's answer.
    renamed = was.inside & now.inside & np.array([name not in new.intents for name in was.truth], bool)
    was = replace(was, truth=np.where(renamed, was.truth, now.truth))
    seen = _seen(host, texts, np.ones_like(visit.its_own)) | _seen(guest, texts, visit.its_own)
    keep, left_out = visit.answered & ~seen, int((visit.answered & seen).sum())
    if (keep & now.inside).sum() < (_FEWEST_ROWS_LEFT if left_out else 1):
        raise InputError(
            f"one of the two was trained or fitted on nearly all of the test rows of {host.name}; "
            "compare them on a newly labelled sample"
        )
    notes = [f"{new.name} against {old.name}, on {keep.sum():,} test rows that are new to both."]
    if left_out:
        notes.append(f"{left_out:,} more were left out, as one of the two was trained or fitted on their texts.")
    return Meeting(was.take(keep), now.take(keep), True, notes)


def _seen(side: Contender, texts: Sequence[str] | None, its_own: Booleans) -> Booleans:
    """The rows that had a say in this side's answers to them. Its own sample of traffic was scored fold by fold."""
    if texts is None:
        return np.zeros_like(its_own)
    is_cross_fitted = side.calibration is not None and side.calibration.source.sampling.is_traffic
    return side.trained_on(texts) | (side.fitted_on(texts) & ~(its_own & is_cross_fitted))


def _each_on_its_own(old: Contender, new: Contender) -> Meeting:
    sides = []
    for side in (old, new):
        answers = side.own_answers()
        sides.append(answers.take(~_seen(side, side.texts, np.ones(len(answers), bool))))
        if not sides[-1].inside.any():
            raise InputError(f"{side.name} was trained or fitted on all of its test rows; give it new ones")
    note = (
        f"{new.name} against {old.name}, each on its own test rows, since neither can answer the other's. "
        "A difference may come from the rows."
    )
    return Meeting(sides[0], sides[1], paired=False, notes=[note])


def _excused(answers: Answers, only_its: set[str], side: str) -> tuple[Answers, list[str]]:
    """Rows that were labelled without one of this side's intents call its messages out of scope.

    Answering those with that intent may be right or wrong, so it counts as not answering.
    """
    unknown = only_its - set(answers.truth)
    said_so = np.array([name in unknown for name in answers.said], bool)
    excused = said_so & ~answers.inside
    notes = [f"Only the {side} one has {_listed(only_its)}."] if only_its else []
    if unknown:
        notes.append(
            f"No test row is labelled {_listed(unknown)}, so it can gain nothing here: {excused.sum():,} such answers "
            f"to out-of-scope rows count as unanswered, and {(said_so & answers.inside).sum():,} to others as wrong. "
            "A newly labelled sample would judge it."
        )
    return replace(answers, confidence=np.where(excused, 0.0, answers.confidence)), notes


def _on_shared_intents(shared: set[str], meeting: Meeting) -> Iterator[str]:
    sides = [each.take(np.array([name in shared for name in each.truth], bool)) for each in (meeting.old, meeting.new)]
    if all(sides) and len(sides[1]) < meeting.new.inside.sum():
        was, now = (100 * each.right.mean() for each in sides)
        yield f"On the intents that both have, accuracy went from {was:.1f} to {now:.1f}."


def _listed(names: set[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(map(repr, sorted(names)[:_MOST_LISTED])) + more
