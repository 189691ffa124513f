"""The table that a run ends on."""

import re
from dataclasses import dataclass
from typing import Any

from calibrant.flows.plan import Plan, Problem
from calibrant.storage.database import connect, query
from calibrant.storage.store import Store

HEADINGS = {
    "accuracy": "Accuracy",
    "ece": "ECE",
    "noise_ece": "ECE noise",
    "shift_ece": "ECE shift",
    "traffic_ece": "ECE traffic",
    "auroc": "AUROC",
    "fpr95": "FPR95",
}


@dataclass(frozen=True)
class Summary:
    run_id: str
    # Rows of the `summary` view, in the suite's order.
    rows: list[dict[str, Any]]
    problems: list[Problem]

    @property
    def failed(self) -> bool:
        return any(problem.kind == "failed" for problem in self.problems)

    @property
    def metrics(self) -> list[str]:
        return [name for name in HEADINGS if any(row[name] is not None for row in self.rows)]

    def groups(self) -> dict[str, list[list[str]]]:
        """For each checkpoint, a line for each method, in percent."""
        groups: dict[str, list[dict[str, Any]]] = {}
        for row in self.rows:
            variant = [] if row["training"] in ("standard", "as_is") else [row["training"]]
            groups.setdefault(", ".join([row["dataset"], row["model"], *variant]), []).append(row)
        return {
            title: [
                [_method_name(row, rows), *("" if row[m] is None else f"{row[m] * 100:.1f}" for m in self.metrics)]
                for row in rows
            ]
            for title, rows in groups.items()
        }

    def markdown(self) -> str:
        lines = [["Checkpoint", "Method", *(f"{HEADINGS[name]} %" for name in self.metrics)]]
        lines.append(["---"] * len(lines[0]))
        for title, rows in self.groups().items():
            lines += [[_literal(title), _literal(method), *values] for method, *values in rows]
        notes = [f"- {p.kind}: {_literal(p.subject)}: {_literal(p.message)}" for p in self.problems]
        return "\n".join([*(f"| {' | '.join(line)} |" for line in lines), "", *notes])


def summarise(store: Store, plan: Plan, run_id: str, problems: list[Problem]) -> Summary:
    planned = [
        (subject.data.spec.name, subject.model, subject.training, cell.method, cell.distance, cell.ood_source)
        for subject in plan.subjects
        for cell in subject.cells
    ]
    keys = ("dataset", "model", "training", "method", "distance", "ood_source")
    with connect(store) as connection:
        rows = query(connection, "FROM summary WHERE run_id = ? ORDER BY ood_size", run_id)
    return Summary(run_id, sorted(rows, key=lambda row: planned.index(tuple(row[key] for key in keys))), problems)


def _method_name(row: dict[str, Any], group: list[dict[str, Any]]) -> str:
    """With whatever tells it from the method's other rows."""
    siblings = [other for other in group if other["method"] == row["method"]]
    axes = ("distance", "ood_source") + (("ood_size",) if _sizes_differ(row, siblings) else ())
    varying = [str(row[axis]) for axis in axes if len({other[axis] for other in siblings}) > 1]
    return f"{row['method']} ({', '.join(varying)})" if varying else str(row["method"])


def _sizes_differ(row: dict[str, Any], siblings: list[dict[str, Any]]) -> bool:
    return len({other["ood_size"] for other in siblings if other["ood_source"] == row["ood_source"]}) > 1


def _literal(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|!&~#])", r"\\\1", " ".join(text.split()))
