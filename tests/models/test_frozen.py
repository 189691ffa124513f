"""Frozen sentence encoders, the heads that calibrant fits on them, and SetFit."""

import shutil
import sys
import types

import joblib
import numpy as np
import pytest
import torch
from checkpoints import LABELS, as_encoder, as_setfit, checkpoint_of, edit, store_in, suite
from helpers import plan_of, record_run, run_steps, sql
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC

import calibrant
from calibrant.errors import InputError
from calibrant.models.encoders import SentenceEncoder
from calibrant.models.formats import ENCODER, ModelRecord, format_named, open_model
from calibrant.models.onnx.convert import convert
from calibrant.models.training.linear import fit_head
from calibrant.suites.loading import suite_from_options
from calibrant.tasks.embed import PlannedModel

TEXTS = ["hi", "Where do I find my bag", "book a flight to paris " * 5, ""]
POOLINGS = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
TEMPLATE = "{% for each in messages %}[CLS] a hotel : {{ each.content }} [SEP]{% endfor %} now"


@pytest.fixture
def folder(tiny_model, tmp_path):
    return as_encoder(shutil.copytree(tiny_model, tmp_path / "encoder"))


def embedded(folder, texts=TEXTS, **options):
    """As a run embeds them."""
    record = PlannedModel.encoder(str(folder), **options).record(None)
    return open_model(folder, record).outputs([(text,) for text in texts])["embeddings"]


def encoded(folder, texts=TEXTS):
    return SentenceTransformer(str(folder), local_files_only=True).encode(texts, batch_size=1)


def with_dense(folder):
    as_encoder(folder, "Pooling", "Dense", "Normalize")
    settings = {"in_features": 32, "out_features": 8, "activation_function": "torch.nn.modules.activation.Tanh"}
    edit(folder / "2_Dense/config.json", **settings)
    torch.save(torch.nn.Linear(32, 8).state_dict(prefix="linear."), folder / "2_Dense/pytorch_model.bin")


def with_prompt(folder):
    edit(folder / "1_Pooling/config.json", pooling_mode=POOLINGS, include_prompt=False)
    edit(folder / "config_sentence_transformers.json", prompts={"q": "flight: "}, default_prompt_name="q")


def with_lower_case(folder):
    edit(folder / "tokenizer_config.json", do_lower_case=False)
    edit(folder / "sentence_bert_config.json", do_lower_case=True, max_seq_length=12)


def with_template(folder):
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    text = {"method": "forward", "method_output_name": "last_hidden_state"}
    modalities = {"text": text, "message": text | {"format": "flat"}}
    edit(folder / "sentence_bert_config.json", modality_config=modalities, module_output_name="token_embeddings")


def plain_with_template(folder):
    (folder / "modules.json").unlink()
    edit(folder / "tokenizer_config.json", chat_template=TEMPLATE)


def with_token_normalising(folder):
    as_encoder(folder, "Pooling", "Normalize")
    edit(folder / "2_Normalize/config.json", module_input_name="token_embeddings")


def body_settings(**settings):
    return lambda folder: edit(folder / "sentence_bert_config.json", **settings)


SIMPLE = {
    "plain": lambda folder: (folder / "modules.json").unlink(),
    "padded left": lambda folder: edit(folder / "tokenizer_config.json", padding_side="left"),
    "dense": with_dense,
    "prompt": with_prompt,
    "lower case": with_lower_case,
    "narrowed": lambda folder: edit(folder / "config_sentence_transformers.json", truncate_dim=5),
    "unused template": lambda folder: (folder / "chat_template.jinja").write_text(TEMPLATE),
}
OWN_PROCESSING = {
    "template": with_template,
    "plain with a template": plain_with_template,
    "length": body_settings(processing_kwargs={"text": {"max_length": 6}}),
    "no special tokens": body_settings(processing_kwargs={"text": {"add_special_tokens": False}}),
    "tokenizer's arguments": body_settings(tokenizer_args={"do_lower_case": False}),
    "normalised tokens": with_token_normalising,
}


@pytest.mark.parametrize("name", SIMPLE | OWN_PROCESSING)
def test_a_copy_of_an_encoder_gives_the_embeddings_of_encode(name, folder, tmp_path):
    (SIMPLE | OWN_PROCESSING)[name](folder)
    ENCODER.copy(folder, copy := tmp_path / "copy")
    # sentence-transformers cannot embed a text without tokens.
    rows = len(TEXTS) - (name == "no special tokens")
    found = embedded(copy)
    np.testing.assert_allclose(found[:rows], encoded(folder, TEXTS[:rows]), atol=1e-5)
    assert np.isfinite(found).all() and ENCODER.fingerprint(copy) == ENCODER.fingerprint(folder)
    # Only what was misread gets new keys.
    assert ("embedding" in PlannedModel.encoder(str(folder)).settings) == (name in OWN_PROCESSING)


@pytest.mark.parametrize("name", OWN_PROCESSING)
def test_an_earlier_export_keeps_the_embeddings_that_it_was_calibrated_on(name, folder):
    before = embedded(folder)
    OWN_PROCESSING[name](folder)
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    found = open_model(folder, ModelRecord("", 64, kind="encoder")).outputs([(text,) for text in TEXTS])["embeddings"]
    np.testing.assert_allclose(found, torch.nn.functional.normalize(torch.tensor(before)) if "norm" in name else before)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["prompt", "dense", "length", "normalised tokens"])
def test_an_encoders_settings_survive_conversion(name, folder, tmp_path):
    (SIMPLE | OWN_PROCESSING)[name](folder)
    examples = [(text,) for text in TEXTS]
    record = convert(folder, PlannedModel.encoder(str(folder)).record(None), tmp_path / "onnx", examples, int8=False)
    found = open_model(tmp_path / "onnx", record).outputs(examples)["embeddings"]
    np.testing.assert_allclose(found, encoded(folder), atol=1e-4)


def test_a_chat_template_is_not_counted_as_text_and_not_converted(folder, tmp_path):
    with_template(folder)
    run_steps(content := suite(tmp_path, folder, finetune="head"), store := store_in(tmp_path))
    found = exported(content, store, tmp_path / "copy").outputs([("my bag",), ("👍",), ("bag " * 99,)])
    assert found["tokens_per_word"][0] == 1 and found["unreadable"].tolist() == [0, 1, 0] and found["cut"][2]
    with pytest.raises(InputError, match=r"chat template.*--runtime torch"):
        convert(folder, PlannedModel.encoder(str(folder)).record(None), tmp_path / "onnx", [], int8=False)


@pytest.mark.parametrize("part", ["LSTM", "os.system"])
def test_an_encoder_of_unknown_parts_is_refused(part, folder, tmp_path):
    with_dense(folder)
    if part == "LSTM":
        as_encoder(folder, "Pooling", part)
    else:
        edit(folder / "2_Dense/config.json", activation_function=part)
    with pytest.raises(InputError, match=part):
        plan_of(suite(tmp_path, folder, finetune="head"))


def test_an_encoders_own_code_is_never_run(folder):
    before = embedded(folder)
    (folder / "own.py").write_text("raise SystemExit('it ran')")
    edit(folder / "config.json", auto_map={"AutoModel": "own.Model", "AutoConfig": "own.Config"})
    edit(folder / "sentence_bert_config.json", model_args={"trust_remote_code": True})
    np.testing.assert_allclose(embedded(folder), before, atol=1e-6)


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
    model = checkpoint_of(content).model
    record = model.record(store.artifacts)
    format_named(record.kind).copy(model.folder(store.artifacts), target)
    assert {path.suffix for path in target.rglob("*.*")} - {".jinja"} == {".json", ".safetensors"}
    return open_model(target, record)


def test_a_head_embeds_each_training_row_once_and_seeds_share_it(folder, tmp_path, monkeypatch):
    with_dense(folder)
    content, store = suite(tmp_path, folder, finetune="head", prefix="a qzx: ") | {"seeds": [0, 1]}, store_in(tmp_path)
    tokenise, seen = SentenceEncoder.tokenise, []
    monkeypatch.setattr(SentenceEncoder, "tokenise", lambda self, rows: seen.append(rows) or tokenise(self, rows))
    steps, checkpoint = run_steps(content, store), checkpoint_of(content)
    train = checkpoint.data.train.read(store.artifacts)
    assert seen.count(train.examples) == 1 == [step.stage for step in steps].count("finetune")

    found = exported(content, store, tmp_path / "copy").outputs(train.examples)
    assert checkpoint.training == "head" and (found["logits"].argmax(1) == train.labels).mean() > 0.9
    np.testing.assert_allclose(found["logits"], checkpoint.model.read(store.artifacts, checkpoint.data.train, "logits"))
    prefixed = encoded(folder, [f"a qzx: {text}" for (text,) in train.examples])
    np.testing.assert_allclose(found["embeddings"], prefixed, atol=1e-5)
    assert np.median(found["tokens_per_word"]) == 1


def test_a_fine_tuned_model_keeps_its_prefix_too(tiny_model, tmp_path):
    plain, content = (suite(tmp_path, tiny_model, epochs=1, **each) for each in ({}, {"prefix": "hotel "}))
    assert checkpoint_of(plain).finetune.ref != checkpoint_of(content).finetune.ref
    run_steps(content, store := store_in(tmp_path))
    model = exported(content, store, tmp_path / "copy")
    found, model.prefix = model.outputs([("my bag",)]), ""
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
    embeddings = torch.nn.functional.normalize(torch.tensor(encoded(folder, SETFIT_TEXTS)))
    head = LogisticRegression(C=1000).fit(embeddings.numpy(), classes)
    as_setfit(folder, head, labels=labels, normalize_embeddings=True)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    content, store = suite(tmp_path, folder, sorted(set(names)), trust_pickle=True), store_in(tmp_path)
    run_steps(content, store)
    logits = exported(content, store, tmp_path / "copy").outputs([(text,) for text in SETFIT_TEXTS])["logits"]
    checkpoint = checkpoint_of(content)
    assert checkpoint.training == "as_is" and [checkpoint.classes.names[i] for i in logits.argmax(1)] == names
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


@pytest.mark.slow
def test_an_export_of_a_head_answers_as_its_run_did_and_a_check_finds_a_worse_setfit(folder, tmp_path):
    store, bot = tmp_path / "store", tmp_path / "bot"
    content = suite(tmp_path, folder, finetune="head", prefix="query: ") | {"methods": ["dac_plus"]}
    run = record_run(content, store)
    calibrant.export(run, bot, texts=True, store=store)
    rows = sql(store, "FROM predictions WHERE eval_set = 'test'")
    # Each text gets another class's label.
    as_setfit(folder, LogisticRegression(C=1000).fit(encoded(folder, SETFIT_TEXTS), np.roll(LABELS, 1)))
    worse = record_run(suite(tmp_path, folder, trust_pickle=True) | {"methods": ["dac_plus"]}, store)
    calibrant.export(worse, tmp_path / "setfit", store=store)
    shutil.rmtree(folder)

    answers = calibrant.load(bot).predict([row["text"] for row in rows])
    assert rows and [answer.label for answer in answers] == [row["predicted"] for row in rows]
    np.testing.assert_allclose([each.confidence for each in answers], [row["confidence"] for row in rows], atol=1e-3)
    nearest = [example.text for answer in answers for example in answer.nearest]
    assert nearest and not any(text.startswith("query") for text in nearest)
    for export in (bot, tmp_path / "setfit"):
        assert {path.suffix for path in export.rglob("*.*")} == {".json", ".npz", ".safetensors"}
    table = calibrant.check(run, tmp_path / "setfit", store=store)
    assert set(table[table["metric"] == "accuracy"]["verdict"]) == {"worse"}


def test_a_reference_encoder_is_tried_while_planning(folder, tiny_model, tmp_path):
    edit(folder / "config.json", num_hidden_layers=2)
    with pytest.raises(InputError, match="would be random"):
        run_steps(suite(tmp_path, tiny_model) | {"reference_encoder": str(folder)}, store := store_in(tmp_path))
    assert not list(store.artifacts)
