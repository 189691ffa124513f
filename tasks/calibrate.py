"""Stage: fit one method, certify its thresholds, and score it on every evaluation set."""

from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from calibrant.calibration.calibrate import calibrate, scoring_for
from calibrant.calibration.choice import held_out_brier
from calibrant.calibration.figures import Scoring, reliability_bins
from calibrant.calibration.spec import Spec
from calibrant.calibrators import Detector
from calibrant.catalogue import METHODS
from calibrant.hashing import key_of
from calibrant.outputs.source import Role
from calibrant.signals import Signal
from calibrant.storage import cell_files
from calibrant.storage.artifacts import Ref
from calibrant.storage.run_outputs import RunOutputs, StoredRows
from calibrant.tasks.step import Step, Workplace

_VERSION = 4


@dataclass(frozen=True)
class Calibrate(Step):
    """An ablation's cell keeps no predictions, and is no candidate in the choice of method."""

    stage = "calibrate"
    role = "CPU"
    run_outputs: RunOutputs
    spec: Spec
    scoring: Scoring
    is_ablation: bool

    def unfitted(self) -> Detector:
        return self.spec.unfitted(self.run_outputs.columns, self.run_outputs.sampling.is_traffic)

    @cached_property
    def signals(self) -> tuple[Signal, ...]:
        return self.spec.signals(self.unfitted(), self.run_outputs.columns, self.run_outputs.train_columns)

    @property
    def measured(self) -> list[StoredRows]:
        """The sets whose outputs it reads. Of the others it needs only the texts and labels."""
        unread = (Role.TRAIN,) if self.spec.decides else (Role.TRAIN, Role.CERTIFY)
        return [rows for rows in self.run_outputs.sets if rows.role not in unread]

    @cached_property
    def ref(self) -> Ref:
        outputs, spec = (
            self.run_outputs,
            asdict(self.spec) | {"options": self.unfitted().get_params(), "distance": None},
        )
        method = METHODS.identity(self.spec.method), type(self.unfitted()).__name__, spec
        rows = self.inputs, [each.name for each in outputs.sets], asdict(outputs.sampling), outputs.split_seed
        return Ref(
            "cell", key_of(_VERSION, method, rows, asdict(outputs.classes), asdict(self.scoring), self.is_ablation)
        )

    @cached_property
    def inputs(self) -> list[Ref]:
        signals = [self.run_outputs.values_of(signal, rows) for signal in self.signals for rows in self.measured]
        return [
            *(rows.texts.ref for rows in self.run_outputs.sets),
            *(rows.outputs for rows in self.measured),
            *signals,
        ]

    @property
    def outputs(self) -> list[Ref]:
        return [self.ref]

    @property
    def settings(self) -> dict[str, Any]:
        rows = next(each.texts.size for each in self.run_outputs.sets if each.role is Role.FIT)
        return {"rows": rows, "ood_rows": self.spec.ood_size, **self.unfitted().get_params()}

    def run(self, place: Workplace) -> None:
        place.artifacts.ensure(self.ref, partial(self._build, place))

    def _build(self, place: Workplace, folder: Path) -> dict[str, Any]:
        source = self.run_outputs.open(place.artifacts)
        calibration, scoring = calibrate(source, self.spec), scoring_for(source, self.scoring)
        place.report(0.25)
        validation = None if self.is_ablation else held_out_brier(calibration.partition, self.spec)
        place.report(0.5)
        figures, bins = calibration.figures(scoring), reliability_bins(calibration.scored, scoring)
        cell_files.write(folder, self.ref.key, calibration, figures, bins, with_predictions=not self.is_ablation)
        return {
            "method": self.spec.method,
            "signals": [asdict(signal) for signal in calibration.signals],
            "parameters": cell_files.parameters(calibration.method),
            "notes": calibration.method.notes_,
            "figures": [figure.row() for figure in figures],
            "thresholds": calibration.certificate and calibration.certificate.to_json(),
            "held_out_brier": None if validation is None else validation.tolist(),
        }
