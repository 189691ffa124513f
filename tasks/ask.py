"""Stage: an LLM's outputs for sets of texts. It is asked only about those to which the store has no reply."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock

from calibrant.arrays import Floats
from calibrant.data.corpus import Rows
from calibrant.errors import RunError
from calibrant.hashing import key_of
from calibrant.llm.endpoint import Client, EndpointError, Llm, ServerChangedError
from calibrant.llm.prompt import Reply
from calibrant.models.formats import Example
from calibrant.storage.artifacts import Artifacts, Ref
from calibrant.storage.replies import NoteOfServer, Replies
from calibrant.storage.texts import TextSet
from calibrant.tasks.step import Step, StepContext

# The facts of a set's outputs that say what its rows would cost, each asked once.
COSTS = ("input_tokens", "output_tokens", "request_seconds")


class _Reading(NamedTuple):
    logits: Floats
    is_label: bool
    # In the order of COSTS.
    costs: tuple[float | None, ...]


class Requests(NamedTuple):
    """What a run will ask of one model: about `known` texts, and at most `to_make` others, such as noisy ones."""

    llm: Llm
    known: int
    to_make: int

    def __str__(self) -> str:
        endpoint = self.llm.endpoint
        words = f"{self.known:,} request(s) to {endpoint.id} at {endpoint.url}"
        words += f", and up to {self.to_make:,} for texts that the run will make" * bool(self.to_make)
        unmet = ". One more finds out which model that is, and the store may then have some of its replies"
        return words if self.llm.server.model else words + unmet


def outputs_of(llm: Llm, texts: TextSet) -> Ref:
    return Ref("outputs", key_of(Ask.stage, Ask.version, llm.fingerprint, texts.text_key))


@dataclass(frozen=True)
class Ask(Step):
    stage = "ask"
    role = "LLM"
    version = 1
    llm: Llm
    sets: tuple[TextSet, ...]
    note: NoteOfServer | None = None

    @property
    def inputs(self) -> list[Ref]:
        return [texts.ref for texts in self.sets]

    @property
    def outputs(self) -> list[Ref]:
        return [outputs_of(self.llm, texts) for texts in self.sets]

    @property
    def settings(self) -> dict[str, Any]:
        sizes = {"sets": len(self.sets), "rows": sum(texts.size for texts in self.sets)}
        return sizes | {"model": self.llm.server.model or None, "concurrency": self.llm.endpoint.concurrency}

    def missing(self, artifacts: Artifacts) -> list[TextSet]:
        return [texts for texts in self.sets if not artifacts.has(outputs_of(self.llm, texts))]

    def run(self, context: StepContext) -> None:
        artifacts, replies = context.artifacts, Replies(context.store.root)
        examples = {texts: texts.read(artifacts).examples for texts in self.missing(artifacts)}
        distinct = list(dict.fromkeys(example for each in examples.values() for example in each))
        # One step at a time has a server, so that its limit holds for the whole store.
        turn = FileLock(context.store.work / f"endpoint-{key_of(self.llm.endpoint.url)}.lock")
        with turn, replies.keeping(self.llm) as keep:
            if unanswered := _unanswered(self.llm, replies, distinct):
                self._ask(unanswered, keep, context)
            readings = {example: self._reading(reply) for example, reply in replies.answers(self.llm, distinct)}
        for texts, rows in examples.items():
            found = [readings[example] for example in rows]
            artifacts.ensure(outputs_of(self.llm, texts), partial(self._write, found))

    def _ask(self, examples: Sequence[Example], keep: Callable[[Example, Reply], None], context: StepContext) -> None:
        on_rows, failure, left = context.row_counter(len(examples)), None, len(examples)
        counting = Lock()

        def keep_and_count(example: Example, reply: Reply) -> None:
            with counting:
                context.paid.update(
                    requests=1, input_tokens=reply.input_tokens or 0, output_tokens=reply.output_tokens or 0
                )
            keep(example, reply)

        with (
            closing(Client(self.llm.endpoint)) as client,
            # Closed first, so that the requests under way are answered and kept.
            closing(client.ask(self.llm, examples, waits=True, keep=keep_and_count)) as replies,
        ):
            for _, reply in replies:
                if isinstance(reply, EndpointError):
                    failure = failure or reply
                    continue
                left -= 1
                on_rows(1)
        if isinstance(failure, ServerChangedError):
            if self.note:
                self.note.forget()
            raise RunError(f"{failure}; run again to measure what it serves now, or restore it. Its replies are kept")
        if failure:
            raise RunError(f"{failure}. Its replies so far are kept, and the next run asks only the other {left:,}")

    def _reading(self, reply: Reply) -> _Reading:
        prompt, costs = self.llm.prompt, (reply.input_tokens, reply.output_tokens, reply.seconds)
        return _Reading(
            prompt.logits(reply, self.llm.server.gives_logprobs), prompt.answer_in(reply) is not None, costs
        )

    def _write(self, rows: Sequence[_Reading], folder: Path) -> dict[str, Any]:
        logits = np.array([row.logits for row in rows]).reshape(len(rows), len(self.llm.prompt.answers))
        np.save(folder / "logits.npy", logits)
        costs: dict[str, list[Any]] = {name: [row.costs[place] for row in rows] for place, name in enumerate(COSTS)}
        totals = {name: None if None in values else sum(values) for name, values in costs.items()}
        return totals | {"rows": len(rows), "no_label": sum(not row.is_label for row in rows)}


def count_requests(steps: Iterable[Step], planned: Mapping[TextSet, Rows], artifacts: Artifacts) -> list[Requests]:
    """For each model that `steps` ask. `planned` has the sets that are known before they are stored."""
    sets: dict[str, dict[TextSet, None]] = defaultdict(dict)
    llms: dict[str, Llm] = {}
    for step in (step for step in steps if isinstance(step, Ask)):
        llms[step.llm.key] = step.llm
        sets[step.llm.key] |= dict.fromkeys(step.missing(artifacts))
    counts = []
    for name, llm in llms.items():
        examples, to_make = set[Example](), 0
        for texts in sets[name]:
            if texts in planned or artifacts.has(texts.ref):
                examples.update((planned[texts] if texts in planned else texts.read(artifacts)).examples)
            else:
                to_make += texts.size
        known = len(_unanswered(llm, Replies(artifacts.store_root), list(examples)))
        counts.append(Requests(llm, known, to_make))
    return counts


def _unanswered(llm: Llm, replies: Replies, examples: Sequence[Example]) -> list[Example]:
    answered = {example for example, _ in replies.answers(llm, examples)}
    return [example for example in examples if example not in answered]
