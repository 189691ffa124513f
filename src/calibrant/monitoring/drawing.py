"""Draws a round of `certify` from logs. Only the messages that the draw reaches meet the model."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np

from calibrant.calibration.aiming import Aim, Messages
from calibrant.certificate import Certificate
from calibrant.deploy.export.reference_rows import MarkCounts
from calibrant.deploy.runtime.answerers import is_outage
from calibrant.deploy.runtime.predictor import Predictor
from calibrant.errors import InputError, RunError
from calibrant.files.columns import matches
from calibrant.hashing import seed_of
from calibrant.models.formats import Example
from calibrant.monitoring.log_files import Served
from calibrant.monitoring.logs import Message
from calibrant.monitoring.rounds import Round, scorer_of
from calibrant.monitoring.sheets import AUDIT, write_sheet
from calibrant.outputs.training_texts import TrainingTexts
from calibrant.text import same_text

# One unit in so many is never drawn. The first of those plan the draw.
_UNITS_PER_PLANNING_UNIT, _MOST_PLANNING, _FEWEST_PLANNING = 5, 2000, 20
# Of longer logs, a random part of this size is held in memory.
_MOST_MESSAGES = 200_000
_AT_ONCE = 1024
# Of the messages, so many and this share more may lack a wanted answer. They are the hard ones, so with more of them
# gone, the bound would be that of easier traffic than the export will meet.
_STRAY_UNANSWERED, _UNANSWERED_SHARE = 3, 0.01

Shuffled = list[tuple[int, Message]]


class Draw:
    """An export's logs in a random order, which their content alone decides. So no draw can be tried again."""

    def __init__(
        self, messages: Iterable[Message], predictor: Predictor, group: str | None, say: Callable[[str], None]
    ) -> None:
        self._predictor, self._group, self._say, self._scorer = predictor, group, say, scorer_of(predictor)
        self._trained_on, fitted_on = predictor.parts.trained_on, predictor.parts.fitted_on
        predictor.answerer.work_as_job(None)
        self._said: dict[tuple[Example, str], Served] = {}
        # The questions that lack a wanted answer, and the keys of the messages that were met and that asked one.
        self._lacking, self._met, self._unanswered = set[tuple[Example, str]](), set[str](), set[str]()
        messages = map(_with_text, messages)
        if not (self._trained_on and fitted_on):
            say("This export does not record all the texts that it learnt from, so its logs must be later than those.")
        shuffled = self._shuffled(_without_fitted(messages, fitted_on, say) if fitted_on else messages)
        # An LLM or a service would be paid again, and might answer otherwise than it did.
        if predictor.manifest.answerer:
            self._said = {_question(message): message.served for _, message in shuffled if message.served}
        self._planning = [each for each in shuffled if each[0] % _UNITS_PER_PLANNING_UNIT == 0]
        self._drawable = [each for each in shuffled if each[0] % _UNITS_PER_PLANNING_UNIT]

    def aim(self, asked: Certificate, rows: int | None) -> Aim:
        """The plan of a series of rounds."""
        if len({unit for unit, _ in self._planning}) < _FEWEST_PLANNING:
            units, least = "groups" if self._group else "new messages", _FEWEST_PLANNING * _UNITS_PER_PLANNING_UNIT
            raise InputError(f"the logs hold too few {units} to certify on; give logs with well over {least} of them")
        planning = Messages.joined(list(map(self._scored, _batches(self._planning[:_MOST_PLANNING]))))
        if not planning.labelled(False).evidence.acceptance_score.any():
            raise InputError(
                "no message of the logs could be accepted, but for texts that the model was trained on; give logs of "
                "new messages, and check that their predicted labels are the export's"
            )
        return Aim.of(asked, planning, self._group is not None, rows)

    def round(self, aim: Aim, earlier: Sequence[Round], folder: Path) -> tuple[Round, list[Message]]:
        """The round after the `earlier` ones, with a message for each text that they lack."""
        before, scored = [each.drawn for each in earlier], aim.planning.take(np.empty(0, np.int64))
        taken, is_full = aim.draw(scored, before)
        for batch in _batches(self._drawable):
            taken, is_full = aim.draw(scored := Messages.joined([scored, self._scored(batch)]), before)
            if is_full:
                break
        if not taken.any():
            raise InputError("the logs hold no further message that could be accepted; give newer logs too")
        if not is_full:
            self._say("warning: the logs hold fewer messages that could be accepted than this round should draw.")
        messages = [self._drawable[row][1] for row in np.flatnonzero(taken).tolist()]
        key_of_text = {same_text(*example): key for each in earlier for key, example in each.texts.items()}
        keys = [key_of_text.setdefault(same_text(*each.answer.example), each.key) for each in messages]
        new = [each for each, key in zip(messages, keys, strict=True) if key == each.key]
        texts, ids = {each.key: each.answer.example for each in new}, [each.id for each in earlier]
        return Round(
            folder, self._scorer, aim, self._group, ids, scored.take(taken), keys, texts, self._topics(scored)
        ), new

    def _topics(self, scored: Messages) -> dict[str, Any]:
        """Of the first drawable messages, which are a random sample of the logs."""
        rows = min(len(scored), _MOST_PLANNING)
        texts = [" ".join(message.answer.example) for _, message in self._drawable[:rows]]
        labels = [self._predictor.label_names[column] for column in scored.predicted[:rows].tolist()]
        return MarkCounts.of(texts, labels, scored.confidence[:rows], np.zeros(rows, bool), is_traffic=True).to_json()

    def _shuffled(self, messages: Iterable[Message]) -> Shuffled:
        units = ((seed_of(self._scorer, self._group_of(each) or [each.key]), each) for each in messages)
        shuffled = heapq.nsmallest(_MOST_MESSAGES + 1, units, key=lambda each: (each[0], each[1].key))
        if self._group and shuffled and not any(self._group_of(message) for _, message in shuffled):
            known = ", ".join(map(repr, list(shuffled[0][1].other)[:8])) or "no other"
            raise InputError(f"no message has a value in a column {self._group!r}; the logs have {known}")
        # The last group may have been cut.
        return [each for each in shuffled if len(shuffled) <= _MOST_MESSAGES or each[0] != shuffled[-1][0]]

    def _group_of(self, message: Message) -> str:
        """Empty for a message that is in none, and so is drawn by itself."""
        if self._group is None:
            return ""
        values = list(message.other.values())
        found = (values[at] for at in matches(list(message.other), [self._group]))
        return next((str(value).strip() for value in found if value is not None), "")

    def _scored(self, batch: Shuffled) -> Messages:
        predictor, examples = self._predictor, [message.answer.example for _, message in batch]
        said = self._answers([message for _, message in batch])
        confidence, trained_on = np.array([each.confidence for each in said]), self._trained_on
        return Messages(
            confidence=confidence,
            unreadable=np.array([each.unreadable for each in said]),
            predicted=np.array([predictor.label_names.index(each.label) for each in said]),
            unit=np.array([unit for unit, _ in batch]),
            learnt=trained_on.include(map(" ".join, examples)) if trained_on else np.zeros(len(batch), bool),
            wrong=1 - confidence,
        )

    def _answers(self, messages: Sequence[Message]) -> list[Served]:
        """The export's own, whichever export wrote the logs. It is asked about no message twice."""
        predictor, questions = self._predictor, list(map(_question, messages))
        new = {key: each.answer for key, each in zip(questions, messages, strict=True) if key not in self._said}
        for key, found in zip(new, predictor.predict_rows([*new.values()]) if new else (), strict=True):
            if is_outage(found.down):
                raise RunError(f"the export's classifier is down: {found.down}")
            if found.down:
                self._lacking.add(key)
            self._said[key] = Served(found.label, found.confidence, found.unreadable)
        self._refuse_many_unanswered(messages)
        # An LLM may have given one text several answers, and each counts as often as it was served.
        as_served = (each.served if predictor.manifest.answerer else None for each in messages)
        return [served or self._said[key] for served, key in zip(as_served, questions, strict=True)]

    def _refuse_many_unanswered(self, messages: Sequence[Message]) -> None:
        self._met |= {each.key for each in messages}
        self._unanswered |= {each.key for each in messages if _question(each) in self._lacking}
        if len(self._unanswered) > _STRAY_UNANSWERED + _UNANSWERED_SHARE * len(self._met):
            raise InputError(
                f"{len(self._unanswered):,} of the first {len(self._met):,} messages lack an answer that the export "
                "wants from the vendor; add those answers, with each refusal named, or give logs of days when it was up"
            )


def write_round(drawn: Round, new: Sequence[Message], predictor: Predictor) -> str:
    """The record comes first, so that no file is labelled in vain."""
    drawn.save()
    if not new:
        return f"Wrote {drawn.folder}. Earlier rounds have all of its texts, so there is nothing more to label."
    return write_sheet(drawn.folder / AUDIT, [(message, "could be accepted") for message in new], predictor)


def _question(message: Message) -> tuple[Example, str]:
    """All that an export is given of a message."""
    answer = message.answer
    return answer.example, repr((answer.predicted, answer.score, answer.probabilities, answer.is_blank))


def _batches(shuffled: Shuffled) -> Iterator[Shuffled]:
    """Each holds whole groups."""
    batch: Shuffled = []
    for _, members in groupby(shuffled, lambda each: each[0]):
        batch += members
        if len(batch) >= _AT_ONCE:
            yield batch
            batch = []
    if batch:
        yield batch


def _with_text(message: Message) -> Message:
    if not message.answer.example:
        raise InputError("some of the logs were written without texts, which nobody can label; leave those files out")
    return message


def _without_fitted(
    messages: Iterable[Message], fitted_on: TrainingTexts, say: Callable[[str], None]
) -> Iterator[Message]:
    """The logs may hold the very messages that fitted the calibrator, so each of their texts loses one message."""
    messages, met = iter(messages), set[str]()
    while batch := list(islice(messages, _AT_ONCE)):
        texts = [same_text(" ".join(each.answer.example)) for each in batch]
        for message, text, is_fitted in zip(batch, texts, fitted_on.include(texts), strict=True):
            if is_fitted and text not in met:
                met.add(text)
            else:
                yield message
    if met:
        say(f"{len(met):,} message(s) may be those that fitted the calibrator, and were left out.")
