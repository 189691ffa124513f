"""Stops `serve` at seeded moments, and sees how the first scheduled run after each restart ends."""

import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from random import Random

import httpx

from benchmarks.timing import Line
from calibrant.flows.servers.prefect_server import password_file
from calibrant.storage.store import Store

_SECONDS_FOR_A_RUN = 900


def stops(store: Store, suite: Path, count: int) -> Iterator[Line]:
    """The suite runs every minute, and each stop falls in the minute after a run has completed."""
    chance, completed, under_way = Random(0), [], 0
    for _ in range(count + 1):
        with _serving(store, suite) as (process, api):
            # By now `serve` has closed what the stop left open, which Prefect counts as starting those runs.
            started = datetime.now(UTC).isoformat()
            completed.append(_first_ending(api, started) == "COMPLETED")
            if len(completed) <= count:
                time.sleep(chance.uniform(0, 60))
                under_way += bool(_runs(api, ["PENDING", "RUNNING"]))
                process.send_signal(chance.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM]))
                process.wait()
        print(f"start {len(completed)}: the next run completed: {completed[-1]}", file=sys.stderr, flush=True)
    detail = f"by SIGKILL or SIGTERM, {under_way} of them during a run"
    yield Line(f"Stopping `serve` {count} times", "the next run completes", f"{sum(completed[1:])} of {count}", detail)


@contextmanager
def _serving(store: Store, suite: Path) -> Iterator[tuple["subprocess.Popen[str]", httpx.Client]]:
    command = [
        sys.executable,
        "-m",
        "calibrant",
        "serve",
        str(suite),
        "--cron",
        "* * * * *",
        "--store",
        str(store.root),
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            url = process.stdout.readline().split()[-1]
            auth = httpx.BasicAuth(*password_file(store).read_text().split(":"))
            with httpx.Client(base_url=f"{url}/api", auth=auth, timeout=120, trust_env=False) as api:
                yield process, api
        finally:
            process.terminate()


def _first_ending(api: httpx.Client, since: str) -> str | None:
    """Of the runs that started. One that falls due while another is under way is cancelled, by design."""
    deadline = time.monotonic() + _SECONDS_FOR_A_RUN
    while time.monotonic() < deadline:
        if ended := _runs(api, ["COMPLETED", "FAILED", "CRASHED"], since):
            return ended[0]
        time.sleep(3)
    return None


def _runs(api: httpx.Client, states: list[str], since: str | None = None) -> list[str]:
    found = api.post("/flow_runs/filter", json={"flow_runs": {"state": {"type": {"any_": states}}}}).json()
    return [run["state_type"] for run in found if since is None or (run["start_time"] or "") > since]
