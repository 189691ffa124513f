"""What keeps an unattended store working, where no server is needed to show it."""

import json
import os
import socket
import threading
from concurrent.futures import Future
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.resources import files
from types import SimpleNamespace

import pytest
from helpers import ROOT, command, outputs_suite, plan_of, record_run, sql, write_suite

from calibrant.errors import InputError, RunError
from calibrant.flows.planning.plan import check_suite_name
from calibrant.flows.run.runners import StepRunner
from calibrant.flows.run.scheduling import run_steps
from calibrant.flows.servers.services import HOST, free_port, only_serving
from calibrant.storage import mlflow_mirror
from calibrant.storage.artifacts import Ref
from calibrant.storage.runs import history
from calibrant.storage.store import Store
from calibrant.suites.loading import suite_from_options
from calibrant.tasks.side_process import run_aside, stop_side_processes


def test_two_files_of_one_name_are_kept_apart_but_an_edited_or_moved_suite_is_the_same(tmp_path):
    store, content = Store(tmp_path / "store"), outputs_suite(tmp_path)
    run_id = record_run(content | {"name": "shop"}, store.root)
    del content["name"]
    for folder in ("first", "moved", "other"):
        (tmp_path / folder).mkdir()
    first, moved = (write_suite(tmp_path / folder / "shop.yaml", content) for folder in ("first", "moved"))
    other = write_suite(tmp_path / "other/shop.yaml", content | {"seeds": [1]})
    history.record_start(store, run_id, "shop", "", "", "", str(first))
    check_suite_name(store, suite_from_options(moved))
    with pytest.raises(InputError, match=f"came from {first}, and {other} is another; give this one its own --name"):
        check_suite_name(store, suite_from_options(other))
    (table := tmp_path / "shop.csv").touch()
    with pytest.raises(InputError, match=f"{table} is another"):
        check_suite_name(store, suite_from_options(predictions=table))

    for name in ("shop", "second"):
        for named in (suite_from_options(other, name=name), suite_from_options(predictions=table, name=name)):
            assert named.name == name
            check_suite_name(store, named)
    check_suite_name(store, suite_from_options(write_suite(other, content | {"name": "shop"})))
    check_suite_name(store, suite_from_options(write_suite(first, content | {"seeds": [2]})))


@pytest.mark.slow
def test_the_command_refuses_a_namesake_until_it_is_given_a_name(prefect_env, tmp_path):
    content = {key: value for key, value in outputs_suite(tmp_path).items() if key != "name"}
    (tmp_path / "other").mkdir()
    first = write_suite(tmp_path / "own.yaml", content)
    other = write_suite(tmp_path / "other/own.yaml", content | {"seeds": [1]})
    flags = "--store", tmp_path / "store"
    command("run", first, *flags, env=prefect_env)
    assert "--name own if they are the same" in command("run", other, *flags, env=prefect_env, expect=2)[1]
    command("run", other, "--name", "second", *flags, env=prefect_env)
    assert [run["suite"] for run in sql(tmp_path / "store", "FROM runs ORDER BY started_at")] == ["own", "second"]


def test_serve_refuses_bad_input_before_it_starts_anything(cli, tmp_path):
    store = "--store", tmp_path
    assert "needs a suite" in cli("serve", "--cron", "0 2 * * *", *store, expect=2)
    assert "is not a schedule" in cli("serve", "demo", "--cron", "0 25 * * *", *store, expect=2)
    assert "time zone" in cli("serve", "demo", "--timezone", "Paris", *store, expect=2)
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


@pytest.mark.slow
def test_only_the_first_call_to_mlflow_is_impatient(tmp_path, monkeypatch):
    class Slow(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            threading.Event().wait(0 if "search" in self.path else 6)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"experiment_id": "7"}).encode())

    with HTTPServer((HOST, 0), Slow) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://{HOST}:{server.server_port}")
        try:
            assert mlflow_mirror.open_client(Store(tmp_path)).create_experiment("slow") == "7"
        finally:
            server.shutdown()


def test_a_failure_stops_only_the_steps_that_depend_on_it(tmp_path):
    def step(name, *needs):
        inputs, outputs = [Ref("cell", need) for need in needs], [Ref("cell", name)]
        return SimpleNamespace(name=name, role="CPU", inputs=inputs, outputs=outputs)

    class AtOnce(StepRunner):
        def submit(self, step, run_id, after):
            future = Future()
            future.set_exception(RunError("no")) if step.name == "bad" else future.set_result({})
            return SimpleNamespace(wrapped_future=future, result=future.result)

    steps = [step("first"), step("bad", "first"), step("child", "bad"), step("grandchild", "child"), step("other")]
    outcomes = run_steps(steps, AtOnce(Store(tmp_path)), "run", print)
    ended = {each.step.name: (each.status, each.error) for each in outcomes}
    blocked = dict.fromkeys(("child", "grandchild"), ("blocked", "not run, because bad failed"))
    assert ended == {"first": ("done", None), "bad": ("failed", "no"), "other": ("done", None), **blocked}


@pytest.mark.slow
def test_noise_in_a_side_process_gives_the_same_texts(finished, store_copy):
    store = Store(store_copy)
    first, second, *_ = [step for step in plan_of(finished.content).steps if step.stage == "corrupt"]
    expected = first.noisy.read(store.artifacts).examples
    store.artifacts.remove(first.noisy.ref)
    try:
        process = run_aside(first, store)
        assert process != os.getpid() and first.noisy.read(store.artifacts).examples == expected
        for texts in (second.clean, second.noisy):
            store.artifacts.remove(texts.ref)
        with pytest.raises(RunError, match="FileNotFoundError"):
            run_aside(second, store)
    finally:
        stop_side_processes()
    with pytest.raises(ProcessLookupError):
        os.kill(process, 0)
