"""What a long decision log costs the monitor: the pass itself, and the whole command with Prefect and MLflow."""

import json
import os
import subprocess
import sys
import tempfile
import time
import uuid
from datetime import datetime, timedelta
from itertools import cycle, islice
from pathlib import Path

import calibrant
from benchmarks.study import read_table

_EXAMPLES, _DAYS = Path(__file__).parents[1] / "examples", 30
_PASS = """import sys; from pathlib import Path; from calibrant.flows import monitor_pass as flow
flow.monitor_results.mirror_windows = lambda store: None
export, logs, store = map(Path, sys.argv[1:])
print(flow.run_pass(flow.MonitoredExport(export), flow.MonitorOptions(logs), flow.Store(store).create()).now)"""
# A process's peak memory starts at its parent's size, so the parent must be small.
_MEASURE = """import os, subprocess, sys
usage = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)[2]
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)"""


def lines() -> list[list[str]]:
    """On an export of the examples' vendor. No model runs on a decision log, so any export costs the same."""
    table = [["What", "Lines", "CPU seconds", "Seconds", "Peak memory, MB"]]
    with tempfile.TemporaryDirectory() as name:
        scratch, export = Path(name), os.environ.get("MONITORED_EXPORT")
        if not export:
            answers, train = _EXAMPLES / "answers.csv", _EXAMPLES / "train.csv"
            calibrant.run(predictions=answers, train=train, out_of_scope="other", store=scratch / "runs")
            export = str(calibrant.export("latest", scratch / "bot", max_error=0.3, store=scratch / "runs").folder)
        for size in (100_000, 1_000_000):
            logs = _logs(export, scratch / f"{size}.jsonl", size)
            table.append(["The pass", f"{size:,}", *_cost("-c", _PASS, export, logs, scratch / f"store-{size}")])
            print(table[-1], flush=True)
        command = "-m", "calibrant", "monitor", export, logs, "--store", scratch / "store"
        table.append(["The command, on a new store", f"{size:,}", *_cost(*command)])
    return table


def _logs(export: str, path: Path, size: int) -> Path:
    """The predictor's own lines, each with a new id and time."""
    rows = read_table(_EXAMPLES / "answers.csv")
    texts, predicted, scores = ([row[column] for row in rows] for column in ("text", "predicted", "score"))
    bot = calibrant.load(export, log=path)
    bot.predict(texts, predicted=predicted, scores=list(map(float, scores)), ids=["ID"] * len(rows))
    served = [json.dumps(json.loads(line) | {"time": "TIME"}, separators=(",", ":")) for line in path.open()]
    first, step = datetime(2026, 3, 1), timedelta(_DAYS) / size
    with path.open("w") as file:
        for row, line in enumerate(islice(cycle(served), size)):
            moment = (first + row * step).isoformat(timespec="microseconds")
            file.write(line.replace("ID", uuid.uuid4().hex, 1).replace("TIME", f"{moment}Z", 1) + "\n")
    return path


def _cost(*arguments: str | Path) -> list[str]:
    """Of Python and the servers that it starts. The memory is that of the largest of them."""
    start = time.monotonic()
    done = subprocess.run([sys.executable, "-c", _MEASURE, sys.executable, *arguments], capture_output=True, text=True)
    # An alarm exits 1, as a failure may, so success is told by the status that it prints.
    if " since " not in (text := done.stdout + done.stderr):
        raise RuntimeError(text)
    cpu_seconds, kilobytes = map(float, done.stdout.split()[-2:])
    return [f"{figure:.0f}" for figure in (cpu_seconds, time.monotonic() - start, kilobytes / 1024)]
