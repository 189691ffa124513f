"""The figures of the evidence runs, as docs/evidence/figures keeps them when their stores are gone.

Bootstrap draws would take megabytes, so each figure is kept with its interval, and with its paired gaps to the other
methods on its checkpoint.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq

from calibrant.calibration.figures import Figure, verdict, worsening

FOLDER = Path(__file__).parents[1] / "docs" / "evidence" / "figures"
_PAIRED_METRICS = ("ece", "brier", "brier_top", "auroc")
# Stated, so that one query reads all studies, though some have no gaps and no distances to infer types from.
# Single precision is ample for percentages, and halves the files.
_RESULTS = pa.schema(
    {"suite": pa.string(), "cell": pa.int64()}
    | dict.fromkeys(("dataset", "model", "training", "method", "distance", "ood_source"), pa.string())
    | {"ood_size": pa.int64(), "ablation": pa.bool_(), "eval_set": pa.string(), "n": pa.int64(), "metric": pa.string()}
    | dict.fromkeys(("value", "low", "high", "floor"), pa.float32())
)
_GAPS = pa.schema(
    dict.fromkeys(("suite", "method", "rival_method", "eval_set", "metric"), pa.string())
    | dict.fromkeys(("gap", "low", "high"), pa.float32())
    | {"verdict": pa.string(), "cell": pa.int64(), "rival": pa.int64()}
)
Row = dict[str, Any]
# An evaluation set and a metric.
Key = tuple[str, str]


@dataclass(frozen=True)
class Cell:
    """One fitted method."""

    dataset: str
    model: str
    training: str
    method: str
    distance: str | None = None
    ood_source: str | None = None
    ood_size: int | None = None
    ablation: bool = False


@dataclass
class Study:
    """One suite's figures. A row of `gaps` says how much worse a cell is than a rival, both by their numbers."""

    name: str
    cells: list[Cell]
    figures: dict[Cell, dict[Key, Row]]
    gaps: dict[tuple[int, int, str, str], Row]
    # Whatever else its tables say, as JSON values.
    facts: Row = field(default_factory=dict)

    @classmethod
    def of(cls, name: str, measured: Mapping[Cell, Mapping[Key, Figure]], facts: Row) -> Self:
        """Two ablations are not paired with each other."""
        cells, gaps = list(measured), {}
        for number, ours in enumerate(cells):
            for rival, theirs in enumerate(cells[:number]):
                if (ours.dataset, ours.model) != (theirs.dataset, theirs.model) or (ours.ablation and theirs.ablation):
                    continue
                for key in (key for key in measured[ours] if key in measured[theirs] and key[1] in _PAIRED_METRICS):
                    pair = measured[ours][key], measured[theirs][key]
                    gap = dict(zip(("gap", "low", "high"), worsening(*pair), strict=True))
                    gaps[number, rival, *key] = gap | {"verdict": verdict(*pair)}
        figures = {cell: {key: figure.row() for key, figure in own.items()} for cell, own in measured.items()}
        return cls(name, cells, figures, gaps, facts)

    def cell(self, method: str, **names: object) -> Cell:
        """The first of this method with these other names. By default it is no ablation."""
        wanted = {"method": method, "ablation": False, **names}
        return next(cell for cell in self.cells if wanted.items() <= asdict(cell).items())

    def gap(self, ours: Cell, theirs: Cell, key: Key) -> Row:
        """How much worse `ours` is: `gap`, `low`, `high` and `verdict`."""
        number, rival = self.cells.index(ours), self.cells.index(theirs)
        if number > rival:
            return self.gaps[number, rival, *key]
        other = self.gaps[rival, number, *key]
        opposite = {"worse": "better", "better": "worse", "tie": "tie"}[other["verdict"]]
        return {"gap": -other["gap"], "low": -other["high"], "high": -other["low"], "verdict": opposite}

    def save(self, folder: Path = FOLDER) -> None:
        (place := folder / self.name).mkdir(parents=True, exist_ok=True)
        named = ({"suite": self.name, "cell": number, **asdict(cell)} for number, cell in enumerate(self.cells))
        figures = (names | row for names, own in zip(named, self.figures.values(), strict=True) for row in own.values())
        _write_rows(figures, place / "results.parquet", _RESULTS)
        gaps = (
            {"suite": self.name, "method": self.cells[cell].method, "rival_method": self.cells[rival].method}
            | {"cell": cell, "rival": rival, "eval_set": eval_set, "metric": metric}
            | row
            for (cell, rival, eval_set, metric), row in self.gaps.items()
        )
        _write_rows(gaps, place / "gaps.parquet", _GAPS)
        (place / "facts.json").write_text(json.dumps(self.facts, indent=1, ensure_ascii=False) + "\n", "utf-8")

    @classmethod
    def load(cls, name: str, folder: Path = FOLDER) -> Self:
        figures: dict[Cell, dict[Key, Row]] = defaultdict(dict)
        for row in pq.read_table(folder / name / "results.parquet").to_pylist():
            cell = Cell(**{key: row[key] for key in Cell.__dataclass_fields__})
            figures[cell][row["eval_set"], row["metric"]] = row
        pairs = pq.read_table(folder / name / "gaps.parquet").to_pylist()
        gaps = {(row["cell"], row["rival"], row["eval_set"], row["metric"]): row for row in pairs}
        facts = json.loads((folder / name / "facts.json").read_text("utf-8"))
        return cls(name, list(figures), dict(figures), gaps, facts)


def kept_studies(folder: Path = FOLDER) -> Sequence[Study]:
    return [Study.load(path.parent.name, folder) for path in sorted(folder.glob("*/results.parquet"))]


def _write_rows(rows: Iterable[Row], path: Path, schema: pa.Schema) -> None:
    table = pa.Table.from_pylist(list(rows), schema)
    pq.write_table(table, path, compression="zstd", write_statistics=False, store_schema=False)
