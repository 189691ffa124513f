"""Checks the GPU path against the CPU's, and times it. From a checkout, with only torch, transformers and numpy:

    PYTHONPATH=src python -m benchmarks.gpu

Nothing is downloaded: BERT-base is built from its configuration, and reads the demo's messages.
"""

import argparse
import copy
import importlib.util
import re
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers

from benchmarks.stock import BATCH, batched_loop, check_gradients, race_trainer
from benchmarks.timing import Line, alternate
from calibrant.arrays import Floats, Integers
from calibrant.models.devices import lacks_native, local_devices, without_cudnn_attention
from calibrant.models.fast import packing
from calibrant.models.network import TransformerNetwork
from calibrant.models.recipe import Precision, Recipe
from calibrant.models.tokens import Tokens
from calibrant.models.training.finetune import Trainer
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

    for form, is_tight in (("packed", True), ("padded", False)):
        with patch.object(packing, "packing_pays", return_value=is_tight):
            check_gradients(ours, stock, encoded[:BATCH], labels[:BATCH])
        yield Line(f"Loss and gradients, float32, {form}", "the padded model on the CPU", "equal", "")
    # A card from before Ampere is timed in float16, as a run would use it.
    half: Precision = "float16" if not toy and lacks_native("bfloat16", device) else "bfloat16"
    expected = batched_loop(stock, tokenizer, texts[: 4 * BATCH])
    limits: dict[Precision, float] = {"float32": 1e-3, half: 0.25}
    for precision, limit in limits.items():
        found = outputs(len(expected), precision)
        np.testing.assert_allclose(found, expected, atol=limit)
        gap = f"within {np.abs(found - expected).max():.1e}"
        yield Line(f"Logits and embeddings, {precision}", "the padded model on the CPU", gap, "")

    stock.to(device)
    seconds, _ = alternate(5, lambda: outputs(len(texts), half), lambda: batched_loop(stock, tokenizer, texts, half))
    yield Line.ratio(f"Logits and embeddings, {half}", "batched transformers loop", seconds[0], seconds[1])
    peer = "Trainer" if transformers.utils.is_accelerate_available() else "Trainer's loop (accelerate is missing)"
    per_step = race_trainer(ours, stock, encoded, labels, (half, half))
    yield Line.ratio(f"Fine-tuning, {half}", peer, *per_step, " a step")
    for size in (BATCH,) if toy else (BATCH, 8 * BATCH, 32 * BATCH):
        yield _packed_against_padded(Trainer(ours, Recipe(2e-5, 1, precision=half)), encoded[:size], labels[:size])


def _packed_against_padded(trainer: Trainer, texts: list[Tokens], labels: Integers) -> Line:
    """Where the two cross is what `packing_pays` estimates."""

    def gradients(is_tight: bool) -> float:
        with patch.object(packing, "packing_pays", return_value=is_tight):
            return trainer.gradients(texts, labels, len(texts), seed=0)

    (packed, padded), _ = alternate(5, partial(gradients, True), partial(gradients, False))
    lengths = np.array([len(text.ids) for text in texts])
    chosen = "packs" if packing.packing_pays(lengths, trainer.network.device) else "pads"
    remark = f"; {(lengths.max() - lengths).sum():,} tokens of padding, and a run {chosen}"
    return Line.ratio(f"Gradients of {len(texts)} texts, packed", "padded", packed, padded, remark)


def distances(device: str, toy: bool) -> Iterator[Line]:
    vectors = np.random.default_rng(0).standard_normal((3000 if toy else 101_000, 768), np.float32)
    queries, reference = vectors[:1000], vectors[1000:]
    here, on_cpu = torch_search(reference, device), torch_search(reference, "cpu")
    seconds, answers = alternate(3, lambda: here(queries, 10), lambda: on_cpu(queries, 10))
    found, expected = (np.linalg.norm(reference[rows[:, -1]] - queries, axis=1) for _, rows in answers)
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    yield Line.ratio(f"Exact distances, {len(reference):,} × 768", "the same on the CPU", seconds[0], seconds[1])
    if importlib.util.find_spec("sklearn"):
        yield from _as_in_a_run(device, queries, reference)


def _as_in_a_run(device: str, queries: Floats, reference: Floats) -> Iterator[Line]:
    """Through faiss-gpu if it is there. Above `exact_up_to` rows, a run searches clusters on the CPU instead."""
    from calibrant.distances import NearestNeighbours

    exact, on_cpu, approximate = (
        NearestNeighbours(exact_up_to=most).fit(reference) for most in (len(reference), len(reference), 0)
    )
    exact.device = device
    rivals = (partial(index.measure_with_rows, queries, 3) for index in (exact, on_cpu, approximate))
    seconds, (found, expected, _) = alternate(3, *rivals)
    np.testing.assert_equal(found, expected)
    stage = f"A run's exact search, {len(reference):,} × 768"
    yield Line.ratio(stage, "the same on the CPU", seconds[0], seconds[1])
    yield Line.ratio(stage, "approximate search on the CPU", seconds[0], seconds[2])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu")
    parser.add_argument("--rehearse", action="store_true", help="try this script with a toy model on the CPU")
    toy = parser.parse_args().rehearse
    device = "cpu" if toy else local_devices()[0]
    if not toy and device == "cpu":
        sys.exit("torch can compute on no CUDA device; run this on a GPU machine, or try it with --rehearse")
    if not toy and device != "cuda:0":
        sys.exit(f"Trainer takes the first GPU, which cannot be used; set CUDA_VISIBLE_DEVICES to leave only {device}")
    print("A rehearsal on the CPU" if toy else torch.cuda.get_device_name(), f"with torch {torch.__version__}")
    # The peers gain from it too. Each line is printed at once, so that a later failure loses nothing.
    with without_cudnn_attention():
        for stage in (encoder, distances):
            for line in stage(device, toy):
                print(line, flush=True)


if __name__ == "__main__":
    main()
