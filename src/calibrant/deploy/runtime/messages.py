"""The messages that `calibrant host` takes, and how they share the predictor. A bad one spoils no other."""

import asyncio
import logging
import traceback
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from calibrant.deploy.runtime.decision_log import new_id
from calibrant.deploy.runtime.predictor import Prediction, Predictor
from calibrant.errors import InputError
from calibrant.text import mend_text

MOST_MESSAGES, LONGEST_TEXT, LONGEST_ID = 256, 20_000, 200
_logger = logging.getLogger("calibrant")

# A text that was cut within an emoji is still answered.
_MENDED = BeforeValidator(lambda value: mend_text(value) if isinstance(value, str) else value)
_Text = Annotated[str, Field(max_length=LONGEST_TEXT), _MENDED]
# A vendor's rounding can pass 1.
_Probability = Annotated[float, Field(ge=0, le=1.01)]


class Message(BaseModel):
    """Any other field, such as a user or a channel, is copied to the message's line of the decision log."""

    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)

    id: Annotated[str, Field(max_length=LONGEST_ID)] | int | None = Field(None, description="By default a new one")
    text: _Text
    text_pair: _Text | None = Field(None, description="For an export that takes pairs of texts")
    predicted: str | int | None = Field(None, description="For a vendor's export: its label, or null if it gave none")
    score: float | None = Field(None, description="The vendor's score")
    probabilities: dict[str, _Probability] | None = Field(None, description="The vendor's, by label")


@dataclass(frozen=True, kw_only=True)
class Answer(Prediction):
    """A message's prediction, under its id."""

    id: str | int


@dataclass(frozen=True)
class Refusal:
    """Why a message has no prediction. It never quotes the text."""

    id: Any
    error: str


class Failure(Refusal):
    """The fault is the server's, and not the message's."""


def checked(given: object) -> Message | Refusal:
    """A message always has an id afterwards."""
    if not isinstance(given, dict):
        return Refusal(None, 'a message must be an object, such as {"id": "m1", "text": "hello"}')
    try:
        message = Message.model_validate(given)
    except ValidationError as error:
        first, own_id = error.errors()[0], given.get("id")
        reason = f"{first['loc'][0] if first['loc'] else 'message'}: {first['msg']}"
        return Refusal(own_id if isinstance(own_id, str | int) else None, reason)
    if message.id in (None, ""):
        message.id = new_id()
    return message


def answer(predictor: Predictor, messages: Sequence[Message]) -> list[Answer | Refusal]:
    """All together, or else each by itself. The predictor logs nothing of a batch that it refuses."""
    try:
        return [*_together(predictor, messages)]
    except Exception as error:
        if len(messages) > 1:
            return [each for message in messages for each in answer(predictor, [message])]
        if isinstance(error, InputError):
            return [Refusal(messages[0].id, str(error))]
        # Without the library's own words, which may quote the text.
        frames = "".join(traceback.format_tb(error.__traceback__))
        _logger.error("a message failed with %s at\n%s", type(error).__name__, frames.rstrip())
        return [Failure(messages[0].id, f"the server failed with {type(error).__name__}; see its standard error")]


def _texts_of(messages: Sequence[Message]) -> list[str | tuple[str, str]]:
    return [each.text if each.text_pair is None else (each.text, each.text_pair) for each in messages]


def _together(predictor: Predictor, messages: Sequence[Message]) -> list[Answer]:
    fields = [{name: value for name, value in each if name in each.model_fields_set} for each in messages]
    ids, taken = [each["id"] for each in fields], {"id", "text", "text_pair", *predictor.answerer.takes}
    _, predicted, scores, probabilities = predictor.answerer.given_in(fields)
    predictions = predictor.predict(
        _texts_of(messages),
        predicted=predicted,
        scores=scores,
        probabilities=probabilities,
        ids=ids,
        keep=[{name: value for name, value in each.items() if name not in taken} for each in fields],
    )
    return [Answer(id=own_id, **vars(each)) for own_id, each in zip(ids, predictions, strict=True)]


class Batcher:
    """Answers requests in one thread, in their order. Those that arrive while it is busy become its next batch.

    So none waits for company, and under load the search and the calibrator run once for many.
    """

    def __init__(self, predictor: Predictor) -> None:
        self._predictor, self._thread = predictor, ThreadPoolExecutor(1)
        self._queue: deque[tuple[Sequence[Message], asyncio.Future[list[Answer | Refusal]]]] = deque()
        self._worker: asyncio.Task[None] | None = None

    @property
    def waiting(self) -> int:
        """How many messages are queued."""
        return sum(len(messages) for messages, _ in self._queue)

    async def answer(self, messages: Sequence[Message]) -> list[Answer | Refusal]:
        if not messages:
            return []
        future = asyncio.Future[list[Answer | Refusal]]()
        self._queue.append((messages, future))
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return await future

    async def wanted(self, messages: Sequence[Message]) -> list[bool]:
        """As `Predictor.wanted`, in its turn."""
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._thread, self._predictor.wanted, _texts_of(messages))

    async def _work(self) -> None:
        while self._queue:
            requests, batch = [], list[Message]()
            # No larger, since an LLM would take it for a job that may wait out a rate limit.
            while self._queue and (not batch or len(batch) + len(self._queue[0][0]) <= MOST_MESSAGES):
                requests.append(self._queue.popleft())
                batch += requests[-1][0]
            answers = iter(
                await asyncio.get_running_loop().run_in_executor(self._thread, answer, self._predictor, batch)
            )
            for messages, future in requests:
                its_own = [next(answers) for _ in messages]
                if not future.cancelled():
                    future.set_result(its_own)
