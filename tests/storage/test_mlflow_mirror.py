import shutil
from collections import Counter

import mlflow
import pytest
from helpers import ROOT, outputs_suite, record_run, sql, vendor_suite
from mlflow import MlflowClient

import calibrant
from calibrant.flows.monitor_pass import MonitorOptions, run_pass
from calibrant.monitoring.windows import MonitoredExport
from calibrant.storage.mlflow_mirror import local_uri, mark_pending, mirror_pending, open_client
from calibrant.storage.mlflow_model import log_model
from calibrant.storage.results.tables import append
from calibrant.storage.runs.reports import keep_report
from calibrant.storage.store import Store

pytestmark = pytest.mark.slow


def runs_in(store, experiment="own"):
    client = MlflowClient(local_uri(store))
    return client.search_runs([client.get_experiment_by_name(experiment).experiment_id])


def counted(store, experiment="own"):
    return Counter(run.data.tags["calibrant.run_id"] for run in runs_in(store, experiment))


def test_the_mirror_over_reruns_a_rebuild_a_move_and_a_deletion(cli, tmp_path):
    store, suite = Store(tmp_path / "store"), outputs_suite(tmp_path) | {"resamples": 20}

    def run(**changes):
        run_id = record_run(suite | changes, store.root)
        keep_report(store, run_id, "page")
        mark_pending(store, run_id)
        assert mirror_pending(store) == 1
        return run_id

    first, same, wider = run(), run(), run(methods=["ts", "uncalibrated"])
    assert counted(store) == {first: 2, same: 1, wider: 2}
    (parent,) = [each for each in runs_in(store) if each.data.tags["calibrant.run_id"] == same]
    assert first in parent.data.tags["mlflow.note.content"]
    cli("store", "mirror", "--store", store.root)
    assert counted(store) == {first: 2, same: 1, wider: 2}

    store = Store(shutil.copytree(store.root, tmp_path / "copy"))
    client = open_client(store)
    for each in runs_in(store):
        for link in filter(None, (each.info.artifact_uri, each.data.tags.get("calibrant.report"))):
            assert link.startswith(f"{store.root.as_uri()}/")

    client.delete_experiment(client.get_experiment_by_name("own").experiment_id)
    last = run()
    assert counted(store, "own (2)") == {last: 2} and not counted(store)


@pytest.fixture(scope="module")
def vendor_store(tmp_path_factory):
    """With an export beside it. Its tests keep to their own experiments, since MLflow's database is slow to make."""
    folder = tmp_path_factory.mktemp("vendor")
    suite = vendor_suite(ROOT / "examples/answers.csv", None) | {"reference_encoder": None, "methods": ["platt"]}
    record_run(suite | {"max_error": 0.45}, folder / "store")
    calibrant.export("bot", folder / "bot", method="platt", store=folder / "store")
    return Store(folder / "store")


def test_a_parent_has_the_choice_and_shows_a_regression_in_the_list(vendor_store):
    (shown,) = sql(vendor_store.root, "FROM certificates JOIN summary USING (run_id, series)")

    def parent():
        mark_pending(vendor_store, shown["run_id"])
        mirror_pending(vendor_store)
        return next(run for run in runs_in(vendor_store, "bot") if "mlflow.parentRunId" not in run.data.tags)

    run = parent()
    assert (run.info.status, run.data.params["chosen/method"]) == ("FINISHED", "platt")
    figures = [run.data.metrics[f"chosen/{name}"] for name in ("test/accuracy", "test/ece", "max_error", "accepted")]
    assert figures == [shown["accuracy"], shown["ece"], 0.45, shown["test_accepted"]]
    for kind, status, mark in (("unsettled", "FINISHED", "unsettled"), ("regression", "FAILED", "regressed")):
        append(vendor_store, "problems", shown["run_id"], [{"kind": kind, "subject": "bot", "message": "worse"}])
        assert ((info := parent().info).status, info.run_name) == (status, f"{mark}: bot {shown['run_id']}")


def test_windows_are_apart_by_their_length_and_an_alarm_is_not_green(vendor_store):
    export = MonitoredExport(vendor_store.root.parent / "bot")
    for every in ("week", "month"):
        findings = run_pass(export, MonitorOptions(ROOT / "examples/logs", every=every), vendor_store)
        runs = runs_in(vendor_store, "monitor-bot")
        (parent,) = (run.info for run in runs if run.info.run_name.startswith(f"by {every}: {findings.now} (logs,"))
        children = [run.info for run in runs if run.data.tags.get("mlflow.parentRunId") == parent.run_id]
        assert parent.status == "FAILED" and len(children) == len(findings.windows)
        if every == "week":
            weeks = {each.run_name: (each.status, each.run_id) for each in children}
    assert (weeks["2026-W10"][0], weeks["alarm: 2026-W13"][0]) == ("FINISHED", "FAILED")
    # A later pass takes an alarm for no unfinished copy.
    assert {run_id for _, run_id in weeks.values()} < {run.info.run_id for run in runs} and len(runs) == 2 + 4 + 1


def test_a_models_signature_is_that_of_its_answers(vendor_store):
    before = mlflow.get_tracking_uri()
    try:
        model = mlflow.pyfunc.load_model(log_model(vendor_store, vendor_store.root.parent / "bot")[1])
    finally:
        mlflow.set_tracking_uri(before)
    (answer,) = model.predict({"id": [7], "text": ["cancel my flight"], "predicted": ["cancel_flight"], "score": [0.9]})
    outputs = model.metadata.signature.outputs
    assert outputs.input_names() == list(answer) and answer["label"] == "cancel_flight"
    assert None not in [answer[name] for name in outputs.required_input_names()]
