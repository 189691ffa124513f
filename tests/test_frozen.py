"""Frozen sentence encoders, the heads that calibrant fits on them, and SetFit."""

import json
import shutil
import sys
import types

import joblib
import numpy as np
import pytest
import torch
from checkpoints import LABELS, as_setfit, edit, store_in, suite
from helpers import plan_of, record_run, run_steps, sql
from safetensors.torch import load_file
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC
from transformers import AutoModel, AutoTokenizer

import calibrant
from calibrant.errors import InputError
from calibrant.models.kinds import ENCODER, KINDS, open_model
from calibrant.models.linear import fit_head
from calibrant.models.sentences import SentenceEncoder
from calibrant.models.source import fingerprint
from calibrant.suites.options import suite_from_options

TEXTS = ["hi", "Where do I find my bag", "book a flight to paris " * 5]
POOLED = {
    "cls_token": lambda states: states[0],
    "max_tokens": lambda states: states.amax(0),
    "mean_tokens": lambda states: states.mean(0),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / len(states) ** 0.5,
    "weightedmean_tokens": lambda states: (w := torch.arange(1.0, len(states) + 1)) @ states / w.sum(),
    "lasttoken": lambda states: states[-1],
}


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def list_modules(folder, *names):
    paths = ["", *(f"{i}_{name}" for i, name in enumerate(names, 1))]
    kinds = [f"sentence_transformers.models.{name}" for name in ("Transformer", *names)]
    write(folder / "modules.json", [{"path": path, "type": kind} for path, kind in zip(paths, kinds, strict=True)])


@pytest.fixture
def folder(tiny_model, tmp_path):
    """Laid out as sentence-transformers does it."""
    folder = shutil.copytree(tiny_model, tmp_path / "encoder")
    list_modules(folder, "Pooling")
    write(folder / "1_Pooling/config.json", {"pooling_mode_mean_tokens": True})
    return folder


@torch.no_grad()
def states_alone(folder, texts, max_length=64):
    model, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    return [
        model(**tokenizer(text, truncation=True, max_length=max_length, return_tensors="pt"))[0][0] for text in texts
    ]


def test_every_pooling_is_that_of_each_text_alone(folder, tiny_model):
    write(folder / "1_Pooling/config.json", {f"pooling_mode_{name}": True for name in POOLED})
    states = states_alone(folder, TEXTS)
    expected = [torch.cat([pool(each) for pool in POOLED.values()]) for each in states]
    np.testing.assert_allclose(SentenceEncoder(folder).embed(TEXTS), np.stack(expected), atol=1e-5)
    np.testing.assert_allclose(SentenceEncoder(tiny_model).embed(TEXTS), [s.mean(0) for s in states], atol=1e-5)


def with_dense(folder):
    layer = torch.nn.Linear(32, 8).requires_grad_(False)
    list_modules(folder, "Pooling", "Dense", "Normalize")
    settings = {"in_features": 32, "out_features": 8, "activation_function": "torch.nn.modules.activation.Tanh"}
    write(folder / "2_Dense/config.json", settings)
    torch.save(layer.state_dict(prefix="linear."), folder / "2_Dense/pytorch_model.bin")
    return layer


def test_an_encoders_own_settings_are_honoured_and_fingerprinted(folder, tiny_model):
    lowered = [f"flight: {text}".lower() for text in TEXTS]
    before, layer = ENCODER.fingerprint(folder), with_dense(folder)
    write(folder / "1_Pooling/config.json", {"pooling_mode": "mean", "include_prompt": False})
    write(folder / "config_sentence_transformers.json", {"prompts": {"q": "flight: "}, "default_prompt_name": "q"})
    write(folder / "sentence_bert_config.json", {"max_seq_length": 12, "do_lower_case": False})
    # [CLS], "flight" and ":" are not pooled.
    means = torch.stack([states[3:].mean(0) for states in states_alone(folder, lowered, 12)])
    expected = torch.nn.functional.normalize(layer(means).tanh())
    np.testing.assert_allclose(SentenceEncoder(folder).embed(TEXTS), expected, atol=1e-5)
    assert ENCODER.fingerprint(folder) != before and fingerprint(folder) == fingerprint(tiny_model)

    edit(folder / "tokenizer_config.json", do_lower_case=False)
    assert not np.allclose(SentenceEncoder(folder).embed(TEXTS), expected, atol=1e-3)
    edit(folder / "sentence_bert_config.json", do_lower_case=True)
    np.testing.assert_allclose(SentenceEncoder(folder).embed(TEXTS), expected, atol=1e-5)


def test_an_encoder_of_unknown_parts_is_refused(folder, tmp_path):
    list_modules(folder, "Pooling", "LSTM")
    with pytest.raises(InputError, match="LSTM"):
        plan_of(suite(tmp_path, folder, finetune="head"))


def blobs(rows, spread):
    labels = np.arange(rows) % 3
    return (np.eye(3, 20)[labels] + 5 + np.random.default_rng(0).normal(0, spread, (rows, 20))).astype("f4"), labels


def test_the_head_is_a_logistic_regression_that_is_penalised_more_for_noisier_rows():
    (embeddings, labels), clean = blobs(90, 3.0), blobs(90, 0.1)
    head, penalty = fit_head(embeddings, labels, 3)
    centred = embeddings - embeddings.mean(0)
    features = np.c_[centred / np.sqrt(np.square(centred).sum(1).mean()), np.ones(90)]
    stock = LogisticRegression(C=1 / penalty, fit_intercept=False, tol=1e-8).fit(features, labels)
    np.testing.assert_allclose(embeddings @ head.weight.T + head.bias, stock.decision_function(features), atol=0.02)
    assert penalty >= 1 > 0.01 > fit_head(*clean, 3)[1]
    # Left in both the fit and the held-out rows, repeats would reward learning the noise by heart.
    assert fit_head(np.tile(embeddings[:21], (5, 1)), np.tile(labels[:21], 5), 3)[1] >= 1


def test_a_head_fits_on_one_row_a_class_and_a_class_without_any():
    embeddings, labels = blobs(3, 0.1)
    head, _ = fit_head(embeddings, labels, 4)
    logits = embeddings @ head.weight.T + head.bias
    assert np.isfinite(logits).all() and logits.argmax(1).tolist() == [0, 1, 2]


def exported(content, store, target):
    """The run's model, copied and opened as an export's is."""
    checkpoint = plan_of(content).checkpoints[0].checkpoint
    record = checkpoint.record(store.artifacts)
    KINDS[record.kind].copy(checkpoint.folder(store.artifacts), target)
    assert {path.suffix for path in target.rglob("*.*")} == {".json", ".safetensors"}
    return open_model(target, record)


def test_a_head_embeds_each_training_row_once_and_seeds_share_it(folder, tmp_path, monkeypatch):
    with_dense(folder)
    content, store = suite(tmp_path, folder, finetune="head", prefix="a qzx: ") | {"seeds": [0, 1]}, store_in(tmp_path)
    encode, seen = SentenceEncoder.encode, []
    monkeypatch.setattr(SentenceEncoder, "encode", lambda self, rows: seen.append(rows) or encode(self, rows))
    steps, subject = run_steps(content, store), plan_of(content).checkpoints[0]
    train = subject.data.train.read(store.artifacts)
    assert seen.count(train.examples) == 1 == [step.stage for step in steps].count("finetune")

    found = exported(content, store, tmp_path / "copy").outputs(train.examples)
    assert subject.training == "head" and (found["logits"].argmax(1) == train.labels).mean() > 0.9
    np.testing.assert_allclose(found["logits"], subject.checkpoint.read(store.artifacts, subject.data.train, "logits"))
    prefixed = SentenceEncoder(folder).embed([f"a qzx: {text}" for (text,) in train.examples])
    np.testing.assert_allclose(found["embeddings"], prefixed, atol=1e-5)
    assert np.median(found["tokens_per_word"]) == 1


def test_a_fine_tuned_model_keeps_its_prefix_too(tiny_model, tmp_path):
    plain, content = (suite(tmp_path, tiny_model, epochs=1, **each) for each in ({}, {"prefix": "hotel "}))
    assert plan_of(plain).checkpoints[0].finetune.ref != plan_of(content).checkpoints[0].finetune.ref
    run_steps(content, store := store_in(tmp_path))
    model = exported(content, store, tmp_path / "copy")
    found, model.classifier.prefix = model.outputs([("my bag",)]), ""
    np.testing.assert_array_equal(found["logits"], model.outputs([("hotel my bag",)])["logits"])


def test_the_flags_make_the_same_model(tiny_model, tmp_path):
    table = suite(tmp_path, tiny_model)["datasets"][0]["file"]
    (model,) = suite_from_options(data=table, model=tiny_model, head=True, prefix="query: ").models
    assert (model.finetune, model.prefix) == ("head", "query: ")
    with pytest.raises(InputError, match="epochs would do nothing"):
        plan_of(suite(tmp_path, tiny_model, finetune="head", epochs=2))


SETFIT_TEXTS = ["my bag is lost now", "book a flight please", "will it rain in paris"]


@pytest.mark.parametrize(
    ("classes", "labels", "names"),
    [
        (["weather", "baggage", "booking"], ["booking", "weather", "baggage"], ["weather", "baggage", "booking"]),
        ([2, 0, 1], ["booking", "weather", "baggage"], ["baggage", "booking", "weather"]),
        ([2, 0, 2], ["booking", "weather", "baggage"], ["baggage", "booking", "baggage"]),
    ],
    ids=["strings", "numbers", "two classes"],
)
def test_setfit_gives_its_own_labels_and_chances(classes, labels, names, folder, tmp_path):
    embeddings = torch.nn.functional.normalize(torch.stack([s.mean(0) for s in states_alone(folder, SETFIT_TEXTS)]))
    head = LogisticRegression(C=1000).fit(embeddings.numpy(), classes)
    as_setfit(folder, head, labels=labels, normalize_embeddings=True)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    content, store = suite(tmp_path, folder, sorted(set(names)), trust_pickle=True), store_in(tmp_path)
    run_steps(content, store)
    logits = exported(content, store, tmp_path / "copy").outputs([(text,) for text in SETFIT_TEXTS])["logits"]
    subject = plan_of(content).checkpoints[0]
    assert subject.training == "as_is" and [subject.classes.names[i] for i in logits.argmax(1)] == names
    np.testing.assert_allclose(torch.tensor(logits).softmax(1), head.predict_proba(embeddings.numpy()), atol=1e-4)


def test_setfits_torch_head_loads_without_setfit(folder, tmp_path, monkeypatch):
    head = type("SetFitHead", (torch.nn.Module,), {"__module__": "setfit.modeling"})()
    head.linear, head.temperature, head.eps, head.multitarget = torch.nn.Linear(32, 3), 2.0, 0.0, False
    with monkeypatch.context() as patch:
        for name in ("setfit", "setfit.modeling"):
            patch.setitem(sys.modules, name, types.SimpleNamespace(SetFitHead=type(head)))
        as_setfit(folder, head, labels=LABELS)
    run_steps(content := suite(tmp_path, folder, trust_pickle=True), store := store_in(tmp_path))
    found = exported(content, store, tmp_path / "copy").outputs([("my bag",)])
    expected = head.linear(torch.tensor(found["embeddings"])).detach() / 2
    np.testing.assert_allclose(found["logits"], expected, atol=1e-5)


def test_a_pickle_is_opened_only_with_consent(folder, tmp_path, monkeypatch):
    as_setfit(folder, "a head")
    monkeypatch.setattr(joblib, "load", lambda path: pytest.fail("the pickle was opened"))
    with pytest.raises(InputError, match=r"SetFit.*trust_pickle: true"):
        plan_of(suite(tmp_path, folder))
    run_steps(content := suite(tmp_path, folder, finetune="head"), store := store_in(tmp_path))
    exported(content, store, tmp_path / "copy")


@pytest.mark.parametrize(
    ("head", "width", "message"),
    [(SVC(kernel="linear"), 32, "no linear head"), (SVC(), 32, "no linear head"), (LogisticRegression(), 8, "takes 8")],
)
def test_a_head_that_would_be_misread_is_refused(head, width, message, folder, tmp_path):
    as_setfit(folder, head.fit(np.eye(3, width), LABELS))
    with pytest.raises(InputError, match=message):
        plan_of(suite(tmp_path, folder, trust_pickle=True))


@pytest.mark.parametrize("options", [{"finetune": "head", "prefix": "query: "}, {"trust_pickle": True}])
def test_both_kinds_go_from_a_run_to_a_checked_export(options, folder, tmp_path):
    as_setfit(folder, LogisticRegression(C=1000).fit(SentenceEncoder(folder).embed(SETFIT_TEXTS), LABELS))
    content = suite(tmp_path, folder, **options) | {"methods": ["ts", "dac_plus"], "max_error": 0.9}
    store, bot = tmp_path / "store", tmp_path / "bot"
    run = record_run(content, store)
    (thresholds,) = calibrant.thresholds(run, store=store).to_dict("records")
    assert calibrant.export(run, bot, store=store).certificate.accept_at == thresholds["accept_at"]
    assert "worse" not in set(calibrant.check(run, run, store=store)["verdict"])
    shutil.rmtree(folder)

    rows = sql(store, "FROM predictions WHERE method = 'dac_plus' AND eval_set = 'test'")
    answers = calibrant.load(bot).predict([row["text"] for row in rows])
    assert rows and [answer.label for answer in answers] == [row["predicted"] for row in rows]
    np.testing.assert_allclose([each.confidence for each in answers], [row["confidence"] for row in rows], atol=1e-3)
    assert not any(example.text.startswith("query") for answer in answers for example in answer.nearest)
    assert {path.suffix for path in bot.rglob("*.*")} == {".json", ".npz", ".safetensors"}


def test_a_reference_encoder_is_tried_while_planning(folder, tiny_model, tmp_path):
    edit(folder / "config.json", num_hidden_layers=2)
    with pytest.raises(InputError, match="would be random"):
        run_steps(suite(tmp_path, tiny_model) | {"reference_encoder": str(folder)}, store := store_in(tmp_path))
    assert not list(store.artifacts)
