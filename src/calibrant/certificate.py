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
    """When to accept, clarify or reject. `--format json`, the SQL views and `calibrant.json` have the same fields.

    If `certified`, then with `confidence` at most `max_error` of the accepted messages are wrong or out of scope.
    Otherwise `accept_at` is None, or a threshold about which nothing is promised. Each of `intents` has a threshold of
    its own in the place of `accept_at`, and their bounds hold together with that one.
    """

    certified: bool
    # "Any answer" accepts all but refusals. 2 is "no answer": every answered label has a bound of its own.
    accept_at: float | None
    reject_below: float
    # What would help.
    advice: str | None = None
    max_error: float | None = None
    # None where the bound assumes no share, and no label has shown one.
    oos_rate: float | None = 0.0
    # That the bounds hold. It is no message's confidence.
    confidence: float = 0.95
    # The limit on `reject_bound`.
    max_reject: float = 0.02
    # The errors among the accepted test rows. Test figures are weighted to `oos_rate`. On a sample of traffic they
    # are those of the certifying rows.
    test_error: float | None = None
    test_accepted: float | None = None
    test_clarified: float | None = None
    test_rejected: float | None = None
    # The share of the in-scope test rows that is rejected.
    test_rejected_in_scope: float | None = None
    # False if `test_error` is over the bound, though by no more than chance. None on a sample of traffic.
    held_on_test: bool | None = None
    # The test rows' own share out of scope, and their error without any weighting.
    observed_oos_rate: float | None = None
    observed_error: float | None = None
    # About how many labelled rows to add to your files, if there are too few.
    labels_needed: int | None = None
    # With `confidence`, at most this share of the in-scope messages is rejected.
    reject_bound: float | None = None
    # Whether the rows are a sample of traffic, so that the bounds are on messages and not on distinct texts.
    on_traffic: bool = False
    # Whether an unaccepted message is rejected when its chance of being in scope is under `out_of_scope_below`.
    checks_scope: bool = False
    # The chance from which a label is offered, and how often the options then held the right label.
    option_at: float | None = None
    options_rate: float | None = None
    out_of_scope_below: float = PROBABLY_IN_SCOPE
    # Whether the classifier's own refusals are rejected.
    rejects_refusals: bool = True
    # Whether a text that the tokenizer cannot read is kept from being accepted.
    checks_reading: bool = False
    # Whether the rows' owner gave `--vouch`.
    vouched: bool = False
    # The certifying rows, the accepted ones, the wrong ones among those, and those that the tokenizer cannot read.
    n_certifying: int | None = None
    n_accepted: int | None = None
    n_wrong: int | None = None
    n_unreadable: int | None = None
    intents: tuple[IntentBound, ...] = ()
    # The groups among the certifying rows, with `--group`.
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
