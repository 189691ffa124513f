"""Dask clusters, for real."""

from contextlib import ExitStack

import pytest
from distributed import Client
from helpers import FIGURES, command, finish, processes_in, running, sql, stall_env, wait_until

from calibrant.flows.servers.services import free_port
from calibrant.storage.store import Store

pytestmark = pytest.mark.slow


def test_a_cluster_routes_by_role_and_survives_a_killed_worker(finished, prefect_env, tmp_path):
    store, address, stalled = tmp_path / "store", f"tcp://127.0.0.1:{free_port()}", tmp_path / "stalled"
    run = "run", finished.suite, "--store", store, "--dask", address
    with ExitStack() as stack:

        def dask(*arguments, env=None):
            options = {"module": "dask", "env": prefect_env | (env or {}), "log": tmp_path / "dask.log"}
            return stack.enter_context(running(*arguments, "--no-dashboard", cwd=tmp_path, **options))

        def worker(role, *arguments, env=None):
            options = "--host", "127.0.0.1", "--no-nanny", "--nthreads", 1, "--resources", f"{role}=1"
            return dask("worker", address, *options, *arguments, env=env)

        dask("scheduler", "--host", address, "--dashboard-address", "127.0.0.1:0")
        cpu = worker("CPU")
        client = stack.enter_context(Client(address, timeout=90, set_as_default=False))
        client.wait_for_workers(1, 90)
        assert "no Dask worker offers the role GPU" in command(*run, env=prefect_env, expect=2)[1]

        doomed = worker("GPU", "--preload", "faults", env=stall_env("finetune", stalled))
        client.wait_for_workers(2, 90)
        process = stack.enter_context(running(*run, env=prefect_env))
        wait_until(lambda: stalled.exists() or process.poll() is not None)
        doomed.kill()
        gpu = worker("GPU")
        finish(process)

    ran = sql(store, "SELECT DISTINCT stage, split_part(worker, ':', -1)::INT AS pid FROM steps ORDER BY ALL")
    expected = {"calibrate": cpu, "corrupt": cpu, "embed": gpu, "finetune": gpu, "index": gpu, "prepare": process}
    assert ran == [{"stage": stage, "pid": owner.pid} for stage, owner in expected.items()]
    artifacts = Store(store).artifacts
    assert [artifacts.facts(ref)["resumed"] for ref in artifacts if ref.kind == "checkpoint"] == [True]
    assert sql(store, FIGURES) == finished.figures and not processes_in(tmp_path)
