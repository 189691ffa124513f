"""Fits a linear head on embeddings: logistic regression, with its penalty chosen on held-out training rows."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from calibrant.arrays import Floats, Integers
from calibrant.models.encoders import LinearHead

# Of the squared weights, against the summed loss, for centred embeddings whose mean squared length is 1.
_PENALTIES = (8.0, 1.0, 1 / 8, 1 / 64, 1 / 512)
# The most steps of L-BFGS. Rough fits are enough to rank the penalties.
_ROUGH_STEPS, _FINAL_STEPS = 15, 100
_FOLDS = 5
# Further folds would cost time and hardly change the choice.
_ENOUGH_HELD_OUT = 1500


def fit_head(
    embeddings: Floats, labels: Integers, classes: int, on_progress: Callable[[float], None] = lambda fraction: None
) -> tuple[LinearHead, float]:
    """The head, and the penalty that gave the least log loss on rows that its fit left out."""
    centre = embeddings.mean(0)
    scale = float(np.sqrt(np.square(embeddings - centre).sum(1).mean())) or 1.0
    # The last column is the bias's. Its penalty keeps a class without rows finite.
    features = torch.as_tensor(np.c_[(embeddings - centre) / scale, np.ones(len(labels))], dtype=torch.float32)
    truth = torch.tensor(labels, dtype=torch.long)
    folds = list(_held_out_rows(embeddings, labels))
    weights = [torch.zeros(classes, features.shape[1])] * max(len(folds), 1)
    chosen, least = _PENALTIES[0], np.inf
    for tried, penalty in enumerate(_PENALTIES if folds else (), 1):
        fits = [
            _solve(features[~out], truth[~out], penalty, start, _ROUGH_STEPS)
            for out, start in zip(folds, weights, strict=True)
        ]
        loss = sum(
            cross_entropy(features[out] @ fit.T, truth[out], reduction="sum").item()
            for out, fit in zip(folds, fits, strict=True)
        )
        on_progress(tried / (len(_PENALTIES) + 1))
        if loss >= least:
            break
        chosen, least, weights = penalty, loss, fits
    fitted = _solve(features, truth, chosen, weights[0], _FINAL_STEPS).numpy()
    weight = fitted[:, :-1] / scale
    return LinearHead(weight, fitted[:, -1] - weight @ centre), chosen


def _held_out_rows(embeddings: Floats, labels: Integers) -> Iterator[Tensor]:
    """A mask for each stratified fold. Repeats of a text share a fold, and a class's only text is never left out."""
    _, first, repeat_of = np.unique(embeddings, axis=0, return_index=True, return_inverse=True)
    classes = labels[first]
    fold = np.empty(len(first), int)
    fold[np.lexsort((np.random.default_rng(0).random(len(first)), classes))] = np.arange(len(first)) % _FOLDS
    fold[np.bincount(classes)[classes] == 1] = -1
    held_out = 0
    for number in range(_FOLDS):
        if held_out < _ENOUGH_HELD_OUT and (rows := fold[repeat_of.ravel()] == number).any():
            held_out += int(rows.sum())
            yield torch.as_tensor(rows)


def _solve(features: Tensor, truth: Tensor, penalty: float, start: Tensor, steps: int) -> Tensor:
    """L-BFGS on weights that are scaled by the features' covariance, which nearly halves its steps."""
    variances, axes = torch.linalg.eigh(features.T @ features)
    # A class's curvature is about its share of the variance times the doubt left in the fit, which a penalty raises.
    scales = (variances.clamp(min=0) / len(start) * penalty**0.5 / 4 + penalty).rsqrt()
    scaled = features @ axes * scales
    weights = (start @ axes / scales).requires_grad_()
    optimizer = torch.optim.LBFGS(
        [weights], max_iter=steps, history_size=10, tolerance_grad=1e-2, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimizer.zero_grad()
        loss: Tensor = (
            cross_entropy(scaled @ weights.T, truth, reduction="sum") + penalty / 2 * (weights * scales).square().sum()
        )
        loss.backward()
        return loss

    optimizer.step(objective)
    solved: Tensor = (weights.detach() * scales) @ axes.T
    return solved
