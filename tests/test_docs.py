"""The manual's commands, code and links."""

import csv
import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, answers, running, saved_arrays, wait_until

from calibrant.cli.arguments import build_parser
from calibrant.data import DATASETS, Reader
from calibrant.flows.servers.services import free_port
from calibrant.suites.loading import load_suite

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, language=r"\w+"):
    return re.findall(rf"```({language})\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_reference_is_what_the_code_says():
    for name, text in runpy.run_path(str(ROOT / "docs/reference/generate.py"))["pages"]().items():
        assert (ROOT / "docs/reference" / name).read_text() == text, "run `make reference`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_of_the_manual_has_real_flags(page):
    for _, code in blocks(page, "sh"):
        for line in code.replace("\\\n", " ").splitlines():
            if line.startswith("calibrant "):
                assert build_parser().parse_args(shlex.split(line, comments=True)[1:]).handler


def test_the_suite_page_has_a_valid_example(tmp_path):
    (tmp_path / "suite.yaml").write_text(blocks("suites.md", "yaml")[0][1])
    assert load_suite(str(tmp_path / "suite.yaml")).name == "support-bot"


def test_the_library_in_five_lines():
    names = saved_arrays()
    exec(blocks("compare.md", "python")[1][1], names)
    inside = names["test_labels"] >= 0
    assert names["confidence"][inside].mean() > 0.8 > 0.3 > names["confidence"][~inside].mean()


def write_tickets(path):
    """Enough rows to certify, and easy enough for a tiny model."""
    generator = np.random.default_rng(0)
    words = sorted({w for (text,) in DATASETS.get("travel")(Reader(None)).train.examples for w in text.split()})
    strays = [word for word in words if word.isalpha() and word not in ("cancel", "hotel", "refund")]
    with path.open("w") as file:
        writer = csv.writer(file)
        writer.writerow(["message", "intent"])
        for intent in ["cancel", "hotel", "refund", "other"] * 1200:
            filler = generator.choice(["i", "need", "to", "my", "flight", "please", "the", "a"], 5)
            chosen = generator.choice(strays, 6) if intent == "other" else generator.permutation([intent, *filler])
            writer.writerow([" ".join(chosen), intent])


@pytest.mark.slow
def test_the_walkthrough_and_every_python_example(tiny_model, prefect_env, tmp_path):
    write_tickets(tmp_path / "tickets.csv")
    (tmp_path / "my-model").symlink_to(tiny_model)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    port, printed = free_port(), []
    env = os.environ | prefect_env | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    with ExitStack() as stack:
        for language, code in blocks("walkthrough.md"):
            if code.startswith("curl"):
                tracking, serve = re.search(r"MLFLOW_TRACKING_URI=(\S+) mlflow (.*)", "".join(printed)).groups()
                options = {"env": env | {"MLFLOW_TRACKING_URI": tracking}, "log": tmp_path / "serve.log"}
                stack.enter_context(running(*serve.split(), "--port", port, module="mlflow", **options))
                wait_until(lambda: answers(f"http://127.0.0.1:{port}/ping"))
            program = [sys.executable, "-c"] if language == "python" else ["sh", "-ec"]
            done = subprocess.run(
                [*program, code.replace("5001", str(port))], cwd=tmp_path, env=env, capture_output=True, text=True
            )
            assert done.returncode == code.startswith("calibrant monitor"), done.stderr
            printed.append(done.stdout)
    *_, from_python, from_server, _, _, from_vendor, watched = printed
    assert re.findall(r"(?m)^2026-W\d+ +600 +(\w+)", watched) == ["ok", "ok", "alarm", "alarm"]
    assert from_vendor.split()[0] in ("reject", "clarify")
    (served,) = json.loads(from_server)["predictions"]
    assert from_python.split()[:3] == [served["decision"], "cancel", str(served["confidence"])]
    with (tmp_path / "decisions.csv").open(encoding="utf-8-sig") as file:
        accepted = [row["decision"] == "accept" for row in csv.DictReader(file)]
    assert np.mean(accepted[0::4]) > 0.7 > 0.1 > np.mean(accepted[3::4])
    run_the_other_python_examples(tmp_path, env)


def run_the_other_python_examples(folder, env):
    """They use the walkthrough's files and exports, and the arrays of some model's outputs."""
    np.savez(folder / "arrays.npz", **saved_arrays())
    for page in PAGES:
        if page.name != "walkthrough.md" and (examples := [code for _, code in blocks(page, "python")]):
            program = "\n".join(["import numpy; globals().update(numpy.load('arrays.npz'))", *examples])
            done = subprocess.run([sys.executable, "-c", program], cwd=folder, env=env, capture_output=True, text=True)
            assert done.returncode == 0, f"{page.name}: {done.stderr}"
