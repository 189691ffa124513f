"""Suite files, plans, and the one line that bad input gets."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT, SHARED, command, needs_shared, plan_of, processes_in, tiny_suite, write_suite

from calibrant.flows.servers.services import free_port
from calibrant.storage.store import Store
from calibrant.suites.loading import built_in_suites, load_suite
from calibrant.tasks.embed import PlannedModel
from calibrant.tasks.step import StepContext


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metods": ["ts"]}, "unknown key 'metods'; did you mean 'methods'?"),
        ({"datasets": ["clink"]}, "unknown dataset 'clink'; did you mean 'clinc'?"),
        ({"datasets": [{"name": "travel", "limt": 3}]}, "did you mean 'limit'?"),
        ({"datasets": [{"name": "travel", "limit": 5}]}, "k = 10, 5 training rows); lower k"),
        ({"datasets": [{"name": "travel", "label": "x"}]}, "add file, train or hub"),
        ({"datasets": ["travel", "travel"]}, "twice"),
        ({"datasets": []}, "at least 1 item"),
        ({"distances": [{"name": "knn", "k": 9999}]}, "k = 9999, 510 training rows"),
        ({"methods": ["dak"]}, "did you mean 'dac'?"),
        ({"methods": [{"name": "dac", "grid_ned": 2}]}, "did you mean 'grid_end'?"),
        ({"methods": [{"name": "dac", "phi": -1}]}, "phi must be >= 0"),
        ({"methods": [{"name": "dac", "grid_end": "far"}]}, "valid number"),
        ({"training": ["sngpp"]}, "did you mean 'sngp'?"),
        ({"noise": {"keybord": [1]}}, "did you mean 'keyboard'?"),
        ({"noise": {"random": [4]}}, "random has no level 4; use 1, 2, 3"),
        ({"ood_sources": ["ssst2"]}, "did you mean 'sst2'?"),
        ({"oos_rate": [0.1, 0.2]}, "oos_rate takes one number, and cannot be swept"),
        ({"ece_bins": [10, 20]}, "ece_bins takes one number, and cannot be swept"),
        ({"oos_rate": 22}, "oos_rate is 22; it should be less than 1"),
        ({"models": ["./nowhere"]}, "there is no model folder"),
        ({"models": [{"id": "a/b", "epochs": 0}]}, "models[0].epochs is 0"),
        ({"models": [{"learning_rate": 0.1}]}, "models[0].id is missing"),
    ],
)
def test_a_bad_suite(changes, message, cli, tiny_model, tmp_path):
    suite = write_suite(tmp_path / "suite.yaml", tiny_suite(tiny_model, **changes))
    assert message in cli("plan", suite, "--store", tmp_path / "store", expect=2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is not a suite"),
        (b"a: [1\nb: 2", "line 2"),
        (b"name: a\nname: b", "duplicate key"),
        (b"name: \xe9", "UTF-8"),
    ],
)
def test_a_bad_suite_file(content, message, cli, tmp_path):
    (tmp_path / "suite.yaml").write_bytes(content)
    assert message in cli("plan", tmp_path / "suite.yaml", expect=2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_is_read_as_people_mean_it(encoding, tmp_path):
    text = (
        "name: no\r\ndatasets: {name: t, file: t.csv, out_of_scope: 01}\r\nmodels: [{id: a/b, learning_rate: 2e-4}]\r\n"
    )
    (tmp_path / "suite.yaml").write_text(text, encoding)
    suite = load_suite(str(tmp_path / "suite.yaml"))
    assert (suite.name, suite.models[0].learning_rate, suite.datasets[0].out_of_scope) == ("no", 2e-4, ["01"])
    assert suite.datasets[0].file == str(tmp_path / "t.csv")


@pytest.mark.parametrize(
    ("remove", "options", "message"),
    [
        ("tokenizer.json", {}, "no tokenizer files"),
        ("model.safetensors", {}, "no model.safetensors"),
        ("config.json", {}, "no usable config.json"),
        (None, {"finetune": False}, "no classification head"),
        (None, {"max_length": 65}, "at most 64 tokens"),
    ],
)
def test_a_bad_model(remove, options, message, cli, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    if remove:
        (model / remove).unlink()
    suite = write_suite(tmp_path / "suite.yaml", tiny_suite(model, models=[{"id": "./model", **options}]))
    assert message in cli("plan", suite, expect=2)


def test_bad_arguments(cli, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "mine/results").mkdir(parents=True)
    assert "did you mean 'demo'?" in cli("run", "dmeo", expect=2)
    assert "--data and --model" in cli("run", expect=2)
    assert "cannot write to the store" in cli("run", "demo", "--store", tmp_path / "file/store", expect=2)
    assert "is not a store" in cli("run", "demo", "--store", tmp_path / "mine", expect=2)
    assert "no folder" in cli("plan", "clinc", "--data-dir", tmp_path / "none", expect=2)
    assert "no store at" in cli("sql", "FROM runs", "--store", tmp_path, expect=2)
    assert "22% is 0.22" in cli("compare", "x.npz", "--oos-rate", "22", expect=2)


@pytest.mark.slow
@pytest.mark.parametrize("missing", ["dataset", "model"])
def test_an_unreachable_hub_stops_the_run_before_it_starts(missing, tiny_model, tmp_path):
    content = tiny_suite(tiny_model, datasets=["clinc"]) if missing == "dataset" else tiny_suite("some/model")
    env = {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}", "HF_HOME": str(tmp_path / "cache")}
    _, err = command("run", write_suite(tmp_path / "s.yaml", content), "--store", tmp_path / "store", env=env, expect=2)
    assert err.count("\n") == 1 and ("--data-dir" if missing == "dataset" else "give a folder") in err
    assert not (tmp_path / "store/artifacts").exists() and not processes_in(tmp_path)


def test_plan_lists_what_is_stored_and_writes_nothing(cli, finished, tmp_path):
    stored, fresh = (
        json.loads(cli("plan", finished.suite, "--store", store, "--format", "json")[0])
        for store in (finished.store, tmp_path / "new")
    )
    assert {row["status"] for row in stored} == {"stored"} and {row["status"] for row in fresh} == {"to run"}
    assert next(row for row in fresh if row["stage"] == "finetune")["settings"]["learning_rate"] == 0.01
    assert not (tmp_path / "new").exists()


def test_every_shipped_suite_loads():
    names = [*built_in_suites(), *map(str, ROOT.glob("benchmarks/suites/*.yaml"))]
    assert {"demo", "clinc", "intent", "paper", "paper-small"} <= {load_suite(name).name for name in names}


def test_paper_small_has_every_experiment_of_paper():
    full, small = load_suite("paper"), load_suite("paper-small")
    assert [(d.name, d.noise) for d in full.datasets] == [(d.name, d.noise) for d in small.datasets]
    assert (full.training, full.methods, full.ablations) == (small.training, small.methods, small.ablations)


def test_ablations_add_no_training(tiny_model):
    ablations = [{"methods": "dac", "ood_sizes": [20, 50]}, {"methods": "dac", "distances": ["knn", "gmm"]}]
    plain, ablated = (plan_of(tiny_suite(tiny_model, ablations=each)) for each in ([], ablations))
    heavy = [[step.outputs for step in plan.steps if step.stage in ("finetune", "embed")] for plan in (plain, ablated)]
    assert heavy[0] == heavy[1]
    assert [(c.distance, c.step.spec.ood_size) for c in ablated.checkpoints[0].cells if c.step.is_ablation] == [
        ("knn", 20),
        ("knn", 50),
        ("gmm", 147),
    ]


def test_training_variants_reach_the_recipe(tiny_model):
    smoothed, sngp = plan_of(
        tiny_suite(tiny_model, training=["label_smoothing", {"name": "sngp", "ridge": 2}])
    ).checkpoints
    assert smoothed.checkpoint.finetune.recipe.label_smoothing == 0.1
    assert sngp.checkpoint.finetune.recipe.sngp.ridge == 2
    assert sngp.cells[0].step.unfitted().detect_by == "entropy"


@pytest.mark.parametrize(("margin", "shift", "warning"), [(9, 0, None), (1, 0, "under-trained"), (9, 1, "near chance")])
def test_under_training_is_noticed(margin, shift, warning, tiny_model, tmp_path, monkeypatch):
    store, plan = Store(tmp_path / "store").create(), plan_of(tiny_suite(tiny_model))
    plan.steps[0].run(StepContext(store))
    checkpoint = plan.checkpoints[0].checkpoint
    labels, classes = checkpoint.data.calibration.labels(store.artifacts), len(checkpoint.classes.names)
    monkeypatch.setattr(PlannedModel, "read", lambda *_: margin * np.eye(classes)[labels - shift])
    monkeypatch.setattr(PlannedModel, "warnings", lambda *_: ())
    found = list(checkpoint.warnings_after(store.artifacts))
    assert warning in found[0] if warning else not found


@pytest.mark.slow
@needs_shared
def test_the_papers_grid(tiny_model):
    content = load_suite("paper").model_dump(exclude_unset=True, exclude={"training", "methods", "ablations"})
    content["datasets"] = [dataset["name"] for dataset in content["datasets"]]
    plan = plan_of(content | {"models": [str(tiny_model)]}, SHARED / "data")
    sources = {s.data.spec.name: next(c.ood_source for c in s.cells if c.method == "dac") for s in plan.checkpoints}
    assert sources == {
        "sst2": "clinc",
        "20news": "sst2",
        "qqp": "snli",
        "snli": "qqp",
        "imdb": "clinc",
        "clinc": "sst2",
    }
    assert [p.subject for p in plan.problems if p.kind == "skipped"] == ["qqp/twitterppdb"]


def test_help_loads_nothing_heavy():
    code = "import sys, calibrant.cli.main as m; m.build_parser(); sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
