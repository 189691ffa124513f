"""The worker of `calibrant serve`. However it stopped last time, none of its runs keeps a deployment's slot."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import GlobalConcurrencyLimitUpdate
from prefect.client.schemas.filters import DeploymentFilter, FlowRunFilter

from calibrant.flows.servers.deployments import POOL, deployments
from calibrant.flows.servers.recovery import close_in_prefect, recover
from calibrant.flows.servers.services import Service, python_module
from calibrant.hashing import key_of
from calibrant.storage.store import Store

_UNDER_WAY = FlowRunFilter.model_validate({"state": {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}}})


@contextmanager
def working(store: Store, is_only_worker: bool) -> Iterator[Service]:
    """Runs a worker for the block. On a team's server other workers may have runs under way, which are left alone."""
    name = f"{socket.gethostname()}-{key_of(str(store.root))[:8]}"
    options = ["--pool", POOL, "--type", "process", "--name", name, "--install-policy", "never"]

    def close_runs() -> None:
        recover(store)
        with get_client(sync_client=True) as client:
            _free_slots(client, None if is_only_worker else name)

    close_runs()
    try:
        with Service(store, "worker", python_module("prefect", "worker", "start", *options)) as worker:
            yield worker
    finally:
        # The server may have gone first. The next start does the same.
        with suppress(httpx.HTTPError):
            close_runs()


def _free_slots(client: SyncPrefectClient, worker: str | None) -> None:
    for deployment in deployments(client):
        of_deployment = DeploymentFilter.model_validate({"id": {"any_": [deployment.id]}})
        under_way = client.read_flow_runs(deployment_filter=of_deployment, flow_run_filter=_UNDER_WAY)
        orphans = [run for run in under_way if worker in (None, run.labels.get("prefect.worker.name"))]
        for run in orphans:
            close_in_prefect(str(run.id), "Its worker stopped before it ended")
        # A slot whose lease was lost is held by no run, and nothing else would ever free it.
        limit = deployment.global_concurrency_limit
        if limit and limit.active_slots and len(orphans) == len(under_way):
            client.update_global_concurrency_limit(limit.name, GlobalConcurrencyLimitUpdate(active_slots=0))
