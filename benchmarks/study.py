"""What the studies share: running a suite, reading its figures back, and writing tables into a page."""

import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from calibrant.calibration.figures import Figure
from calibrant.storage.results.database import connect, query
from calibrant.storage.store import Store
from calibrant.suites.loading import load_suite

EVIDENCE = Path(__file__).parents[1] / "docs" / "evidence"
SUITES = Path(__file__).parent / "suites"
# By evaluation set and metric.
Figures = dict[tuple[str, str], Figure]


def by_key(figures: Iterable[Figure]) -> Figures:
    return {(figure.eval_set, figure.metric): figure for figure in figures}


@dataclass(frozen=True)
class Cell:
    """One fitted method of a run."""

    dataset: str
    model: str
    training: str
    method: str
    distance: str | None
    ood_source: str | None
    ood_size: int | None
    ablation: bool
    # What the fit found, as JSON.
    parameters: str
    figures: Figures


def run(suite: Path) -> None:
    """Runs what the store lacks."""
    subprocess.run([sys.executable, "-m", "calibrant", "run", suite, "--store", Store().root], check=True)


def from_latest_run(view: str, suite: str) -> list[dict[str, Any]]:
    with connect(Store().open()) as connection:
        return query(connection, f"FROM {view} WHERE run_id IN (SELECT run_id FROM latest_runs WHERE suite = ?)", suite)


def stored_cells(suite: Path) -> list[Cell]:
    """Those of the suite's latest run, in the order of its methods. Empty if the store has no such run."""
    loaded = load_suite(str(suite))
    figures: dict[str, Figures] = defaultdict(dict)
    for row in from_latest_run("history JOIN stored.draws USING (cell, eval_set, metric)", loaded.name):
        figure = Figure(row["eval_set"], row["metric"], row["n"], row["value"], np.array(row["draws"]), row["floor"])
        figures[row["cell"]] |= by_key([figure])
    names = [field.name for field in fields(Cell) if field.name != "figures"]
    cells = [
        Cell(**{name: row[name] for name in names}, figures=dict(sorted(figures[row["cell"]].items())))
        for row in from_latest_run("cell_history", loaded.name)
    ]
    order = [method.label for method in loaded.methods]
    return sorted(cells, key=lambda cell: (cell.training != "standard", order.index(cell.method)))


def run_and_read(suite: Path) -> dict[tuple[str, str], dict[str, Figures]]:
    """The figures by dataset and model, and then by method in the suite's order. Ablations are left out."""
    run(suite)
    found: dict[tuple[str, str], dict[str, Figures]] = defaultdict(dict)
    for cell in stored_cells(suite):
        if not cell.ablation:
            found[cell.dataset, cell.model][cell.method] = cell.figures
    return found


def write_tables(page: Path, tables: Mapping[str, str]) -> None:
    """Replaces what stands between `<!-- name -->` and `<!-- end -->`, for the names given."""

    def replaced(marked: re.Match[str]) -> str:
        return f"{marked[1]}\n{tables[marked[2]]}\n{marked[3]}" if marked[2] in tables else marked[0]

    text = re.sub(r"(<!-- ([\w-]+) -->\n).*?(<!-- end -->)", replaced, page.read_text("utf-8"), flags=re.DOTALL)
    page.write_text(text, "utf-8")
    print(f"Wrote {', '.join(tables)} in {page}")
