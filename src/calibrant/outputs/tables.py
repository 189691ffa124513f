"""A vendor's answers in the form of a model's outputs."""

import numpy as np

from calibrant.arrays import Floats, Integers

_LEAST_PROBABILITY = 1e-6


def answers_as_columns(
    predicted: Integers, scores: Floats | None, probabilities: Floats | None, classes: int
) -> dict[str, Floats]:
    """`logits` and `score`. The logits have one more column than there are `classes`: a refusal, which -1 selects.

    Without `probabilities`, the logits only mark the answer. Without `scores`, every answer is taken to be certain.
    """
    rows, logits = np.arange(len(predicted)), np.zeros((len(predicted), classes + 1))
    if probabilities is not None:
        logits = np.log(np.column_stack([probabilities, np.zeros(len(rows))]).clip(_LEAST_PROBABILITY))
    # The vendor's answer stands, even where a rule of its own overrode its probabilities.
    logits[rows, predicted] = logits.max(1) + (1.0 if probabilities is None else 1e-9)
    return {"logits": logits, "score": np.ones(len(rows)) if scores is None else np.asarray(scores, np.float64)}
