"""`calibrant ui` and `calibrant serve`. Both stay in the foreground until Ctrl-C."""

import os
import secrets
import time
from argparse import Namespace
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from prefect.client.orchestration import get_client

from calibrant._environment import data_mirror
from calibrant.errors import InputError, without_secrets
from calibrant.flows.servers import deployments
from calibrant.flows.servers.apps import MLFLOW_ADDRESS
from calibrant.flows.servers.prefect_server import password_file, prefect_session
from calibrant.flows.servers.recovery import recover
from calibrant.flows.servers.services import HOST, Service, free_port, only_serving, web_app
from calibrant.monitoring.times import zone_named
from calibrant.storage.mlflow_mirror import create_local, local_uri, mirror_pending
from calibrant.storage.results.database_file import refresh_database
from calibrant.storage.store import Store

_PORTS = {"prefect": 4200, "mlflow": 5000, "report": 8050}


def ui(arguments: Namespace) -> None:
    store = Store(arguments.store).open_to_write()
    with ExitStack() as stack:
        servers = _Servers(stack, store)
        recover(store)
        servers.stay()


def serve(arguments: Namespace) -> None:
    mirror = data_mirror(arguments.data_dir)
    suites, store = _suites(arguments, mirror), Store(arguments.store).create()
    with only_serving(store), ExitStack() as stack:
        servers = _Servers(stack, store)
        if mirror:
            os.environ["CALIBRANT_DATA_DIR"] = str(mirror)
        if not servers.prefect.is_own:
            # Any worker of the team's pool may take the run, and its own store may be another.
            suites = [replace(suite, parameters=suite.parameters | {"store": str(store.root)}) for suite in suites]
        with get_client(sync_client=True) as client:
            deployments.deploy(client, store, suites, arguments.timezone)
            servers.addresses["Deployments"] = deployments.describe(client)
        servers.services.append(stack.enter_context(deployments.working(store, servers.prefect.is_own)))
        servers.stay()


def _suites(arguments: Namespace, mirror: Path | None) -> list[deployments.ServedSuite]:
    """Read now, so that a mistake in one shows at once and not at night."""
    if arguments.timezone is not None:
        zone_named(arguments.timezone)
    timezone = arguments.timezone or (arguments.cron and "UTC")
    if not arguments.suites:
        for flag in ("cron", "dask"):
            if getattr(arguments, flag) is not None:
                raise InputError(f'--{flag} needs a suite, as in `calibrant serve bot.yaml --cron "0 2 * * *"`')
        return []
    from calibrant.suites.loading import load_suite

    suites: dict[str, deployments.ServedSuite] = {}
    for given in arguments.suites:
        path = Path(given).expanduser()
        options = {"data_dir": mirror, "dask": arguments.dask}
        parameters = {name: str(value) for name, value in options.items() if value}
        parameters["suite"] = str(path.absolute()) if path.is_file() else given
        suite = deployments.ServedSuite(load_suite(given).name, parameters, arguments.cron, timezone)
        suite.schedule()
        if suites.setdefault(suite.deployment, suite) != suite:
            raise InputError(f"two suites are named {suite.name!r}; give {given} a `name:` of its own")
    return list(suites.values())


class _Servers:
    """Prefect, MLflow and the report, until `stack` closes. A team's own servers are used, and not started."""

    def __init__(self, stack: ExitStack, store: Store) -> None:
        self._stack, self._store = stack, store
        refresh_database(store)
        self.prefect = stack.enter_context(prefect_session(store, _PORTS["prefect"]))
        self.services: list[Service] = [self.prefect]
        token = secrets.token_hex(24)
        os.environ |= {"CALIBRANT_STORE": str(store.root), "CALIBRANT_REPORT_TOKEN": token}
        report = f"{self._start('report')}/?token={token}"
        if not (mlflow := os.environ.get("MLFLOW_TRACKING_URI")):
            # Unchanged reruns leave their copies for later. One that fails now stays for the next run, which warns.
            with suppress(Exception):
                mirror_pending(store)
            runs_page = create_local(store)
            os.environ |= {"CALIBRANT_MLFLOW_URI": local_uri(store), "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
            (store.work / MLFLOW_ADDRESS).write_text(address := self._start("mlflow"))
            stack.callback((store.work / MLFLOW_ADDRESS).unlink, missing_ok=True)
            mlflow = address + runs_page
        self.prefect.wait()
        self.addresses = {"Prefect": self.prefect.url, "MLflow": without_secrets(mlflow), "Report": report}

    def stay(self) -> None:
        """Prints the addresses, and returns at Ctrl-C. Raises RunError if a server stops."""
        lines = [f"{name}: {address}" for name, address in self.addresses.items()]
        if self.prefect.is_own:
            lines.append(f"Prefect's password is in: {password_file(self._store)}")
        with suppress(KeyboardInterrupt):
            print(*lines, "Ctrl-C stops.", sep="\n", flush=True)
            while True:
                time.sleep(0.5)
                for service in self.services:
                    service.check_alive()

    def _start(self, name: str) -> str:
        port = free_port(_PORTS[name])
        self.services.append(self._stack.enter_context(Service(self._store, name, web_app(name, port))))
        self.services[-1].wait_for(f"http://{HOST}:{port}/health")
        return f"http://{HOST}:{port}"
