"""Local servers on 127.0.0.1, which end with the command that started them."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

import httpx
from filelock import FileLock

from calibrant._environment import set_defaults
from calibrant.errors import InputError, RunError, one_line
from calibrant.storage.store import Store

HOST = "127.0.0.1"
_SECONDS_TO_START = 180
# With the server's own defaults, most task records of a quick run are lost when it stops.
_SERVER_SETTINGS = {
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "500",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
}


class Service:
    def __init__(self, store: Store, name: str, command: list[str] | None, on_death: list[str] | None = None) -> None:
        self.name = name
        self.log = store.work / f"{name}.log"
        guardian = str(Path(__file__).with_name("guardian.py"))
        with self.log.open("ab") as log:
            # Its own session, so that Ctrl-C leaves it up until the run has been marked as ended.
            self._guardian = subprocess.Popen(
                [sys.executable, "-I", guardian, json.dumps({"command": command, "on_death": on_death})],
                stdin=subprocess.PIPE, stdout=log, stderr=log, cwd=store.work, start_new_session=True,
            )  # fmt: skip

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(BrokenPipeError):
            self._guardian.communicate(b".")

    def check_alive(self) -> None:
        if self._guardian.poll() is not None:
            raise RunError(f"{self.name} has stopped; see {self.log}")

    def wait_for(self, url: str) -> None:
        deadline = time.monotonic() + _SECONDS_TO_START
        with httpx.Client(trust_env=False) as client:
            while time.monotonic() < deadline:
                self.check_alive()
                with suppress(httpx.TransportError):
                    if client.get(url).is_success:
                        return
                time.sleep(0.1)
        raise RunError(f"{self.name} did not start within {_SECONDS_TO_START} seconds; see {self.log}")


class PrefectServer(Service):
    """The server at PREFECT_API_URL, or else the store's own.

    Make it before importing Prefect, which reads its settings then. It boots until `wait` is called.
    """

    def __init__(self, store: Store, port: int | None = None) -> None:
        self.is_own = not os.environ.get("PREFECT_API_URL")
        # Two servers that create one database at once both fail.
        self._starting = FileLock(store.work / "prefect.lock")
        command = None
        if self.is_own:
            self._starting.acquire()
            port = free_port(port)
            set_defaults(_SERVER_SETTINGS)
            os.environ |= {"PREFECT_HOME": str(store.root / "prefect"), "PREFECT_API_URL": f"http://{HOST}:{port}/api"}
            os.environ["NO_PROXY"] = os.environ["no_proxy"] = ",".join(filter(None, [_no_proxy(), HOST]))
            command = python_module("prefect", "server", "start", "--host", HOST, "--port", str(port))
        self.api_url = os.environ["PREFECT_API_URL"].rstrip("/")
        self.url = self.api_url.removesuffix("/api")
        super().__init__(store, "prefect", command, python_module("calibrant.flows.servers.recovery", str(store.root)))

    def wait(self) -> None:
        if self.is_own:
            self.wait_for(f"{self.api_url}/health")
            self._starting.release()
            return
        from prefect import get_client

        with get_client(sync_client=True) as client:
            if error := client.api_healthcheck():
                raise InputError(
                    f"no Prefect server answers at {self.api_url} ({one_line(error, 80)}); "
                    "start it, or unset PREFECT_API_URL to use a local one"
                )


def python_module(name: str, *arguments: str) -> list[str]:
    return [sys.executable, "-m", name, *arguments]


def free_port(preferred: int | None = None) -> int:
    with socket.socket() as probe:
        try:
            probe.bind((HOST, preferred or 0))
        except OSError:
            probe.bind((HOST, 0))
        return int(probe.getsockname()[1])


def _no_proxy() -> str | None:
    return os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
