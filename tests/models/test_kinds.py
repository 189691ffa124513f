"""The contract that every kind of model keeps."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from checkpoints import as_setfit, overwrite
from helpers import plan_of
from safetensors.torch import load_file
from sklearn.linear_model import LogisticRegression

from calibrant.errors import InputError
from calibrant.models.formats import FLAGS, FORMATS, ONNX, TABLE, ModelRecord, open_model
from calibrant.storage.store import Store
from calibrant.tasks.embed import Checkpoint, Embed
from calibrant.tasks.step import StepContext


@pytest.fixture(scope="module")
def made(tmp_path_factory, tiny_model):
    """A store, a set of texts in it, and a checkpoint of each kind with weights."""
    store = Store(tmp_path_factory.mktemp("kinds")).create()

    def subject(**model):
        plan = plan_of({"name": "kinds", "datasets": ["travel"], "models": [model], "methods": ["ts"]})
        for step in plan.missing(store.artifacts):
            if step.stage in ("prepare", "finetune"):
                step.run(StepContext(store))
        return plan.checkpoints[0]

    tuned = subject(id=str(tiny_model), epochs=1, max_length=32)
    names = tuned.classes.names
    setfit = shutil.copytree(tiny_model, tmp_path_factory.mktemp("setfit") / "model")
    as_setfit(setfit, LogisticRegression().fit(np.eye(32)[: 2 * len(names)], names * 2))
    checkpoints = {
        "head": subject(id=str(tiny_model), finetune="head", prefix="flight: ").checkpoint,
        "setfit": subject(id=str(setfit), trust_pickle=True).checkpoint,
        "fine_tuned": tuned.checkpoint,
        "ready": subject(id=str(tuned.checkpoint.folder(store.artifacts))).checkpoint,
        "encoder": Checkpoint.encoder(str(tiny_model), prefix="flight: "),
    }
    return store, tuned.data.calibration, checkpoints


@pytest.mark.parametrize("name", [name for name, kind in FORMATS.items() if kind not in (TABLE, ONNX)])
def test_a_copied_folder_and_its_record_give_the_stored_columns(name, made, tmp_path):
    (store, texts, checkpoints), kind = made, FORMATS[name]
    checkpoint, artifacts = checkpoints[name], store.artifacts
    assert checkpoint.kind == name and kind.trains == (checkpoint.model.head is None and name != "encoder")
    Embed(name, checkpoint, (texts,)).run(StepContext(store))
    kind.copy(checkpoint.folder(artifacts), tmp_path)
    record = ModelRecord.from_json(json.loads(json.dumps(checkpoint.record(artifacts).to_json())))
    assert kind.fingerprint(tmp_path) == record.fingerprint

    model, examples = open_model(tmp_path, record), texts.read(artifacts).examples[:6]
    together, alone = model.outputs([*examples, ("",), ("flight " * 500,)]), [model.outputs([e]) for e in examples]
    assert tuple(together) == kind.columns + (FLAGS if "logits" in kind.columns else ())
    for column in kind.columns:
        values = together[column]
        assert values.dtype == np.float32 and len(values) == 8 and np.isfinite(values).all()
        np.testing.assert_allclose(values[:6], checkpoint.read(artifacts, texts, column)[:6], atol=1e-4)
        np.testing.assert_allclose(values[:6], np.concatenate([each[column] for each in alone]), atol=1e-4)
    assert len(np.unique(together["embeddings"], axis=0)) == 8

    for path in kind.files(tmp_path):
        before = kind.fingerprint(tmp_path)
        path.write_bytes(path.read_bytes() + b" ")
        assert kind.fingerprint(tmp_path) != before


@pytest.mark.parametrize("name", ["head", "setfit", "fine_tuned", "encoder", "pickled weights"])
def test_an_open_model_owes_nothing_more_to_its_folder(name, made, tmp_path):
    checkpoint, artifacts = made[2].get(name, made[2]["ready"]), made[0].artifacts
    FORMATS[checkpoint.kind].copy(checkpoint.folder(artifacts), folder := tmp_path / "served")
    if name == "pickled weights":
        torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
        (folder / "model.safetensors").unlink()
    model, examples = open_model(folder, record := checkpoint.record(artifacts)), [("my bag",), ("a flight",)]
    expected = open_model(folder, record).outputs(examples)
    overwrite(folder)
    np.testing.assert_equal(model.outputs(examples), expected)


def test_a_released_record_is_written_as_it_was_read():
    entry = {"fingerprint": "abc", "max_length": 32, "precision": "float32"}
    assert ModelRecord.from_json(entry).to_json() == entry
    assert ModelRecord.from_json(entry | {"epochs": 3}) == ModelRecord("abc", 32)


def test_a_kind_from_a_later_release_is_named(tmp_path):
    with pytest.raises(InputError, match=r"'quantum'.*upgrade"):
        open_model(tmp_path, ModelRecord("abc", 32, kind="quantum"))


def test_the_registry_imports_no_torch():
    code = "import sys, calibrant.models.formats; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
