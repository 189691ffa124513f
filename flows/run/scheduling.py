"""Submits each step when what it needs exists. A failure stops only what depends on it."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from heapq import heappop, heappush
from typing import TYPE_CHECKING, Any, Literal

from calibrant.errors import describe_failure
from calibrant.tasks.step import Step, StepError, WorkerRole

if TYPE_CHECKING:
    from calibrant.flows.run.runners import StepRunner

# Short steps are noticed at once, and long ones are not robbed of the interpreter lock.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.005, 0.25


@dataclass(frozen=True)
class Outcome:
    step: Step
    status: Literal["done", "reused", "failed", "blocked"]
    error: str | None = None
    # The worker, the device, the seconds taken, and what was paid.
    where: dict[str, Any] = field(default_factory=dict)


class ProgressListener:
    """Told how a run goes. This one does nothing; the command's draws progress bars."""

    def launched(self, suite: str, device: str, address: str) -> None:
        """The suite is planned, and can be followed in Prefect at `address`. That is empty if it is no flow run."""

    def started(self, steps: list[Step], reused: int) -> None:
        """These steps will run, and `reused` others are already stored."""

    def running(self, fractions: list[tuple[Step, float]]) -> None:
        """How far each running step has come."""

    def ended(self, outcome: Outcome) -> None:
        """One step has ended, well or not."""

    def finishing(self, activity: str, fraction: float = 0.0) -> None:
        """The steps have ended, and the run has come so far with this, such as writing its report."""


def run_steps(
    steps: list[Step], runner: "StepRunner", run_id: str, on_wait: Callable[[list[Step]], None]
) -> Iterator[Outcome]:
    """Yields each step's outcome as it ends. While nothing ends, `on_wait` is given the steps that are running."""
    # Steps are known by their place in the list. An output that several could make is awaited from the first.
    is_stored = runner.store.artifacts.has
    maker = {ref: i for i in reversed(range(len(steps))) for ref in steps[i].outputs if not is_stored(ref)}
    needs = {i: sorted({maker[ref] for ref in step.inputs if ref in maker}) for i, step in enumerate(steps)}
    graph = TopologicalSorter(needs)
    graph.prepare()
    # For each role, a heap of the steps that lack only a place to run.
    ready: dict[WorkerRole, list[int]] = defaultdict(list)
    futures: dict[int, Any] = {}
    running: list[int] = []
    ended: dict[int, Outcome] = {}
    pause = _SHORTEST_PAUSE
    while graph.is_active():
        new = {i: end for i in running if (end := _outcome(steps[i], futures[i], runner))}
        running = [i for i in running if i not in new]
        ended |= new
        graph.done(*new)
        for i in graph.get_ready():
            if broken := next((ended[need] for need in needs[i] if ended[need].error), None):
                cause = broken.error if broken.status == "blocked" else f"not run, because {broken.step.name} failed"
                ended[i] = new[i] = Outcome(steps[i], "blocked", cause)
                graph.done(i)
            else:
                heappush(ready[steps[i].role], i)
        for role, queue in ready.items():
            while queue and sum(steps[i].role == role for i in running) < runner.slots(role):
                running.append(i := heappop(queue))
                futures[i] = runner.submit(steps[i], run_id, [futures[need] for need in needs[i]])
        if new:
            yield from new.values()
            pause = _SHORTEST_PAUSE
        else:
            on_wait([steps[i] for i in running])
            time.sleep(pause := min(pause * 1.15, _LONGEST_PAUSE))


def _outcome(step: Step, future: Any, runner: "StepRunner") -> Outcome | None:
    """None while the step is still running."""
    if future.wrapped_future.done():
        try:
            return Outcome(step, "done", where=future.result())
        except Exception as error:  # whatever one step raises, the others go on
            paid = error.paid if isinstance(error, StepError) else {}
            return Outcome(step, "failed", runner.lost(step.role) or describe_failure(error), paid)
    if reason := runner.lost(step.role):
        future.wrapped_future.cancel()
        return Outcome(step, "failed", reason)
    return None
