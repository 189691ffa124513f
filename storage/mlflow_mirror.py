"""MLflow as a mirror of the results: a parent run for each run of a suite, and a child for each cell."""

import json
import os
import re
import sqlite3
from collections import defaultdict
from contextlib import closing
from datetime import UTC, datetime
from typing import Any

from filelock import FileLock

from calibrant._environment import set_defaults
from calibrant.errors import RunError
from calibrant.storage.results.database import connect_to_runs, query
from calibrant.storage.runs.live import LiveRun
from calibrant.storage.store import Store

_RUN_TAG = "calibrant.run_id"
_LONGEST_TAG = 5000
_DIMENSIONS = ("dataset", "model", "training", "seed", "split_seed", "method", "distance", "ood_source", "ood_size")
_STATUS = {"completed": "FINISHED", "failed": "FAILED"}
# With MLflow's own defaults, one call to a server that is down hangs for minutes.
_FEW_RETRIES = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1"}
_SECONDS_TO_ANSWER = 5


def local_uri(store: Store) -> str:
    # The URI's readers unquote it, and would end the path at a question mark.
    return "sqlite:///" + str(store.root / "mlflow" / "mlflow.db").replace("%", "%25").replace("?", "%3F")


def mark_pending(store: Store, run_id: str) -> None:
    (store.work / "unmirrored").mkdir(exist_ok=True)
    (store.work / "unmirrored" / run_id).touch()


def mirror_pending(store: Store) -> int:
    """Copies each ended run that MLflow lacks, and returns how many. If it raises, they stay pending."""
    with FileLock(store.work / "mlflow.lock"), connect_to_runs(store) as connection:
        client, mirrored = open_client(store), 0
        for marker in sorted((store.work / "unmirrored").glob("*")):
            if LiveRun(store, marker.name).is_alive:
                continue
            for run in query(connection, "FROM runs WHERE run_id = ?", marker.name):
                parent = _mirror(client, experiment_for(client, store, run["suite"]), connection, run)
                # Only a link, because the report quotes messages.
                if (report := store.report_of(marker.name)).exists():
                    client.set_tag(parent, "calibrant.report", report.as_uri())
                mirrored += 1
            marker.unlink()
        return mirrored


def create_local(store: Store) -> str:
    """Returns the page of MLflow's UI that lists the newest experiment's runs, since its home page shows none."""
    # Two processes that create one SQLite store at once both crash.
    with FileLock(store.work / "mlflow.lock"):
        newest = max((int(each.experiment_id) for each in open_client(store).search_experiments()), default=0)
    # 0 is MLflow's own, which stays empty, and the first suite to run will be 1.
    return f"/#/experiments/{newest or 1}/runs?workflowType=machine_learning"


def open_client(store: Store) -> Any:
    """Of the server at MLFLOW_TRACKING_URI, with MLflow's own variables for credentials and TLS, else the store's."""
    set_defaults(_FEW_RETRIES)
    from mlflow import MlflowClient

    if uri := os.environ.get("MLFLOW_TRACKING_URI"):
        client = MlflowClient(uri)
        _probe(client)
        return client
    (store.root / "mlflow").mkdir(exist_ok=True)
    _follow_move(store)
    return MlflowClient(local_uri(store))


def _probe(client: Any) -> None:
    """Only this first call is impatient. An upload may take as long as MLflow allows."""
    from mlflow.exceptions import MlflowException

    timeout = "MLFLOW_HTTP_REQUEST_TIMEOUT"
    is_ours = timeout not in os.environ
    set_defaults({timeout: str(_SECONDS_TO_ANSWER)})
    try:
        client.search_experiments(max_results=1)
    except MlflowException as error:
        if error.get_http_status_code() in (401, 403):
            raise RunError(
                "it refused the credentials: set MLFLOW_TRACKING_USERNAME and _PASSWORD, or _TOKEN"
            ) from None
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            raise RunError("its certificate cannot be checked: set MLFLOW_TRACKING_SERVER_CERT_PATH") from None
        raise
    finally:
        if is_ours:
            del os.environ[timeout]


def _follow_move(store: Store) -> None:
    """MLflow keeps absolute artifact paths, and has no call that changes them."""
    record, here = store.root / "mlflow" / "location", _artifact_root(store)
    if record.exists() and (before := record.read_text()) != here and record.with_name("mlflow.db").exists():
        with closing(sqlite3.connect(record.with_name("mlflow.db"))) as database, database:
            for table, column in (("experiments", "artifact_location"), ("runs", "artifact_uri")):
                database.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", (before, here))
    record.write_text(here)


def _artifact_root(store: Store) -> str:
    return (store.root / "mlflow" / "artifacts").as_uri()


def experiment_for(client: Any, store: Store, suite: str) -> str:
    """The id of a suite's experiment, which is made or restored if need be."""
    if client.tracking_uri.startswith("databricks"):
        # There an experiment is a path in the workspace.
        suite = f"/Shared/calibrant-{suite.replace('/', '-')}"
    if (experiment := client.get_experiment_by_name(suite)) is None:
        location = None if os.environ.get("MLFLOW_TRACKING_URI") else _artifact_root(store)
        return str(client.create_experiment(suite, location, {"mlflow.experimentKind": "custom_model_development"}))
    if experiment.lifecycle_stage == "deleted":
        client.restore_experiment(experiment.experiment_id)
    return str(experiment.experiment_id)


def _mirror(client: Any, experiment: str, connection: Any, run: dict[str, Any]) -> str:
    """Returns the parent's id."""
    run_id, started = run["run_id"], _milliseconds(run["started_at"])
    ended = _milliseconds(run["finished_at"] or run["started_at"])
    # Whatever an interrupted mirror left would count twice.
    for stale in client.search_runs([experiment], f"tags.`{_RUN_TAG}` = '{run_id}'", max_results=50_000):
        client.delete_run(stale.info.run_id)

    def create(name: str, tags: dict[str, str], parameters: dict[str, Any], metrics: list[Any]) -> str:
        from mlflow.entities import Metric, Param

        created = client.create_run(experiment, started, {_RUN_TAG: run_id, **tags}, name).info.run_id
        client.log_batch(
            created,
            [Metric(_safe(key), value, ended, step) for key, value, step in metrics],
            [Param(_safe(key), str(value)[:500]) for key, value in parameters.items() if value is not None],
        )
        return str(created)

    about = {key: run[key] for key in ("suite", "code_version", "device")} | json.loads(run["libraries"])
    worse = query(connection, "FROM problems WHERE run_id = ? AND kind = 'regression' ORDER BY subject", run_id)
    named = " ".join(f"{row['subject']} is {row['message']}." for row in worse)[:_LONGEST_TAG]
    # MLflow shows the note as the run's description.
    tags = {"calibrant.regression": named, "mlflow.note.content": named} if worse else {}
    parent = create(f"{run['suite']} {run_id}", tags, about, [])
    figures = defaultdict(list)
    for figure in query(connection, "FROM stored.figures WHERE run_id = ?", run_id):
        figures[figure["cell"]].append(figure)
    cells = """SELECT c.*, k.settings AS recipe FROM cell_history c
               LEFT JOIN checkpoints k USING (run_id, dataset, model, training, seed) WHERE run_id = ?"""
    for cell in query(connection, cells, run_id):
        dimensions = {key: cell[key] for key in _DIMENSIONS}
        # MLflow's lists and legends show only the start of a name.
        name = f"{cell['series']}, seed {cell['seed']}, {cell['dataset']}/{cell['model']}"
        # As text, since a swept null is a value too.
        swept = {key: str(value) for key, value in json.loads(cell["swept"]).items()}
        settings = json.loads(cell["recipe"] or "{}") | json.loads(cell["settings"]) | swept | dimensions
        fitted = [(f"fitted/{k}", v, 0) for k, v in json.loads(cell["parameters"]).items() if isinstance(v, float)]
        child = create(name, {"mlflow.parentRunId": parent}, settings, _metrics(figures[cell["cell"]]) + fitted)
        client.set_terminated(child, "FINISHED", ended)
    client.set_terminated(parent, _STATUS.get(run["status"], "KILLED"), ended)
    return parent


def _metrics(figures: list[dict[str, Any]]) -> list[tuple[str, float, int]]:
    """One name for each figure, and ECE and accuracy as curves over the noise level, with 0 for clean text."""
    metrics = [(f"{figure['eval_set']}/{figure['metric']}", figure["value"], 0) for figure in figures]
    for noise in {figure["noise"] for figure in figures} - {None}:
        metrics += [
            (f"by_level/{noise}/{figure['metric']}", figure["value"], figure["noise_level"] or 0)
            for figure in figures
            if figure["metric"] in ("ece", "accuracy") and (figure["noise"] == noise or figure["eval_set"] == "test")
        ]
    return metrics


def _safe(name: str) -> str:
    """One name that MLflow refuses would drop its whole batch."""
    return "/".join(re.sub(r"[^\w\- ]", "_", part) or "_" for part in name[:250].split("/"))


def _milliseconds(moment: datetime) -> int:
    return int(moment.replace(tzinfo=UTC).timestamp() * 1000)
