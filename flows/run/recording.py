"""What a run does to the store's tables: it clears damage first, then adds its results a checkpoint at a time."""

import json
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from calibrant.calibration.choice import choose, validation_error
from calibrant.calibration.partition import Partition
from calibrant.errors import Problem, describe_failure
from calibrant.flows.planning.cells import Cell, PlannedCheckpoint
from calibrant.flows.planning.plan import Plan
from calibrant.flows.run.scheduling import Outcome
from calibrant.outputs.source import TEST, Role
from calibrant.storage.artifacts import Ref
from calibrant.storage.results import tables
from calibrant.storage.results.result_files import check_table, remembering_checks, set_aside
from calibrant.storage.runs.slices import store_slices
from calibrant.storage.store import Store
from calibrant.storage.texts import TEXTS_FILE, TextSet
from calibrant.tasks.ask import COSTS

# Queries slow down with the number of files, so a quick run writes each table once.
_SECONDS_BETWEEN_WRITES = 60


def clear_damage(store: Store, plan: Plan) -> list[Problem]:
    """Takes damaged results and artifacts out of the way, so that the run makes them again, and warns of each."""
    problems = []
    for table in tables.TABLES:
        with remembering_checks(store) as known:
            files = check_table(store, table, known=known if table in tables.SHARED_TABLES else None)
        for path in [*files.damaged, *files.stray]:
            set_aside(store, path)
        remedy = "it was damaged, and is now in set-aside/; only a backup brings back its rows for earlier runs"
        problems += [Problem("warning", path.relative_to(store.root).as_posix(), remedy) for path in files.damaged]
    artifacts = store.artifacts
    stale: set[Ref] = set()
    for step in plan.steps:
        if not stale.isdisjoint(step.inputs):
            stale.update(step.outputs)
        for ref in step.outputs:
            if artifacts.path(ref).is_dir() and (damaged := artifacts.damage(ref)):
                subject = damaged.relative_to(store.root).as_posix()
                problems.append(Problem("warning", subject, "it was damaged, so this run made it again"))
            # Training again may give other weights, which the old outputs and thresholds would not fit.
            if ref.kind == "checkpoint" and not artifacts.has(ref):
                stale.add(ref)
    # The checkpoint last, so that a run that is killed here leaves the damage for the next one to find.
    for ref in sorted(stale, key=lambda ref: ref.kind == "checkpoint"):
        artifacts.remove(ref)
    return list(dict.fromkeys(problems))


class Recorder:
    """Gathers a run's rows, and writes those of each checkpoint whose cells are stored."""

    def __init__(self, store: Store, plan: Plan, run_id: str) -> None:
        self._store = store
        self._artifacts = store.artifacts
        self._run_id, self._suite = run_id, plan.suite.name
        # First, so that `store clean` spares what a run that is killed has made.
        tables.append(store, "artifacts", run_id, [ref._asdict() for step in plan.steps for ref in step.outputs])
        self._unrecorded = list(plan.checkpoints)
        self._recorded_cells: set[str] = set()
        self._rows: dict[str, list[dict[str, Any]]] = defaultdict(list)
        self._written_at = time.monotonic()
        self.problems: list[Problem] = []
        for problem in plan.problems:
            self._note(problem)

    @property
    def has_results(self) -> bool:
        return bool(self._recorded_cells)

    def add(self, outcome: Outcome) -> None:
        step = outcome.step
        row = {"step": step.name, "stage": step.stage, "role": step.role, "status": outcome.status}
        self._rows["steps"].append(row | outcome.where)
        if outcome.error:
            self._note(Problem("failed", step.name, outcome.error))
        if step.stage == "calibrate" and time.monotonic() - self._written_at > _SECONDS_BETWEEN_WRITES:
            self.write(only_whole=True)

    def write(self, only_whole: bool = False) -> None:
        for planned in list(self._unrecorded):
            scored = [cell for cell in planned.cells if self._artifacts.has(cell.step.ref)]
            if scored and (len(scored) == len(planned.cells) or not only_whole):
                self._add_checkpoint(planned, scored)
                self._unrecorded.remove(planned)
                self._written_at = time.monotonic()
        if not only_whole or "cells" in self._rows:
            # Cells last: they are what makes the rest visible in the views.
            for table in sorted(self._rows, key=lambda name: name == "cells"):
                tables.append(self._store, table, self._run_id, self._rows[table])
                del self._rows[table]

    def write_after(self, error: Exception) -> None:
        """Records what had finished when `error` ended the run, and the error."""
        self._note(Problem("failed", "the run", describe_failure(error)))
        self.write()

    def _note(self, problem: Problem) -> None:
        if problem not in self.problems:
            self.problems.append(problem)
            self._rows["problems"].append(asdict(problem))

    def _add_checkpoint(self, planned: PlannedCheckpoint, cells: list[Cell]) -> None:
        about, checkpoint, reference = planned.dimensions, planned.checkpoint, planned.reference
        described = checkpoint.described(self._artifacts)
        settings = dict(described["settings"])
        if reference:
            settings["reference_encoder"] = {"location": reference.source.location, **reference.settings}
        described |= {"settings": json.dumps(settings), "model_id": planned.classifier.location}
        self._rows["checkpoints"].append(about | described | {"classes": json.dumps(asdict(checkpoint.classes))})
        self._rows["records"].append(about | {"suite": self._suite, "record": planned.record.to_json()})
        self._rows["row_sets"] += [about | row for row in self._row_sets(planned)]
        for warning in checkpoint.warnings_after(self._artifacts):
            self._note(Problem("warning", planned.name, warning))
        scores = (self._artifacts.facts(cell.step.ref)["held_out_brier"] for cell in cells)
        standings = choose({place: np.array(score) for place, score in enumerate(scores) if score}).standings
        error = None
        if planned.may_have_rivals and standings:
            step = cells[min(standings)].step
            error = validation_error(Partition.of(step.run_outputs.open(self._artifacts)), step.spec)
        for place, cell in enumerate(cells):
            step, facts = cell.step, self._artifacts.facts(cell.step.ref)
            self._rows["cells"].append({
                **about,
                "cell": step.ref.key,
                "method": cell.method,
                "distance": cell.distance,
                "ood_source": cell.ood_source,
                "ood_size": step.spec.ood_size,
                "ablation": step.is_ablation,
                "settings": json.dumps(step.unfitted().get_params()),
                "swept": json.dumps(cell.swept, default=str, sort_keys=True),
                **cell.families,
                "validation_auroc": facts.get("held_out_auroc"),
                "validation_error": error,
                "parameters": json.dumps(facts["parameters"]),
                **(asdict(standings[place]) if place in standings else {}),
            })  # fmt: skip
            for note in facts["notes"]:
                self._note(Problem("warning", step.subject, note))
            # Two labels for the same work share a cell, whose figures must land once.
            if step.ref.key not in self._recorded_cells:
                self._recorded_cells.add(step.ref.key)
                self._add_figures(cell, facts["figures"])

    def _add_figures(self, cell: Cell, figures: list[dict[str, Any]]) -> None:
        ref = cell.step.ref
        noise = {each.name: {"noise": each.noise, "noise_level": each.level} for each in cell.step.measured}
        self._rows["figures"] += [{"cell": ref.key, **row, **noise.get(row["eval_set"], {})} for row in figures]
        for path in (path for path in self._artifacts.files(ref) if path.suffix == ".parquet"):
            tables.publish(self._store, path.stem, ref.key, path)

    def _row_sets(self, planned: PlannedCheckpoint) -> Iterator[dict[str, Any]]:
        for each in planned.sets:
            self._publish_texts(each.texts)
            rates = self._artifacts.facts(each.texts.ref) if each.noise else {}
            if rates and not rates["texts_changed"]:
                advice = "the noise changed no text; it may not suit this script or such short words, so try another"
                self._note(Problem("warning", f"{planned.data.spec.name}/{each.name}", advice))
            facts = self._artifacts.facts(each.outputs) if self._artifacts.has(each.outputs) else {}
            costs = {name: facts[name] for name in COSTS if name in facts}
            named = {"row_set": each.name, "fingerprint": each.texts.key, "n": each.texts.size}
            named |= {"outputs": each.outputs.key, "reference_outputs": each.reference and each.reference.key}
            clean = TEST if each.noise and each.role is Role.EVALUATE else each.name
            named |= {"slices": store_slices(self._store, planned.data.slicings, clean)}
            yield named | {"noise": each.noise, "noise_level": each.level} | rates | costs

    def _publish_texts(self, texts: TextSet) -> None:
        path = tables.shared_path(self._store, "texts", texts.key)
        # Earlier releases wrote no labels.
        if not path.exists() or "label" not in pq.read_schema(path).names:
            stored = pq.read_table(self._artifacts.path(texts.ref) / TEXTS_FILE)
            columns = [[texts.key] * texts.size, np.arange(texts.size), stored["text"], stored["text_pair"]]
            columns.append(stored["label"])
            schema = tables.SHARED_TABLES["texts"]
            tables.write_table(path, pa.table(columns, names=schema.names).cast(schema))
