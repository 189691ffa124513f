"""Another package's calibrator, distance, noise and dataset, found through its entry points."""

import os

import pytest
from helpers import ROOT, command, flow_run, sql, tiny_suite, write_suite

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


@pytest.mark.slow
def test_plugins_run_and_a_failing_one_stops_only_its_own_cells(tiny_model, prefect_env, tmp_path):
    (tmp_path / "extras.py").write_text(MODULE)
    (about := tmp_path / "extras-1.0.dist-info").mkdir()
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: extras\nVersion: 1.0\n")
    (about / "entry_points.txt").write_text("".join(f"[calibrant.{k}]\n{v}\n" for k, v in ENTRY_POINTS.items()))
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
