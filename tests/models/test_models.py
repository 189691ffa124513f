from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import INTENTS, easy_rows
from transformers import AutoConfig, AutoModelForSequenceClassification

from calibrant.data import DATASETS, Reader
from calibrant.errors import InputError
from calibrant.models.fast import packing
from calibrant.models.formats import ModelRecord
from calibrant.models.network import TransformerNetwork
from calibrant.models.recipe import Recipe, SngpSettings, default_epochs, default_learning_rate
from calibrant.models.training.finetune import Trainer, fine_tune

CORPUS = DATASETS.get("travel")(Reader(None))
TRAIN = CORPUS.train
RECIPE = Recipe(learning_rate=0.01, epochs=2, max_length=32)
SHAPE = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 16,
    "initializer_range": 0.3,
}
FAMILIES = {
    "bert": ("bert", {}),
    "roberta": ("roberta", {"type_vocab_size": 1}),
    "xlm-roberta": ("xlm-roberta", {"type_vocab_size": 1}),
    "camembert": ("camembert", {"type_vocab_size": 1}),
    "electra": ("electra", {}),
    "distilbert": ("distilbert", {"hidden_dim": 16}),
    "modernbert": ("modernbert", {"local_attention": 8}),
    "modernbert-mean": ("modernbert", {"local_attention": 8, "classifier_pooling": "mean"}),
    "mpnet": ("mpnet", {}),
}


def built(family, tokenizer):
    kind, options = FAMILIES[family]
    config = AutoConfig.for_model(
        kind, vocab_size=len(tokenizer), pad_token_id=0, num_labels=15, max_position_embeddings=50, **SHAPE, **options
    )
    torch.manual_seed(0)
    return AutoModelForSequenceClassification.from_config(config).eval()


def fresh(model, **options):
    return TransformerNetwork.pretrained(model, CORPUS.label_names, 32, seed=0, **options)


def loaded(folder):
    return TransformerNetwork.load(folder, ModelRecord("", 32, embedding="head"))


def outputs(network, examples, name="logits"):
    return network.outputs(examples)[name]


@pytest.mark.parametrize("is_tight", [True, False], ids=["packed", "padded, as on a GPU"])
@pytest.mark.parametrize("family", FAMILIES)
def test_outputs_and_gradients_match_the_stock_padded_model(family, is_tight, tokenizer, monkeypatch):
    monkeypatch.setattr(packing, "packing_pays", lambda *_: is_tight)
    pairs = [(a, b) for (a,), (b,) in zip(TRAIN.examples[:9], TRAIN.examples[100:109], strict=True)]
    stock, network = built(family, tokenizer), TransformerNetwork(built(family, tokenizer), tokenizer, 40)
    assert network.packed == (family != "mpnet")
    batch = tokenizer(
        *map(list, zip(*pairs, strict=True)), padding=True, truncation=True, max_length=40, return_tensors="pt"
    )
    if family not in ("bert", "electra"):
        del batch["token_type_ids"]
    expected, found = stock(**batch, output_hidden_states=True), network(network.tokenise(pairs))
    states, mask = expected.hidden_states[-1], batch["attention_mask"][..., None]
    state = (states * mask).sum(1) / mask.sum(1) if family == "modernbert-mean" else states[:, 0]
    torch.testing.assert_close(found["logits"], expected.logits, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(found["embeddings"], state, atol=1e-4, rtol=1e-4)
    for logits in (found["logits"], expected.logits):
        logits.square().mean().backward()
    for ours, theirs in zip(network.parameters(), stock.parameters(), strict=True):
        if theirs.grad is not None:
            torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("family", ["roberta", "distilbert", "modernbert", "mpnet"])
def test_other_families_train_and_reload(family, tokenizer, tmp_path):
    built(family, tokenizer).base_model.save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    network = fresh(tmp_path / "base")
    losses = fine_tune(network, TRAIN.examples[::4], TRAIN.labels[::4], RECIPE)
    network.save(tmp_path / "tuned")
    assert losses[1] < losses[0]
    reloaded = loaded(tmp_path / "tuned")
    np.testing.assert_array_equal(outputs(reloaded, TRAIN.examples[:20]), outputs(network, TRAIN.examples[:20]))


def test_a_model_that_packs_wrongly_is_padded(tokenizer, monkeypatch):
    monkeypatch.setattr("calibrant.models.network.first_position", lambda *_: 3)
    network = TransformerNetwork(built("bert", tokenizer), tokenizer, 32)
    assert not network.packed
    assert outputs(network, TRAIN.examples[:5]).shape == (5, 15)


def test_a_model_whose_texts_would_see_each_other_is_padded(tokenizer, monkeypatch):
    monkeypatch.setattr(packing.Pack, "mask", lambda pack, window: None)
    assert not TransformerNetwork(built("bert", tokenizer), tokenizer, 32).packed


@pytest.mark.parametrize("family", ["bert", "mpnet"])
def test_logits_keep_32_bits_in_mixed_precision(family, tokenizer):
    network = TransformerNetwork(built(family, tokenizer), tokenizer, 32)
    full, network.precision = outputs(network, TRAIN.examples[:20]), "bfloat16"
    mixed = outputs(network, TRAIN.examples[:20])
    assert 0 < np.abs(full - mixed).max() < 0.2
    assert (torch.tensor(mixed).bfloat16().float().numpy() != mixed).mean() > 0.9


def test_no_layer_sees_padding(tiny_model):
    network, seen = fresh(tiny_model), []
    network.model.bert.encoder.layer[0].intermediate.register_forward_hook(
        lambda _, x, y: seen.append(y.shape[:2].numel())
    )
    outputs(network, TRAIN.examples[:50])
    assert sum(seen) == sum(len(text.ids) for text in network.tokenise(TRAIN.examples[:50]))


def test_inference_keeps_the_order_across_chunks_and_repeats(tiny_model):
    network, distinct = fresh(tiny_model), [*TRAIN.examples[:10], ("",), ("word " * 500,)]
    alone = np.concatenate([outputs(network, [example], "embeddings") for example in distinct])
    rows = np.random.default_rng(0).integers(len(distinct), size=10_000)
    chunks = list(network.chunks([distinct[row] for row in rows], lambda done: None))
    assert len(chunks) > 1
    np.testing.assert_allclose(np.concatenate([chunk["embeddings"] for chunk in chunks]), alone[rows], atol=1e-5)


def test_a_checkpoint_without_a_head_is_not_used_as_it_is(tiny_model):
    with pytest.raises(InputError, match="would be random"):
        loaded(tiny_model)


@pytest.mark.parametrize("sngp", [None, SngpSettings(random_features=64)])
def test_resuming_gives_the_same_weights(sngp, tiny_model, tmp_path):
    def train(**options):
        network = fresh(tiny_model, sngp=sngp)
        return fine_tune(network, TRAIN.examples[::4], TRAIN.labels[::4], RECIPE, **options), network.state_dict()

    def stop(done, total):
        if done == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(snapshot=tmp_path / "state", snapshot_seconds=0, on_step=stop)
    steps = []
    resumed = train(snapshot=tmp_path / "state", on_step=lambda done, total: steps.append(done))
    assert steps[0] == 4
    torch.testing.assert_close(resumed, train(), atol=0, rtol=0)
    (tmp_path / "state").write_bytes((tmp_path / "state").read_bytes()[:5000])
    torch.testing.assert_close(resumed, train(snapshot=tmp_path / "state"), atol=0, rtol=0)


def test_running_out_of_memory_keeps_the_effective_batch(tiny_model):
    def one_step(room):
        network = fresh(tiny_model)
        for module in network.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0

        def limit(_, arguments, options):
            if len(options["pack"].lengths) > room:
                raise torch.OutOfMemoryError

        network.model.base_model.register_forward_pre_hook(limit, with_kwargs=True)
        trainer = Trainer(network, RECIPE)
        loss = trainer.step(network.tokenise(TRAIN.examples[::16]), TRAIN.labels[::16], 0, 10)
        return trainer.micro_batch, loss, [parameter.grad for parameter in network.parameters()]

    whole, pieces = one_step(32), one_step(5)
    assert (whole[0], pieces[0]) == (32, 4)
    torch.testing.assert_close(pieces[1:], whole[1:], atol=1e-6, rtol=1e-4)
    with pytest.raises(torch.OutOfMemoryError):
        one_step(0)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_follows_full_precision(precision, tiny_model):
    full, mixed = (
        fine_tune(fresh(tiny_model), TRAIN.examples[::4], TRAIN.labels[::4], replace(RECIPE, precision=p))
        for p in ("float32", precision)
    )
    assert mixed != full and mixed == pytest.approx(full, rel=0.05)


def test_sngp_bounds_its_norm_and_doubts_what_is_far(tiny_model, tmp_path):
    network = fresh(tiny_model, sngp=SngpSettings(spectral_bound=1.0))
    texts, names = zip(*easy_rows(200, outside=0, wrong=0), strict=True)
    examples, labels = [(text,) for text in texts], np.array([INTENTS.index(name) for name in names])
    fine_tune(network, examples, labels, replace(RECIPE, epochs=8, learning_rate=0.003))
    network.save(tmp_path)
    reloaded = loaded(tmp_path)
    head = reloaded.sngp
    assert (outputs(reloaded, examples).argmax(1) == labels).mean() > 0.9
    assert 0.99 < torch.linalg.matrix_norm(head.dense.weight, 2) <= 1.0001
    states = torch.as_tensor(outputs(reloaded, examples, "embeddings"))
    away = torch.randn(states.shape, generator=torch.Generator().manual_seed(0))
    variances = [head.variance(head.features(states + step * away)).mean().item() for step in (0, 0.5, 1, 3)]
    assert variances == sorted(variances) and variances[-1] > 3 * variances[0]


def test_sngp_is_bounded_while_it_trains(tiny_model):
    head, states = fresh(tiny_model, sngp=SngpSettings()).sngp.train(), torch.eye(32)
    head.dropout.p, weight = 0, head.dense.weight.data
    weight *= 100
    for _ in range(100):
        head.power_iteration()
    in_training = head.features(states)
    weight *= 6 / torch.linalg.matrix_norm(weight, 2)
    torch.testing.assert_close(in_training, head.eval().features(states), atol=0.02, rtol=0)


def test_defaults_and_schedules():
    assert [default_learning_rate(width) for width in (128, 384, 768)] == [5e-4, 2e-4, 5e-5]
    assert [default_epochs(rows, 32) for rows in (10, 960, 15000)] == [20, 10, 3]
    recipe = Recipe(1.0, 1, warmup=0.2)
    assert [recipe.rate_at(step, 10) for step in (0, 1, 2, 9)] == [0.5, 1, 1, 0.125]
    assert replace(recipe, schedule="constant").rate_at(9, 10) == 1
