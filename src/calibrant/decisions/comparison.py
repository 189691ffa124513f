"""Every method on saved outputs: fitted on validation, chosen on validation, scored on test."""

from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from calibrant.arrays import Floats
from calibrant.calibrators import TopLabelCalibrator
from calibrant.calibrators._maths import traffic_weights
from calibrant.catalogue import METHODS
from calibrant.decisions.fitting import Fitted, fit_saved, random_share
from calibrant.errors import InputError
from calibrant.evaluation.figures import HIGHER_IS_BETTER, OUT_OF_SCOPE_SET, TEST, Figure, Scoring, all_figures
from calibrant.evaluation.outputs import apply_method
from calibrant.evaluation.saved import SavedOutputs
from calibrant.metrics._bootstrap import interval

BASELINE = "uncalibrated"
# The end of DAC's grid moves its knee, so a fair comparison shows all three.
_VARIANTS = {"dac": {"dac(grid_end=0.1)": {"grid_end": 0.1}, "dac": {}, "dac(grid_end=10)": {"grid_end": 10.0}}}


@dataclass
class Comparison:
    fits: dict[str, Fitted] = field(default_factory=dict)
    figures: dict[str, list[Figure]] = field(default_factory=dict)
    # Top-label Brier score on validation rows, each half scored by a fit on the other.
    validation_brier: dict[str, float] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)

    @property
    def chosen(self) -> str:
        return min(self.validation_brier, key=self.validation_brier.__getitem__)

    def rows(self) -> list[dict[str, Any]]:
        rivals: dict[tuple[str, str], dict[str, Figure]] = {}
        for label, figures in self.figures.items():
            for figure in figures:
                rivals.setdefault((figure.eval_set, figure.metric), {})[label] = figure
        return [
            {
                "method": label,
                "distance": "knn" if self.fits[label].method.takes_distance else None,
                **figure.row(),
                "rank": _rank(figure, rivals[figure.eval_set, figure.metric].values()),
                "versus_uncalibrated": verdict(figure, rivals[figure.eval_set, figure.metric][BASELINE]),
                "chosen": label == self.chosen,
                "validation_brier": self.validation_brier.get(label),
            }
            for label, figures in self.figures.items()
            for figure in figures
        ]


def compare(saved: SavedOutputs, scoring: Scoring) -> Comparison:
    comparison, test = Comparison(), saved.required_test()
    pool, pending = ThreadPoolExecutor(1), {}
    try:
        for label, fitted in _fit_each(saved, scoring.oos_rate, comparison):
            # Measured here, so that two threads do not both measure a signal.
            saved.outputs(test, fitted.signals)
            pending[label] = pool.submit(figures_on_test, saved, fitted, scoring)
        comparison.figures = {label: figures.result() for label, figures in pending.items()}
    finally:
        # Ctrl-C must not wait for the queue.
        pool.shutdown(wait=False, cancel_futures=True)
    return comparison


def _fit_each(saved: SavedOutputs, rate: float | None, comparison: Comparison) -> Iterator[tuple[str, Fitted]]:
    """Records each fit, or why there is none, in `comparison`."""
    half = random_share(saved.validation.labels, 0.5, 0.5)
    for name in METHODS.names():
        if name == "ts_ece_traffic" and rate is None:
            continue
        for label, options in _VARIANTS.get(name, {name: {}}).items():
            try:
                fitted = fit_saved(saved, name, rate, None, **options)
                if isinstance(fitted.method, TopLabelCalibrator):
                    folds = [(fit_saved(saved, name, rate, rows, **options), ~rows) for rows in (half, ~half)]
                    comparison.validation_brier[label] = _held_out_brier(saved, folds, rate)
            except InputError as error:
                comparison.left_out.append(str(error))
                break
            comparison.fits[label] = fitted
            yield label, fitted


def figures_on_test(saved: SavedOutputs, fitted: Fitted, scoring: Scoring) -> list[Figure]:
    test = saved.outputs(saved.required_test(), fitted.signals)
    parts = {TEST: test.take(test.labels >= 0), OUT_OF_SCOPE_SET: test.take(test.labels < 0)}
    return all_figures({name: apply_method(fitted.method, rows) for name, rows in parts.items() if len(rows)}, scoring)


def worsening(figure: Figure, reference: Figure) -> tuple[float, float, float]:
    """How much worse `figure` is, with the 95% interval of that paired difference."""
    sign = -1 if figure.metric in HIGHER_IS_BETTER else 1
    return sign * (figure.value - reference.value), *interval(sign * (figure.draws - reference.draws))


def verdict(figure: Figure, reference: Figure, margin: float = 1e-9) -> str:
    _, low, high = worsening(figure, reference)
    return "worse" if low > margin else "better" if high < -margin else "tie"


def _rank(figure: Figure, rivals: Collection[Figure]) -> str:
    ordered = sorted(rivals, key=lambda rival: rival.value, reverse=figure.metric in HIGHER_IS_BETTER)
    level = [rival for rival in ordered if verdict(rival, ordered[0]) != "worse"]
    return "behind" if not any(rival is figure for rival in level) else "best" if len(level) == 1 else "tie"


def _held_out_brier(saved: SavedOutputs, folds: list[tuple[Fitted, Any]], oos_rate: float | None) -> float:
    labels = saved.validation.labels
    errors: Floats = np.empty(len(labels))
    for fitted, rows in folds:
        held_out = saved.outputs(saved.validation, fitted.signals).take(rows)
        confidence = fitted.calibrator.confidence(held_out.logits, held_out.distances)
        errors[rows] = (confidence - (held_out.logits.argmax(1) == held_out.labels)) ** 2
    inside, outside = errors[labels >= 0], errors[labels < 0]
    if oos_rate and len(outside):
        return float(np.r_[inside, outside] @ traffic_weights(len(inside), len(outside), oos_rate))
    return float(inside.mean())
