"""Runs a model over many texts: each distinct text once, in batches of like length that fit the device."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from calibrant.models.devices import fit_in_memory
from calibrant.models.kinds import Columns, Example, in_chunks
from calibrant.models.tokens import Encoded

# On a CPU, larger batches fall out of the cache.
_TOKENS_PER_BATCH = {"cpu": 1024, "cuda": 32768}

Forward = Callable[[list[Encoded]], Mapping[str, Tensor]]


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
