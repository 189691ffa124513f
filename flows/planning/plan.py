"""Turns a suite into a graph of steps. Everything that can be refused is refused here, before any training."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from calibrant.classifiers.base import Planning
from calibrant.classifiers.running import try_model
from calibrant.data.tables.labelled import calibration_warning
from calibrant.errors import InputError, Problem
from calibrant.flows.planning.cells import PlannedCheckpoint
from calibrant.flows.planning.grid import SweptSettings
from calibrant.flows.planning.plugin_trials import try_plugins
from calibrant.models.recipe import Precision
from calibrant.outputs.source import OUT_OF_SCOPE_SET, TEST
from calibrant.plugins.names import short_name
from calibrant.storage.artifacts import Artifacts, Ref
from calibrant.storage.results.database import connect_to_runs, query
from calibrant.storage.runs.run_outputs import CALIBRATION
from calibrant.storage.store import Store
from calibrant.suites.parts import variants_of
from calibrant.suites.planned_data import Corpora, PlannedData
from calibrant.suites.provenance import differences
from calibrant.suites.schema import Suite
from calibrant.tasks.ask import Requests, count_requests
from calibrant.tasks.prepare import Prepare
from calibrant.tasks.step import Step

_FILES_OF_SUITE = """
SELECT origin FROM stored.runs SEMI JOIN stored.cells USING (run_id)
WHERE suite = ? AND origin IS NOT NULL GROUP BY origin ORDER BY max(started_at) DESC"""


@dataclass(frozen=True)
class Plan:
    suite: Suite
    device: str
    checkpoints: list[PlannedCheckpoint]
    # In an order in which each comes after those that it needs.
    steps: list[Step]
    problems: list[Problem]

    def missing(self, artifacts: Artifacts) -> list[Step]:
        return [step for step in self.steps if not all(map(artifacts.has, step.outputs))]

    def requests(self, artifacts: Artifacts) -> list[Requests]:
        """What running it would ask of each LLM."""
        planned = {texts: rows for each in self.steps if isinstance(each, Prepare) for texts, rows in each.rows.items()}
        return count_requests(self.steps, planned, artifacts)


def make_plan(
    suite: Suite,
    mirror: Path | None,
    device: str,
    precision: Precision,
    artifacts: Artifacts | None = None,
    may_pay: bool = True,
    before_trial: Callable[[], object] = lambda: None,
) -> Plan:
    """`precision` is the fastest that `device` has. What is in `artifacts` is reused, and not tried again.

    Unless it `may_pay`, no endpoint is sent a prompt, and the plan is only fit to be shown.
    """
    checkpoints, steps, problems = list[PlannedCheckpoint](), list[Step](), list[Problem]()
    plannings = [
        Planning(suite, Corpora(suite, mirror, seed), device, precision, artifacts, may_pay, before_trial)
        for seed in suite.split_seed
    ]
    sweeps = SweptSettings(suite)
    for dataset, planning in product(suite.datasets, plannings):
        models = [model for model in variants_of(suite.models) if model.is_for(dataset.name)]
        costly = {name for model in models for name in model.asks_sparingly}
        spared = {model.label for model in models if model.label in costly and not model.brings_rows}
        remedy = "it sees only the messages that `ask` picks; to score it by itself, list it again under another name"
        problems += [Problem("skipped", f"{dataset.name}/{name}", remedy) for name in sorted(spared)]
        planned = [
            PlannedCheckpoint(classifier, checkpoint, planning, sweeps)
            for classifier in models
            if classifier.label not in spared
            for checkpoint in classifier.checkpoints(dataset, planning)
        ]
        for data in dict.fromkeys(each.data for each in planned):
            steps.append(Prepare(data.name, data.rows))
            problems += _data_problems(data, suite)
        steps += [step for each in planned for step in each.steps]
        checkpoints += planned
    repeats: dict[tuple[object, ...], list[PlannedCheckpoint]] = defaultdict(list)
    for each in checkpoints:
        repeats[each.data.spec.name, each.classifier.label, each.dimensions["training"]].append(each)
    for of_model in repeats.values():
        problems += _model_problems(of_model, plannings[0])
    for name in sorted(sweeps.names - {name for each in checkpoints for cell in each.cells for name in cell.swept}):
        advice = (
            "a distance needs a method that takes one, such as dac, and a training variant a model that is fine-tuned"
        )
        problems.append(Problem("warning", name, f"it is swept, but no cell has it: {advice}"))
    problems += try_plugins(suite, checkpoints)
    if suite.fingerprints:
        problems += differences(suite, [(each.dimensions, each.record) for each in checkpoints], device)
    return Plan(suite, device, checkpoints, _without_repeats(steps), list(dict.fromkeys(problems)))


def check_suite_name(store: Store, suite: Suite) -> None:
    """A store knows a suite by its name. One that is only named after its file may not take over another's results."""
    if suite.file is None or suite.file.states_name:
        return
    with connect_to_runs(store) as connection:
        earlier = [Path(row["origin"]) for row in query(connection, _FILES_OF_SUITE, suite.name)]
    # A file that has been moved or copied is the same suite.
    with suppress(OSError):
        if earlier and suite.file.path not in earlier and earlier[0].read_bytes() != suite.file.path.read_bytes():
            raise InputError(
                f"the store's suite {suite.name!r} came from {earlier[0]}, and {suite.file.path} is another; give "
                f"this one its own --name (`name:` in a suite), or --name {suite.name} if they are the same suite"
            )


def _model_problems(repeats: list[PlannedCheckpoint], planning: Planning) -> list[Problem]:
    """Of one model and way of training on one dataset. What is wrong with one of its repeats is wrong with all."""
    first = repeats[0]
    of_reference = try_model(first.reference, first.data, planning) if first.reference else []
    warnings = [*(f"its reference encoder: {w}" for w in of_reference), *first.checkpoint.warnings_before(planning)]
    if len(set(map(_model_and_rows, repeats))) < len(repeats):
        warnings.append(
            f"some of its seeds or splits have the same model and the same rows of {first.data.spec.name}, so their "
            "spread is too small; go by the intervals, and keep one"
        )
    return [Problem("warning", first.classifier.label, warning) for warning in warnings]


def _model_and_rows(planned: PlannedCheckpoint) -> tuple[object, ...]:
    data = planned.data
    return planned.checkpoint.outputs_of(data.sets[TEST]), frozenset(data.named[CALIBRATION].examples)


def _data_problems(data: PlannedData, suite: Suite) -> Iterator[Problem]:
    name, asked_sources = data.spec.name, data.spec.ood_sources or suite.ood_sources
    yield from (Problem("dropped", name, line) for line in data.left_out())
    warnings = [
        *data.corpus.notes,
        calibration_warning(data.calibration.size),
        *(each.warning for each in data.slicings),
    ]
    if suite.oos_rate and OUT_OF_SCOPE_SET not in data.sets:
        warnings.append("oos_rate gives no traffic figures, because no test row is out of scope; see `out_of_scope`")
    yield from (Problem("warning", name, warning) for warning in warnings if warning)
    yield from (Problem("skipped", f"{name}/{shift}", remedy) for shift, remedy in data.unavailable.items())
    if "methods" not in suite.model_fields_set and not data.sampling.is_traffic and not data.ood_sources(asked_sources):
        yield Problem("skipped", f"{name}/dac", "it needs out-of-scope rows; see `out_of_scope` and `ood_sources`")
    for source in map(short_name, asked_sources or ()):
        if source not in (used := data.ood_sources([source])) and source != name:
            instead = f"; name another source, such as {used[0]}" if used else ""
            yield Problem("skipped", f"{name}/{source}", f"it has no out-of-scope rows of its own{instead}")


def _without_repeats(steps: list[Step]) -> list[Step]:
    """Models share their noisy copies, and seeds share a ready model's embeddings."""
    made: set[Ref] = set()
    kept = []
    for step in steps:
        if not made.issuperset(step.outputs):
            made.update(step.outputs)
            kept.append(step)
    return kept
