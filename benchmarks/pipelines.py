"""Whole commands: a grid against a plain script, short commands against the last release, and growth with the work."""

import compileall
import json
import sqlite3
import subprocess
import tarfile
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.processes import Cost, cost_of, run_suite
from benchmarks.setting import MINILM, TINY, Setting
from benchmarks.timing import Line, alternate
from calibrant.distances._faiss import blas_kernels
from calibrant.flows.planning.plan import make_plan
from calibrant.noise import NOISES
from calibrant.storage.files import copy_empty_database
from calibrant.suites.loading import parse_suite

_LEVELS = [1, 3, 5]
RELEASE = "90a1192"
_ROOT = Path(__file__).parents[1]


def grid(setting: Setting) -> Iterator[Line]:
    suite = _suite({"id": MINILM, "learning_rate": 2e-4, "epochs": 3}, train=2000, test=600)
    yield from _against_plain_script(setting, "A small grid, sst2", suite)
    helped = np.median([cost_of(setting.scratch, "calibrant", "--help").seconds for _ in range(5)])
    yield Line("`calibrant --help`", "", f"{helped:.2f} s", "")


def short_job(setting: Setting) -> Iterator[Line]:
    suite = _suite({"id": TINY, "learning_rate": 2e-4, "epochs": 3}, train=2000, test=600)
    yield from _against_plain_script(setting, "A short job, sst2", suite)
    stage, peer = "Its unchanged rerun", f"The same at {RELEASE}"
    if (released := unpack_release(setting.scratch)) is None:
        yield Line(stage, peer, "not measured", "This is not a clone with that commit")
        return
    run_suite(setting, "released", suite, released)
    reruns = partial(run_suite, setting, "grid", suite), partial(run_suite, setting, "released", suite, released)
    (now, then), _ = alternate(1 if setting.quick else 2, *reruns)
    yield Line.ratio(stage, peer, now, then)


def short_commands(setting: Setting) -> Iterator[Line]:
    """The README's vendor, each side on a new store and with an export of its own."""
    stages, peer = ("A vendor's 1,000 answers to a report", "A monitor pass with nothing new"), f"The same at {RELEASE}"
    if (released := unpack_release(setting.scratch)) is None:
        yield from (Line(stage, peer, "not measured", "This is not a clone with that commit") for stage in stages)
        return
    warm_up(setting)
    examples, sides = _ROOT / "examples", {"now": None, "then": released}

    def command(side: str, *arguments: object) -> Cost:
        return cost_of(setting.scratch, "calibrant", *arguments, "--store", setting.scratch / side, env=sides[side])

    tables = "--predictions", examples / "answers.csv", "--train", examples / "train.csv", "--out-of-scope", "other"
    now, then = (command(side, "run", *tables).seconds for side in sides)
    assert all(list((setting.scratch / side).glob("reports/*.html")) for side in sides)
    yield Line.ratio(stages[0], peer, now, then)

    passes = []
    for side in sides:
        command(side, "export", "answers", "--out", export := setting.scratch / f"export-{side}")
        passes.append(partial(command, side, "monitor", export, examples / "logs/2026-03-02.csv", "--format", "json"))
        passes[-1]()
    (now, then), costs = alternate(1 if setting.quick else 2, *passes)
    ours, theirs = ([window["n"] for window in json.loads(cost.output)] for cost in costs)
    assert sum(ours) == sum(theirs) > 0
    yield Line.ratio(stages[1], peer, now, then)


def warm_up(setting: Setting) -> None:
    """As after a user's first run: the source is compiled, and the user's cache has the servers' empty databases."""
    for folder in ("src", "dashboards", "flows", "storage", "tasks"):
        compileall.compile_dir(_ROOT / folder, quiet=1)
    if not all(copy_empty_database(name, setting.scratch / f"{name}.db") for name in ("prefect", "mlflow")):
        run_suite(setting, "first", _saved_outputs(setting) | {"methods": "ts"})


def _against_plain_script(setting: Setting, stage: str, suite: dict[str, Any]) -> Iterator[Line]:
    warm_up(setting)
    ours, job = run_suite(setting, "grid", suite), _job_for_plain_script(setting, suite)
    theirs = cost_of(setting.scratch, "benchmarks.plain_grid", job, env=blas_kernels())
    # They shuffle and drop out differently, so they agree as two seeds would.
    accuracies = json.loads(ours.output)[0]["accuracy"], json.loads(theirs.output.splitlines()[-1])[0][0]
    np.testing.assert_allclose(accuracies[0], accuracies[1], atol=0.04)
    remark = "; accuracy {:.1%} and {:.1%}".format(*accuracies)
    yield Line.ratio(stage, "A plain script", ours.seconds, theirs.seconds, remark)
    outside = ours.seconds - seconds_in_tasks(setting.scratch / "grid")
    yield Line("Its time outside any step", "", f"{outside / ours.seconds:.0%}", f"{outside:.0f} s")


def unpack_release(folder: Path) -> dict[str, str] | None:
    """Unpacks and compiles the source of `RELEASE`, and returns the environment that runs it with today's libraries."""
    archive = subprocess.run(["git", "archive", RELEASE], cwd=_ROOT, capture_output=True, check=False)
    if archive.returncode:
        return None
    with tarfile.open(fileobj=BytesIO(archive.stdout)) as files:
        files.extractall(folder / "source", filter="data")
    compileall.compile_dir(folder / "source", quiet=1)
    return {"PYTHONPATH": str(folder / "source" / "src")}


def growth(setting: Setting) -> Iterator[Line]:
    model = {"id": TINY, "learning_rate": 3e-4, "epochs": 1}
    usual = _suite(model, train=3000, test=500)
    base = run_suite(setting, "usual", usual)
    larger = {"rows": _suite(model, train=30_000, test=5000), "grid": usual | {"seeds": list(range(10))}}
    for name, suite in larger.items():
        yield _against(f"Ten times the {name}", run_suite(setting, f"more-{name}", suite), "the usual size", base)


def sweep(setting: Setting) -> Iterator[Line]:
    """On saved outputs, so that no training hides what each cell costs."""
    ends = [0.5, 1, 2] if setting.quick else [0.5, 1, 2, 3, 4, 5, 6, 7, 8, 10]
    suite = _saved_outputs(setting) | {"methods": {"name": "dac", "grid_end": ends}}
    width = 1 if setting.quick else 3
    narrow, wide = (
        run_suite(setting, f"sweep-{count}", suite | {"distances": {"name": "knn", "k": [*range(1, count + 1)]}})
        for count in (width, 10 * width)
    )
    few, many = ([row["ece"] for row in json.loads(cost.output)] for cost in (narrow, wide))
    assert len(many) == 10 * len(few) == 10 * width * len(ends) and set(few) <= set(many)
    yield _against(f"A sweep of {len(many)} cells", wide, f"One of {len(few)}", narrow)


def _saved_outputs(setting: Setting) -> dict[str, Any]:
    generator, arrays = np.random.default_rng(0), dict[str, Any]()
    for split, outside in (("train", 0), ("validation", 200), ("test", 200)):
        labels = np.r_[generator.integers(10, size=1000), np.full(outside, -1)]
        embeddings = generator.normal(size=(len(labels), 32)) + 3 * (labels[:, None] == np.arange(32))
        arrays |= {
            f"{split}_logits": 4 * embeddings[:, :10],
            f"{split}_embeddings": embeddings,
            f"{split}_labels": labels,
        }
    np.savez(path := setting.scratch / "outputs.npz", **arrays)
    return {"name": "sweep", "datasets": "saved", "models": {"outputs": str(path)}, "resamples": 200}


def _against(stage: str, cost: Cost, peer: str, base: Cost) -> Line:
    figure = f"{cost.seconds / base.seconds:.1f}× the time, {cost.gigabytes / base.gigabytes:.2f}× the memory"
    detail = f"{cost.seconds:.0f} s, {cost.gigabytes:.2f} GB against {base.seconds:.0f} s, {base.gigabytes:.2f} GB"
    return Line(stage, peer, figure, detail)


def seconds_in_tasks(store: Path) -> float:
    """How long at least one task was running, by Prefect's records."""
    with closing(sqlite3.connect(store / "prefect/prefect.db")) as database:
        spans = database.execute("SELECT start_time, end_time FROM task_run ORDER BY start_time").fetchall()
    total = reached = 0.0
    for start, end in ([datetime.fromisoformat(moment).timestamp() for moment in span] for span in spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


def _suite(model: dict[str, Any], **limit: int) -> dict[str, Any]:
    parts = {"datasets": [{"name": "sst2", "limit": limit}], "models": [model], "noise": {"keyboard": _LEVELS}}
    return {"name": "speed", "methods": ["uncalibrated", "ts", "dac"], "noise_max_words": 10, **parts}


def _job_for_plain_script(setting: Setting, suite: dict[str, Any]) -> Path:
    """The very rows that the suite uses."""
    data = make_plan(parse_suite(suite, Path.cwd(), "speed"), setting.mirror, "cpu", "float32").checkpoints[0].data
    sets = {"train": data.train, "calibration": data.calibration, "test": data.sets["test"]}
    job = {
        name: [[text for (text,) in data.rows[texts].examples], data.rows[texts].labels.tolist()]
        for name, texts in sets.items()
    }
    others = {"ood": [text for (text,) in data.source_rows("clinc").examples[:1000]]}
    levels = {"noise": [NOISES.get("keyboard").levels[level] for level in _LEVELS]}
    path = setting.scratch / "plain.json"
    path.write_text(json.dumps(suite["models"][0] | job | others | levels))
    return path
