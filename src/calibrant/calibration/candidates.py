"""The methods that can be asked of one model's outputs, by name, and the choice among them."""

import math
from contextlib import suppress
from dataclasses import dataclass, field, replace
from operator import attrgetter
from pathlib import Path

from calibrant.calibration.calibrate import Calibration, calibrate
from calibrant.calibration.choice import Choice, choose, held_out_brier
from calibrant.calibration.figures import Scoring
from calibrant.calibration.levels import ERROR_LEVELS
from calibrant.calibration.partition import Partition
from calibrant.calibration.spec import Spec
from calibrant.catalogue import METHODS
from calibrant.certificate import Certificate
from calibrant.errors import InputError, unknown_name
from calibrant.outputs.source import OutputSource
from calibrant.plugins.names import PartName

BEST = "best"
# What tells one checkpoint of a run from the others.
SELECTORS = ("dataset", "model", "training", "seed", "split_seed")
# What the cells of one sweep have in common.
_SWEEP = attrgetter("family", "spec.distance.distance", "spec.ood_source", "spec.ood_size")
# Where DAC's grid ends and whether ECE may rise both move its knee, so a fair comparison shows each.
_MORE_OF_DAC = {
    "dac(grid_end=0.1)": {"grid_end": 0.1},
    "dac(grid_end=10)": {"grid_end": 10.0},
    "dac(max_ece_increase=None)": {"max_ece_increase": None},
}


@dataclass(frozen=True)
class Candidate:
    """A spec under the names that results give it.

    `method` is its label in the suite, such as "dac". `series` adds what tells it from that method's other cells, as in
    "dac (mahalanobis)".
    """

    series: str
    method: str
    spec: Spec
    distance: str | None = None
    # Its method's label without the swept settings.
    family: str | None = None
    # What the run measured on validation rows, by which settings are chosen. Lower is better.
    choice_loss: float = math.inf


@dataclass
class ModelOutputs:
    """One model's outputs. For those from a file every method is a candidate, and a stored run has its own cells."""

    name: str
    source: OutputSource
    # The share out of scope and the decision that are asked for. Its method is not used.
    defaults: Spec = field(default_factory=Spec)
    scoring: Scoring = field(default_factory=Scoring)
    cells: list[Candidate] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # Why its run should not be shipped yet, whatever is certified.
    reason_to_wait: str | None = None
    # Which run and checkpoint they are from, and the choice that it made.
    dimensions: dict[str, object] = field(default_factory=lambda: dict.fromkeys(("run_id", "suite", *SELECTORS)))
    stored_choice: Choice[str] = field(default_factory=lambda: Choice({}))

    def everything(self) -> list[Candidate]:
        """The run's own cells, then each other method that there is. One that does not load becomes a warning."""
        labels = [
            label
            for name in METHODS.names()
            if self.defaults.oos_rate or not name.endswith("_traffic")
            for label in (name, *(_MORE_OF_DAC if name == "dac" else ()))
        ]
        taken, found = {cell.method for cell in self.cells}, list(self.cells)
        for label in (label for label in labels if label not in taken):
            try:
                found.append(self._from_label(label))
            except InputError as error:
                self.warnings = list(dict.fromkeys([*self.warnings, f"warning: {error}"]))
        return found

    def find(self, label: str) -> Candidate:
        """By a cell's series, label or method, by `best`, or by any method's name with options in brackets.

        Of a sweep's cells, it is the one that is best on validation rows.
        """
        if label == BEST:
            if (best := self.choice().best) is None:
                raise InputError(f"{self.name} has too few validation rows to choose a method; name one")
            label = best
        for name_of in map(attrgetter, ("series", "method", "family", "spec.name")):
            if cells := [cell for cell in self.cells if name_of(cell) == label]:
                preferred = _SWEEP(max(cells, key=_preference))
                return min((cell for cell in cells if _SWEEP(cell) == preferred), key=self._standing)
        return self._from_label(label)

    def choice(self) -> Choice[str]:
        """By series."""
        partition = Partition.of(self.source)
        scores = {}
        for candidate in self.cells or self.everything():
            try:
                scores[candidate.series] = held_out_brier(partition, self.spec_of(candidate))
            except Exception:  # a plugin with a bug is no candidate, and `compare` says why
                if not candidate.spec.runs_plugin:
                    raise
        return choose(scores)

    def spec_of(self, candidate: Candidate) -> Spec:
        """The candidate's method, with the share out of scope and the decision that are asked for now."""
        return replace(candidate.spec, **{name: getattr(self.defaults, name) for name in Spec.ASKED})

    def certificates(self, candidate: Candidate) -> tuple[Calibration, list[Certificate]]:
        """The certificate for the stated error, or else one for each level, which all hold at once.

        Each of those is what its own `max_error` gives when it is asked for as `picked`.
        """
        asked = self.defaults
        # Any error keeps the certifying rows out of the fit.
        deciding = replace(asked, max_error=asked.max_error or ERROR_LEVELS[0])
        calibration = replace(self, defaults=deciding).calibrate(candidate)
        certifier = calibration.certifier
        return calibration, list(certifier.table(asked)) if asked.max_error is None else [certifier.certificate(asked)]

    def calibrate(self, candidate: Candidate) -> Calibration:
        return calibrate(self.source, self.spec_of(candidate))

    def _standing(self, cell: Candidate) -> tuple[float, bool, str, str]:
        """The order in which the column `best_setting` puts a sweep's cells."""
        return cell.choice_loss, cell.series != self.stored_choice.best, cell.method, cell.distance or ""

    def _from_label(self, label: str) -> Candidate:
        name, _, listed = label.removesuffix(")").partition("(")
        if name not in METHODS.names() and not PartName.parse(name).file:
            raise unknown_name("method", label, {BEST, *METHODS.names(), *(cell.series for cell in self.cells)})
        kind = METHODS.get(pinned := METHODS.pin(name, Path.cwd()))
        given = [each.partition("=") for each in listed.split(",") if each.strip()]
        options = {key.strip(): _value(text) for key, _, text in given}
        if unknown := options.keys() - kind().get_params():
            raise unknown_name(f"option of {name}", min(unknown), kind().get_params())
        try:
            kind(**options).check_settings()
        except (TypeError, ValueError) as error:
            raise InputError(f"{label}: {error}; correct its options") from error
        # The out-of-scope rows that the run's own methods had.
        like = max(self.cells, key=_preference).spec if self.cells else Spec()
        spec = Spec(pinned, options, ood_source=like.ood_source, ood_size=like.ood_size)
        return Candidate(label, label, spec, "knn" if kind.takes_distance else None)


def _preference(cell: Candidate) -> tuple[bool, int, bool]:
    """Of a method's cells, the one fitted on the most of the dataset's own out-of-scope rows."""
    size = cell.spec.ood_size or 0
    return bool(size) and cell.spec.ood_source == Spec.ood_source, size, cell.spec.distance.distance == "knn"


def _value(text: str) -> object:
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return None if text.strip() in ("None", "null") else text.strip()
