"""Each packable family's own head, applied by hand: the stock forward would see one text per pack."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _bert(model: Any, first: Tensor, mean: Tensor) -> Any:
    return model.classifier(model.dropout(model.bert.pooler(first[:, None])))


def _roberta(model: Any, first: Tensor, mean: Tensor) -> Any:
    return model.classifier(first[:, None])


def _distilbert(model: Any, first: Tensor, mean: Tensor) -> Any:
    return model.classifier(model.dropout(torch.relu(model.pre_classifier(first))))


def _modernbert(model: Any, first: Tensor, mean: Tensor) -> Any:
    return model.classifier(model.drop(model.head(mean if model.config.classifier_pooling == "mean" else first)))


HEADS: dict[str, Callable[[Any, Tensor, Tensor], Tensor]] = {
    "bert": _bert,
    "camembert": _roberta,
    "distilbert": _distilbert,
    "electra": _roberta,
    "modernbert": _modernbert,
    "roberta": _roberta,
    "xlm-roberta": _roberta,
}
