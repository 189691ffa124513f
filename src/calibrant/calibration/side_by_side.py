"""What each of a run's classifiers can certify, and which of them to ship."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import mean
from typing import Self

from calibrant.calibration.calibrate import Calibration
from calibrant.calibration.candidates import SELECTORS, Candidate, ModelOutputs
from calibrant.calibration.contenders import Contender
from calibrant.calibration.regression import Change, changes
from calibrant.calibration.summaries import method_notes, no_threshold
from calibrant.certificate import Certificate
from calibrant.errors import InputError


@dataclass(frozen=True)
class CertifiedModel:
    """One classifier under a method, with its certificate for each error."""

    name: str
    outputs: ModelOutputs
    candidate: Candidate
    calibration: Calibration
    certificates: Sequence[Certificate]

    def accepted(self, max_error: float | None) -> float:
        """The share of its certifying rows that it accepts within that error. Test rows have no say in a choice."""
        within = (each for each in self.certificates if each.certified and (each.max_error or 0) <= (max_error or 0))
        return max(((each.n_accepted or 0) / (each.n_certifying or 1) for each in within), default=0.0)

    def mean_accepted(self, errors: Iterable[float | None]) -> float:
        return mean(map(self.accepted, errors))


@dataclass(frozen=True)
class SideBySide:
    """The models share the risk, so all their certificates hold at once and any may be picked after looking."""

    models: Sequence[CertifiedModel]
    # By name, why each other model could not take the method.
    left_out: Mapping[str, str]

    @classmethod
    def of(cls, models: Mapping[str, ModelOutputs], method: str) -> Self:
        """`models` are by name. Raises InputError if none of them can take the method."""
        certified, left_out = [], {}
        for name, outputs in models.items():
            confidence = round(1 - (1 - outputs.defaults.confidence) / len(models), 12)
            outputs = replace(outputs, defaults=replace(outputs.defaults, confidence=confidence))
            try:
                candidate = outputs.find(method)
                certified.append(CertifiedModel(name, outputs, candidate, *outputs.certificates(candidate)))
            except InputError as error:
                left_out[name] = f"{name} is left out: {error}"
        if not certified:
            raise InputError(next(iter(left_out.values())))
        return cls(certified, left_out)

    def best_at(self, *errors: float | None) -> CertifiedModel | None:
        """The one that accepts most, on average over these errors. None if none is certified for any."""
        best = max(self.models, key=lambda model: model.mean_accepted(errors))
        return best if any(map(best.accepted, errors)) else None

    @property
    def to_ship(self) -> CertifiedModel | None:
        return self.best_at(*self._errors)

    @property
    def _errors(self) -> set[float | None]:
        return {each.max_error for model in self.models for each in model.certificates}

    def rows(self) -> list[dict[str, object]]:
        """One for each model and error. `ship` marks the model that accepts most at that error."""
        return [
            {
                "classifier": model.name,
                **{key: model.outputs.dimensions[key] for key in SELECTORS},
                "method": model.candidate.method,
                "ship": each.certified and self.best_at(each.max_error) is model,
                **each.to_json(),
            }
            for model in self.models
            for each in model.certificates
        ]

    def against(self, model: CertifiedModel, rival: CertifiedModel) -> list[Change]:
        """As `calibrant check RIVAL MODEL` compares them. Raises InputError if no test rows are new to both."""
        # Without a stated error, a calibration carries the first of the table's.
        old, new = (
            replace(Contender.of(each.name, each.calibration), max_error=each.outputs.defaults.max_error)
            for each in (rival, model)
        )
        return changes(old, new, model.outputs.scoring, margin=0.0)[0]

    def notes(self) -> Iterator[str]:
        """Each model's warnings, and then which to ship and how it stands against the others."""
        for model in self.models:
            remarks = list(method_notes(model.outputs, model.candidate, model.calibration))
            if not any(each.certified for each in model.certificates):
                remarks.append(no_threshold(model.certificates[-1]))
            yield from (f"{model.name}: {remark}" for remark in remarks)
        yield from (*self.left_out.values(), self.verdict(), *self.standings().values())

    def verdict(self) -> str:
        if not (best := self.to_ship):
            return "None of them is certified, so there is none to ship."
        levels = "" if len(best.certificates) == 1 else ", on average over the error bounds"
        level = [
            each.name for each in self.models if each.mean_accepted(self._errors) == best.mean_accepted(self._errors)
        ]
        if len(level) > 1:
            return f"Ship {' or '.join(level)}: they are certified to accept as much as each other{levels}."
        return " ".join([f"Ship {best.name}: it is certified to accept the most{levels}.", *self._exceptions_to(best)])

    def _exceptions_to(self, best: CertifiedModel) -> Iterator[str]:
        """An average would hide that a rival leads at the very error that the reader can bear."""
        leads: dict[str, list[str]] = {}
        for error in sorted(each for each in self._errors if each):
            if (rival := self.best_at(error)) and rival.accepted(error) > best.accepted(error):
                leads.setdefault(rival.name, []).append(f"{100 * error:g}%")
        return (f"But {name} accepts more at {' or '.join(errors)} errors." for name, errors in leads.items())

    def standings(self) -> dict[str, str]:
        """By the name of each rival, how the one to ship stands against it."""
        first, found = self.to_ship or self.models[0], {}
        for rival in (model for model in self.models if model is not first):
            try:
                accuracy, answered = map(_in_words, self.against(first, rival))
                found[rival.name] = f"{first.name} against {rival.name}: {accuracy}, and in hindsight {answered}."
            except InputError as error:
                found[rival.name] = f"{first.name} cannot be compared with {rival.name}: {error}."
        return found


def _in_words(change: Change) -> str:
    standing = {"better": "clearly better", "worse": "clearly worse"}.get(change.verdict, "which may be chance")
    rows = "" if change.paired else ", on other rows"
    return f"{change.title} is {change.new:.1%} against {change.old:.1%} ({standing}{rows})"
