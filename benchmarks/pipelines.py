"""Whole commands: a grid against a plain script, reruns, and growth with the work."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.processes import cost_of, run_suite
from benchmarks.setting import MINILM, TINY, Setting
from benchmarks.timing import Line
from calibrant.flows.planning.plan import make_plan
from calibrant.noise import NOISES
from calibrant.suites.loading import parse_suite

_LEVELS = [1, 3, 5]


def grid(setting: Setting) -> Iterator[Line]:
    model = {"id": TINY if setting.quick else MINILM, "learning_rate": 2e-4, "epochs": 3}
    suite = _suite(model, train=2000, test=600)
    ours = run_suite(setting, "grid", suite)
    theirs = cost_of(setting.scratch, "benchmarks.plain_grid", _job_for_plain_script(setting, suite))
    # They shuffle and drop out differently, so they agree as two seeds would.
    accuracies = json.loads(ours.output)[0]["accuracy"], json.loads(theirs.output.splitlines()[-1])[0][0]
    np.testing.assert_allclose(accuracies[0], accuracies[1], atol=0.04)
    remark = "; accuracy {:.1%} and {:.1%}".format(*accuracies)
    yield Line.ratio("A small grid, sst2", "a plain script", ours.seconds, theirs.seconds, remark)
    outside = ours.seconds - seconds_in_tasks(setting.scratch / "grid")
    yield Line("Its time outside any step", "", f"{outside / ours.seconds:.0%}", f"{outside:.0f} s")
    if not setting.quick:
        again = run_suite(setting, "grid", suite)
        yield Line.ratio("Its unchanged rerun", "the first run", again.seconds, ours.seconds)
    helped = np.median([cost_of(setting.scratch, "calibrant", "--help").seconds for _ in range(5)])
    yield Line("`calibrant --help`", "", f"{helped:.2f} s", "")


def growth(setting: Setting) -> Iterator[Line]:
    model = {"id": TINY, "learning_rate": 3e-4, "epochs": 1}
    usual = _suite(model, train=3000, test=500)
    base = run_suite(setting, "usual", usual)
    larger = {"rows": _suite(model, train=30_000, test=5000), "grid": usual | {"seeds": list(range(10))}}
    for name, suite in larger.items():
        cost = run_suite(setting, f"more-{name}", suite)
        figure = f"{cost.seconds / base.seconds:.1f}× the time, {cost.gigabytes / base.gigabytes:.2f}× the memory"
        detail = f"{cost.seconds:.0f} s, {cost.gigabytes:.2f} GB against {base.seconds:.0f} s, {base.gigabytes:.2f} GB"
        yield Line(f"Ten times the {name}", "the usual size", figure, detail)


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
    data = make_plan(parse_suite(suite, Path.cwd(), "speed"), setting.mirror, "cpu", "float32").subjects[0].data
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
