"""Methods, distances, noises, datasets and metrics in a file beside the suite."""

import os
import shutil
import subprocess
import sys

import pytest
from distributed import Client
from helpers import command, outputs_suite, plan_of, record_run, run_steps, running, sql, tiny_suite, write_suite

import calibrant
from calibrant.errors import InputError, describe_failure
from calibrant.flows.planning.plan import make_plan
from calibrant.flows.servers.services import free_port
from calibrant.storage.store import Store
from calibrant.suites.loading import load_suite
from calibrant.tasks.side_process import run_aside, stop_side_processes
from calibrant.tasks.step import StepContext

MINE = """
from __future__ import annotations

import random
from dataclasses import dataclass

import numpy as np
from scipy.special import log_softmax

from calibrant.calibrators import Calibrator
from calibrant.data import Corpus, Rows
from calibrant.distances import Distance
from calibrant.metrics import ece
from calibrant.noise import Noise


@dataclass
class Settings:
    least: float = 1.0


class Shrink(Calibrator):
    def __init__(self, gamma: float = 0.5):
        self.gamma = gamma

    def _log_proba(self, logits, distances):
        from scales import SCALE

        return log_softmax(logits * self.gamma * SCALE, axis=1)


class Soften(Calibrator):
    takes_distance = True

    def _log_proba(self, logits, distances):
        return log_softmax(logits / (Settings().least + distances), axis=1)


class Centre(Distance):
    def _fit(self, vectors, labels):
        self.centre_ = vectors.mean(0)

    def _measure(self, vectors):
        return np.linalg.norm(vectors - self.centre_, axis=1)


def my_ece(probabilities, labels):
    return ece(probabilities.max(1), probabilities.argmax(1) == labels)


def margin(probabilities, labels):
    return np.log(probabilities[np.arange(len(labels)), labels]).mean()


margin.higher_is_better = True


def undefined(probabilities, labels):
    return float("nan")


def failing(probabilities, labels):
    return {}["key"]


def per_row(probabilities, labels):
    return probabilities.max(1)


stutter = Noise({1: 2}, lambda times, max_words: lambda text, generator: text[0] * times + text)
unseeded = Noise({1: 2}, lambda times, max_words: lambda text, generator: text + random.choice("abc"))
shared = Noise({1: 2}, lambda times, most: (lambda g: lambda text, _: text + g.choice("abc"))(random.Random(0)))


def counting(reader):
    def rows(start):
        numbers = np.arange(start, start + 60)
        return Rows([(f"{('flight', 'hotel')[n % 2]} {n}",) for n in numbers], numbers % 2)

    return Corpus(("flight", "hotel"), rows(0), rows(100), rows(200))


def unreadable(reader):
    return open("no-such-file")
"""
ECES = "SELECT method, value FROM history WHERE run_id = ? AND eval_set = 'test' AND metric = 'ece'"


@pytest.fixture
def study(tmp_path, monkeypatch):
    """A suite of saved outputs, in the current folder with its code."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(MINE)
    (tmp_path / "scales.py").write_text("SCALE = 1.0\n")
    methods = ["uncalibrated", "mine.py:Shrink", "mine.py:Soften"]
    return outputs_suite(tmp_path, test_rows=100) | {"methods": methods, "distances": "mine.py:Centre", "resamples": 20}


def edit(path, old, new):
    """Keeps the file's time, so that Python would take its old bytecode for current."""
    before, text = path.stat(), path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def eces(store, run_id):
    return {row["method"]: row["value"] for row in sql(store, ECES, run_id)}


def compared(run, store):
    frame = calibrant.compare(run, store=store)
    rows = frame[(frame.eval_set == "test") & (frame.metric == "ece")]
    return dict(zip(rows.method, rows.value, strict=True)), "\n".join(frame.attrs["notes"])


def test_an_edit_computes_again_what_it_changed_and_nothing_else(study, tmp_path):
    store = Store(tmp_path / "store").create()

    def redone():
        return [step.name.replace("bot/saved/seed-0/", "") for step in run_steps(study, store)]

    assert "calibrate Shrink" in redone()
    edit(tmp_path / "mine.py", "class Shrink(Calibrator):", '# Mine.\nclass Shrink(Calibrator):\n    """Shrinks."""')
    assert redone() == []
    edit(tmp_path / "scales.py", "1.0", "2.0")
    assert redone() == ["calibrate Shrink"]
    edit(tmp_path / "mine.py", "least: float = 1.0", "least: float = 2.0")
    assert redone() == ["calibrate Soften/Centre"]
    edit(tmp_path / "mine.py", "vectors.mean(0)", "vectors.max(0)")
    assert redone() == ["index Centre", "calibrate Soften/Centre"]
    (tmp_path / "mine.py").rename(tmp_path / "renamed.py")
    study |= {"methods": ["renamed.py:Shrink", "renamed.py:Soften"], "distances": "renamed.py:Centre"}
    assert redone() == []


@pytest.mark.slow
def test_two_files_of_one_name_keep_their_own_neighbours(study, tmp_path):
    (other := tmp_path / "other").mkdir()
    shutil.copy(tmp_path / "mine.py", other)
    (other / "scales.py").write_text("SCALE = 2.0\n")
    with pytest.raises(InputError, match="'Shrink' twice; give each its own label"):
        plan_of(study | {"methods": ["mine.py:Shrink", "other/mine.py:Shrink"]})
    methods = ["uncalibrated", "mine.py:Shrink", {"name": "other/mine.py:Shrink", "label": "doubled"}]
    found = eces(tmp_path / "store", record_run(study | {"methods": methods}, tmp_path / "store"))
    assert found["doubled"] == pytest.approx(found["uncalibrated"]) != found["Shrink"]
    assert "scales" not in sys.modules and str(tmp_path) not in sys.path


@pytest.mark.slow
def test_a_run_keeps_its_figures_after_an_edit(study, tmp_path):
    store = tmp_path / "store"
    first = record_run(study | {"methods": ["mine.py:Shrink"], "metrics": "mine.py:my_ece"}, store)
    stored = eces(store, first)["Shrink"]
    (tmp_path / "scales.py").write_text("open('it ran', 'w')\nSCALE = 2.0\n")
    assert compared(first, store)[0]["Shrink"] == pytest.approx(stored)
    assert calibrant.thresholds(first, method="Shrink", oos_rate=0, max_error=0.2, store=store).certified.all()
    with pytest.raises(InputError, match=r"Shrink is in .*mine.py, and an export holds no code"):
        calibrant.export(first, tmp_path / "bot", method="Shrink", store=store)
    assert not (tmp_path / "it ran").exists() and not (tmp_path / "bot").exists()

    (tmp_path / "scales.py").write_text("SCALE = 0.01\n")
    second = record_run(study | {"methods": ["mine.py:Shrink"]}, store)
    wanted = "method == 'Shrink' and eval_set == 'test' and metric == 'brier'"
    old, new = (calibrant.compare(run, store=store).query(wanted).iloc[0] for run in (first, second))
    assert old["value"] < new["low"]
    assert calibrant.check(first, second, method="Shrink", store=store).verdict[0] == "tie"


@pytest.mark.slow
def test_only_the_user_who_ran_the_code_runs_it_again_from_a_store(study, tmp_path):
    (tmp_path / "scales.py").write_text("open('it ran', 'w').close()\nSCALE = 1.0\n")
    stored = eces(tmp_path / "store", record_run(study | {"metrics": "mine.py:my_ece"}, tmp_path / "store"))
    (tmp_path / "it ran").unlink()

    def compare(**env):
        command = [sys.executable, "-m", "calibrant", "compare", "latest", "--store", "store", "--format", "csv"]
        return subprocess.run(command, env=os.environ | env, capture_output=True, text=True, check=True)

    stranger = compare(XDG_STATE_HOME=str(tmp_path / "another home"))
    assert (
        not (tmp_path / "it ran").exists() and ",uncalibrated," in stranger.stdout and "Shrink" not in stranger.stdout
    )
    assert "left out my_ece: it is code from" in stranger.stderr and "Shrink" in stranger.stderr
    (tmp_path / "mine.py").unlink()
    assert f"{stored['Soften']:.8f}"[:-1] in compare().stdout


@pytest.mark.slow
def test_another_process_runs_the_code_as_it_was_planned(study, tmp_path, monkeypatch):
    expected = eces(tmp_path / "expected", record_run(study, tmp_path / "expected"))
    store, steps = Store(tmp_path / "store").create(), plan_of(study).steps
    (tmp_path / "mine.py").rename(tmp_path / "moved.py")
    edit(tmp_path / "scales.py", "1.0", "2.0")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another home"))
    try:
        for step in steps:
            run_aside(step, store)
    finally:
        stop_side_processes()
    (tmp_path / "moved.py").rename(tmp_path / "mine.py")
    edit(tmp_path / "scales.py", "2.0", "1.0")
    assert run_steps(study, store) == [] and eces(store.root, record_run(study, store.root)) == expected


@pytest.mark.slow
def test_a_deployed_flow_takes_each_edit_to_dask_workers_that_stay_up(study, prefect_env, tmp_path):
    address, store = f"tcp://127.0.0.1:{free_port()}", tmp_path / "store"
    suite = write_suite(tmp_path / "suite.yaml", study | {"metrics": "mine.py:my_ece"})
    # What a deployment calls, once for each scale.
    (tmp_path / "deployed.py").write_text(
        "from pathlib import Path\nfrom calibrant.flows.benchmark import benchmark\nfor scale in (1.0, 2.0):\n"
        f"    Path('scales.py').write_text(f'SCALE = {{scale}}')\n"
        f"    benchmark({str(suite)!r}, {str(store)!r}, dask={address!r})"
    )
    (home := tmp_path / "another machine").mkdir()
    apart = {"module": "dask", "env": prefect_env | {"XDG_STATE_HOME": str(home)}, "cwd": home, "log": home / "log"}
    worker = "worker", address, "--host", "127.0.0.1", "--no-nanny", "--nthreads", 1, "--resources", "CPU=1,GPU=1"
    with (
        running("scheduler", "--host", address, "--dashboard-address", "127.0.0.1:0", "--no-dashboard", **apart),
        running(*worker, "--no-dashboard", **apart) as process,
        Client(address, timeout=90, set_as_default=False) as client,
    ):
        client.wait_for_workers(1, 90)
        command(module="deployed", env=prefect_env)
    first, second = (row["run_id"] for row in sql(store, "FROM runs ORDER BY started_at"))
    (redone,) = sql(store, "FROM steps WHERE run_id = ? AND status = 'done'", second)
    assert redone["step"].endswith("Shrink") and redone["worker"].endswith(f":{process.pid}")
    assert eces(store, first)["Shrink"] != eces(store, second)["Shrink"] == eces(store, second)["uncalibrated"]


def test_a_metric_shares_the_resamples_of_ours_and_says_where_it_is_missing(study, tmp_path):
    store, metrics = tmp_path / "store", ["mine.py:my_ece", "mine.py:margin", "mine.py:undefined", "classwise_ece"]
    study |= {"methods": ["uncalibrated", "ts", "platt"], "metrics": metrics}
    record_run(study, store)
    rows = sql(store, "FROM leaderboard WHERE eval_set = 'test'")
    found = {(row["method"], row["metric"]): row for row in rows}
    for method in ("uncalibrated", "ts"):
        ours, mine, nll, margin = (found[method, metric] for metric in ("ece", "my_ece", "nll", "margin"))
        assert [mine[key] for key in ("value", "low", "high")] == pytest.approx(
            [ours[key] for key in ("value", "low", "high")], abs=1e-6
        )
        assert margin["low"] < margin["value"] == pytest.approx(-nll["value"])
        assert margin["behind_by"] == pytest.approx(nll["behind_by"])
        assert 0 < found[method, "classwise_ece"]["floor"] < 0.1
    assert not {("platt", "my_ece"), ("ts", "undefined")} & found.keys() and ("platt", "ece") in found
    problems = [(row["kind"], row["message"]) for row in sql(store, "FROM problems")]
    assert ("skipped", "not scored for platt, for lack of each class's probability") in problems
    assert ("warning", "undefined: it has no figure for test, being NaN or infinite there or on a resample") in problems

    edit(tmp_path / "mine.py", "probabilities.max(1), prob", "probabilities.min(1), prob")
    assert [step.subject.rpartition("/")[2] for step in run_steps(study, Store(store))] == ["uncalibrated", "ts"]


def test_a_metric_that_fails_says_where(study, tmp_path):
    store = Store(tmp_path / "store").create()
    with pytest.raises(KeyError) as failure:
        run_steps(study | {"metrics": "mine.py:failing"}, store)
    line = MINE.splitlines().index('    return {}["key"]') + 1
    assert describe_failure(failure.value) == f"KeyError: 'key' (at {tmp_path / 'mine.py'}, line {line}, in failing)"
    with pytest.raises(InputError, match="the metric per_row gave a ndarray; return one float"):
        run_steps(study | {"metrics": "mine.py:per_row"}, store)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("class Shrink(Shrink):\n def _fit(self, rows): self.model_ = Settings()", "keeps a Settings, which cannot be"),
        (
            "class Soften(Soften):\n def _fit(self, rows): self._log_proba = lambda z, d: log_softmax(z, 1)",
            "Soften answers",
        ),
        ("class Shrink(Shrink):\n def _log_proba(self, z, d): return z", "probabilities do not sum to 1"),
        ("class Shrink(Shrink):\n def _log_proba(self, z, d): return z * np.nan", "does not give one number a row"),
        (
            "class Centre(Centre):\n centre_ = 0\n def _fit(self, v, y): self._measure = lambda v: v.std(1)",
            "Centre ans",
        ),
    ],
)
def test_a_part_whose_figures_would_be_wrong_fails(study, tmp_path, code, message):
    (tmp_path / "mine.py").write_text(f"{MINE}\n{code}\n")
    with pytest.raises((InputError, TypeError), match=message):
        run_steps(study, Store(tmp_path / "store").create())


def test_a_dataset_and_a_noise_come_from_beside_the_suite_and_train_nothing_again(study, tiny_model, tmp_path):
    parts = {"datasets": ["mine.py:counting"], "noise": {"mine.py:stutter": 1}, "methods": "ts", "oos_rate": None}
    path = write_suite(tmp_path / "suite.yaml", tiny_suite(tiny_model, **parts))
    os.chdir(tmp_path.parent)

    def steps():
        return {step.name: step for step in make_plan(load_suite(str(path)), None, "cpu", "float32").steps}

    before, store = steps(), Store(tmp_path / "store").create()
    for name in ("prepare counting", copy := "corrupt counting/test/stutter-1/seed-0"):
        before[name].run(StepContext(store))
    assert before[copy].noisy.read(store.artifacts).examples[0][0].startswith(("fff", "hhh"))
    edit(tmp_path / "mine.py", "text[0] * times", "text[1] * times")
    changed = [step.stage for name, step in steps().items() if step.outputs != before[name].outputs]
    assert changed == ["corrupt", "embed", "calibrate"]


def test_a_dataset_in_a_file_is_a_source_of_out_of_scope_rows(study, tiny_model):
    plan = plan_of(tiny_suite(tiny_model, methods="dac", ood_sources="mine.py:counting"))
    assert plan.steps[-1].subject.endswith("dac/knn/counting-60") and not plan.problems


@pytest.mark.parametrize("noise", ["unseeded", "shared"])
def test_a_noise_that_ignores_its_seed_is_refused_while_planning(study, tiny_model, noise):
    with pytest.raises(InputError, match=f"the noise {noise} gives other texts each time"):
        plan_of(tiny_suite(tiny_model, methods="ts", noise={f"mine.py:{noise}": 1}))


@pytest.mark.parametrize(
    ("parts", "code", "message"),
    [
        ({"methods": "yours.py:Shrink"}, "", r"there is no file .*yours.py; put it beside the suite"),
        ({"methods": "mine:Shrink"}, "", "for your own code, write FILE.py:NAME"),
        ({"methods": "mine.Shrink"}, "", "for your own code, write FILE.py:NAME"),
        ({"metrics": "mine.py"}, "", "for your own code, write FILE.py:NAME"),
        ({"methods": "mine.py:Shrank"}, "", "did you mean 'Shrink'"),
        ({"methods": "mine.py:Centre"}, "", "must be a subclass of calibrant.calibrators.Calibrator or"),
        ({"methods": [{"name": "mine.py:Shrink", "gama": 1}]}, "", "option of Shrink 'gama'; did you mean 'gamma'"),
        ({"methods": "mine.py:Bare"}, "class Bare(Calibrator): pass", "abstract.*_log_proba"),
        ({"methods": "mine.py:Lax"}, "class Lax(Shrink):\n def __init__(self, a=1): pass", "keep the argument a"),
        ({"methods": [{"name": "mine.py:Shrink", "gamma": float("inf")}]}, "", "gamma of Shrink is inf, which"),
        ({}, "def broken(:", r"SyntaxError.*mine.py, line \d+"),
        ({}, "import no_such_library", r"No module named 'no_such_library' \(at .*mine.py, line \d+"),
        ({}, "raise SystemExit(3)", r"SystemExit: 3 \(at .*mine.py"),
        ({"metrics": "mine.py:Centre"}, "", "must be a function of"),
        ({"metrics": "mine.py:counting"}, "", r"must be a function of \(probabilities, labels\)"),
        ({"metrics": "mine.py:ece"}, "", "ece is a figure that every run has"),
        ({"metrics": ["mine.py:margin"] * 2}, "", "more than one metric is called 'margin'"),
        ({"noise": {"mine.py:margin": 1}}, "", "must be a calibrant.noise.Noise"),
    ],
)
def test_code_that_cannot_serve_is_refused_with_its_cause(study, tmp_path, parts, code, message):
    (tmp_path / "mine.py").write_text(f"{MINE}\n{code}\n")
    with pytest.raises(InputError, match=message):
        plan_of(study | parts)


def test_a_dataset_that_fails_says_where(study, tiny_model):
    with pytest.raises(InputError, match=r"unreadable cannot be read: FileNotFoundError.*line \d+, in unreadable"):
        plan_of(tiny_suite(tiny_model, datasets="mine.py:unreadable"))
