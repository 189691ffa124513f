import copy
import csv
import gc
import json
import pickle
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas
import pytest
from helpers import saved_arrays, sql

import calibrant
from calibrant.cli.main import dispatch
from calibrant.deploy.export.writer import scratch_beside, write_export
from calibrant.deploy.runtime.answerers import TableOptions
from calibrant.errors import InputError


@pytest.fixture(scope="module")
def exported(finished, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export") / "bot"
    assert dispatch(["export", "tiny", "--store", str(finished.store), "--out", str(folder), "--texts"]) == 0
    return folder


def in_fresh_process(code, *arguments, given=None):
    command = [sys.executable, "-c", f"import calibrant, json, sys, numpy as np\n{code}", *map(str, arguments)]
    return json.loads(
        subprocess.run(command, input=json.dumps(given), capture_output=True, text=True, check=True).stdout
    )


@pytest.mark.slow
def test_a_fresh_process_gives_the_benchmarks_confidences(finished, exported):
    rows = sql(finished.store, "FROM predictions WHERE method = 'dac_plus' AND eval_set <> 'keyboard-3'")
    code = """found = calibrant.load(sys.argv[1]).predict(json.load(sys.stdin))
print(json.dumps([[p.label, p.confidence, p.decision] for p in found]))"""
    labels, confidence, decisions = zip(
        *in_fresh_process(code, exported, given=[row["text"] for row in rows]), strict=True
    )
    assert list(labels) == [row["predicted"] for row in rows]
    np.testing.assert_allclose(confidence, [row["traffic_confidence"] for row in rows], rtol=0, atol=1e-6)
    (certified,) = sql(finished.store, "FROM thresholds WHERE method = 'dac_plus'")
    assert [decision == "accept" for decision in decisions] == [value >= certified["accept_at"] for value in confidence]


@pytest.mark.slow
def test_logits_and_embeddings_need_no_torch(cli, tmp_path):
    np.savez(tmp_path / "outputs.npz", **saved_arrays())
    risk = "--oos-rate", 0.22, "--max-error", 0.05
    cli("export", tmp_path / "outputs.npz", "--out", tmp_path / "bot", *risk)
    code = """saved = np.load(sys.argv[2])
found = calibrant.load(sys.argv[1]).predict_outputs(saved["test_logits"], saved["test_embeddings"])
print(json.dumps(["torch" in sys.modules, [p.decision == "accept" for p in found]]))"""
    has_torch, accepted = in_fresh_process(code, tmp_path / "bot", tmp_path / "outputs.npz")
    (row,) = json.loads(cli("thresholds", tmp_path / "outputs.npz", *risk, "--format", "json")[0])
    assert not has_torch and 0.78 * np.mean(accepted[:900]) + 0.22 * np.mean(accepted[900:]) == pytest.approx(
        row["test_accepted"]
    )
    with pytest.raises(InputError, match="different model"):
        calibrant.load(tmp_path / "bot").predict_outputs(np.zeros((1, 5)), np.zeros((1, 10)))


def test_it_holds_no_pickle_and_finds_training_examples(finished, exported):
    assert {path.suffix for path in exported.rglob("*.*")} <= {".json", ".npz", ".safetensors", ".txt"}
    text = sql(
        finished.store,
        "SELECT text FROM texts JOIN row_sets USING (fingerprint) WHERE row_set = 'train' AND \"row\" = 7",
    )[0]["text"]
    (prediction,) = calibrant.load(exported).predict([text])
    assert (prediction.nearest[0].row, prediction.nearest[0].text) == (7, text) and prediction.distance < 1e-2
    for bad in (text, [None], [text, (text, text)]):
        with pytest.raises(InputError, match="list of strings"):
            calibrant.load(exported).predict(bad)


def test_texts_are_left_out_by_default_and_the_model_may_be(cli, finished, exported, tiny_model, tmp_path):
    cli("export", "tiny", "--store", finished.store, "--out", tmp_path / "bot", "--no-model")
    assert b"flight to" in (exported / "examples.json").read_bytes()
    assert not any(b"flight to" in path.read_bytes() for path in (tmp_path / "bot").iterdir())
    with pytest.raises(InputError, match="holds no model"):
        calibrant.load(tmp_path / "bot").predict(["hello"])
    with pytest.raises(InputError, match="different model"):
        calibrant.load(tmp_path / "bot", tiny_model)
    (bare,), (whole,) = (
        calibrant.load(folder, exported / "model").predict(["hello"]) for folder in (tmp_path / "bot", exported)
    )
    assert bare.confidence == whole.confidence and bare.nearest[0].text is None


def test_embeddings_only(cli, finished, exported, tmp_path):
    outputs = np.zeros((1, 15)), np.ones((1, 32))
    with pytest.raises(InputError, match="--embeddings-only"):
        calibrant.load(exported).predict_outputs(*outputs)
    cli("export", "tiny", "--store", finished.store, "--out", tmp_path / "bot", "--embeddings-only")
    (answer,) = calibrant.load(tmp_path / "bot").predict_outputs(*outputs)
    assert answer.confidence < 0.2 and answer.decision is not None


def test_a_method_that_needs_only_logits_gets_the_suites_thresholds(cli, finished, tmp_path):
    cli("export", "tiny", "--store", finished.store, "--out", tmp_path / "bot", "--method", "platt")
    (answer,) = calibrant.load(tmp_path / "bot").predict_outputs(30 * np.eye(15)[:1])
    assert (answer.decision, answer.nearest) == ("accept", ())


def test_nothing_is_exported_without_a_certified_threshold(cli, finished, tmp_path):
    risk = "--oos-rate", 0.22, "--max-error", 0.001
    _, err = cli("export", "tiny", "--store", finished.store, "--out", tmp_path / "bot", *risk, expect=1)
    assert "No threshold is certified" in err and not (tmp_path / "bot").exists()


def test_a_damaged_or_newer_folder_is_refused(exported, tmp_path):
    folder = shutil.copytree(exported, tmp_path / "bot")
    (folder / "calibrator.npz").write_bytes(b"")
    with pytest.raises(InputError, match="missing or damaged"):
        calibrant.load(folder)
    (folder / "calibrant.json").write_text('{"format": 4}')
    with pytest.raises(InputError, match="has format 4"):
        calibrant.load(folder)


def test_predict_keeps_text_as_text_and_every_row(cli, exported, tmp_path):
    (tmp_path / "in.csv").write_text('id;Message\n1;=HYPERLINK("x")\n2;\n3;"lost\nbag"\n')
    cli("predict", exported, tmp_path / "in.csv", "--out", tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
        assert [row["text"] for row in csv.DictReader(file)] == ['\'=HYPERLINK("x")', "", "lost\nbag"]
    first = json.loads(
        cli("predict", exported, tmp_path / "in.csv", "--format", "jsonl", "--keep", "id")[0].splitlines()[0]
    )
    assert first["id"] == "1"
    assert first["text"] == '=HYPERLINK("x")' and len(first["nearest"]) == 3
    assert "cannot write" in cli("predict", exported, tmp_path / "in.csv", "--out", tmp_path / "in.csv", expect=2)


def test_predict_answers_empty_rows_and_takes_an_encoding(cli, exported, tmp_path):
    (tmp_path / "in.csv").write_bytes('text\nгде моя посылка\n""\n""\nверните деньги\n'.encode("cp1251"))  # noqa: RUF001
    out, err = cli("predict", exported, tmp_path / "in.csv", "--format", "jsonl")
    assert [json.loads(line)["text"] for line in out.splitlines()] == ["где моя посылка", "", "", "верните деньги"]
    assert "was read as cp1251" in err
    assert "not valid utf-8" in cli("predict", exported, tmp_path / "in.csv", "--encoding", "utf-8", expect=2)


@pytest.mark.slow
def test_predict_holds_one_batch(exported, tmp_path):
    (tmp_path / "in.csv").write_text("text\n" + "".join(f"where is bag {i % 9} {'x' * 200}\n" for i in range(5 * 1024)))
    held = []
    for row, _ in enumerate(calibrant.load(exported).predict_file(tmp_path / "in.csv", TableOptions())):
        if row == 0:
            tracemalloc.start()
        if row in (1024, 4096):
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    # Keeping the 3,072 rows between would take over 200 bytes each for their texts alone.
    assert held[1] - held[0] < 300_000


def test_every_path_cleans_a_text_alike_and_takes_a_table(exported):
    bot = calibrant.load(exported)
    expected = bot.predict(["lost\nbag", "refund please ?"])
    assert bot.predict([" lost\r\nbag\r\n", "refund please \ud83d"]) == expected
    frame = pandas.DataFrame({"id": [1, 2], "Text": ["lost\nbag", "refund please ?"]})
    assert bot.predict(frame) == bot.predict(frame["Text"]) == bot.predict(frame.to_dict("list")) == expected
    with pytest.raises(InputError, match="no column called text"):
        bot.predict({"body": ["lost bag"]})
    with pytest.raises(InputError, match="calibrated on single texts"):
        bot.predict([("lost", "bag")])


def test_a_predictor_travels_as_its_folder_and_notices_another_in_its_place(exported, finished, tiny_model, tmp_path):
    folder = shutil.copytree(exported, tmp_path / "bot")
    used = calibrant.load(folder)
    expected, travelling = used.predict(["my bag"]), pickle.dumps(used)
    assert pickle.loads(travelling).predict(["my bag"]) == copy.deepcopy(used).predict(["my bag"]) == expected
    shutil.rmtree(folder)
    calibrant.export("tiny", folder, store=finished.store, method="ts", no_model=True)
    with pytest.raises(InputError, match="holds another export"):
        pickle.loads(travelling)
    shutil.copytree(tiny_model, folder / "model")
    with pytest.raises(InputError, match="different model"):
        calibrant.load(folder)


@pytest.mark.parametrize("runtime", ["torch", pytest.param("onnx", marks=pytest.mark.slow)])
def test_a_loaded_export_never_changes(runtime, finished, tmp_path):
    folder = calibrant.export("tiny", tmp_path / "bot", store=finished.store, runtime=runtime).folder
    texts = ["my bag is lost", "book a flight to paris", "what is the time"]
    expected, unused = calibrant.load(folder).predict(texts), calibrant.load(folder)
    # In place, as `cp` writes.
    for path in (path for path in folder.rglob("*") if path.is_file()):
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
    assert unused.predict(texts) == expected


def test_a_killed_exports_draft_is_removed_and_a_running_ones_is_not(cli, tmp_path):
    np.savez(outputs := tmp_path / "outputs.npz", **saved_arrays(sizes=((60, 0), (90, 40), (90, 30))))
    code = """import os, pathlib
from calibrant.deploy.export.writer import scratch_beside
with scratch_beside(pathlib.Path(sys.argv[1])) as scratch:
    print(json.dumps(str(scratch)), flush=True)
    os._exit(0)"""
    assert (killed := Path(in_fresh_process(code, tmp_path / "bot"))).exists()
    with scratch_beside(tmp_path / "slow") as running:
        cli("export", outputs, "--out", tmp_path / "bot")
        assert running.exists() and not killed.exists()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bot", "outputs.npz"]


def test_the_slower_of_two_exports_to_one_folder_gets_one_line(cli, tmp_path, monkeypatch):
    np.savez(outputs := tmp_path / "outputs.npz", **saved_arrays(sizes=((60, 0), (90, 40), (90, 30))))

    def write_second(*arguments, **options):
        monkeypatch.undo()
        calibrant.export(outputs, tmp_path / "bot", method="ts")
        write_export(*arguments, **options)

    monkeypatch.setattr("calibrant.deploy.export.writer.write_export", write_second)
    assert "already exists" in cli("export", outputs, "--out", tmp_path / "bot", expect=2)
    assert calibrant.load(tmp_path / "bot").manifest.method == "ts"


def test_outputs_may_be_tensors_but_not_probabilities(tmp_path):
    import torch

    np.savez(tmp_path / "outputs.npz", **(arrays := saved_arrays()))
    bot = calibrant.load(calibrant.export(tmp_path / "outputs.npz", tmp_path / "bot").folder)
    tensors = [torch.tensor(arrays[f"test_{name}"][:5]).bfloat16() for name in ("logits", "embeddings")]
    expected = bot.predict_outputs(*(each.double().numpy() for each in tensors))
    assert bot.predict_outputs(*(each.requires_grad_() for each in tensors)) == expected
    with pytest.raises(InputError, match="like probabilities"):
        bot.predict_outputs(tensors[0].softmax(1), tensors[1])
    with pytest.raises(InputError, match="needs the model's files"):
        calibrant.export(tmp_path / "outputs.npz", tmp_path / "served", mlflow=True)


def test_an_own_threshold_is_marked_uncertified_wherever_it_shows(cli, finished, tmp_path):
    out, _ = cli("export", "tiny", "--store", finished.store, "--out", tmp_path / "bot", "--accept-at", 0.25)
    stored = json.loads((tmp_path / "bot/calibrant.json").read_text())["thresholds"]
    assert "uncertified" in out and (stored["certified"], stored["accept_at"], stored["max_error"]) == (
        False,
        0.25,
        None,
    )
    (tmp_path / "in.csv").write_text("text\nbook a flight to paris\n")
    out, err = cli("predict", tmp_path / "bot", tmp_path / "in.csv")
    assert next(csv.DictReader(out.splitlines()))["certified"] == "False" and "uncertified" in err


def test_predict_keeps_numbers_and_the_mode_of_a_file_that_it_replaces(cli, exported, tmp_path):
    (tmp_path / "in.csv").write_text("id,text\n-5,my bag\n-2+3,my bag\n")
    cli("predict", exported, tmp_path / "in.csv", "--out", out := tmp_path / "out.csv", "--keep", "id")
    out.chmod(0o600)
    assert "Replaced" in cli("predict", exported, tmp_path / "in.csv", "--out", out, "--keep", "id")[1]
    assert out.stat().st_mode & 0o777 == 0o600
    assert [row["id"] for row in csv.DictReader(out.read_text("utf-8-sig").splitlines())] == ["-5", "'-2+3"]


@pytest.mark.slow
def test_a_forked_child_can_answer_and_the_predictor_imports_no_fitting_code(exported):
    """A child that starts OpenMP threads of its own hangs, if its parent had some."""
    code = """import faiss, multiprocessing, torch
faiss.omp_set_num_threads(2), torch.set_num_threads(2)
bot, texts = calibrant.load(sys.argv[1]), [f"where is my bag number {n}" for n in range(500)]
expected = [each.label for each in bot.predict(texts)]
def answer(): sys.exit([each.label for each in bot.predict(texts)] != expected or torch.get_num_threads() != 1)
child = multiprocessing.get_context("fork").Process(target=answer, daemon=True)
child.start()
child.join(60)
print(json.dumps([child.exitcode, "calibrant.calibration" in sys.modules]))"""
    assert in_fresh_process(code, exported) == [0, False]
