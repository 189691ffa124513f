"""Times rivals in turn, so that a machine whose speed drifts treats them alike."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from typing import Any


@dataclass(frozen=True)
class Line:
    stage: str
    peer: str
    figure: str
    detail: str

    @classmethod
    def ratio(cls, stage: str, peer: str, ours: float, theirs: float, remark: str = "") -> "Line":
        return cls(stage, peer, f"{theirs / ours:.2f}×", f"{ours:.3g} s against {theirs:.3g} s{remark}")

    def __str__(self) -> str:
        return f"| {self.stage} | {self.peer} | {self.figure} | {self.detail} |"


def timed(work: Callable[[], Any], rest: float = 0) -> tuple[float, Any]:
    time.sleep(rest)
    started = time.perf_counter()
    answer = work()
    return time.perf_counter() - started, answer


def alternate(rounds: int, *rivals: Callable[[], Any], rest: float = 0) -> tuple[list[float], list[Any]]:
    """Each rival's median time, and its last answer. Each turn starts after `rest` seconds."""
    results = [[timed(rival, rest) for rival in rivals] for _ in range(rounds)]
    seconds = [median(result[i][0] for result in results) for i in range(len(rivals))]
    return seconds, [answer for _, answer in results[-1]]
