"""Lists that fan out, and how their settings reach SQL, MLflow and the commands."""

import json
import math
from pathlib import Path

import duckdb
import numpy as np
import pytest
from helpers import ROOT, command, plan_of, record_run, saved_arrays, sql, tiny_suite, write_suite
from hypothesis import given
from hypothesis import strategies as st

import calibrant
from calibrant.errors import InputError
from calibrant.storage.mlflow_mirror import open_client
from calibrant.storage.results.database_file import refresh_database
from calibrant.storage.results.tables import RESULT_COLUMNS
from calibrant.storage.store import Store
from calibrant.suites.loading import load_suite, parse_suite

BARE = {"name": "s", "datasets": "travel", "models": "a/b"}
MINE = """
from calibrant.calibrators import Detector
from calibrant.distances import NearestNeighbours

class Near(NearestNeighbours):
    def __init__(self, ks: list[int] | None = None):
        super().__init__(max(ks or [1]))
        self.ks = ks

class Blend(Detector):
    takes_distance = True

    def __init__(self, k=0.0, N=1, columns=(0,)):
        self.k, self.N, self.columns = k, N, columns

    def _score(self, logits, distances):
        return -self.k * distances[:, 0]
"""
ECE = "FROM results WHERE eval_set = 'test' AND metric = 'ece'"


def parsed(**changes):
    return parse_suite(BARE | changes, Path.cwd(), "suite")


def labels(entries):
    return [variant.label for entry in entries for variant in entry.variants]


def saved_suite(folder, test_seed=0, **changes):
    sizes = (60, 0), (150, 60), (100, 30)
    tests = {name: values for name, values in saved_arrays(test_seed, sizes=sizes).items() if name.startswith("test")}
    np.savez(folder / "outputs.npz", **saved_arrays(sizes=sizes) | tests)
    return {
        "name": "s",
        "datasets": "bot",
        "models": {"outputs": str(folder / "outputs.npz")},
        "resamples": 20,
    } | changes


def test_a_variant_is_labelled_as_if_it_were_written_alone():
    methods = [
        {"name": "dac", "grid_end": [1, "2e-1"], "max_ece_increase": [None, 0.5]},
        {"name": "dac", "label": "mine", "phi": [0.1234567, 0.1234568], "grid_end": 3},
        {"name": ["ts", "platt"]},
    ]
    assert labels(parsed(methods=methods).methods) == [
        "dac(grid_end=1,max_ece_increase=None)",
        "dac(grid_end=1,max_ece_increase=0.5)",
        "dac(grid_end=0.2,max_ece_increase=None)",
        "dac(grid_end=0.2,max_ece_increase=0.5)",
        "mine(phi=0.1234567)",
        "mine(phi=0.1234568)",
        "ts",
        "platt",
    ]


def test_a_key_that_takes_a_list_is_swept_by_a_list_of_lists():
    models = [{"id": ["a/b", "a/c"], "labels": ["x", "y"]}, {"id": "a/d", "labels": [None, ["y", "x"]]}]
    found = [(each.label, each.labels) for entry in parsed(models=models).models for each in entry.variants]
    assert found == [("b", ["x", "y"]), ("c", ["x", "y"]), ("d", None), ("d", ["y", "x"])]


@given(st.lists(st.integers(1, 99), min_size=1, max_size=3, unique=True), st.sampled_from([None, "mine"]))
def test_a_dumped_sweep_reads_back_the_same(values, label):
    entry = {"name": "dac", "phi": 2, "grid_end": values} | ({"label": label} if label else {})
    suite = parsed(methods=entry, models={"id": "a/b", "epochs": values, "batch_size": [None, 8]})
    dumped = json.loads(suite.model_dump_json())
    (method,) = dumped["methods"]
    again = parsed(methods=method.pop("options") | method, models=dumped["models"])
    assert labels(again.methods) == labels(suite.methods)
    assert [each.swept for each in again.models[0].variants] == [
        {"batch_size": size, "epochs": epochs} for size in (32, 8) for epochs in values
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"distances": {"name": "knn", "k": []}}, "k is an empty list"),
        ({"distances": {"name": "knn", "k": [1, [2]]}}, "k has a list within its list"),
        ({"distances": {"name": "knn", "k": [1, None]}}, "k of knn is None"),
        ({"distances": {"name": "knn", "kk": [1, 2]}}, "did you mean 'k'"),
        ({"distances": [{"name": "knn", "k": [1, 2]}, {"name": "knn", "k": 2}]}, r"has 'knn\(k=2\)' twice"),
        ({"methods": {"name": "dac", "phi": [1, -1]}}, "phi must be >= 0"),
        ({"models": {"id": "a/b", "learning_rate": [2e-5, "0.00002"]}}, "learning_rate has '2e-05' twice"),
        ({"models": {"id": "a/b", "epochs": [1, 0]}}, r"models\[0\].epochs is 0"),
        ({"split_seed": [1, 1]}, "split_seed has 1 twice"),
        ({"methods": {"name": "dac", "phi": [*range(999)], "grid_end": [*range(999)]}}, "998,001 variants"),
        (
            {"seeds": [*range(1000)], "ood_sizes": [*range(1, 501)], "methods": ["ts", "dac"]},
            r"up to 501,000 cell\(s\) on 1,000 checkpoint\(s\) \(methods: 2, seeds: 1,000, ood_sizes: 500\)",
        ),
    ],
)
def test_a_bad_sweep(changes, message):
    with pytest.raises(InputError, match=message):
        parsed(**changes)


def test_a_duplicate_key_is_refused_beside_a_merge(tmp_path):
    text = "datasets: travel\nmodels:\n- &shared {id: a/b, name: a, epochs: 1}\n- <<: *shared\n  name: b\n  epochs: 2\n"
    (tmp_path / "s.yaml").write_text(text)
    assert [model.epochs for model in load_suite(str(tmp_path / "s.yaml")).models] == [1, 2]
    (tmp_path / "s.yaml").write_text(text + "  epochs: 9\n")
    with pytest.raises(InputError, match='line 7: found duplicate key "epochs"'):
        load_suite(str(tmp_path / "s.yaml"))


def test_a_sweep_repeats_only_the_steps_that_its_setting_changes(tiny_model):
    def made(model=None, **changes):
        content = tiny_suite(tiny_model, **changes)
        content["models"][0] |= model or {}
        plan = plan_of(content)
        assert plan.suite.grid_size().cells == sum(len(each.cells) for each in plan.checkpoints)
        return {ref: step.stage for step in plan.steps for ref in step.outputs}

    def added(**changes):
        swept = made(**changes)
        assert swept.keys() >= plain.keys()
        return {stage for ref, stage in swept.items() if ref not in plain}

    plain = made()
    assert added(methods=["uncalibrated", "ts", {"name": "dac", "phi": [None, 1]}]) == {"calibrate"}
    assert added(distances={"name": "knn", "k": [1, 10]}) == {"index", "calibrate"}
    assert added(model={"learning_rate": [0.01, 0.02]}) == {"finetune", "embed", "index", "calibrate"}
    assert "prepare" in added(split_seed=[0, 1])


def test_each_setting_is_a_typed_column(tmp_path):
    methods = ["ts", {"name": "dac", "max_ece_increase": [None, 0.5], "grid_steps": 5}]
    content = saved_suite(tmp_path, methods=methods, distances={"name": "knn", "k": [2, 10]})
    record_run(content, store := tmp_path / "store")
    assert refresh_database(Store(store))
    with duckdb.connect(store / "results.duckdb", read_only=True) as shell:
        types = dict(row[:2] for row in shell.execute("DESCRIBE results").fetchall())
        found = shell.execute(f"SELECT method_family, max_ece_increase, k {ECE} ORDER BY ALL").fetchall()
    assert {name: types[name] for name in types.keys() - RESULT_COLUMNS} == {
        "k": "BIGINT",
        "max_ece_increase": "DOUBLE",
    }
    assert found == [*(("dac(grid_steps=5)", most, k) for most in (0.5, None) for k in (2, 10)), ("ts", None, None)]


def test_an_ablation_of_separate_entries_is_a_sweep(tiny_model):
    ablation = {"methods": {"name": "dac", "label": "free", "max_ece_increase": None}}
    ablation["distances"] = [{"name": "knn", "k": 1}, {"name": "knn", "k": 50}]
    content = tiny_suite(tiny_model, methods="dac", ablations=[ablation])
    cells = plan_of(content).checkpoints[0].cells
    assert [(cell.method, cell.swept) for cell in cells] == [
        ("dac", {"k": 10}),
        ("free", {"k": 1}),
        ("free", {"k": 50}),
    ]


@pytest.mark.slow
def test_the_best_setting_is_chosen_on_validation_rows_alone(tmp_path):
    methods = [{"name": "dac", "label": "mine", "phi": [50, 0.5, 0]}]
    chosen = []
    for test_seed in (0, 1):
        record_run(saved_suite(tmp_path, test_seed, methods=methods), store := tmp_path / f"store-{test_seed}")
        chosen.append(
            sql(store, "SELECT method, validation_brier, validation_auroc, best_setting FROM cells ORDER BY 1")
        )
    assert chosen[0] == chosen[1]
    best = min(chosen[0], key=lambda row: row["validation_brier"])
    assert [row for row in chosen[0] if row["best_setting"]] == [best]
    for asked, method in {"mine": best["method"], "dac": best["method"], "mine(phi=50)": "mine(phi=50)"}.items():
        found = calibrant.thresholds("s", method=asked, max_error=0.3, oos_rate=0.1, store=store)
        assert list(found["method"]) == [method]


@pytest.mark.slow
def test_a_plugins_options_are_swept_under_names_of_their_own(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    method = {"name": f"{tmp_path}/mine.py:Blend", "k": [-1, "2e-5"], "N": [3], "columns": [0, 1]}
    distances = [{"name": "knn", "k": [5]}, {"name": f"{tmp_path}/mine.py:Near", "ks": [[2, 3]]}]
    record_run(saved_suite(tmp_path, methods=method, distances=distances), tmp_path / "store")
    columns = "method_family, method_k, method_N, distance_k, ks, best_setting"
    rows = sql(tmp_path / "store", f"SELECT {columns} FROM results WHERE metric = 'auroc' ORDER BY ALL")
    # It only ranks, and is right to put far rows last.
    assert [tuple(row.values()) for row in rows] == [
        ("Blend(columns=[0, 1])", k, 3, *distance, k > 0)
        for k in (-1, 2e-5)
        for distance in ((5, None), (None, "[2,3]"))
    ]


@pytest.mark.slow
def test_splits_are_repeats(tmp_path):
    record_run(saved_suite(tmp_path, methods="ts", seeds=[0, 1], split_seed=[0, 1]), store := tmp_path / "store")
    rows = sql(store, f"{ECE} ORDER BY split_seed, seed")
    assert [(row["split_seed"], row["seed"]) for row in rows] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert len({row["value"] for row in rows}) == 4 and all(row["best_setting"] for row in rows)
    (pooled,) = sql(store, "FROM over_seeds WHERE eval_set = 'test' AND metric = 'ece'")
    assert pooled["seeds"] == 4 and pooled["spread"] == pytest.approx(np.std([r["value"] for r in rows], ddof=1))
    assert len(sql(store, "FROM predictions WHERE eval_set = 'test'")) == 4 * 100
    with pytest.raises(InputError, match=r"choose one with --split-seed 0\|1"):
        calibrant.thresholds("s", seed=1, store=store)
    found = calibrant.thresholds("s", method="ts", max_error=0.3, oos_rate=0.1, seed=1, split_seed=1, store=store)
    assert len(found) == 1


def test_repeats_that_repeat_nothing_and_a_sweep_that_reaches_no_cell_are_named(tiny_model):
    dataset = {"name": "bot", "train": str(ROOT / "examples/train.csv"), "traffic": str(ROOT / "examples/answers.csv")}
    changes = {"models": {"id": str(tiny_model), "finetune": "head"}, "distances": {"name": "knn", "k": [1, 2]}}
    content = tiny_suite(
        tiny_model, datasets=dataset | {"out_of_scope": "other"}, methods="ts", seeds=[0, 1], **changes
    )
    warnings = "\n".join(map(str, plan_of(content).problems))
    assert "spread is too small" in warnings and "k: it is swept, but no cell has it" in warnings


def test_a_seed_draws_the_rows_that_fit_a_frozen_model(tiny_model):
    def data(seeds):
        plan = plan_of(tiny_suite(tiny_model, models={"id": str(tiny_model), "finetune": "head"}, seeds=seeds))
        assert not [problem for problem in plan.problems if "spread" in problem.message]
        return [each.data for each in plan.checkpoints]

    repeats = data([0, 1, 2])
    assert len({frozenset(each.named["calibration"].examples) for each in repeats}) == 3
    assert len({(each.train, each.sets["test"]) for each in repeats}) == 1
    # So a grid can be split by seed.
    assert [each.sets for each in (*data([0]), *data([2]))] == [repeats[0].sets, repeats[2].sets]


@pytest.mark.slow
def test_a_swept_model_from_the_command_to_mlflow_and_an_export(tiny_model, tmp_path, cli):
    content = tiny_suite(tiny_model, methods=["uncalibrated", "ts"], noise={}, resamples=20)
    content["models"][0] |= {"learning_rate": [1e-7, 0.01], "epochs": 3}
    content["training"] = {"name": "label_smoothing", "alpha": [0.05]}
    suite, store = write_suite(tmp_path / "s.yaml", content), tmp_path / "store"
    assert "up to 4 cell(s) on 2 checkpoint(s) (models: 2, methods: 2)" in cli("plan", suite, "--store", store)[1]
    command("run", suite, "--store", store)

    with duckdb.connect(store / "results.duckdb", read_only=True) as shell:
        found = shell.execute(
            f"SELECT learning_rate, alpha, best_setting {ECE} AND method = 'ts' ORDER BY 1"
        ).fetchall()
    # The model that has learnt nothing has the lower top-label Brier score.
    assert found == [(1e-7, 0.05, False), (0.01, 0.05, True)]
    board = sql(store, "FROM leaderboard WHERE eval_set = 'test' AND metric = 'accuracy'")
    assert len(board) == 4 and len({row["model"] for row in board}) == 1
    client = open_client(Store(store))
    children = client.search_runs([client.get_experiment_by_name("tiny").experiment_id], "params.method = 'ts'")
    assert {(run.data.params["learning_rate"], run.data.params["alpha"]) for run in children} == {
        ("1e-07", "0.05"),
        ("0.01", "0.05"),
    }

    best, worst = (f"label_smoothing(alpha=0.05,learning_rate={rate})" for rate in ("0.01", "1e-07"))
    export = calibrant.export("tiny", tmp_path / "bot", method="ts", store=store)
    assert any(f"{best} is best on validation rows" in note for note in export.notes)
    changes = calibrant.check("tiny", "tiny", method="ts", training=(best, worst), store=store)
    assert "worse" in set(changes["verdict"]) and all(map(math.isfinite, changes["new"]))


@pytest.mark.slow
def test_plan_counts_the_steps_of_a_large_grid(cli, tmp_path):
    content = saved_suite(tmp_path, methods={"name": "dac", "phi": [*range(101)]}, seeds=[*range(10)])
    out, err = cli("plan", write_suite(tmp_path / "s.yaml", content), "--store", tmp_path / "store")
    assert err.startswith("The grid has up to 1,010 cell(s) on 10 checkpoint(s)")
    assert out.splitlines()[-1].split() == ["calibrate", "to", "run", "1010"]
