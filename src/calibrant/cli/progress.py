"""Progress bars on a terminal, and a line now and then in a log."""

import time
from typing import TYPE_CHECKING, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Column

from calibrant.cli.output import note, plain
from calibrant.flows.run.progress import Watcher

if TYPE_CHECKING:
    from calibrant.flows.planning.plan import Plan
    from calibrant.flows.run.scheduling import Outcome
    from calibrant.tasks.step import Step

_SECONDS_BETWEEN_LINES = 30
_WORTH_A_LINE = 5


class ProgressBars(Watcher):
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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._draws:
            self._progress.stop()

    def launched(self, plan: "Plan", address: str) -> None:
        note(f"Running {plan.suite.name} on {plan.device}. Watch it at {address}")
        if self._draws:
            self._progress.start()

    def started(self, steps: "list[Step]", reused: int) -> None:
        self._total = len(steps)
        note(f"{len(steps)} step(s) to run, {reused} already stored")

    def running(self, fractions: "list[tuple[Step, float]]") -> None:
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

    def ended(self, outcome: "Outcome") -> None:
        self._ended += 1
        if (bar := self._bars.pop(outcome.step.id, None)) is not None:
            self._progress.remove_task(bar)
        if outcome.status == "failed":
            note(f"{outcome.step.name}: failed")
        elif outcome.where.get("seconds", 0) > _WORTH_A_LINE:
            note(f"{outcome.step.name}: done in {_duration(outcome.where['seconds'])}")


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
