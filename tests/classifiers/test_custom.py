"""A user's own kind, and what an export does with an answerer that is down or absent."""

import json
import shutil

import pytest
from fastapi.testclient import TestClient
from helpers import easy_rows, plan_of, record_run, save_bayes, write_csv

import calibrant
from calibrant.catalogue import CLASSIFIERS
from calibrant.deploy.runtime.server import create_app
from calibrant.errors import InputError, RunError
from calibrant.plugins import own_files
from calibrant.storage.store import Store

REMOTE = """

class Remote(NaiveBayes):
    def load(self, classes, folder):
        import os

        def ask(texts):
            if os.environ.get("REMOTE_IS_DOWN"):
                raise ConnectionError("the service refused the connection")
            return NaiveBayes.load(self, classes, folder)(texts)

        return ask
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A folder with a store and an export, and their suite."""
    folder = tmp_path_factory.mktemp("custom")
    (file := save_bayes(folder)).write_text(file.read_text() + REMOTE)
    rows = {"train": easy_rows(200), "traffic": easy_rows(500, seed=1)}
    dataset = {name: write_csv(folder / f"{name}.csv", each) for name, each in rows.items()}
    content = {"name": "s", "datasets": [{"name": "bot", "out_of_scope": "other", **dataset}], "resamples": 20}
    content |= {"models": [f"{file}:Remote"], "methods": ["dac_plus"], "max_error": 0.2}
    record_run(content, folder / "store")
    assert "Remote answers only where" in calibrant.export("s", folder / "bot", store=folder / "store").notes[0]
    return folder, content


def test_a_message_that_finds_it_down_is_clarified_with_the_cause(run, tmp_path, monkeypatch):
    bot, texts = calibrant.load(run[0] / "bot", log=tmp_path), ["cancel my flight please", "weather dog car what"]
    assert [(each.decision, each.certified) for each in bot.predict(texts)] == [("accept", True), ("reject", True)]
    monkeypatch.setenv("REMOTE_IS_DOWN", "1")
    cause, client = "the service refused the connection", TestClient(create_app(bot), base_url="http://127.0.0.1")
    answers = client.post("/v1/predict", json={"messages": [{"text": text} for text in texts]}).json()["answers"]
    fields = "decision", "certified", "confidence", "in_scope", "options", "down"
    assert [[each[name] for name in fields] for each in answers] == [["clarify", False, 0, None, [], cause]] * 2
    assert [json.loads(line).get("down") for line in bot.log.path.read_text().splitlines()] == [
        None,
        None,
        cause,
        cause,
    ]
    assert "calibrant_down_total 2.0" in client.get("/metrics").text
    with pytest.raises(RunError, match=f"is down: {cause}"):
        calibrant.check(run[0] / "bot", "s", store=run[0] / "store")


def test_only_its_code_and_its_settings_fit_it_again(run, tmp_path):
    artifacts = Store(run[0] / "store").artifacts

    def refits(code, **settings):
        (tmp_path / "other.py").write_text(code)
        plan = plan_of(run[1] | {"models": [{"kind": f"{tmp_path}/other.py:Remote", **settings}]})
        return sum(step.stage == "finetune" for step in plan.missing(artifacts))

    code = (run[0] / "bayes.py").read_text()
    assert refits(f"# a comment\n{code}") == 0 and refits(code.replace("fit_prior=False", "fit_prior=True")) == 1
    assert refits(code, alpha=[1, 2, 3]) == 2
    with pytest.raises(InputError, match="unknown key 'alpah'; did you mean 'alpha'"):
        refits(code, alpah=1)
    assert f"{run[0]}/bayes.py:Remote" in calibrant.suite("s", store=run[0] / "store")


def test_an_export_runs_no_code_that_its_reader_never_named(run, tmp_path, monkeypatch):
    monkeypatch.chdir(run[0])
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr(own_files, "_SOURCES", {})
    monkeypatch.setattr(CLASSIFIERS, "_loaded", {})
    with pytest.raises(InputError, match="install a package that has it as the entry point Remote"):
        calibrant.load("bot")


@pytest.mark.parametrize(
    ("change", "message"),
    [({"name": "oracle"}, "answers with 'oracle'.*upgrade calibrant"), ({"quorum": 2}, "cannot apply, 'quorum'")],
)
def test_a_reader_refuses_an_answerer_that_it_cannot_apply(change, message, run, tmp_path):
    manifest = shutil.copytree(run[0] / "bot", tmp_path / "bot") / "calibrant.json"
    entry = json.loads(manifest.read_text())
    manifest.write_text(json.dumps(entry | {"answerer": entry["answerer"] | change}))
    with pytest.raises(InputError, match=message):
        calibrant.load(tmp_path / "bot")


def test_an_answerer_s_files_are_guarded(run, tmp_path):
    (shutil.copytree(run[0] / "bot", tmp_path / "bot") / "answerer/files/words.json").write_text("[]")
    with pytest.raises(InputError, match=r"words\.json is missing or damaged"):
        calibrant.load(tmp_path / "bot")
