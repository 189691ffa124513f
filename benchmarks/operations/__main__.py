"""Measures a store over a year of nights, under damage, and under stops of `serve`. Prints a Markdown table."""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

from benchmarks.operations import damage, growth, stops
from benchmarks.processes import cost_of
from calibrant._environment import keep_libraries_quiet
from calibrant.storage.store import Store


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.operations", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=("rerun", "year", "damage", "stops"))
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2", help="a small encoder")
    parser.add_argument("--nights", type=int, default=366)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--stops", type=int, default=10)
    arguments = parser.parse_args()
    keep_libraries_quiet()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        suite = _write_suite(folder / "nightly.yaml", arguments.model)
        cost_of(folder, "calibrant", "run", suite, "--store", folder / "first")
        measures = {
            "rerun": lambda store: growth.rerun(store, suite),
            "year": lambda store: growth.year(store, arguments.nights),
            "damage": lambda store: damage.faults(store, arguments.faults),
            "stops": lambda store: stops.stops(store, suite, arguments.stops),
        }
        print("| Measured | Target | Result | Detail |\n|---|---|---|---|", flush=True)
        for name in arguments.only or measures:
            for line in measures[name](Store(shutil.copytree(folder / "first", folder / name))):
                print(line, flush=True)


def _write_suite(path: Path, model: str) -> Path:
    models = [{"id": model, "learning_rate": 0.003, "epochs": 8, "max_length": 32}]
    content = {"datasets": ["travel"], "models": models, "noise": {"keyboard": [3]}, "oos_rate": 0.22, "max_error": 0.7}
    path.write_text(json.dumps(content))
    return path


if __name__ == "__main__":
    main()
