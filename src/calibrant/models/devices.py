"""Runs torch models alike on a CPU and a GPU: mixed precision, seeding, and batches that fit in memory."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from calibrant.models.fast.cpu_layers import cpu_capabilities
from calibrant.models.formats import Columns, Example, in_chunks
from calibrant.models.recipe import Precision
from calibrant.models.tokens import Encoded

T = TypeVar("T")

# Held while a model loads: from_pretrained patches globals and draws from the global generator.
LOADING = threading.Lock()
# On a CPU, larger batches fall out of the cache.
_TOKENS_PER_BATCH = {"cpu": 1024, "cuda": 32768}

Forward = Callable[[list[Encoded]], Mapping[str, Tensor]]


def default_device() -> str:
    """Where an export runs."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def autocast(device: torch.device, precision: Precision) -> torch.autocast:
    if precision == "float32":
        return in_float32(device)
    return torch.autocast(device.type, dtype=getattr(torch, precision))


def in_float32(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, enabled=False)


def lacks_native(precision: Precision) -> bool:
    """Whether this machine's CPU only emulates `precision`, and so is slower in it than in float32."""
    flags = {"bfloat16": ("avx512_bf16", "amx_bf16", "bf16"), "float16": ("amx_fp16", "fp16_arith")}
    return precision in flags and not any(map(cpu_capabilities().get, flags[precision]))


def seed_device(device: torch.device, seed: int) -> None:
    """torch.manual_seed would reseed the other GPUs too, in the middle of their own steps."""
    if device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)


def fit_in_memory(work: Callable[[int], T], size: int) -> tuple[T, int]:
    """Calls `work(size)`, halving the size while the device runs out of memory. Returns the size that fit."""
    while True:
        try:
            return work(size), size
        except torch.OutOfMemoryError:
            if size == 1:
                raise
        # Outside the handler, whose traceback keeps the failed tensors alive.
        torch.cuda.empty_cache()
        size = (size + 1) // 2


def in_batches(
    examples: Sequence[Example],
    encode: Callable[[list[Example]], list[Encoded]],
    forward: Forward,
    device: torch.device,
    on_rows: Callable[[int], None],
    describe: Callable[[list[Example], list[Encoded]], Columns] = lambda examples, texts: {},
) -> Iterator[Columns]:
    """Runs a torch model over `examples`, in batches of like length that fit the device, and yields chunks of rows.

    `forward` gives the model's columns for one batch, and `describe` any that come from the tokens alone.
    """
    budget = _TOKENS_PER_BATCH[device.type]

    def run(distinct: list[Example]) -> Columns:
        nonlocal budget
        texts = encode(distinct)
        columns, budget = fit_in_memory(partial(_run, forward, texts, on_rows), budget)
        return columns | describe(distinct, texts)

    return in_chunks(examples, run, on_rows)


@torch.inference_mode()
def _run(forward: Forward, texts: list[Encoded], on_rows: Callable[[int], None], budget: int) -> Columns:
    order = np.argsort([len(text.ids) for text in texts], kind="stable")
    results = []
    for batch in _batches([texts[i] for i in order], budget):
        results.append({name: values.float().cpu().numpy() for name, values in forward(batch).items()})
        on_rows(len(batch))
    return {name: np.concatenate([result[name] for result in results])[np.argsort(order)] for name in results[0]}


def _batches(texts: list[Encoded], budget: int) -> Iterator[list[Encoded]]:
    batch: list[Encoded] = []
    for text in texts:
        if batch and (len(batch) + 1) * len(text.ids) > budget:
            yield batch
            batch = []
        batch.append(text)
    yield batch
