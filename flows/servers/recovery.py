"""Closes what a killed or interrupted run left open, in the store and in Prefect.

Run as a module, with a store's path, by the guardian of a command that has died.
"""

import sys
import time
from contextlib import suppress
from typing import Any
from uuid import UUID

from prefect import State
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId, TaskRunFilter
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled, Crashed

from calibrant.storage.runs import history
from calibrant.storage.runs.live import LiveRun
from calibrant.storage.store import Store

_OPEN = TaskRunFilter.model_validate({"state": {"type": {"any_": ["PENDING", "RUNNING"]}}})
_ENDED = ["COMPLETED", "FAILED", "CRASHED", "CANCELLED"]
_PATIENCE_SECONDS = 20
_RECORDING_DELAY = 1.5


def recover(store: Store) -> None:
    """Marks every run of the store that has lost its process."""
    # On a full disk a run can clear its marker, yet fail to record its end.
    for run_id in sorted({*history.unended(store), *(live.run_id for live in LiveRun.all(store))}):
        if not (live := LiveRun(store, run_id)).is_alive:
            events = history.events_of(store, live.run_id)
            # It may have been stopped after its end, while it wrote its report or MLflow's copy.
            ending = live.ending if any(event["status"] != "running" for event in events) else None
            for event in events[:1]:
                close_in_prefect(event["prefect_flow_run"], "Its process ended before it did", ending)
            history.record_end(store, live.run_id, "crashed")
            live.clear()


def close_in_prefect(flow_run: str, reason: str, ending: str | None = None) -> None:
    """Ends a flow run that is still open, with its tasks. `ending` is a state as JSON, which replaces any other."""
    # It is not found when that run used another server.
    with get_client(sync_client=True) as client, suppress(ObjectNotFound):
        state = client.read_flow_run(UUID(flow_run)).state
        if ending:
            client.set_flow_run_state(UUID(flow_run), State.model_validate_json(ending), force=True)
        elif state is None or not state.is_final():
            stopped = Cancelled if state and state.is_cancelling() else Crashed
            client.set_flow_run_state(UUID(flow_run), stopped(message=reason), force=True)
        _crash_open_tasks(client, flow_run, reason)


def abandon_tasks(flow_run: str) -> None:
    """Marks the tasks that a stopped run leaves open."""
    # The server may not yet have recorded the latest ones.
    time.sleep(_RECORDING_DELAY)
    with get_client(sync_client=True) as client:
        _crash_open_tasks(client, flow_run, "The run was stopped")


def settle_tasks(flow_run: str, expected: int) -> None:
    """Task states reach the server in batches, and would be lost if it stopped first."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    ended = {"flow_runs": {"id": {"any_": [flow_run]}}, "task_runs": {"state": {"type": {"any_": _ENDED}}}}
    with get_client(sync_client=True) as client:
        while expected and time.monotonic() < deadline:
            if client.request("POST", "/task_runs/count", json=ended).json() >= expected:
                return
            time.sleep(0.2)
        _crash_open_tasks(client, flow_run, "Its worker never reported an end")


def _crash_open_tasks(client: Any, flow_run: str, reason: str) -> None:
    of_run = FlowRunFilter(id=FlowRunFilterId(any_=[UUID(flow_run)]))
    for task_run in client.read_task_runs(flow_run_filter=of_run, task_run_filter=_OPEN):
        client.set_task_run_state(task_run.id, Crashed(message=reason), force=True)


if __name__ == "__main__":
    recover(Store(sys.argv[1]).open())
