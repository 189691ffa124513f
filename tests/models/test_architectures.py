"""Any sequence classifier gives what stock transformers gives for each text alone: in a run, and from its export."""

import shutil
from functools import partial

import numpy as np
import pytest
import torch
from checkpoints import CASES, LABELS, NEW_TEXTS, build, checkpoint_of, save, stock_outputs, store_in, suite
from helpers import record_run, run_steps

import calibrant
from calibrant.models.formats import READY, ModelRecord, open_model
from calibrant.models.network import TransformerNetwork
from calibrant.models.recipe import Recipe
from calibrant.models.training.finetune import fine_tune


def with_adapter(model, tokenizer, folder):
    from peft import LoraConfig, get_peft_model

    model.bert.save_pretrained(folder.with_name("base"))
    adapted = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False))
    adapted.active_peft_config.base_model_name_or_path = str(folder.with_name("base"))
    save(adapted, tokenizer, folder)
    return model.eval()


@pytest.mark.parametrize("name", CASES)
def test_a_run_and_its_export_give_the_stock_outputs(name, tokenizer, tmp_path):
    case, folder, store = CASES[name], tmp_path / "model", store_in(tmp_path)
    labels = LABELS[:2] if name == "one logit" else LABELS
    model = build(case.family, tokenizer, labels[1:] if name == "one logit" else labels, **case.config or {})
    if name == "lora":
        model = with_adapter(model, tokenizer, folder)
    else:
        save(model, tokenizer, folder, **case.tokenizer)

    def stock(texts):
        logits, states = stock_outputs(model, folder, texts, case.head, case.position)
        return np.pad(logits, [(0, 0), (len(labels) - logits.shape[1], 0)]), states

    content = suite(tmp_path, folder, labels, **({"labels": labels} if name == "lora" else {}))
    # An export is slow to write, so other cases only copy and open the model as an export does.
    exports = name in ("modernbert, mean", "one logit", "lora")
    record_run(content, store.root) if exports else run_steps(content, store)
    checkpoint = checkpoint_of(content)
    assert checkpoint.training == "as_is" and checkpoint.classes.names == tuple(labels)
    stored = partial(checkpoint.model.read, store.artifacts, checkpoint.data.calibration)
    texts = [text for (text,) in checkpoint.data.calibration.read(store.artifacts).examples]
    for column, expected in zip(("logits", "embeddings"), stock(texts), strict=True):
        np.testing.assert_allclose(stored(column), expected, atol=1e-4)

    (logits, states), record = stock(NEW_TEXTS), checkpoint.model.record(store.artifacts)
    if exports:
        calibrant.export("latest", tmp_path / "bot", method="ts", store=store.root)
    READY.copy(folder, tmp_path / "copy")
    for original in (folder, tmp_path / "base"):
        shutil.rmtree(original, ignore_errors=True)
    copied = open_model(tmp_path / "copy", record).outputs([(text,) for text in NEW_TEXTS])
    np.testing.assert_allclose(np.c_[copied["logits"], copied["embeddings"]], np.c_[logits, states], atol=1e-4)
    if exports:
        bot = calibrant.load(tmp_path / "bot")
        for found, wanted in zip(bot.predict(NEW_TEXTS), bot.predict_outputs(logits, states), strict=True):
            assert found.label == wanted.label
            assert (found.confidence, found.distance) == pytest.approx((wanted.confidence, wanted.distance), abs=2e-3)


@pytest.mark.parametrize(
    "name", ["albert, padded left", "xlnet", "gpt2, no padding id", "bart", "t5", "convbert", "lora"]
)
def test_any_architecture_trains_resumes_and_reloads(name, tokenizer, tmp_path):
    case, model = CASES[name], build(CASES[name].family, tokenizer, **CASES[name].config or {})
    if name == "lora":
        with_adapter(model, tokenizer, tmp_path / "model")
    else:
        save(model.base_model, tokenizer, tmp_path / "model", **case.tokenizer)
    examples, labels = [(text,) for text in NEW_TEXTS], np.array([0, 1, 1, 0])
    recipe, snapshot, steps = Recipe(learning_rate=0.02, epochs=15), tmp_path / "snapshot", []

    def stop(done, total):
        if done == 2:
            raise KeyboardInterrupt

    stopped, network = (TransformerNetwork.pretrained(tmp_path / "model", ["a", "b"], 32, seed=0) for _ in range(2))
    with pytest.raises(KeyboardInterrupt):
        fine_tune(stopped, examples, labels, recipe, snapshot=snapshot, snapshot_seconds=0, on_step=stop)
    fine_tune(network, examples, labels, recipe, snapshot=snapshot, on_step=lambda done, total: steps.append(done))
    assert steps[0] == 3
    network.save(tmp_path / "tuned")
    found = open_model(tmp_path / "tuned", ModelRecord("", 32, embedding="head")).outputs(examples)["logits"]
    assert found.argmax(1).tolist() == labels.tolist()
    with torch.no_grad():
        np.testing.assert_allclose(found, network(network.tokenise(examples))["logits"], atol=1e-4)
