"""Fine-tuning. Every random choice follows from the seed and the step, so a run can resume anywhere."""

import json
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from calibrant.arrays import Integers
from calibrant.hashing import seed_of
from calibrant.models.devices import autocast, fit_in_memory, seed_device
from calibrant.models.fast.shortcuts import clip_gradients, used_tokens_only
from calibrant.models.network import TransformerNetwork, infer
from calibrant.models.recipe import Recipe
from calibrant.models.tokens import Encoded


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
        self.micro_batch = recipe.batch_size
        self.optimizer = torch.optim.AdamW(_parameter_groups(network, recipe), lr=recipe.learning_rate, fused=True)
        self.scaler = torch.amp.GradScaler(network.device.type, enabled=recipe.precision == "float16")

    def step(self, texts: Sequence[Encoded], labels: Integers, step: int, steps: int) -> float:
        network = self.network.train()
        if network.sngp is not None:
            network.sngp.power_iteration()
        loss, self.micro_batch = fit_in_memory(
            lambda size: self.gradients(texts, labels, size, seed_of(self.recipe.seed, "dropout", step)),
            self.micro_batch,
        )
        clip_gradients(self.optimizer, self.scaler, self.network, self.recipe.max_grad_norm)
        for group in self.optimizer.param_groups:
            group["lr"] = self.recipe.rate_at(step, steps) * group["speedup"]
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss

    def gradients(self, texts: Sequence[Encoded], labels: Integers, micro_batch: int, seed: int) -> float:
        """Leaves the whole batch's gradients on the model, whatever the micro-batch, and returns its loss."""
        device, precision = self.network.device, self.recipe.precision
        self.optimizer.zero_grad()
        seed_device(device, seed)
        order = np.argsort([len(text.ids) for text in texts], kind="stable")
        total = torch.zeros((), device=device)
        for start in range(0, len(order), micro_batch):
            rows = order[start : start + micro_batch]
            with autocast(device, precision):
                logits = self.network.logits([texts[i] for i in rows]).float()
            truth = torch.as_tensor(labels[rows], dtype=torch.long, device=device)
            targets = smoothed_targets(truth, logits.shape[1], self.recipe.label_smoothing)
            loss = torch.nn.functional.cross_entropy(logits, targets, reduction="sum") / len(texts)
            self.scaler.scale(loss).backward()
            total += loss.detach()
        return total.item()


def fine_tune(
    network: TransformerNetwork,
    examples: Sequence[tuple[str, ...]],
    labels: Integers,
    recipe: Recipe,
    *,
    snapshot: Path | None = None,
    snapshot_seconds: float = 120.0,
    on_step: Callable[[int, int], None] = lambda done, total: None,
) -> list[float]:
    """Trains in place, resuming from `snapshot` if it exists. Returns each epoch's mean loss."""
    texts = network.encode(examples)
    steps = recipe.epochs * recipe.steps_per_epoch(len(texts))
    decay = math.prod(1 - recipe.rate_at(step, steps) * recipe.weight_decay for step in range(steps))
    with used_tokens_only(network, texts, decay):
        losses = _take_steps(Trainer(network, recipe), texts, labels, snapshot, snapshot_seconds, on_step)
    network.zero_grad()
    network.eval()
    if network.sngp is not None:
        chunks = infer(network, examples, recipe.precision, lambda rows: on_step(steps, steps))
        network.sngp.finish(torch.as_tensor(c["embeddings"], device=network.device) for c in chunks)
    return losses


def _take_steps(
    trainer: Trainer,
    texts: Sequence[Encoded],
    labels: Integers,
    snapshot: Path | None,
    snapshot_seconds: float,
    on_step: Callable[[int, int], None],
) -> list[float]:
    network, recipe = trainer.network, trainer.recipe
    per_epoch = recipe.steps_per_epoch(len(texts))
    steps = recipe.epochs * per_epoch
    progress: dict[str, Any] = {"step": 0, "losses": [0.0] * recipe.epochs}
    if snapshot and (saved := restore_snapshot(snapshot, network, trainer.optimizer)):
        progress, trainer.micro_batch = saved, saved["micro_batch"]
        trainer.scaler.load_state_dict(saved["scaler"])
    saved_at = time.monotonic()
    order = None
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
            progress |= {"step": step + 1, "micro_batch": trainer.micro_batch, "scaler": trainer.scaler.state_dict()}
            save_snapshot(snapshot, network, trainer.optimizer, progress)
            saved_at = time.monotonic()
        on_step(step + 1, steps)
    return list(progress["losses"])


def save_snapshot(
    path: Path, model: torch.nn.Module, optimizer: torch.optim.Optimizer, progress: dict[str, Any]
) -> None:
    """The state of a fine-tuning run in progress, without pickle."""
    # Copies, because safetensors refuses tied weights, such as BART's and T5's embeddings.
    tensors = {f"model/{name}": value.to("cpu", copy=True) for name, value in model.state_dict().items()}
    for index, state in optimizer.state_dict()["state"].items():
        tensors |= {f"{index}/{name}": value for name, value in state.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".unfinished")
    save_file({k: v.contiguous() for k, v in tensors.items()}, unfinished, {"progress": json.dumps(progress)})
    unfinished.replace(path)


def restore_snapshot(path: Path, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any] | None:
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
    model.load_state_dict(groups.pop("model"))
    state = {int(index): values for index, values in groups.items()}
    optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})
    return progress
