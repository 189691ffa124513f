"""A worker for the deployments in prefect.yaml."""

import subprocess
from pathlib import Path

from calibrant.errors import RunError
from calibrant.flows.servers.services import Service, python_module
from calibrant.storage.store import Store

POOL = "calibrant"


def deploy(store: Store) -> None:
    from prefect import get_client
    from prefect.client.schemas.actions import WorkPoolCreate
    from prefect.exceptions import ObjectNotFound
    from prefect.workers.process import ProcessWorker

    with get_client(sync_client=True) as client:
        try:
            client.read_work_pool(POOL)
        except ObjectNotFound:
            # `prefect work-pool create` would have the server fetch this template from GitHub.
            template = ProcessWorker.get_default_base_job_template()
            client.create_work_pool(WorkPoolCreate(name=POOL, type="process", base_job_template=template))
    definitions = str(Path(__file__).parents[1] / "prefect.yaml")
    command = python_module("prefect", "--no-prompt", "deploy", "--all", "--prefect-file", definitions)
    log = store.work / "deploy.log"
    with log.open("wb") as file:
        if subprocess.run(command, cwd=store.work, stdout=file, stderr=file, check=False).returncode:
            raise RunError(f"Prefect refused the deployments; see {log}")


def start_worker(store: Store) -> Service:
    options = ["--pool", POOL, "--type", "process", "--install-policy", "never"]
    return Service(store, "worker", python_module("prefect", "worker", "start", *options))
