"""`calibrant host` with an int8 MiniLM and 8 clients: against `mlflow models serve`, and stopped under that load."""

import json
import os
import random
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException
from itertools import count
from pathlib import Path
from typing import Any

import psutil

import calibrant
from benchmarks.processes import run_suite
from benchmarks.setting import MINILM, Setting
from benchmarks.timing import Line
from calibrant.flows.servers.services import free_port

_CLIENTS, _ROUNDS, _SECONDS_A_ROUND, _STOPS = 8, 5, 3.0, 20
_SECONDS_TO_START = 300
_IDS = count()


def hosting(setting: Setting) -> Iterator[Line]:
    export = int8_export(setting)
    assert export.mlflow is not None
    texts = [text for (text,) in setting.corpus("clinc").test.at_most(2000, 0).examples]
    yield against_mlflow(export.folder, *export.mlflow, texts, setting.scratch)
    yield stopped_under_load(export.folder, texts, setting.scratch, _STOPS)


def int8_export(setting: Setting) -> calibrant.api.Export:
    dataset = {"name": "clinc", "limit": {"train": 3000, "validation": 1000, "test": 300}}
    suite = {"datasets": [dataset], "models": [{"id": MINILM, "finetune": "head"}], "methods": ["dac_plus"]}
    run_suite(setting, "store", suite | {"ood_sources": ["own"], "noise": {}, "oos_rate": 0.22, "resamples": 20})
    options: dict[str, Any] = {"runtime": "onnx-int8", "accept_at": 0.8, "mlflow": True}
    return calibrant.export("latest", setting.scratch / "int8", store=setting.scratch / "store", **options)


@dataclass
class _Server:
    process: psutil.Popen
    port: int
    path: str
    # From an id and a text to a request's body, and the key of the answers in its response.
    body: Callable[[str, str], object]
    answers_key: str
    # By id, the text and the decision of every answer that came back.
    answered: dict[str, tuple[str, Any]] = field(default_factory=dict)

    def cpu_seconds(self) -> float:
        return float(sum(sum(each.cpu_times()[:2]) for each in [self.process, *self.process.children(recursive=True)]))

    @contextmanager
    def under_load(self, texts: Sequence[str]) -> Iterator[None]:
        """Each client keeps a connection, and sends one message as soon as its last is answered."""
        done = threading.Event()

        def client() -> None:
            with closing(HTTPConnection("127.0.0.1", self.port)) as connection, suppress(OSError, HTTPException):
                while not done.is_set():
                    text = texts[(number := next(_IDS)) % len(texts)]
                    body = json.dumps(self.body(f"m{number}", text)).encode()
                    connection.request("POST", self.path, body, {"Content-Type": "application/json"})
                    (answer,) = json.load(connection.getresponse())[self.answers_key]
                    self.answered[f"m{number}"] = text, (answer["label"], answer["decision"])

        with ThreadPoolExecutor(_CLIENTS) as pool:
            clients = [pool.submit(client) for _ in range(_CLIENTS)]
            try:
                yield
            finally:
                done.set()
        for each in clients:
            each.result()


@contextmanager
def _started(*arguments: object, env: Mapping[str, str] | None = None) -> Iterator[tuple[psutil.Popen, int]]:
    port, path = free_port(), f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = [sys.executable, "-m", *map(str, arguments), "--port", str(port)]
    quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = psutil.Popen(command, env={**os.environ, "PATH": path, **(env or {})}, **quiet)
    deadline = time.monotonic() + _SECONDS_TO_START
    try:
        while not _is_healthy(port):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{' '.join(command)} did not start")
            time.sleep(0.1)
        yield process, port
    finally:
        with suppress(psutil.NoSuchProcess):
            for member in [*process.children(recursive=True), process]:
                member.kill()
        process.wait()


def _is_healthy(port: int) -> bool:
    with closing(HTTPConnection("127.0.0.1", port)) as connection, suppress(OSError):
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


@contextmanager
def _host(export: Path, log: Path) -> Iterator[_Server]:
    with _started("calibrant", "host", export, "--log", log) as started:
        yield _Server(*started, "/v1/predict", lambda name, text: {"messages": [{"id": name, "text": text}]}, "answers")


def against_mlflow(export: Path, tracking: str, model: str, texts: Sequence[str], scratch: Path) -> Line:
    """They take turns, after a round that warms them up. Only ours writes a decision log."""
    with ExitStack() as stack:
        serve = "mlflow", "models", "serve", "--env-manager", "local", "-m", model
        started = stack.enter_context(_started(*serve, env={"MLFLOW_TRACKING_URI": tracking}))
        theirs = _Server(*started, "/invocations", lambda _, text: {"inputs": [text]}, "predictions")
        ours = stack.enter_context(_host(export, scratch / "timed.jsonl"))
        _, *rounds = [[_round(server, texts) for server in (ours, theirs)] for _ in range(1 + _ROUNDS)]
    decided = dict(ours.answered.values())
    if any(decided.get(text, decision) != decision for text, decision in theirs.answered.values()):
        raise AssertionError("host and MLflow decide differently")
    rates, costs = [], []
    for side in zip(*rounds, strict=True):
        requests, seconds, cpu_seconds = map(sum, zip(*side, strict=True))
        rates.append(requests / seconds)
        costs.append(1000 * cpu_seconds / requests)
    ratios = [(mine[0] / mine[1]) / (peers[0] / peers[1]) for mine, peers in rounds]
    detail = f"{rates[0]:.0f} against {rates[1]:.0f}; by round {min(ratios):.2f} to {max(ratios):.2f}×; "
    detail += f"{costs[0]:.1f} ms of CPU time a request against {costs[1]:.1f}"
    stage = f"Requests a second, from {_CLIENTS} clients"
    return Line(stage, "`mlflow models serve`", f"{rates[0] / rates[1]:.2f}×", detail)


def _round(server: _Server, texts: Sequence[str]) -> tuple[float, float, float]:
    """Requests, seconds, and the server's CPU seconds."""
    before = len(server.answered), time.perf_counter(), server.cpu_seconds()
    with server.under_load(texts):
        time.sleep(_SECONDS_A_ROUND)
    return len(server.answered) - before[0], time.perf_counter() - before[1], server.cpu_seconds() - before[2]


def stopped_under_load(export: Path, texts: Sequence[str], scratch: Path, stops: int) -> Line:
    """Raises AssertionError unless each server exits 0, and the log has just the answers that were sent, once each."""
    log, chance, sent = scratch / "stopped.jsonl", random.Random(0), Counter[str]()
    for _ in range(stops):
        with _host(export, log) as server, server.under_load(texts):
            while len(server.answered) < _CLIENTS and server.process.poll() is None:
                time.sleep(0.02)
            time.sleep(chance.uniform(0, 0.4))
            server.process.terminate()
            if code := server.process.wait():
                raise AssertionError(f"host exited {code}")
        sent.update(list(server.answered))
    logged = Counter(json.loads(line)["id"] for line in log.read_text().splitlines())
    if logged != sent:
        raise AssertionError(f"the log lacks {(sent - logged).total()} answers, and has {(logged - sent).total()} more")
    figure = f"{len(sent):,} of {len(sent):,} answers logged once"
    return Line(f"SIGTERM under that load, {stops} times", "", figure, "It logged none that it did not send")
