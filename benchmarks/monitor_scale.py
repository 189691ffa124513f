"""`python -m benchmarks.monitor_scale EXPORT`: what a million messages cost, on an export of examples/answers.csv."""

import csv
import os
import subprocess
import sys
import tempfile
from datetime import datetime, timedelta
from itertools import cycle, islice
from pathlib import Path

from benchmarks.study import EVIDENCE, write_tables
from calibrant.dashboards.markup import markdown_table

_ANSWERS = Path(__file__).parents[1] / "examples" / "answers.csv"
_DAYS = 30


def main() -> None:
    export, lines = sys.argv[1], [["Command", "Messages", "CPU seconds", "Peak memory, MB"]]
    with tempfile.TemporaryDirectory() as scratch:
        for command, messages in (("monitor", 100_000), ("monitor", 1_000_000), ("predict", 1_000_000)):
            logs = _logs(Path(scratch) / f"{messages}.csv", messages)
            watching = ["--time", "time", "--store", f"{scratch}/store-{messages}"]
            options = watching if command == "monitor" else ["--out", f"{scratch}/decisions.csv"]
            seconds, megabytes = _cost(command, export, str(logs), *options)
            lines.append([f"`{command}`", f"{messages:,}", f"{seconds:.0f}", f"{megabytes:.0f}"])
            print(lines[-1], flush=True)
    write_tables(EVIDENCE / "monitor.md", {"scale": markdown_table(lines)})


def _logs(path: Path, messages: int) -> Path:
    with _ANSWERS.open(encoding="utf-8") as file:
        answers = [(row["text"], row["predicted"], row["score"]) for row in csv.DictReader(file)]
    first, step = datetime(2026, 3, 1), timedelta(_DAYS) / messages
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["time", "text", "predicted", "score"])
        writer.writerows((first + row * step, *answer) for row, answer in enumerate(islice(cycle(answers), messages)))
    return path


def _cost(*arguments: str) -> tuple[float, float]:
    """CPU seconds of the command and the servers that it starts, and the peak memory of the largest of them."""
    with tempfile.TemporaryFile("w+") as said:
        process = subprocess.Popen([sys.executable, "-m", "calibrant", *arguments], stdout=said, stderr=said)
        _, status, usage = os.wait4(process.pid, 0)
        said.seek(0)
        # An alarm exits 1 too, so a failure is told by its own line.
        if (
            os.waitstatus_to_exitcode(status) not in (0, 1)
            or "calibrant: " in (text := said.read())
            or "Traceback" in text
        ):
            said.seek(0)
            raise RuntimeError(said.read())
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


if __name__ == "__main__":
    main()
