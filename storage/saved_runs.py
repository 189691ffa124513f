"""One checkpoint of a stored run, as the candidates that commands calibrate."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from calibrant.calibration.calibrate import Calibration, calibrate
from calibrant.calibration.candidates import SELECTORS, Candidate, Candidates
from calibrant.calibration.choice import Choice, Standing
from calibrant.calibration.figures import Scoring
from calibrant.calibration.partition import Partition
from calibrant.calibration.spec import OWN, Spec
from calibrant.certificate import Certificate
from calibrant.classes import Classes
from calibrant.deploy.manifest import TableColumns
from calibrant.deploy.methods import load_method
from calibrant.deploy.writer import Origin, SavedModel
from calibrant.errors import InputError
from calibrant.models.formats import TABLE, ModelRecord, format_named, open_model
from calibrant.outputs.source import TEST, RowSet
from calibrant.signals import REFERENCE, Signal
from calibrant.storage.artifacts import Artifacts, Ref
from calibrant.storage.cell_files import CALIBRATOR_FILE
from calibrant.storage.database import connect, query, require_sound_records
from calibrant.storage.output_files import write_outputs
from calibrant.storage.run_outputs import CALIBRATION, RunOutputs, StoredRows, sampling_of
from calibrant.storage.store import Store
from calibrant.storage.texts import TextSet
from calibrant.suites.parts import DistanceSpec

Row = Mapping[str, Any]

_RUNS_NAMED = """SELECT *, run_id IN (SELECT run_id FROM stored.cells) AS has_results FROM runs
                 WHERE ? IN (run_id, suite, 'latest') AND status <> 'running' ORDER BY started_at DESC"""
_OF_CHECKPOINT = "run_id = ? AND dataset = ? AND model = ? AND training = ? AND seed = ?"


@dataclass(kw_only=True)
class SavedRun(Candidates):
    """It gives the run's own calibrators, certificates and choice wherever what is asked is what the run asked."""

    store: Store
    outputs: RunOutputs
    # The rows of the views `checkpoints` and, by series, `cell_history`.
    checkpoint: Row
    cell_rows: Mapping[str, Row]
    as_run: Spec = field(default_factory=Spec)

    @classmethod
    def named(cls, store: Store, name: str, wanted: Mapping[str, object]) -> "SavedRun":
        """`name` is a run's id, a suite's name or `latest`; `NAME~1` is the run before that.

        `wanted` has a value or None for any of `SELECTORS`. Raises InputError unless just one checkpoint matches.
        """
        require_sound_records(store)
        with connect(store, only_current=True) as connection:
            run = run_named(connection, store, name)
            checkpoint = _only_match(query(connection, "FROM checkpoints WHERE run_id = ?", run["run_id"]), wanted)
            keys = [checkpoint[key] for key in ("run_id", *SELECTORS)]
            sets = query(connection, f"FROM row_sets WHERE {_OF_CHECKPOINT} ORDER BY length(row_set), row_set", *keys)
            cells = query(connection, f"FROM cell_history WHERE {_OF_CHECKPOINT} AND NOT ablation", *keys)
        suite = json.loads(run["settings"])
        labels = [method["label"] for method in suite["methods"]]
        cells.sort(key=lambda row: ([*labels, row["method"]].index(row["method"]), row["series"]))
        outputs = _outputs(checkpoint, sets, suite)
        as_run = Spec(**{key: suite[key] for key in ("oos_rate", "max_error", "confidence", "max_reject")})
        return cls(
            name=f"{run['run_id']} ({', '.join(str(checkpoint[key]) for key in SELECTORS)})",
            source=outputs.open(store.artifacts, embed=partial(_embed, store.artifacts, checkpoint, outputs)),
            defaults=as_run,
            scoring=Scoring(suite["oos_rate"], suite["ece_bins"], suite["resamples"]),
            cells=[_candidate(row, suite) for row in cells],
            store=store,
            outputs=outputs,
            checkpoint=checkpoint,
            cell_rows={row["series"]: row for row in cells},
            as_run=as_run,
        )

    @property
    def dimensions(self) -> dict[str, object]:
        return {key: self.checkpoint[key] for key in super().dimensions}

    def stored_choice(self) -> Choice[str]:
        judged = {series: row for series, row in self.cell_rows.items() if row["validation_brier"] is not None}
        return Choice({
            series: Standing(row["validation_brier"], row["chosen"], row["clearly_behind"])
            for series, row in judged.items()
        })  # fmt: skip

    def choice(self) -> Choice[str]:
        stored = self.stored_choice()
        return stored if stored.standings else Candidates.choice(replace(self, defaults=self.as_run))

    def calibrate(self, candidate: Candidate) -> Calibration:
        """Reuses the stored fit if it was made on the same rows, and its certificate if the same one is asked for."""
        spec, now, then = self.spec_of(candidate), self.defaults, self.as_run
        row = self.cell_rows.get(candidate.series) if candidate in self.cells else None
        same_rows = self.source.sampling.is_divided or now.decides == then.decides
        same_fit = same_rows and now.oos_rate == then.oos_rate and self.source.columns == self.outputs.columns
        if row is None or not same_fit or not self.store.artifacts.path(ref := Ref("cell", row["cell"])).exists():
            return calibrate(self.source, spec)
        folder, facts = self.store.artifacts.require(ref), self.store.artifacts.facts(ref)
        fitted = load_method(facts["method"], folder / CALIBRATOR_FILE), tuple(map(Signal.from_json, facts["signals"]))
        if now != then or (now.decides and not facts["thresholds"]):
            return calibrate(self.source, spec, fitted)
        certificate = Certificate.from_json(facts["thresholds"]) if facts["thresholds"] else None
        return Calibration(spec, Partition.of(self.source), *fitted, certificate)

    def examples(self, rows: RowSet) -> Sequence[tuple[str, ...]]:
        stored = next(each for each in self.outputs.sets if each.name == rows.name)
        return stored.texts.read(self.store.artifacts).examples

    def origin(self) -> Origin:
        """What an export needs besides a calibration."""
        return _origin(self.store.artifacts, self.checkpoint, self.outputs)


def _origin(artifacts: Artifacts, checkpoint: Row, outputs: RunOutputs) -> Origin:
    settings = json.loads(checkpoint["settings"])
    test = next(rows for rows in outputs.sets if rows.name == TEST)
    encoder = settings.get("reference_encoder")
    reference = encoder and SavedModel(encoder["location"], ModelRecord.from_json(encoder))
    takes_pairs = test.texts.read(artifacts).paired
    if (kind := format_named(settings.get("kind", ModelRecord.kind))) is TABLE:
        return Origin(None, reference, TableColumns.from_json(settings), takes_pairs)
    location, fingerprint = checkpoint["model_id"], checkpoint["model_fingerprint"]
    if checkpoint["checkpoint"]:
        trained = artifacts.require(Ref("checkpoint", checkpoint["checkpoint"]))
        location, fingerprint = str(trained), kind.fingerprint(trained)
    model = SavedModel(location, ModelRecord.from_json(settings | {"fingerprint": fingerprint}))
    return Origin(model, reference, None, takes_pairs)


def _embed(artifacts: Artifacts, checkpoint: Row, outputs: RunOutputs, rows: StoredRows, column: str) -> None:
    origin = _origin(artifacts, checkpoint, outputs)
    if (saved := origin.reference if column == REFERENCE else origin.model) is None:
        return

    def build(folder: Path) -> dict[str, Any]:
        model, examples = open_model(saved.folder(), saved.record), rows.texts.read(artifacts).examples
        logging.getLogger("calibrant").warning(
            "Embedding %d rows (%s) that the run's own methods did not need", len(examples), rows.name
        )
        return write_outputs(model.chunks(examples, lambda _: None), len(examples), "cpu", folder)

    artifacts.ensure(rows.holding(column), build)


def run_named(connection: Any, store: Store, name: str) -> Row:
    """Its row of `runs`, by a name as `SavedRun.named` takes it."""
    earlier = re.fullmatch(r"(.*)~(\d+)", name, re.DOTALL)
    base, back = (earlier[1], int(earlier[2])) if earlier else (name, 0)
    if not (ended := query(connection, _RUNS_NAMED, base)):
        raise InputError(
            f"{name!r} is neither a file nor a run in {store.root}; `calibrant sql 'FROM runs'` lists the runs"
        )
    last = ended[0]
    # Passing over it would check or export an older model in the place of the new one.
    if not back and not last["has_results"]:
        raise InputError(
            f"run {last['run_id']} ({last['status']}) has no results; run its suite again, or give an earlier run's id"
        )
    runs = [last, *(run for run in ended[1:] if run["has_results"])]
    if back >= len(runs):
        raise InputError(f"{base} has only {len(runs)} run(s), so there is no {name}; run its suite again first")
    return runs[back]


def _only_match(every: list[dict[str, Any]], wanted: Mapping[str, object]) -> Row:
    matching = [row for row in every if all(value in (None, row[key]) for key, value in wanted.items())]
    if len(matching) == 1:
        return matching[0]
    options = {key: sorted({str(row[key]) for row in matching or every}) for key in SELECTORS}
    listed = " ".join(f"--{key} {'|'.join(values)}" for key, values in options.items() if values[1:] or not matching)
    raise InputError(f"{len(matching)} checkpoints of run {every[0]['run_id']} match; choose one with {listed}")


def _outputs(checkpoint: Row, sets: list[dict[str, Any]], suite: Row) -> RunOutputs:
    stored = tuple(
        StoredRows(
            name=row["row_set"],
            texts=TextSet(row["fingerprint"], "", row["n"]),
            outputs=Ref("outputs", row["outputs"]),
            reference=row["reference_outputs"] and Ref("outputs", row["reference_outputs"]),
            noise=row["noise"],
            level=row["noise_level"],
        )
        for row in sets
    )
    settings, texts = json.loads(checkpoint["settings"]), {rows.name: rows.texts for rows in stored}
    columns = {"texts", *(settings.get("columns") or format_named(settings.get("kind", ModelRecord.kind)).columns)}
    return RunOutputs(
        classes=Classes(**{name: tuple(values) for name, values in json.loads(checkpoint["classes"]).items()}),
        sets=stored,
        columns=frozenset(columns | ({REFERENCE} if settings.get("reference_encoder") else set())),
        sampling=sampling_of(suite, checkpoint["dataset"], is_traffic=texts[CALIBRATION] == texts[TEST]),
        split_seed=suite["split_seed"],
    )


def _candidate(row: Row, suite: Row) -> Candidate:
    # A table's default methods are not among the suite's.
    method = next((m for m in suite["methods"] if m["label"] == row["method"]), {"name": row["method"], "options": {}})
    implied = {key: value for key, value in json.loads(row["settings"]).items() if key == "detect_by"}
    spec = Spec(
        method["name"], implied | method["options"], ood_source=row["ood_source"] or OWN, ood_size=row["ood_size"]
    )
    for distance in (each for each in suite["distances"] if each["label"] == row["distance"]):
        spec = replace(
            spec, distance=DistanceSpec.model_validate({"name": distance["name"], **distance["options"]}).signal
        )
    return Candidate(row["series"], row["method"], spec, row["distance"])
