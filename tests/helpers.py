import csv
import json
import os
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from random import Random

import httpx
import numpy as np
import psutil
import pytest
from filelock import FileLock

from calibrant.flows.planning.plan import make_plan
from calibrant.flows.run.recording import Recorder
from calibrant.hashing import key_of
from calibrant.storage.results import tables
from calibrant.storage.results.database import connect, query
from calibrant.storage.results.tables import create_tables
from calibrant.storage.runs import history
from calibrant.storage.runs.saved_runs import certify_run
from calibrant.storage.runs.slices import measure_run
from calibrant.storage.store import Store
from calibrant.suites.loading import parse_suite
from calibrant.tasks.step import StepContext

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the data in ../shared")
HOSTILE = "</script><script>window.hacked=1</script><img src=x onerror='window.hacked=1'>/../{{data}} $(false)"
FIGURES = """SELECT dataset, model, training, seed, method, distance, ood_source, ood_size, eval_set, metric,
             value, low, high FROM results ORDER BY ALL"""


def built_once(tmp_path_factory, name, build):
    """A folder that `build` fills once for all of pytest's workers, and the JSON value that it returned."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if os.environ.get("PYTEST_XDIST_WORKER") else base) / name
    done = folder.with_suffix(".json")
    with FileLock(folder.with_suffix(".lock")):
        if not done.exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            done.write_text(json.dumps(build(folder)))
    return folder, json.loads(done.read_text())


def tiny_suite(model, **changes):
    return {
        "name": "tiny",
        "datasets": ["travel"],
        # With the precision stated, the keys are the same on any CPU.
        "models": [{"id": str(model), "learning_rate": 0.01, "epochs": 6, "max_length": 32, "precision": "float32"}],
        "methods": ["uncalibrated", "ts", "dac"],
        "noise": {"keyboard": [3]},
        "oos_rate": 0.22,
        "resamples": 100,
    } | changes


def own_suite(folder, model, shuffled=0.0):
    """Writes the travel messages as three tables, with that share of the training labels shuffled."""
    lines = (ROOT / "src/calibrant/data/travel/messages.tsv").read_text().splitlines()
    rows = Random(0).sample([line.split("\t") for line in lines[1:]], len(lines) - 1)
    splits = {"train": rows[:750], "validation": rows[750:930], "test": rows[930:]}
    chosen = rows[: int(shuffled * 750)]
    for row, label in zip(chosen, Random(1).sample([row[0] for row in chosen], len(chosen)), strict=True):
        row[0] = label
    for name, part in splits.items():
        (folder / f"{name}.tsv").write_text("\n".join(["label\ttext", *map("\t".join, part)]))
    dataset = {"name": "bot", **{name: str(folder / f"{name}.tsv") for name in splits}}
    return tiny_suite(model, name="own", datasets=[dataset], methods=["ts"], noise={}, oos_rate=None)


def vendor_suite(answers, encoder):
    dataset = {"name": "bot", "train": str(ROOT / "examples/train.csv"), "out_of_scope": "other"}
    models = [{"name": "vendor", "predictions": str(answers)}]
    settings = {"reference_encoder": str(encoder), "methods": ["dac_plus"], "resamples": 50}
    return {"name": "bot", "datasets": [dataset], "models": models, **settings}


def write_suite(path, content):
    path.write_text(json.dumps(content))
    return path


def plan_of(content, mirror=None, artifacts=None):
    return make_plan(parse_suite(content, Path.cwd(), "suite"), mirror, "cpu", "float32", artifacts)


def run_steps(content, store, mirror=None):
    """Does a suite's missing steps without Prefect, and returns them."""
    missing = plan_of(content, mirror, store.artifacts).missing(store.artifacts)
    for step in missing:
        step.run(StepContext(store))
    return missing


def record_run(content, store, mirror=None):
    """A whole run in this process, without Prefect, MLflow or a report. Returns its id."""
    store, run_id = Store(store).create(), history.new_run_id()
    plan = plan_of(content, mirror, store.artifacts)
    create_tables(store)
    history.record_start(store, run_id, plan.suite.name, plan.suite.model_dump_json(), "cpu", "")
    for step in plan.missing(store.artifacts):
        step.run(StepContext(store))
    Recorder(store, plan, run_id).write()
    history.record_end(store, run_id, "completed")
    problems = certify_run(store, run_id) + measure_run(store, run_id)
    assert not [each for each in problems if each.message.startswith("has no ")], problems
    return run_id


def made_up_run(store, rows, resamples=200, **settings):
    """Records figures without computing them, and returns the run's id.

    A row has a `value`, and any other column of `cells` or `figures`. Its draws lie about `error` from it.
    """
    store, run_id, chance = Store(store).create(), history.new_run_id(), np.random.default_rng(0)
    create_tables(store)
    history.record_start(store, run_id, "made-up", json.dumps(settings), "cpu", "")
    usual = {"dataset": "bot", "model": "m", "training": "standard", "seed": 0, "method": "ts", "ablation": False}
    usual |= {"settings": "{}", "parameters": "{}", "eval_set": "test", "metric": "ece", "n": 100, "error": 0.01}
    cells, figures = {}, {}
    for row in (usual | row for row in rows):
        cell = {name: value for name, value in row.items() if name in tables.RUN_TABLES["cells"].names}
        key = key_of(run_id, cell)
        cells[key] = cell | {"cell": key}
        ends = {"low": row["value"] - 2 * row["error"], "high": row["value"] + 2 * row["error"]}
        figures.setdefault(key, []).append(row | ends | {"cell": key})
    for key in cells if resamples else ():
        draws = [
            row | {"draws": chance.normal(row["value"], row["error"], resamples).astype("f4")} for row in figures[key]
        ]
        tables.write_for_cell(store, "draws", key, draws)
    tables.append(store, "figures", run_id, [row for of_cell in figures.values() for row in of_cell])
    tables.append(store, "cells", run_id, list(cells.values()))
    history.record_end(store, run_id, "completed")
    return run_id


def sql(store, text, *parameters):
    with connect(Store(store).open()) as connection:
        return query(connection, text, *parameters)


def in_prefect(store, text):
    with closing(sqlite3.connect(store / "prefect/prefect.db")) as database:
        return database.execute(text).fetchall()


def flow_run(env, run_id):
    return httpx.get(f"{env['PREFECT_API_URL']}/flow_runs/{run_id}", timeout=60).json()


def stall_env(where, marker):
    """For the module `faults`."""
    paths = {"PYTHONPATH": os.pathsep.join(map(str, (ROOT / "tests", ROOT / "src"))), "STALLED": str(marker)}
    return paths | {"STALL_IN": where, "CALIBRANT_SNAPSHOT_SECONDS": "0"}


def start(*arguments, env=None, module="calibrant", **options):
    command = [sys.executable, "-m", module, *map(str, arguments)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    # A shell's background job ignores Ctrl-C, and its children would inherit that.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return subprocess.Popen(command, text=True, env=os.environ | (env or {}), **options)
    finally:
        signal.signal(signal.SIGINT, before)


@contextmanager
def running(*arguments, log=None, **options):
    """A process that ends with the block, together with any children that it still has."""
    with ExitStack() as stack:
        if log:
            options |= dict.fromkeys(("stdout", "stderr"), stack.enter_context(log.open("a")))
        process = stack.enter_context(start(*arguments, **options))
        try:
            yield process
        finally:
            if process.poll() is None:
                for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()


def finish(process, expect=0, timeout=400):
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == expect, err
    return out, err


def command(*arguments, expect=0, **options):
    return finish(start(*arguments, **options), expect)


def wait_until(condition, seconds=180, pause=0.1):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(pause)
    return value


def answers(url):
    try:
        return httpx.get(url).is_success
    except httpx.TransportError:
        return False


def processes_in(folder):
    """Every service of a store runs in its folder or names it."""
    found = psutil.process_iter(["cmdline", "cwd", "status"])
    return [
        p.info["cmdline"]
        for p in found
        if p.info["status"] != "zombie" and str(folder) in " ".join([p.info["cwd"] or "", *(p.info["cmdline"] or [])])
    ]


def simulate(seed, inside, outside=0, classes=4, noise=1.0):
    """Embeddings around class means, an overconfident model on them, and out-of-scope rows further out."""
    generator = np.random.default_rng(seed)
    labels = np.r_[generator.integers(classes, size=inside), np.full(outside, -1)]
    embeddings = generator.normal(size=(len(labels), classes + 6))
    embeddings[:, :classes] *= noise
    embeddings[np.arange(inside), labels[:inside]] += 3
    embeddings[inside:, classes:] *= 3
    return {"logits": 6 * embeddings[:, :classes], "embeddings": embeddings, "labels": labels}


def saved_arrays(seed=0, noise=1.0, sizes=((600, 0), (900, 400), (900, 300))):
    splits = zip(("train", "validation", "test"), sizes, strict=True)
    return {
        f"{split}_{name}": values
        for position, (split, size) in enumerate(splits)
        for name, values in simulate([seed, position], *size, noise=noise).items()
    }


def outputs_suite(folder, seed=0, noise=1.0, test_rows=300):
    """A suite of saved outputs, which runs no model. Another `seed` gives other rows."""
    np.savez(folder / "outputs.npz", **saved_arrays(seed, noise, ((50, 0), (300, 0), (test_rows, 0))))
    models = [{"name": "saved", "outputs": str(folder / "outputs.npz")}]
    return {"name": "own", "datasets": [{"name": "bot"}], "models": models, "methods": ["ts"], "resamples": 200}


INTENTS = ("cancel", "hotel", "refund")
_FILLERS = ["i", "need", "to", "my", "flight", "please", "the", "a", "can", "you", "for", "is", "it", "on", "me", "now"]
_STRAYS = ["weather", "dog", "car", "time", "what", "best", "how", "who", "city", "train"]


def easy_rows(count, seed=0, outside=0.2, wrong=0.03):
    """Texts that name their intent, so that any model learns them on any CPU. Some labels are `other`, some wrong."""
    chance, rows = Random(seed), []
    for _ in range(count):
        label = "other" if chance.random() < outside else chance.choice(INTENTS)
        words = chance.choices(_STRAYS, k=6) if label == "other" else [label, *chance.choices(_FILLERS, k=5)]
        is_wrong = label != "other" and chance.random() < wrong
        rows.append((" ".join(chance.sample(words, 6)), chance.choice(INTENTS) if is_wrong else label))
    return rows


def with_answers(rows, seed=0):
    """The rows with a vendor's label and score. Its scores come in tenths, and it refuses some messages."""
    chance, answered = Random(seed), []
    for text, label in rows:
        said = next((word for word in text.split() if word in INTENTS), chance.choice([*INTENTS, "nlu_fallback"]))
        answered.append((text, label, said, chance.randint(6, 10) / 10 if said in text else chance.randint(1, 6) / 10))
    return answered


def write_csv(path, rows, header=("text", "label", "predicted", "score")):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header[: len(rows[0])], *rows])
    return str(path)


def save_bayes(folder):
    """The manual's kind of classifier, as a file."""
    (code,) = re.findall(r"```python\n(import json\n.*?)```", (ROOT / "docs/plugins.md").read_text(), re.DOTALL)
    (folder / "bayes.py").write_text(code)
    return folder / "bayes.py"
