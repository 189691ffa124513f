"""The table that a run ends on."""

from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from calibrant.dashboards.blocks import HEADINGS, HOW_TO_READ, missing_seeds, percent
from calibrant.dashboards.markup import markdown_table, markdown_text
from calibrant.errors import FAILED, UNSETTLED, Problem
from calibrant.flows.planning.plan import Plan
from calibrant.storage.results.database import connect, query
from calibrant.storage.store import Store

if TYPE_CHECKING:
    from pandas import DataFrame

# Shifts are separate sets of rows, so the margins of their figures add as squares in that of their mean.
_PRECISION = """
SELECT dataset, model, headline, list(n ORDER BY eval_set) AS sizes, sqrt(sum(margin ^ 2)) / count(*) AS margin
FROM (SELECT dataset, model, headline, eval_set, min(n) AS n, max(greatest(value - low, high - value)) AS margin
      FROM stored.headlines WHERE run_id = ? AND headline IS NOT NULL GROUP BY ALL)
GROUP BY ALL"""
_ADDED = """
SELECT dataset, model, series, headline, avg(value) AS value FROM stored.headlines
WHERE run_id = ? AND is_added AND headline IS NOT NULL GROUP BY ALL ORDER BY ALL"""


@dataclass(frozen=True)
class Summary:
    """How a run ended."""

    run_id: str
    # Rows of the `summary` view, in the suite's order, with `test_NAME` for each of the suite's `metrics`.
    rows: list[dict[str, Any]]
    problems: list[Problem]
    # Whether the suite asks that a regression fail the run.
    is_gated: bool = False
    # For each dataset, model and figure: the size of each of its sets of rows, and the widest margin of its intervals.
    _precision: list[dict[str, Any]] = field(default_factory=list, repr=False)
    # The run's rows of the view `slices`.
    slice_rows: list[dict[str, Any]] = field(default_factory=list, repr=False)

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
    def ending(self) -> dict[str, str]:
        """How it shows in Prefect: the `type`, `name` and `message` of a state."""
        name, said = "Completed", ""
        if any(problem.kind == "failed" for problem in self.problems):
            name, said = "Failed", " had failures; see the view `failures`"
        elif self.regressions:
            name, said = "Regressed", ": " + " ".join(f"{each.subject} is {each.message}." for each in self.regressions)
        elif self.exit_code == UNSETTLED:
            name, said = "Unsettled", " could not be compared with its baseline"
        return {"type": "FAILED" if said else "COMPLETED", "name": name, "message": f"Run {self.run_id}{said}"}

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
    def slices(self) -> "DataFrame":
        """The run's rows of the view `slices`."""
        from pandas import DataFrame

        return DataFrame(self.slice_rows)

    @property
    def metrics(self) -> dict[str, str]:
        """The columns that have figures, with their headings."""
        added = {name: name.removeprefix("test_") for row in self.rows for name in row if name.startswith("test_")}
        named = {name: HEADINGS[name] for name in ("accuracy", "ece")} | added | HEADINGS
        return {name: heading for name, heading in named.items() if any(row[name] is not None for row in self.rows)}

    def groups(self) -> dict[str, list[list[str]]]:
        """For each dataset and model, a line for each method in percent, then the margins and the row counts."""
        groups: dict[tuple[str, str], list[list[str]]] = {}
        for row in self.rows:
            series = row["series"] + " (chosen)" * bool(row["chosen"]) + missing_seeds(row)
            line = [series, *(percent(row[name]) for name in self.metrics)]
            groups.setdefault((row["dataset"], row["model"]), []).append(line)
        for key, lines in groups.items():
            known = {row["headline"]: row for row in self._precision if (row["dataset"], row["model"]) == key}
            lines.append(["95% ±", *(percent(known[name]["margin"]) if name in known else "" for name in self.metrics)])
            sizes = {name: " + ".join(f"{n:,}" for n in row["sizes"]) for name, row in known.items()}
            lines.append(["rows", *(sizes.get(name, "") for name in self.metrics)])
        return {", ".join(key): lines for key, lines in groups.items()}

    def markdown(self) -> str:
        lines = [["Dataset and model", "Method", *(f"{heading} %" for heading in self.metrics.values())]]
        for title, rows in self.groups().items():
            lines += [[title, *row] for row in rows]
        notes = [f"- {markdown_text(line)}" for line in self.problems_for_prefect]
        return "\n".join([markdown_table(lines), f"{HOW_TO_READ}\n", *notes])


def summarise(store: Store, plan: Plan, run_id: str, problems: list[Problem]) -> Summary:
    labels = itemgetter("dataset", "model", "training", "method", "distance", "ood_source")
    planned = (labels(each.dimensions | vars(cell)) for each in plan.checkpoints for cell in each.cells)
    order = {key: place for place, key in enumerate(dict.fromkeys(planned))}
    with connect(store, only_current=True) as connection:
        rows = query(connection, "FROM summary WHERE run_id = ? ORDER BY ood_size", run_id)
        precision = query(connection, _PRECISION, run_id)
        added = query(connection, _ADDED, run_id)
        slices = query(connection, "FROM slices WHERE run_id = ? ORDER BY ALL", run_id)
    named = itemgetter("dataset", "model", "series")
    values = {(named(row), row["headline"]): row["value"] for row in added}
    columns = sorted({row["headline"] for row in added})
    rows = [row | {name: values.get((named(row), name)) for name in columns} for row in rows]
    rows.sort(key=lambda row: order[labels(row)])
    return Summary(run_id, rows, problems, plan.suite.fail_on_regression, precision, slices)
