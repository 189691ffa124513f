"""What a model does differently on a GPU, tried on the CPU and on torch's meta device."""

import threading

import numpy as np
import pytest
import torch

from calibrant.models import formats
from calibrant.models.devices import without_cudnn_attention
from calibrant.models.fast import packing
from calibrant.models.network import TransformerNetwork
from calibrant.models.recipe import Recipe
from calibrant.models.tokens import Tokens
from calibrant.models.training.finetune import fine_tune

EXAMPLES = [("book my flight",), ("a hotel for two nights",), ("cancel it",), ("cancel it",), ("my bag",), ("👎",)]


@pytest.fixture
def network(tiny_model):
    return TransformerNetwork.pretrained(tiny_model, ["a", "b"], 16, 0)


def test_cudnns_attention_is_off_only_while_a_model_computes(network):
    seen = []
    network.register_forward_hook(lambda *_: seen.append(torch.backends.cuda.cudnn_sdp_enabled()))
    network.outputs(EXAMPLES)
    fine_tune(network, EXAMPLES, np.arange(6) % 2, Recipe(1e-3, 1))
    assert seen == [False, False] and torch.backends.cuda.cudnn_sdp_enabled()


def test_a_step_that_ends_leaves_it_off_for_another_gpus_step():
    first, second = without_cudnn_attention(), without_cudnn_attention()
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_the_next_chunk_is_tokenised_while_a_gpu_computes(network, monkeypatch):
    monkeypatch.setattr(formats, "_ROWS_PER_CHUNK", 2)
    expected, tokenised, waits = network.outputs(EXAMPLES), threading.Semaphore(0), []
    tokenise = network.tokenise

    def on_gpu(texts):
        # The first chunk waits for its own tokens and the second's, and the second for the third's.
        waits.extend(tokenised.acquire(timeout=10) for _ in range({0: 2, 2: 1, 3: 0}[len(waits)]))
        return network._columns(network._padded(texts))

    monkeypatch.setattr(network, "tokenise", lambda examples: (tokenise(examples), tokenised.release())[0])
    monkeypatch.setattr(network, "forward", on_gpu)
    monkeypatch.setattr(TransformerNetwork, "device", torch.device("cuda"))
    network.model.set_attn_implementation("sdpa")
    done = []
    found = network.outputs(EXAMPLES, done.append)
    assert waits == [True] * 3 and sum(done) == len(EXAMPLES) and found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, atol=1e-5)


@pytest.mark.parametrize(
    ("lengths", "is_tight"),
    [([8] * 31 + [30], False), ([8] * 31 + [200], True), ([30] * 1000 + [33], False)],
    ids=["short texts", "one long text", "sorted texts"],
)
def test_off_the_cpu_only_a_batch_with_much_padding_is_packed(lengths, is_tight):
    texts = [Tokens(np.ones(length, np.int32), np.zeros(length, np.int8)) for length in lengths]
    assert len(packing.Pack(texts, torch.device("cpu")).token_ids) == sum(lengths)
    pack = packing.Pack(texts, torch.device("meta"))
    assert len(pack.token_ids) == (sum(lengths) if is_tight else len(lengths) * max(lengths))
    states = torch.empty(len(pack.token_ids), 4, device="meta")
    assert pack.in_row(pack.on_grid(states)).shape == states.shape and pack.mean(states).shape == (len(lengths), 4)
