"""A run against its suite's baseline."""

import json
import re
from unittest.mock import patch

import pytest
from helpers import command, flow_run, outputs_suite, plan_of, record_run, sql, write_suite

from calibrant.calibration.regression import Change
from calibrant.dashboards.report import build_report
from calibrant.flows.run.gate import apply_gate, judge
from calibrant.flows.run.summary import summarise
from calibrant.storage.runs import history
from calibrant.storage.store import Store


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


def night(store, content):
    """A gated run without Prefect, and how it ends."""
    content = content | {"fail_on_regression": True}
    run_id, plan = record_run(content, store.root), plan_of(content)
    return summarise(store, plan, run_id, apply_gate(store, plan.suite, run_id))


def answers(store):
    blocks = (block for block in build_report(store).blocks() if block.kind == "words")
    return {block.about.name: " ".join(row["text"] for row in block.rows) for block in blocks}


@pytest.mark.slow
def test_a_worse_model_is_a_regression_until_it_is_accepted(cli, store, tmp_path):
    content = outputs_suite(tmp_path)
    first, again = night(store, content), night(store, content)
    outputs_suite(tmp_path, noise=2.5)
    tolerated, worse = night(store, content | {"regression_tolerance": 0.9}), night(store, content)
    assert [each.exit_code for each in (first, again, tolerated, worse)] == [0, 0, 0, 1]
    (problem,) = worse.regressions
    assert f"worse than run {first.run_id}: accuracy went from" in problem.message
    outcomes = {row["run_id"]: row["outcome"] for row in sql(store.root, "FROM baseline_checks")}
    assert outcomes == {again.run_id: "unchanged", tolerated.run_id: "not_worse", worse.run_id: "worse"}
    shown = answers(store)
    assert "Yes. It is worse" in shown["baseline"] and f"calibrant baseline {worse.run_id}" in shown["next"]

    flags = "--store", store.root
    checked = cli("check", first.run_id, worse.run_id, "--method", "ts", *flags, "--format", "json", expect=1)[0]
    accuracy = json.loads(checked)[0]
    assert f"(by {100 * accuracy['low']:.1f} to {100 * accuracy['high']:.1f} points)" in problem.message

    # Neither of the last two runs needs the baseline's outputs.
    cli("store", "clean", *flags)
    assert (still := night(store, content)).regressions
    assert still.run_id in cli("baseline", "own", *flags)[0]
    assert not night(store, content).problems
    assert sql(store.root, "SELECT run_id FROM baselines") == [{"run_id": still.run_id}]
    assert answers(store)["baseline"].startswith("No.")

    cli("store", "clean", *flags)
    assert "no longer has" in cli("baseline", first.run_id, *flags, expect=2)


@pytest.mark.parametrize(("ending", "reason"), [("interrupted", "cut short"), ("completed", "worse than the baseline")])
def test_export_warns_of_a_run_that_the_report_would_not_ship(cli, store, tmp_path, ending, reason):
    def warnings(*command):
        return cli(*command, "--store", store.root, "--method", "ts", "--max-error", 0.6, "--oos-rate", 0)[1]

    night(store, outputs_suite(tmp_path))
    assert "not ready" not in warnings("export", "own", "--out", tmp_path / "good")
    with patch.object(history, "record_end"):
        run_id = night(store, outputs_suite(tmp_path, noise=3)).run_id
    history.record_end(store, run_id, ending)
    for said in (warnings("export", "own", "--out", tmp_path / "bad"), warnings("thresholds", "own")):
        assert f"warning: saved of run {run_id} is not ready to ship." in said and reason in said
    if ending == "completed":
        history.accept_baseline(store, run_id)
        assert "not ready" not in warnings("thresholds", "own")


def test_all_new_test_rows_are_compared_unpaired(store, tmp_path):
    night(store, outputs_suite(tmp_path))
    worse = night(store, outputs_suite(tmp_path, seed=2, noise=4))
    assert worse.exit_code == 1 and re.search(r"accuracy went from [^;]* points, unpaired", str(worse.regressions))


def test_a_loss_that_few_rows_cannot_settle_does_not_pass(store, tmp_path):
    night(store, outputs_suite(tmp_path, test_rows=20))
    unsettled = night(store, outputs_suite(tmp_path, seed=1, noise=1.1, test_rows=20))
    (problem,) = unsettled.problems
    assert unsettled.exit_code == 3 and "More test rows would settle it" in problem.message
    assert answers(store)["baseline"].startswith("Perhaps.")


@pytest.mark.slow
def test_the_command_exits_3_and_prefect_says_unsettled(store, prefect_env, tmp_path):
    night(store, outputs_suite(tmp_path, test_rows=20))
    content = outputs_suite(tmp_path, seed=1, noise=1.1, test_rows=20) | {"fail_on_regression": True}
    suite = write_suite(tmp_path / "own.yaml", content)
    assert "unsettled: bot/saved: perhaps" in command("run", suite, "--store", store.root, env=prefect_env, expect=3)[1]
    (run,) = sql(store.root, "FROM latest_runs")
    assert flow_run(prefect_env, run["prefect_flow_run"])["state_name"] == "Unsettled"


@pytest.mark.slow
def test_a_renamed_better_model_passes_unless_the_baseline_cannot_be_read(store, tmp_path):
    first = night(store, content := outputs_suite(tmp_path))
    content |= {"models": [content["models"][0] | {"name": "new"}], "resamples": 50}
    outputs_suite(tmp_path, seed=1, noise=0.5)
    assert not night(store, content).problems
    assert [row["outcome"] for row in sql(store.root, "FROM baseline_checks")] == ["not_worse"]
    (cell,) = sql(store.root, "FROM cell_history WHERE run_id = ?", first.run_id)
    (store.root / f"artifacts/cell/{cell['cell']}/calibrator.npz").write_bytes(b"")
    later = night(store, content)
    assert later.exit_code == 3 and "calibrator.npz is damaged" in later.problems[0].message


@pytest.mark.parametrize(
    ("seeds", "expected"),
    [
        ("worse", "worse"),
        ("worse tie", "not_worse"),
        ("worse tie tie", "not_worse"),
        ("worse worse tie", "worse"),
        ("worse unsettled tie", "unsettled"),
    ],
)
def test_most_seeds_must_be_worse(seeds, expected):
    assert judge([[Change("accuracy", 9, 0.8, 0.6, 0.2, 0.1, 0.3, each)] for each in seeds.split()])[0] == expected
