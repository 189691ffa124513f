"""The real command against real Prefect, DuckDB and MLflow."""

import json
from importlib.metadata import version

import duckdb
import numpy as np
import pytest
from helpers import FIGURES, command, in_prefect, outputs_suite, processes_in, record_run, sql
from mlflow import MlflowClient

from calibrant import metrics
from calibrant.storage.mlflow_mirror import local_uri
from calibrant.storage.runs.reports import keep_report
from calibrant.storage.store import Store


def test_it_ends_on_one_table_with_no_chatter_and_no_process(finished):
    ours = ("Running tiny", "warning: travel", "Run 2", "Report: ", "The lowest Brier")
    ours += "Comparing with the baseline", "Writing the report", "Copying to MLflow"
    for line in filter(None, finished.err.splitlines()):
        assert line.startswith(ours) or "step(s) to run" in line or " travel" in line, line
    assert [line.split()[0] for line in finished.out.splitlines()[-6:-2]] == ["uncalibrated", "ts", "dac", "dac_plus"]
    assert finished.out.count("(chosen)") == 1
    assert not processes_in(finished.store)


def test_results_open_in_a_plain_duckdb(finished):
    with duckdb.connect(finished.store / "results.duckdb", read_only=True) as connection:
        found = dict(connection.sql("SELECT eval_set, list(DISTINCT metric) FROM results GROUP BY ALL").fetchall())
        accuracies = connection.sql("SELECT DISTINCT accuracy FROM summary").fetchall()
    assert {"accuracy", "ece", "nll", "brier"} <= set(found["test"]) == set(found["keyboard-3"])
    assert set(found["out_of_scope"]) == {"auroc", "prauc", "fpr95", "prauc_ood", "fpr95_ood"}
    assert len(accuracies) == 1 and accuracies[0][0] > 0.3


def test_figures_follow_from_the_stored_predictions(finished):
    rows = sql(finished.store, "FROM predictions WHERE method = 'dac'")
    test, outside = ([row for row in rows if row["eval_set"] == name] for name in ("test", "out_of_scope"))
    (summary,) = sql(finished.store, "FROM summary WHERE method = 'dac'")
    assert summary["ece"] == pytest.approx(
        metrics.ece([r["confidence"] for r in test], [r["label"] == r["predicted"] for r in test])
    )
    assert summary["auroc"] == pytest.approx(metrics.auroc([r["score"] for r in test], [r["score"] for r in outside]))
    assert len(test) == 306 and all(row["text"] for row in rows)

    roc = sql(finished.store, "SELECT false_positive_rate x, true_positive_rate y FROM roc WHERE method = 'dac'")
    x, y = np.array(sorted([(0, 0), *((point["x"], point["y"]) for point in roc)])).T
    assert np.trapezoid(y, x) == pytest.approx(summary["auroc"], abs=0.005)
    right = [row["correct"] for row in sorted(test, key=lambda row: -row["score"])]
    curve = sql(finished.store, "FROM risk_coverage WHERE method = 'dac' AND eval_set = 'test'")
    assert len(curve) == 25
    for point in curve:
        assert point["risk"] == pytest.approx(1 - np.mean(right[: round(point["coverage"] * len(test))]))


def test_the_curve_the_edit_rate_and_the_versions_are_kept(finished):
    assert sql(finished.store, "SELECT count(*) AS n, sum(chosen::INT) AS chosen FROM phi_curves") == [
        {"n": 201, "chosen": 1}
    ]
    assert 0.05 < sql(finished.store, "FROM row_sets WHERE row_set = 'keyboard-3'")[0]["character_edit_rate"] < 0.2
    (run,) = sql(finished.store, "FROM runs")
    assert run["status"] == "completed" and json.loads(run["libraries"])["torch"] == version("torch")


def test_prefect_has_named_tasks_their_graph_and_the_table(finished):
    tasks = {
        name: rest
        for name, *rest in in_prefect(finished.store, "SELECT name, id, state_type, task_inputs FROM task_run")
    }
    assert tasks.keys() == {row["step"] for row in sql(finished.store, "FROM steps")}
    assert {state for _, state, _ in tasks.values()} == {"COMPLETED"}
    assert tasks["finetune travel/tiny-bert/seed-0"][0] in tasks["embed travel/tiny-bert/seed-0"][2]
    assert in_prefect(finished.store, "SELECT name, state_type FROM flow_run") == [("tiny", "COMPLETED")]
    artifacts = dict(in_prefect(finished.store, "SELECT type, data FROM artifact"))
    assert "| dac_plus " in artifacts["markdown"] and float(artifacts["progress"]) == 100
    (report,) = finished.store.glob("reports/*.html")
    assert f"(/reports/{report.name})" in artifacts["markdown"] and "(/mlflow/#/experiments/1/" in artifacts["markdown"]


def test_mlflow_has_a_parent_and_a_child_for_each_cell(finished):
    client = MlflowClient(local_uri(Store(finished.store)))
    runs = client.search_runs([client.get_experiment_by_name("tiny").experiment_id])
    (parent,) = [run for run in runs if "mlflow.parentRunId" not in run.data.tags]
    children = {run.data.params["method"]: run.data for run in runs if run is not parent}
    expected = {row["method"]: row["ece"] for row in sql(finished.store, "FROM summary")}
    assert {method: data.metrics["test/ece"] for method, data in children.items()} == expected
    assert {data.tags["mlflow.parentRunId"] for data in children.values()} == {parent.info.run_id}
    assert children["dac"].params["learning_rate"] == "0.01" and "fitted/phi" in children["dac"].metrics
    (report,) = finished.store.glob("reports/*.html")
    assert parent.data.tags["calibrant.report"] == report.as_uri()
    assert not any(client.list_artifacts(run.info.run_id) for run in runs)


@pytest.mark.slow
def test_a_rerun_on_a_moved_store_loads_no_model_and_counts_nothing_twice(finished, store_copy):
    out, err = command(
        "run", finished.suite, "--store", store_copy, "--format", "json", env={"PYTHONPROFILEIMPORTTIME": "1"}
    )
    imported = {line.rpartition("|")[2].strip() for line in err.splitlines() if line.startswith("import time:")}
    assert "0 step(s) to run" in err and "calibrant.flows.planning" in imported
    assert imported.isdisjoint({"prefect", "torch", "transformers", "mlflow", "sklearn", "scipy.special._ufuncs"})
    assert len(in_prefect(store_copy, "SELECT id FROM flow_run")) == 1
    assert "warning: MLflow" not in err and "warning: report" not in err
    assert len(json.loads(out)) == 4 and sql(store_copy, FIGURES) == finished.figures
    assert len(sql(store_copy, "FROM history")) == 2 * len(finished.figures)
    assert [row["change"] for row in sql(store_copy, "FROM changes")] == [0] * len(finished.figures)
    (report,) = {path.resolve() for path in store_copy.glob("reports/*")}
    assert f"Report: {report}" in err


@pytest.mark.slow
def test_unchanged_reruns_share_one_report_that_every_runs_link_opens(tmp_path):
    store, runs = Store(tmp_path / "store"), []
    for seed in (0, 1, 1, 1):
        runs.append(record_run(outputs_suite(tmp_path, seed), store.root))
        keep_report(store, runs[-1], f"page {len(runs)}")
    moved = Store(store.root.rename(tmp_path / "moved"))
    assert [moved.report_of(run).read_text() for run in runs] == ["page 1", "page 4", "page 4", "page 4"]
    assert sum(not path.is_symlink() for path in moved.root.glob("reports/*")) == 2
