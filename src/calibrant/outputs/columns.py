"""The columns that a model's outputs may have, and logits as people hand them over."""

from collections.abc import Callable
from typing import Any

import numpy as np

from calibrant.arrays import Floats, as_array

# The columns of a model that runs, each with its number of dimensions.
DIMENSIONS = {"logits": 2, "embeddings": 2, "mean_embeddings": 2, "tokens_per_word": 1, "texts": 1}

# From a column's name to its values for some rows.
ReadColumn = Callable[[str], Any]

# Attention masks use -1e9 or the least float. No model's own logits come near it.
_MASKED = -1e8
_MASKED_GAP = 50.0


def as_logits(values: Any, name: str) -> Floats:
    """Finite float64 logits with a column for each class. Raises ValueError for anything else.

    One logit z stands for (0, z). A masked class, or the logarithm of 0, is put far below its row's other classes.
    """
    logits = as_array(values, name)
    if logits.ndim == 1 or logits.shape[1:] == (1,):
        logits = np.column_stack([np.zeros(len(logits)), logits])
    if logits.ndim != 2 or not logits.shape[1]:
        raise ValueError(f"{name} must have a column for each class, but its shape is {logits.shape}")
    masked = logits <= _MASKED
    if not np.isfinite(logits[~masked]).all() or masked.all(1).any():
        raise ValueError(f"{name} holds NaN or infinite values")
    if (logits >= 0).all() and logits.size and np.allclose(logits.sum(1), 1, atol=0.01):
        raise ValueError(f"every row of {name} sums to 1, like probabilities; give their logarithms")
    if masked.any():
        lowest = np.where(masked, np.inf, logits).min(1, keepdims=True)
        logits = np.where(masked, lowest - _MASKED_GAP, logits)
    return logits
