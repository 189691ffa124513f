"""What every format of a model's folder promises."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from checkpoints import LABELS, as_setfit, checkpoint_of, overwrite, store_in, suite
from helpers import run_steps
from safetensors.torch import load_file
from sklearn.linear_model import LogisticRegression

from calibrant.errors import InputError
from calibrant.models.formats import FLAGS, ModelRecord, open_model
from calibrant.tasks.embed import Embed, PlannedModel
from calibrant.tasks.step import StepContext


@pytest.fixture(scope="module")
def made(tmp_path_factory, tiny_model):
    """A store, a set of texts in it, and models whose outputs for those texts are stored."""
    folder = tmp_path_factory.mktemp("formats")
    store, setfit = store_in(folder), shutil.copytree(tiny_model, folder / "setfit")
    as_setfit(setfit, LogisticRegression().fit(np.eye(6, 32), LABELS * 2))

    def run(model, **options):
        run_steps(content := suite(folder, model, **options), store)
        return checkpoint_of(content)

    tuned = run(tiny_model, epochs=1, max_length=32)
    models = {
        "fine-tuned": tuned.model,
        "ready": run(tuned.model.folder(store.artifacts)).model,
        "head": run(tiny_model, finetune="head", prefix="flight: ").model,
        "setfit": run(setfit, trust_pickle=True).model,
        "encoder": PlannedModel.encoder(str(tiny_model), prefix="flight: "),
    }
    Embed("encoder", models["encoder"], (tuned.data.calibration,)).run(StepContext(store))
    return store.artifacts, tuned.data.calibration, models


@pytest.mark.parametrize("name", ["fine-tuned", "ready", "head", "setfit", "encoder"])
def test_a_copied_folder_and_its_record_give_the_stored_columns(name, made, tmp_path):
    artifacts, texts, models = made
    planned, form = models[name], models[name].format
    form.copy(planned.folder(artifacts), tmp_path)
    record = ModelRecord.from_json(json.loads(json.dumps(planned.record(artifacts).to_json())))
    assert (record.kind, record.fingerprint) == (name.replace("fine-tuned", "ready"), form.fingerprint(tmp_path))

    model, examples = open_model(tmp_path, record), texts.read(artifacts).examples[:6]
    together, alone = model.outputs([*examples, ("",), ("flight " * 500,)]), [model.outputs([e]) for e in examples]
    assert tuple(together) == form.columns + (FLAGS if "logits" in form.columns else ())
    for column in form.columns:
        values = together[column]
        assert values.dtype == np.float32 and len(values) == 8 and np.isfinite(values).all()
        np.testing.assert_allclose(values[:6], planned.read(artifacts, texts, column)[:6], atol=1e-4)
        np.testing.assert_allclose(values[:6], np.concatenate([each[column] for each in alone]), atol=1e-4)
    assert len(np.unique(together["embeddings"], axis=0)) == 8

    for path in form.files(tmp_path):
        before = form.fingerprint(tmp_path)
        path.write_bytes(path.read_bytes() + b" ")
        assert form.fingerprint(tmp_path) != before


@pytest.mark.parametrize("name", ["head", "setfit", "fine-tuned", "encoder", "pickled weights"])
def test_an_open_model_owes_nothing_more_to_its_folder(name, made, tmp_path):
    artifacts, _, models = made
    planned = models.get(name, models["ready"])
    planned.format.copy(planned.folder(artifacts), folder := tmp_path / "served")
    if name == "pickled weights":
        torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
        (folder / "model.safetensors").unlink()
    model, examples = open_model(folder, record := planned.record(artifacts)), [("my bag",), ("a flight",)]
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


def test_the_formats_import_no_torch():
    code = "import sys, calibrant.models.formats; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
