"""What a report is made of. The page and the figure files are two renderings of the same blocks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Row = dict[str, Any]

# The columns of the `summary` view.
HEADINGS = {
    "accuracy": "Accuracy",
    "ece": "ECE",
    "noise_ece": "ECE noise",
    "shift_ece": "ECE shift",
    "traffic_ece": "ECE traffic",
    "traffic_brier": "Brier traffic",
    "auroc": "AUROC",
    "fpr95": "FPR95",
}

# What a block's rows are filtered by.
PER_SUITE = ("suite",)
PER_MODEL = ("suite", "dataset", "model")
PER_SHIFT = (*PER_MODEL, "eval_set")


@dataclass(frozen=True)
class Block:
    name: str
    kind: Literal["words", "table", "chart", "two_runs"]
    title: str
    explanation: str
    sql: str
    by: tuple[str, ...]
    rows: list[Row]
    # A table's headings; its rows hold finished text under them.
    columns: Sequence[str] = ()
    # A chart's Vega-Lite specification, without data.
    spec: dict[str, Any] = field(default_factory=dict)

    def groups(self) -> dict[tuple[str, ...], list[Row]]:
        """The rows under each combination of filter values."""
        groups: dict[tuple[str, ...], list[Row]] = {}
        for row in self.rows:
            groups.setdefault(tuple(row[key] for key in self.by), []).append(row)
        return groups


@dataclass(frozen=True)
class Section:
    title: str
    blocks: list[Block]


@dataclass(frozen=True)
class Report:
    sections: list[Section]
    # The combinations that the filters offer, in their order.
    choices: list[Row]


@dataclass(frozen=True)
class Source:
    """The store's views, and the one suite that the report is limited to, as an SQL condition."""

    fetch: Callable[[str], list[Row]]
    suite: str
    with_texts: bool

    def table(
        self,
        name: str,
        title: str,
        explanation: str,
        sql: str,
        by: tuple[str, ...],
        cells: dict[str, Callable[[Row], Any]],
    ) -> Block:
        rows = [
            {key: row[key] for key in by} | {h: _text(cell(row)) for h, cell in cells.items()}
            for row in self.fetch(sql)
        ]
        return Block(name, "table", title, explanation, sql, by, rows, list(cells))

    def chart(
        self, name: str, title: str, explanation: str, sql: str, by: tuple[str, ...], spec: dict[str, Any]
    ) -> Block:
        return Block(name, "chart", title, explanation, sql, by, self.fetch(sql), spec=spec)


def percent(value: float | None, digits: int = 1) -> str:
    return "" if value is None else f"{value * 100:z.{digits}f}"


def in_percent(column: str, digits: int = 1) -> Callable[[Row], str]:
    return lambda row: percent(row[column], digits)


def _text(value: Any) -> str:
    return "" if value is None else str(value)
