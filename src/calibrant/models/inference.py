"""Logits and embeddings for many texts."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch

from calibrant.arrays import Floats
from calibrant.models.classifier import Classifier
from calibrant.models.devices import autocast, fit_in_memory
from calibrant.models.recipe import Precision
from calibrant.models.tokens import Encoded

_ROWS_PER_CHUNK = 8192
# On a CPU, larger batches fall out of the cache.
_TOKENS_PER_BATCH = {"cpu": 1024, "cuda": 32768}


def infer(
    classifier: Classifier,
    examples: Sequence[tuple[str, ...]],
    precision: Precision = "float32",
    on_rows: Callable[[int], None] = lambda rows: None,
) -> Iterator[dict[str, Floats]]:
    """Yields the outputs of consecutive chunks of rows, so that memory does not grow with the rows."""
    classifier.eval()
    budget = _TOKENS_PER_BATCH[classifier.device.type]
    for start in range(0, len(examples), _ROWS_PER_CHUNK):
        chunk = examples[start : start + _ROWS_PER_CHUNK]
        distinct = {example: i for i, example in enumerate(dict.fromkeys(chunk))}
        texts = classifier.encode(list(distinct))
        outputs, budget = fit_in_memory(partial(_run, classifier, texts, precision, on_rows), budget)
        on_rows(len(chunk) - len(texts))
        words = [max(sum(len(side.split()) for side in example), 1) for example in distinct]
        outputs["tokens_per_word"] = _tokens_per_word(classifier, texts, words)
        rows = [distinct[example] for example in chunk]
        yield {name: values[rows] for name, values in outputs.items()}


@torch.inference_mode()
def _run(
    classifier: Classifier, texts: list[Encoded], precision: Precision, on_rows: Callable[[int], None], budget: int
) -> dict[str, Floats]:
    order = np.argsort([len(text.ids) for text in texts], kind="stable")
    results = []
    for batch in _batches([texts[i] for i in order], budget):
        with autocast(classifier.device, precision):
            results.append([values.float().cpu().numpy() for values in classifier(batch)])
        on_rows(len(batch))
    logits, first, mean = (np.concatenate(part)[np.argsort(order)] for part in zip(*results, strict=True))
    return {"logits": logits, "embeddings": first, "mean_embeddings": mean}


def _batches(texts: list[Encoded], budget: int) -> Iterator[list[Encoded]]:
    batch: list[Encoded] = []
    for text in texts:
        if batch and (len(batch) + 1) * len(text.ids) > budget:
            yield batch
            batch = []
        batch.append(text)
    yield batch


def _tokens_per_word(classifier: Classifier, texts: list[Encoded], words: list[int]) -> Floats:
    """How finely the tokenizer had to cut what the model saw: typos fall into many pieces."""
    special = np.array(classifier.tokenizer.all_special_ids)
    special = special[special != classifier.tokenizer.unk_token_id]
    ratios = []
    for text, count in zip(texts, words, strict=True):
        ids = text.ids[~np.isin(text.ids, special)]
        if len(text.ids) >= classifier.max_length:
            count = max(len(classifier.tokenizer.decode(ids.tolist()).split()), 1)
        ratios.append(max(len(ids), 1) / count)
    return np.array(ratios, np.float32)
