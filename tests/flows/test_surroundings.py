"""Runs among other people's settings, in odd folders, and beside servers that go away."""

import shutil
import signal
import socket
from contextlib import ExitStack

import pytest
from distributed import Client
from helpers import (
    command,
    finish,
    in_prefect,
    outputs_suite,
    processes_in,
    running,
    sql,
    stall_env,
    wait_until,
    write_suite,
)

from calibrant.flows.servers.prefect_server import prefect_session
from calibrant.flows.servers.services import HOST, free_port
from calibrant.storage.store import Store

pytestmark = pytest.mark.slow


@pytest.fixture
def proxy():
    """The address of a socket that answers nobody, and that nobody may have called when the test ends."""
    with socket.create_server((HOST, 0)) as server:
        yield f"{HOST}:{server.getsockname()[1]}"
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def proxy_env(**given):
    """In both cases, so that the settings of whoever runs the tests count for nothing."""
    values = dict.fromkeys(("http_proxy", "https_proxy", "all_proxy", "no_proxy"), "") | given
    return values | {name.upper(): value for name, value in values.items()}


def test_a_run_in_an_odd_folder_among_foreign_settings_is_stopped_after_its_end(tmp_path, proxy):
    store, marker = tmp_path / "feature%2Fretrain/why?/store", tmp_path / "stalled"
    suite = write_suite(tmp_path / "own.yaml", outputs_suite(tmp_path))
    env = proxy_env(all_proxy=f"socks5://{proxy}", http_proxy=f"http://{proxy}", no_proxy="[::1],::1/128")
    env |= {"PREFECT_API_DATABASE_CONNECTION_URL": f"sqlite+aiosqlite:///{tmp_path}/other.db"}
    env |= {"PREFECT_API_DATABASE_MIGRATE_ON_START": "false"} | stall_env("mirror", marker)
    for stop, code in ((signal.SIGTERM, 143), (signal.SIGKILL, -9)):
        with running("run", suite, "--store", store, module="faults", env=env) as process:
            wait_until(lambda: marker.exists() or process.poll() is not None)
            process.send_signal(stop)
            assert "Copying to MLflow" in finish(process, expect=code)[1]
        wait_until(lambda: not processes_in(tmp_path), 60)
        marker.unlink()
        # So that the next has something to compute, and is a flow run too.
        shutil.rmtree(min(store.glob("artifacts/cell/*")))
    assert sql(store, "SELECT status FROM runs") == [{"status": "completed"}] * 2
    assert in_prefect(store, "SELECT state_type FROM flow_run") == [("COMPLETED",)] * 2
    assert {path.name for path in tmp_path.iterdir()} == {"feature%2Fretrain", "own.yaml", "outputs.npz"}
    assert [path.name for path in (tmp_path / "feature%2Fretrain").iterdir()] == ["why?"]


def test_a_star_in_no_proxy_keeps_its_meaning_and_a_bad_proxy_is_one_line(cli, tmp_path, monkeypatch, proxy):
    from requests.utils import should_bypass_proxies

    store = Store(tmp_path).create()
    for name, value in proxy_env(http_proxy=f"http://{proxy}", no_proxy="*").items():
        monkeypatch.setenv(name, value)
    with prefect_session(store):
        # MLflow's client asks this, and the question sends nothing.
        assert should_bypass_proxies("http://localhost:5000", None)
    for name, value in proxy_env(all_proxy=f"socks4://me:secret@{proxy}").items():
        monkeypatch.setenv(name, value)
    said = cli("run", "demo", "--store", tmp_path, expect=2)
    assert "proxy settings cannot be used" in said and "secret" not in said


def test_workers_serve_a_second_run_and_a_lost_scheduler_is_one_line(tmp_path):
    store, address, marker = tmp_path / "store", f"tcp://{HOST}:{free_port()}", tmp_path / "stalled"
    (tmp_path / "mine.py").write_text(
        "import pathlib, time\nfrom calibrant.calibrators import TemperatureScaling\n\n"
        "class Stalls(TemperatureScaling):\n    def fit(self, *given, **named):\n"
        f"        pathlib.Path({str(marker)!r}).touch()\n        time.sleep(3600)\n"
    )
    content = outputs_suite(tmp_path)
    run = "run", write_suite(tmp_path / "own.yaml", content), "--store", store, "--dask", address
    with ExitStack() as stack:

        def dask(*arguments):
            options = {"module": "dask", "log": tmp_path / "dask.log", "cwd": tmp_path}
            return stack.enter_context(running(*arguments, "--no-dashboard", **options))

        scheduler = dask("scheduler", "--host", address, "--dashboard-address", f"{HOST}:0")
        dask("worker", address, "--host", HOST, "--no-nanny", "--nthreads", 2, "--resources", "CPU=2 GPU=1")
        with Client(address, timeout=90, set_as_default=False) as client:
            client.wait_for_workers(1, 90)
        command(*run)

        write_suite(run[1], content | {"methods": ["ts", "uncalibrated", "mine.py:Stalls"]})
        process = stack.enter_context(running(*run))
        wait_until(lambda: marker.exists() or process.poll() is not None)
        done = "SELECT name FROM task_run WHERE state_type = 'COMPLETED' AND name LIKE '%uncalibrated%'"
        wait_until(lambda: in_prefect(store, done), 30)
        scheduler.kill()
        _, err = finish(process, expect=1, timeout=90)
    assert "Traceback" not in err and f"the Dask scheduler at {address} has gone" in err.splitlines()[-1], err
    assert sql(store, "SELECT DISTINCT method FROM results ORDER BY ALL") == [
        {"method": "ts"},
        {"method": "uncalibrated"},
    ]
    assert sql(store, "FROM failures WHERE message LIKE '%has gone%'")
    assert sql(store, "FROM steps WHERE step LIKE '%uncalibrated%' AND status = 'done'")


def test_like_warnings_are_one_line(cli, tmp_path):
    content = outputs_suite(tmp_path) | {"datasets": [{"name": name} for name in "abcd"], "calibration_size": 20}
    _, err = cli("plan", write_suite(tmp_path / "own.yaml", content), "--store", tmp_path / "store")
    assert err.count("warning:") == 1 and "(and 3 more like it)" in err
