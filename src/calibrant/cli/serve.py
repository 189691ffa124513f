"""`calibrant ui` and `calibrant serve`. Both stay in the foreground until Ctrl-C."""

import os
import time
from argparse import Namespace
from contextlib import ExitStack, suppress

from calibrant._environment import set_defaults
from calibrant.dashboards.server import serving_report
from calibrant.flows.servers.deployments import deploy, start_worker
from calibrant.flows.servers.services import HOST, Service, free_port, python_module
from calibrant.flows.servers.session import prefect_session
from calibrant.storage.database_file import refresh_database
from calibrant.storage.mlflow_mirror import create_local, local_uri
from calibrant.storage.store import Store

_PREFECT_PORT, _MLFLOW_PORT, _REPORT_PORT = 4200, 5000, 8050


def ui(arguments: Namespace) -> None:
    store = Store(arguments.store).open().create()
    with ExitStack() as stack:
        _stay(*_open_servers(stack, store))


def serve(arguments: Namespace) -> None:
    store = Store(arguments.store).create()
    os.environ["CALIBRANT_STORE"] = str(store.root)
    if arguments.data_dir:
        os.environ["CALIBRANT_DATA_DIR"] = str(arguments.data_dir)
    with ExitStack() as stack:
        services, addresses = _open_servers(stack, store)
        deploy(store)
        services.append(stack.enter_context(start_worker(store)))
        _stay(services, addresses | {"Deployments": "calibrant/nightly, calibrant/weekly, calibrant/on-demand"})


def _open_servers(stack: ExitStack, store: Store) -> tuple[list[Service], dict[str, str]]:
    refresh_database(store)
    prefect = stack.enter_context(prefect_session(store, _PREFECT_PORT))
    services: list[Service] = [prefect]
    if not (mlflow := os.environ.get("MLFLOW_TRACKING_URI")):
        create_local(store)
        set_defaults({"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"})
        port = str(free_port(_MLFLOW_PORT))
        options = ["--backend-store-uri", local_uri(store), "--host", HOST, "--port", port, "--workers", "1"]
        services.append(stack.enter_context(Service(store, "mlflow", python_module("mlflow", "server", *options))))
        mlflow = f"http://{HOST}:{port}"
        services[-1].wait_for(f"{mlflow}/health")
    prefect.wait()
    from calibrant.flows.servers.recovery import recover

    recover(store)
    report = stack.enter_context(serving_report(store, HOST, free_port(_REPORT_PORT)))
    return services, {"Prefect": prefect.url, "MLflow": mlflow, "Report": report}


def _stay(services: list[Service], addresses: dict[str, str]) -> None:
    with suppress(KeyboardInterrupt):
        print(*(f"{name}: {address}" for name, address in addresses.items()), "Ctrl-C stops.", sep="\n", flush=True)
        while True:
            time.sleep(0.5)
            for service in services:
                service.check_alive()
