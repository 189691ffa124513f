"""Fine-tuning and inference."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification
from transformers.trainer_pt_utils import get_length_grouped_indices

from benchmarks.setting import MINILM, Setting
from benchmarks.stock import BATCH, batched_loop, check_gradients, race_trainer
from benchmarks.timing import Line, alternate
from calibrant.arrays import Floats, Integers
from calibrant.models.classifier import Classifier
from calibrant.models.inference import infer
from calibrant.models.source import fetch

# Trainer sorts this many batches at a time.
_GROUPED_BATCHES = 50


def training(setting: Setting) -> Iterator[Line]:
    steps = 3 if setting.quick else 10
    for name in ("clinc", "sst2"):
        corpus = setting.corpus(name)
        rows = corpus.train.take(np.random.default_rng(0).permutation(len(corpus.train))[: 200 * BATCH])
        ours, stock = _twins(setting.model, corpus.label_names)
        texts = ours.encode(rows.examples)
        check_gradients(ours, stock, texts[:BATCH], rows.labels[:BATCH])
        lengths = np.array([len(text.ids) for text in texts])
        grouped = get_length_grouped_indices(lengths.tolist(), BATCH, generator=torch.Generator().manual_seed(0))
        orders = {
            "Trainer, dynamic padding": np.arange(steps * BATCH),
            "Trainer, grouped by length": _spaced(np.array(grouped[: _GROUPED_BATCHES * BATCH]), steps),
        }
        for peer, order in orders.items():
            waste = lengths[order].reshape(-1, BATCH).max(1).mean() / lengths[order].mean()
            order = np.r_[order[-BATCH:], order]
            seconds = race_trainer(ours, stock, [texts[i] for i in order], rows.labels[order])
            yield Line.ratio(f"Fine-tuning, {name}", peer, *seconds, f" a step; it computes {waste:.2f}× the tokens")


def inference(setting: Setting) -> Iterator[Line]:
    ours, stock = _twins(setting.model, ("negative", "positive"))
    pool = setting.corpus("sst2").train.at_most(20_000, 0).examples
    lengths = np.array([len(text.ids) for text in ours.encode(pool)])
    # Batches as even as sorting a large set makes them, so that a small sample does not wrong the sorted peers.
    order = _spaced(np.argsort(lengths), 4 if setting.quick else 12)
    ordered, shuffle = [pool[i][0] for i in order], np.random.default_rng(0).permutation(len(order))
    shuffled = [ordered[i] for i in shuffle]
    loop = partial(batched_loop, stock, ours.tokenizer)
    width = stock.config.hidden_size
    left, right = torch.randn(1024, width), torch.randn(4 * width, width)
    loop(ordered[:BATCH])
    seconds, answers = alternate(
        2,
        lambda: _outputs(ours, shuffled),
        lambda: loop(shuffled),
        lambda: loop(ordered)[shuffle],
        lambda: [(left @ right.T).shape for _ in range(60)],
    )
    for position, peer in ((1, "batched transformers loop"), (2, "the same, sorted by length")):
        np.testing.assert_allclose(answers[0], answers[position], atol=1e-3)
        yield Line.ratio("Logits and embeddings, sst2", peer, seconds[0], seconds[position])
    weights = sum(p.numel() for p in stock.base_model.encoder.parameters() if p.ndim > 1)
    reached = 2 * weights * lengths[order].sum() / seconds[0] / 1e9
    possible = 60 * 2 * 1024 * right.numel() / seconds[3] / 1e9
    detail = f"{reached:.0f} of {possible:.0f} GFLOP/s"
    yield Line("Logits and embeddings, sst2", "bare matrix products", f"{reached / possible:.0%}", detail)
    yield _against_onnx(ordered)


def _against_onnx(ordered: list[str]) -> Line:
    import onnxruntime
    from huggingface_hub import hf_hub_download

    ours = _twins(MINILM, ("negative", "positive"))[0]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its idle threads would otherwise spin through our turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), options)

    def theirs() -> Floats:
        starts = range(0, len(ordered), BATCH)
        batches = (ours.tokenizer(ordered[i : i + BATCH], padding=True, return_tensors="np") for i in starts)
        return np.concatenate([session.run(None, dict(batch))[0][:, 0] for batch in batches])

    seconds, (mine, expected) = alternate(5, lambda: _outputs(ours, ordered)[:, 2:], theirs)
    np.testing.assert_allclose(mine, expected, atol=1e-3)
    return Line.ratio("Embeddings, sst2, MiniLM", "ONNX Runtime, sorted by length", seconds[0], seconds[1])


def _twins(model: str, labels: Sequence[str]) -> tuple[Classifier, Any]:
    ours = Classifier.pretrained(fetch(model), labels, 256, seed=0)
    stock = AutoModelForSequenceClassification.from_pretrained(fetch(model), num_labels=len(labels))
    stock.load_state_dict(ours.model.state_dict())
    return ours, stock


def _outputs(ours: Classifier, texts: Sequence[str]) -> Floats:
    chunks = infer(ours, [(text,) for text in texts])
    return np.concatenate([np.c_[chunk["logits"], chunk["embeddings"]] for chunk in chunks])


def _spaced(order: Integers, count: int) -> Integers:
    """`count` batches from the middles of equal stretches of `order`."""
    batches = order[: len(order) // BATCH * BATCH].reshape(-1, BATCH)
    return np.asarray(batches[((np.arange(count) + 0.5) * len(batches) / count).astype(int)].ravel())
