"""A change recomputes exactly what depends on it."""

import csv
import shutil
from collections import Counter

import numpy as np
import pytest
from helpers import plan_of, run_steps, tiny_suite
from safetensors.numpy import load_file, save_file

from calibrant.catalogue import METHODS
from calibrant.data import DATASETS, Reader
from calibrant.storage.store import Store

CORPUS = DATASETS.get("travel")(Reader(None))


@pytest.fixture(scope="module")
def base(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("reuse")
    dataset = {"name": "own-travel", "out_of_scope": "other"}
    outside = {"train": [], "validation": CORPUS.out_of_scope_own.examples, "test": CORPUS.out_of_scope_test.examples}
    for split, strays in outside.items():
        rows, dataset[split] = getattr(CORPUS, split), str(folder / f"{split}.csv")
        lines = [(text, CORPUS.label_names[label]) for (text,), label in zip(rows.examples, rows.labels, strict=True)]
        with (folder / f"{split}.csv").open("w") as file:
            csv.writer(file).writerows([("text", "label"), *lines, *((text, "other") for (text,) in strays)])
    suite, store = tiny_suite(tiny_model, datasets=[dataset]), Store(folder / "store").create()
    run_steps(suite, store)
    return suite, store


def new_artifacts(base, **changes):
    suite, store = base
    refs = {ref for step in plan_of(suite | changes).steps for ref in step.outputs}
    return Counter(ref.kind for ref in refs if not store.artifacts.has(ref))


def edited(base, tmp_path, split, old, new):
    dataset = base[0]["datasets"][0]
    copy = shutil.copy(dataset[split], tmp_path / "edited.csv")
    assert old in copy.read_text()
    copy.write_text(copy.read_text().replace(old, new, 1))
    return [dataset | {split: str(copy)}]


def test_the_same_suite_needs_nothing(base):
    assert not new_artifacts(base)
    assert not new_artifacts(base, name="renamed", distances=[{"name": "knn", "k": 10}])


def test_paths_are_no_part_of_a_key(base, tmp_path):
    model = base[0]["models"][0]
    moved = model | {"id": str(shutil.copytree(model["id"], tmp_path / "elsewhere"))}
    assert not new_artifacts(base, models=[moved], datasets=edited(base, tmp_path, "train", "text", "Text"))


@pytest.mark.parametrize("method", METHODS.names())
def test_adding_a_method_trains_nothing_and_embeds_only_its_noisy_copies(base, method):
    suite, _ = base
    needed = new_artifacts(base, methods=list(dict.fromkeys([*suite["methods"], method])))
    assert needed.pop("outputs", 0) == (2 if method == "dac_plus" else 0)
    assert needed.keys() <= {"index", "distances", "cell"} and needed["cell"] == (method not in suite["methods"])


def test_settings(base):
    assert new_artifacts(base, distances=[{"name": "knn", "k": 3}]) == {"index": 1, "distances": 5, "cell": 1}
    assert new_artifacts(base, noise={"keyboard": [3, 5]}) == {"texts": 1, "outputs": 1, "distances": 1, "cell": 3}
    assert new_artifacts(base, ood_sizes=[50, 1000]) == {"cell": 1}
    assert new_artifacts(base, oos_rate=0.1) == {"cell": 3}
    slower = new_artifacts(base, models=[base[0]["models"][0] | {"learning_rate": 0.001}])
    assert slower["checkpoint"] == 1 and "texts" not in slower


def test_data(base, tmp_path):
    text = edited(base, tmp_path, "test", "flight from", "plane from")
    assert new_artifacts(base, datasets=text) == {"texts": 2, "outputs": 2, "distances": 2, "cell": 3}
    label = edited(base, tmp_path, "test", ",book_flight", ",book_hotel")
    assert new_artifacts(base, datasets=label) == {"texts": 2, "cell": 3}
    assert new_artifacts(base, datasets=edited(base, tmp_path, "train", " a ", " one "))["checkpoint"] == 1


def test_weights(base, tmp_path):
    model = base[0]["models"][0]
    folder = shutil.copytree(model["id"], tmp_path / "changed")
    weights = load_file(folder / "model.safetensors")
    save_file({name: np.float32(1.01) * value for name, value in weights.items()}, folder / "model.safetensors")
    needed = new_artifacts(base, models=[model | {"id": str(folder)}])
    assert needed["checkpoint"] == 1 and needed["cell"] == 3 and "texts" not in needed


def test_a_fine_tuned_checkpoint_is_used_as_it_is_with_labels_matched_by_name(base):
    suite, store = base
    planned = plan_of(suite).checkpoints[0]
    ready = {"id": str(store.artifacts.path(planned.checkpoint.finetune.ref)), "max_length": 32}
    backwards = ready | {"labels": [name.upper() for name in CORPUS.label_names[::-1]]}

    def accuracy(model):
        changed = suite | {"models": [model], "methods": ["uncalibrated"]}
        assert "finetune" not in [step.stage for step in run_steps(changed, store)]
        return store.artifacts.facts(plan_of(changed).checkpoints[0].cells[0].step.ref)["figures"][0]["value"]

    assert accuracy(ready) == store.artifacts.facts(planned.cells[0].step.ref)["figures"][0]["value"] > 0.3
    assert accuracy(backwards) < 0.15
