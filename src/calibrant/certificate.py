"""The thresholds of a decision, with what is promised of them. Serving needs this, and no fitting code."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from calibrant.arrays import Booleans, Floats

# The chance of being in scope from which a message is worth a menu of options.
PROBABLY_IN_SCOPE = 0.5


@dataclass(frozen=True)
class Certificate:
    """When to accept, clarify or reject. docs/deploy.md describes every field.

    If `certified`, then with `confidence` at most `max_error` of the accepted messages are wrong or out of scope.
    Otherwise `accept_at` is None, or a threshold of the user's own about which nothing is promised.
    """

    certified: bool
    accept_at: float | None
    reject_below: float
    advice: str | None = None
    max_error: float | None = None
    oos_rate: float = 0.0
    confidence: float = 0.95
    max_reject: float = 0.02
    test_error: float | None = None
    test_accepted: float | None = None
    test_clarified: float | None = None
    test_rejected: float | None = None
    test_rejected_in_scope: float | None = None
    held_on_test: bool | None = None
    observed_oos_rate: float | None = None
    observed_error: float | None = None
    labels_needed: int | None = None
    reject_bound: float | None = None
    on_traffic: bool = False
    checks_scope: bool = False
    option_at: float | None = None
    options_rate: float | None = None

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> Self:
        """From an export's entry or a row of the view `thresholds`. Earlier ones lack the later fields."""
        stated = [field.name for field in fields(cls) if entry.get(field.name) is not None]
        return cls(**{name: entry[name] for name in {"accept_at", *stated}})

    def to_json(self) -> dict[str, float | str | None]:
        return asdict(self)

    def decide(self, confidence: Floats, in_scope: Floats | None = None) -> NDArray[np.str_]:
        """For each row, "accept", "clarify" or "reject". A confidence of 0, as a refusal has, is always rejected."""
        accepted = (confidence >= (math.inf if self.accept_at is None else self.accept_at)) & (confidence > 0)
        rejected = (confidence < self.reject_below) | (confidence == 0)
        if self.checks_scope:
            rejected |= ~probably_in_scope(in_scope, len(confidence))
        return np.where(accepted, "accept", np.where(rejected, "reject", "clarify"))

    def gets_options(self, decisions: NDArray[np.str_], in_scope: Floats | None) -> Booleans:
        """Which rows are offered a menu: those that are clarified, and are probably in scope."""
        return np.asarray((decisions == "clarify") & probably_in_scope(in_scope, len(decisions)))

    def options(self, chances: Floats) -> list[int]:
        """The classes to offer for one row, likeliest first. It is never empty."""
        order = np.argsort(-chances, kind="stable")
        return [int(k) for k in order[: max(int((chances >= (self.option_at or math.inf)).sum()), 1)]]


def probably_in_scope(in_scope: Floats | None, rows: int) -> Booleans:
    """Every row passes if the method gives no such chance."""
    return np.ones(rows, bool) if in_scope is None else in_scope >= PROBABLY_IN_SCOPE
