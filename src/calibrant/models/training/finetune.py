"""Fine-tuning. Every random choice follows from the seed and the step, so a run can resume anywhere."""

import json
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from calibrant.arrays import Integers
from calibrant.hashing import seed_of
from calibrant.models.devices import fit_in_memory, seed_device, without_cudnn_attention
from calibrant.models.formats import Example
from calibrant.models.network import TransformerNetwork
from calibrant.models.recipe import Recipe
from calibrant.models.tokens import Tokens


def smoothed_targets(labels: Tensor, classes: int, alpha: float) -> Tensor:
    """The true class gets 1 - α and the others share α. PyTorch's own form spreads α over all of them."""
    targets = torch.full((len(labels), classes), alpha / (classes - 1), device=labels.device)
    return targets.scatter(1, labels[:, None], 1 - alpha)


def _parameter_groups(network: TransformerNetwork, recipe: Recipe) -> list[dict[str, object]]:
    """Only matrices decay, and the layer that gives the logits may learn faster than the rest."""
    last_layer = [module for module in network.modules() if isinstance(module, torch.nn.Linear)][-1]
    faster = set(last_layer.parameters()) if recipe.head_speedup != 1 else set()
    return [
        {
            "params": [p for p in network.parameters() if (p in faster, p.ndim > 1) == (is_faster, decays)],
            "weight_decay": recipe.weight_decay if decays else 0.0,
            "speedup": recipe.head_speedup if is_faster else 1.0,
        }
        for is_faster in (False, True)
        for decays in (True, False)
    ]


class Trainer:
    """One optimizer step at a time."""

    def __init__(self, network: TransformerNetwork, recipe: Recipe) -> None:
        self.network = network
        self.recipe = recipe
        network.precision = recipe.precision
        self.micro_batch = recipe.batch_size
        self.optimizer = torch.optim.AdamW(_parameter_groups(network, recipe), lr=recipe.learning_rate, fused=True)
        self.scaler = torch.amp.GradScaler(network.device.type, enabled=recipe.precision == "float16")

    def step(self, texts: Sequence[Tokens], labels: Integers, step: int, steps: int) -> float:
        network = self.network.train()
        if network.sngp is not None:
            network.sngp.power_iteration()
        loss, self.micro_batch = fit_in_memory(
            lambda size: self.gradients(texts, labels, size, seed_of(self.recipe.seed, "dropout", step)),
            self.micro_batch,
        )
        self.scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(network.parameters(), self.recipe.max_grad_norm, foreach=True)
        for group in self.optimizer.param_groups:
            group["lr"] = self.recipe.rate_at(step, steps) * group["speedup"]
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss

    @without_cudnn_attention()
    def gradients(self, texts: Sequence[Tokens], labels: Integers, micro_batch: int, seed: int) -> float:
        """Leaves the whole batch's gradients on the model, whatever the micro-batch, and returns its loss."""
        device = self.network.device
        self.optimizer.zero_grad()
        seed_device(device, seed)
        order = np.argsort([len(text.ids) for text in texts], kind="stable")
        total = torch.zeros((), device=device)
        for start in range(0, len(order), micro_batch):
            rows = order[start : start + micro_batch]
            logits = self.network([texts[i] for i in rows])["logits"].float()
            truth = torch.as_tensor(labels[rows], dtype=torch.long, device=device)
            targets = smoothed_targets(truth, logits.shape[1], self.recipe.label_smoothing)
            loss = torch.nn.functional.cross_entropy(logits, targets, reduction="sum") / len(texts)
            self.scaler.scale(loss).backward()
            total += loss.detach()
        return total.item()


def fine_tune(
    network: TransformerNetwork,
    examples: Sequence[Example],
    labels: Integers,
    recipe: Recipe,
    *,
    snapshot: Path | None = None,
    snapshot_seconds: float = 120.0,
    on_step: Callable[[int, int], None] = lambda done, total: None,
) -> list[float]:
    """Trains in place, resuming from `snapshot` if it exists. Returns each epoch's mean loss."""
    texts = network.tokenise(examples)
    per_epoch = recipe.steps_per_epoch(len(texts))
    steps = recipe.epochs * per_epoch
    decay = math.prod(1 - recipe.rate_at(step, steps) * recipe.weight_decay for step in range(steps))
    with used_tokens_only(network, texts, decay):
        trainer, order = Trainer(network, recipe), None
        progress = (snapshot and restore_snapshot(snapshot, trainer)) or {"step": 0, "losses": [0.0] * recipe.epochs}
        saved_at = time.monotonic()
        for step in range(progress["step"], steps):
            epoch, batch = divmod(step, per_epoch)
            if order is None or batch == 0:
                order = np.random.default_rng(seed_of(recipe.seed, "order", epoch)).permutation(len(texts))
            rows = order[batch * recipe.batch_size : (batch + 1) * recipe.batch_size]
            loss = trainer.step([texts[i] for i in rows], labels[rows], step, steps)
            if not math.isfinite(loss):
                raise FloatingPointError(f"the loss is {loss} at step {step + 1}; lower learning_rate")
            progress["losses"][epoch] += loss * len(rows) / len(texts)
            if snapshot and time.monotonic() - saved_at >= snapshot_seconds:
                save_snapshot(snapshot, trainer, progress | {"step": step + 1})
                saved_at = time.monotonic()
            on_step(step + 1, steps)
    network.eval().zero_grad()
    if network.sngp is not None:
        chunks = network.chunks(examples, lambda rows: on_step(steps, steps))
        network.sngp.finish(torch.as_tensor(chunk["embeddings"], device=network.device) for chunk in chunks)
    return list(progress["losses"])


@contextmanager
def used_tokens_only(network: TransformerNetwork, texts: Sequence[Tokens], decay: float = 1.0) -> Iterator[None]:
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


def save_snapshot(path: Path, trainer: Trainer, progress: dict[str, Any]) -> None:
    """The state of a fine-tuning run in progress, without pickle."""
    # Copies, because safetensors refuses tied weights, such as BART's and T5's embeddings.
    tensors = {f"model/{name}": value.to("cpu", copy=True) for name, value in trainer.network.state_dict().items()}
    for index, state in trainer.optimizer.state_dict()["state"].items():
        tensors |= {f"{index}/{name}": value for name, value in state.items()}
    progress = progress | {"micro_batch": trainer.micro_batch, "scaler": trainer.scaler.state_dict()}
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".unfinished")
    save_file({k: v.contiguous() for k, v in tensors.items()}, unfinished, {"progress": json.dumps(progress)})
    unfinished.replace(path)


def restore_snapshot(path: Path, trainer: Trainer) -> dict[str, Any] | None:
    """The saved progress, or None when there is no whole snapshot and the run starts afresh."""
    groups: dict[str, dict[str, torch.Tensor]] = {}
    try:
        with safe_open(path, "pt") as file:
            progress: dict[str, Any] = json.loads(file.metadata()["progress"])
            for key in file.keys():  # noqa: SIM118 (not a dict)
                group, name = key.split("/", 1)
                groups.setdefault(group, {})[name] = file.get_tensor(key).clone()
    except (OSError, SafetensorError):
        return None
    trainer.network.load_state_dict(groups.pop("model"))
    state = {int(index): values for index, values in groups.items()}
    trainer.optimizer.load_state_dict(trainer.optimizer.state_dict() | {"state": state})
    trainer.scaler.load_state_dict(progress["scaler"])
    trainer.micro_batch = progress["micro_batch"]
    return progress
