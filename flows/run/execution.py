"""The body of the flow: runs a plan's missing steps, and records whatever exists when it ends."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from typing import Any

from prefect import get_run_logger, runtime
from prefect.artifacts import create_markdown_artifact, create_progress_artifact, update_progress_artifact
from prefect.events import emit_event

from calibrant.dashboards.page import render_page
from calibrant.dashboards.report import build_report
from calibrant.errors import Problem, describe_failure, one_line
from calibrant.flows.cancelling import CancelledError, cancellation_check
from calibrant.flows.planning.plan import Plan
from calibrant.flows.run.gate import apply_gate
from calibrant.flows.run.progress import Watcher
from calibrant.flows.run.recording import Recorder
from calibrant.flows.run.repair import clear_damage
from calibrant.flows.run.runners import Runner
from calibrant.flows.run.scheduling import Outcome, Scheduler
from calibrant.flows.run.summary import Summary, summarise
from calibrant.flows.servers.recovery import abandon_tasks, recover, settle_tasks
from calibrant.storage.mlflow_mirror import mark_pending, mirror_pending
from calibrant.storage.results.compaction import compact_if_due
from calibrant.storage.results.database_file import refresh_database
from calibrant.storage.results.tables import append
from calibrant.storage.runs import history
from calibrant.storage.runs.live import LiveRun
from calibrant.storage.runs.reports import keep_report
from calibrant.storage.runs.saved_runs import certify_run
from calibrant.storage.store import Store
from calibrant.tasks.step import Step

_SECONDS_BETWEEN_UPDATES = 3


def execute(plan: Plan, runner: Runner, watcher: Watcher) -> Summary:
    """Call it inside a flow."""
    store, flow_run = runner.store, str(runtime.flow_run.id)
    live = LiveRun(store, history.new_run_id())
    plan = replace(plan, problems=[*plan.problems, *clear_damage(store, plan)])
    recover(store)
    views_are_current = refresh_database(store)
    runner.start()
    recorder = Recorder(store, plan, live.run_id)
    with _recorded(store, live, plan, flow_run, recorder):
        scheduler = _run_steps(plan, runner, live, recorder, watcher)
    gated = _gate(store, plan, live.run_id)
    uncertified = certify_run(store, live.run_id)
    append(store, "problems", live.run_id, list(map(asdict, uncertified)))
    compact_if_due(store)
    # The report's time is DuckDB's and the mirror's is Python's, so they overlap well.
    with ThreadPoolExecutor(1) as beside:
        report = beside.submit(_report, store, plan, live.run_id, recorder)
        unmirrored = _mirror(store, report.result)
    problems = [*recorder.problems, *gated, *uncertified, *report.result(), *unmirrored]
    if not views_are_current:
        advice = "its views are out of date; close it, or remove it if it is damaged, then run any `calibrant sql`"
        problems.append(Problem("warning", str(store.database), advice))
    summary = summarise(store, plan, live.run_id, problems)
    for line in summary.problems_for_prefect:
        get_run_logger().warning("%s", line)
    create_markdown_artifact(summary.markdown(), key="results", description=f"Results of run {live.run_id}")
    settle_tasks(flow_run, expected=len(scheduler.futures))
    return summary


@contextmanager
def _recorded(store: Store, live: LiveRun, plan: Plan, flow_run: str, recorder: Recorder) -> Iterator[None]:
    with live.held():
        suite, origin = plan.suite, str(plan.suite.file.path) if plan.suite.file else None
        history.record_start(store, live.run_id, suite.name, suite.model_dump_json(), plan.device, flow_run, origin)
        mark_pending(store, live.run_id)
        try:
            yield
            recorder.write()
        except BaseException as error:
            was_stopped = isinstance(error, CancelledError) or not isinstance(error, Exception)
            with suppress(OSError):
                history.record_end(store, live.run_id, "interrupted" if was_stopped else "failed")
            live.clear()
            abandon_tasks(flow_run)
            raise
        failed = any(problem.kind == "failed" for problem in recorder.problems)
        history.record_end(store, live.run_id, "failed" if failed else "completed")


def _run_steps(plan: Plan, runner: Runner, live: LiveRun, recorder: Recorder, watcher: Watcher) -> Scheduler:
    missing = plan.missing(runner.store.artifacts)
    to_run = {id(step) for step in missing}
    for step in plan.steps:
        if id(step) not in to_run:
            recorder.add(Outcome(step, "reused"))
    watcher.started(missing, len(plan.steps) - len(missing))
    publish, ended = _progress_in_prefect(len(missing)), 0
    check_cancelled = cancellation_check()

    def look(steps: list[Step]) -> None:
        check_cancelled()
        fractions = [(step, live.progress(step.id)) for step in steps]
        watcher.running(fractions)
        publish(ended + sum(fraction for _, fraction in fractions))

    scheduler = Scheduler(missing, runner, live.run_id)
    for outcome in scheduler.outcomes(look):
        ended += 1
        recorder.add(outcome)
        watcher.ended(outcome)
    publish(len(missing))
    return scheduler


def _progress_in_prefect(total: int) -> Callable[[float], None]:
    artifact: Any = create_progress_artifact(0.0, description=f"{total} step(s) to run")
    published_at = time.monotonic()

    def publish(done: float) -> None:
        nonlocal published_at
        if done == total or time.monotonic() - published_at > _SECONDS_BETWEEN_UPDATES:
            # A busy server is no reason to abandon hours of training.
            with suppress(Exception):
                update_progress_artifact(artifact, 100 * done / total if total else 100.0)
            published_at = time.monotonic()

    return publish


def _gate(store: Store, plan: Plan, run_id: str) -> list[Problem]:
    problems = apply_gate(store, plan.suite, run_id)
    if regressions := [asdict(problem) for problem in problems if problem.kind == "regression"]:
        resource = {
            "prefect.resource.id": f"calibrant.suite.{plan.suite.name}",
            "prefect.resource.name": plan.suite.name,
        }
        emit_event("calibrant.regression", resource, payload={"run_id": run_id, "regressions": regressions})
    return problems


def _report(store: Store, plan: Plan, run_id: str, recorder: Recorder) -> list[Problem]:
    try:
        if recorder.has_results:
            report = build_report(store, plan.suite.name, plan.suite.report_texts, as_of=run_id)
            keep_report(store, run_id, render_page(report))
    except Exception as error:  # the results have landed, whatever goes wrong with their picture
        return [Problem("warning", "report", f"not written ({describe_failure(error)}); try `calibrant report`")]
    return []


def _mirror(store: Store, wait_for_report: Callable[[], object]) -> list[Problem]:
    try:
        mirror_pending(store, wait_for_report)
    except Exception as error:  # MLflow is only a mirror, whatever it raises
        advice = "the results are safe, and the next run or `calibrant store mirror` will copy them"
        return [Problem("warning", "MLflow", f"not updated ({one_line(error, 100)}); {advice}")]
    return []
