"""Fine-tuning and inference."""

import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification
from transformers.trainer_pt_utils import get_length_grouped_indices

from benchmarks.setting import MINILM, Setting
from benchmarks.stock import BATCH, batched_loop, check_gradients, race_trainer
from benchmarks.timing import Line, alternate
from calibrant._environment import sharing_cores
from calibrant.arrays import Floats, Integers
from calibrant.models.checkpoints.folders import fetch
from calibrant.models.devices import lacks_native
from calibrant.models.fast.cpu_layers import lay_out_weights
from calibrant.models.network import TransformerNetwork
from calibrant.models.recipe import Precision, Recipe
from calibrant.models.training.finetune import Trainer, fine_tune, used_tokens_only

# Trainer sorts this many batches at a time.
_GROUPED_BATCHES = 50
# It computes until its input closes, however this process ends.
_BUSY = "import select\nwhile not select.select([0], [], [], 0)[0]: sum(range(100_000))"


def training(setting: Setting) -> Iterator[Line]:
    """Ours is in the precision that `auto` takes. Trainer comes in float32, and is at its best in ours."""
    steps, fastest = 3 if setting.quick else 6, _fastest_precision()
    for name in ("clinc", "sst2"):
        corpus = setting.corpus(name)
        rows = corpus.train.take(np.random.default_rng(0).permutation(len(corpus.train)))
        ours, stock = _twins(setting.model, corpus.label_names)
        texts = ours.tokenise(rows.examples)
        check_gradients(ours, stock, texts[:BATCH], rows.labels[:BATCH])
        lengths = np.array([len(text.ids) for text in texts])
        grouped = get_length_grouped_indices(
            lengths[: _GROUPED_BATCHES * BATCH].tolist(), BATCH, _GROUPED_BATCHES, torch.Generator().manual_seed(0)
        )
        peers: dict[str, tuple[Integers, Precision]] = {
            "Trainer as it comes": (np.arange(steps * BATCH), "float32"),
            f"Trainer grouped by length, in {fastest}": (_spaced(np.array(grouped), steps), fastest),
        }
        for peer, (order, precision) in peers.items():
            waste = lengths[order].reshape(-1, BATCH).max(1).mean() / lengths[order].mean()
            order = np.r_[order[-BATCH:], order]
            # As in a whole run, our embedding table has the tokens of every training row.
            with used_tokens_only(ours, texts):
                seconds = race_trainer(ours, stock, [texts[i] for i in order], rows.labels[order], (fastest, precision))
            remark = f" a step; it computes {waste:.2f}× the tokens"
            yield Line.ratio(f"Fine-tuning in {fastest}, {name}", peer, *seconds, remark)


def inference(setting: Setting) -> Iterator[Line]:
    ours, stock = _twins(setting.model, ("negative", "positive"))
    pool = setting.corpus("sst2").train.at_most(20_000, 0).examples
    lengths = np.array([len(text.ids) for text in ours.tokenise(pool)])
    # Batches as even as sorting a large set makes them, so that a small sample does not wrong the sorted peers.
    order = _spaced(np.argsort(lengths), 4 if setting.quick else 12)
    ordered, shuffle = [pool[i][0] for i in order], np.random.default_rng(0).permutation(len(order))
    shuffled = [ordered[i] for i in shuffle]
    loop = partial(batched_loop, stock, ours.tokenizer)
    width = stock.config.hidden_size
    # Laid out as our own layers are, so that the bare product takes this CPU's faster library too.
    left, product = torch.randn(1024, width), torch.nn.Linear(width, 4 * width, bias=False)
    lay_out_weights(product, "float32")
    lay_out_weights(ours.model.base_model, "float32")
    loop(ordered[:BATCH])
    seconds, answers = alternate(
        2,
        lambda: _outputs(ours, shuffled),
        lambda: loop(shuffled),
        lambda: loop(ordered)[shuffle],
        torch.inference_mode()(lambda: [product(left).shape for _ in range(60)]),
    )
    stage = "Logits and embeddings in float32, sst2"
    for position, peer in ((1, "A batched transformers loop"), (2, "The same, sorted by length")):
        np.testing.assert_allclose(answers[0], answers[position], atol=1e-3)
        yield Line.ratio(stage, peer, seconds[0], seconds[position])
    weights = sum(p.numel() for p in stock.base_model.encoder.parameters() if p.ndim > 1)
    reached = 2 * weights * lengths[order].sum() / seconds[0] / 1e9
    possible = 60 * 2 * 1024 * product.weight.numel() / seconds[3] / 1e9
    yield Line(stage, "Bare matrix products", f"{reached / possible:.0%}", f"{reached:.0f} of {possible:.0f} GFLOP/s")
    yield _against_onnx(ordered)
    yield _in_bfloat16(setting.model, ordered)


def optimisations(setting: Setting) -> Iterator[Line]:
    """What each of our optimisations gains by itself, on CLINC150."""
    corpus, rounds = setting.corpus("clinc"), 9
    rows = corpus.train.take(np.random.default_rng(0).permutation(len(corpus.train)))
    padded, packed, trimmed = (_twins(setting.model, corpus.label_names)[0] for _ in range(3))
    padded.packed = False
    padded.model.set_attn_implementation("sdpa")
    texts, recipe = packed.tokenise(rows.examples), Recipe(2e-5, 1, precision=_fastest_precision())

    def steps(network: TransformerNetwork) -> Iterator[float]:
        trainer = Trainer(network, recipe)
        for step in range(rounds):
            batch = slice(step * BATCH, (step + 1) * BATCH)
            yield trainer.step(texts[batch], rows.labels[batch], step, rounds)

    with used_tokens_only(trimmed, texts):
        seconds, _ = alternate(rounds, *(partial(next, steps(each)) for each in (padded, packed, trimmed)))
    stage = f"A training step in {recipe.precision}"
    yield Line.ratio(f"{stage}, packed", "Padded", seconds[1], seconds[0])
    yield Line.ratio(f"{stage}, with only the used tokens' embeddings", "With all of them", seconds[2], seconds[1])
    lay_out_weights(trimmed.model.base_model, "float32")
    sample = [text for (text,) in rows.examples[: 12 * BATCH]]
    seconds, _ = alternate(5, *(partial(_outputs, each, sample) for each in (trimmed, packed)))
    yield Line.ratio("Inference in float32, through oneDNN", "Through torch's default", seconds[0], seconds[1])


def busy(setting: Setting) -> Iterator[Line]:
    """MiniLM's fine-tuning on an idle machine and beside one busy process, as a run does it and as torch comes."""
    corpus = setting.corpus("clinc")
    rows = corpus.train.at_most((3 if setting.quick else 24) * BATCH, 0)
    network = TransformerNetwork.pretrained(fetch(MINILM), corpus.label_names, 256, seed=0)
    recipe = Recipe(2e-5, 1, precision=_fastest_precision())

    def train(shares: bool, is_busy: bool) -> None:
        with _busy_process() if is_busy else nullcontext(), sharing_cores() if shares else nullcontext():
            fine_tune(network, rows.examples, rows.labels, recipe)

    fine_tune(network, rows.examples[:BATCH], rows.labels[:BATCH], recipe)
    turns = [partial(train, shares, is_busy) for is_busy in (False, True) for shares in (True, False)]
    (idle, stock_idle, beside, stock_beside), _ = alternate(1 if setting.quick else 3, *turns)
    stage, peer = "Fine-tuning beside one busy process", "With threads that always spin"
    yield Line.ratio("Fine-tuning on an idle machine", peer, idle, stock_idle)
    yield Line.ratio(stage, peer, beside, stock_beside)
    detail = f"{beside:.3g} s against {idle:.3g} s; {stock_beside / stock_idle:.2f} times if they always spin"
    yield Line(stage, "The same, idle", f"{beside / idle:.2f} times as long", detail)


@contextmanager
def _busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-S", "-c", _BUSY], stdin=subprocess.PIPE):
        yield


def _in_bfloat16(model: str, ordered: list[str]) -> Line:
    stage, peer = "Logits and embeddings in bfloat16, sst2", "A sorted bfloat16 loop"
    if _fastest_precision() != "bfloat16":
        return Line(stage, peer, "not measured", "This CPU only emulates bfloat16")
    ours, stock = _twins(model, ("negative", "positive"))
    lay_out_weights(ours.model.base_model, "bfloat16")
    # At its best the peer holds its weights in bfloat16, and converts nothing on each call.
    peers_loop = partial(batched_loop, stock.bfloat16(), ours.tokenizer, ordered)
    seconds, (mine, theirs) = alternate(3, lambda: _outputs(ours, ordered, "bfloat16"), peers_loop)
    np.testing.assert_array_less(np.linalg.norm(mine - theirs, axis=1), 0.1 * np.linalg.norm(theirs, axis=1))
    return Line.ratio(stage, peer, seconds[0], seconds[1])


def _fastest_precision() -> Precision:
    return "float32" if lacks_native("bfloat16") else "bfloat16"


def _against_onnx(ordered: list[str]) -> Line:
    import onnxruntime
    from huggingface_hub import hf_hub_download

    ours = _twins(MINILM, ("negative", "positive"))[0]
    lay_out_weights(ours.model.base_model, "float32")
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
    return Line.ratio("The same with MiniLM", "ONNX Runtime, sorted by length", seconds[0], seconds[1])


def _twins(model: str, labels: Sequence[str]) -> tuple[TransformerNetwork, Any]:
    ours = TransformerNetwork.pretrained(fetch(model), labels, 256, seed=0)
    stock = AutoModelForSequenceClassification.from_pretrained(fetch(model), num_labels=len(labels))
    stock.load_state_dict(ours.model.state_dict())
    return ours, stock


def _outputs(ours: TransformerNetwork, texts: Sequence[str], precision: Precision = "float32") -> Floats:
    ours.precision = precision
    found = ours.outputs([(text,) for text in texts])
    return np.column_stack([found["logits"], found["embeddings"]])


def _spaced(order: Integers, count: int) -> Integers:
    """`count` batches from the middles of equal stretches of `order`."""
    batches = order[: len(order) // BATCH * BATCH].reshape(-1, BATCH)
    return np.asarray(batches[((np.arange(count) + 0.5) * len(batches) / count).astype(int)].ravel())
