"""Turns a suite into a graph of steps. Everything that can be refused is refused here, before any training."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from pathlib import Path
from typing import Literal

from calibrant.classes import Classes
from calibrant.data.advice import calibration_warning, warnings_for
from calibrant.data.labels import match_label
from calibrant.flows.planning import models as plan_models
from calibrant.flows.planning.cells import Subject, subject_name
from calibrant.flows.planning.data import Corpora, PlannedData
from calibrant.flows.planning.precision import Precisions
from calibrant.flows.planning.tables import plan_table
from calibrant.flows.planning.trials import model_warnings
from calibrant.models.checkpoints.source import ModelSource
from calibrant.models.formats import FINE_TUNED, HEAD, SETFIT
from calibrant.models.recipe import Precision
from calibrant.outputs.source import OUT_OF_SCOPE_SET
from calibrant.storage.artifacts import Artifacts, Ref
from calibrant.suites.schema import ModelSpec, Suite
from calibrant.tasks.embed import Checkpoint
from calibrant.tasks.finetune import Finetune
from calibrant.tasks.heads import FitHead, UnpickleHead
from calibrant.tasks.prepare import Prepare
from calibrant.tasks.step import Step

AS_IS = "as_is"


@dataclass(frozen=True)
class Problem:
    kind: Literal["failed", "regression", "skipped", "warning", "dropped"]
    subject: str
    message: str


@dataclass(frozen=True)
class Plan:
    suite: Suite
    device: str
    subjects: list[Subject]
    # In an order in which each comes after those that it needs.
    steps: list[Step]
    problems: list[Problem]

    def missing(self, artifacts: Artifacts) -> list[Step]:
        return [step for step in self.steps if not all(map(artifacts.has, step.outputs))]


def make_plan(
    suite: Suite, mirror: Path | None, device: str, precision: Precision, artifacts: Artifacts | None = None
) -> Plan:
    """`precision` is the fastest that `device` has. What is in `artifacts` is reused, and not tried again."""
    corpora, inspect = Corpora(suite, mirror), cache(plan_models.inspect)
    subjects: list[Subject] = []
    steps: list[Step] = []
    problems: list[Problem] = []
    for dataset in suite.datasets:
        # A model fine-tuned by others has seen the public training split, and so gets other splits.
        by_seen: dict[bool, PlannedData] = {}
        tabled: list[PlannedData] = []
        start = len(subjects)
        for model in (model for model in suite.models if model.is_for(dataset.name)):
            if model.answers:
                data, table, classes = plan_table(dataset, model, corpora)
                tabled.append(data)
                subjects += [
                    Subject(suite, data, model.label, AS_IS, seed, table, classes, None) for seed in suite.seeds
                ]
                continue
            source = inspect(model.location, model.finetune, model.trust_pickle)
            as_is = plan_models.is_used_as_is(model, source)
            if as_is not in by_seen:
                by_seen[as_is] = PlannedData(dataset, corpora, corpora.get(dataset.name, as_is))
            precisions = Precisions.of(model, device, precision)
            if as_is or model.finetune == "head":
                subjects += (_as_is if as_is else _with_head)(suite, by_seen[as_is], model, source, precisions.outputs)
            else:
                subjects += _fine_tuned(suite, by_seen[as_is], model, source, precisions, artifacts)
        for data in (*by_seen.values(), *tabled):
            steps.append(Prepare(dataset.name, tuple(data.rows), data.rows.__getitem__))
            problems += _data_problems(data)
        steps += [step for subject in subjects[start:] for step in subject.steps]
    for subject in subjects:
        problems += [Problem("warning", subject.model, each) for each in model_warnings(subject, device, artifacts)]
    return Plan(suite, device, subjects, _without_repeats(steps), list(dict.fromkeys(problems)))


def _as_is(
    suite: Suite, data: PlannedData, model: ModelSpec, source: ModelSource, precision: Precision
) -> Iterator[Subject]:
    assert source.head is not None
    classes = plan_models.head_classes(model, source.head, data.corpus.label_names)
    outside = (match_label(label, classes.names) for label in data.corpus.out_of_scope_labels)
    classes = replace(classes, refusals=tuple(k for k in outside if k is not None and k not in classes.column_of))
    step = UnpickleHead(model.label, source) if source.kind == SETFIT.name else None
    length = plan_models.max_length(model, source)
    checkpoint = Checkpoint(source, step.ref if step else None, length, precision, source.kind, model.prefix)
    for seed in suite.seeds:
        yield Subject(suite, data, model.label, AS_IS, seed, checkpoint, classes, None, head=step)


def _with_head(
    suite: Suite, data: PlannedData, model: ModelSpec, source: ModelSource, precision: Precision
) -> Iterator[Subject]:
    """Nothing in the fit is left to chance, so the seeds share one head."""
    names = data.corpus.label_names
    classes = Classes(names, tuple(range(len(names))))
    encoder = Checkpoint(source, None, plan_models.max_length(model, source), precision, source.kind, model.prefix)
    step = FitHead(f"{data.spec.name}/{model.label}/{HEAD.name}", encoder, data.train, names)
    for seed in suite.seeds:
        yield Subject(suite, data, model.label, HEAD.name, seed, step.checkpoint, classes, None, head=step)


def _fine_tuned(
    suite: Suite,
    data: PlannedData,
    model: ModelSpec,
    source: ModelSource,
    precisions: Precisions,
    artifacts: Artifacts | None,
) -> Iterator[Subject]:
    names = data.corpus.label_names
    classes = Classes(names, tuple(range(len(names))))
    for training, seed in product(suite.training, suite.seeds):
        recipe = plan_models.recipe(model, source, data.train.size, training, seed)
        name = subject_name(data.spec.name, model.label, training.label, seed)
        step = precisions.training_step(Finetune(name, source, data.train, names, recipe, model.prefix), artifacts)
        checkpoint = Checkpoint(source, step.ref, recipe.max_length, precisions.outputs, FINE_TUNED.name, model.prefix)
        yield Subject(suite, data, model.label, training.label, seed, checkpoint, classes, step)


def _data_problems(data: PlannedData) -> Iterator[Problem]:
    name = data.spec.name
    for reason, count in data.corpus.dropped.items():
        if count:
            yield Problem("dropped", name, f"{count} row(s) left out: {reason}")
    warnings = [*(warnings_for(data.corpus) if data.spec.own else ()), calibration_warning(data.calibration.size)]
    if data.corpora.suite.oos_rate and OUT_OF_SCOPE_SET not in data.sets:
        warnings.append("oos_rate gives no traffic figures, because no test row is out of scope; see `out_of_scope`")
    if data.is_traffic and (unused := len(data.corpus.out_of_scope_own)):
        yield Problem("dropped", name, f"{unused} out-of-scope row(s) left out: only those of the traffic calibrate")
    yield from (Problem("warning", name, warning) for warning in warnings if warning)
    for shift, remedy in data.unavailable.items():
        yield Problem("skipped", f"{name}/{shift}", remedy)
    if (
        "methods" not in data.corpora.suite.model_fields_set
        and not data.is_traffic
        and not data.ood_sources(data.spec.ood_sources or data.corpora.suite.ood_sources)
    ):
        yield Problem("skipped", f"{name}/dac", "it needs out-of-scope rows; see `out_of_scope` and `ood_sources`")
    for source in data.spec.ood_sources or data.corpora.suite.ood_sources or ():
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
