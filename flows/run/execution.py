"""One run: does a plan's missing steps, records whatever exists when it ends, and judges it. It needs no Prefect."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial

from filelock import FileLock

from calibrant.dashboards.page import render_page
from calibrant.dashboards.report import build_report
from calibrant.errors import CancelledError, Problem, RunError, describe_failure, one_line
from calibrant.flows.planning.plan import Plan
from calibrant.flows.run.gate import apply_gate
from calibrant.flows.run.recording import Recorder, clear_damage
from calibrant.flows.run.scheduling import Outcome, ProgressListener
from calibrant.flows.run.summary import Summary, summarise
from calibrant.flows.servers.recovery import recover
from calibrant.storage.mlflow_mirror import mark_pending, mirror_pending, postpone
from calibrant.storage.results.compaction import compact_if_due
from calibrant.storage.results.database import one_database
from calibrant.storage.results.database_file import refresh_database
from calibrant.storage.results.tables import append, create_tables
from calibrant.storage.results.verdicts import record_tests
from calibrant.storage.runs import history
from calibrant.storage.runs.live import LiveRun, cleanup_lock
from calibrant.storage.runs.reports import keep_report
from calibrant.storage.runs.saved_runs import certify_run
from calibrant.storage.runs.slices import measure_run
from calibrant.storage.store import Store
from calibrant.tasks.step import Step


class Orchestrator:
    """What runs a run's steps, and shows it to others. This one is for a run that has none; `FlowRun` is Prefect's."""

    flow_run: str | None = None

    def __init__(self, store: Store) -> None:
        self.store = store

    def prepare(self, missing: list[Step]) -> None:
        """Raises InputError if these steps cannot run."""

    def run(self, missing: list[Step], reused: int, live: LiveRun, listener: ProgressListener) -> Iterator[Outcome]:
        """Yields each step's outcome as it ends."""
        if missing:
            raise RunError("the store lost some results while the run began; run it again")
        return iter(())

    def abandon(self, was_stopped: bool) -> None:
        """The run has been stopped, or has met an error."""

    def finish(self, suite: str, summary: Summary) -> None:
        """The run has ended, and has its report."""


def execute(plan: Plan, orchestrator: Orchestrator, listener: ProgressListener) -> Summary:
    store = orchestrator.store
    live = LiveRun(store, history.new_run_id())
    with FileLock(cleanup_lock(store)):
        plan = replace(plan, problems=[*plan.problems, *clear_damage(store, plan)])
    recover(store, with_prefect=orchestrator.flow_run is not None)
    create_tables(store)
    orchestrator.prepare(plan.missing(store.artifacts))
    recorder = Recorder(store, plan, live.run_id)
    with live.held(), one_database(store):
        # A run is not completed until it has been compared.
        with _recorded(orchestrator, live, plan, recorder):
            _run_missing(plan, orchestrator, live, recorder, listener)
            recorder.write()
            listener.finishing("Comparing with the baseline, and certifying")
            gated, uncertified = apply_gate(store, plan.suite, live.run_id), certify_run(store, live.run_id)
            uncertified += measure_run(store, live.run_id)
            append(store, "problems", live.run_id, list(map(asdict, uncertified)))
            problems = [*recorder.problems, *gated, *uncertified]
            live.note_ending(json.dumps(Summary(live.run_id, [], problems, plan.suite.fail_on_regression).ending))
        # A suite's first completed run is its baseline.
        history.baseline_for(store, plan.suite.name, live.run_id)
        record_tests(store)
        compact_if_due(store)
        listener.finishing("Writing the report")
        is_as_before = _report(store, plan, live.run_id, recorder, problems)
        if orchestrator.flow_run or gated or not (is_as_before and postpone(store, live.run_id)):
            problems += _mirror(store, live.run_id, listener)
        # Each setting that the run swept is a column.
        if not refresh_database(store):
            advice = "its views are out of date; close it, or remove it if it is damaged, then run any `calibrant sql`"
            problems.append(Problem("warning", str(store.database), advice))
        summary = summarise(store, plan, live.run_id, problems)
        orchestrator.finish(plan.suite.name, summary)
    return summary


@contextmanager
def _recorded(orchestrator: Orchestrator, live: LiveRun, plan: Plan, recorder: Recorder) -> Iterator[None]:
    store, flow_run = orchestrator.store, orchestrator.flow_run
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
        orchestrator.abandon(was_stopped)
        raise
    failed = any(problem.kind == "failed" for problem in recorder.problems)
    history.record_end(store, live.run_id, "failed" if failed else "completed")


def _run_missing(
    plan: Plan, orchestrator: Orchestrator, live: LiveRun, recorder: Recorder, listener: ProgressListener
) -> None:
    missing = plan.missing(orchestrator.store.artifacts)
    to_run, reused = {id(step) for step in missing}, len(plan.steps) - len(missing)
    for step in (step for step in plan.steps if id(step) not in to_run):
        recorder.add(Outcome(step, "reused"))
    listener.started(missing, reused)
    for outcome in orchestrator.run(missing, reused, live, listener):
        recorder.add(outcome)
        listener.ended(outcome)


def _report(store: Store, plan: Plan, run_id: str, recorder: Recorder, problems: list[Problem]) -> bool:
    """Returns whether the results are those of the run before. A failure joins `problems`."""
    try:
        if recorder.has_results:
            report = build_report(store, plan.suite.name, plan.suite.report_texts, as_of=run_id)
            return keep_report(store, run_id, render_page(report))
    except Exception as error:  # the results have landed, whatever goes wrong with their picture
        advice = f"not written ({describe_failure(error)}); try `calibrant report`"
        problems.append(Problem("warning", "report", advice))
    return False


def _mirror(store: Store, run_id: str, listener: ProgressListener) -> list[Problem]:
    try:
        mirror_pending(store, run_id, partial(listener.finishing, "Copying to MLflow"))
    except Exception as error:  # MLflow is only a mirror, whatever it raises
        advice = "the results are safe, and the next run or `calibrant store mirror` will copy them"
        return [Problem("warning", "MLflow", f"not updated ({one_line(error, 100)}); {advice}")]
    return []
