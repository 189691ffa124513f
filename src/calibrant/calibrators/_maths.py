"""Probabilities in log space. Softmax rounds to 1 long before its log-odds stop telling rows apart."""

import numpy as np

from calibrant.arrays import Floats, Integers

# Of the kernel exp(sharpness × (cosine - 1)), and of the ridge regression on it. Exports rely on both.
_SHARPNESS, _KERNEL_RIDGE = 2.0, 0.3
_BLOCK = 512


def log_softmax(logits: Floats) -> Floats:
    shifted = logits - logits.max(1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(1, keepdims=True)))


def log_odds(log_proba: Floats, predicted: Integers | None = None) -> Floats:
    """log(p / (1 - p)) of the predicted class, by default the likeliest. Logits give the same as their log-softmax."""
    rows, predicted = np.arange(len(log_proba)), log_proba.argmax(1) if predicted is None else predicted
    others = log_proba.copy()
    others[rows, predicted] = -np.inf
    runner_up = others.max(1)
    rest = runner_up + np.log(np.exp(others - runner_up[:, None]).sum(1))
    return np.asarray(log_proba[rows, predicted] - rest)


def expit(values: Floats) -> Floats:
    """As SciPy's, which the runtime does without."""
    with np.errstate(over="ignore"):
        return np.asarray(1 / (1 + np.exp(-values)))


def logit(chances: Floats) -> Floats:
    with np.errstate(divide="ignore"):
        return np.asarray(np.log(chances / (1 - chances)))


def log_sigmoid(values: Floats) -> Floats:
    return -np.logaddexp(0, -values)


def mix_with_uniform(log_proba: Floats, log_weight: Floats) -> Floats:
    """log(w × p + (1 - w) / K)."""
    with np.errstate(divide="ignore"):
        log_uniform = np.log(-np.expm1(log_weight)) - np.log(log_proba.shape[1])
    return np.asarray(np.logaddexp(log_weight + log_proba, log_uniform))


def cosine_kernel(cosines: Floats) -> Floats:
    return np.asarray(np.exp(_SHARPNESS * (cosines - 1)))


def ridge_inverse(vectors: Floats) -> Floats:
    """For vectors of unit length. Times the targets, it gives a kernel ridge regression's weights."""
    blocks = [slice(start, start + _BLOCK) for start in range(0, len(vectors), _BLOCK)]
    matrix = np.empty((len(vectors),) * 2)
    for block in blocks:
        matrix[block] = cosine_kernel(vectors[block] @ vectors.T)
    matrix[np.diag_indices(len(vectors))] += _KERNEL_RIDGE
    # Gauss-Jordan in place, where `np.linalg.inv` would hold three more copies. The ridge keeps every pivot positive.
    for block in blocks:
        pivot = np.linalg.inv(matrix[block, block])
        matrix[block, block] = np.eye(len(pivot))
        matrix[block] = pivot @ matrix[block]
        for other in (each for each in blocks if each != block):
            factors = matrix[other, block].copy()
            matrix[other, block] = 0
            matrix[other] -= factors @ matrix[block]
    return matrix


def traffic_weights(usual: int, others: int, share: float) -> Floats:
    """Weights for `usual` rows followed by `others`, such as out-of-scope ones, so that these are `share` of all."""
    return np.repeat([(1 - share) / usual, share / max(others, 1)], [usual, others])


def check_oos_rate(oos_rate: float | None) -> None:
    if oos_rate is not None and not 0 < oos_rate < 1:
        raise ValueError(f"oos_rate must be a share between 0 and 1, such as 0.22, not {oos_rate}")
