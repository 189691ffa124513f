"""The fast paths of training and inference give what torch's plain ones give."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

from calibrant.models import cpu_layers, training
from calibrant.models.classifier import Classifier
from calibrant.models.inference import infer
from calibrant.models.recipe import Recipe

EXAMPLES = [("book my flight",), ("a hotel for two nights",), ("cancel it",), ("where is my bag",)] * 3
LABELS = np.array([0, 1, 0, 1] * 3)


@pytest.fixture
def onednn(monkeypatch):
    """As on a CPU where it is the faster."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(cpu_layers, "_is_faster_in_onednn", lambda body, precision: True)


def fresh(model):
    return Classifier.pretrained(model, ["a", "b"], 16, 0)


def gradients(model):
    classifier = fresh(model)
    training.Trainer(classifier.eval(), Recipe(0, 1)).gradients(classifier.encode(EXAMPLES), LABELS, 12, seed=0)
    return [weights.grad for weights in classifier.parameters()]


def test_onednn_gives_the_same_gradients(tiny_model, onednn, monkeypatch):
    fast = gradients(tiny_model)
    monkeypatch.setattr(cpu_layers, "_is_faster_in_onednn", lambda body, precision: False)
    torch.testing.assert_close(fast, gradients(tiny_model), atol=1e-5, rtol=1e-3)


def test_laid_out_weights_give_the_same_outputs(tiny_model, onednn):
    classifier = fresh(tiny_model)
    plain = next(infer(classifier, EXAMPLES))
    cpu_layers.lay_out_weights(classifier.model.base_model, "float32")
    assert any("forward" in vars(layer) for layer in classifier.modules())
    for name, values in next(infer(classifier, EXAMPLES)).items():
        np.testing.assert_allclose(values, plain[name], atol=1e-5)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_drops_its_share_keeps_the_mean_and_follows_the_seed(rate):
    def dropped(seed):
        torch.manual_seed(seed)
        return cpu_layers.dropout(torch.ones(333, 301), rate)

    assert (dropped(0) == 0).float().mean().item() == pytest.approx(rate, abs=0.005)
    assert dropped(0).mean().item() == pytest.approx(1, abs=0.01)
    assert dropped(0).equal(dropped(0)) and not dropped(0).equal(dropped(1))


def test_training_only_the_used_tokens_gives_the_same_weights(tiny_model, monkeypatch):
    def trained():
        classifier = fresh(tiny_model)
        training.fine_tune(classifier, EXAMPLES, LABELS, Recipe(1e-3, 2, batch_size=4, weight_decay=5.0))
        return classifier.state_dict()

    fast = trained()
    monkeypatch.setattr(training, "used_tokens_only", lambda *_: nullcontext())
    torch.testing.assert_close(fast, trained(), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("limit", [1e-3, 1e3])
def test_the_optimizer_sees_gradients_clipped_as_torch_clips_them(limit, tiny_model):
    classifier = fresh(tiny_model)
    trainer = training.Trainer(classifier.eval(), Recipe(1e-3, 1, max_grad_norm=limit))
    trainer.gradients(classifier.encode(EXAMPLES), LABELS, 12, seed=0)
    weights = [each for each in classifier.parameters() if each.grad is not None]
    norm = torch.nn.utils.get_total_norm([each.grad for each in weights]).item()
    trainer._clip_gradients()
    trainer.optimizer.step()
    # After one step, Adam's first moment is a tenth of the gradient.
    seen = 10 * torch.nn.utils.get_total_norm([trainer.optimizer.state[each]["exp_avg"] for each in weights]).item()
    assert 1e-3 < norm < 1e3 and seen == pytest.approx(min(norm, limit), rel=1e-3)
