"""What a report is made of. The page and the figure files are two renderings of the same blocks."""

import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

Row = dict[str, Any]
# A table's headings, each with the column that it shows, or a function of the row.
Cells = dict[str, str | Callable[[Row], Any]]

# The columns of the `summary` view.
HEADINGS = {
    "accuracy": "Accuracy",
    "ece": "ECE",
    "noise_ece": "ECE noise",
    "shift_ece": "ECE shift mean",
    "traffic_ece": "ECE traffic",
    "traffic_brier": "Brier traffic",
    "auroc": "AUROC",
    "fpr95": "FPR95",
    "validation_brier": "Brier valid.",
}
# The metrics that the report's tables show. Those that a suite adds come after them.
METRICS = {
    "accuracy": "Accuracy ↑",
    "brier_top": "Brier ↓",
    "ece": "ECE ↓",
    "aurc": "AURC ↓",
    "auroc": "AUROC ↑",
    "prauc": "PRAUC ↑",
    "fpr95": "FPR95 ↓",
}
# A view's metric in SQL, under one name for the top-label Brier score, which on traffic is stored as `brier`.
METRIC = "if((eval_set, metric) = ('traffic', 'brier'), 'brier_top', metric)"
# What `missing_seeds` says, for the legend of a chart.
SERIES_WITH_SEEDS = "series || if(seeds < seeds_planned, format(' ({} of {} seeds)', seeds, seeds_planned), '')"
HOW_TO_READ = "The lowest Brier score on validation rows is chosen. 95% ± is the widest margin of any method."

# What a block's rows are filtered by.
PER_SUITE = ("suite",)
PER_MODEL = ("suite", "dataset", "model")
PER_SHIFT = (*PER_MODEL, "eval_set")
KEYS = ", ".join(PER_MODEL)


@dataclass(frozen=True)
class About:
    """What a block is, apart from its content."""

    name: str
    title: str
    by: tuple[str, ...]
    explanation: str = ""
    # Shown in its place when the filters leave it no rows.
    why_empty: str = ""
    # Which of a model's seeds it shows. The page says so where there are several.
    seeds: Literal["lowest", "mean", "all"] = "lowest"


@dataclass(frozen=True)
class Block:
    """`sql`, limited to one value of each column in `about.by`, gives the rows that are shown for those values."""

    about: About
    kind: Literal["words", "table", "chart", "two_runs", "explorer"]
    sql: str
    rows: list[Row]
    # A table's headings; its rows hold finished text under them.
    columns: Sequence[str] = ()
    # A chart's Vega-Lite specification, without data.
    spec: dict[str, Any] = field(default_factory=dict)

    def groups(self) -> dict[tuple[str, ...], list[Row]]:
        """The rows under each combination of filter values."""
        return _grouped(self.rows, self.about.by)


@dataclass(frozen=True)
class Paragraph:
    """A row of a block of words."""

    text: str
    style: Literal["plain", "headline", "trouble", "command"] = "plain"


@dataclass(frozen=True)
class Section:
    title: str
    blocks: list[Block]
    # The suites whose readers never need it. Its blocks still become figure files.
    needless_for: Sequence[str] = ()


@dataclass(frozen=True)
class Page:
    title: str
    # The combinations that its filters offer, in their order.
    choices: list[Row]
    sections: list[Section]
    # For each model that has several seeds, their `count`, and the `lowest` in words.
    seeds: Sequence[Row] = ()


@dataclass(frozen=True)
class Report:
    store: str
    pages: list[Page]

    def blocks(self) -> Iterator[Block]:
        return (block for page in self.pages for section in page.sections for block in section.blocks)


@dataclass(frozen=True)
class BlockMaker:
    """Makes blocks from queries."""

    fetch: Callable[[str], list[Row]]
    with_texts: bool
    # The store's path, for commands to copy.
    store: str

    @cached_property
    def added_metrics(self) -> dict[str, str]:
        """The headings of the metrics that suites name in `metrics`."""
        found = self.fetch("SELECT DISTINCT metric, sign FROM stored.current_scores WHERE is_added ORDER BY ALL")
        return {row["metric"]: f"{row['metric']} {'↑' if row['sign'] < 0 else '↓'}" for row in found}

    def words(self, about: About, sql: str, say: Callable[[list[Row]], Iterable[Paragraph]]) -> Block:
        rows = [
            dict(zip(about.by, key, strict=True)) | vars(paragraph)
            for key, group in _grouped(self.fetch(sql), about.by).items()
            for paragraph in say(group)
        ]
        return Block(about, "words", sql, rows)

    def table(
        self,
        about: About,
        sql: str,
        cells: Cells,
        notes: Callable[[Row], list[str]] | None = None,
        style: Callable[[Row], str] | None = None,
    ) -> Block:
        """`notes` gives what is to be said under the table on a row's account. Equal notes are said once.

        A row stands out if its `style` is "warning" or "alarm".
        """

        def text(cell: str | Callable[[Row], Any], row: Row) -> str:
            value = row.get(cell) if isinstance(cell, str) else cell(row)
            return "" if value is None else str(value)

        rows = [
            {key: row[key] for key in about.by}
            | {heading: text(cell, row) for heading, cell in cells.items()}
            | ({"notes": notes(row)} if notes else {})
            | ({"style": style(row)} if style else {})
            for row in self.fetch(sql)
        ]
        return Block(about, "table", sql, rows, list(cells))

    def chart(self, about: About, sql: str, spec: dict[str, Any]) -> Block:
        return Block(about, "chart", sql, self.fetch(sql), spec=spec)


def percent(value: float | None, digits: int = 1) -> str:
    return "" if value is None else f"{value * 100:z.{digits}f}"


def in_percent(column: str, digits: int = 1) -> Callable[[Row], str]:
    return lambda row: percent(row[column], digits)


def with_spread(row: Row) -> str:
    """A row's `mean` and `spread` in percent, and how many seeds it has if some are missing."""
    spread = "" if row["spread"] is None else f" ± {percent(row['spread'])}"
    return percent(row["mean"]) + spread + missing_seeds(row)


def missing_seeds(row: Row) -> str:
    """What follows a mean that lacks some of the suite's seeds."""
    return f" ({row['seeds']} of {row['seeds_planned']} seeds)" if row["seeds"] < (row["seeds_planned"] or 0) else ""


def with_interval(value: float | None, low: float | None, high: float | None) -> str:
    return "" if value is None else f"{percent(value)} ({percent(low)}–{percent(high)})"


def with_ends(column: str) -> Callable[[Row], str]:
    """For a column whose interval is in COLUMN_low and COLUMN_high."""
    return lambda row: with_interval(row[column], row[f"{column}_low"], row[f"{column}_high"])


def command_line(*words: str, **options: object) -> str:
    """A command of calibrant's, to paste into a shell. None and False are left out, and a list is repeated."""
    listed = (
        (name, each) for name, value in options.items() for each in (value if isinstance(value, list) else [value])
    )
    given = [(name, value) for name, value in listed if value is not None and value is not False]
    flags = ("--" + name.replace("_", "-") + ("" if value is True else f"={value}") for name, value in given)
    return shlex.join(["calibrant", *words, *flags])


def _grouped(rows: list[Row], by: tuple[str, ...]) -> dict[tuple[str, ...], list[Row]]:
    groups: dict[tuple[str, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row[key] for key in by), []).append(row)
    return groups
