"""`calibrant ui` and `calibrant serve`. Both stay in the foreground until Ctrl-C."""

import os
import time
from argparse import Namespace
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from calibrant.dashboards.server import serving_report
from calibrant.errors import InputError, without_secrets
from calibrant.flows.servers import deployments
from calibrant.flows.servers.prefect_server import PrefectServer, password_file, prefect_session
from calibrant.flows.servers.services import HOST, Service, free_port, only_serving, web_app
from calibrant.storage.mlflow_mirror import create_local, local_uri
from calibrant.storage.results.database_file import refresh_database
from calibrant.storage.store import Store

_PREFECT_PORT, _MLFLOW_PORT, _REPORT_PORT = 4200, 5000, 8050


def ui(arguments: Namespace) -> None:
    store = Store(arguments.store).open_to_write()
    with ExitStack() as stack:
        server, services, addresses = _open_servers(stack, store)
        from calibrant.flows.servers.recovery import recover

        recover(store)
        _stay(store, server, services, addresses)


def serve(arguments: Namespace) -> None:
    suites = _suites(arguments)
    store = Store(arguments.store).create()
    with ExitStack() as stack:
        stack.enter_context(only_serving(store))
        server, services, addresses = _open_servers(stack, store)
        from prefect import get_client

        os.environ["CALIBRANT_STORE"] = str(store.root)
        if arguments.data_dir:
            os.environ["CALIBRANT_DATA_DIR"] = str(arguments.data_dir)
        if not server.is_own:
            # Any worker of the team's pool may take the run, and its own store may be another.
            suites = [replace(suite, parameters=suite.parameters | {"store": str(store.root)}) for suite in suites]
        with get_client(sync_client=True) as client:
            deployments.deploy(client, store, suites)
            addresses["Deployments"] = deployments.describe(client)
        _stay(store, server, [*services, stack.enter_context(deployments.working(store, server.is_own))], addresses)


def _suites(arguments: Namespace) -> list[deployments.Served]:
    """Read now, so that a mistake in one shows at once and not at night."""
    if not arguments.suites:
        for flag in ("cron", "dask"):
            if getattr(arguments, flag) is not None:
                raise InputError(f'--{flag} needs a suite, as in `calibrant serve bot.yaml --cron "0 2 * * *"`')
        return []
    from calibrant.suites.loading import load_suite

    suites: dict[str, deployments.Served] = {}
    for given in arguments.suites:
        path = Path(given).expanduser()
        options = {"data_dir": arguments.data_dir, "dask": arguments.dask}
        parameters = {name: str(value) for name, value in options.items() if value}
        parameters["suite"] = str(path.absolute()) if path.is_file() else given
        suite = deployments.Served(load_suite(given).name, parameters, arguments.cron, arguments.timezone)
        suite.schedule()
        if suites.setdefault(suite.deployment, suite) != suite:
            raise InputError(f"two suites are named {suite.name!r}; give {given} a `name:` of its own")
    return list(suites.values())


def _open_servers(stack: ExitStack, store: Store) -> tuple[PrefectServer, list[Service], dict[str, str]]:
    refresh_database(store)
    prefect = stack.enter_context(prefect_session(store, _PREFECT_PORT))
    services: list[Service] = [prefect]
    if not (mlflow := os.environ.get("MLFLOW_TRACKING_URI")):
        runs_page = create_local(store)
        os.environ |= {"CALIBRANT_MLFLOW_URI": local_uri(store), "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        port = free_port(_MLFLOW_PORT)
        services.append(stack.enter_context(Service(store, "mlflow", web_app("mlflow", port))))
        services[-1].wait_for(f"http://{HOST}:{port}/health")
        mlflow = f"http://{HOST}:{port}{runs_page}"
    prefect.wait()
    report = stack.enter_context(serving_report(store, HOST, free_port(_REPORT_PORT)))
    return prefect, services, {"Prefect": prefect.url, "MLflow": without_secrets(mlflow), "Report": report}


def _stay(store: Store, prefect: PrefectServer, services: list[Service], addresses: dict[str, str]) -> None:
    if prefect.is_own:
        addresses["Prefect's password is in"] = str(password_file(store))
    with suppress(KeyboardInterrupt):
        print(*(f"{name}: {address}" for name, address in addresses.items()), "Ctrl-C stops.", sep="\n", flush=True)
        while True:
            time.sleep(0.5)
            for service in services:
                service.check_alive()
