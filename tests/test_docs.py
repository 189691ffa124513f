"""The manual's commands, code and links."""

import csv
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, answers, command, easy_rows, record_run, running, saved_arrays, sql, wait_until, write_csv
from ruamel.yaml import YAML

import calibrant
from calibrant.cli.arguments import build_parser
from calibrant.flows.servers.services import free_port
from calibrant.suites.loading import parse_suite

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
# Commands that stay up, take hours, or need a suite or labels that their page only describes.
NOT_RUN = re.compile(r"calibrant (ui|serve|host|baseline|run paper)|--model small|--labels")


def blocks(page, language=r"\w+"):
    return re.findall(rf"```({language})\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def commands(page):
    """Each `calibrant` command on a page, as its arguments."""
    lines = (line for _, code in blocks(page, "sh") for line in code.replace("\\\n", " ").splitlines())
    return [shlex.split(line.partition(" > ")[0], comments=True)[1:] for line in lines if line.startswith("calibrant ")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_reference_is_what_the_code_says():
    for name, text in runpy.run_path(str(ROOT / "docs/reference/generate.py"))["pages"]().items():
        assert (ROOT / "docs/reference" / name).read_text() == text, "run `make reference`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_of_the_manual_has_real_flags(page):
    for arguments in commands(page):
        assert build_parser().parse_args(arguments).handler


@pytest.mark.parametrize("page", ["data.md", "models.md", "suites.md"])
def test_every_suite_of_the_manual_is_valid(page, tmp_path):
    for folder in ("my-classifier", "my-setfit"):
        (tmp_path / folder).mkdir()
    for _, text in blocks(page, "yaml"):
        assert parse_suite({"name": "s", "datasets": ["travel"]} | YAML(typ="safe").load(text), tmp_path, page).models


def test_the_library_in_five_lines():
    names = saved_arrays()
    exec(blocks("compare.md", "python")[1][1], names)
    inside = names["test_labels"] >= 0
    assert names["confidence"][inside].mean() > 0.8 > 0.3 > names["confidence"][~inside].mean()


@pytest.fixture
def clone(prefect_env, tmp_path):
    """Runs code as a reader would, in a folder that has the examples. Returns what it printed."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    env = os.environ | prefect_env | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    def run(language, code, expect=0):
        program = [sys.executable, "-c"] if language == "python" else ["sh", "-ec"]
        done = subprocess.run([*program, code], cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == expect, f"{code}\n{done.stderr}"
        return done.stdout

    return run


@pytest.mark.slow
def test_the_readme_runs_as_written(clone, tmp_path):
    _setup, own_model, vendor, _paper = (code for _, code in blocks(ROOT / "README.md", "sh"))
    assert ",accept," in clone("sh", own_model)
    clone("sh", vendor)
    assert all(calibrant.load(tmp_path / name).manifest.thresholds.certified for name in ("bot", "travel-bot"))


def test_the_study_of_the_manual_is_the_example():
    assert blocks("study.md", "yaml")[0][1] in (ROOT / "examples/study/study.yaml").read_text()


@pytest.mark.slow
def test_the_study_runs_as_written_and_its_tables_compile(clone, compile_latex, tmp_path):
    run, queries = (clone("sh", code) for _, code in blocks("study.md", "sh"))
    assert "top2_ece" in run and "too few datasets" in queries
    for name in re.findall(r"paper/[\w-]+\.\w+", (ROOT / "docs/study.md").read_text()):
        assert (tmp_path / name).is_file()
    assert "| top2_ece ↓ | Shrink |" in (tmp_path / "paper/main-table_study_minilm_test.md").read_text()
    compile_latex(sorted(tmp_path.glob("paper/*.tex")))


@pytest.mark.slow
def test_the_walkthrough_and_the_examples_that_build_on_it(clone, tiny_model, tmp_path):
    rows = easy_rows(4800, wrong=0)
    write_csv(tmp_path / "tickets.csv", rows, ("message", "intent"))
    (tmp_path / "my-model").symlink_to(tiny_model)
    port, printed = free_port(), []
    with ExitStack() as stack:
        for language, code in blocks("walkthrough.md"):
            if code.startswith("curl"):
                tracking, serve = re.search(r"MLFLOW_TRACKING_URI=(\S+) mlflow (.*)", "".join(printed)).groups()
                env = {"MLFLOW_TRACKING_URI": tracking, "PATH": clone("sh", "echo $PATH").strip()}
                stack.enter_context(
                    running(*serve.split(), "--port", port, module="mlflow", env=env, log=tmp_path / "serve.log")
                )
                wait_until(lambda: answers(f"http://127.0.0.1:{port}/ping"))
            printed.append(clone(language, code.replace("5001", str(port)), code.startswith("calibrant monitor")))
    *_, from_python, from_server, _, _, from_vendor, watched = printed
    assert re.findall(r"(?m)^2026-W\d+ +600 +(\w+)", watched) == ["ok", "ok", "alarm", "alarm"]
    assert from_vendor.split()[0] in ("reject", "clarify")
    (served,) = json.loads(from_server)["predictions"]
    assert from_python.split() == [served["decision"], "cancel", str(served["confidence"]), "cancel"]
    with (tmp_path / "decisions.csv").open(encoding="utf-8-sig") as file:
        accepted = np.array([row["decision"] == "accept" for row in csv.DictReader(file)])
    outside = np.array([label == "other" for _, label in rows])
    assert accepted[~outside].mean() > 0.7 > 0.2 > accepted[outside].mean()
    run_the_other_pages(clone, tmp_path)


def run_the_other_pages(clone, folder):
    """They use the walkthrough's runs and exports, the examples' tables, and the arrays of some model's outputs."""
    np.savez(folder / "outputs.npz", **saved_arrays())
    for name, example in {"train": "train", "answers": "answers", "traffic": "answers", "messages": "train"}.items():
        (folder / f"{name}.csv").symlink_to(ROOT / f"examples/{example}.csv")
    shutil.rmtree(folder / "bot")
    for page in sorted(
        set(ROOT.glob("docs/*.md")) - {ROOT / f"docs/{name}.md" for name in ("walkthrough", "plugins", "study")}
    ):
        for line in (shlex.join(["calibrant", *each]) for each in commands(page)):
            if not NOT_RUN.search(line):
                # `plan` reads and checks all that `run` does, and trains nothing.
                clone("sh", line.replace("calibrant run", "calibrant plan"), line.startswith("calibrant monitor"))
        if examples := [code for _, code in blocks(page, "python")]:
            clone("python", "\n".join(["import numpy; globals().update(numpy.load('outputs.npz'))", *examples]))


@pytest.mark.slow
def test_the_own_code_of_the_manual_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("outputs.npz", **saved_arrays())
    (_, code), (_, suite), *_ = blocks("plugins.md")
    Path("mine.py").write_text(code)
    record_run(YAML(typ="safe").load(suite) | {"name": "mine", "resamples": 20}, tmp_path / "store")
    scored = sql(tmp_path / "store", "FROM results WHERE metric IN ('top2_ece', 'classwise_ece')")
    assert len({row["value"] for row in scored}) == 8


@pytest.mark.slow
def test_the_plugins_of_the_manual_run_and_are_served(prefect_env, tmp_path):
    (tmp_path / "my_package.py").write_text("\n".join(code for _, code in blocks("plugins.md", "python")))
    (about := tmp_path / "my_package-1.0.dist-info").mkdir()
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: my_package\nVersion: 1.0\n")
    declared = "".join(code for _, code in blocks("plugins.md", "toml"))
    (about / "entry_points.txt").write_text(declared.replace("project.entry-points.", "").replace('"', ""))
    (tmp_path / "mine.yaml").write_text(blocks("plugins.md", "yaml")[-1][1] + "methods: [base_rate, dac_plus]")
    env = prefect_env | {"PYTHONPATH": os.pathsep.join(map(str, (tmp_path, ROOT / "src")))}
    command("run", "mine.yaml", env=env, cwd=tmp_path)
    found = {row["method"]: row for row in sql(tmp_path / "calibrant-store", "FROM summary")}
    assert (
        found["base_rate"]["auroc"] == 0.5 and found["dac_plus"]["auroc"] > 0.7 and found["dac_plus"]["accuracy"] > 0.4
    )
    command("export", "mine", "--out", "bot", "--max-error", 0.4, env=env, cwd=tmp_path)
    bot = calibrant.load(tmp_path / "bot")
    sure = 20 * (np.array([bot.label_names]) == "baggage_allowance")
    assert bot.predict_outputs(sure, texts=["what is my baggage allowance"])[0].decision == "accept"
