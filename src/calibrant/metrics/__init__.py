"""Calibration and detection metrics, as fractions. Each raises ValueError on bad input.

For detection, in-scope rows are the positives and a higher score means more in-scope.
"""

import numpy as np
from numpy.typing import ArrayLike

from calibrant.arrays import Floats, class_labels, finite
from calibrant.metrics import _calibration, _ranking
from calibrant.metrics._bootstrap import unweighted

__all__ = ["aurc", "auroc", "classwise_ece", "ece", "equal_mass_ece", "fpr95", "prauc", "smooth_ece"]


def ece(confidence: ArrayLike, correct: ArrayLike, bins: int = 10) -> float:
    """Top-label expected calibration error, in equal bins (lo, hi]; the first includes 0."""
    return unweighted(_calibration.equal_width(*_outcomes(confidence, correct), _bins(bins)))


def equal_mass_ece(confidence: ArrayLike, correct: ArrayLike, bins: int = 10) -> float:
    """ECE in bins that hold equally many rows. Equal confidences share a bin."""
    return unweighted(_calibration.equal_mass(*_outcomes(confidence, correct), _bins(bins)))


def smooth_ece(confidence: ArrayLike, correct: ArrayLike) -> float:
    """ECE with a Gaussian kernel in place of bins (Błasiok and Nakkiran 2024)."""
    return unweighted(_calibration.smooth(*_outcomes(confidence, correct)))


def classwise_ece(probabilities: ArrayLike, labels: ArrayLike, ece_bins: int = 10) -> float:
    """The mean over the classes of the ECE of each one's probability (Kull et al. 2019), in the bins of `ece`.

    `probabilities` is rows × classes, and `labels` has each row's column.
    """
    chances = finite(probabilities, "probabilities", 2)
    columns = class_labels(labels, *chances.shape)
    if not chances.size or columns.min() < 0:
        raise ValueError("classwise ECE needs rows, all of them in scope")
    if chances.min() < 0 or chances.max() > 1:
        raise ValueError("probabilities must be between 0 and 1; pass probabilities, not logits or percent")
    return _calibration.classwise(chances, columns, _bins(ece_bins))


def aurc(confidence: ArrayLike, correct: ArrayLike) -> float:
    """Area under the curve of risk against coverage, when the most confident rows are accepted first."""
    scores, right = _outcomes(confidence, correct)
    return unweighted(_ranking.Ranking(scores, right == 1).aurc)


def auroc(in_scores: ArrayLike, out_scores: ArrayLike) -> float:
    """Area under the ROC curve. A tie counts one half."""
    return unweighted(_groups(in_scores, out_scores).auroc)


def prauc(in_scores: ArrayLike, out_scores: ArrayLike) -> float:
    """Average precision. Tied scores enter together."""
    return unweighted(_groups(in_scores, out_scores).prauc)


def fpr95(in_scores: ArrayLike, out_scores: ArrayLike) -> float:
    """Share of out-of-scope rows at or above the highest threshold that keeps 95% of in-scope ones."""
    return unweighted(_groups(in_scores, out_scores).fpr95)


def _bins(bins: int) -> int:
    if not isinstance(bins, int | np.integer) or bins < 1:
        raise ValueError(f"bins must be a whole number of at least 1, not {bins!r}")
    return bins


def _outcomes(confidence: ArrayLike, correct: ArrayLike) -> tuple[Floats, Floats]:
    stated, right = finite(confidence, "confidence", 1), finite(correct, "correct", 1)
    if len(stated) != len(right):
        raise ValueError(f"confidence has {len(stated)} rows but correct has {len(right)}")
    if not len(stated):
        raise ValueError("there are no rows to score")
    if stated.min() < 0 or stated.max() > 1:
        raise ValueError("confidence must be between 0 and 1; pass probabilities, not logits or percent")
    if not np.isin(right, (0, 1)).all():
        raise ValueError("correct must hold only 0 and 1; pass predicted == labels")
    return stated, right


def _groups(in_scores: ArrayLike, out_scores: ArrayLike) -> _ranking.Ranking:
    inside, outside = finite(in_scores, "in_scores", 1), finite(out_scores, "out_scores", 1)
    if not len(inside) or not len(outside):
        raise ValueError("detection needs both groups: in-scope and out-of-scope scores")
    return _ranking.Ranking(np.r_[inside, outside], np.arange(len(inside) + len(outside)) < len(inside))
