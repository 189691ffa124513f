"""The columns that a model's outputs may have, and logits from what people hand over."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from calibrant.arrays import Floats, Integers, OneHot, as_array

# The columns of a model that runs, each with its number of dimensions.
DIMENSIONS = {"logits": 2, "embeddings": 2, "mean_embeddings": 2, "tokens_per_word": 1, "texts": 1}

# From a column's name to its values for some rows.
ReadColumn = Callable[[str], Any]

# A combination's further columns: the fold whose fit answered, and whether its costly member was heard.
FOLD, ASKED = "fold", "asked"
# The fit on every fold, which is the one that is exported.
NO_FOLD = -1
# Traits of a combination whose member is a vendor's table. That table's own columns go by `given_column`.
GIVEN, GIVEN_PROBABILITIES = "given", "given_probabilities"

# Attention masks use -1e9 or the least float. No model's own logits come near it.
_MASKED = -1e8
_MASKED_GAP = 50.0
_ROUNDED_SUM = 0.2
_LEAST_PROBABILITY = 1e-6


def member_column(place: int, name: str) -> str:
    """What a combination calls a column of its member."""
    return f"member_{place}_{name}"


def given_column(name: str) -> str:
    return f"{GIVEN}_{name}"


def floor_if_probabilities(values: Any) -> float | None:
    """For saved outputs that are probabilities, the most that a zero stands for: half of their least other value.

    None for logits. Rounding loses some of a row's sum, the more so with many classes.
    """
    array = as_array(values, "the outputs")
    if not array.size or not (array.min() >= 0 and 0 < array.max() <= 1 + 1e-6):
        return None
    is_one_column = array.ndim == 1 or array.shape[1:] == (1,)
    if not is_one_column and abs(np.median(array.sum(-1)) - 1) > _ROUNDED_SUM:
        return None
    positive = np.r_[array.ravel(), 1 - array.ravel()] if is_one_column else array
    return float(positive[positive > 0].min() / 2)


def as_logits(values: Any, name: str, probability_floor: float | None = None) -> Floats:
    """Finite float64 logits with a column for each class. Raises ValueError for anything else.

    One logit z stands for (0, z). A masked class, or the logarithm of 0, is put far below its row's other classes.
    With a `probability_floor` the values are probabilities, and one column p stands for (1 - p, p).
    """
    logits = as_array(values, name)
    if logits.ndim == 1 or logits.shape[1:] == (1,):
        logits = np.column_stack([1 - logits if probability_floor else np.zeros(len(logits)), logits])
    if probability_floor:
        if (np.abs(logits - 0.5) > 0.5 + 1e-6).any():
            raise ValueError(f"{name} must be probabilities from 0 to 1, as the validation rows' are")
        # A row's zeros share the mass that rounding took from it, so that many classes do not drain its confidence.
        lost, zeros = 1 - logits.sum(-1, keepdims=True), (logits <= 0).sum(-1, keepdims=True)
        floors = np.minimum(probability_floor, lost.clip(probability_floor) / zeros.clip(1))
        logits = np.log(np.maximum(logits, floors))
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


def answers_as_columns(
    predicted: Integers, scores: Floats | None, probabilities: Floats | None, classes: int
) -> dict[str, Floats]:
    """`logits` and `score`. The logits have one more column than there are `classes`: a refusal, which -1 selects.

    Without `probabilities`, the logits only mark the answer. Without `scores`, every answer is taken to be certain.
    """
    rows = np.arange(len(predicted))
    if probabilities is None:
        logits = OneHot.logits(predicted, classes + 1)
    else:
        logits = np.log(np.column_stack([probabilities, np.zeros(len(rows))]).clip(_LEAST_PROBABILITY))
        # The vendor's answer stands, even where a rule of its own overrode its probabilities.
        logits[rows, predicted] = logits.max(1) + 1e-9
    return {"logits": logits, "score": np.ones(len(rows)) if scores is None else np.asarray(scores, np.float64)}


def save_column(folder: Path, name: str, values: Any) -> None:
    if isinstance(values, OneHot):
        np.savez(folder / f"{name}.npz", columns=values.columns, width=values.width)
    else:
        np.save(folder / f"{name}.npy", values)


def load_column(folder: Path, name: str) -> Any:
    """What `save_column` wrote, or None. An array is mapped into memory."""
    if (path := folder / f"{name}.npz").exists():
        with np.load(path) as saved:
            return OneHot(saved["columns"], int(saved["width"]))
    return np.load(path, mmap_mode="r") if (path := folder / f"{name}.npy").exists() else None
