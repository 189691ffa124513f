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
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import httpx
import numpy as np
import pytest
from helpers import (
    ROOT,
    answers,
    command,
    easy_rows,
    record_run,
    running,
    saved_arrays,
    sql,
    wait_until,
    write_csv,
)
from ruamel.yaml import YAML

import calibrant
from calibrant.cli.arguments import build_parser
from calibrant.deploy.runtime.manifest import Manifest
from calibrant.flows.servers.services import free_port
from calibrant.suites.loading import parse_suite

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
# Commands that stay up, take hours, or need a suite or labels that their page only describes.
# Servers, long runs, and what needs a reader's own files, labels or run.
NOT_RUN = re.compile(
    r"study\.yaml|main.table|run --name travel |"  # The study's test and the README's run these.
    r"calibrant (ui|serve|host|baseline|run paper|thresholds shop|check shop)|--labels"
    r"|week-9/|agent\.zip|chats\.jsonl|from-gpu-2|--split-seed| described |--model (combined|team)"
)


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


@pytest.mark.parametrize("page", ["data.md", "llm.md", "models.md", "suites.md"])
def test_every_suite_of_the_manual_is_valid(page, tmp_path):
    for folder in ("my-classifier", "my-setfit"):
        (tmp_path / folder).mkdir()
    shutil.copy(ROOT / "examples/study/mine.py", tmp_path)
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
        # A monitor gives its reasons as notes.
        return done.stdout + done.stderr * code.startswith("calibrant monitor")

    return run


@pytest.mark.slow
def test_the_readme_runs_as_written(clone, tmp_path):
    _setup, vendor, choose, export, _serve, monitor, _study = (code for _, code in blocks(ROOT / "README.md", "sh"))
    clone("sh", vendor)
    assert export.splitlines()[0] in clone("sh", choose.rstrip() + " 2>&1")
    assert ",accept," in clone("sh", export)
    assert calibrant.load(tmp_path / "bot").manifest.thresholds.certified
    assert "a topic (cruise)" in clone("sh", monitor, expect=1)


def test_the_study_of_the_manual_is_the_example():
    assert blocks("suites.md", "yaml")[0][1] in (ROOT / "examples/study/study.yaml").read_text()


@pytest.mark.slow
def test_the_study_runs_as_written_and_its_tables_compile(clone, compile_latex, tmp_path):
    run, queries = (clone("sh", code) for _, code in blocks("suites.md", "sh")[:2])
    assert "top2_ece" in run and "too few datasets" in queries
    for name in re.findall(r"paper/[\w-]+\.\w+", (ROOT / "docs/suites.md").read_text()):
        assert (tmp_path / name).is_file()
    assert "| top2_ece ↓ | Shrink |" in (tmp_path / "paper/main-table_study_minilm_test.md").read_text()
    compile_latex(sorted(tmp_path.glob("paper/*.tex")))


@pytest.mark.slow
def test_the_cascade_runs_as_written(clone):
    found = blocks("llm.md")
    start = found.index(("yaml", (ROOT / "examples/cascade.yaml").read_text()))
    _, printed = (clone(*block) for block in found[start + 1 : start + 3])
    assert printed.startswith("accept ") and [line.split()[-1] for line in printed.splitlines()] == ["None", "None"]


def traffic_with_a_new_topic():
    """By text, the true labels of a day on which `baggage` has taken the place of half the `hotel` messages."""
    rows = easy_rows(900, seed=1, wrong=0)
    return dict([cell.replace("hotel", "baggage") for cell in row] if at % 2 else row for at, row in enumerate(rows))


def ask(port, texts):
    batches = ([{"text": text, "channel": "web"} for text in texts[at : at + 200]] for at in range(0, len(texts), 200))
    sent = (httpx.post(f"http://127.0.0.1:{port}/v1/predict", json={"messages": each}, timeout=300) for each in batches)
    return [answer for response in sent for answer in response.json()["answers"]]


def fill_in(folder, truth):
    for path in folder.glob("*.csv"):
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = [row | {"label": truth.get(row["text"], "cancel")} for row in csv.DictReader(file)]
        assert "web" in {row["channel"] for row in rows}
        write_csv(path, [list(row.values()) for row in rows], list(rows[0]))


@pytest.mark.slow
def test_the_walkthrough_and_the_examples_that_build_on_it(clone, tiny_model, tmp_path):
    rows, truth = easy_rows(4800, wrong=0), traffic_with_a_new_topic()
    write_csv(tmp_path / "tickets.csv", rows, ("message", "intent"))
    (tmp_path / "my-model").symlink_to(tiny_model)
    ports, printed, hosts = {"8080": free_port(), "5001": free_port()}, [], []
    with ExitStack() as stack:

        def serve(*arguments, port, **options):
            process = stack.enter_context(running(*arguments, "--port", port, log=tmp_path / "serve.log", **options))
            wait_until(lambda: process.poll() is not None or answers(f"http://127.0.0.1:{port}/health"))
            return process

        for language, code in blocks("walkthrough.md", "sh|python"):
            if code.startswith("calibrant host"):
                for earlier in hosts:
                    earlier.terminate()
                    assert earlier.wait(60) == 0
                hosts.append(serve(*code.split()[1:], port=ports["8080"], cwd=tmp_path))
                served = ask(ports["8080"], list(truth))
                continue
            if ":5001" in code:
                tracking, mlflow = re.search(r"MLFLOW_TRACKING_URI=(\S+) mlflow (.*)", "".join(printed)).groups()
                env = {"MLFLOW_TRACKING_URI": tracking, "PATH": clone("sh", "echo $PATH").strip()}
                serve(*mlflow.split(), port=ports["5001"], module="mlflow", env=env)
            code = re.sub("8080|5001", lambda port: str(ports[port[0]]), code)
            printed.append(clone(language, code, code.startswith("calibrant monitor")))
            if "--to-label" in code:
                fill_in(tmp_path / "new", truth)
    *_, from_python, from_host, from_mlflow, alarm, _, _ = printed
    for (answer,) in (json.loads(from_host)["answers"], json.loads(from_mlflow)["predictions"]):
        assert from_python.split() == [answer["decision"], "cancel", str(answer["confidence"]), "cancel"]
    with (tmp_path / "decisions.csv").open(encoding="utf-8-sig") as file:
        accepted = np.array([row["decision"] == "accept" for row in csv.DictReader(file)])
    outside = np.array([label == "other" for _, label in rows])
    assert accepted[~outside].mean() > 0.7 > 0.2 > accepted[outside].mean()

    verbs = [each[0] for each in commands("walkthrough.md")]
    assert verbs[verbs.index("monitor") + 1 :][:5] == ["monitor", "run", "check", "export", "host"]
    assert re.search(r"a topic \([^)]*baggage", alarm)
    old, new = (Manifest.read(tmp_path / name) for name in ("bot", "bot-2"))
    assert set(new.label_names) - set(old.label_names) == {"baggage"} and new.thresholds.on_traffic
    wrong = [
        each["label"] != truth[text] for text, each in zip(truth, served, strict=True) if each["decision"] == "accept"
    ]
    assert len(wrong) > 0.6 * len(truth) and np.mean(wrong) <= 0.03 and all(each["certified"] for each in served)
    logged = Counter(
        json.loads(line)["export"] for line in (tmp_path / "logs/decisions.jsonl").read_text().splitlines()
    )
    assert logged == {old.id: len(truth) + 1, new.id: len(truth)}

    *_, from_vendor = [clone(*block) for block in blocks("vendor.md", "sh|python")]
    assert [line.split()[0] == "accept" for line in from_vendor.splitlines()] == [True, False]
    # The other pages take `tickets`, and the run before it, to be the first run's classifier.
    for _ in range(2):
        clone(*blocks("walkthrough.md")[0])
    run_the_other_pages(clone, tmp_path)


def run_the_other_pages(clone, folder):
    """They use the runs and exports so far, the examples' tables, and the arrays of some model's outputs."""
    np.savez(folder / "outputs.npz", **saved_arrays())
    for name, example in {"train": "train", "answers": "answers", "traffic": "answers", "messages": "train"}.items():
        (folder / f"{name}.csv").symlink_to(ROOT / f"examples/{example}.csv")
    for page in sorted(
        set(ROOT.glob("docs/*.md")) - {ROOT / f"docs/{name}.md" for name in ("walkthrough", "vendor", "plugins")}
    ):
        for line in (shlex.join(["calibrant", *each]) for each in commands(page)):
            if not NOT_RUN.search(line):
                if "--out bot " in f"{line} ":
                    shutil.rmtree(folder / "bot")
                # `plan` reads and checks all that `run` does, and trains nothing.
                said = clone(
                    "sh", line.replace("calibrant run", "calibrant plan"), line.startswith("calibrant monitor")
                )
                if line == "calibrant monitor travel-bot examples/logs":
                    assert re.findall(r"(?m)^2026-W\d+ +600 +(\w+)", said) == ["ok", "ok", "alarm", "alarm"]
        # The cascade has a test of its own.
        if examples := [code for _, code in blocks(page, "python") if 'load("team")' not in code]:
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
    suite = blocks("plugins.md", "yaml")[-1][1].replace("bayes.py:", "")
    (tmp_path / "mine.yaml").write_text(suite + "methods: [base_rate, dac_plus]")
    env = prefect_env | {"PYTHONPATH": os.pathsep.join(map(str, (tmp_path, ROOT / "src")))}
    command("run", "mine.yaml", env=env, cwd=tmp_path)
    found = {row["method"]: row for row in sql(tmp_path / "calibrant-store", "FROM summary")}
    assert (
        found["base_rate"]["auroc"] == 0.5 and found["dac_plus"]["auroc"] > 0.7 and found["dac_plus"]["accuracy"] > 0.4
    )
    command("export", "mine", "--out", "bot", "--max-error", 0.4, env=env, cwd=tmp_path)
    write_csv(tmp_path / "new.csv", [("what is my baggage allowance",)])
    assert ",baggage_allowance," in command("predict", "bot", "new.csv", env=env, cwd=tmp_path)[0]
