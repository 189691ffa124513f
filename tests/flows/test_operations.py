"""What keeps an unattended store working, where no server is needed to show it."""

import json
import logging
import os
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.resources import files

import pytest
from helpers import ROOT, plan_of, sql, tiny_suite, write_suite

from calibrant.errors import InputError, RunError
from calibrant.flows.planning.plan import make_plan
from calibrant.flows.servers.services import HOST, free_port, only_serving
from calibrant.flows.suite_identity import refuse_namesake
from calibrant.storage import mlflow_mirror
from calibrant.storage.runs import history
from calibrant.storage.store import Store
from calibrant.suites.loading import load_suite, suite_from_options
from calibrant.tasks import devices
from calibrant.tasks.side_process import run_aside, stop_side_processes


def check_name(store, suite):
    refuse_namesake(Store(store), make_plan(suite, None, "cpu", "float32"))


def test_a_namesake_is_refused_but_an_edited_or_moved_suite_is_the_same(finished, tiny_model, store_copy, tmp_path):
    edited = finished.content | {"seeds": [1]}
    check_name(store_copy, load_suite(str(write_suite(tmp_path / "moved.yaml", edited))))
    unnamed = {key: value for key, value in edited.items() if key != "name"}
    with pytest.raises(InputError, match="or `name: tiny` if they are the same"):
        check_name(store_copy, load_suite(str(write_suite(tmp_path / "tiny.yaml", unnamed))))

    rows = [f"invoice {number} is {label},{label}" for number in range(150) for label in ("paid", "late")]
    (billing := tmp_path / "tiny.csv").write_text("\n".join(["text,label", *rows]))
    with pytest.raises(InputError, match=f"came from {finished.suite}, and {billing} is another; rename the file"):
        check_name(store_copy, suite_from_options(data=billing, model=tiny_model))
    rewritten = tiny_suite(tiny_model, datasets=[{"name": "billing", "file": str(billing)}], methods=["ts"])
    suite = load_suite(str(write_suite(tmp_path / "rewritten.yaml", rewritten)))
    with pytest.raises(InputError, match="a `name:` of its own"):
        check_name(store_copy, suite)
    # Once the store knows the file, it may be edited beyond recognition.
    history.record_start(
        Store(store_copy), sql(store_copy, "FROM runs")[0]["run_id"], "tiny", "", "", "", str(suite.origin.path)
    )
    check_name(store_copy, suite)


def test_serve_refuses_bad_input_before_it_starts_anything(cli, tmp_path):
    store = "--store", tmp_path
    assert "needs a suite" in cli("serve", "--cron", "0 2 * * *", *store, expect=2)
    assert "is not a schedule" in cli("serve", "demo", "--cron", "0 25 * * *", *store, expect=2)
    assert "is not a schedule" in cli("serve", "demo", "--cron", "0 2 * * *", "--timezone", "Paris", *store, expect=2)
    assert "no suite file" in cli("serve", tmp_path / "absent.yaml", *store, expect=2)
    with only_serving(Store(tmp_path).create()):
        assert "already being served" in cli("serve", *store, expect=2)


def test_a_port_just_closed_is_taken_again_but_not_one_in_use():
    with socket.create_server((HOST, 0)) as server:
        port = server.getsockname()[1]
        assert free_port(port) != port
        with socket.create_connection((HOST, port)):
            server.accept()[0].close()
    assert free_port(port) == port


def test_no_packaged_file_is_a_link_which_a_zip_would_turn_into_text():
    packages = [ROOT / name for name in ("dashboards", "flows", "storage", "tasks", "src/calibrant")]
    assert not [path for package in packages for path in package.rglob("*") if path.is_symlink() and path.is_file()]
    assert files("calibrant.flows").joinpath("prefect.yaml").read_text() == (ROOT / "prefect.yaml").read_text()


def test_only_the_first_call_to_mlflow_is_impatient(tmp_path, monkeypatch):
    class Slow(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            threading.Event().wait(0 if "search" in self.path else 2.5)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"experiment_id": "7"}).encode())

    monkeypatch.setattr(mlflow_mirror, "_SECONDS_TO_ANSWER", 2)
    with HTTPServer((HOST, 0), Slow) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://{HOST}:{server.server_port}")
        try:
            assert mlflow_mirror.open_client(Store(tmp_path)).create_experiment("slow") == "7"
        finally:
            server.shutdown()


def test_a_gpu_that_cuda_cannot_start_gives_one_line_and_the_cpu(monkeypatch, caplog):
    import torch

    if torch.cuda.is_available():
        pytest.skip("CUDA starts here")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with caplog.at_level(logging.WARNING, "calibrant"):
        assert devices.local_devices.__wrapped__() == ("cpu",)
    (line,) = caplog.messages
    assert line.startswith("warning: CUDA cannot start on cuda:0, cuda:1 (") and "\n" not in line


def test_noise_in_a_side_process_gives_the_same_texts(finished, store_copy):
    store = Store(store_copy)
    first, second, *_ = [step for step in plan_of(finished.content).steps if step.stage == "corrupt"]
    expected = first.noisy.read(store.artifacts).examples
    store.artifacts.remove(first.noisy.ref)
    try:
        process = run_aside(first, store)
        assert process != os.getpid() and first.noisy.read(store.artifacts).examples == expected
        shutil.rmtree(store.artifacts.path(second.clean.ref))
        with pytest.raises(RunError, match="FileNotFoundError"):
            run_aside(second, store)
    finally:
        stop_side_processes()
    with pytest.raises(ProcessLookupError):
        os.kill(process, 0)
