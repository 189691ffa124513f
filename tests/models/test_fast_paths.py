"""The fast paths of training and inference give what torch's plain ones give."""

import platform
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import torch

from calibrant.models.devices import describe_device
from calibrant.models.formats import ModelRecord, open_model
from calibrant.models.network import TransformerNetwork
from calibrant.models.recipe import Recipe
from calibrant.models.training import finetune

EXAMPLES = [("book my flight",), ("a hotel for two nights",), ("cancel it",), ("where is my bag",)] * 3
LABELS = np.array([0, 1, 0, 1] * 3)


@pytest.fixture
def onednn(monkeypatch):
    """As on a CPU where it is the faster."""
    if not torch.backends.mkldnn.is_available() or platform.machine() != "x86_64":
        pytest.skip("needs oneDNN on x86")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": "AMD", "avx512_f": True}, raising=False)


def fresh(model):
    return TransformerNetwork.pretrained(model, ["a", "b"], 16, 0)


def test_laid_out_weights_give_the_same_outputs(tiny_model, onednn):
    network = fresh(tiny_model)
    plain = network.outputs(EXAMPLES)
    network.on_device("cpu")
    assert any("forward" in vars(layer) for layer in network.modules())
    for name, values in network.outputs(EXAMPLES).items():
        np.testing.assert_allclose(values, plain[name], atol=1e-5)


def test_a_torch_that_cannot_describe_the_cpu_runs_in_the_same_precision(tiny_model, monkeypatch):
    record, before = ModelRecord("", 16, kind="encoder"), describe_device()
    expected = open_model(tiny_model, record).outputs(EXAMPLES)["embeddings"]
    monkeypatch.delattr(torch.cpu, "get_capabilities", raising=False)
    np.testing.assert_allclose(open_model(tiny_model, record).outputs(EXAMPLES)["embeddings"], expected, atol=1e-5)
    assert describe_device()[1] == (before[1] if sys.platform == "linux" else "float32")


def test_training_only_the_used_tokens_gives_the_same_weights(tiny_model, monkeypatch):
    def trained():
        network = fresh(tiny_model)
        finetune.fine_tune(network, EXAMPLES, LABELS, Recipe(1e-3, 2, batch_size=4, weight_decay=5.0))
        return network.state_dict()

    fast = trained()
    monkeypatch.setattr(finetune, "used_tokens_only", lambda *_: nullcontext())
    torch.testing.assert_close(fast, trained(), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("limit", [1e-3, 1e3])
def test_the_optimizer_sees_gradients_clipped_as_torch_clips_them(limit, tiny_model):
    network = fresh(tiny_model)
    for module in network.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
    trainer = finetune.Trainer(network, Recipe(1e-3, 1, max_grad_norm=limit))
    texts = network.tokenise(EXAMPLES)
    trainer.gradients(texts, LABELS, 12, seed=0)
    weights = [each for each in network.parameters() if each.grad is not None]
    norm = torch.nn.utils.get_total_norm([each.grad for each in weights]).item()
    trainer.step(texts, LABELS, 0, 1)
    # After one step, Adam's first moment is a tenth of the gradient.
    seen = 10 * torch.nn.utils.get_total_norm([trainer.optimizer.state[each]["exp_avg"] for each in weights]).item()
    assert 1e-3 < norm < 1e3 and seen == pytest.approx(min(norm, limit), rel=1e-3)
