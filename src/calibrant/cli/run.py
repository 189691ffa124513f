"""`calibrant run` and `calibrant plan`."""

import inspect
import re
import time
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Column

from calibrant import api
from calibrant._environment import data_mirror
from calibrant.cli.arguments import options_of
from calibrant.cli.output import note, plain, print_figures, print_rows
from calibrant.cli.slices import print_slices
from calibrant.dashboards.blocks import HOW_TO_READ
from calibrant.errors import Problem
from calibrant.flows.run.scheduling import Outcome, ProgressListener
from calibrant.storage.store import Store
from calibrant.suites.loading import suite_from_options
from calibrant.suites.schema import Suite
from calibrant.tasks.step import Step

_MOST_FAILURES_SHOWN = 10
_SECONDS_BETWEEN_LINES = 30
_WORTH_A_LINE = 5
_MANY_ALIKE = 2
_LARGE_GRID = 1000


def run(arguments: Namespace) -> int:
    with closing(ProgressBars()) as bars:
        summary = api.run(**options_of(arguments), watcher=bars)
    failures = [problem for problem in summary.problems if problem.kind == "failed"]
    others = [problem for problem in summary.problems if problem.kind != "failed"]
    note(*_grouped(others, ", in the view `problems`"), *failures[:_MOST_FAILURES_SHOWN])
    if failures:
        note(f"{len(failures)} step(s) did not finish (see the view `failures`); the next run does only those.")
    store = Store(arguments.store)
    note(f"Run {summary.run_id} is in {store.root}. Look further with `calibrant sql` or `calibrant ui`.")
    if (report := store.report_of(summary.run_id)).exists():
        note(f"Report: {report}")
    if arguments.figures and summary.rows:
        note(f"Figures and tables: {arguments.figures}")
    note("")
    if arguments.format != "table":
        print_rows(summary.rows, arguments.format)
    elif summary.rows:
        lines: list[list[Any]] = []
        for title, group in summary.groups().items():
            lines += [[plain(title, "bold")], *([plain(f"  {method}"), *values] for method, *values in group)]
        print_figures("Percent", summary.metrics.values(), lines)
        note(HOW_TO_READ)
    print_slices(summary.slice_rows, with_table=arguments.format == "table")
    return summary.exit_code


def plan(arguments: Namespace) -> None:
    """It runs no step."""
    from calibrant.flows.planning.plan import make_plan
    from calibrant.models.devices import describe_device

    suite, store = suite_of(arguments), Store(arguments.store)
    store = store.open() if store.exists else store
    # A large grid takes a while to plan, so its size comes first. Nobody would read a table of its steps.
    if is_large := (size := suite.grid_size()).cells > _LARGE_GRID:
        note(str(size))
    if arguments.dask:
        from calibrant.flows.run.cluster import ClusterRunner

        device = ClusterRunner(store, arguments.dask).describe()
    else:
        device = describe_device()
    planned = make_plan(suite, data_mirror(arguments.data_dir), *device, store.artifacts, may_pay=False)
    missing = {id(step) for step in planned.missing(store.artifacts)}
    lines: list[tuple[object, ...]] = []
    for step in planned.steps:
        listed = " ".join(f"{name}={value}" for name, value in step.settings.items() if value is not None)
        settings = step.settings if arguments.format == "json" else listed
        lines.append((step.stage, step.subject, step.role, "to run" if id(step) in missing else "stored", settings))
    lines += [("prepare", p.subject, "CPU", "skipped", p.message) for p in planned.problems if p.kind == "skipped"]
    columns = "stage", "subject", "role", "status", "settings"
    if is_large and arguments.format == "table":
        counts = Counter((stage, status) for stage, _, _, status, _ in lines)
        print_rows([{"stage": stage, "status": status, "steps": n} for (stage, status), n in counts.items()], "table")
        note("--format csv lists every step.")
    else:
        print_rows([dict(zip(columns, line, strict=True)) for line in lines], arguments.format)
    note(*_grouped(problem for problem in planned.problems if problem.kind != "skipped"))
    if not is_large:
        note(str(size))
    note(f"{len(missing)} step(s) to run on {planned.device}, {len(planned.steps) - len(missing)} already stored")
    note(*map(str, planned.requests(store.artifacts)))


def suite_of(arguments: Namespace) -> Suite:
    """Each flag is the option of the same name."""
    options = inspect.signature(suite_from_options).parameters
    return suite_from_options(**{name: getattr(arguments, name) for name in options})


class ProgressBars(ProgressListener):
    """Bars on a terminal, and a line now and then in a log."""

    def __init__(self) -> None:
        console = Console(stderr=True)
        self._draws = console.is_terminal
        self._progress = Progress(
            TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, max_width=52)),
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(compact=True),
            console=console,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=120,
            disable=not self._draws,
        )
        self._bars: dict[str, TaskID] = {}
        self._ended = self._total = 0
        self._logged_at = time.monotonic()

    def close(self) -> None:
        if self._draws:
            self._progress.stop()

    def launched(self, suite: str, device: str, address: str) -> None:
        where = f"Watch it at {address}" if address else "There is nothing to compute, so Prefect is not needed."
        note(f"Running {suite} on {device}. {where}")
        if self._draws:
            self._progress.start()

    def started(self, steps: list[Step], reused: int) -> None:
        self._total = len(steps)
        note(f"{len(steps)} step(s) to run, {reused} already stored")

    def running(self, fractions: list[tuple[Step, float]]) -> None:
        for step, fraction in fractions:
            if step.id not in self._bars:
                title = f"{self._ended + len(self._bars) + 1}/{self._total} {plain(step.name)}"
                self._bars[step.id] = self._progress.add_task(title, total=1.0)
            self._progress.update(self._bars[step.id], completed=fraction)
        if not self._draws and time.monotonic() - self._logged_at > _SECONDS_BETWEEN_LINES:
            self._logged_at = time.monotonic()
            for bar in self._progress.tasks:
                left = bar.time_remaining
                note(f"{bar.description}: {bar.percentage:.0f}%" + (f", {_duration(left)} left" if left else ""))

    def ended(self, outcome: Outcome) -> None:
        self._ended += 1
        if (bar := self._bars.pop(outcome.step.id, None)) is not None:
            self._progress.remove_task(bar)
        if outcome.status == "failed":
            note(f"{outcome.step.name}: failed")
        elif outcome.where.get("seconds", 0) > _WORTH_A_LINE:
            note(f"{outcome.step.name}: done in {_duration(outcome.where['seconds'])}")

    def finishing(self, activity: str, fraction: float = 0.0) -> None:
        is_new = activity not in self._bars
        if is_new:
            for bar in self._bars.values():
                self._progress.remove_task(bar)
            self._bars = {activity: self._progress.add_task(activity, total=1.0)}
        self._progress.update(self._bars[activity], completed=fraction)
        if not self._draws and (is_new or time.monotonic() - self._logged_at > _SECONDS_BETWEEN_LINES):
            self._logged_at = time.monotonic()
            note(activity if is_new else f"{activity}: {fraction:.0%}")


def _grouped(problems: Iterable[Problem], elsewhere: str = "") -> Iterator[str]:
    """A line for each problem, but only one for many that differ in nothing but their subjects and numbers."""
    groups = defaultdict(list)
    for problem in problems:
        # Each regression has figures of its own to read.
        is_verdict = problem.kind in ("regression", "unsettled")
        groups[problem if is_verdict else (problem.kind, re.sub(r"\d[\d.,e-]*", "", problem.message))].append(problem)
    for first, *others in groups.values():
        if len(others) < _MANY_ALIKE:
            yield from map(str, [first, *others])
        else:
            yield f"{first} (and {len(others)} more like it{elsewhere})"


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
