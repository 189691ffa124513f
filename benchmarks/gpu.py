"""Checks the GPU path against the CPU's, and times it. From a checkout, with only torch, transformers and numpy:

    PYTHONPATH=src python -m benchmarks.gpu

Nothing is downloaded: BERT-base is built from its configuration, and reads the demo's messages.
"""

import argparse
import copy
import importlib.util
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.stock import BATCH, batched_loop, check_gradients, race_trainer
from benchmarks.timing import Line, alternate
from calibrant.arrays import Floats
from calibrant.models.network import TransformerNetwork
from calibrant.models.recipe import Precision
from calibrant.torch_search import torch_search

_MESSAGES = Path(__file__).parents[1] / "src/calibrant/data/travel/messages.tsv"
_TOY = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}


def encoder(device: str, toy: bool) -> Iterator[Line]:
    header, *lines = (line.split("\t") for line in _MESSAGES.read_text("utf-8").splitlines())
    generator = np.random.default_rng(0)
    texts = [lines[i][header.index("text")] for i in generator.permutation(len(lines))[: (4 if toy else 38) * BATCH]]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *re.findall(r"\w+|\S", " ".join(texts).lower())]
    tokenizer = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(dict.fromkeys(words))})
    config = transformers.BertConfig(num_labels=15, **(_TOY if toy else {}))
    torch.manual_seed(0)
    stock: Any = transformers.BertForSequenceClassification(config)
    ours = TransformerNetwork(copy.deepcopy(stock), tokenizer, 256).to(device)
    examples = [(text,) for text in texts]
    encoded, labels = ours.tokenise(examples), generator.integers(15, size=len(texts))

    def outputs(rows: int, precision: Precision) -> Floats:
        ours.precision = precision
        found = ours.outputs(examples[:rows])
        return np.column_stack([found["logits"], found["embeddings"]])

    check_gradients(ours, stock, encoded[:BATCH], labels[:BATCH])
    yield Line("Loss and gradients, float32", "the padded model on the CPU", "equal", "")
    expected = batched_loop(stock, tokenizer, texts[: 4 * BATCH])
    limits: dict[Precision, float] = {"float32": 1e-3, "bfloat16": 0.25}
    for precision, limit in limits.items():
        found = outputs(len(expected), precision)
        np.testing.assert_allclose(found, expected, atol=limit)
        gap = f"within {np.abs(found - expected).max():.1e}"
        yield Line(f"Logits and embeddings, {precision}", "the padded model on the CPU", gap, "")

    stock.to(device)
    seconds, _ = alternate(
        5, lambda: outputs(len(texts), "bfloat16"), lambda: batched_loop(stock, tokenizer, texts, "bfloat16")
    )
    yield Line.ratio("Logits and embeddings, bfloat16", "batched transformers loop", seconds[0], seconds[1])
    peer = "Trainer" if transformers.utils.is_accelerate_available() else "Trainer's loop (accelerate is missing)"
    per_step = race_trainer(ours, stock, encoded, labels, ("bfloat16", "bfloat16"))
    yield Line.ratio("Fine-tuning, bfloat16", peer, *per_step, " a step")


def distances(device: str, toy: bool) -> Iterator[Line]:
    vectors = np.random.default_rng(0).standard_normal((3000 if toy else 101_000, 768), np.float32)
    queries, reference = vectors[:1000], vectors[1000:]
    here, on_cpu = torch_search(reference, device), torch_search(reference, "cpu")
    seconds, answers = alternate(3, lambda: here(queries, 10), lambda: on_cpu(queries, 10))
    found, expected = (np.linalg.norm(reference[rows[:, -1]] - queries, axis=1) for _, rows in answers)
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    yield Line.ratio(f"Exact distances, {len(reference):,} × 768", "the same on the CPU", seconds[0], seconds[1])
    if importlib.util.find_spec("sklearn"):
        yield _against_approximate(here, queries, reference)


def _against_approximate(exact: Callable[[Floats, int], object], queries: Floats, reference: Floats) -> Line:
    """Above `exact_up_to` rows, k-NN searches clusters on the CPU even beside a GPU. This shows what that costs."""
    from calibrant.distances import NearestNeighbours

    approximate = NearestNeighbours(normalize=False, exact_up_to=0).fit(reference, np.zeros(len(reference), int))
    seconds, _ = alternate(3, lambda: exact(queries, 10), lambda: approximate.neighbours(queries, 10))
    return Line.ratio(
        f"Exact search, {len(reference):,} × 768", "approximate search on the CPU", seconds[0], seconds[1]
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu")
    parser.add_argument("--rehearse", action="store_true", help="try this script with a toy model on the CPU")
    toy = parser.parse_args().rehearse
    if not toy and not torch.cuda.is_available():
        sys.exit("torch sees no CUDA device; run this on a GPU machine, or try it with --rehearse")
    device = "cpu" if toy else "cuda:0"
    print("A rehearsal on the CPU" if toy else torch.cuda.get_device_name(), f"with torch {torch.__version__}")
    for line in (*encoder(device, toy), *distances(device, toy)):
        print(line)


if __name__ == "__main__":
    main()
