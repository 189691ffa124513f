"""Training needs only the [CLS] row of the last layer, so the other rows are dropped after its attention."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

# In each family's last layer, the first module from which on every row is treated alone.
_BERT_LIKE = "encoder.layer.{last}.attention.output"
_ROW_WISE_FROM = {
    "bert": _BERT_LIKE,
    "camembert": _BERT_LIKE,
    "distilbert": "transformer.layer.{last}.sa_layer_norm",
    "electra": _BERT_LIKE,
    "roberta": _BERT_LIKE,
    "xlm-roberta": _BERT_LIKE,
}


def can_keep_first_only(model: Any) -> bool:
    return model.config.model_type in _ROW_WISE_FROM


@contextmanager
def first_only(model: Any, starts: Tensor) -> Iterator[None]:
    """While it is open, the packed encoder returns one row for each text."""
    name = _ROW_WISE_FROM[model.config.model_type].format(last=model.config.num_hidden_layers - 1)
    module = model.base_model.get_submodule(name)
    with module.register_forward_pre_hook(lambda _, inputs: tuple(states[:, starts] for states in inputs)):
        yield
