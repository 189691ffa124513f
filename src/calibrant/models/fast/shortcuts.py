"""Work that a training step can leave out, and still end with the same weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from calibrant.models.tokens import Encoded

if TYPE_CHECKING:
    from calibrant.models.network import TransformerNetwork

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
    """While it is open, the packed encoder returns one row for each text.

    Training needs only the [CLS] row of the last layer, so the other rows are dropped after its attention.
    """
    name = _ROW_WISE_FROM[model.config.model_type].format(last=model.config.num_hidden_layers - 1)
    module = model.base_model.get_submodule(name)
    with module.register_forward_pre_hook(lambda _, inputs: tuple(states[:, starts] for states in inputs)):
        yield


@contextmanager
def used_tokens_only(network: "TransformerNetwork", texts: Sequence[Encoded], decay: float = 1.0) -> Iterator[None]:
    """While it is open, the model knows only the tokens of `texts`. Then the other rows return, times `decay`.

    Those rows never get a gradient, so AdamW would only decay them, at the full price of a step. They are a fifth of
    BERT-base's weights, and half of MiniLM's.
    """
    # Other families may share the table between layers, or add tokens of their own.
    if not network.packed:
        yield
        return
    table = network.model.get_input_embeddings()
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


def clip_gradients(
    optimizer: torch.optim.AdamW, scaler: torch.amp.GradScaler, model: torch.nn.Module, limit: float
) -> None:
    """The fused optimizer's next step sees gradients whose norm is at most `limit`."""
    scaler.unscale_(optimizer)
    weights = [p for p in model.parameters() if p.grad is not None]
    if scaler.is_enabled() or not weights[0].is_cpu:
        torch.nn.utils.clip_grad_norm_(weights, limit, foreach=True)
        return
    # A CPU is bound by memory here, and the optimizer can divide the gradients as it reads them.
    norm = torch.nn.utils.get_total_norm([p.grad for p in weights if p.grad is not None], foreach=True)
    vars(optimizer)["grad_scale"] = ((norm + 1e-6) / limit).clamp(min=1.0)
