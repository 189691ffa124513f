"""The table that a run ends on."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from calibrant.dashboards.blocks import HEADINGS
from calibrant.dashboards.markup import markdown_table, markdown_text
from calibrant.flows.planning.plan import Plan, Problem
from calibrant.storage.database import connect, query
from calibrant.storage.store import Store

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True)
class Summary:
    """How a run ended."""

    run_id: str
    # Rows of the `summary` view, in the suite's order.
    rows: list[dict[str, Any]]
    problems: list[Problem]
    # Whether the suite asks that a regression fail the run.
    is_gated: bool = False

    @property
    def failed(self) -> bool:
        """Whether a step failed, or the suite asks for the gate and a model is worse than the baseline's."""
        return any(problem.kind == "failed" for problem in self.problems) or (self.is_gated and bool(self.regressions))

    @property
    def regressions(self) -> list[Problem]:
        """One for each model that is worse than the baseline's."""
        return [problem for problem in self.problems if problem.kind == "regression"]

    @property
    def table(self) -> "DataFrame":
        """The run's rows of the view `summary`."""
        from pandas import DataFrame

        return DataFrame(self.rows)

    @property
    def metrics(self) -> list[str]:
        return [name for name in HEADINGS if any(row[name] is not None for row in self.rows)]

    def groups(self) -> dict[str, list[list[str]]]:
        """For each dataset and model, a line for each method, in percent."""
        groups: dict[str, list[dict[str, Any]]] = {}
        for row in self.rows:
            groups.setdefault(f"{row['dataset']}, {row['model']}", []).append(row)
        return {
            title: [
                [
                    row["series"] + " (chosen)" * bool(row["chosen"]),
                    *("" if row[m] is None else f"{row[m] * 100:.1f}" for m in self.metrics),
                ]
                for row in rows
            ]
            for title, rows in groups.items()
        }

    def markdown(self) -> str:
        lines = [["Dataset and model", "Method", *(f"{HEADINGS[name]} %" for name in self.metrics)]]
        for title, rows in self.groups().items():
            lines += [[title, *row] for row in rows]
        notes = [f"- {p.kind}: {markdown_text(p.subject)}: {markdown_text(p.message)}" for p in self.problems]
        return "\n".join([markdown_table(lines), *notes])


def summarise(store: Store, plan: Plan, run_id: str, problems: list[Problem]) -> Summary:
    planned = [
        (subject.data.spec.name, subject.model, subject.training, cell.method, cell.distance, cell.ood_source)
        for subject in plan.subjects
        for cell in subject.cells
    ]
    keys = ("dataset", "model", "training", "method", "distance", "ood_source")
    with connect(store) as connection:
        rows = query(connection, "FROM summary WHERE run_id = ? ORDER BY ood_size", run_id)
    rows.sort(key=lambda row: planned.index(tuple(row[key] for key in keys)))
    return Summary(run_id, rows, problems, plan.suite.fail_on_regression)
