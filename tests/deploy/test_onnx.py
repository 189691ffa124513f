"""Exports that run on ONNX Runtime, and the wheel that serves them without torch."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile

import httpx
import numpy as np
import onnx_ir as ir
import pytest
from checkpoints import CASES, NEW_TEXTS, build, overwrite, save
from helpers import ROOT, built_once, record_run, sql, tiny_suite
from travel import table_suite, vendor_rows

import calibrant
from calibrant.deploy.runtime.wheel import HOST_REQUIREMENTS, LLM_REQUIREMENTS, REQUIREMENTS, write_wheel
from calibrant.errors import InputError, RunError
from calibrant.models.checkpoints.folders import GRAPH, PROBES
from calibrant.models.formats import ModelRecord, open_model
from calibrant.models.onnx.convert import convert
from calibrant.models.onnx.runtime import relative_gap

_ANSWER = """import calibrant, json, sys
found = calibrant.load(sys.argv[1]).predict(json.load(sys.stdin))
heavy = {"torch", "transformers", "prefect", "mlflow", "sklearn", "scipy", "pandas"} & sys.modules.keys()
answers = [[p.label, p.confidence, p.decision, p.options] for p in found]
print(json.dumps([answers, sorted(heavy), calibrant.__file__]))"""


@pytest.fixture(scope="session")
def int8(finished, tmp_path_factory):
    def export(folder):
        written = calibrant.export("tiny", folder / "bot", store=finished.store, runtime="onnx-int8")
        return list(written.conversion.described())

    folder, described = built_once(tmp_path_factory, "int8", export)
    return folder / "bot", described


@pytest.fixture(scope="module")
def tested(finished):
    return sql(finished.store, "FROM predictions WHERE method = 'dac_plus' AND eval_set <> 'keyboard-3'")


def answers_with(python, folder, texts, *paths):
    code = f"import sys; sys.path[:0] = {list(map(str, paths))}\n{_ANSWER}"
    done = subprocess.run([python, "-c", code, folder], input=json.dumps(texts), capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return json.loads(done.stdout)


@pytest.mark.slow
def test_float_onnx_gives_the_runs_own_confidences(cli, finished, tested, tmp_path):
    out, _ = cli("export", "tiny", "--store", finished.store, "--out", tmp_path / "bot", "--runtime", "onnx")
    found = calibrant.load(tmp_path / "bot").predict([row["text"] for row in tested])
    assert [each.label for each in found] == [row["predicted"] for row in tested]
    np.testing.assert_allclose([p.confidence for p in found], [row["traffic_confidence"] for row in tested], atol=5e-3)
    assert "0.0% of the labels changed" in out and [path.name for path in tmp_path.iterdir()] == ["bot"]
    assert not list((tmp_path / "bot").rglob("*.safetensors"))


def test_int8_is_certified_on_its_own_outputs_whatever_the_batch(int8, finished, tested):
    (folder, described), texts = int8, [row["text"] for row in tested]
    bot, inside = calibrant.load(folder), np.array([row["label"] is not None for row in tested])
    together = bot.predict(texts)
    for text, in_batch in zip(texts[:40], together, strict=False):
        (alone,) = bot.predict([text])
        assert alone.confidence == pytest.approx(in_batch.confidence, abs=1e-6)
    accepted, certificate = np.array([p.decision == "accept" for p in together]), bot.manifest.thresholds
    assert 0.78 * accepted[inside].mean() + 0.22 * accepted[~inside].mean() == pytest.approx(certificate.test_accepted)
    (of_torch,) = sql(finished.store, "FROM thresholds WHERE method = 'dac_plus'")
    assert certificate.accept_at != of_torch["accept_at"]
    assert f"Accepted: {certificate.test_accepted:.1%} against {of_torch['test_accepted']:.1%}." in described


def test_an_int8_product_adds_its_own_bias(int8):
    products = [node for node in ir.load(int8[0] / "model" / GRAPH).graph if node.op_type == "DynamicQuantizeMatMul"]
    assert len(products) == 6 and all(len(node.inputs) == 5 and node.inputs[4] is not None for node in products)


def test_an_export_is_one_side_of_a_check(int8, finished):
    table = calibrant.check("tiny", int8[0], store=finished.store, margin=0.05)
    assert list(table["metric"]) == ["accuracy", "answered"] and "worse" not in set(table["verdict"])
    assert table["paired"].all() and table["new"][0] == pytest.approx(table["old"][0], abs=0.05)


def test_a_machine_that_computes_otherwise_is_refused(int8, tmp_path):
    folder = shutil.copytree(int8[0] / "model", tmp_path / "model")
    record, probes = calibrant.load(int8[0]).manifest.model, json.loads((folder / PROBES).read_text())
    (folder / PROBES).write_text(json.dumps(probes | {"embeddings": (2 * np.array(probes["embeddings"])).tolist()}))
    with pytest.raises(RunError, match="off those it was certified on"):
        open_model(folder, record)


def test_a_model_of_links_opens_and_then_owes_nothing_to_its_files_even_after_a_fork(int8, tmp_path):
    record, examples = calibrant.load(int8[0]).manifest.model, [("my bag",), ("a flight",)]
    (folder := tmp_path / "served").mkdir()
    for path in (int8[0] / "model").iterdir():
        # As in DVC's cache.
        (place := tmp_path / "cache" / path.name).mkdir(parents=True)
        (folder / path.name).symlink_to(shutil.copyfile(path, place / "content"))
    model, expected = open_model(folder, record), open_model(int8[0] / "model", record).outputs(examples)
    overwrite(tmp_path / "cache")
    np.testing.assert_equal(model.outputs(examples), expected)
    os.waitpid(os.fork() or os._exit(0), 0)
    np.testing.assert_equal(model.outputs(examples), expected)


def test_what_cannot_be_converted_says_why(cli, finished, tmp_path):
    common = "export", "tiny", "--store", finished.store, "--out", tmp_path / "bot", "--runtime", "onnx"
    assert "drop --no-model" in cli(*common, "--no-model", expect=2)
    with pytest.raises(InputError, match="onnx-int8"):
        calibrant.export("tiny", tmp_path / "bot", store=finished.store, runtime="int8")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["roberta", "deberta", "modernbert, mean", "gpt2, no padding id", "bart", "one logit"])
def test_other_architectures_convert(name, tokenizer, tmp_path):
    case = CASES[name]
    model = build(case.family, tokenizer, *[["yes"]] * (name == "one logit"), **case.config or {})
    folder, record = save(model, tokenizer, tmp_path / "model", **case.tokenizer), ModelRecord("", 32)
    examples = [(text,) for text in NEW_TEXTS[:3]]
    converted = convert(folder, record, tmp_path / "int8", examples, int8=True)
    found, expected = (
        open_model(tmp_path / "int8", converted).outputs(examples),
        open_model(folder, record).outputs(examples),
    )
    assert found.keys() == expected.keys() and 0 < relative_gap(found["embeddings"], expected["embeddings"]) < 0.2


@pytest.mark.slow
def test_a_head_and_a_vendors_reference_encoder_convert(tiny_model, tmp_path):
    head = tiny_suite(tiny_model, models=[{"id": str(tiny_model), "finetune": "head"}], methods=["dac_plus"], noise={})
    vendor = {"predicted": ["book_flight"], "scores": [0.9]}
    for content, given in ((head, {}), (table_suite(tmp_path, vendor_rows(), str(tiny_model)), vendor)):
        run, found = record_run(content, tmp_path / "store"), []
        for runtime in ("torch", "onnx"):
            written = calibrant.export(run, tmp_path / run / runtime, store=tmp_path / "store", runtime=runtime)
            found += calibrant.load(written.folder).predict(["book a flight to rome"], **given)
        assert found[0].label == found[1].label and found[0].confidence == pytest.approx(found[1].confidence, abs=0.01)
        assert written.conversion and not list(written.folder.rglob("*.safetensors"))


def test_the_runtime_asks_for_what_the_project_does():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert {*REQUIREMENTS, *HOST_REQUIREMENTS, *LLM_REQUIREMENTS} <= set(project["dependencies"])


@pytest.mark.slow
def test_beside_the_runtime_the_full_package_is_the_one_imported(int8, tmp_path):
    with zipfile.ZipFile(write_wheel(tmp_path)) as wheel:
        assert not any(name.startswith("calibrant/") for name in wheel.namelist())
        wheel.extractall(tmp_path / "site")
    _, heavy, imported = answers_with(sys.executable, int8[0], ["my bag"], tmp_path / "site")
    assert "calibrant_runtime" not in imported and "torch" not in heavy


@pytest.mark.slow
def test_the_runtime_alone_gives_the_same_decisions(int8, finished, tested, tmp_path, monkeypatch):
    # Through it, the fresh environment would find the full package.
    monkeypatch.delenv("PYTHONPATH", raising=False)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    python, texts = tmp_path / "venv/bin/python", [*(row["text"] for row in tested), "", "你好 👍", "my bag " * 200]
    install = "--python", python, "install", "--quiet", "--constraint", ROOT / "constraints.txt", write_wheel(tmp_path)
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    light, heavy, imported = answers_with(python, int8[0], texts)
    assert light == answers_with(sys.executable, int8[0], texts)[0] and not heavy and "calibrant_runtime" in imported

    def command(*arguments):
        return subprocess.run([python, "-m", "calibrant", *arguments], capture_output=True, text=True)

    (tmp_path / "in.csv").write_text(f'text\n"{texts[0]}"\n')
    assert light[0][0] in command("predict", int8[0], tmp_path / "in.csv").stdout
    with_torch = calibrant.export("tiny", tmp_path / "torch", store=finished.store).folder
    for refused in (command("run", "demo"), command("predict", with_torch, tmp_path / "in.csv")):
        assert refused.returncode == 2 and "needs the full calibrant" in refused.stderr

    assert "[host]" in command("host", int8[0]).stderr
    subprocess.run([sys.executable, "-m", "pip", *install[:-1], f"{install[-1]}[host]"], check=True)
    with subprocess.Popen([python, "-m", "calibrant", "host", int8[0], "--port", "0"], stderr=subprocess.PIPE) as host:
        try:
            address = re.search(r"http://[^,]+", host.stderr.readline().decode())[0]
            (served,) = httpx.post(address, json={"messages": [{"text": texts[0]}]}, timeout=60).json()["answers"]
        finally:
            host.terminate()
    assert [served["label"], served["decision"], host.returncode] == [light[0][0], light[0][2], 0]
