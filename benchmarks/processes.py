"""Wall time and peak memory of whole commands."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.setting import Setting


@dataclass(frozen=True)
class Cost:
    seconds: float
    # The largest sum of resident memory over the process and its children.
    gigabytes: float
    output: str


def cost_of(folder: Path, module: str, *arguments: object, env: Mapping[str, str] | None = None) -> Cost:
    """Of `python -m module`, with `env` added to its environment."""
    with (folder / "out").open("w") as out, (folder / "err").open("w") as err:
        started, peak = time.perf_counter(), 0
        command = [sys.executable, "-m", module, *map(str, arguments)]
        process = psutil.Popen(command, stdout=out, stderr=err, env={**os.environ, **(env or {})})
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
            time.sleep(min(0.2, (time.perf_counter() - started) / 20))
        seconds = time.perf_counter() - started
    if process.returncode:
        sys.stderr.write((folder / "err").read_text())
        raise subprocess.CalledProcessError(process.returncode, module)
    return Cost(seconds, peak / 1e9, (folder / "out").read_text())


def run_suite(setting: Setting, name: str, suite: dict[str, Any], env: Mapping[str, str] | None = None) -> Cost:
    """In the store `setting.scratch / name`."""
    path = setting.scratch / f"{name}.yaml"
    path.write_text(json.dumps(suite))
    options = ["--store", setting.scratch / name, "--format", "json"]
    options += ["--data-dir", setting.mirror] if setting.mirror else []
    return cost_of(setting.scratch, "calibrant", "run", path, *options, env=env)
