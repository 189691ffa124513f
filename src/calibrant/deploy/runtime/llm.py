"""The answerer of an export that calls an LLM's endpoint."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict
from typing import Self

import numpy as np

from calibrant.deploy.runtime.answerers import DOWN, Answerer, Given
from calibrant.deploy.runtime.manifest import SavedAnswerer
from calibrant.errors import InputError
from calibrant.llm.endpoint import Client, Endpoint, EndpointError, KeptReplies, Llm, Server
from calibrant.llm.prompt import Prompt, Reply
from calibrant.models.formats import Columns, Example

LLM = "llm"
# A larger batch is a job, which should outlast a rate limit. For a smaller one someone may be waiting.
_MOST_THAT_SOMEONE_AWAITS = 256


class AskedLlm(Answerer):
    """It is down for a message unless the reply is from the model that was measured."""

    def __init__(self, llm: Llm, classes: Sequence[str]) -> None:
        self._llm, self.classes = llm, classes
        # By process, since a fork must not share its parent's connections.
        self._clients: dict[int, Client] = {}
        self._is_job = False
        self._kept: KeptReplies | None = None

    @staticmethod
    def saved(llm: Llm, classes: tuple[str, ...]) -> SavedAnswerer:
        how = "with" if llm.server.gives_logprobs else "without"
        holds_for = (
            f"the model {llm.server.model!r} at {llm.endpoint.url}, {how} log-probabilities, "
            f"and the prompt {llm.prompt.fingerprint}"
        )
        settings = json.loads(json.dumps(asdict(llm)))
        settings["prompt"]["fingerprint"] = llm.prompt.fingerprint
        return SavedAnswerer(LLM, classes, settings | {"holds_for": holds_for})

    @classmethod
    def open(cls, saved: SavedAnswerer) -> Self:
        endpoint, told, server = (saved.settings[name] for name in ("endpoint", "prompt", "server"))
        prompt = Prompt(
            told["instructions"], tuple(told["answers"]), told["max_tokens"], tuple(map(tuple, told["shown"]))
        )
        if prompt.fingerprint != told["fingerprint"]:
            raise InputError("this calibrant would not send the prompt that was certified; use the export's release")
        return cls(Llm(Endpoint(**endpoint), prompt, Server(**server)), saved.classes)

    def work_as_job(self, replies: KeptReplies | None) -> None:
        self._is_job, self._kept = True, replies

    def require_ready(self) -> None:
        self._client()

    def outputs(self, examples: Sequence[Example], given: Given) -> Columns:
        if given.predicted is not None:
            raise InputError("this export asks its own classifier; leave out the predicted labels")
        llm = self._llm
        # Without a reply, it names no label.
        refusal = np.eye(len(self.classes))[-1]
        found = {
            example: (refusal, str(reply))
            if isinstance(reply, EndpointError)
            else (llm.prompt.logits(reply, llm.server.gives_logprobs), "")
            for example, reply in self._replies_to(examples)
        }
        logits, causes = zip(*(found[example] for example in examples), strict=True)
        return {"logits": np.array(logits), DOWN: np.array(causes)}

    def _replies_to(self, examples: Sequence[Example]) -> Iterator[tuple[Example, Reply | EndpointError]]:
        llm, unanswered = self._llm, dict.fromkeys(examples)
        if self._kept is None:
            waits = self._is_job or len(examples) > _MOST_THAT_SOMEONE_AWAITS
            yield from self._client().ask(llm, unanswered, waits)
            return
        for example, reply in self._kept.answers(llm, examples):
            del unanswered[example]
            yield example, reply
        # Stored replies need no key and no server.
        if unanswered:
            with self._kept.keeping(llm) as keep, closing(self._client().ask(llm, unanswered, True, keep)) as replies:
                yield from replies

    def _client(self) -> Client:
        if os.getpid() not in self._clients:
            self._clients[os.getpid()] = Client(self._llm.endpoint)
        return self._clients[os.getpid()]
