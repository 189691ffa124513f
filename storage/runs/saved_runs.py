"""The record that a run keeps of each checkpoint, and how commands and the views calibrate and certify from it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import pyarrow.parquet as pq
from pydantic import TypeAdapter

from calibrant.calibration.calibrate import Calibration
from calibrant.calibration.candidates import SELECTORS, Candidate, ModelOutputs
from calibrant.calibration.choice import Choice, Standing
from calibrant.calibration.figures import Scoring
from calibrant.calibration.partition import Partition
from calibrant.calibration.spec import Spec
from calibrant.calibrators import TopLabelCalibrator
from calibrant.catalogue import load_method
from calibrant.deploy.runtime.manifest import Origin
from calibrant.errors import InputError, Problem, RunError, describe_failure
from calibrant.signals import Signal
from calibrant.storage.artifacts import Ref
from calibrant.storage.results.cell_files import CALIBRATOR_FILE, shipped
from calibrant.storage.results.database import connect_to_runs, query
from calibrant.storage.results.side_by_side import record_side_by_side
from calibrant.storage.results.tables import shared_path, write_for_cell, write_table
from calibrant.storage.runs.history import connect_to_whole_runs, run_named
from calibrant.storage.runs.readiness import MODELS, reason_to_wait
from calibrant.storage.runs.run_outputs import RunOutputs
from calibrant.storage.store import Store

Row = Mapping[str, Any]

_CHECKPOINTS = """
SELECT run_id, r.suite, dataset, model, training, seed, c.split_seed, record, training_family, choice_loss
FROM stored.records r JOIN (
    SELECT run_id, dataset, model, training, seed, split_seed, min(training_family) AS training_family,
           coalesce(min(choice_loss) FILTER (chosen), min(choice_loss)) AS choice_loss
    FROM cell_history WHERE run_id = ? GROUP BY ALL) c USING (run_id, dataset, model, training, seed)
WHERE coalesce(r.split_seed = c.split_seed, true) ORDER BY ALL"""

# Each model's chosen method for its lowest seed, and a combination's for each share that it asks about.
_ADVISED = "SELECT cell FROM stored.advised WHERE run_id = ? UNION SELECT cell FROM stored.asking WHERE run_id = ?"


@dataclass(frozen=True)
class RecordedCell:
    """A method and a distance by their labels, what those meant, and the key of the cell's artifact."""

    method: str
    distance: str | None
    spec: Spec
    key: str
    # False if its calibrator was fitted on rows that now certify.
    can_reuse_fit: bool = True


@dataclass(frozen=True)
class CheckpointRecord:
    """It is stored as JSON in the table `records`. A new field needs a default, and none is ever renamed."""

    outputs: RunOutputs
    # The share out of scope and the decision that the suite asked for.
    asked: Spec
    scoring: Scoring
    # In the suite's order, without ablations.
    cells: tuple[RecordedCell, ...]

    @classmethod
    def from_json(cls, text: str) -> "CheckpointRecord":
        return _JSON.validate_json(text)

    def to_json(self) -> str:
        return _JSON.dump_json(self).decode()


_JSON = TypeAdapter(CheckpointRecord)


@dataclass(kw_only=True)
class SavedRun(ModelOutputs):
    """Reuses the run's stored fits and choice, as far as the settings match the run's."""

    store: Store
    record: CheckpointRecord
    # By series.
    recorded: Mapping[str, RecordedCell]

    @classmethod
    def named(cls, store: Store, name: str, wanted: Mapping[str, object]) -> "SavedRun":
        """`name` is a run's id, a suite's name or `latest`; `NAME~1` is the run before that.

        `wanted` has a value or None for any of `SELECTORS`. Raises InputError unless just one checkpoint matches, or
        just the variants of one sweep, of which the best on validation rows is taken.
        """
        with connect_to_whole_runs(store) as connection:
            run_id = run_named(connection, store, name)["run_id"]
            row, *others = _matches(every := checkpoints_of(connection, run_id), wanted)
            run = cls.of(store, connection, row)
            its_own = f"FROM {MODELS} WHERE run_id = ? AND dataset = ? AND model = ?"
            run.reason_to_wait = reason_to_wait(query(connection, its_own, run_id, row["dataset"], row["model"])[0])
        if apart := _unlike_its_siblings(row, every):
            run.name += f" ({', '.join(f'{key} {value}' for key, value in apart.items())})"
        if others:
            run.warnings.append(
                f"Of the model's {len(others) + 1} swept variants, {row['training']} is best on validation rows. "
                "--training names another."
            )
        return run

    @classmethod
    def of(cls, store: Store, connection: Any, row: Row) -> "SavedRun":
        """From one of `checkpoints_of`."""
        record, keys = CheckpointRecord.from_json(row["record"]), ("run_id", *SELECTORS)
        its_own = " AND ".join(f"{key} = ?" for key in keys)
        results = query(connection, f"FROM cell_history WHERE {its_own} AND NOT ablation", *(row[key] for key in keys))
        result_of = {(each["method"], each["distance"], each["cell"]): each for each in results}
        cells = [
            (cell, result) for cell in record.cells if (result := result_of.get((cell.method, cell.distance, cell.key)))
        ]
        standings = {
            result["series"]: Standing(result["validation_brier"], result["chosen"], result["clearly_behind"])
            for _, result in cells
            if result["validation_brier"] is not None
        }
        answerer = record.outputs.origin.answerer
        return cls(
            name=f"{row['model']} of run {row['run_id']}",
            source=record.outputs.open(store.artifacts),
            defaults=record.asked,
            scoring=record.scoring,
            cells=[
                Candidate(
                    result["series"], cell.method, cell.spec, cell.distance, result["method_family"], _loss(result)
                )
                for cell, result in cells
            ],
            dimensions={key: row[key] for key in ("run_id", "suite", *SELECTORS)},
            stored_choice=Choice(standings),
            warnings=[
                f"Its figures and its certificate hold for {each.settings['holds_for']}."
                for each in (answerer.walk() if answerer else ())
                if "holds_for" in each.settings
            ],
            store=store,
            record=record,
            recorded={result["series"]: cell for cell, result in cells},
        )

    def choice(self) -> Choice[str]:
        if self.stored_choice.standings:
            return self.stored_choice
        return ModelOutputs.choice(replace(self, defaults=self.record.asked))

    def calibrate(self, candidate: Candidate) -> Calibration:
        """Reuses the stored fit if it was made on the same rows."""
        now, then, artifacts = self.defaults, self.record.asked, self.store.artifacts
        cell = self.recorded[candidate.series] if candidate in self.cells else None
        same_rows = self.source.sampling.is_divided or now.decides == then.decides
        same_fit = same_rows and now.oos_rate == then.oos_rate and self.source.columns == self.record.outputs.columns
        if not (cell and cell.can_reuse_fit and same_fit and artifacts.path(ref := Ref("cell", cell.key)).exists()):
            return super().calibrate(candidate)
        method = load_method(cell.spec.method, artifacts.require(ref) / CALIBRATOR_FILE)
        signals = tuple(map(Signal.from_json, artifacts.facts(ref)["signals"]))
        return Calibration(self.spec_of(candidate), Partition.of(self.source), method, signals)

    def origin(self) -> Origin:
        """What an export needs besides a calibration."""
        return replace(self.record.outputs.located_origin(self.store.artifacts), run=str(self.dimensions["run_id"]))


def checkpoints_of(connection: Any, run_id: str) -> list[dict[str, Any]]:
    """The records of a run's checkpoints that have results."""
    return query(connection, _CHECKPOINTS, run_id)


def models_of(store: Store, name: str, wanted: Mapping[str, object]) -> dict[str, dict[str, Any]]:
    """By name, what selects each model and way of training that `wanted` leaves open, if they share a dataset.

    Each stands for its lowest seed and split. A sweep is one model, whose best variant `SavedRun.named` takes.
    """
    with connect_to_whole_runs(store) as connection:
        return _models_among(checkpoints_of(connection, run_named(connection, store, name)["run_id"]), wanted)


def _models_among(checkpoints: list[dict[str, Any]], wanted: Mapping[str, object]) -> dict[str, dict[str, Any]]:
    every = list(map(_as_family, checkpoints))
    matching = [row for row in every if all(value in (None, row[key]) for key, value in wanted.items())]
    if len({row["dataset"] for row in matching}) != 1:
        return {}
    models: dict[str, dict[str, Any]] = {}
    for row in sorted(matching, key=lambda row: (row["split_seed"] or 0, row["seed"])):
        apart = _unlike_its_siblings(row, every)
        which = {key: row[key] for key in SELECTORS if key == "model" or key in apart}
        models.setdefault("/".join(which[key] for key in ("model", "training") if key in which), which)
    return models


def _unlike_its_siblings(row: Row, every: list[dict[str, Any]]) -> dict[str, Any]:
    """The selectors that tell a checkpoint from the others of its model."""
    siblings = [other for other in every if other["model"] == row["model"]]
    return {key: row[key] for key in SELECTORS if any(row[key] != each[key] for each in siblings)}


def _loss(result: Row) -> float:
    return math.inf if result["choice_loss"] is None else float(result["choice_loss"])


def certify_run(store: Store, run_id: str) -> list[Problem]:
    """Stores the certificates that a run's cells lack, and returns a warning for each checkpoint that gets none.

    With `max_error`, every method has one. Without, each model's chosen method has one for each level of error.
    """
    problems = []
    with connect_to_runs(store, as_of=run_id) as connection:
        advised = {row["cell"] for row in query(connection, _ADVISED, run_id, run_id)}
        for row in checkpoints_of(connection, run_id):
            subject = "/".join([row["dataset"], row["model"], f"seed-{row['seed']}"])
            try:
                stated = _store_certificates(SavedRun.of(store, connection, row), advised)
            except (InputError, RunError) as error:
                problems.append(Problem("warning", subject, f"has no thresholds: {describe_failure(error)}"))
                continue
            if stated and not any(certificate["certified"] for certificate in stated):
                advice = max(stated, key=lambda certificate: certificate["method"] == "dac_plus")["advice"]
                problems.append(Problem("warning", subject, f"no threshold is certified: {advice}"))
        problems += _store_side_by_side(store, connection, run_id)
    return problems


def _store_side_by_side(store: Store, connection: Any, run_id: str) -> Iterator[Problem]:
    """For each dataset that has several classifiers."""
    every = checkpoints_of(connection, run_id)

    def open_model(dataset: str, which: Row) -> SavedRun:
        return SavedRun.of(store, connection, _matches(every, {**which, "dataset": dataset})[0])

    for dataset in dict.fromkeys(row["dataset"] for row in every):
        if len(models := _models_among(every, {"dataset": dataset})) > 1:
            try:
                record_side_by_side(store, connection, run_id, dataset, models, partial(open_model, dataset))
            except (InputError, RunError) as error:
                yield Problem("warning", dataset, f"its classifiers were not compared: {describe_failure(error)}")


def _store_certificates(run: SavedRun, advised: set[str]) -> list[Row]:
    """Stores those that a checkpoint's cells lack. Returns each cell's for the suite's `max_error`, if it has one."""
    is_stated, source, stated = run.defaults.max_error is not None, run.source, list[Row]()
    for candidate in run.cells:
        cell = run.recorded[candidate.series].key
        gives_confidence = isinstance(candidate.spec.unfitted(source.columns, False), TopLabelCalibrator)
        if not gives_confidence or not (is_stated or cell in advised):
            continue
        tables = ["certificates", *(["decisions", "intent_verdicts", "shipped"] if cell in advised else [])]
        if not all(shared_path(run.store, table, cell).exists() for table in tables):
            calibration, certificates = run.certificates(candidate)
            if cell in advised:
                write_for_cell(run.store, "decisions", cell, list(calibration.certifier.decision_counts(certificates)))
                standings = calibration.certifier.intent_standings(certificates, run.defaults.oos_rate)
                write_for_cell(run.store, "intent_verdicts", cell, list(map(asdict, standings)))
                write_table(shared_path(run.store, "shipped", cell), shipped(cell, calibration, certificates))
            write_for_cell(
                run.store, "certificates", cell, [c.to_json() | {"is_stated": is_stated} for c in certificates]
            )
        if is_stated:
            (certificate,) = pq.read_table(shared_path(run.store, "certificates", cell)).to_pylist()
            stated.append(certificate | {"method": candidate.method})
    return stated


def _matches(every: list[dict[str, Any]], wanted: Mapping[str, object]) -> list[dict[str, Any]]:
    """One checkpoint, or the variants of one sweep with the best first."""
    exact = [row for row in every if all(value in (None, row[key]) for key, value in wanted.items())]
    of_family = [row for row in every if all(value in (None, _as_family(row)[key]) for key, value in wanted.items())]
    matching = exact or of_family
    if len({tuple(_as_family(row).values()) for row in matching}) == 1:
        return sorted(matching, key=_loss)
    options = {key: sorted({str(row[key]) for row in matching or every}) for key in SELECTORS}
    listed = " ".join(
        f"--{key.replace('_', '-')} {'|'.join(values)}" for key, values in options.items() if values[1:] or not matching
    )
    raise InputError(f"{len(matching)} checkpoints of run {every[0]['run_id']} match; choose one with {listed}")


def _as_family(row: Row) -> dict[str, Any]:
    """The checkpoint's selectors, without its swept settings."""
    return {key: row[key] for key in SELECTORS} | {"training": row["training_family"]}
