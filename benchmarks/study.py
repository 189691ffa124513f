"""What the studies share: running a suite, reading its figures back, and writing tables into a page."""

import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from calibrant.calibration.figures import Figure
from calibrant.storage.database import connect, query
from calibrant.storage.store import Store
from calibrant.suites.loading import load_suite

DOCS = Path(__file__).parents[1] / "docs"
# By evaluation set and metric.
Figures = dict[tuple[str, str], Figure]


def by_key(figures: Iterable[Figure]) -> Figures:
    return {(figure.eval_set, figure.metric): figure for figure in figures}


def run_and_read(suite: Path) -> dict[tuple[str, str], dict[str, Figures]]:
    """Runs what the store lacks. The figures are by dataset and model, and then by method in the suite's order."""
    store, loaded = Store(), load_suite(str(suite))
    subprocess.run([sys.executable, "-m", "calibrant", "run", suite, "--store", store.root], check=True)
    order = [method.label for method in loaded.methods]
    sql = """FROM history JOIN stored.draws USING (cell, eval_set, metric)
             WHERE run_id IN (SELECT run_id FROM latest_runs WHERE suite = ?) ORDER BY eval_set"""
    with connect(store) as connection:
        rows = sorted(query(connection, sql, loaded.name), key=lambda row: order.index(row["method"]))
    found: dict[tuple[str, str], dict[str, Figures]] = defaultdict(lambda: defaultdict(dict))
    for row in rows:
        figure = Figure(row["eval_set"], row["metric"], row["n"], row["value"], np.array(row["draws"]), row["floor"])
        found[row["dataset"], row["model"]][row["method"]] |= by_key([figure])
    return found


def write_tables(page: Path, tables: Mapping[str, str]) -> None:
    """Replaces what stands between `<!-- name -->` and `<!-- end -->`, for the names given."""

    def replaced(marked: re.Match[str]) -> str:
        return f"{marked[1]}\n{tables[marked[2]]}\n{marked[3]}" if marked[2] in tables else marked[0]

    text = re.sub(r"(<!-- ([\w-]+) -->\n).*?(<!-- end -->)", replaced, page.read_text("utf-8"), flags=re.DOTALL)
    page.write_text(text, "utf-8")
    print(f"Wrote {', '.join(tables)} in {page}")
