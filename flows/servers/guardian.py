"""Runs a service for as long as the command that asked for it lives, even if that one is killed.

The command holds this process's standard input, which the system closes however the command ends.
It writes a byte first when all is well; otherwise `on_death` runs while the service is still up.
This file is run by path and imports nothing of calibrant, so that it starts at once.
"""

import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import psutil

_SECONDS_TO_CLEAN_UP = 20
_SECONDS_TO_STOP = 4
_SECONDS_TO_DIE = 1


def guard(command: list[str] | None, on_death: list[str] | None) -> None:
    service = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0) if command else None
    released = threading.Event()

    def wait_for_command() -> None:
        if not os.read(0, 1) and on_death:
            with suppress(subprocess.TimeoutExpired):
                subprocess.run(on_death, timeout=_SECONDS_TO_CLEAN_UP, check=False)
        released.set()

    signal.signal(signal.SIGTERM, lambda *_: released.set())
    threading.Thread(target=wait_for_command, daemon=True).start()
    while not released.wait(0.1) and (service is None or service.poll() is None):
        pass
    if service is not None:
        _stop(service)


def _stop(service: "subprocess.Popen[bytes]") -> None:
    # A Prefect worker gives each run a process group of its own.
    descendants = _descendants(service.pid) if service.returncode is None else []
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(service.pid, signal.SIGTERM)
        service.wait(_SECONDS_TO_STOP)
    if service.returncode is None:
        descendants += _descendants(service.pid)
    with suppress(ProcessLookupError):
        os.killpg(service.pid, signal.SIGKILL)
    for process in descendants:
        with suppress(psutil.Error):
            process.kill()
    service.wait()
    # Their locks are how the next command tells a run that has ended from one that is slow.
    psutil.wait_procs(descendants, _SECONDS_TO_DIE)


def _descendants(pid: int) -> list[psutil.Process]:
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return []


if __name__ == "__main__":
    guard(**json.loads(sys.argv[1]))
