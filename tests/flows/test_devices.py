"""GPUs that are busy, broken or old, as torch would report them."""

import logging
import socket
from pathlib import Path

import pytest
import torch
from filelock import FileLock, Timeout
from helpers import tiny_suite

import calibrant
from calibrant.flows.planning.plan import make_plan
from calibrant.flows.run.runners import StepRunner
from calibrant.models import devices
from calibrant.storage.store import Store
from calibrant.suites.loading import parse_suite

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA starts here")


@pytest.fixture
def two_broken_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    devices.local_devices.cache_clear()
    yield
    devices.local_devices.cache_clear()


def test_gpus_are_probed_only_once_their_lock_is_held(two_broken_gpus, tmp_path, monkeypatch, caplog):
    store, probes = Store(tmp_path).create(), []

    def probe(*_, device):
        with pytest.raises(Timeout):
            FileLock(store.work / f"gpus-{socket.gethostname()}.lock").acquire(timeout=0)
        probes.append(device)
        raise RuntimeError("out of memory")

    monkeypatch.setattr(torch, "ones", probe)
    with StepRunner(store) as runner, runner.gpu_lock():
        runner.describe()
    assert probes == ["cuda:0", "cuda:1"]
    assert caplog.messages[-1].endswith("run again once it is free")


def test_an_export_on_gpus_that_cannot_compute_gives_one_line_and_uses_the_cpu(finished, tmp_path, request, caplog):
    folder = calibrant.export("latest", tmp_path / "bot", method="ts", store=finished.store).folder
    expected = calibrant.load(folder).predict(["my bag is lost"])
    request.getfixturevalue("two_broken_gpus")
    request.getfixturevalue("monkeypatch").setattr(torch.cuda, "is_available", lambda: True)
    with caplog.at_level(logging.WARNING, "calibrant"):
        assert calibrant.load(folder).predict(["my bag is lost"]) == expected
    (line,) = caplog.messages
    assert line.startswith("warning: CUDA cannot start on cuda:0, cuda:1 (") and "\n" not in line
    assert line.endswith("install a torch built for this GPU and its driver")


@pytest.mark.parametrize(("generation", "precision"), [(7, "float16"), (8, "bfloat16")])
def test_a_card_that_emulates_bfloat16_gets_a_warning(generation, precision, tiny_model, monkeypatch):
    monkeypatch.setattr(devices, "local_devices", lambda: ("cuda:0",))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "the card")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (generation, 0))
    assert devices.describe_device() == ("the card", precision)
    content = tiny_suite(tiny_model)
    content["models"][0]["precision"] = "bfloat16"
    plan = make_plan(parse_suite(content, Path.cwd(), "suite"), None, "the card", precision)
    assert ("the card only emulates bfloat16" in str(plan.problems)) == (precision == "float16")
