"""Fits a method on saved outputs, keeping validation rows back when thresholds are to be certified."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from calibrant.arrays import Booleans, Integers
from calibrant.calibrators import Detector, TopLabelCalibrator
from calibrant.catalogue import METHODS
from calibrant.decisions.bound import Risk
from calibrant.decisions.thresholds import FIT_SHARE, OOS_FIT_SHARE, Judged, certify, report
from calibrant.errors import InputError
from calibrant.evaluation.outputs import fit_method
from calibrant.evaluation.saved import SavedOutputs
from calibrant.signals import Signal


@dataclass(frozen=True)
class Fitted:
    name: str
    method: Detector
    signals: tuple[Signal, ...]
    # The row that `calibrant thresholds` prints.
    thresholds: dict[str, Any] | None = None

    @property
    def calibrator(self) -> TopLabelCalibrator:
        if not isinstance(self.method, TopLabelCalibrator):
            raise InputError(f"{self.name} only ranks and gives no confidence; use a method such as dac_plus")
        return self.method


def fit_saved(
    saved: SavedOutputs, name: str, oos_rate: float | None, rows: Booleans | None = None, **options: Any
) -> Fitted:
    """`rows` picks among the validation rows. Corrupted copies follow their originals."""
    method = METHODS.get(name)(**options)
    if oos_rate and "oos_rate" in method.get_params():
        method.set_params(oos_rate=oos_rate)
    keep = np.ones(len(saved.validation.labels), bool) if rows is None else rows
    try:
        signals = saved.signals_for(method)
        copies = [saved.outputs(split, signals) for split in saved.shifted if method.fit_noise]
        shifted = [copy.take(keep[: len(copy)]) for copy in copies]
        return Fitted(name, fit_method(method, saved.outputs(saved.validation, signals).take(keep), shifted), signals)
    except ValueError as error:
        raise InputError(f"{name}: {error}") from error


def fit_with_thresholds(saved: SavedOutputs, name: str, risk: Risk, seed: int = 0) -> Fitted:
    fitting = random_share(saved.validation.labels, FIT_SHARE, OOS_FIT_SHARE, seed)
    fitted = fit_saved(saved, name, risk.oos_rate, fitting)
    method, validation = fitted.calibrator, saved.outputs(saved.validation, fitted.signals)
    thresholds = certify(
        Judged.of(method, validation.take(fitting)), Judged.of(method, validation.take(~fitting)), risk
    )
    test = Judged.of(method, saved.outputs(saved.test, fitted.signals)) if saved.test else None
    return Fitted(name, method, fitted.signals, report(thresholds, risk, test))


def random_share(labels: Integers, inside: float, outside: float, seed: int = 0) -> Booleans:
    chosen, generator = np.zeros(len(labels), bool), np.random.default_rng(seed)
    for members, share in ((labels >= 0, inside), (labels < 0, outside)):
        chosen[generator.permutation(np.flatnonzero(members))[: math.ceil(share * members.sum())]] = True
    return chosen
