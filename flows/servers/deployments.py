"""The deployments of `calibrant serve`. Those that exist stay as people have set them in Prefect."""

import re
import subprocess
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ruamel.yaml import YAML

from calibrant.errors import InputError, RunError
from calibrant.flows.servers.services import python_module
from calibrant.hashing import key_of
from calibrant.storage.store import Store

if TYPE_CHECKING:
    from prefect.client.orchestration import SyncPrefectClient
    from prefect.client.schemas.responses import DeploymentResponse
    from prefect.client.schemas.schedules import CronSchedule

POOL = "calibrant"
_DEFINITIONS = Path(__file__).parents[1] / "prefect.yaml"
_BENCHMARK = "calibrant.flows.benchmark.benchmark"
_WEEKLY_AS_RELEASED = "The paper at full size. It needs a GPU."


@dataclass(frozen=True)
class Served:
    """A suite of the user's own, as the command line gave it. Without `cron` its schedules stay as they are."""

    name: str
    parameters: dict[str, str]
    cron: str | None
    timezone: str

    @property
    def deployment(self) -> str:
        """The suite's name, without the characters that Prefect refuses or reads as a template."""
        return re.sub(r"[/%&><{}*]", "-", self.name)

    def schedule(self) -> "CronSchedule | None":
        """Raises InputError for a bad expression or time zone."""
        from prefect.client.schemas.schedules import CronSchedule

        try:
            return None if self.cron is None else CronSchedule(cron=self.cron, timezone=self.timezone)
        except ValueError as error:
            raise InputError(
                f"{self.cron!r} in {self.timezone!r} is not a schedule; give --cron five fields in quotes, such as "
                '"0 2 * * *", and --timezone a name such as Europe/Paris'
            ) from error


def deploy(client: "SyncPrefectClient", store: Store, suites: list[Served]) -> None:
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


def deployments(client: "SyncPrefectClient") -> "list[DeploymentResponse]":
    """Those that run calibrant's flows, in whichever pool."""
    found: list[DeploymentResponse] = []
    while page := client.read_deployments(offset=len(found)):
        found += page
    return [each for each in found if (each.entrypoint or "").startswith("calibrant.flows.")]


def pause_released_weekly(client: "SyncPrefectClient") -> None:
    """Release 0.1 scheduled the full paper unasked. On a machine without a GPU this pauses it, once."""
    from prefect.client.schemas.actions import DeploymentUpdate

    from calibrant.tasks.devices import local_devices

    for each in deployments(client):
        is_untouched = (each.description, each.parameters) == (_WEEKLY_AS_RELEASED, {"suite": "paper"})
        if is_untouched and local_devices() == ("cpu",):
            for schedule in each.schedules:
                client.update_deployment_schedule(each.id, schedule.id, active=False)
            client.update_deployment(each.id, DeploymentUpdate(description="The paper at full size, for a GPU."))


def describe(client: "SyncPrefectClient") -> str:
    """Each deployment with its active schedules, on one line."""
    described = []
    for each in sorted(deployments(client), key=lambda each: each.name):
        active = [] if each.paused else [entry.schedule for entry in each.schedules if entry.active]
        settings = [schedule.model_dump() for schedule in active]
        when = [f"{given.get('cron', 'scheduled')} {given.get('timezone') or 'UTC'}" for given in settings]
        described.append(f"{client.read_flow(each.flow_id).name}/{each.name} ({'; '.join(when) or 'not scheduled'})")
    return ", ".join(described)


def _apply(client: "SyncPrefectClient", deployment: "DeploymentResponse", suite: Served) -> None:
    from prefect.client.schemas.actions import DeploymentScheduleCreate, DeploymentUpdate

    # A service repeats its command line at each restart, which must not undo changes made in the UI since.
    version = key_of(asdict(suite))
    if deployment.version == version:
        return
    client.update_deployment(deployment.id, DeploymentUpdate(parameters=deployment.parameters | suite.parameters))
    if schedule := suite.schedule():
        for old in deployment.schedules:
            client.delete_deployment_schedule(deployment.id, old.id)
        client.create_deployment_schedules(deployment.id, [DeploymentScheduleCreate(schedule=schedule)])
    client.update_deployment(deployment.id, DeploymentUpdate(version=version))


def _create_pool(client: "SyncPrefectClient") -> None:
    from prefect.client.schemas.actions import WorkPoolCreate
    from prefect.exceptions import ObjectNotFound

    try:
        client.read_work_pool(POOL)
    except ObjectNotFound:
        from prefect.workers.process import ProcessWorker

        # `prefect work-pool create` would have the server fetch this template from GitHub.
        template = ProcessWorker.get_default_base_job_template()
        client.create_work_pool(WorkPoolCreate(name=POOL, type="process", base_job_template=template))


def _create(store: Store, definitions: dict[str, Any]) -> None:
    path, log = store.work / "deployments.yaml", store.work / "deploy.log"
    YAML(typ="safe").dump(definitions, path)
    command = python_module("prefect", "--no-prompt", "deploy", "--all", "--prefect-file", str(path))
    with log.open("wb") as file:
        if subprocess.run(command, cwd=store.work, stdout=file, stderr=file, check=False).returncode:
            raise RunError(f"Prefect refused the deployments; see {log}")
