"""From evidence to a decision, and what is promised of it. The certificate and every answer come through `decide`."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from calibrant.arrays import Booleans, Floats, Integers

if TYPE_CHECKING:
    from calibrant.calibrators import TopLabelCalibrator

# The chance of being in scope from which a message is worth a menu of options.
PROBABLY_IN_SCOPE = 0.5
# The lowest threshold there is. It accepts all but the classifier's refusals, whose confidence is 0.
ANY_ANSWER = math.ulp(0)
# No confidence reaches it. It is `accept_at` where every label that was seen has a bound of its own.
NO_ANSWER = 2.0


@dataclass(frozen=True)
class Evidence:
    """All that a decision rests on, a value for each message."""

    # 0 where the classifier itself refused to answer.
    confidence: Floats
    # None for a method that does not estimate the chance of being in scope.
    in_scope: Floats | None
    # The tokenizer makes nothing of the text, and the model was not trained on it.
    unreadable: Booleans
    # The column of the classifier's label. Only bounds by intent need it.
    predicted: Integers | None = None
    # The classifier, or a part of it, could not be asked. No certificate covers what it says then.
    down: Booleans | bool = False

    @classmethod
    def of(cls, method: "TopLabelCalibrator", logits: Floats, signals: Floats, unreadable: Booleans) -> Self:
        if not len(logits):
            return cls(np.empty(0), None, unreadable, np.empty(0, np.int64))
        return cls(*method.confidence_and_scope(logits, signals), unreadable, logits.argmax(1))

    @property
    def acceptance_score(self) -> Floats:
        """What `accept_at` is compared with. Every threshold is above 0, so nothing with a 0 here is ever accepted."""
        return np.where(self.unreadable | self.down, 0.0, self.confidence)

    def answered_with(self, intent: "IntentBound") -> Booleans:
        if self.predicted is None:
            raise ValueError("bounds by intent need each message's predicted label")
        return np.asarray(self.predicted == intent.column)


@dataclass(frozen=True)
class IntentBound:
    """A stricter bound on the messages that the classifier gives one label, with their own threshold."""

    label: str
    # The label's place among the classifier's.
    column: int
    max_error: float
    # None if the bound is not certified. The label is then never accepted.
    accept_at: float | None = None
    labels_needed: int | None = None
    n_accepted: int | None = None
    n_wrong: int | None = None


@dataclass(frozen=True)
class Certificate:
    """When to accept, clarify or reject. docs/certificates.md describes every field.

    If `certified`, then with `confidence` at most `max_error` of the accepted messages are wrong or out of scope.
    Otherwise `accept_at` is None, or a threshold about which nothing is promised. Each of `intents` has a threshold of
    its own in the place of `accept_at`, and their bounds hold together with that one.
    """

    certified: bool
    accept_at: float | None
    reject_below: float
    advice: str | None = None
    max_error: float | None = None
    # None where the bound assumes no share, and no label has shown one.
    oos_rate: float | None = 0.0
    # That the bounds hold. It is no message's confidence.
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
    out_of_scope_below: float = PROBABLY_IN_SCOPE
    rejects_refusals: bool = True
    checks_reading: bool = False
    vouched: bool = False
    n_certifying: int | None = None
    n_accepted: int | None = None
    n_wrong: int | None = None
    n_unreadable: int | None = None
    intents: tuple[IntentBound, ...] = ()
    n_groups: int | None = None
    # It is a line of the table of errors, and has only a part of the risk.
    picked: bool = False
    max_options: int | None = None
    # Set by `certify`: the lowest confidence that the labelled messages were drawn from, and their rounds.
    aimed_from: float | None = None
    rounds: int | None = None

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> Self:
        """From an export's entry, or a row of the views `thresholds` and `certificates`."""
        stated = [field.name for field in fields(cls) if entry.get(field.name) is not None]
        given = {name: entry[name] for name in {"accept_at", *stated, *{"oos_rate"} & entry.keys()}}
        given["intents"] = tuple(IntentBound(**each) for each in given.get("intents", ()))
        return cls(**given)

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"intents": [asdict(each) for each in self.intents] or None}

    def decide(self, evidence: Evidence) -> NDArray[np.str_]:
        """For each message, "accept", "clarify" or "reject"."""
        accept_at = np.full(len(evidence.confidence), _reachable(self.accept_at))
        for intent in self.intents:
            accept_at[evidence.answered_with(intent)] = _reachable(intent.accept_at)
        rejected = (evidence.confidence < self.reject_below) | ((evidence.confidence == 0) & self.rejects_refusals)
        if self.checks_scope and evidence.in_scope is not None:
            rejected |= evidence.in_scope < self.out_of_scope_below
        rejected &= evidence.confidence < np.minimum(accept_at, _reachable(self.accept_at))
        rejected &= np.logical_not(evidence.down)
        return np.where(evidence.acceptance_score >= accept_at, "accept", np.where(rejected, "reject", "clarify"))

    def gets_options(self, evidence: Evidence) -> Booleans:
        """Which messages are offered a menu: those that are clarified, and are probably in scope."""
        clarified = (self.decide(evidence) == "clarify") & np.logical_not(evidence.down)
        return np.asarray(
            clarified if evidence.in_scope is None else clarified & (evidence.in_scope >= PROBABLY_IN_SCOPE)
        )

    def options(self, chances: Floats) -> list[int]:
        """The classes to offer for one message, likeliest first. It is never empty."""
        order = np.argsort(-chances, kind="stable")
        return [
            int(k) for k in order[: max(int((chances >= (self.option_at or math.inf)).sum()), 1)][: self.max_options]
        ]


def _reachable(accept_at: float | None) -> float:
    """No confidence reaches a threshold that is None, and a refusal's 0 reaches none."""
    return math.inf if accept_at is None else max(accept_at, ANY_ANSWER)
