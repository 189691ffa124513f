"""Local servers on 127.0.0.1, which end with the command that started them."""

import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

import httpx

from calibrant.errors import InputError, RunError
from calibrant.storage.store import Store

HOST = "127.0.0.1"
_SECONDS_TO_START = 180
_LONGEST_LOG = 10**7
# Open lock files that each guardian keeps until its service has gone.
_HELD_BY_GUARDIANS: list[int] = []


class Service:
    """A command that runs under a guardian until the block ends, with its output in the store's `work/NAME.log`.

    `on_death` is a command to run if this process is killed, while the service is still up.
    """

    def __init__(self, store: Store, name: str, command: list[str] | None, on_death: list[str] | None = None) -> None:
        self.name = name
        self.log = store.work / f"{name}.log"
        guardian = str(Path(__file__).with_name("guardian.py"))
        with suppress(FileNotFoundError):
            if self.log.stat().st_size > _LONGEST_LOG:
                self.log.replace(self.log.with_suffix(".old.log"))
        with self.log.open("ab") as log:
            # Its own session, so that Ctrl-C leaves it up until the run has been marked as ended.
            self._guardian = subprocess.Popen(
                [sys.executable, "-P", guardian, json.dumps({"command": command, "on_death": on_death})],
                stdin=subprocess.PIPE, stdout=log, stderr=log, cwd=store.work, start_new_session=True,
                pass_fds=_HELD_BY_GUARDIANS,
            )  # fmt: skip

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(BrokenPipeError):
            self._guardian.communicate(b".")

    def check_alive(self) -> None:
        """Raises RunError if it has stopped."""
        if self._guardian.poll() is not None:
            raise RunError(f"{self.name} has stopped; see {self.log}")

    def wait_for(self, url: str) -> None:
        """Returns when it answers at `url`."""
        deadline = time.monotonic() + _SECONDS_TO_START
        # Plain HTTP, so it need load no certificates.
        with httpx.Client(trust_env=False, verify=False) as client:
            while time.monotonic() < deadline:
                self.check_alive()
                with suppress(httpx.TransportError):
                    if client.get(url).is_success:
                        return
                time.sleep(0.1)
        raise RunError(f"{self.name} did not start within {_SECONDS_TO_START} seconds; see {self.log}")


@contextmanager
def only_serving(store: Store) -> Iterator[None]:
    """Refuses a second `serve` on a store, and waits for the services of one that was killed to go."""
    import fcntl

    with (store.work / "serve.lock").open("w") as mine, (store.work / "services.lock").open("w") as theirs:
        try:
            fcntl.flock(mine, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"{store.root} is already being served; stop that first, or use another --store") from None
        fcntl.flock(theirs, fcntl.LOCK_EX)
        _HELD_BY_GUARDIANS.append(theirs.fileno())
        try:
            yield
        finally:
            _HELD_BY_GUARDIANS.remove(theirs.fileno())


def python_module(name: str, *arguments: str) -> list[str]:
    """The command that runs a module with this interpreter."""
    return [sys.executable, "-m", name, *arguments]


def web_app(name: str, port: int) -> list[str]:
    """The command that serves one of `apps.py`."""
    options = "--host", HOST, "--port", str(port), "--workers", "1", "--no-access-log"
    return python_module("uvicorn", "--factory", f"calibrant.flows.servers.apps:{name}", *options)


def free_port(preferred: int | None = None) -> int:
    """`preferred` if nothing listens there, else any."""
    with socket.socket() as probe:
        # As the servers do. The connections of one that has just stopped would otherwise hold its port for a minute.
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, preferred or 0))
        except OSError:
            probe.bind((HOST, 0))
        return int(probe.getsockname()[1])
