"""MLflow as a mirror of the results: a parent run for each run of a suite, and a child for each new cell."""

import glob
import json
import os
import re
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

from filelock import FileLock

from calibrant._environment import set_defaults
from calibrant.errors import RunError
from calibrant.hashing import key_of
from calibrant.storage.files import copy_empty_database, keep_empty_database, sqlite_uri
from calibrant.storage.results.database import connect_to_runs, query
from calibrant.storage.results.result_files import check_table
from calibrant.storage.runs.live import LiveRun
from calibrant.storage.store import Store

_RUN_TAG = "calibrant.run_id"
_CONTENT_TAG = "calibrant.content"
_LONGEST_TAG = 5000
_DIMENSIONS = ("dataset", "model", "training", "seed", "split_seed", "method", "distance", "ood_source", "ood_size")
_STATUS = {"completed": "FINISHED", "failed": "FAILED"}
# With MLflow's own defaults, one call to a server that is down hangs for minutes.
_FEW_RETRIES = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1"}
_SECONDS_TO_ANSWER = 5
_COLUMNS_WITH_PATHS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("tags", "value"),
    ("logged_models", "artifact_location"),
    ("model_versions", "storage_location"),
)
_CELLS = """
SELECT c.*, k.settings AS recipe FROM cell_history c LEFT JOIN stored.checkpoints k
  ON (k.run_id, k.dataset, k.model, k.training, k.seed) = (c.run_id, c.dataset, c.model, c.training, c.seed)
 AND coalesce(k.split_seed = c.split_seed, true)
WHERE c.run_id = ?"""
_MARKS = {"regression": "regressed: ", "unsettled": "unsettled: "}
_MAIN_FIGURES = """
SELECT eval_set || '/' || metric AS name, value FROM stored.figures
WHERE run_id = ? AND cell = ? AND noise IS NULL AND metric IN ('accuracy', 'ece', 'auroc')"""
_STRICTEST = """
FROM (SELECT unnest(['max_error', 'accepted']) AS name, unnest([max_error, test_accepted]) AS value
      FROM (FROM read_parquet(?) WHERE certified ORDER BY max_error LIMIT 1)) WHERE value IS NOT NULL"""
_OTHER_RUNS = """
SELECT run_id, list(cell) AS cells FROM runs JOIN stored.cells USING (run_id)
WHERE suite = ? AND run_id <> ? GROUP BY run_id, started_at ORDER BY started_at"""


def local_uri(store: Store) -> str:
    return sqlite_uri(store.root / "mlflow" / "mlflow.db")


def mark_pending(store: Store, run_id: str) -> None:
    (store.work / "unmirrored").mkdir(exist_ok=True)
    (store.work / "unmirrored" / run_id).touch()


def postpone(store: Store, run_id: str) -> bool:
    """Leaves a run that brings no news to the next copy, since importing MLflow would be half of its time.

    False if another run is waiting, and so the copy should be made now.
    """
    (store.work / "unmirrored" / run_id).write_text("postponed")
    with suppress(FileNotFoundError):
        return all(marker.stat().st_size for marker in (store.work / "unmirrored").iterdir())
    return False


def mirror_pending(
    store: Store, ending: str | None = None, on_progress: Callable[[float], None] = lambda _: None
) -> int:
    """Copies each ended run that MLflow lacks, and returns how many. If it raises, they stay pending.

    Args:
        ending: The caller's own run. Any other that is still alive is left to copy itself.
        on_progress: Takes the fraction that is done.
    """
    on_progress(0.0)
    with FileLock(store.work / "mlflow.lock"):
        markers = sorted((store.work / "unmirrored").glob("*"))
        markers = [each for each in markers if each.name == ending or not LiveRun(store, each.name).is_alive]
        client, mirrored = open_client(store), 0
        with connect_to_runs(store) as connection:
            for done, marker in enumerate(markers):
                for run in query(connection, "FROM runs WHERE run_id = ?", marker.name):
                    for fraction in _mirror(client, store, connection, run):
                        on_progress((done + fraction) / len(markers))
                    mirrored += 1
                marker.unlink()
        return mirrored


def create_local(store: Store) -> str:
    """Returns the page of MLflow's UI that lists the newest experiment's runs, since its home page shows none."""
    # Two processes that create one SQLite store at once both crash.
    with FileLock(store.work / "mlflow.lock"):
        newest = max((int(each.experiment_id) for each in open_client(store).search_experiments()), default=0)
    # 0 is MLflow's own, which stays empty, and the first suite to run will be 1.
    return page_of(str(newest or 1))


def page_of(experiment: str) -> str:
    """The page of MLflow's UI that lists an experiment's runs."""
    return f"/#/experiments/{experiment}/runs?workflowType=machine_learning"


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
    database = store.root / "mlflow" / "mlflow.db"
    is_migrated = database.exists() or copy_empty_database("mlflow", database)
    client = MlflowClient(local_uri(store))
    if not is_migrated:
        # Its default experiment names this folder, and is made again where it is missing.
        keep_empty_database("mlflow", database, "experiments")
    return client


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
    """MLflow keeps absolute paths, and has no call that changes them."""
    record, here = store.root / "mlflow" / "location", _artifact_root(store)
    if record.exists() and (before := record.read_text()) != here and record.with_name("mlflow.db").exists():
        old, new = (each.removesuffix("mlflow/artifacts") for each in (before, here))
        with closing(sqlite3.connect(record.with_name("mlflow.db"))) as database, database:
            tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
            for table, column in ((table, column) for table, column in _COLUMNS_WITH_PATHS if table in tables):
                database.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", (old, new))
    record.write_text(here)


def _artifact_root(store: Store) -> str:
    return (store.root / "mlflow" / "artifacts").as_uri()


def experiment_for(client: Any, store: Store, suite: str) -> str:
    """The id of a suite's experiment, which is made if need be."""
    if client.tracking_uri.startswith("databricks"):
        # There an experiment is a path in the workspace.
        suite = f"/Shared/calibrant-{suite.replace('/', '-')}"
    name, number = suite, 1
    # A deleted experiment keeps its name, and restoring it would bring back every run that it ever had.
    while experiment := client.get_experiment_by_name(name):
        if experiment.lifecycle_stage != "deleted":
            return str(experiment.experiment_id)
        name = f"{suite} ({(number := number + 1)})"
    location = None if os.environ.get("MLFLOW_TRACKING_URI") else _artifact_root(store)
    return str(client.create_experiment(name, location, {"mlflow.experimentKind": "custom_model_development"}))


class _Child(NamedTuple):
    cell: str
    name: str
    parameters: dict[str, Any]
    metrics: list[tuple[str, float, int]]


def _mirror(client: Any, store: Store, connection: Any, run: dict[str, Any]) -> Iterator[float]:
    """Yields the fraction that is done."""
    run_id, experiment = run["run_id"], experiment_for(client, store, run["suite"])
    started, ended = _milliseconds(run["started_at"]), _milliseconds(run["finished_at"] or run["started_at"])
    # Whatever an interrupted mirror left would count twice.
    for stale in _search(client, experiment, run_id):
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

    children = _children(connection, run_id)
    copied = _copied_before(client, experiment, connection, run, children)
    about = {key: run[key] for key in ("suite", "code_version", "device")} | json.loads(run["libraries"])
    choices, figures = _choices(store, connection, run_id)
    kinds = {row["kind"] for row in query(connection, "FROM problems WHERE run_id = ?", run_id)}
    # The list shows only the start of a name.
    name = "".join([*[mark for kind, mark in _MARKS.items() if kind in kinds][:1], f"{run['suite']} {run_id}"])
    parent = create(name, _parent_tags(store, connection, run_id, copied), about | choices, figures)
    fresh = [content for content in children if content not in copied]
    for done, content in enumerate(fresh):
        yield done / len(fresh)
        child, tags = children[content], {"mlflow.parentRunId": parent, _CONTENT_TAG: content}
        client.set_terminated(create(child.name, tags, child.parameters, child.metrics), "FINISHED", ended)
    client.set_terminated(parent, "FAILED" if "regression" in kinds else _STATUS.get(run["status"], "KILLED"), ended)


def _choices(store: Store, connection: Any, run_id: str) -> tuple[dict[str, str], list[tuple[str, float, int]]]:
    """Each model's chosen method as a parameter, and its main figures and strictest certificate as metrics."""
    advised = query(connection, "FROM stored.advised_history WHERE run_id = ?", run_id)
    files = {path.stem: path for path in check_table(store, "certificates", {row["cell"] for row in advised}).sound}
    parameters, metrics = {}, []
    for row in advised:
        prefix = f"chosen/{row['dataset']}/{row['model']}" if advised[1:] else "chosen"
        parameters[f"{prefix}/method"] = row["series"]
        figures = query(connection, _MAIN_FIGURES, run_id, row["cell"])
        if path := files.get(row["cell"]):
            figures += query(connection, _STRICTEST, glob.escape(str(path)))
        metrics += [(f"{prefix}/{each['name']}", each["value"], 0) for each in figures]
    return parameters, metrics


def _parent_tags(store: Store, connection: Any, run_id: str, copied: dict[str, str]) -> dict[str, str]:
    tags = {}
    if worse := query(connection, "FROM problems WHERE run_id = ? AND kind = 'regression' ORDER BY subject", run_id):
        tags["calibrant.regression"] = " ".join(f"{row['subject']} is {row['message']}." for row in worse)
    if copied:
        runs = ", ".join(sorted(set(copied.values())))
        tags["calibrant.unchanged"] = f"{len(copied)} fitted method(s) are unchanged, and are under the run(s) {runs}."
    if tags:
        # MLflow shows the note as the run's description.
        tags["mlflow.note.content"] = " ".join(tags.values())
    # Only a link, because the report quotes messages.
    if (report := store.report_of(run_id)).exists():
        tags["calibrant.report"] = report.as_uri()
    return {name: text[:_LONGEST_TAG] for name, text in tags.items()}


def _children(connection: Any, run_id: str) -> dict[str, _Child]:
    """One for each cell, by a hash of all that MLflow is told of it."""
    figures, children = defaultdict(list), {}
    for figure in query(connection, "FROM stored.figures WHERE run_id = ?", run_id):
        figures[figure["cell"]].append(figure)
    for cell in query(connection, _CELLS, run_id):
        dimensions = {key: cell[key] for key in _DIMENSIONS}
        # MLflow's lists and legends show only the start of a name.
        name = f"{cell['series']}, seed {cell['seed']}, {cell['dataset']}/{cell['model']}"
        # As text, since a swept null is a value too.
        swept = {key: str(value) for key, value in json.loads(cell["swept"]).items()}
        settings = json.loads(cell["recipe"] or "{}") | json.loads(cell["settings"]) | swept | dimensions
        fitted = [(f"fitted/{k}", v, 0) for k, v in json.loads(cell["parameters"]).items() if isinstance(v, float)]
        child = _Child(cell["cell"], name, settings, sorted(_metrics(figures[cell["cell"]]) + fitted))
        children[key_of(repr(child))] = child
    return children


def _copied_before(
    client: Any, experiment: str, connection: Any, run: dict[str, Any], children: dict[str, _Child]
) -> dict[str, str]:
    """Those of the children that MLflow has, each with the id of the run that brought it."""
    copied: dict[str, str] = {}
    wanted = f" AND tags.`{_CONTENT_TAG}` LIKE '%' AND attributes.status = 'FINISHED'"
    # MLflow sends every figure of each child that it finds, so only runs that may have one of these are asked for.
    for other in query(connection, _OTHER_RUNS, run["suite"], run["run_id"]):
        if not {child.cell for content, child in children.items() if content not in copied}.isdisjoint(other["cells"]):
            found = {each.data.tags[_CONTENT_TAG] for each in _search(client, experiment, other["run_id"], wanted)}
            copied |= dict.fromkeys(found & children.keys(), other["run_id"])
    return copied


def _search(client: Any, experiment: str, run_id: str, condition: str = "") -> Any:
    return client.search_runs([experiment], f"tags.`{_RUN_TAG}` = '{run_id}'{condition}", max_results=50_000)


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
