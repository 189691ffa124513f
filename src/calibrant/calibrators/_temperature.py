"""Temperature scaling: by log loss, by ECE, and with a temperature that rises with the distance."""

import math

import numpy as np

from calibrant.arrays import Booleans, Floats
from calibrant.calibrators._base import Calibrator, FitRows, Sample
from calibrant.calibrators._maths import check_oos_rate, log_softmax, traffic_weights
from calibrant.calibrators._solvers import minimise, with_intercept

_LOWEST, _HIGHEST = 0.01, 100.0
# The gap from the median logit to the top one, in a model trained through a softmax: its range, and a usual one.
_ORDINARY_GAPS, _USUAL_GAP = (0.25, 100.0), 5.0
# Its square still fits float32.
_WIDEST_GAP = 1e15
_MOST_STEPS = 200


def unit_of(logits: Floats) -> float:
    """1 for ordinary logits. For scores of another scale, such as cosines, the power of ten that they come in."""
    rows = logits[:: len(logits) // 64 + 1]
    gap = float(np.median(rows.max(1) - np.median(rows, axis=1)))
    is_ordinary = not gap or _ORDINARY_GAPS[0] <= gap <= _ORDINARY_GAPS[1]
    return 1.0 if is_ordinary else 10.0 ** min(max(round(math.log10(gap / _USUAL_GAP)), -12), 12)


def temperature_bounds(logits: Floats) -> tuple[float, float]:
    """0.01 and 100, widened to suit the scale of the scores."""
    unit = unit_of(logits)
    return _LOWEST * min(unit, 1), _HIGHEST * max(unit, 1)


def note_bound(temperature: float, logits: Floats, notes: list[str]) -> str | None:
    """If the temperature stopped at a bound, adds the remedy to `notes` and returns "lower" or "upper"."""
    remedies = {"lower": "calibrate on more rows, with some mistakes", "upper": "check the labels"}
    for side, bound in zip(remedies, temperature_bounds(logits), strict=True):
        if math.isclose(temperature, bound, rel_tol=1e-9):
            notes.append(f"the temperature stopped at its {side} bound, {bound:g}; {remedies[side]}")
            return side
    return None


def best_temperature(sample: Sample) -> float:
    """At the least log loss, the expected gap to the top logit equals the true class's.

    The expected gap rises with T, so there is one such T, or the best is a bound. Its logarithm is
    nearly straight in log T, so Newton's method needs a few steps; halving keeps it in bounds.
    SciPy's brentq finds the same root of the same function in 2.2 times the time, on 3,000 rows of 150 classes.
    """
    lowest, highest = temperature_bounds(sample.logits)
    gaps = np.minimum(sample.logits.max(1, keepdims=True) - sample.logits, _WIDEST_GAP, dtype=np.float32)
    truth = gaps[np.arange(len(sample)), sample.labels].mean(dtype=float)
    if not truth:
        return lowest if gaps.any() else 1.0
    low, high, temperature = 0.0, math.inf, 1.0
    for _ in range(_MOST_STEPS):
        mean, variance = _gap_moments(gaps, temperature)
        low, high = (temperature, high) if mean < truth else (low, temperature)
        step = math.log(truth / mean) * mean * temperature / variance if mean and variance > 0 else math.nan
        following = temperature * math.exp(np.clip(step, -10, 10))
        if not low <= following <= high:
            following = math.sqrt(max(low, lowest / 2) * min(high, highest * 2))
        following = min(max(following, lowest), highest)
        if math.isclose(following, temperature, rel_tol=1e-6):
            return following
        temperature = following
    raise RuntimeError("the temperature did not converge")


def _gap_moments(gaps: Floats, temperature: float) -> tuple[float, float]:
    """The gap's mean and variance under the softmax, averaged over the rows."""
    odds, ones = gaps * np.float32(-1 / temperature), np.ones(gaps.shape[1], np.float32)
    total = np.exp(odds, out=odds) @ ones
    means = (np.multiply(odds, gaps, out=odds) @ ones / total).astype(float)
    return float(means.mean()), float((np.einsum("ij,ij->i", odds, gaps) / total - means**2).mean())


class TemperatureScaling(Calibrator):
    """p = softmax(logits / T), with the T of least log loss (Guo et al. 2017).

    `at_bound_` is "lower" or "upper" when no T within `temperature_bounds` is best, else None.
    """

    def _fit(self, rows: FitRows) -> None:
        self.temperature_ = self._choose(rows)
        self.at_bound_ = note_bound(self.temperature_, rows.clean.logits, self.notes_)

    def _choose(self, rows: FitRows) -> float:
        return best_temperature(rows.clean)

    def _log_proba(self, logits: Floats, distances: Floats) -> Floats:
        return log_softmax(logits / self.temperature_)


def _least_ece(logits: Floats, correct: Booleans, weights: Floats) -> float:
    """ECE jumps as rows change bins, so it is searched on a grid, then on a finer one."""
    from calibrant.metrics._calibration import bin_of

    shifted = (logits - logits.max(1, keepdims=True)).astype(np.float32)

    def error(temperature: float) -> float:
        # The floor keeps clear of subnormal numbers, which are slow.
        scaled = np.maximum(shifted * np.float32(1 / temperature), -60)
        confidence = 1 / np.einsum("ij->i", np.exp(scaled, out=scaled))
        return float(np.abs(np.bincount(bin_of(confidence, 10), weights * (correct - confidence))).sum())

    lowest, highest = temperature_bounds(logits)
    # Forty steps for each power of ten.
    coarse = np.geomspace(lowest, highest, round(40 * np.log10(highest / lowest)) + 1)
    best = int(np.argmin([error(t) for t in coarse]))
    return float(min(np.geomspace(coarse[max(best - 1, 0)], coarse[min(best + 1, len(coarse) - 1)], 41), key=error))


class EceTemperatureScaling(TemperatureScaling):
    """The T of least ECE on in-scope rows, as in Zhang's article for Expedia."""

    def _choose(self, rows: FitRows) -> float:
        return _least_ece(rows.clean.logits, rows.clean.correct, np.ones(len(rows.clean)))


class TrafficTemperatureScaling(TemperatureScaling):
    """The T of least ECE on traffic in which `oos_rate` of the rows are out of scope, and so wrong."""

    ood_rows = "required"

    def __init__(self, oos_rate: float = 0.22) -> None:
        self.oos_rate = oos_rate

    def check_settings(self) -> None:
        check_oos_rate(self.oos_rate)

    def _choose(self, rows: FitRows) -> float:
        inside, outside = rows.clean, rows.out_of_scope
        weights = traffic_weights(len(inside), len(outside), self.oos_rate)
        return _least_ece(np.r_[inside.logits, outside.logits], np.r_[inside.correct, outside.correct], weights)


class DensityAwareTemperature(Calibrator):
    """p = softmax(logits / (a + b × d)), a > 0, b ≥ 0, fitted by Brier score on in-scope rows.

    After Tomani et al. 2023, who sum the distances of several layers; this has the last layer's alone.
    """

    takes_distance = True

    def _fit(self, rows: FitRows) -> None:
        clean = rows.clean
        temperature, typical = best_temperature(clean), float(clean.distances.mean()) or 1.0
        note_bound(temperature, clean.logits, self.notes_)
        design = with_intercept(clean.distances / typical) * temperature
        truth = np.arange(clean.logits.shape[1]) == clean.labels[:, None]

        def loss(theta: Floats) -> tuple[float, Floats]:
            temperatures = design @ theta
            log_proba = log_softmax(clean.logits / temperatures[:, None])
            proba = np.exp(log_proba)
            sharpening = proba * (log_proba - (proba * log_proba).sum(1, keepdims=True))
            slopes = -2 * ((proba - truth) * sharpening).sum(1) / temperatures
            return float(((proba - truth) ** 2).sum(1).mean()), slopes @ design / len(clean)

        base, slope = minimise(loss, np.array([0.9, 0.1]), [(0.01, 100), (0, 100)]) * temperature
        self.base_, self.slope_ = float(base), float(slope / typical)

    def _log_proba(self, logits: Floats, distances: Floats) -> Floats:
        return log_softmax(logits / (self.base_ + self.slope_ * distances))
