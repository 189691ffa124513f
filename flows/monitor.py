"""The monitor as a Prefect flow, for deployments and for the command alike. Prefect gets no word of a message."""

from functools import partial
from pathlib import Path
from typing import Any, Literal

from prefect import State, flow, get_run_logger
from prefect.events import emit_event
from prefect.states import Completed, Failed

from calibrant.flows.flow_runs import state_after, worker_path, worker_store
from calibrant.flows.monitor_pass import Findings, MonitorOptions, run_pass
from calibrant.monitoring.logs import LogFormat
from calibrant.monitoring.windows import WARNING, MonitoredExport, without_words
from calibrant.storage.results.monitor_results import Row, outside_reason
from calibrant.storage.store import Store

FLOW_NAME = "calibrant-monitor"
ALARM_EVENT = "calibrant.alarm"
_IN_EVENT = ("export", "logs", "window", "n", "oos_rate", "accuracy", "accepted_error", "max_error")


@flow(name=FLOW_NAME, persist_result=False)
def monitor(
    export: str,
    logs: str,
    time: str | None = None,
    every: Literal["hour", "day", "week", "month"] | None = None,
    timezone: str = "UTC",
    time_format: str | None = None,
    text: list[str] | None = None,
    predicted: str | None = None,
    score: str | None = None,
    encoding: str | None = None,
    labels: str | None = None,
    no_texts: bool = False,
    model: str | None = None,
    store: str | None = None,
) -> Any:
    """Estimates how an export is doing from its logs, handling only what is new.

    Args:
        export: The absolute path of a folder that `calibrant export` wrote.
        logs: The absolute path of a file or a folder of logs.
        time: The column of times. Without it, the logs are one window.
        every: The length of a window. By default a day.
        timezone: Of the windows, and of times that have no offset.
        time_format: A strptime pattern, for dates that are ambiguous.
        text: The column of texts, or two for pairs.
        predicted: The column of a vendor's labels.
        score: The column of a vendor's scores.
        encoding: Of text files. By default it is detected.
        labels: The absolute path of audit samples that have been labelled.
        no_texts: Keeps every word of the messages out of the results.
        model: The model's folder or Hub id, if the export holds none.
        store: The store's absolute path. By default the worker's CALIBRANT_STORE.
    """
    opened = worker_store(store)
    try:
        form = LogFormat(time or None, timezone, time_format or None, text or None, predicted, score, encoding)
        labelled = worker_path("`labels`", labels) if labels else None
        options = MonitorOptions(worker_path("`logs`", logs), form, every, labels=labelled, no_texts=no_texts)
        return final_state(logged_pass(MonitoredExport(worker_path("`export`", export), model), options, opened))
    except Exception as error:  # Prefect would log whatever is raised
        return state_after(error, opened)


def logged_pass(monitored: MonitoredExport, options: MonitorOptions, store: Store) -> Findings:
    """Inside a flow run: one pass, with its windows in the run's log and an event for each new alarm."""
    findings = run_pass(monitored, options, store, partial(_announce, store))
    lines = (_status_line(window, outside_reason(window, store)) for window in findings.windows)
    for line in [*findings.notes, *lines]:
        get_run_logger().info("%s", line)
    return findings


def final_state(findings: Findings) -> State[Any]:
    """How a pass shows in Prefect."""
    if alarms := findings.alarms:
        count = f"{len(alarms)} of {len(findings.windows)} window(s), from {alarms[0]['window']}"
        latest = _status_line(alarms[-1], without_words(alarms[-1]["reason"]))
        return Failed(name="Alarm", message=f"{count}. {latest}")
    warnings = sum(window["status"] == WARNING for window in findings.windows)
    return Completed(message=f"No alarm in {len(findings.windows)} window(s), of which {warnings} have a warning")


def _announce(store: Store, window: Row) -> None:
    name = Path(window["export"]).name
    resource = {"prefect.resource.id": f"calibrant.export.{name}", "prefect.resource.name": name}
    payload = {key: window[key] for key in _IN_EVENT} | {"reason": outside_reason(window, store)}
    emit_event(ALARM_EVENT, resource, payload=payload)


def _status_line(window: Row, reason: str) -> str:
    return ": ".join(filter(None, (window["window"], window["status"], reason)))
