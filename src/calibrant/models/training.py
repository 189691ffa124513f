"""Fine-tuning. Every random choice follows from the seed and the step, so a run can resume anywhere."""

import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from calibrant.arrays import Integers
from calibrant.hashing import seed_of
from calibrant.models.classifier import Classifier
from calibrant.models.devices import autocast, fit_in_memory, seed_device
from calibrant.models.inference import infer
from calibrant.models.recipe import Recipe
from calibrant.models.snapshot import restore_snapshot, save_snapshot
from calibrant.models.tokens import Encoded
from calibrant.models.used_tokens import used_tokens_only


def smoothed_targets(labels: Tensor, classes: int, alpha: float) -> Tensor:
    """The true class gets 1 - α and the others share α. PyTorch's own form spreads α over all of them."""
    targets = torch.full((len(labels), classes), alpha / (classes - 1), device=labels.device)
    return targets.scatter(1, labels[:, None], 1 - alpha)


def _parameter_groups(classifier: Classifier, recipe: Recipe) -> list[dict[str, object]]:
    """Only matrices decay, and the layer that gives the logits may learn faster than the rest."""
    last_layer = [module for module in classifier.modules() if isinstance(module, torch.nn.Linear)][-1]
    faster = set(last_layer.parameters()) if recipe.head_speedup != 1 else set()
    return [
        {
            "params": [p for p in classifier.parameters() if (p in faster, p.ndim > 1) == (is_faster, decays)],
            "weight_decay": recipe.weight_decay if decays else 0.0,
            "speedup": recipe.head_speedup if is_faster else 1.0,
        }
        for is_faster in (False, True)
        for decays in (True, False)
    ]


class Trainer:
    """One optimizer step at a time."""

    def __init__(self, classifier: Classifier, recipe: Recipe) -> None:
        self.classifier = classifier
        self.recipe = recipe
        self.micro_batch = recipe.batch_size
        self.optimizer = torch.optim.AdamW(_parameter_groups(classifier, recipe), lr=recipe.learning_rate, fused=True)
        self.scaler = torch.amp.GradScaler(classifier.device.type, enabled=recipe.precision == "float16")

    def step(self, texts: Sequence[Encoded], labels: Integers, step: int, steps: int) -> float:
        classifier = self.classifier.train()
        if classifier.sngp is not None:
            classifier.sngp.power_iteration()
        loss, self.micro_batch = fit_in_memory(
            lambda size: self.gradients(texts, labels, size, seed_of(self.recipe.seed, "dropout", step)),
            self.micro_batch,
        )
        self._clip_gradients()
        for group in self.optimizer.param_groups:
            group["lr"] = self.recipe.rate_at(step, steps) * group["speedup"]
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss

    def _clip_gradients(self) -> None:
        self.scaler.unscale_(self.optimizer)
        weights, limit = [p for p in self.classifier.parameters() if p.grad is not None], self.recipe.max_grad_norm
        if self.scaler.is_enabled() or not weights[0].is_cpu:
            torch.nn.utils.clip_grad_norm_(weights, limit, foreach=True)
            return
        # A CPU is bound by memory here, and the fused optimizer can divide the gradients as it reads them.
        norm = torch.nn.utils.get_total_norm([p.grad for p in weights if p.grad is not None], foreach=True)
        vars(self.optimizer)["grad_scale"] = ((norm + 1e-6) / limit).clamp(min=1.0)

    def gradients(self, texts: Sequence[Encoded], labels: Integers, micro_batch: int, seed: int) -> float:
        """Leaves the whole batch's gradients on the model, whatever the micro-batch, and returns its loss."""
        device, precision = self.classifier.device, self.recipe.precision
        self.optimizer.zero_grad()
        seed_device(device, seed)
        order = np.argsort([len(text.ids) for text in texts], kind="stable")
        total = torch.zeros((), device=device)
        for start in range(0, len(order), micro_batch):
            rows = order[start : start + micro_batch]
            with autocast(device, precision):
                logits = self.classifier.logits([texts[i] for i in rows]).float()
            truth = torch.as_tensor(labels[rows], dtype=torch.long, device=device)
            targets = smoothed_targets(truth, logits.shape[1], self.recipe.label_smoothing)
            loss = torch.nn.functional.cross_entropy(logits, targets, reduction="sum") / len(texts)
            self.scaler.scale(loss).backward()
            total += loss.detach()
        return total.item()


def fine_tune(
    classifier: Classifier,
    examples: Sequence[tuple[str, ...]],
    labels: Integers,
    recipe: Recipe,
    *,
    snapshot: Path | None = None,
    snapshot_seconds: float = 120.0,
    on_step: Callable[[int, int], None] = lambda done, total: None,
) -> list[float]:
    """Trains in place, resuming from `snapshot` if it exists. Returns each epoch's mean loss."""
    texts = classifier.encode(examples)
    steps = recipe.epochs * recipe.steps_per_epoch(len(texts))
    decay = math.prod(1 - recipe.rate_at(step, steps) * recipe.weight_decay for step in range(steps))
    with used_tokens_only(classifier, texts, decay):
        losses = _take_steps(Trainer(classifier, recipe), texts, labels, snapshot, snapshot_seconds, on_step)
    classifier.zero_grad()
    classifier.eval()
    if classifier.sngp is not None:
        chunks = infer(classifier, examples, recipe.precision, lambda rows: on_step(steps, steps))
        classifier.sngp.finish(torch.as_tensor(c["embeddings"], device=classifier.device) for c in chunks)
    return losses


def _take_steps(
    trainer: Trainer,
    texts: Sequence[Encoded],
    labels: Integers,
    snapshot: Path | None,
    snapshot_seconds: float,
    on_step: Callable[[int, int], None],
) -> list[float]:
    classifier, recipe = trainer.classifier, trainer.recipe
    per_epoch = recipe.steps_per_epoch(len(texts))
    steps = recipe.epochs * per_epoch
    progress: dict[str, Any] = {"step": 0, "losses": [0.0] * recipe.epochs}
    if snapshot and (saved := restore_snapshot(snapshot, classifier, trainer.optimizer)):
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
            save_snapshot(snapshot, classifier, trainer.optimizer, progress)
            saved_at = time.monotonic()
        on_step(step + 1, steps)
    return list(progress["losses"])
