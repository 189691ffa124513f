"""Runs an evidence suite, and reads its figures back from the store.

EVIDENCE_DATA names the folder of public data, which has data/ (a mirror of the Hub), shifts/, traffic/ and outputs/.
"""

import csv
import json
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from benchmarks.kept import Cell, Key, Study
from calibrant.calibration.figures import Figure
from calibrant.data import DATASETS, Reader
from calibrant.storage.results.database import connect, query
from calibrant.storage.store import Store
from calibrant.suites.loading import load_suite

SUITES = Path(__file__).parent / "suites"
DATA = Path(os.environ.get("EVIDENCE_DATA", Path(__file__).parents[2] / "shared")).resolve()
Figures = dict[Key, Figure]
_IMDB_REVIEWS = 400


def of_suite(name: str) -> Study:
    """Runs benchmarks/suites/NAME.yaml, in which $DATA is the public data and $TABLES has the tables made from it."""
    text = (SUITES / f"{name}.yaml").read_text("utf-8")
    if "$TABLES" in text:
        _write_sentiment_shifts()
    measured = measure(name, Template(text).substitute(DATA=DATA, TABLES=beside_store("")))
    fitted = [row for row in _from_latest_run("cell_history", name) if not row["ablation"]]
    fitted.sort(key=lambda row: row["method"])
    first = next(iter(measured))
    facts = {
        "published": _query(
            "SELECT method, eval_set, metric, value::DOUBLE AS value FROM published WHERE (dataset, plm) = (?, ?)",
            first.dataset,
            "roberta" if "roberta" in first.model else "bert",
        ),
        "checkpoints": [
            {key: row[key] for key in ("training", "validation_confidence", "validation_accuracy")}
            | {key: json.loads(row["settings"]).get(key) for key in ("rows", "training_precision")}
            for row in _from_latest_run("checkpoints", name)
        ],
        "parameters": {row["method"]: _one_number(json.loads(row["parameters"])) for row in fitted},
    }
    return Study.of(name, measured, facts)


def measure(name: str, suite: str) -> dict[Cell, Figures]:
    """Runs what the store lacks of the suite with this text. Its cells come in the order of its methods."""
    (file := beside_store(f"{name}.yaml")).write_text(suite, "utf-8")
    run(file)
    figures: dict[str, Figures] = defaultdict(dict)
    for row in _from_latest_run("history JOIN stored.draws USING (cell, eval_set, metric)", name):
        figure = Figure(row["eval_set"], row["metric"], row["n"], row["value"], np.array(row["draws"]), row["floor"])
        figures[row["cell"]][figure.eval_set, figure.metric] = figure
    order = [method.label for method in load_suite(str(file)).methods]
    rows = sorted(_from_latest_run("cell_history", name), key=lambda row: (row["ablation"], order.index(row["method"])))
    cells = (Cell(**{key: row[key] for key in Cell.__dataclass_fields__}) for row in rows)
    return {cell: dict(sorted(figures[row["cell"]].items())) for cell, row in zip(cells, rows, strict=True)}


def run(suite: Path) -> None:
    where = "--store", Store().root, "--data-dir", DATA / "data"
    subprocess.run([sys.executable, "-m", "calibrant", "run", suite, *where], check=True)


def beside_store(name: str) -> Path:
    (folder := Store().create().root / "study").mkdir(exist_ok=True)
    return folder / name


def read_table(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def write_table(name: str, rows: Iterable[Sequence[str]]) -> Path:
    """Texts and their labels, beside the store."""
    with beside_store(name).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    return beside_store(name)


def _write_sentiment_shifts() -> None:
    """The rows that played no part in the design of dac_plus: every second one, and IMDB's test reviews."""
    for name in ("yelp", "dynasent"):
        rows = read_table(DATA / "shifts" / f"sentiment-{name}.csv")[1::2]
        write_table(f"{name}.csv", ((row["text"], row["label"]) for row in rows))
    imdb = DATASETS.get("imdb")(Reader(DATA / "data"))
    reviews = imdb.test.at_most(_IMDB_REVIEWS, 0)
    labels = (imdb.label_names[label] for label in reviews.labels)
    write_table("imdb.csv", zip((text for (text,) in reviews.examples), labels, strict=True))


def _one_number(parameters: dict[str, Any]) -> dict[str, float]:
    return {name: value for name, value in parameters.items() if name in ("temperature", "phi")}


def _from_latest_run(view: str, suite: str) -> list[dict[str, Any]]:
    return _query(f"FROM {view} WHERE run_id IN (SELECT run_id FROM latest_runs WHERE suite = ?)", suite)


def _query(sql: str, *values: str) -> list[dict[str, Any]]:
    with connect(Store().open()) as connection:
        return query(connection, sql, *values)
