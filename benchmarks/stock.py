"""The usual stack, and checks that ours gives its answers. It needs only torch, transformers and numpy."""

import tempfile
import time
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
import transformers

from calibrant.arrays import Floats, Integers
from calibrant.models.devices import autocast
from calibrant.models.network import TransformerNetwork
from calibrant.models.recipe import Precision, Recipe
from calibrant.models.tokens import Tokens
from calibrant.models.training.finetune import Trainer

BATCH = 32


def padded(tokenizer: Any, texts: Sequence[Tokens], device: torch.device) -> Any:
    return tokenizer.pad({"input_ids": [text.ids.tolist() for text in texts]}, return_tensors="pt").to(device)


def check_gradients(ours: TransformerNetwork, stock: Any, texts: Sequence[Tokens], labels: Integers) -> None:
    """Gives `stock` our weights, then compares one batch's loss and gradients with dropout off."""
    stock.load_state_dict(ours.model.state_dict())
    loss = Trainer(ours.eval(), Recipe(0.0, 1)).gradients(texts, labels, len(texts), seed=0)
    truth = torch.as_tensor(labels, device=stock.device)
    expected = stock.eval()(**padded(ours.tokenizer, texts, stock.device), labels=truth).loss
    expected.backward()
    torch.testing.assert_close(loss, expected.item(), atol=1e-4, rtol=1e-4)
    for mine, theirs in zip(ours.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(mine.grad, theirs.grad, atol=1e-4, rtol=1e-2, check_device=False)
    ours.zero_grad()
    stock.zero_grad()


def race_trainer(
    ours: TransformerNetwork,
    stock: Any,
    texts: Sequence[Tokens],
    labels: Integers,
    precisions: tuple[Precision, Precision],
) -> tuple[float, float]:
    """Seconds a step, ours and Trainer's, each in its precision, taking turns on the same batches.

    The first batch only warms up.
    """
    trainer, steps = Trainer(ours, Recipe(2e-5, 1, precision=precisions[0])), len(texts) // BATCH
    marks: list[tuple[float, float]] = []

    def take_turn(step: int) -> None:
        handed_over, rows = _now(), slice(step * BATCH, (step + 1) * BATCH)
        trainer.step(texts[rows], labels[rows], step, steps)
        marks.append((handed_over, _now()))

    train = _trainer if transformers.utils.is_accelerate_available() else _trainers_loop
    # A model keeps the precision of the first Trainer that it met.
    stock, computed_in = deepcopy(stock), set()
    layer = next(module for module in stock.modules() if isinstance(module, torch.nn.Linear))
    layer.register_forward_hook(lambda _layer, _inputs, output: computed_in.add(output.dtype))
    train(stock, ours.tokenizer, texts, labels, precisions[1], take_turn)
    if computed_in != {getattr(torch, precisions[1])}:
        raise AssertionError(f"Trainer was asked for {precisions[1]}, and computed in {computed_in}")
    begun, ended = np.array(marks).T
    return float((ended - begun)[1:].mean()), float((begun[1:] - ended[:-1]).mean())


@torch.inference_mode()
def batched_loop(stock: Any, tokenizer: Any, texts: Sequence[str], precision: Precision = "float32") -> Floats:
    """Logits and [CLS] states side by side."""
    found = []
    for start in range(0, len(texts), BATCH):
        batch = tokenizer(list(texts[start : start + BATCH]), padding=True, return_tensors="pt").to(stock.device)
        with autocast(stock.device, precision):
            output = stock.eval()(**batch, output_hidden_states=True)
        found.append(torch.cat([output.logits, output.hidden_states[-1][:, 0]], 1).float().cpu().numpy())
    return np.concatenate(found)


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def _trainer(
    model: Any,
    tokenizer: Any,
    texts: Sequence[Tokens],
    labels: Integers,
    precision: Precision,
    after: Callable[[int], None],
) -> None:
    class Turns(transformers.TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, arguments: Any, state: Any, control: Any, **_: Any) -> None:
            after(state.global_step - 1)

    rows = [{"input_ids": text.ids.tolist(), "label": int(label)} for text, label in zip(texts, labels, strict=True)]
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder, per_device_train_batch_size=BATCH, num_train_epochs=1, learning_rate=2e-5, weight_decay=0.01,
            train_sampling_strategy="sequential", save_strategy="no", logging_strategy="no", report_to=[],
            disable_tqdm=True, bf16=precision == "bfloat16", fp16=precision == "float16",
            use_cpu=model.device.type == "cpu",
        )  # fmt: skip
        # Trainer would use every GPU, each with a batch of its own, where our side has one. No option says otherwise.
        arguments._n_gpu = min(arguments.n_gpu, 1)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(Turns())
        trainer.train()


def _trainers_loop(
    model: Any,
    tokenizer: Any,
    texts: Sequence[Tokens],
    labels: Integers,
    precision: Precision,
    after: Callable[[int], None],
) -> None:
    """Trainer's arithmetic without its bookkeeping, for an image that lacks accelerate."""
    optimizer = torch.optim.AdamW(model.train().parameters(), 2e-5, fused=True)
    scaler = torch.amp.GradScaler(model.device.type, enabled=precision == "float16")
    for step in range(len(texts) // BATCH):
        rows = slice(step * BATCH, (step + 1) * BATCH)
        truth = torch.as_tensor(labels[rows], device=model.device)
        with autocast(model.device, precision):
            loss = model(**padded(tokenizer, texts[rows], model.device), labels=truth).loss
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        after(step)
