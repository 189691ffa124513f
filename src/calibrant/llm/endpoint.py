"""Asks an OpenAI-compatible server. No error from here has the key or a message in it, or in its causes."""

import os
import re
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from threading import Event
from typing import Any, Protocol
from urllib.parse import urlsplit

from calibrant.errors import InputError, RunError, one_line
from calibrant.hashing import key_of
from calibrant.llm.prompt import Prompt, Reply, Token
from calibrant.loopback import is_loopback
from calibrant.models.formats import Example
from calibrant.text import mend_text

GREETING: Example = ("Hello",)
# The client's waits double up to 8 s, so twelve outlast a limit by the minute. A dead server gets only the first two.
_RETRIES, _RETRIES_WHILE_BUSY = 2, 12
_BUSY, _BAD_REQUEST = (429, 503, 529), (400, 403, 422)
_SECONDS_TO_CONNECT = 5
# From the most that a server may give to nothing.
_LOGPROBS: tuple[dict[str, Any], ...] = (
    {"logprobs": True, "top_logprobs": 20},
    {"logprobs": True, "top_logprobs": 5},
    {"logprobs": True},
    {},
)
# The client adds headers from OPENAI_* variables, which were not set for this server.
_OWN_HEADERS = {"accept", "accept-encoding", "connection", "content-length", "content-type", "host", "user-agent"}
# It reads this one back.
_OWN_HEADERS |= {"x-stainless-raw-response"}
# Not "quota" or "billing", which the messages of passing limits have too.
_SPENT = re.compile(r"insufficient.(quota|balance|credit|funds)|credit balance|out of credit|budget.*exceeded", re.I)
_OF_THE_MESSAGE = re.compile(r"context.(length|size|window)|too long|content.(filter|policy)", re.I)
# Any chance below e to this is as good as none.
_NEGLIGIBLE = -25


class EndpointError(RunError):
    """The server gave no answer. What it `said` may quote a message or the key, so it is never shown as it is."""

    def __init__(self, message: str, status: int | None = None, said: str = "") -> None:
        super().__init__(message)
        self.status, self.said = status, said


class ServerChangedError(EndpointError):
    """It answers, but not as the one that was measured."""


@dataclass(frozen=True)
class Endpoint:
    """Where a model is asked for by its `id`. The key is read from the variable `api_key_env` when it is needed."""

    url: str
    id: str
    api_key_env: str | None = None
    concurrency: int = 4
    timeout: float = 60.0

    def key(self) -> str | None:
        if self.api_key_env is None:
            return None
        if not (key := os.environ.get(self.api_key_env, "").strip()):
            raise InputError(f"{self.api_key_env} is not set; set it to the key for {self.url}")
        if not re.fullmatch("[!-~]+", key):
            raise InputError(
                f"{self.api_key_env} holds a space or a character that no key has; set it to the key alone"
            )
        return key


@dataclass(frozen=True)
class Server:
    """What an endpoint was found to be: the `model` that it reports, and the `options` that it takes.

    The model is empty for one that has not been met.
    """

    model: str
    gives_logprobs: bool
    options: dict[str, Any] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Llm:
    """A server's model with a prompt. A certificate is for the two together."""

    endpoint: Endpoint
    prompt: Prompt
    server: Server

    @cached_property
    def key(self) -> str:
        """Names its replies, wherever the server is. One that has not been met has none."""
        return key_of(self.server.model or [self.endpoint.url, self.endpoint.id], self.prompt.fingerprint)

    @property
    def fingerprint(self) -> str:
        """Names its outputs."""
        return key_of(self.key, self.server.gives_logprobs)

    def change_in(self, reply: Reply) -> str | None:
        """How the server that gave this reply differs from the one that was measured, if it does."""
        if reply.model != self.server.model:
            return f"the server reports the model {reply.model!r}, not {self.server.model!r}"
        if self.server.gives_logprobs and not self.prompt.has_chances(reply):
            return "the server has stopped giving log-probabilities (if they come and go, set logprobs: false)"
        return None


class KeptReplies(Protocol):
    """A store's replies, so that none is paid for again."""

    def answers(self, llm: Llm, examples: Iterable[Example]) -> Iterator[tuple[Example, Reply]]: ...

    def keeping(self, llm: Llm) -> AbstractContextManager[Callable[[Example, Reply], None]]: ...


class Client:
    """Threads may share it."""

    def __init__(self, endpoint: Endpoint) -> None:
        try:
            import openai
        except ModuleNotFoundError as error:
            raise InputError("an endpoint needs openai; install the runtime's wheel with its extra, [llm]") from error

        self._endpoint, self._key = endpoint, endpoint.key()
        transport = openai.DefaultHttpxClient(
            event_hooks={"request": [self._set_headers], "response": [_stop_if_spent]},
            # Either would take the key and the messages to a host that the user did not name.
            follow_redirects=False,
            trust_env=not is_loopback(urlsplit(endpoint.url).hostname or ""),
        )
        self._client = openai.OpenAI(
            base_url=endpoint.url,
            api_key="set-by-the-hook",
            http_client=transport,
            max_retries=_RETRIES,
            timeout=openai.Timeout(endpoint.timeout, connect=min(endpoint.timeout, _SECONDS_TO_CONNECT)),
        )

    def close(self) -> None:
        self._client.close()

    def listed_models(self) -> str | None:
        """A hash of the names that the server lists, which costs nothing. None if it does not say."""
        try:
            return key_of(sorted(each.id for each in self._client.with_options(max_retries=0).models.list().data))
        except Exception:  # whatever is wrong will be told by the first request that matters
            return None

    def meet(self, prompt: Prompt, wants_logprobs: bool) -> tuple[Server, Reply]:
        """Sends a greeting, with fewer options each time that the server refuses it. Only the last is paid for."""
        options: dict[str, Any] = {"temperature": 0, "max_tokens": prompt.max_tokens}
        logprobs = list(_LOGPROBS if wants_logprobs else _LOGPROBS[-1:])
        while True:
            try:
                reply = self._request(prompt, GREETING, options | logprobs[0], waits=True)
                break
            except EndpointError as error:
                if "max_completion_tokens" in error.said and "max_tokens" in options:
                    options["max_completion_tokens"] = options.pop("max_tokens")
                elif "temperature" in error.said and "temperature" in options:
                    del options["temperature"]
                elif logprobs[1:] and (error.status in (400, 422, 501) or "logprob" in error.said.lower()):
                    del logprobs[0]
                else:
                    raise EndpointError(f"{error}{self._quoted(error)}") from None
        if reply.is_cut and (
            not reply.content.strip() or reply.content.count("<think>") > reply.content.count("</think>")
        ):
            raise InputError(
                f"{self._endpoint.id} spent all {prompt.max_tokens} tokens of its reply on thinking; "
                "raise max_tokens, as in max_tokens: 2000"
            )
        has_logprobs = bool(logprobs[0] and reply.tokens) and prompt.has_chances(reply)
        return Server(reply.model, has_logprobs, options | (logprobs[0] if has_logprobs else {})), reply

    def ask(
        self,
        llm: Llm,
        examples: Iterable[Example],
        waits: bool,
        keep: Callable[[Example, Reply], None] = lambda *_: None,
    ) -> Generator[tuple[Example, Reply | EndpointError], None, None]:
        """Each example's reply as it arrives, or why it has none. After one failure no more are sent.

        If it `waits`, it outlasts a rate limit; otherwise it gives up on one within seconds.
        `keep` gets every reply in the thread that received it, also when the caller has stopped listening.
        """
        failures: list[EndpointError] = []
        stopped = Event()

        def one(example: Example) -> tuple[Example, Reply | EndpointError]:
            if stopped.is_set():
                return example, failures[0] if failures else EndpointError("it was not asked")
            try:
                keep(example, reply := self._reply(llm, example, waits))
                if change := llm.change_in(reply):
                    raise ServerChangedError(change)
            except EndpointError as error:
                failures.append(error)
                stopped.set()
                return example, error
            return example, reply

        with ThreadPoolExecutor(self._endpoint.concurrency) as threads:
            try:
                for future in as_completed([threads.submit(one, example) for example in examples]):
                    yield future.result()
            finally:
                stopped.set()

    def _reply(self, llm: Llm, example: Example, waits: bool) -> Reply:
        try:
            return self._request(llm.prompt, example, llm.server.options, waits)
        except EndpointError as error:
            # A message that the server will never take, as too long or filtered, must not hold up the others.
            if error.status == 413 or (error.status in (400, 422) and _OF_THE_MESSAGE.search(error.said)):
                return Reply(llm.server.model, "", input_tokens=0, output_tokens=0)
            if error.status not in _BAD_REQUEST:
                raise
        # Servers have many words for that. It is the message's fault if it fails again just after a greeting did not.
        greeted = self._request(llm.prompt, GREETING, llm.server.options, waits)
        try:
            return self._request(llm.prompt, example, llm.server.options, waits)
        except EndpointError as error:
            if error.status not in _BAD_REQUEST:
                raise
            return replace(greeted, content="", tokens=())

    def _request(self, prompt: Prompt, example: Example, options: Mapping[str, Any], waits: bool) -> Reply:
        import openai

        for retries in (_RETRIES, _RETRIES_WHILE_BUSY):
            client = self._client if retries == _RETRIES else self._client.with_options(max_retries=retries)
            request: dict[str, Any] = {"model": self._endpoint.id, "messages": prompt.turns(example), **options}
            try:
                started = time.monotonic()
                body = client.chat.completions.with_raw_response.create(**request).http_response.json()
                return _reply_in(body, self._endpoint.id, time.monotonic() - started)
            except openai.APIStatusError as error:
                failure = self._refused(error.status_code, error.response.text)
            except openai.APITimeoutError:
                failure = self._failure(f"gave no answer in {self._endpoint.timeout:g} s; check it, or raise timeout")
            except openai.APIError:
                failure = self._failure("cannot be reached; start the server, or correct the endpoint")
            except (ValueError, LookupError, TypeError, AttributeError):
                failure = self._failure("gave no chat completion; check the endpoint, which usually ends in /v1")
            if not waits or failure.status not in _BUSY or _SPENT.search(failure.said):
                break
        # Out here it has no cause, whose traceback would quote the server.
        raise failure

    def _refused(self, status: int, said: str) -> EndpointError:
        variable = self._endpoint.api_key_env
        if status == 402 or _SPENT.search(said):
            what = "says that the credit is spent; add some"
        elif status in (401, 403):
            what = f"refuses the key in {variable}; check it" if variable else "wants a key; name one with api_key_env"
        elif status == 404:
            what = f"has no model {self._endpoint.id!r}; check the id, and the endpoint, which usually ends in /v1"
        elif status in _BUSY:
            what = "is still busy or limiting requests; try later, or lower concurrency"
        elif status < 400:
            what = "redirects elsewhere; give that address as the endpoint"
        else:
            what = f"failed with HTTP {status}; see the server's log"
        return self._failure(what, status, said)

    def _failure(self, what: str, status: int | None = None, said: str = "") -> EndpointError:
        return EndpointError(f"{self._endpoint.url} {what}", status, said)

    def _quoted(self, error: EndpointError) -> str:
        """The server's words about a request that held no user's message. Some quote the key, or its two ends."""
        if error.status not in (400, 422) or not error.said:
            return ""
        ends = (self._key[:6], self._key[-4:]) if self._key else ()
        words = ("..." if any(end in word for end in ends) else word for word in error.said.split())
        return f" (it said: {one_line(Exception(' '.join(words)))})"

    def _set_headers(self, request: Any) -> None:
        for name in set(request.headers) - _OWN_HEADERS:
            del request.headers[name]
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"


def _stop_if_spent(response: Any) -> None:
    """Spent credit has the status of a rate limit, and no wait mends it."""
    if response.status_code == 429 and _SPENT.search(response.read().decode(errors="replace")):
        response.headers["x-should-retry"] = "false"


def _reply_in(body: Any, asked_for: str, seconds: float) -> Reply:
    choice, usage = body["choices"][0], body.get("usage") or {}
    if choice.get("finish_reason") == "error":
        raise ValueError("a gateway's provider failed")
    listed = (choice.get("logprobs") or {}).get("content") or ()
    tokens = [_token(each) for each in listed]
    # A server that fills the field with one value for all, such as -9999, gives none.
    if not any(token.others or token.logprob > _NEGLIGIBLE for token in tokens):
        tokens = []
    counts = (usage.get(name) for name in ("prompt_tokens", "completion_tokens"))
    input_tokens, output_tokens = (None if count is None else int(count) for count in counts)
    model, content = mend_text(body.get("model") or asked_for), mend_text(choice["message"].get("content") or "")
    return Reply(model, content, tokens, input_tokens, output_tokens, seconds, choice.get("finish_reason") == "length")


def _token(entry: Mapping[str, Any]) -> Token:
    text, logprob = _text_and_logprob(entry)
    others = map(_text_and_logprob, entry.get("top_logprobs") or ())
    return Token(text, logprob, [other for other in others if other[0] != text and other[1] > _NEGLIGIBLE])


def _text_and_logprob(entry: Mapping[str, Any]) -> tuple[str, float]:
    spelt = bytes(entry.get("bytes") or entry["token"].encode(errors="replace"))
    logprob = entry.get("logprob")
    # JSON has no minus infinity, so it comes as null. NaN fails the comparison too.
    return spelt.decode("latin-1"), min(float(logprob), 0.0) if logprob is not None and logprob > -9999 else -9999.0
