"""Submits each step when what it needs exists. A failure stops only what depends on it."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from calibrant.errors import describe_failure
from calibrant.flows.run.runners import Runner
from calibrant.storage.artifacts import Ref
from calibrant.tasks.step import Step

# Short steps are noticed at once, and long ones are not robbed of the interpreter lock.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.005, 0.25


@dataclass(frozen=True)
class Outcome:
    step: Step
    status: Literal["done", "reused", "failed", "blocked"]
    error: str | None = None
    # The worker, the device and the seconds taken.
    where: dict[str, Any] = field(default_factory=dict)


class Scheduler:
    def __init__(self, steps: list[Step], runner: Runner, run_id: str) -> None:
        self._runner = runner
        self._run_id = run_id
        self._steps = steps
        self._needs = _dependencies(steps, runner.store.artifacts.has)
        self._waiting = list(range(len(steps)))
        self._running: list[int] = []
        self._ended: dict[int, Outcome] = {}
        self.futures: dict[int, Any] = {}

    def outcomes(self, on_wait: Callable[[list[Step]], None]) -> Iterator[Outcome]:
        pause = _SHORTEST_PAUSE
        while self._waiting or self._running:
            ended = [*self._collect(), *self._advance()]
            yield from ended
            pause = _SHORTEST_PAUSE if ended else min(pause * 1.15, _LONGEST_PAUSE)
            if not ended:
                on_wait([self._steps[index] for index in self._running])
                time.sleep(pause)

    def _advance(self) -> Iterator[Outcome]:
        busy = [self._steps[index].role for index in self._running]
        for index in list(self._waiting):
            step, needs = self._steps[index], self._needs[index]
            if any(need not in self._ended for need in needs) or busy.count(step.role) >= self._runner.slots(step.role):
                continue
            self._waiting.remove(index)
            if broken := next((self._ended[need] for need in needs if self._ended[need].error), None):
                cause = broken.error if broken.status == "blocked" else f"not run, because {broken.step.name} failed"
                yield self._end(index, Outcome(step, "blocked", cause))
            else:
                self.futures[index] = self._runner.submit(step, self._run_id, [self.futures[need] for need in needs])
                self._running.append(index)
                busy.append(step.role)

    def _collect(self) -> Iterator[Outcome]:
        for index in list(self._running):
            step, future = self._steps[index], self.futures[index]
            if future.wrapped_future.done():
                try:
                    outcome = Outcome(step, "done", where=future.result())
                except Exception as error:  # whatever one step raises, the others go on
                    outcome = Outcome(step, "failed", describe_failure(error))
            elif reason := self._runner.lost(step.role):
                future.wrapped_future.cancel()
                outcome = Outcome(step, "failed", reason)
            else:
                continue
            self._running.remove(index)
            yield self._end(index, outcome)

    def _end(self, index: int, outcome: Outcome) -> Outcome:
        self._ended[index] = outcome
        return outcome


def _dependencies(steps: list[Step], stored: Callable[[Ref], bool]) -> list[list[int]]:
    maker: dict[Ref, int] = {}
    for index, step in enumerate(steps):
        for ref in step.outputs:
            if ref not in maker and not stored(ref):
                maker[ref] = index
    return [sorted({maker[ref] for ref in step.inputs if ref in maker}) for step in steps]
