"""What an export has learnt beside its model, and the one way from a classifier's columns to evidence."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from calibrant.arrays import Floats, float64
from calibrant.calibrators import TopLabelCalibrator
from calibrant.catalogue import load_method
from calibrant.certificate import Evidence
from calibrant.deploy.runtime import manifest as layout
from calibrant.deploy.runtime.answerers import DOWN
from calibrant.deploy.runtime.manifest import Manifest
from calibrant.outputs.fitted_signal import FittedSignal, SignalValues
from calibrant.outputs.training_texts import TrainingTexts
from calibrant.signals import REFERENCE


class Scored(NamedTuple):
    """Some messages' evidence, with what the calibrator was given for them."""

    evidence: Evidence
    logits: Floats
    signals: Floats
    measured: list[SignalValues]


@dataclass(frozen=True)
class Scorer:
    """A calibrator with the signals that it takes."""

    calibrator: TopLabelCalibrator
    signals: Sequence[FittedSignal]
    # None if texts that the tokenizer cannot read are accepted like any other.
    training_texts: TrainingTexts | None

    def score(self, columns: Mapping[str, Any]) -> Scored:
        """A message for which the classifier was down has a confidence of 0."""
        # Without a reference encoder, a method that wants one was fitted on the classifier's own embeddings.
        columns = {REFERENCE: columns.get("embeddings"), **columns}
        logits = float64(columns["logits"])
        measured = [each.measure(columns.__getitem__) for each in self.signals]
        signals = np.column_stack([np.empty((len(logits), 0)), *(each.values for each in measured)])
        unreadable = np.zeros(len(logits), bool)
        if self.training_texts and np.any(columns.get("unreadable", False)):
            unreadable = self.training_texts.unreadable(columns["unreadable"], columns["texts"])
        evidence = Evidence.of(self.calibrator, logits, signals, unreadable)
        if DOWN in columns:
            down = np.array([bool(cause) for cause in columns[DOWN]], bool)
            evidence = replace(evidence, confidence=np.where(down, 0.0, evidence.confidence), down=down)
        return Scored(evidence, logits, signals, measured)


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
