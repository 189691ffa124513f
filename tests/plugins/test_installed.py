"""Another package's calibrator, distance, noise and dataset, found through its entry points."""

import importlib
import json
import os
import sys

import pytest
from helpers import ROOT, command, flow_run, outputs_suite, sql, tiny_suite, write_suite

from calibrant.catalogue import Registry
from calibrant.errors import InputError

MODULE = """
import os

import numpy as np

from calibrant.calibrators import TopLabelCalibrator
from calibrant.data import Corpus, Rows
from calibrant.distances import Distance
from calibrant.noise import Noise


class BaseRate(TopLabelCalibrator):
    def _fit(self, rows):
        if os.environ.get("BROKEN"):
            raise ZeroDivisionError("on purpose")
        self.rate_ = float(np.clip(rows.clean.correct.mean(), 0.01, 0.99))

    def _log_odds(self, logits, distances):
        return np.full(len(logits), np.log(self.rate_ / (1 - self.rate_)))


class FromCentre(Distance):
    def _fit(self, vectors, labels):
        self.centre_ = vectors.mean(0)

    def _measure(self, vectors):
        return np.linalg.norm(vectors - self.centre_, axis=1)


STUTTER = Noise({1: 2}, lambda times, max_words: lambda text, random: text[0] * times + text)


def counting(reader):
    def rows(start):
        numbers = np.arange(start, start + 60)
        return Rows([(f"{('flight', 'hotel')[n % 2]} {n}",) for n in numbers], numbers % 2)

    return Corpus(("flight", "hotel"), rows(0), rows(100), rows(200), default_ood_source="travel")
"""
ENTRY_POINTS = {"calibrators": "base_rate = extras:BaseRate", "distances": "centre = extras:FromCentre"}
ENTRY_POINTS |= {"noises": "stutter = extras:STUTTER", "datasets": "counting = extras:counting"}


def install(folder, package, entry_points):
    (about := folder / f"{package}-1.0.dist-info").mkdir()
    (about / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
    (about / "entry_points.txt").write_text("".join(f"[calibrant.{k}]\n{v}\n" for k, v in entry_points.items()))


def test_an_edit_is_seen_within_one_process_whatever_bytecode_there_is(tmp_path, monkeypatch):
    (package := tmp_path / "edited_kit").mkdir()
    (package / "__init__.py").write_text("from .parts import one, other")
    (package / "parts.py").write_text("from .values import N\ndef one(): return N\ndef other(): return 0\n")
    (values := package / "values.py").write_text("N = 1")
    install(tmp_path, "edited_kit", {"tested": "one = edited_kit:one\nother = edited_kit:other"})
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)

    def registry():
        return Registry("part", "calibrant.tested", lambda part: None, {})

    def edit(number):
        before = values.stat()
        values.write_text(f"N = {number}")
        os.utime(values, ns=(before.st_atime_ns, before.st_mtime_ns))

    assert importlib.import_module("edited_kit").one() == 1
    parts, pinned = registry(), []
    for number in (2, 3):
        edit(number)
        pinned.append({name: parts.pin(name, tmp_path) for name in ("one", "other")})
    assert [parts.get(each["one"])() for each in pinned] == [2, 3] and pinned[0]["other"] == pinned[1]["other"]
    with pytest.raises(InputError, match="one: the plugin has changed since the run was planned"):
        registry().get(pinned[0]["one"])


@pytest.mark.slow
def test_commands_on_a_run_survive_broken_plugins_and_never_show_an_edited_one_s_figures(tmp_path, prefect_env):
    (tmp_path / "extras.py").write_text(MODULE)
    (tmp_path / "unimportable.py").write_text("1 / 0")
    methods = "base_rate = extras:BaseRate\nunimportable = unimportable:Method"
    install(tmp_path, "extras", {"calibrators": methods, "classifiers": "gone = unimportable:Kind"})
    env = prefect_env | {"PYTHONPATH": os.pathsep.join(map(str, (tmp_path, ROOT / "src")))}
    suite = write_suite(tmp_path / "suite.yaml", outputs_suite(tmp_path) | {"methods": "base_rate", "resamples": 20})
    command("run", suite, env=env, cwd=tmp_path)
    command("export", "own", "--method", "base_rate", "--out", "bot", env=env, cwd=tmp_path)
    assert json.loads((tmp_path / "bot/calibrant.json").read_text())["method"] == "base_rate"

    err = command("compare", "outputs.npz", env=env | {"BROKEN": "1"}, cwd=tmp_path)[1]
    assert "'unimportable' does not load: ZeroDivisionError" in err and "unimportable.py, line 1" in err
    assert "left out base_rate: ZeroDivisionError: on purpose" in err and "extras.py, line 15" in err

    (tmp_path / "extras.py").write_text(MODULE.replace("(1 - self.rate_)", "(2 - self.rate_)"))
    out, err = command("compare", "own", env=env, cwd=tmp_path)
    assert "base_rate" not in out and "left out base_rate: the plugin has changed" in err
    err = command("export", "own", "--method", "base_rate", "--out", "bot-2", env=env, cwd=tmp_path, expect=2)[1]
    assert "the plugin has changed" in err


@pytest.mark.slow
def test_plugins_run_and_a_failing_one_stops_only_its_own_cells(tiny_model, prefect_env, tmp_path):
    (tmp_path / "extras.py").write_text(MODULE)
    install(tmp_path, "extras", ENTRY_POINTS)
    parts = {"datasets": "counting", "methods": ["base_rate", "dac"], "distances": "centre", "noise": {"stutter": 1}}
    suite = write_suite(tmp_path / "suite.yaml", tiny_suite(tiny_model, seeds=[0, 1], **parts))
    store, env = tmp_path / "store", prefect_env | {"PYTHONPATH": os.pathsep.join(map(str, (tmp_path, ROOT / "src")))}
    landed = "SELECT DISTINCT method, distance FROM results WHERE eval_set = 'stutter-1' ORDER BY ALL"

    _, err = command("run", suite, "--store", store, env=env | {"BROKEN": "1"}, expect=1)
    assert "Traceback" not in err and sql(store, landed) == [{"method": "dac", "distance": "centre"}]
    failure = f"ZeroDivisionError: on purpose (at {tmp_path / 'extras.py'}, line 15, in _fit)"
    assert [row["message"] for row in sql(store, "FROM failures")] == [failure] * 2
    (failed,) = sql(store, "FROM runs")
    assert failed["status"] == "failed" and flow_run(prefect_env, failed["prefect_flow_run"])["state_type"] == "FAILED"

    command("run", suite, "--store", store, env=env)
    redone = sql(store, "FROM steps WHERE status = 'done' AND run_id <> ?", failed["run_id"])
    assert [row["step"].rpartition("/")[2] for row in redone] == ["base_rate"] * 2 and len(sql(store, landed)) == 2
    ranked = sql(store, "FROM leaderboard WHERE eval_set = 'test' AND metric = 'ece'")
    means = sql(store, "SELECT method, mean FROM over_seeds WHERE eval_set = 'test' AND metric = 'ece' AND seeds = 2")
    assert {row["method"]: row["value"] for row in ranked} == pytest.approx({r["method"]: r["mean"] for r in means})
