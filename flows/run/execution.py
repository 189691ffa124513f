"""The body of the flow: runs a plan's missing steps, and records whatever exists when it ends."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from filelock import FileLock
from prefect import State, get_run_logger, runtime
from prefect.artifacts import create_markdown_artifact, create_progress_artifact, update_progress_artifact
from prefect.events import emit_event
from prefect.states import Completed, Failed

from calibrant.dashboards.page import render_page
from calibrant.dashboards.report import build_report
from calibrant.errors import UNSETTLED, Problem, describe_failure, one_line
from calibrant.flows.flow_runs import CancelledError, raise_if_cancelled
from calibrant.flows.planning.plan import Plan
from calibrant.flows.run.gate import apply_gate
from calibrant.flows.run.recording import Recorder, clear_damage
from calibrant.flows.run.runners import StepRunner
from calibrant.flows.run.scheduling import Outcome, ProgressListener, run_steps
from calibrant.flows.run.summary import Summary, summarise
from calibrant.flows.servers.recovery import abandon_tasks, recover, settle_tasks
from calibrant.storage.mlflow_mirror import mark_pending, mirror_pending
from calibrant.storage.results.compaction import compact_if_due
from calibrant.storage.results.database_file import refresh_database
from calibrant.storage.results.tables import append
from calibrant.storage.results.verdicts import record_tests
from calibrant.storage.runs import history
from calibrant.storage.runs.live import LiveRun, cleanup_lock
from calibrant.storage.runs.reports import keep_report
from calibrant.storage.runs.saved_runs import certify_run
from calibrant.storage.runs.slices import measure_run
from calibrant.storage.store import Store
from calibrant.tasks.step import Step

_SECONDS_BETWEEN_UPDATES = 2


def open_runner(store: Store, dask: str | None) -> StepRunner:
    """For this machine, or for the Dask scheduler at that address."""
    if dask is None:
        return StepRunner(store)
    from calibrant.flows.run.cluster import ClusterRunner

    return ClusterRunner(store, dask)


def execute(plan: Plan, runner: StepRunner, listener: ProgressListener) -> Summary:
    """Call it inside a flow."""
    store, flow_run = runner.store, str(runtime.flow_run.id)
    live = LiveRun(store, history.new_run_id())
    with FileLock(cleanup_lock(store)):
        plan = replace(plan, problems=[*plan.problems, *clear_damage(store, plan)])
    recover(store)
    refresh_database(store)
    runner.require({step.role for step in plan.missing(store.artifacts)})
    runner.start()
    recorder = Recorder(store, plan, live.run_id)
    with live.held():
        with _recorded(store, live, plan, flow_run, recorder):
            submitted = _run_missing(plan, runner, live, recorder, listener)
            recorder.write()
            listener.finishing("Comparing with the baseline, and certifying")
            gated, uncertified = apply_gate(store, plan.suite, live.run_id), certify_run(store, live.run_id)
            uncertified += measure_run(store, live.run_id)
            append(store, "problems", live.run_id, list(map(asdict, uncertified)))
            problems = [*recorder.problems, *gated, *uncertified]
            ending = final_state(Summary(live.run_id, [], problems, plan.suite.fail_on_regression))
            live.note_ending(ending.model_dump_json(include={"type", "name", "message"}))
        # A suite's first completed run is its baseline.
        history.baseline_for(store, plan.suite.name, live.run_id)
        record_tests(store)
        compact_if_due(store)
        listener.finishing("Writing the report")
        problems += [*_report(store, plan, live.run_id, recorder), *_mirror(store, live.run_id, listener)]
        # Again, since each setting that the run swept is a column.
        if not refresh_database(store):
            advice = "its views are out of date; close it, or remove it if it is damaged, then run any `calibrant sql`"
            problems.append(Problem("warning", str(store.database), advice))
        summary = summarise(store, plan, live.run_id, problems)
        _tell_prefect(plan.suite.name, summary)
        settle_tasks(flow_run, expected=submitted)
    return summary


def final_state(summary: Summary) -> State[Any]:
    """How a run shows in Prefect."""
    if any(problem.kind == "failed" for problem in summary.problems):
        return Failed(message=f"Run {summary.run_id} had failures; see the view `failures`")
    if summary.regressions:
        named = " ".join(f"{each.subject} is {each.message}." for each in summary.regressions)
        return Failed(name="Regressed", message=f"Run {summary.run_id}: {named}")
    if summary.exit_code == UNSETTLED:
        return Failed(name="Unsettled", message=f"Run {summary.run_id} could not be compared with its baseline")
    return Completed(message=f"Run {summary.run_id}")


@contextmanager
def _recorded(store: Store, live: LiveRun, plan: Plan, flow_run: str, recorder: Recorder) -> Iterator[None]:
    suite, origin = plan.suite, str(plan.suite.file.path) if plan.suite.file else None
    history.record_start(store, live.run_id, suite.name, suite.model_dump_json(), plan.device, flow_run, origin)
    mark_pending(store, live.run_id)
    try:
        yield
    except BaseException as error:
        was_stopped = isinstance(error, CancelledError) or not isinstance(error, Exception)
        if isinstance(error, Exception) and not was_stopped:
            # What failed may be this very write.
            with suppress(Exception):
                recorder.write_after(error)
        with suppress(OSError):
            history.record_end(store, live.run_id, "interrupted" if was_stopped else "failed")
        live.clear()
        abandon_tasks(flow_run)
        raise
    failed = any(problem.kind == "failed" for problem in recorder.problems)
    history.record_end(store, live.run_id, "failed" if failed else "completed")


def _run_missing(plan: Plan, runner: StepRunner, live: LiveRun, recorder: Recorder, listener: ProgressListener) -> int:
    """Returns how many steps became Prefect tasks."""
    missing, ended = plan.missing(runner.store.artifacts), list[Outcome]()
    to_run = {id(step) for step in missing}
    for step in (step for step in plan.steps if id(step) not in to_run):
        recorder.add(Outcome(step, "reused"))
    listener.started(missing, len(plan.steps) - len(missing))
    bar: Any = create_progress_artifact(0.0, description=f"{len(missing)} step(s) to run")
    updated_at = time.monotonic()

    def show_in_prefect(fraction: float) -> None:
        # A busy server is no reason to abandon hours of training.
        with suppress(Exception):
            update_progress_artifact(bar, 100 * fraction)

    def on_wait(running: list[Step]) -> None:
        nonlocal updated_at
        listener.running(fractions := [(step, live.progress(step.id)) for step in running])
        if time.monotonic() - updated_at > _SECONDS_BETWEEN_UPDATES:
            raise_if_cancelled()
            show_in_prefect((len(ended) + sum(fraction for _, fraction in fractions)) / len(missing))
            updated_at = time.monotonic()

    for outcome in run_steps(missing, runner, live.run_id, on_wait):
        ended.append(outcome)
        recorder.add(outcome)
        listener.ended(outcome)
    show_in_prefect(1.0)
    return sum(outcome.status != "blocked" for outcome in ended)


def _tell_prefect(suite: str, summary: Summary) -> None:
    if regressions := list(map(asdict, summary.regressions)):
        resource = {"prefect.resource.id": f"calibrant.suite.{suite}", "prefect.resource.name": suite}
        emit_event("calibrant.regression", resource, payload={"run_id": summary.run_id, "regressions": regressions})
    for line in summary.problems_for_prefect:
        get_run_logger().warning("%s", line)
    create_markdown_artifact(summary.markdown(), key="results", description=f"Results of run {summary.run_id}")


def _report(store: Store, plan: Plan, run_id: str, recorder: Recorder) -> list[Problem]:
    try:
        if recorder.has_results:
            report = build_report(store, plan.suite.name, plan.suite.report_texts, as_of=run_id)
            keep_report(store, run_id, render_page(report))
    except Exception as error:  # the results have landed, whatever goes wrong with their picture
        return [Problem("warning", "report", f"not written ({describe_failure(error)}); try `calibrant report`")]
    return []


def _mirror(store: Store, run_id: str, listener: ProgressListener) -> list[Problem]:
    try:
        mirror_pending(store, run_id, partial(listener.finishing, "Copying to MLflow"))
    except Exception as error:  # MLflow is only a mirror, whatever it raises
        advice = "the results are safe, and the next run or `calibrant store mirror` will copy them"
        return [Problem("warning", "MLflow", f"not updated ({one_line(error, 100)}); {advice}")]
    return []
