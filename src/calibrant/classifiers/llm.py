"""An LLM behind an OpenAI-compatible endpoint, which is prompted with a table of intents."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from calibrant.classes import Classes
from calibrant.classifiers.base import Checkpoint, Classifier, Planning
from calibrant.data.corpus import Corpus
from calibrant.data.labels import match_label
from calibrant.data.tables.intents import Intents
from calibrant.deploy.runtime.llm import AskedLlm
from calibrant.deploy.runtime.manifest import Origin
from calibrant.errors import InputError
from calibrant.llm.endpoint import GREETING, Client, Endpoint, Llm, Server
from calibrant.llm.prompt import Prompt
from calibrant.models.formats import DEFAULT_ENCODER
from calibrant.storage.artifacts import Artifacts, Ref
from calibrant.storage.replies import NoteOfServer, Replies
from calibrant.storage.runs.run_outputs import TRAIN
from calibrant.storage.texts import TextSet
from calibrant.suites.parts import Count, Name, TablePath
from calibrant.suites.schema import DatasetSpec
from calibrant.tasks.ask import Ask, outputs_of
from calibrant.tasks.step import Step

_SHARE_WORTH_A_WARNING = 0.05


@dataclass(frozen=True, kw_only=True, eq=False)
class _Asked(Checkpoint):
    default_methods = ("uncalibrated", "platt", "dac_plus")
    # It has no embeddings of its own.
    default_reference_encoder = DEFAULT_ENCODER
    is_costly = True

    llm: Llm
    note: NoteOfServer | None
    warnings: tuple[str, ...]

    def outputs_of(self, texts: TextSet) -> Ref:
        return outputs_of(self.llm, texts)

    def steps(self, name: str, sets: Sequence[TextSet]) -> list[Step]:
        # Only the reference encoder reads the training rows.
        scored = {texts for purpose, texts in self.data.sets.items() if purpose != TRAIN}
        asked = (texts for texts in sets if texts in scored or texts != self.data.sets.get(TRAIN))
        return [Ask(name, self.llm, tuple(asked), self.note)]

    def described(self, artifacts: Artifacts) -> dict[str, Any]:
        endpoint, prompt, server = self.llm.endpoint, self.llm.prompt, self.llm.server
        settings = {
            "endpoint": endpoint.url,
            "server_model": server.model,
            "prompt": prompt.fingerprint,
            "log_probabilities": server.gives_logprobs,
            "max_tokens": prompt.max_tokens,
        }
        return {"model_fingerprint": self.llm.fingerprint, "settings": settings}

    def warnings_before(self, planning: Planning) -> Iterator[str]:
        yield from self.warnings

    def warnings_after(self, artifacts: Artifacts) -> Iterator[str]:
        return self.warnings_about(artifacts, self.data.rows)

    def warnings_about(self, artifacts: Artifacts, sets: Iterable[TextSet]) -> Iterator[str]:
        facts = [artifacts.facts(ref) for ref in set(map(self.outputs_of, sets)) if artifacts.has(ref)]
        rows, no_label = (sum(each[name] for each in facts) for name in ("rows", "no_label"))
        if no_label > _SHARE_WORTH_A_WARNING * rows:
            yield (
                f"{no_label:,} of its {rows:,} replies ({no_label / rows:.0%}) name no intent, and count as refusals; "
                "try a larger model, or for one that thinks first, raise max_tokens"
            )


class PromptedLlm(Classifier):
    """An LLM behind an OpenAI-compatible endpoint."""

    needs_training_rows = False

    endpoint: str
    """The server's address, which usually ends in `/v1`. The messages are sent there."""
    id: Name
    """The name by which the server knows the model."""
    intents: TablePath
    """A table with the columns `label` and `description`, which becomes the prompt."""
    api_key_env: str | None = None
    """The environment variable that holds the key. By default no key is sent."""
    concurrency: Annotated[int, Field(ge=1, le=256)] = Endpoint.concurrency
    """How many requests may be under way at once."""
    timeout: Annotated[float, Field(gt=0)] = Endpoint.timeout
    """The seconds to wait for one reply."""
    max_tokens: Count | None = None
    """The most tokens in a reply. By default enough for any label; a model that thinks first needs more."""
    logprobs: bool = True
    """Whether to use log-probabilities if the server gives them."""

    # Neither message quotes the value, which may be a key.
    @field_validator("endpoint")
    @classmethod
    def _address_alone(cls, given: str) -> str:
        if re.search("[@?#]", given):
            raise ValueError("it would be stored, so it takes no user, password or query; name a key with api_key_env")
        try:
            parts = urlsplit(address := given.strip().rstrip("/").removesuffix("/chat/completions"))
            if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and address.isprintable():
                return address
        except ValueError:
            pass
        raise ValueError("it is no server's address; write it as in http://127.0.0.1:8080/v1")

    @field_validator("api_key_env")
    @classmethod
    def _name_of_variable(cls, given: str | None) -> str | None:
        if given is not None and not re.fullmatch("[A-Z_][A-Z0-9_]*", given):
            raise ValueError("it takes a variable's name in capitals, such as LLM_KEY, and never the key itself")
        return given

    @property
    def location(self) -> str:
        return self.id

    @property
    def label(self) -> str:
        # The 4.1 of gpt-4.1 is no file's suffix.
        return self.name or self.id.rstrip("/").rpartition("/")[2]

    def checkpoints(self, dataset: DatasetSpec, planning: Planning) -> Iterator[Checkpoint]:
        data = planning.corpora.planned(dataset)
        prompt, classes, notes = _prompt_for(planning.once(Intents.read, self.intents), data.corpus, self.max_tokens)
        endpoint = Endpoint(self.endpoint, self.id, self.api_key_env, self.concurrency, self.timeout)
        replies = Replies(planning.artifacts.store_root) if planning.artifacts else None
        server = planning.once(_server_at, endpoint, prompt, self.logprobs, replies, planning.may_pay)
        llm = Llm(endpoint, prompt, server)
        if planning.once(_address_by_model).setdefault(llm.key, endpoint.url) != endpoint.url:
            raise InputError(
                f"two endpoints report the model {server.model!r}, so their replies would be taken for each other's; "
                "have each server give it a name of its own"
            )
        if self.logprobs and not server.gives_logprobs:
            notes += ("its server gives no log-probabilities, so only dac_plus tells its answers apart",)
        for seed in planning.suite.seeds:
            yield _Asked(
                data=data.drawn_by(seed),
                classes=classes,
                seed=seed,
                trained_elsewhere=False,
                columns=frozenset({"texts", "logits"}),
                train_columns=frozenset({"texts"}),
                origin=Origin(answerer=AskedLlm.saved(llm, classes.names)),
                llm=llm,
                note=replies.server(endpoint, prompt, self.logprobs) if replies else None,
                warnings=notes,
            )


def _prompt_for(table: Intents, corpus: Corpus, max_tokens: int | None) -> tuple[Prompt, Classes, tuple[str, ...]]:
    """The prompt has the table's order and spelling, so that no change to the messages makes its replies void."""
    intents, _ = table.for_corpus(corpus)
    spelling: dict[str, str] = {}
    for label in table.labels:
        if match_label(label, corpus.out_of_scope_labels) is None:
            place = match_label(label, intents.labels)
            assert place is not None
            spelling.setdefault(intents.labels[place], label)
    spelling |= {name: name for name in sorted(intents.labels) if name not in spelling}
    prompt = Prompt.of(((label, " ".join(intents.descriptions[name])) for name, label in spelling.items()), max_tokens)
    names = (*spelling, (*corpus.out_of_scope_labels, prompt.answers[-1])[0])
    return prompt, Classes(names, tuple(map(names.index, corpus.label_names)), (len(spelling),)), intents.notes


def _address_by_model() -> dict[str, str]:
    """Filled as a plan meets its servers."""
    return {}


def _server_at(endpoint: Endpoint, prompt: Prompt, logprobs: bool, replies: Replies | None, may_pay: bool) -> Server:
    """As the store remembers it, or else as it answers a greeting. If that may not be paid for, its model is empty."""
    note = replies and replies.server(endpoint, prompt, logprobs)
    try:
        endpoint.key()
    except InputError:
        # Replies that are stored need no key, and nor does a count of the others.
        if not ((known := note and note.read(None)) or not may_pay):
            raise
        return known or Server("", logprobs)
    with closing(Client(endpoint)) as client:
        listed = client.listed_models()
        if (known := note and note.read(listed)) or not may_pay:
            return known or Server("", logprobs)
        server, reply = client.meet(prompt, logprobs)
    if replies and note:
        with replies.adding(Llm(endpoint, prompt, server).key) as add:
            add(GREETING, reply)
        note.write(server, listed)
    return server
