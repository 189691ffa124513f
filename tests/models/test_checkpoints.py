"""Checkpoints as people publish them: read rightly, or refused while planning with the cause and a remedy."""

import io
import json
import shutil

import numpy as np
import pytest
import torch
from checkpoints import LABELS, as_encoder, build, checkpoint_of, edit, save, store_in, suite
from helpers import plan_of, record_run, run_steps, sql
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import load_file, save_file

import calibrant
from calibrant.errors import InputError
from calibrant.models.checkpoints.source import inspect_model
from calibrant.models.formats import ENCODER, READY, ModelRecord, open_model
from calibrant.models.network import TransformerNetwork
from calibrant.models.recipe import SngpSettings


@pytest.fixture(scope="module")
def original(tmp_path_factory, tokenizer):
    return save(build("bert", tokenizer), tokenizer, tmp_path_factory.mktemp("original"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def planned(folder, **options):
    return plan_of(suite(folder.parent, folder, **options))


def checkpoint_for(folder, **options):
    return checkpoint_of(suite(folder.parent, folder, **options))


def outputs(folder, texts, embedding="head"):
    return open_model(folder, ModelRecord("", 16, embedding=embedding)).outputs([(text,) for text in texts])


def config(**changes):
    return lambda folder: edit(folder / "config.json", **changes)


def weights(change):
    return lambda folder: save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def renamed(name):
    return lambda folder: (folder / "model.safetensors").rename(folder / name)


def written(name, content):
    return lambda folder: (folder / name).write_text(content)


def with_more_tokens(folder):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["sku123"])
    tokenizer.save_pretrained(folder)


def as_torch_int8(folder):
    state = load_file(folder / "model.safetensors")
    packed = state.pop("classifier.weight").to(torch.int8), state.pop("classifier.bias")
    torch.save(state | {"classifier._packed_params._packed_params": packed}, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def with_own_layer(folder):
    weights(lambda state: state | {"attention_pool.weight": torch.ones(2, 2)})(folder)
    config(architectures=["PooledBert"])(folder)


UNUSABLE = {
    "wrapped": (weights(lambda state: {f"_orig_mod.{k}": v for k, v in state.items()}), r"bert\.emb.*_orig_mod\."),
    "a layer missing": (config(num_hidden_layers=2), r"bert\.encoder\.layer\.1.*would be random"),
    "another vocabulary": (config(vocab_size=9000), r"word_embeddings.*config\.json"),
    "more tokens": (with_more_tokens, r"sku123.*resize_token_embeddings"),
    "lfs": (written("model.safetensors", "version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
    "lfs tokenizer": (written("tokenizer.json", "version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
    "cut weights": (written("model.safetensors", "half"), "cannot be read"),
    "broken tokenizer": (written("tokenizer.json", "{}"), "does not run"),
    "onnx": (renamed("model.onnx"), "only ONNX weights; give the float model"),
    "torch int8": (as_torch_int8, "quantised weights; give the float model"),
    "int8": (weights(lambda state: {k: v.to(torch.int8) for k, v in state.items()}), "quantised"),
    "4 bits": (config(quantization_config={"load_in_4bit": True}), "quantised"),
    "remote code": (config(model_type="new"), "runs no code"),
}
NOT_AS_IT_IS = {
    "multi-label": (config(problem_type="multi_label_classification"), "multi-label"),
    "no head": (weights(lambda state: {k: v for k, v in state.items() if "classifier" not in k}), "classifier.bias"),
    "own layer": (with_own_layer, "attention_pool"),
}
BADLY_NAMED = {
    "num_labels only": (config(id2label=None, label2id=None, num_labels=3), "LABEL_2"),
    "stale": (config(id2label={"0": "a", "1": "b"}), "3 output.*names 2"),
    "swapped": (config(id2label={"a": 0, "b": 1, "c": 2}, label2id={"0": "a"}), "does not map numbers"),
}


@pytest.mark.parametrize("finetune", [None, True])
@pytest.mark.parametrize("name", UNUSABLE)
def test_what_cannot_be_loaded_whole_is_refused(name, finetune, folder):
    change, message = UNUSABLE[name]
    change(folder)
    with pytest.raises(InputError, match=message) as refusal:
        planned(folder, finetune=finetune)
    assert "\n" not in str(refusal.value) and "finetune: true" not in str(refusal.value)


@pytest.mark.parametrize("name", NOT_AS_IT_IS)
def test_a_head_that_cannot_be_used_can_be_trained(name, folder):
    change, message = NOT_AS_IT_IS[name]
    change(folder)
    with pytest.raises(InputError, match=f"{message}.*finetune: true"):
        planned(folder)
    run_steps(suite(folder.parent, folder, finetune=True, epochs=1), store_in(folder.parent))


@pytest.mark.parametrize("name", BADLY_NAMED)
def test_the_head_decides_how_many_classes_there_are(name, folder, original):
    change, message = BADLY_NAMED[name]
    change(folder)
    with pytest.raises(InputError, match=rf"{message}.*labels: \["):
        planned(folder)
    assert checkpoint_for(folder, labels=LABELS[::-1]).classes.column_of == (2, 1, 0)
    np.testing.assert_array_equal(outputs(folder, ["my bag"])["logits"], outputs(original, ["my bag"])["logits"])


@pytest.mark.parametrize(
    ("architectures", "training"),
    [(None, "as_is"), (["WeightedLossBert"], "as_is"), (["BertForTokenClassification"], "standard")],
)
def test_a_head_is_found_in_the_weights(architectures, training, folder):
    config(architectures=architectures)(folder)
    assert checkpoint_for(folder).training == training


def test_weights_in_torchs_own_format_are_read(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    config(architectures=None)(folder)
    assert checkpoint_for(folder).training == "as_is"


def warnings_of(plan):
    return " ".join(problem.message for problem in plan.problems if problem.subject == "model")


def test_label2id_names_classes_that_id2label_only_numbers(folder):
    config(label2id={name: i for i, name in enumerate(LABELS[::-1])})(folder)
    assert "disagree" in warnings_of(planned(folder)) and checkpoint_for(folder).classes.column_of == (0, 1, 2)
    config(id2label={i: f"LABEL_{i}" for i in range(3)})(folder)
    assert not warnings_of(planned(folder)) and checkpoint_for(folder).classes.column_of == (2, 1, 0)


def test_a_cased_vocabulary_that_is_lowercased_gets_a_warning(folder, tokenizer):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    words = sorted(tokenizer.get_vocab(), key=tokenizer.get_vocab().get)
    (folder / "vocab.txt").write_text("\n".join([*words[:-1], "Paris"]))
    assert "do_lower_case" in warnings_of(planned(folder))
    (folder / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": False}))
    assert not warnings_of(planned(folder))


@pytest.mark.parametrize("native", [False, True])
def test_a_precision_that_the_cpu_emulates_gets_a_warning(native, folder, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native}, raising=False)
    assert ("emulates bfloat16" in warnings_of(planned(folder, precision="bfloat16"))) != native
    assert "emulates float16" in warnings_of(planned(folder, precision="float16"))


def test_training_a_classifier_again_matches_its_classes_by_name(original):
    old = load_file(original / "model.safetensors")["classifier.weight"]
    new = TransformerNetwork.pretrained(original, ["weather", "visas", "baggage"], 32, seed=0).model.classifier.weight
    assert torch.equal(new[[0, 2]], old[[2, 0]]) and not (new[1] == old).all(1).any()


def test_only_outputs_that_were_wrong_get_new_keys(folder, tokenizer, tmp_path):
    assert checkpoint_for(folder).model.settings == {"max_length": 48, "precision": "float32"}
    edit(folder / "tokenizer_config.json", padding_side="left")
    decoder = save(build("llama", tokenizer), tokenizer, tmp_path / "decoder")
    assert {checkpoint_for(each).model.settings["embedding"] for each in (folder, decoder)} == {"head"}


def test_an_earlier_export_keeps_the_state_that_it_was_indexed_on(tokenizer, tmp_path):
    save(build("modernbert", tokenizer, classifier_pooling="mean"), tokenizer, tmp_path)
    earlier, now = (outputs(tmp_path, ["my bag"], embedding) for embedding in ("first", "head"))
    assert np.array_equal(now["embeddings"], now["mean_embeddings"])
    assert not np.allclose(earlier["embeddings"], now["embeddings"], atol=0.01)


def test_a_copy_has_every_file_of_the_tokenizer(tokenizer, tmp_path):
    build("roberta", tokenizer, pad_token_id=1).save_pretrained(folder := tmp_path / "bertweet")
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "BertweetTokenizer"}))
    (folder / "vocab.txt").write_text("my 1\nbag 1\nb@@ 1\na@@ 1\ng 1\n")
    (folder / "bpe.codes").write_text("m y</w> 1\n")
    READY.copy(folder, tmp_path / "copy")
    assert outputs(tmp_path / "copy", ["my bag"])["tokens_per_word"] == 2
    (folder / "bpe.codes").write_text("b a 1\n")
    assert READY.fingerprint(folder) != READY.fingerprint(tmp_path / "copy")


def test_a_sentencepiece_model_alone_is_a_tokenizer(tokenizer, tmp_path):
    from sentencepiece import SentencePieceTrainer

    build("deberta-v2", tokenizer).save_pretrained(folder := tmp_path / "model")
    pieces = {"pad": "[PAD]", "bos": "[CLS]", "eos": "[SEP]", "unk": "[UNK]"}
    special = {f"{name}_id": i for i, name in enumerate(pieces)} | {f"{k}_piece": v for k, v in pieces.items()}
    texts, written = iter(["my bag is lost", "book a flight", "will it rain"]), io.BytesIO()
    SentencePieceTrainer.train(sentence_iterator=texts, model_writer=written, vocab_size=22, minloglevel=2, **special)
    (folder / "spm.model").write_bytes(written.getvalue())
    assert checkpoint_for(folder).training == "as_is"
    assert outputs(folder, ["my bag", "👍"])["unreadable"].tolist() == [0, 1]


def test_an_adapter_needs_its_base_and_all_its_own_weights(folder, tokenizer, tmp_path):
    from peft import LoraConfig, get_peft_model

    adapted = get_peft_model(build("bert", tokenizer), LoraConfig(task_type="SEQ_CLS", r=2))
    adapted.save_pretrained(adapter := tmp_path / "adapter")
    edit(adapter / "adapter_config.json", base_model_name_or_path="../gone")
    with pytest.raises(InputError, match="without its base model"):
        planned(adapter)
    edit(adapter / "adapter_config.json", base_model_name_or_path="../model")
    before = checkpoint_for(adapter).model.key
    config(layer_norm_eps=0.1)(folder)
    assert checkpoint_for(adapter).model.key != before
    edit(adapter / "adapter_config.json", target_modules=["query", "value", "key"])
    with pytest.raises(InputError, match=r"key\.lora_A"):
        planned(adapter)


def test_texts_that_the_model_does_not_see_are_counted(folder, tmp_path):
    found = outputs(folder, ["👍", "สวัสดี ครับ!", "", "ok 👍", "?", "bag " * 14, "bag " * 15])
    assert found["unreadable"].tolist() == [1, 1, 1, 0, 0, 0, 0] and found["cut"].tolist() == [0] * 6 + [1]

    content, store = suite(tmp_path, folder, max_length=30) | {"methods": ["knn"]}, store_in(tmp_path)
    with (tmp_path / "rows.csv").open("a", encoding="utf-8") as table:
        table.write("".join(f"\n{'👍' * n},weather\n{'bag ' * (40 + n)},baggage" for n in range(1, 7)))
    run_steps(content, store)
    checkpoint = checkpoint_of(content)
    unreadable, cut = checkpoint.model.warnings(store.artifacts, checkpoint.data.rows)
    assert "6 of 120 texts (5.0%) hold nothing" in unreadable and "(5.0%) were cut at 30" in cut and "max_length" in cut


def test_a_limit_that_the_config_hides_is_found_while_planning(tokenizer, tmp_path, monkeypatch):
    folder = save(build("gpt2", tokenizer, max_position_embeddings=250), tokenizer, tmp_path / "model")
    assert inspect_model(str(folder)).longest_input == 250
    monkeypatch.setattr("calibrant.models.checkpoints.source.longest_input", lambda config: None)
    with pytest.raises(InputError, match="lower max_length from 256"):
        planned(folder)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Maps `name@revision` to a folder, of which a download gets only the files that it asks for."""
    repositories = {}

    def download(name, revision, allow_patterns):
        source = repositories[key := f"{name}@{revision or 'main'}"]
        files = [path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()]
        for file in filter_repo_objects(files, allow_patterns=allow_patterns):
            (tmp_path / "hub" / key / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / file, tmp_path / "hub" / key / file)
        return tmp_path / "hub" / key

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr("huggingface_hub.get_cached_repo_tree", lambda name, revision: [])
    return repositories


def test_a_revision_pins_every_download(folder, hub, tmp_path):
    hub["some/model@v1.2"] = folder
    assert run_steps(suite(tmp_path, "some/model", revision="v1.2"), store_in(tmp_path))
    with pytest.raises(InputError, match="is a folder"):
        planned(folder, revision="v1.2")


def test_an_adapter_is_merged_into_the_revision_that_it_names(folder, original, tokenizer, hub, tmp_path):
    from peft import LoraConfig, get_peft_model

    adapted = get_peft_model(build("bert", tokenizer), LoraConfig(task_type="SEQ_CLS", r=2))
    adapted.save_pretrained(adapter := tmp_path / "adapter")
    edit(adapter / "adapter_config.json", base_model_name_or_path="some/base", revision="v1")
    weights(lambda state: {name: -values for name, values in state.items()})(folder)
    hub.update({"some/base@v1": original, "some/base@main": folder})
    found, expected = (outputs(each, ["my bag"])["logits"] for each in (adapter, original))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_download_has_every_file_of_an_sngp_head_and_of_an_encoder(folder, hub, tmp_path):
    TransformerNetwork.pretrained(folder, LABELS, 16, 0, SngpSettings(random_features=8)).save(
        sngp := tmp_path / "sngp"
    )
    as_encoder(folder)
    (folder / "1_Pooling").rename(folder / "pooling")
    (folder / "modules.json").write_text((folder / "modules.json").read_text().replace("1_Pooling", "pooling"))
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    edit(folder / "sentence_bert_config.json", modality_config={"message": {}})
    hub.update({"some/sngp@main": sngp, "some/encoder@main": folder})
    assert ENCODER.fingerprint(ENCODER.fetch("some/encoder")) == ENCODER.fingerprint(folder)
    found, expected = (outputs(each, ["my bag"])["logits"] for each in (READY.fetch("some/sngp"), sngp))
    np.testing.assert_array_equal(found, expected)


def test_offline_an_encoder_is_refused_unless_its_cached_copy_is_known_to_be_whole(folder, tmp_path, monkeypatch):
    repository, commit = tmp_path / "cache/models--some--encoder", "0" * 40
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    # What AutoModel and AutoTokenizer leave.
    cached = shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    assert READY.fetch("some/encoder") == cached
    with pytest.raises(InputError, match=r"lacks modules\.json"):
        ENCODER.fetch("some/encoder")
    as_encoder(cached)
    with pytest.raises(InputError, match=r"lacks config_sentence_transformers\.json, sentence_bert_config\.json"):
        ENCODER.fetch("some/encoder")
    # What sentence-transformers leaves of a plain encoder.
    (cached / "modules.json").unlink()
    edit(repository / ".no_exist" / commit / "modules.json")
    assert ENCODER.fetch("some/encoder") == cached


def test_an_unreadable_text_is_accepted_only_if_training_had_it(tiny_model, tmp_path):
    content, store = suite(tmp_path, tiny_model, finetune="head"), tmp_path / "store"
    with (tmp_path / "rows.csv").open("a", encoding="utf-8") as table:
        table.write("".join(f"\n{'👍' * n},thanks" for n in range(1, 21)))
    record_run(content, store)
    assert any("20 of 128 texts" in row["message"] for row in sql(store, "FROM problems"))
    data = checkpoint_of(content).data
    trained = next(text for (text,) in data.rows[data.train].examples if "👍" in text)
    for option in ("texts", "no_texts"):
        calibrant.export("latest", tmp_path / option, method="ts", accept_at=0.5, store=store, **{option: True})
        answers = calibrant.load(tmp_path / option).predict([f" {trained}", "👎", "ขอบคุณ", "my bag is lost now"])
        assert [answer.label for answer in answers] == ["thanks", "thanks", "thanks", "baggage"]
        assert [answer.decision for answer in answers] == ["accept", "clarify", "clarify", "accept"]
