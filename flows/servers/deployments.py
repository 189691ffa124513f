"""The deployments and the worker of `calibrant serve`. What people have set in Prefect stays as it is."""

import re
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import httpx
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas import actions
from prefect.client.schemas.filters import DeploymentFilter, FlowRunFilter
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule
from prefect.exceptions import ObjectNotFound
from ruamel.yaml import YAML

from calibrant.errors import InputError, RunError
from calibrant.flows.servers.recovery import close_in_prefect, recover
from calibrant.flows.servers.services import Service, python_module
from calibrant.hashing import key_of
from calibrant.storage.store import Store

POOL = "calibrant"
_DEFINITIONS = Path(__file__).parents[1] / "prefect.yaml"
_BENCHMARK = "calibrant.flows.benchmark.benchmark"


@dataclass(frozen=True)
class ServedSuite:
    """A suite of the user's own, as the command line gave it. Without `cron` its schedules keep their times."""

    name: str
    parameters: dict[str, str]
    cron: str | None
    timezone: str | None

    @property
    def deployment(self) -> str:
        """The suite's name, without the characters that Prefect refuses or reads as a template."""
        return re.sub(r"[/%&><{}*]", "-", self.name)

    def schedule(self) -> CronSchedule | None:
        """Raises InputError for a bad expression."""
        try:
            return None if self.cron is None else CronSchedule(cron=self.cron, timezone=self.timezone)
        except ValueError as error:
            raise InputError(
                f'{self.cron!r} is not a schedule; give --cron five fields in quotes, such as "0 2 * * *"'
            ) from error


def deploy(client: SyncPrefectClient, store: Store, suites: list[ServedSuite], timezone: str | None) -> None:
    """Creates the pool and the deployments that are missing, and applies what is new on the command line."""
    _create_pool(client)
    definitions = YAML(typ="safe").load(_DEFINITIONS)
    built_in = {each["name"]: each for each in definitions["deployments"]}
    if suites:
        # Whoever names a suite has not asked for the paper's.
        for schedule in built_in["nightly"]["schedules"]:
            schedule["active"] = False
    alone = {"concurrency_limit": built_in["nightly"]["concurrency_limit"]}
    own = {s.deployment: definitions["definitions"]["benchmark"] | alone | {"name": s.deployment} for s in suites}
    existing = {(each.entrypoint, each.name) for each in deployments(client)}
    wanted = [*own.values(), *(e for e in built_in.values() if e["name"] not in own or e["entrypoint"] != _BENCHMARK)]
    if missing := [each for each in wanted if (each["entrypoint"], each["name"]) not in existing]:
        _create(store, definitions | {"deployments": missing})
    found = {each.name: each for each in deployments(client) if each.entrypoint == _BENCHMARK}
    for suite in suites:
        _apply(client, found[suite.deployment], suite)
    if timezone and not suites:
        # A team's server also has the deployments of other stores.
        for each in found.values():
            if each.parameters.get("store") in (None, str(store.root)):
                _apply(client, each, ServedSuite(each.name, {}, None, timezone))


def deployments(client: SyncPrefectClient) -> list[DeploymentResponse]:
    """Those that run calibrant's flows, in whichever pool."""
    found: list[DeploymentResponse] = []
    while page := client.read_deployments(offset=len(found)):
        found += page
    return [each for each in found if (each.entrypoint or "").startswith("calibrant.flows.")]


def describe(client: SyncPrefectClient) -> str:
    """Each deployment with its active schedules, on one line."""
    described = []
    for each in sorted(deployments(client), key=lambda each: each.name):
        active = [] if each.paused else [entry.schedule for entry in each.schedules if entry.active]
        settings = [schedule.model_dump() for schedule in active]
        when = [f"{given.get('cron', 'scheduled')} {given.get('timezone') or 'UTC'}" for given in settings]
        described.append(f"{client.read_flow(each.flow_id).name}/{each.name} ({'; '.join(when) or 'not scheduled'})")
    return ", ".join(described)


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
    """However the worker stopped, none of its runs keeps a deployment's slot."""
    unended = FlowRunFilter.model_validate({"state": {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}}})
    for deployment in deployments(client):
        of_deployment = DeploymentFilter.model_validate({"id": {"any_": [deployment.id]}})
        under_way = client.read_flow_runs(deployment_filter=of_deployment, flow_run_filter=unended)
        orphans = [run for run in under_way if worker in (None, run.labels.get("prefect.worker.name"))]
        for run in orphans:
            close_in_prefect(str(run.id), "Its worker stopped before it ended")
        # A slot whose lease was lost is held by no run, and nothing else would ever free it.
        limit = deployment.global_concurrency_limit
        if limit and limit.active_slots and len(orphans) == len(under_way):
            client.update_global_concurrency_limit(limit.name, actions.GlobalConcurrencyLimitUpdate(active_slots=0))


def _apply(client: SyncPrefectClient, deployment: DeploymentResponse, suite: ServedSuite) -> None:
    # A service repeats its command line at each restart, which must not undo changes made in the UI since.
    version = key_of(asdict(suite))
    if deployment.version == version:
        return
    parameters = deployment.parameters | suite.parameters
    client.update_deployment(deployment.id, actions.DeploymentUpdate(parameters=parameters))
    if schedule := suite.schedule():
        for old in deployment.schedules:
            client.delete_deployment_schedule(deployment.id, old.id)
        client.create_deployment_schedules(deployment.id, [actions.DeploymentScheduleCreate(schedule=schedule)])
    elif suite.timezone:
        for old in deployment.schedules:
            moved = old.schedule.model_copy(update={"timezone": suite.timezone})
            client.update_deployment_schedule(deployment.id, old.id, schedule=moved)
    client.update_deployment(deployment.id, actions.DeploymentUpdate(version=version))


def _create_pool(client: SyncPrefectClient) -> None:
    try:
        client.read_work_pool(POOL)
    except ObjectNotFound:
        from prefect.workers.process import ProcessWorker

        # `prefect work-pool create` would have the server fetch this template from GitHub.
        template = ProcessWorker.get_default_base_job_template()
        client.create_work_pool(actions.WorkPoolCreate(name=POOL, type="process", base_job_template=template))


def _create(store: Store, definitions: dict[str, Any]) -> None:
    path, log = store.work / "deployments.yaml", store.work / "deploy.log"
    YAML(typ="safe").dump(definitions, path)
    command = python_module("prefect", "--no-prompt", "deploy", "--all", "--prefect-file", str(path))
    with log.open("wb") as file:
        if subprocess.run(command, cwd=store.work, stdout=file, stderr=file, check=False).returncode:
            raise RunError(f"Prefect refused the deployments; see {log}")
