"""Closes what a killed or interrupted run left open, in the store and in Prefect.

Run as a module, with a store's path, by the guardian of a command that has died. A run with nothing to compute uses
this too, so Prefect is imported only where it is spoken to.
"""

import sys
import time
from contextlib import suppress
from typing import Any
from uuid import UUID

from calibrant.storage.runs import history
from calibrant.storage.runs.live import LiveRun
from calibrant.storage.store import Store

WITHOUT_PREFECT = "--without-prefect"
_ENDED = ["COMPLETED", "FAILED", "CRASHED", "CANCELLED"]
_PATIENCE_SECONDS = 20
_RECORDING_DELAY = 1.5


def recover(store: Store, with_prefect: bool = True) -> None:
    """Marks every run of the store that has lost its process. Without Prefect, flow runs are left for later."""
    for live, events in _dead_runs(store):
        if flow_run := events and events[0]["prefect_flow_run"]:
            if not with_prefect:
                continue
            # It may have been stopped after its end, while it wrote its report or MLflow's copy.
            ending = live.ending if any(event["status"] != "running" for event in events) else None
            close_in_prefect(str(flow_run), "Its process ended before it did", ending)
        history.record_end(store, live.run_id, "crashed")
        live.clear()


def has_dead_flow_runs(store: Store) -> bool:
    return any(event["prefect_flow_run"] for _, events in _dead_runs(store) for event in events)


def _dead_runs(store: Store) -> list[tuple[LiveRun, list[dict[str, Any]]]]:
    # On a full disk a run can clear its marker, yet fail to record its end.
    run_ids = sorted({*history.unended(store), *(live.run_id for live in LiveRun.all(store))})
    runs = (LiveRun(store, run_id) for run_id in run_ids)
    return [(live, history.events_of(store, live.run_id)) for live in runs if not live.is_alive]


def close_in_prefect(flow_run: str, reason: str, ending: str | None = None) -> None:
    """Ends a flow run that is still open, with its tasks. `ending` is a state as JSON, which replaces any other."""
    from prefect import State, get_client
    from prefect.exceptions import ObjectNotFound

    # It is not found when that run used another server.
    with get_client(sync_client=True) as client, suppress(ObjectNotFound):
        state = client.read_flow_run(UUID(flow_run)).state
        is_cancelled = bool(state and (state.is_cancelling() or state.is_cancelled()))
        if ending:
            client.set_flow_run_state(UUID(flow_run), State.model_validate_json(ending), force=True)
        elif state is None or not state.is_final():
            client.set_flow_run_state(UUID(flow_run), _cut_short(reason, is_cancelled), force=True)
        _end_open_tasks(client, flow_run, reason, is_cancelled)


def abandon_tasks(flow_run: str, is_cancelled: bool) -> None:
    """Marks the tasks that a stopped run leaves open."""
    from prefect import get_client

    # The server may not yet have recorded the latest ones.
    time.sleep(_RECORDING_DELAY)
    with get_client(sync_client=True) as client:
        _end_open_tasks(client, flow_run, "The run was stopped", is_cancelled)


def settle_tasks(flow_run: str, expected: int) -> None:
    """Task states reach the server in batches, and would be lost if it stopped first."""
    from prefect import get_client

    deadline = time.monotonic() + _PATIENCE_SECONDS
    ended = {"flow_runs": {"id": {"any_": [flow_run]}}, "task_runs": {"state": {"type": {"any_": _ENDED}}}}
    with get_client(sync_client=True) as client:
        while expected and time.monotonic() < deadline:
            if client.request("POST", "/task_runs/count", json=ended).json() >= expected:
                return
            time.sleep(0.2)
        _end_open_tasks(client, flow_run, "Its worker never reported an end")


def _end_open_tasks(client: Any, flow_run: str, reason: str, is_cancelled: bool = False) -> None:
    from prefect.client.schemas.filters import FlowRunFilter, TaskRunFilter

    of_run = FlowRunFilter.model_validate({"id": {"any_": [flow_run]}})
    still_open = TaskRunFilter.model_validate({"state": {"type": {"any_": ["PENDING", "RUNNING"]}}})
    for task_run in client.read_task_runs(flow_run_filter=of_run, task_run_filter=still_open):
        client.set_task_run_state(task_run.id, _cut_short(reason, is_cancelled), force=True)


def _cut_short(reason: str, is_cancelled: bool) -> Any:
    from prefect.states import Cancelled, Crashed

    return Cancelled(message=reason) if is_cancelled else Crashed(message=reason)


if __name__ == "__main__":
    recover(Store(sys.argv[1]).open(), with_prefect=WITHOUT_PREFECT not in sys.argv[2:])
