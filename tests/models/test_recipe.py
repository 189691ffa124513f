"""The default recipe, and its precision."""

from pathlib import Path

import numpy as np
import pytest
from checkpoints import checkpoint_of
from helpers import tiny_suite

from calibrant.flows.planning.plan import make_plan
from calibrant.models.network import TransformerNetwork
from calibrant.models.recipe import Recipe
from calibrant.models.training.finetune import Trainer
from calibrant.storage.store import Store
from calibrant.suites.loading import parse_suite


def test_only_a_rate_that_is_left_to_the_default_speeds_up_the_head(tiny_model):
    def speedup(**stated):
        suite = tiny_suite(tiny_model, models=[{"id": str(tiny_model), **stated}])
        return checkpoint_of(suite).finetune.recipe.head_speedup

    assert (speedup(), speedup(epochs=2), speedup(learning_rate=5e-4)) == (10, 10, 1)


def test_the_last_layer_alone_moves_faster(tiny_model):
    network = TransformerNetwork.pretrained(tiny_model, ["a", "b"], 16, 0)
    before = {name: value.clone() for name, value in network.named_parameters()}
    trainer = Trainer(network, Recipe(1e-3, 1, warmup=0, weight_decay=0, head_speedup=10))
    trainer.step(network.tokenise([("my flight",), ("a hotel",)]), np.array([0, 1]), 0, 1)
    moved = {name: (value - before[name]).abs().max().item() for name, value in network.named_parameters()}
    assert {name for name, step in moved.items() if step > 5e-3} == {"model.classifier.weight", "model.classifier.bias"}


def precisions_of(model, device, fastest, artifacts=None, **stated):
    suite = parse_suite(tiny_suite(model, models=[{"id": str(model), **stated}]), Path.cwd(), "suite")
    checkpoint = make_plan(suite, None, device, fastest, artifacts).checkpoints[0].checkpoint
    return checkpoint.finetune.recipe.precision, checkpoint.model.precision


@pytest.mark.parametrize(
    ("device", "fastest", "stated", "expected"),
    [
        ("cpu", "float32", "auto", ("float32", "float32")),
        ("cpu", "bfloat16", "auto", ("bfloat16", "float32")),
        ("NVIDIA H100, cpu", "bfloat16", "auto", ("bfloat16", "float32")),
        ("NVIDIA H100", "bfloat16", "auto", ("bfloat16", "bfloat16")),
        ("cpu", "bfloat16", "float32", ("float32", "float32")),
        ("cpu", "float32", "bfloat16", ("bfloat16", "bfloat16")),
    ],
)
def test_a_cpu_lowers_precision_for_training_alone(device, fastest, stated, expected, tiny_model):
    assert precisions_of(tiny_model, device, fastest, precision=stated) == expected


@pytest.mark.parametrize(("first", "then"), [("float32", "bfloat16"), ("bfloat16", "float32")])
def test_a_store_that_moves_to_another_cpu_keeps_its_checkpoint(first, then, tiny_model, tmp_path):
    artifacts = Store(tmp_path).create().artifacts
    suite = parse_suite(tiny_suite(tiny_model, models=[str(tiny_model)]), Path.cwd(), "suite")
    artifacts.ensure(make_plan(suite, None, "cpu", first).checkpoints[0].checkpoint.finetune.ref, lambda folder: {})
    assert precisions_of(tiny_model, "cpu", then, artifacts) == (first, "float32")
    assert precisions_of(tiny_model, "cpu", then, artifacts, precision=then) == (then, then)
