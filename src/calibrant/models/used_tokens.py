"""Trains only the embeddings of tokens that the training texts hold.

The others never get a gradient, so AdamW would only decay them, at the full price of a step. They are a fifth of
BERT-base's weights, and half of MiniLM's.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from calibrant.models.classifier import Classifier
from calibrant.models.tokens import Encoded


@contextmanager
def used_tokens_only(classifier: Classifier, texts: Sequence[Encoded], decay: float = 1.0) -> Iterator[None]:
    """While it is open, the model knows only the tokens of `texts`. Then the other rows return, times `decay`."""
    # Other families may share the table between layers, or add tokens of their own.
    if not classifier.packed:
        yield
        return
    table = classifier.model.get_input_embeddings()
    whole, padding = table.weight, table.padding_idx
    ids = np.unique(np.concatenate([[padding or 0], *(text.ids for text in texts)]))
    used = torch.as_tensor(ids, dtype=torch.long, device=whole.device)
    table.weight = torch.nn.Parameter(whole.detach()[used])
    table.padding_idx = None if padding is None else int(np.searchsorted(ids, padding))
    try:
        with table.register_forward_pre_hook(lambda _, inputs: torch.searchsorted(used, inputs[0])):
            yield
    finally:
        whole.detach().mul_(decay)[used] = table.weight.detach()
        table.weight, table.padding_idx = whole, padding
