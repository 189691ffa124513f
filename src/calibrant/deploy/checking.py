"""An export as one side of `calibrant check`. It has no test rows, so it answers the other side's."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from calibrant.calibration.calibrate import Calibration
from calibrant.calibration.candidates import Candidate, Candidates
from calibrant.calibration.partition import Partition
from calibrant.calibration.spec import Spec
from calibrant.deploy import manifest as layout
from calibrant.deploy.manifest import Manifest
from calibrant.deploy.methods import load_method
from calibrant.deploy.rerun import Runner, rerun
from calibrant.deploy.unreadable import load_digests, were_trained_on
from calibrant.deploy.writer import SavedModel
from calibrant.errors import InputError
from calibrant.outputs.meters import Meter
from calibrant.outputs.source import TEST, Role
from calibrant.signals import REFERENCE


@dataclass(kw_only=True)
class Exported(Candidates):
    """Its only candidate is the calibrator that it ships. On a traffic sample, that is cross-fitted as any other is."""

    calibration: Calibration

    @classmethod
    def on_rows_of(cls, other: Candidates, folder: Path) -> "Exported":
        manifest = Manifest.read(folder)
        if not manifest.table and not (folder / layout.MODEL).exists():
            raise InputError(f"{folder} holds no model to answer with; check the run that it came from instead")
        if manifest.label_names != other.source.classes.names:
            raise InputError(f"{folder} has other labels than {other.name}; check the run that it came from instead")
        model, reference = (
            Runner(SavedModel(str(folder / name), record)) if record else None
            for name, record in ((layout.MODEL, manifest.model), (layout.REFERENCE_MODEL, manifest.reference))
        )
        signals = manifest.signals[: manifest.calibrator_signals]
        meters = {each: Meter.load(each, folder / layout.signal_file(at)) for at, each in enumerate(signals)}
        answers = other.source.columns - {REFERENCE} if manifest.table else frozenset({"logits", "texts"})
        columns = answers | {each.on for each in signals}
        source = replace(rerun(other, model, reference), columns=columns, train_columns=columns, _meters=meters)
        method = load_method(manifest.method, folder / layout.CALIBRATOR)
        spec = Spec(manifest.method, method.get_params(), signals[0] if method.takes_distance else Spec().distance)
        return cls(
            name=f"the export {folder}",
            source=source,
            scoring=other.scoring,
            warnings=_overlap_warnings(other, folder) if layout.TRAINED_ON in manifest.sha256 else [],
            calibration=Calibration(spec, Partition.of(source), method, signals),
        )

    def find(self, label: str) -> Candidate:
        return Candidate(label, self.calibration.spec.method, self.calibration.spec)

    def calibrate(self, candidate: Candidate) -> Calibration:
        return self.calibration


def _overlap_warnings(other: Candidates, folder: Path) -> list[str]:
    """New data moves some rows from the training rows to the test rows."""
    if (test := other.source.named(TEST)) is None:
        return []
    trained = other.source.having(Role.TRAIN) if "texts" in other.source.train_columns else []
    taught = {each for rows in trained for each in other.examples(rows)}
    fresh = [" ".join(each) for each in other.examples(test) if each not in taught]
    count = np.count_nonzero(were_trained_on(fresh, load_digests(folder / layout.TRAINED_ON)))
    return [f"warning: only the export was trained on {count:,} of these test rows, which flatters it"] * bool(count)
