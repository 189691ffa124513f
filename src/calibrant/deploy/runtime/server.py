"""`calibrant host`: one export over HTTP, with its limits, its key and its metrics. docs/deploy.md describes it."""

import json
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import prometheus_client as prometheus
import uvicorn
from fastapi import FastAPI, HTTPException, Request, Response
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from calibrant._version import __version__
from calibrant.deploy.runtime.messages import MOST_MESSAGES, Answer, Batcher, Failure, Message, Refusal, checked
from calibrant.deploy.runtime.predictor import Predictor
from calibrant.errors import InputError
from calibrant.loopback import is_local_request, is_loopback

KEY_VARIABLE = "CALIBRANT_HOST_KEY"
LARGEST_BODY, MOST_WAITING = 2**20, 4 * MOST_MESSAGES
# Under the 30 s that Kubernetes waits before it kills.
_SECONDS_TO_FINISH = 25
# Above the 60 s for which load balancers reuse a connection.
_SECONDS_IDLE = 75
_PREDICT, _HEALTH = "/v1/predict", "/health"
_EXAMPLE = '{"messages": [{"id": "m1", "text": "hello"}]}'
_REFUSED: dict[int | str, dict[str, Any]] = {
    400: {"description": "The body is not JSON with a list of messages"},
    401: {"description": "The server has a key, and the request does not"},
    413: {"description": f"Over {LARGEST_BODY:,} bytes or {MOST_MESSAGES} messages"},
    503: {"description": f"Over {MOST_WAITING:,} messages are waiting"},
}


@dataclass(frozen=True)
class Answers:
    """An answer or an error for each message, in their order."""

    export: str
    answers: list[Answer | Refusal]


@dataclass(frozen=True)
class Wanted:
    """For each message, in their order, whether the vendor's answer to it is needed."""

    export: str
    wanted: list[bool]


@dataclass(frozen=True)
class Health:
    """It is `degraded` while the decision log cannot be written. `unlogged` is null without a log."""

    status: Literal["ok", "degraded"]
    export: str
    run: str | None
    created: str | None
    certified: bool
    unlogged: int | None


def key_in_environment() -> str | None:
    return os.environ.get(KEY_VARIABLE, "").strip() or None


def listen(host: str, port: int, key: str | None) -> socket.socket:
    """Call it before the export is loaded, so that during a restart clients wait and are not turned away."""
    if not (key or is_loopback(host)):
        raise InputError(f"other machines may reach {host or 'every address'}; set {KEY_VARIABLE}, or drop --host")
    if not 0 <= port < 2**16:
        raise InputError(f"there is no port {port}; give --port a number up to 65535")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise InputError(f"cannot listen on port {port} of {host} ({cause}); give another --port or --host") from error
    # asyncio sets it only on sockets of its own making. Without it, each answer waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(predictor: Predictor, listener: socket.socket, key: str | None, say: Callable[[str], None]) -> None:
    """Until SIGTERM or Ctrl-C. It then finishes the requests that it has begun, and passes the signal on."""
    timeouts: dict[str, Any] = {"timeout_graceful_shutdown": _SECONDS_TO_FINISH, "timeout_keep_alive": _SECONDS_IDLE}
    config = uvicorn.Config(create_app(predictor, key), log_level="warning", access_log=False, ws="none", **timeouts)
    host, port = listener.getsockname()[:2]
    log = f"logging to {predictor.log.path}" if predictor.log else "with no --log, so nothing can be monitored"
    say(f"Serving export {predictor.id} at http://{f'[{host}]' if ':' in host else host}:{port}{_PREDICT}, {log}")
    uvicorn.Server(config).run([listener])


def create_app(predictor: Predictor, key: str | None = None) -> ASGIApp:
    """Raises InputError if the export cannot answer texts."""
    predictor.answerer.require_ready()
    # The pages that draw the API would load their scripts from other sites.
    app = FastAPI(title="calibrant", version=__version__, docs_url=None, redoc_url=None)
    batcher, manifest, log = Batcher(predictor), predictor.manifest, predictor.log
    metrics = _Metrics(predictor, batcher)

    @app.post(_PREDICT, response_model=Answers, responses=_REFUSED, openapi_extra=_request_schema())
    async def predict(request: Request) -> Response:
        """Decides each message. One that cannot be answered gets an `error`, and the others their answers."""
        messages = list(map(checked, _messages_in(await _body_of(request))))
        if batcher.waiting + len(messages) > MOST_WAITING:
            raise HTTPException(503, "too many messages are waiting; send these again shortly", {"Retry-After": "1"})
        answered = iter(await batcher.answer([each for each in messages if isinstance(each, Message)]))
        answers = [next(answered) if isinstance(each, Message) else each for each in messages]
        metrics.count(answers)
        all_failed = bool(answers) and all(isinstance(each, Failure) for each in answers)
        content = json.dumps(Answers(predictor.id, answers), default=vars, separators=(",", ":"))
        return Response(content, 500 if all_failed else 200, media_type="application/json")

    @app.post("/v1/wanted", response_model=Wanted, responses=_REFUSED, openapi_extra=_request_schema())
    async def wanted(request: Request) -> Response:
        """Says for which messages the vendor's answer must be sent. Nothing is decided or logged."""
        messages = list(map(checked, _messages_in(await _body_of(request))))
        for refusal in (each for each in messages if isinstance(each, Refusal)):
            raise HTTPException(400, refusal.error)
        try:
            found = await batcher.wanted([each for each in messages if isinstance(each, Message)])
        except InputError as error:
            raise HTTPException(400, str(error)) from None
        return Response(json.dumps(vars(Wanted(predictor.id, found))), media_type="application/json")

    @app.get(_HEALTH)
    async def health() -> Health:
        """Which export is served. It needs no key, and is 200 for as long as messages are answered."""
        certified = bool(manifest.thresholds and manifest.thresholds.certified)
        about = predictor.id, manifest.run, manifest.created, certified, log.unlogged if log else None
        return Health("degraded" if log and log.problem else "ok", *about)

    @app.get("/metrics", response_class=Response)
    async def prometheus_metrics() -> Response:
        """In Prometheus's text format."""
        return Response(prometheus.generate_latest(metrics.registry), media_type=prometheus.CONTENT_TYPE_LATEST)

    return metrics.timing(_guarded(app, key))


def _request_schema() -> dict[str, Any]:
    """FastAPI would check the messages together, and refuse them all for one."""
    messages = {"type": "array", "maxItems": MOST_MESSAGES, "items": Message.model_json_schema()}
    schema = {"type": "object", "required": ["messages"], "properties": {"messages": messages}}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


async def _body_of(request: Request) -> bytes:
    too_large = HTTPException(413, f"the body is over {LARGEST_BODY:,} bytes; send fewer messages at a time")
    if int(request.headers.get("content-length", 0)) > LARGEST_BODY:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > LARGEST_BODY:
                raise too_large
    except ClientDisconnect:
        raise HTTPException(400, "the client left before the end of its request") from None
    return bytes(body)


def _messages_in(body: bytes) -> list[object]:
    try:
        content = json.loads(body)
    except (ValueError, RecursionError):
        raise HTTPException(400, f"the body is not JSON in UTF-8; send {_EXAMPLE}") from None
    if not isinstance(content, dict) or not isinstance(messages := content.get("messages"), list):
        raise HTTPException(400, f"the body has no list of messages; send {_EXAMPLE}")
    if len(messages) > MOST_MESSAGES:
        raise HTTPException(413, f"there are {len(messages):,} messages; send at most {MOST_MESSAGES} at a time")
    return messages


def _guarded(app: ASGIApp, key: str | None) -> ASGIApp:
    """Refuses a request before its body is read."""
    if key:
        detail = f"send the server's {KEY_VARIABLE} as the header `Authorization: Bearer KEY`"
    else:
        detail = f"without a key, this server answers only as localhost, and no site's page; set {KEY_VARIABLE}"
    status, headers = (401, {"WWW-Authenticate": "Bearer"}) if key else (403, None)
    refusal = Response(json.dumps({"detail": detail}), status, headers, "application/json")

    def lets_in(scope: Scope) -> bool:
        if not key:
            return is_local_request(dict(scope["headers"]))
        scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        has_key = scheme.lower() == b"bearer" and secrets.compare_digest(given.strip(), os.fsencode(key))
        return has_key or bool(scope["path"] == _HEALTH)

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        await (app if scope["type"] == "lifespan" or lets_in(scope) else refusal)(scope, receive, send)

    return guard


class _Metrics(Collector):
    def __init__(self, predictor: Predictor, batcher: Batcher) -> None:
        self._log, self.registry = predictor.log, prometheus.CollectorRegistry()
        ours: dict[str, Any] = {"namespace": "calibrant", "registry": self.registry}
        prometheus.Info("export", "The export that is served", **ours).info({"export": predictor.id})
        prometheus.Gauge("waiting_messages", "Messages in the queue", **ours).set_function(lambda: batcher.waiting)
        self._requests = prometheus.Counter("requests", f"Requests to {_PREDICT}", ["status"], **ours)
        self._seconds = prometheus.Histogram("request_seconds", "How long they took", **ours)
        self._answers = prometheus.Counter("answers", "Messages that were answered", ["decision"], **ours)
        self._errors = prometheus.Counter("errors", "Messages that got an error", ["fault"], **ours)
        self._down = prometheus.Counter("down", "Answers for which the classifier could not be asked", **ours)
        tenths = [step / 10 for step in range(1, 11)]
        self._confidence = prometheus.Histogram("confidence", "Of the answers", buckets=tenths, **ours)
        # A series that first appears at 1 has no rate to alert on.
        for decision in ("accept", "clarify", "reject") if predictor.manifest.thresholds else ("none",):
            self._answers.labels(decision)
        for fault in ("message", "server"):
            self._errors.labels(fault)
        prometheus.ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        if self._log:
            yield CounterMetricFamily("calibrant_unlogged", "Answers that the log lacks", self._log.unlogged)

    def count(self, answers: list[Answer | Refusal]) -> None:
        for each in answers:
            if isinstance(each, Refusal):
                self._errors.labels("server" if isinstance(each, Failure) else "message").inc()
            else:
                self._answers.labels(each.decision or "none").inc()
                self._down.inc(bool(each.down))
                self._confidence.observe(each.confidence)

    def timing(self, app: ASGIApp) -> ASGIApp:
        async def timed(scope: Scope, receive: Receive, send: Send) -> None:
            started = time.perf_counter()

            async def noting(event: Any) -> None:
                if event["type"] == "http.response.start":
                    self._requests.labels(event["status"]).inc()
                    self._seconds.observe(time.perf_counter() - started)
                await send(event)

            await app(scope, receive, noting if scope.get("path") == _PREDICT else send)

        return timed
