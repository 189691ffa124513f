"""Slices in a store: the slice of each row, which a run records, and the figures that are then measured on each."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from calibrant.arrays import Integers
from calibrant.calibration.calibrate import scoring_for
from calibrant.calibration.candidates import SELECTORS
from calibrant.calibration.figures import Scored
from calibrant.calibration.slices import measure_slices
from calibrant.data.tables.slices import Slicing
from calibrant.errors import InputError, Problem, RunError, describe_failure
from calibrant.hashing import key_of
from calibrant.outputs.source import OUT_OF_SCOPE_SET, TEST, OutputSource
from calibrant.storage.results.database import connect_to_runs, query
from calibrant.storage.results.tables import SHARED_TABLES, append, shared_path, write_table
from calibrant.storage.runs.saved_runs import SavedRun, checkpoints_of
from calibrant.storage.store import Store

_TO_MEASURE = f"""
SELECT {", ".join(SELECTORS)}, series, cell, list(row_set) AS row_sets, list(slices) AS keys
FROM stored.advised JOIN stored.row_sets USING (run_id, {", ".join(SELECTORS)})
WHERE run_id = ? AND slices IS NOT NULL AND noise IS NULL GROUP BY ALL ORDER BY ALL"""


def store_slices(store: Store, slicings: Sequence[Slicing], row_set: str) -> str | None:
    """Writes the slices of a set's rows, and returns the key of their file. None if the set is not sliced."""
    if not (
        sliced := [(each, each.numbers[row_set]) for each in slicings if each.can_compare and row_set in each.numbers]
    ):
        return None
    key = key_of([(each.column, each.names, numbers.tolist()) for each, numbers in sliced])
    if not (path := shared_path(store, "row_slices", key)).exists():
        schema, parts = SHARED_TABLES["row_slices"], []
        for each, numbers in sliced:
            count, names = len(numbers), pa.array(each.names).take(numbers)
            parts.append(
                pa.table([[key] * count, np.arange(count), [each.column] * count, numbers + 1, names], schema=schema)
            )
        write_table(path, pa.concat_tables(parts))
    return key


def measure_run(store: Store, run_id: str) -> list[Problem]:
    """Stores the figures by slice of each model's chosen method. Its warnings quote no slice, which is users' data."""
    problems, rows = list[Problem](), list[dict[str, Any]]()
    with connect_to_runs(store, as_of=run_id) as connection:
        for advised in query(connection, _TO_MEASURE, run_id):
            about, subject = {key: advised[key] for key in SELECTORS}, f"{advised['dataset']}/{advised['model']}"
            (checkpoint,) = (row for row in checkpoints_of(connection, run_id) if about.items() <= row.items())
            try:
                found = _measured(SavedRun.of(store, connection, checkpoint), advised)
            except (InputError, RunError) as error:
                problems.append(Problem("warning", subject, f"has no figures by slice: {describe_failure(error)}"))
                continue
            rows += [about | {"cell": advised["cell"]} | row for row in found]
            if past := {(row["slice_by"], row["slice_number"]) for row in found if row.get("past_bound")}:
                message = f"{len(past)} slice(s) have clearly more errors than the bound; see `calibrant sql slices`"
                problems.append(Problem("warning", subject, message))
    append(store, "slice_figures", run_id, rows)
    return problems


def _measured(run: SavedRun, advised: dict[str, Any]) -> list[dict[str, Any]]:
    files = (shared_path(run.store, "row_slices", key) for key in advised["keys"])
    stored = {name: pq.read_table(file).to_pandas() for name, file in zip(advised["row_sets"], files, strict=True)}
    named = ["slice_by", "slice_number", "slice"]
    slices = sorted(
        {each for rows in stored.values() for each in rows[named].drop_duplicates().itertuples(False, None)}
    )
    numbers = {
        column: {name: rows.slice_number[rows.slice_by == column].to_numpy() for name, rows in stored.items()}
        for column in {column for column, _, _ in slices}
    }
    members = [{name: each == number for name, each in numbers[column].items()} for column, number, _ in slices]
    (candidate,) = (each for each in run.cells if each.series == advised["series"])
    calibration, certificates = run.certificates(candidate)
    scored = _scored(shared_path(run.store, "predictions", advised["cell"]), run.source)
    scoring = scoring_for(run.source, run.record.scoring)
    found = measure_slices(members, scored, scoring, calibration.certifier, certificates, run.defaults.oos_rate)
    return [dict(zip(named, each, strict=True)) | row for each, rows in zip(slices, found, strict=True) for row in rows]


def _scored(predictions: Path, source: OutputSource) -> dict[str, Scored]:
    """The very predictions that the cell's figures came from. On traffic, making them again would take ten fits."""
    column_of = {name: column for column, name in enumerate(source.classes.names)}

    def scored(name: str, labels: Integers) -> Scored:
        rows = pq.read_table(predictions, filters=[("eval_set", "=", name)])
        predicted = np.array([column_of[label] for label in rows["predicted"].to_pylist()])
        return Scored(
            labels, predicted, *(rows[each].to_numpy() for each in ("score", "confidence", "traffic_confidence"))
        )

    return {name: scored(name, rows.labels) for name in (TEST, OUT_OF_SCOPE_SET) if (rows := source.named(name))}
