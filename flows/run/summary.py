"""The table that a run ends on."""

from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from calibrant.dashboards.blocks import HEADINGS, HOW_TO_READ, percent
from calibrant.dashboards.markup import markdown_table, markdown_text
from calibrant.errors import FAILED, UNSETTLED, Problem
from calibrant.flows.planning.plan import Plan
from calibrant.storage.results.database import connect, query
from calibrant.storage.store import Store

if TYPE_CHECKING:
    from pandas import DataFrame

_PRECISION = """
SELECT dataset, model, headline, min(n) AS n, max(greatest(value - low, high - value)) AS margin
FROM stored.headlines WHERE run_id = ? AND headline IS NOT NULL GROUP BY ALL"""


@dataclass(frozen=True)
class Summary:
    """How a run ended."""

    run_id: str
    # Rows of the `summary` view, in the suite's order.
    rows: list[dict[str, Any]]
    problems: list[Problem]
    # Whether the suite asks that a regression fail the run.
    is_gated: bool = False
    # For each dataset, model and figure: its number of rows, and the widest margin of its intervals.
    _precision: list[dict[str, Any]] = field(default_factory=list, repr=False)

    @property
    def failed(self) -> bool:
        """Whether a step failed, or the suite asks for the gate and a model did not pass it."""
        return bool(self.exit_code)

    @property
    def exit_code(self) -> int:
        kinds = {problem.kind for problem in self.problems}
        if "failed" in kinds or (self.is_gated and "regression" in kinds):
            return FAILED
        return UNSETTLED if self.is_gated and "unsettled" in kinds else 0

    @property
    def regressions(self) -> list[Problem]:
        """One for each model that is worse than the baseline's."""
        return [problem for problem in self.problems if problem.kind == "regression"]

    @property
    def problems_for_prefect(self) -> list[str]:
        """A line for each problem. Only the gate's are given whole, since any other may quote a message."""
        whole, pointer = ("regression", "unsettled"), "see the view `problems`"
        return [str(each if each.kind in whole else replace(each, message=pointer)) for each in self.problems]

    @property
    def table(self) -> "DataFrame":
        """The run's rows of the view `summary`."""
        from pandas import DataFrame

        return DataFrame(self.rows)

    @property
    def metrics(self) -> list[str]:
        return [name for name in HEADINGS if any(row[name] is not None for row in self.rows)]

    def groups(self) -> dict[str, list[list[str]]]:
        """For each dataset and model, a line for each method in percent, then the margins and the row counts."""
        groups: dict[tuple[str, str], list[list[str]]] = {}
        for row in self.rows:
            line = [row["series"] + " (chosen)" * bool(row["chosen"]), *(percent(row[name]) for name in self.metrics)]
            groups.setdefault((row["dataset"], row["model"]), []).append(line)
        for key, lines in groups.items():
            known = {row["headline"]: row for row in self._precision if (row["dataset"], row["model"]) == key}
            lines.append(["95% ±", *(percent(known[name]["margin"]) if name in known else "" for name in self.metrics)])
            lines.append(["rows", *(f"{known[name]['n']:,}" if name in known else "" for name in self.metrics)])
        return {", ".join(key): lines for key, lines in groups.items()}

    def markdown(self) -> str:
        lines = [["Dataset and model", "Method", *(f"{HEADINGS[name]} %" for name in self.metrics)]]
        for title, rows in self.groups().items():
            lines += [[title, *row] for row in rows]
        notes = [f"- {markdown_text(line)}" for line in self.problems_for_prefect]
        return "\n".join([markdown_table(lines), f"{HOW_TO_READ}\n", *notes])


def summarise(store: Store, plan: Plan, run_id: str, problems: list[Problem]) -> Summary:
    labels = itemgetter("dataset", "model", "training", "method", "distance", "ood_source")
    order = [labels(each.dimensions | vars(cell)) for each in plan.checkpoints for cell in each.cells]
    with connect(store, only_current=True) as connection:
        rows = query(connection, "FROM summary WHERE run_id = ? ORDER BY ood_size", run_id)
        precision = query(connection, _PRECISION, run_id)
    rows.sort(key=lambda row: order.index(labels(row)))
    return Summary(run_id, rows, problems, plan.suite.fail_on_regression, precision)
