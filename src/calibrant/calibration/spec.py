"""What to calibrate with, and which estimator that means for a source."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any, ClassVar

from calibrant.calibrators import Detector
from calibrant.calibrators._dac_plus_reference import DacPlusWithReference
from calibrant.calibrators._top_label import GivenChance, GivenScore, ScorePlatt, TrafficPlatt
from calibrant.catalogue import METHODS
from calibrant.errors import InputError
from calibrant.plugins.names import PartName, short_name
from calibrant.signals import DAMAGE, REFERENCE, Signal

OWN = "own"
# As `--max-error` and its repeats: 0.1, "cancel_order=0.02" or {"cancel_order": 0.02}, or a list of those.
Errors = float | str | Mapping[str, float] | Sequence[float | str | Mapping[str, float]]


def split_errors(given: Errors | None) -> tuple[float | None, dict[str, float]]:
    """The overall bound, and those by intent. Raises InputError for one that is no fraction, or is given twice."""
    pairs: list[tuple[str, Any]] = []
    for each in given if isinstance(given, list | tuple) else [] if given is None else [given]:
        if isinstance(each, Mapping):
            pairs += each.items()
        else:
            pairs.append(each.rpartition("=")[::2] if isinstance(each, str) else ("", each))
    bounds: dict[str, float] = {}
    for intent, value in ((str(name).strip(), value) for name, value in pairs):
        whose = f"max_error of {intent}" if intent else "max_error"
        if intent in bounds:
            raise InputError(f"{whose} is given twice; give one overall, and one for each intent, as in refund=0.02")
        with suppress(TypeError, ValueError):
            bounds[intent] = float(value)
        if not 1e-6 <= bounds.get(intent, 1) < 1:
            raise InputError(f"{whose} is {value}; give a fraction from 1e-06 to below 1 (22% is 0.22)")
    return bounds.pop("", None), bounds


@dataclass(frozen=True)
class Spec:
    """A method with its options, the out-of-scope rows that it may fit on, and the decision that is wanted of it."""

    # The fields that a suite or a command asks of every method alike.
    ASKED: ClassVar = (
        "oos_rate", "max_error", "max_error_by_intent", "picked", "confidence", "max_reject", "max_options",
        "accept_at", "vouch",
    )  # fmt: skip

    method: str = "dac_plus"
    options: dict[str, Any] = field(default_factory=dict)
    # For a method that takes one.
    distance: Signal = field(default=Signal("knn"))
    ood_source: str = OWN
    ood_size: int | None = None
    # The share of traffic that is out of scope. Left out, a traffic sample gives its own.
    oos_rate: float | None = None
    max_error: float | None = None
    confidence: float = 0.95
    max_reject: float = 0.02
    # A threshold of the user's own, in the place of `max_error`.
    accept_at: float | None = None
    # The owner's word that the rows are a whole sample, and new to the model.
    vouch: bool = False
    # Stricter bounds for the messages that are given these labels.
    max_error_by_intent: dict[str, float] = field(default_factory=dict)
    # Whether `max_error` was picked from the table of errors, or else stated beforehand, which gets the whole risk.
    # None takes it as picked if the table has such a line.
    picked: bool | None = False
    max_options: int = 3

    @property
    def name(self) -> str:
        """The method's, without the file and the fingerprint that a pinned name has."""
        return short_name(self.method)

    @property
    def runs_plugin(self) -> bool:
        """Whether its method or its distance is someone else's code, which may raise anything."""
        return any(PartName.parse(name).fingerprint for name in (self.method, self.distance.distance or ""))

    @property
    def decides(self) -> bool:
        return self.max_error is not None or self.accept_at is not None

    def unfitted(self, columns: Collection[str], is_traffic: bool, oos_rate: float | None = None) -> Detector:
        """The estimator for outputs with these `columns`. `oos_rate` stands in where the spec states none."""
        kind = _kind(self.method, columns, is_traffic)
        rate = oos_rate if self.oos_rate is None else self.oos_rate
        implied = {"oos_rate": rate} if rate and _takes_oos_rate(kind) else {}
        return kind(**implied | self.options)

    def signals(self, method: Detector, columns: Collection[str], train_columns: Collection[str]) -> tuple[Signal, ...]:
        """Those of the method's signals that these columns allow. Raises InputError if it cannot do without one."""
        wanted = (self.distance,) if method.takes_distance else method.signals
        found = tuple(s for s in wanted if s.on in columns and (s.distance is None or s.on in train_columns))
        # A table's answers come with no tokenizer, whose words tell a damaged word from a new one.
        found = tuple(s for s in found if s != DAMAGE or "tokens_per_word" in columns)
        if found != wanted and not method.signals_are_optional:
            raise InputError(
                f"{self.name}: it needs embeddings of the train, validation and test rows; save them, or leave it out"
            )
        return found


@cache
def _takes_oos_rate(kind: type[Detector]) -> bool:
    return "oos_rate" in kind().get_params()


def _kind(name: str, columns: Collection[str], is_traffic: bool) -> type[Detector]:
    """One name means the form of the method that suits the outputs."""
    stock = METHODS.get(name)
    if name == "dac_plus" and (REFERENCE in columns or "score" in columns):
        return DacPlusWithReference
    if "score" not in columns:
        return TrafficPlatt if name == "platt" and is_traffic else stock
    if name == "uncalibrated":
        return GivenChance if "chance" in columns else GivenScore
    if name in ("platt", "platt_traffic"):
        return ScorePlatt
    if "probabilities" not in columns:
        raise InputError(
            f"{short_name(name)}: it needs each class's probability; with a score, use uncalibrated, platt or dac_plus"
        )
    return stock
