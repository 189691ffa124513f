"""The default recipe."""

import numpy as np
from helpers import plan_of, tiny_suite

from calibrant.models.classifier import Classifier
from calibrant.models.recipe import Recipe
from calibrant.models.training import Trainer


def test_only_a_rate_that_is_left_to_the_default_speeds_up_the_head(tiny_model):
    def speedup(**stated):
        suite = tiny_suite(tiny_model, models=[{"id": str(tiny_model), **stated}])
        return plan_of(suite).subjects[0].finetune.recipe.head_speedup

    assert (speedup(), speedup(epochs=2), speedup(learning_rate=5e-4)) == (10, 10, 1)


def test_the_last_layer_alone_moves_faster(tiny_model):
    classifier = Classifier.pretrained(tiny_model, ["a", "b"], 16, 0)
    before = {name: value.clone() for name, value in classifier.named_parameters()}
    trainer = Trainer(classifier, Recipe(1e-3, 1, warmup=0, weight_decay=0, head_speedup=10))
    trainer.step(classifier.encode([("my flight",), ("a hotel",)]), np.array([0, 1]), 0, 1)
    moved = {name: (value - before[name]).abs().max().item() for name, value in classifier.named_parameters()}
    assert {name for name, step in moved.items() if step > 5e-3} == {"model.classifier.weight", "model.classifier.bias"}
