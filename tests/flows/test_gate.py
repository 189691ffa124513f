"""A run against its suite's baseline."""

import json

import pytest
from helpers import own_suite, plan_of, run_steps, sql

from calibrant.calibration.regression import Change
from calibrant.dashboards.report import build_report
from calibrant.flows.run import gate
from calibrant.flows.run.recording import Recorder
from calibrant.storage.results import tables
from calibrant.storage.runs import history
from calibrant.storage.store import Store


def night(store, run_id, content):
    """A run without Prefect, and what the gate says of it."""
    tables.create_tables(store)
    run_steps(content, store)
    plan = plan_of(content)
    history.record_start(store, run_id, plan.suite.name, plan.suite.model_dump_json(), "cpu", "")
    tables.append(store, "artifacts", run_id, [ref._asdict() for step in plan.steps for ref in step.outputs])
    Recorder(store, plan, run_id).write()
    history.record_end(store, run_id, "completed")
    return gate.apply_gate(store, plan.suite, run_id)


def answer(store, name):
    (block,) = (block for block in build_report(store).blocks() if block.about.name == name)
    return " ".join(row["text"] for row in block.rows)


@pytest.mark.slow
def test_shuffled_labels_are_a_regression_until_they_are_accepted(cli, tiny_model, tmp_path):
    store, content = Store(tmp_path / "store").create(), own_suite(tmp_path, tiny_model)
    assert night(store, "first", content) == [] and night(store, "again", content) == []
    own_suite(tmp_path, tiny_model, shuffled=0.5)
    assert night(store, "tolerated", content | {"regression_tolerance": 0.9}) == []
    (problem,) = night(store, "worse", content)
    assert problem.kind == "regression" and "worse than run first: accuracy went from" in problem.message
    outcomes = {row["run_id"]: row["outcome"] for row in sql(store.root, "FROM baseline_checks")}
    assert outcomes == {"again": "unchanged", "tolerated": "not_worse", "worse": "worse"}
    assert "Yes. It is worse" in answer(store, "baseline") and "calibrant baseline worse" in answer(store, "next")

    checked = cli("check", "first", "worse", "--method", "ts", "--store", store.root, "--format", "json", expect=1)[0]
    accuracy = json.loads(checked)[0]
    assert f"(by {100 * accuracy['low']:.1f} to {100 * accuracy['high']:.1f} points)" in problem.message

    # Neither of the last two runs needs the baseline's checkpoint.
    cli("store", "clean", "--store", store.root)
    assert [each.kind for each in night(store, "still", content)] == ["regression"]
    assert "still" in cli("baseline", "own", "--store", store.root)[0]
    assert night(store, "accepted", content) == [] and sql(store.root, "SELECT run_id FROM baselines") == [
        {"run_id": "still"}
    ]
    assert answer(store, "baseline").startswith("No.")

    cli("store", "clean", "--store", store.root)
    assert "no longer has" in cli("baseline", "first", "--store", store.root, expect=2)


def test_a_baseline_that_cannot_be_read_is_a_warning(finished, store_copy):
    store = Store(store_copy)
    (baseline,) = sql(store_copy, "FROM baselines")
    content = finished.content | {
        "methods": ["uncalibrated"],
        "models": [finished.content["models"][0] | {"name": "new"}],
    }
    content["resamples"] = 50
    assert night(store, "renamed", content) == []
    (path,) = store_copy.glob(f"artifacts/cell/{cell_of(store_copy, baseline['run_id'])}/calibrator.npz")
    path.write_bytes(b"")
    (problem,) = night(store, "later", content)
    assert problem.kind == "warning" and "calibrator.npz is damaged" in problem.message


def cell_of(store, run_id):
    return sql(store, "FROM cell_history WHERE run_id = ? AND method = 'uncalibrated'", run_id)[0]["cell"]


@pytest.mark.parametrize(("verdicts", "count"), [("wt", 0), ("wtt", 0), ("wwt", 1), ("w", 1)])
def test_most_seeds_must_be_worse(verdicts, count):
    by_seed = [[Change("accuracy", 9, 0.8, 0.6, 0.2, 0.1, 0.3, {"w": "worse", "t": "tie"}[each])] for each in verdicts]
    assert len(list(gate._losses(by_seed))) == count
