"""The monitor as a Prefect flow, for deployments and for the command alike. Prefect gets no word of a message."""

from functools import partial
from pathlib import Path
from typing import Any, Literal

from prefect import State, flow, get_run_logger
from prefect.artifacts import create_table_artifact
from prefect.events import emit_event
from prefect.states import Completed, Failed

from calibrant.flows.flow_runs import about_parameters, state_after, worker_path, worker_store
from calibrant.flows.monitor_pass import Findings, MonitorOptions, Reading, read_pass
from calibrant.monitoring.logs import LogFormat
from calibrant.monitoring.verdicts import ALARM, UNJUDGED, without_words
from calibrant.monitoring.windows import MonitoredExport
from calibrant.storage.results.monitor_results import Row, outside_reason
from calibrant.storage.results.tables import ESTIMATED
from calibrant.storage.store import Store

FLOW_NAME = "calibrant-monitor"
ALARM_EVENT = "calibrant.alarm"
_MOST_IN_TABLE = 100
_IN_EVENT = (
    "export",
    "export_id",
    "logs",
    "source",
    "window",
    "n",
    "oos_rate",
    "accuracy",
    "accepted_error",
    "max_error",
)


@flow(name=FLOW_NAME, persist_result=False)
def monitor(
    export: str,
    logs: str,
    time: str | None = None,
    every: Literal["hour", "day", "week", "month", "quarter"] | None = None,
    timezone: str = "UTC",
    time_format: str | None = None,
    text: list[str] | None = None,
    predicted: str | None = None,
    score: str | None = None,
    encoding: str | None = None,
    where: str | None = None,
    since: str | None = None,
    source: str | None = None,
    labels: str | None = None,
    no_texts: bool = False,
    model: str | None = None,
    store: str | None = None,
) -> Any:
    """Says how an export is doing from its logs, handling only what is new.

    Args:
        export: The absolute path of a folder that `calibrant export` wrote.
        logs: The absolute path of a file or a folder of logs.
        time: The column of times. By default it is found by its name.
        every: The length of a window. By default the shortest from a day on that has enough messages.
        timezone: Of the windows, and of times that have no offset.
        time_format: A strptime pattern, for dates that are ambiguous.
        text: The column of texts, or two for pairs.
        predicted: The column of a vendor's labels.
        score: The column of a vendor's scores.
        encoding: Of text files. By default it is detected.
        where: A JMESPath condition that picks the records.
        since: The date from which to read, such as 2026-03-01.
        source: The name under which the results are kept. By default the logs' path.
        labels: The absolute path of audit samples that have been labelled.
        no_texts: Keeps every word of the messages out of the results.
        model: The model's folder or Hub id, if the export holds none.
        store: The store's absolute path. By default the worker's CALIBRANT_STORE.
    """
    opened = worker_store(store)
    try:
        columns = [column.strip() for column in text or ()] or None
        settings = map(_typed, (predicted, score, encoding, where, since))
        form = LogFormat(_typed(time), _typed(timezone) or "UTC", _typed(time_format), columns, *settings)
        labelled = worker_path("`labels`", str(labels)) if _typed(labels) else None
        with about_parameters():
            options = MonitorOptions(worker_path("`logs`", logs), form, every, _typed(source), labelled, None, no_texts)
            monitored = MonitoredExport(worker_path("`export`", export), _typed(model))
        return final_state(logged_pass(monitored, options, opened))
    except Exception as error:  # Prefect would log whatever is raised
        return state_after(error, opened)


def _typed(field: str | None) -> str | None:
    """Prefect's form sends a field as it was pasted, and one that was cleared as an empty text."""
    return (field or "").strip() or None


def logged_pass(monitored: MonitoredExport, options: MonitorOptions, store: Store) -> Findings:
    """One pass, inside a flow run."""
    with read_pass(monitored, options, store) as reading:
        return finish_pass(reading, store)


def finish_pass(reading: Reading, store: Store) -> Findings:
    """Inside a flow run, whose log and table get the windows. Each new alarm is an event."""
    findings = reading.finish(partial(_announce, store))
    lines = (_status_line(window, outside_reason(window, store)) for window in findings.windows)
    for line in [*findings.notes, *lines]:
        get_run_logger().info("%s", line)
    if table := [_table_row(window, store) for window in findings.windows[::-1][:_MOST_IN_TABLE]]:
        description = "The latest windows. The share accepted is counted, and the other percentages are estimates."
        create_table_artifact(table, key="windows", description=description)
    return findings


def _table_row(window: Row, store: Store) -> Row:
    figures = {f"{name} %": window[name] and round(100 * window[name], 1) for name in ESTIMATED}
    about = {key: window[key] for key in ("window", "export_id", "status", "n")}
    return about | figures | {"reason": outside_reason(window, store)}


def final_state(findings: Findings) -> State[Any]:
    """How a pass shows in Prefect."""
    if (now := findings.now) is None:
        return Failed(name="Unjudged", message="This export served none of the messages in these logs")
    message = f"Now: {now}. {_status_line(dict(now.latest), without_words(now.latest['reason']))}"
    # Nothing is green that was not examined.
    if now.status in (ALARM, UNJUDGED):
        return Failed(name=now.status.title(), message=message)
    return Completed(message=message)


def _announce(store: Store, window: Row) -> None:
    name = Path(window["export"]).name
    resource = {"prefect.resource.id": f"calibrant.export.{name}", "prefect.resource.name": name}
    payload = {key: window[key] for key in _IN_EVENT} | {"reason": outside_reason(window, store)}
    emit_event(ALARM_EVENT, resource, payload=payload)


def _status_line(window: Row, reason: str) -> str:
    return ": ".join(filter(None, (window["window"], window["status"], reason)))
