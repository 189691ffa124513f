"""Deployments and Dask clusters, for real."""

import signal
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import httpx
import pytest
from distributed import Client
from helpers import FIGURES, command, finish, flow_run, processes_in, running, sql, stall_env, wait_until

from calibrant.flows.servers.services import free_port
from calibrant.storage.store import Store

pytestmark = pytest.mark.slow


def test_a_scheduled_deployment_fires_and_shows_in_every_ui(finished, browser, tmp_path):
    store = tmp_path / "store"
    # Offline, in case the test runs at the hour of the nightly deployment.
    with running("serve", "--store", store, env={"HF_HUB_OFFLINE": "1"}) as serving:
        urls = dict(serving.stdout.readline().strip().split(": ") for _ in range(3))
        env = {"PREFECT_API_URL": f"{urls['Prefect']}/api"}
        with httpx.Client(base_url=env["PREFECT_API_URL"]) as api:
            deployments = {each["name"]: each for each in api.post("/deployments/filter").json()}
            crons = {name: [s["schedule"]["cron"] for s in each["schedules"]] for name, each in deployments.items()}
            assert crons == {"nightly": ["0 2 * * *"], "weekly": ["0 4 * * 6"], "on-demand": []}
            soon = f"DTSTART:{datetime.now(UTC) + timedelta(seconds=20):%Y%m%dT%H%M%SZ}\nRRULE:FREQ=DAILY;COUNT=1"
            changes = {"parameters": {"suite": str(finished.suite)}, "schedules": [{"schedule": {"rrule": soon}}]}
            api.patch(f"/deployments/{deployments['on-demand']['id']}", json=changes).raise_for_status()
        (run,) = wait_until(lambda: sql(store, "FROM runs WHERE status <> 'running'"), 400, 2)
        wait_until(lambda: flow_run(env, run["prefect_flow_run"])["state_type"] == "COMPLETED", pause=1)
        assert flow_run(env, run["prefect_flow_run"])["auto_scheduled"] and sql(store, FIGURES) == finished.figures

        with browser(viewport={"width": 1400, "height": 900}) as page:
            page.set_default_timeout(90_000)
            for url, text in (
                (f"{urls['Prefect']}/runs/flow-run/{run['prefect_flow_run']}?tab=Task+Runs", "travel/tiny-bert"),
                (f"{urls['MLflow']}/#/experiments/1/runs", run["run_id"]),
                (urls["Report"], "lowest Brier score"),
            ):
                page.goto(url)
                page.get_by_text(text).first.wait_for()
        serving.send_signal(signal.SIGINT)
        finish(serving, timeout=30)
    assert not processes_in(tmp_path)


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
