"""A run as a Prefect flow run: its steps are tasks, and its progress, results and links are artifacts."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from prefect import State, get_run_logger, runtime
from prefect.artifacts import create_markdown_artifact, create_progress_artifact, update_progress_artifact
from prefect.events import emit_event

from calibrant.dashboards.markup import markdown_text
from calibrant.errors import without_secrets
from calibrant.flows.flow_runs import raise_if_cancelled
from calibrant.flows.run.execution import Orchestrator
from calibrant.flows.run.runners import StepRunner
from calibrant.flows.run.scheduling import Outcome, ProgressListener, run_steps
from calibrant.flows.run.summary import Summary
from calibrant.flows.servers.prefect_server import uses_own_server
from calibrant.flows.servers.recovery import abandon_tasks, settle_tasks
from calibrant.storage.mlflow_mirror import experiment_for, open_client, page_of
from calibrant.storage.results.database_file import refresh_database
from calibrant.storage.runs.live import LiveRun
from calibrant.storage.store import Store
from calibrant.tasks.step import Step

_SECONDS_BETWEEN_UPDATES = 2


def open_runner(store: Store, dask: str | None) -> StepRunner:
    """For this machine, or for the Dask scheduler at that address."""
    if dask is None:
        return StepRunner(store)
    from calibrant.flows.run.cluster import ClusterRunner

    return ClusterRunner(store, dask)


def final_state(summary: Summary) -> State[Any]:
    return State.model_validate(summary.ending)


class FlowRun(Orchestrator):
    """Make it inside a flow."""

    flow_run: str

    def __init__(self, runner: StepRunner) -> None:
        super().__init__(runner.store)
        self.flow_run, self._runner = str(runtime.flow_run.id), runner
        self._ended: list[Outcome] = []
        self._reuse = ""

    def prepare(self, missing: list[Step]) -> None:
        # So that a shell can follow the results as they land.
        refresh_database(self.store)
        self._runner.require({step.role for step in missing})
        self._runner.start()

    def run(self, missing: list[Step], reused: int, live: LiveRun, listener: ProgressListener) -> Iterator[Outcome]:
        if reused:
            self._reuse = (
                f"The store already had the results of {reused} of the {reused + len(missing)} steps, "
                f"so {'those are not' if missing else 'this run has no'} tasks."
            )
            get_run_logger().info("%s", self._reuse)
        bar: Any = create_progress_artifact(0.0, description=f"{len(missing)} step(s) to run, {reused} already stored")
        updated_at = time.monotonic()

        def show(fraction: float) -> None:
            # A busy server is no reason to abandon hours of training.
            with suppress(Exception):
                update_progress_artifact(bar, 100 * fraction)

        def on_wait(running: list[Step]) -> None:
            nonlocal updated_at
            listener.running(fractions := [(step, live.progress(step.id)) for step in running])
            if time.monotonic() - updated_at > _SECONDS_BETWEEN_UPDATES:
                raise_if_cancelled()
                show((len(self._ended) + sum(fraction for _, fraction in fractions)) / len(missing))
                updated_at = time.monotonic()

        for outcome in run_steps(missing, self._runner, live.run_id, on_wait):
            self._ended.append(outcome)
            yield outcome
        show(1.0)

    def abandon(self, was_stopped: bool) -> None:
        abandon_tasks(self.flow_run, was_stopped)

    def finish(self, suite: str, summary: Summary) -> None:
        if regressions := list(map(asdict, summary.regressions)):
            resource = {"prefect.resource.id": f"calibrant.suite.{suite}", "prefect.resource.name": suite}
            emit_event("calibrant.regression", resource, payload={"run_id": summary.run_id, "regressions": regressions})
        for line in summary.problems_for_prefect:
            get_run_logger().warning("%s", line)
        paragraphs = [*_links(self.store, suite, summary), self._reuse, summary.markdown()]
        description = f"Results of run {summary.run_id}"
        create_markdown_artifact("\n\n".join(filter(None, paragraphs)), key="results", description=description)
        settle_tasks(self.flow_run, expected=sum(outcome.status != "blocked" for outcome in self._ended))


def _links(store: Store, suite: str, summary: Summary) -> Iterator[str]:
    """The store's own server answers the relative ones, on whichever port it is started next."""
    is_own = uses_own_server(store)
    if (report := store.report_of(summary.run_id)).exists():
        address = f"/reports/{report.name}" if is_own else report.as_uri()
        yield f"[The report]({address}) is the file {markdown_text(str(report))}."
    if any(problem.subject == "MLflow" for problem in summary.problems):
        return
    team = without_secrets(os.environ.get("MLFLOW_TRACKING_URI", "")).rstrip("/")
    if team.startswith("http") or (is_own and not team):
        # MLflow is only a mirror, whatever it raises.
        with suppress(Exception):
            page = page_of(experiment_for(open_client(store), store, suite))
            yield f"[The suite's runs in MLflow]({team or '/mlflow'}{page})"
    elif not team:
        yield f"`calibrant ui` shows the MLflow of the store {markdown_text(str(store.root))}."
