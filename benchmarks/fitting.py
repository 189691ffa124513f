"""Fitting calibrators and drawing intervals, on synthetic logits of CLINC's shape."""

from collections.abc import Iterator

import numpy as np
import torch
from scipy.special import softmax
from sklearn.calibration import calibration_curve
from sklearn.metrics import accuracy_score, average_precision_score, brier_score_loss, roc_auc_score

from benchmarks.setting import Setting
from benchmarks.timing import Line, alternate
from calibrant.arrays import Floats, Integers
from calibrant.calibrators import Dac, TemperatureScaling
from calibrant.metrics import _bootstrap, _calibration, _ranking

_CLASSES = 150


def fitting(setting: Setting) -> Iterator[Line]:
    yield _temperature()
    yield _phi_grid()
    yield _intervals(200 if setting.quick else 1000)


def sklearn_ece(confidence: Floats, correct: Floats) -> float:
    accuracy, stated = calibration_curve(correct, confidence, n_bins=10)
    counts = np.histogram(confidence, 10, (0, 1))[0]
    return float(np.average(np.abs(accuracy - stated), weights=counts[counts > 0]))


def _rows(inside: int, outside: int) -> tuple[Floats, Integers, Floats]:
    generator = np.random.default_rng(0)
    labels = np.r_[generator.integers(_CLASSES, size=inside), np.full(outside, -1)]
    logits = generator.normal(size=(len(labels), _CLASSES))
    logits[np.arange(inside), labels[:inside]] += generator.normal(7, 2.5, inside)
    return logits.astype(np.float32), labels, generator.gamma(4, 0.1, len(labels)) + 0.4 * (labels < 0)


def _temperature() -> Line:
    from probmetrics.calibrators import TemperatureScalingCalibrator
    from probmetrics.distributions import CategoricalLogits

    logits, labels, _ = _rows(3000, 0)

    def theirs() -> float:
        peer = TemperatureScalingCalibrator()
        peer.fit_torch(CategoricalLogits(torch.as_tensor(logits)), torch.as_tensor(labels))
        return float(1 / peer.invtemp_)

    seconds, answers = alternate(31, lambda: TemperatureScaling().fit(logits, labels).temperature_, theirs)
    np.testing.assert_allclose(answers[0], answers[1], rtol=1e-4)
    return Line.ratio("Temperature fit, 3,000 × 150", "probmetrics", seconds[0], seconds[1])


def _phi_grid() -> Line:
    logits, labels, distances = _rows(1000, 1000)
    inside, phis = labels >= 0, Dac().fit(logits, labels, distances).phis_

    def ours() -> Floats:
        fitted = Dac().fit(logits, labels, distances)
        return np.column_stack([fitted.eces_, fitted.praucs_])

    def theirs() -> Floats:
        proba, correct, curve = softmax(logits.astype(float), 1), logits.argmax(1) == labels, []
        for phi in phis:
            weight = np.exp(-phi * distances)[:, None]
            top = (weight * proba + (1 - weight) / _CLASSES).max(1)
            curve.append([sklearn_ece(top[inside], correct[inside]), average_precision_score(inside, top)])
        return np.array(curve)

    seconds, answers = alternate(5, ours, theirs)
    np.testing.assert_allclose(answers[0], answers[1], atol=1e-9)
    return Line.ratio("200 values of φ, 2,000 rows", "scikit-learn loop", seconds[0], seconds[1])


def _intervals(resamples: int) -> Line:
    logits, labels, _ = _rows(4500, 0)
    confidence, correct = softmax(logits.astype(float), 1).max(1), (logits.argmax(1) == labels).astype(float)
    rows = np.arange(len(labels))
    draws = [np.repeat(rows, column) for column in _bootstrap._counts(len(rows), 0, resamples).T]

    def ours() -> Floats:
        statistics = [
            _bootstrap.mean_of(correct),
            _bootstrap.mean_of((confidence - correct) ** 2),
            _calibration.equal_width(confidence, correct, 10),
            _ranking.Ranking(confidence, correct == 1).auroc,
        ]
        return np.array(
            [found for _, found in _bootstrap.resample(statistics, [len(rows)], np.ones(len(rows)), resamples)]
        )

    def theirs() -> Floats:
        predicted = logits.argmax(1)
        return np.array([
            [accuracy_score(labels[i], predicted[i]), brier_score_loss(correct[i], confidence[i]),
             sklearn_ece(confidence[i], correct[i]), roc_auc_score(correct[i], confidence[i])]
            for i in draws
        ]).T  # fmt: skip

    seconds, answers = alternate(3, ours, theirs)
    np.testing.assert_allclose(answers[0], answers[1], atol=1e-9)
    stage = f"{resamples:,} resamples of four metrics, 4,500 rows"
    return Line.ratio(stage, "scikit-learn loop", seconds[0], seconds[1], "; both are given the draws")
