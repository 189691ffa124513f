"""`calibrant suite RUN`, and running what it prints."""

import json
import re
import shutil
import zipfile

import numpy as np
import pytest
from helpers import (
    FIGURES,
    ROOT,
    command,
    easy_rows,
    outputs_suite,
    record_run,
    sql,
    with_answers,
    write_csv,
)
from ruamel.yaml import YAML

import calibrant
from calibrant.flows.planning.plan import make_plan
from calibrant.storage.store import Store
from calibrant.suites.loading import load_suite

MINE = """
from scipy.special import log_softmax

from calibrant.calibrators import Calibrator


class Shrink(Calibrator):
    def __init__(self, gamma=0.5, clip: float = 1.0, unused=1):
        self.gamma, self.clip, self.unused = gamma, clip, unused

    def _log_proba(self, logits, distances):
        return log_softmax(logits.clip(-self.clip, self.clip) * self.gamma, axis=1)


def top(probabilities, labels):
    return probabilities.max(1).mean()
"""


def planned_again(store, path, text):
    """The printed suite's plan, and its warnings about fingerprints by their subjects."""
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    plan = make_plan(load_suite(str(path)), None, "cpu", "float32", Store(store).artifacts)
    return plan, {each.subject for each in plan.problems if "pinned as" in each.message or "checked" in each.message}


def assert_same_cells(store, plan):
    cells = {(cell.method, cell.step.ref.key) for checkpoint in plan.checkpoints for cell in checkpoint.cells}
    assert cells == {(row["method"], row["cell"]) for row in sql(store, "FROM cells WHERE suite = ?", plan.suite.name)}


@pytest.mark.slow
def test_a_printed_suite_gives_the_same_figures_from_another_folder_and_says_what_differs(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(MINE)
    swept = {"name": "mine.py:Shrink", "gamma": [2e-05, 2], "clip": 30, "unused": None}
    suite = outputs_suite(tmp_path, test_rows=60) | {"name": "1.10", "resamples": 20, "split_seed": [0, 1]}
    suite |= {"methods": [{"name": "ts", "label": "no: #1"}, swept], "metrics": "mine.py:top"}
    record_run(suite | {"ablations": [{"methods": "platt"}]}, store := tmp_path / "store")
    text = cli("suite", "1.10", "--store", store)[0]
    assert text == calibrant.suite("latest", store=store) and "code mine.py:Shrink" in text

    (elsewhere := tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(elsewhere)
    record_run(YAML(typ="safe").load(text), elsewhere / "store")
    assert sql(elsewhere / "store", FIGURES) == sql(store, FIGURES)
    assert calibrant.suite("latest", store=elsewhere / "store").partition("\n")[2] == text.partition("\n")[2]
    plan, differing = planned_again(store, elsewhere / "pinned.yaml", text)
    assert not plan.missing(Store(store).artifacts) and not differing

    (tmp_path / "mine.py").write_text(MINE.replace("max(1)", "min(1)"))
    assert planned_again(store, elsewhere / "pinned.yaml", text)[1] == {"code mine.py:top"}
    (tmp_path / "mine.py").write_text(MINE)
    arrays = dict(np.load(tmp_path / "outputs.npz"))
    np.savez(tmp_path / "outputs.npz", **arrays | {"test_logits": arrays["test_logits"] + 1})
    data = {f"data bot/saved/split-{seed}/seed-0" for seed in (0, 1)}
    assert planned_again(store, elsewhere / "pinned.yaml", text)[1] == data
    renamed = text.replace("name: saved", "name: other").replace("device: cpu", "device: H100")
    assert planned_again(store, elsewhere / "pinned.yaml", renamed)[1] == {"fingerprints", "device"}
    assert "is neither a file nor a run" in cli("suite", "other", "--store", store, expect=2)
    assert "is a file, and not a run" in cli("suite", tmp_path / "outputs.npz", "--store", store, expect=2)


@pytest.fixture
def publish(tiny_model, tmp_path, monkeypatch):
    """Makes a commit the `main` of a model in the Hub's cache, as a download would."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def publish(model, commit):
        repository = tmp_path / "cache" / f"models--{model.replace('/', '--')}"
        config = shutil.copytree(tiny_model, repository / "snapshots" / commit) / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"commit": commit}))
        for name, content in {f".no_exist/{commit}/modules.json": "", "refs/main": commit}.items():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            (repository / name).write_text(content)

    return publish


@pytest.mark.slow
def test_a_run_from_flags_is_pinned_to_its_model_and_its_default_encoder(publish, prefect_env, tmp_path, monkeypatch):
    encoder, store = "sentence-transformers/all-MiniLM-L6-v2", tmp_path / "store"
    publish("some/model", "1" * 40)
    publish(encoder, "2" * 40)
    write_csv(tmp_path / "train.csv", easy_rows(90, outside=0))
    write_csv(tmp_path / "answers.csv", with_answers(easy_rows(120, seed=1)))
    flags = "--train", "train.csv", "--predictions", "answers.csv", "--model", "some/model", "--head"
    env = prefect_env | {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
    command("run", *flags, "--out-of-scope", "other", "--store", store, env=env, cwd=tmp_path)
    text = calibrant.suite("answers", store=store)
    assert YAML(typ="safe").load(text)["commits"] == {"some/model": "1" * 40, encoder: "2" * 40}

    publish("some/model", "3" * 40)
    publish(encoder, "4" * 40)
    plan, differing = planned_again(store, tmp_path / "elsewhere/pinned.yaml", text)
    assert_same_cells(store, plan)
    assert not differing
    moved = text.replace("1" * 40, "3" * 40).replace("2" * 40, "4" * 40)
    assert planned_again(store, tmp_path / "elsewhere/pinned.yaml", moved)[1] == {
        "model model/head",
        "reference_encoder",
    }


@pytest.mark.slow
def test_a_fine_tuned_model_s_suite_trains_nothing_again(finished, tmp_path):
    plan, differing = planned_again(finished.store, tmp_path / "p.yaml", calibrant.suite("tiny", store=finished.store))
    assert_same_cells(finished.store, plan)
    assert not differing


@pytest.mark.slow
@pytest.mark.parametrize(("release", "name"), [("release-0.2", "vendor"), ("two-runs", "latest")])
def test_an_earlier_release_s_run_is_printed_too(release, name, tmp_path):
    with zipfile.ZipFile(ROOT / f"tests/formats/{release}.zip") as archive:
        archive.extractall(tmp_path)
    text = calibrant.suite(name, store=tmp_path / "store")
    here = re.sub(r"/[\w/-]*/(?=model\b|\w+\.csv)", f"{tmp_path}/", text)
    plan, differing = planned_again(tmp_path / "store", tmp_path / "pinned.yaml", here)
    assert {step.stage for step in plan.missing(Store(tmp_path / "store").artifacts)} - {"index"} == {"calibrate"}
    assert differing == {"calibrant"}
