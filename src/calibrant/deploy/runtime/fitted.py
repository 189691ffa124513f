"""What an export has learnt beside its model. The predictor and `check` both read it from here."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from calibrant.calibrators import TopLabelCalibrator
from calibrant.catalogue import load_method
from calibrant.deploy.runtime import manifest as layout
from calibrant.deploy.runtime.manifest import Manifest
from calibrant.outputs.fitted_signal import FittedSignal
from calibrant.outputs.training_texts import TrainingTexts


@dataclass(frozen=True)
class FittedParts:
    calibrator: TopLabelCalibrator
    # In the manifest's order.
    signals: list[FittedSignal]
    # The texts that trained the classifier, and the `same_text` of each row that fitted the calibrator. None where
    # the export does not record them.
    trained_on: TrainingTexts | None
    fitted_on: TrainingTexts | None
    # Whether a text that the tokenizer cannot read is never accepted.
    checks_reading: bool

    @classmethod
    def load(cls, folder: Path, manifest: Manifest) -> Self:
        calibrator = load_method(manifest.method, folder / layout.CALIBRATOR)
        assert isinstance(calibrator, TopLabelCalibrator)
        signals = [FittedSignal.load(each, folder / layout.signal_file(at)) for at, each in enumerate(manifest.signals)]
        trained_on, fitted_on = (
            TrainingTexts.load(folder / name) if name in manifest.sha256 else None
            for name in (layout.TRAINED_ON, layout.FITTED_ON)
        )
        checks_reading = manifest.thresholds.checks_reading if manifest.thresholds else trained_on is not None
        return cls(calibrator, signals, trained_on, fitted_on, checks_reading)
