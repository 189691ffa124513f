"""Brings a store of format 1, as releases 0.1 and 0.2 wrote it, to today's. No other code knows that format.

Each step looks at what is there and replaces whole files, and the format's number is raised last. So it may be killed
at any moment, and repeated.
"""

import json
import logging
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from calibrant.calibration.candidates import ModelOutputs
from calibrant.calibration.choice import Standing
from calibrant.calibration.figures import Scoring
from calibrant.calibration.spec import OWN, Spec
from calibrant.catalogue import distance_signal
from calibrant.classes import Classes
from calibrant.deploy.runtime.manifest import Origin, SavedModel, TableColumns
from calibrant.errors import InputError, RunError
from calibrant.models.formats import ModelRecord, format_named
from calibrant.outputs.source import TEST, Sampling
from calibrant.signals import REFERENCE
from calibrant.storage.artifacts import MANIFEST, Ref, write_manifest
from calibrant.storage.files import write_whole
from calibrant.storage.results.database import connect, connect_to_runs, query
from calibrant.storage.results.database_file import refresh_database
from calibrant.storage.results.result_files import check_table, set_aside
from calibrant.storage.results.tables import TABLES, append, create_tables, matches_checksum, with_checksum, write_table
from calibrant.storage.runs.live import LiveRun
from calibrant.storage.runs.run_outputs import CALIBRATION, TRAIN, RunOutputs, StoredRows
from calibrant.storage.runs.saved_runs import CheckpointRecord, RecordedCell, SavedRun, certify_run, checkpoints_of
from calibrant.storage.store import Store
from calibrant.storage.texts import TextSet

Row = Mapping[str, Any]

_CHECKPOINT = ("run_id", "dataset", "model", "training", "seed")
_UNRECORDED = f"""
SELECT *, (SELECT settings FROM runs WHERE run_id = c.run_id) AS suite_settings,
       (SELECT list(s ORDER BY length(row_set), row_set) FROM stored.row_sets s
        WHERE {" AND ".join(f"s.{key} = c.{key}" for key in _CHECKPOINT)}) AS sets,
       (SELECT list(k ORDER BY series) FROM cell_history k
        WHERE NOT ablation AND {" AND ".join(f"k.{key} = c.{key}" for key in _CHECKPOINT)}) AS cells,
       EXISTS (FROM stored.row_sets s JOIN stored.texts t USING (fingerprint)
               WHERE s.run_id = c.run_id AND s.dataset = c.dataset AND row_set = 'test' AND "row" = 0
                 AND text_pair IS NOT NULL) AS takes_pairs,
       EXISTS (FROM stored.problems p
               WHERE p.run_id = c.run_id AND subject = c.dataset
                 AND message LIKE '% left out: no label in %') AS had_blanks
FROM checkpoints c ANTI JOIN stored.records USING ({", ".join(_CHECKPOINT)})"""


def migrate(store: Store) -> None:
    """Adds checksums and records, and computes the certificates and the choices again."""
    if any(run.is_alive for run in LiveRun.all(store)):
        raise InputError(f"an older calibrant is running in {store.root}; let it finish, then try again")
    logging.getLogger("calibrant").warning("Upgrading the store, and computing its certificates again")
    if not (store.results / "baselines").exists():
        # Only 0.1 has no such table. Its snapshots of unfinished training have another shape.
        shutil.rmtree(store.work / "snapshots", ignore_errors=True)
    _add_checksums(store)
    create_tables(store)
    _set_aside_certificates(store)
    with connect(store) as connection:
        unrecorded = [row for row in query(connection, _UNRECORDED) if row["sets"] and row["cells"]]
        shown = [row["run_id"] for row in query(connection, "SELECT DISTINCT run_id FROM cells ORDER BY ALL")]
    rows = [
        {key: row[key] for key in ("suite", *_CHECKPOINT)} | {"record": _record(row).to_json()} for row in unrecorded
    ]
    append(store, "records", "migrated", rows)
    _choose_again(store, shown)
    for run_id in shown:
        certify_run(store, run_id)
    refresh_database(store)


def _add_checksums(store: Store) -> None:
    """To each file that has none and looks whole. The others are left to be found damaged."""
    for ref in store.artifacts:
        folder = store.artifacts.path(ref)
        with suppress(OSError, ValueError, AttributeError):
            manifest = json.loads((folder / MANIFEST).read_bytes())
            sizes = manifest["sizes"] if manifest.keys() == {"facts", "sizes"} else None
            if sizes is not None and all((folder / name).stat().st_size == size for name, size in sizes.items()):
                write_manifest(folder, list(sizes), manifest["facts"])
    # What a killed compaction of 0.1 left. Some of its parts may be gone already.
    for pending in store.results.glob("*/compact-*.pending"):
        pending.rename(pending.with_suffix(".parquet"))
    for table, schema in TABLES.items():
        for path in store.results.glob(f"{table}/[!.]*.parquet"):
            with suppress(pa.ArrowException, OSError, ValueError):
                if matches_checksum(content := path.read_bytes()) is None:
                    rows = pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False)
                    rows.validate(full=True)
                    if set(rows.column_names) <= set(schema.names):
                        write_whole(path, with_checksum(content))


def _set_aside_certificates(store: Store) -> None:
    """They counted distinct texts, and were given for rows that cannot carry one."""
    for path in store.results.glob("thresholds/*"):
        set_aside(store, path)
    current = {
        path.name for path in check_table(store, "certificates").sound if "is_stated" in pq.read_schema(path).names
    }
    for path in [*store.results.glob("certificates/*.parquet"), *store.results.glob("decisions/*.parquet")]:
        if path.name not in current and not path.name.startswith("schema-"):
            set_aside(store, path)


def _choose_again(store: Store, shown: list[str]) -> None:
    """0.1 made no choice, and on traffic 0.2 made it on rows that now certify. Earlier runs choose when asked."""
    standings: dict[tuple[object, ...], Standing | None] = {}
    with connect_to_runs(store) as connection:
        for row in query(connection, "FROM stored.records"):
            if CheckpointRecord.from_json(row["record"]).outputs.sampling.is_traffic:
                standings[tuple(row[key] for key in _CHECKPOINT)] = None
        for row in (row for run_id in shown for row in checkpoints_of(connection, run_id)):
            checkpoint = tuple(row[key] for key in _CHECKPOINT)
            # Its artifacts may have been cleaned away.
            with suppress(InputError, RunError):
                run = SavedRun.of(store, connection, row)
                if checkpoint in standings or not run.stored_choice.standings:
                    for series, standing in ModelOutputs.choice(run).standings.items():
                        standings[(*checkpoint, run.recorded[series].method, run.recorded[series].key)] = standing
    for path in check_table(store, "cells").sound:
        before = pq.ParquetFile(path).read().to_pylist()
        if (after := [row | _standing_of(row, standings) for row in before]) != before:
            write_table(path, pa.Table.from_pylist(after, TABLES["cells"]))


def _standing_of(cell: Row, standings: Mapping[tuple[object, ...], Standing | None]) -> dict[str, Any]:
    checkpoint = tuple(cell[key] for key in _CHECKPOINT)
    if standing := standings.get((*checkpoint, cell["method"], cell["cell"])):
        return asdict(standing)
    return dict.fromkeys(Standing.__annotations__) if checkpoint in standings else {}


def _record(row: Row) -> CheckpointRecord:
    """What planning knew, from the rows that it left in the views."""
    suite, settings = json.loads(row["suite_settings"]), json.loads(row["settings"])
    sets = {each["row_set"]: _stored_rows(each) for each in row["sets"]}
    encoder, is_table = settings.get("reference_encoder"), settings.get("kind") == "table"
    shared = {"texts", *([REFERENCE] if encoder else [])}
    own = settings["columns"] if is_table else ["unreadable", *format_named(settings.get("kind", "ready")).columns]
    model = ModelRecord.from_json(settings | {"fingerprint": row["model_fingerprint"]}) if not is_table else None
    origin = Origin(
        model=SavedModel(row["model_id"], model, row["checkpoint"]) if model else None,
        reference=encoder and SavedModel(encoder["location"], ModelRecord.from_json(encoder)),
        table=TableColumns.from_json(settings) if is_table else None,
        takes_pairs=row["takes_pairs"],
        text_columns=tuple(_dataset(suite, row).get("text") or ()),
    )
    sampling = _sampling(suite, row, is_traffic=sets[CALIBRATION].texts == sets[TEST].texts)
    outputs = RunOutputs(
        classes=Classes(**{name: tuple(values) for name, values in json.loads(row["classes"]).items()}),
        sets=tuple(sets.values()),
        columns=frozenset({*shared, *own}),
        train_columns=frozenset({*shared, *(() if is_table else own)} if TRAIN in sets else ()),
        sampling=replace(
            sampling, came_with_answers=is_table, lost_its_blanks=sampling.is_traffic and row["had_blanks"]
        ),
        split_seed=suite["split_seed"],
        origin=origin,
    )
    asked = Spec(**{key: suite[key] for key in Spec.ASKED if key in suite})
    cells = _cells(row, suite, asked, can_reuse_fit=not (sampling.is_traffic and asked.decides))
    scoring = Scoring(suite["oos_rate"], suite["ece_bins"], suite["resamples"])
    return CheckpointRecord(outputs, asked, scoring, tuple(cells))


def _stored_rows(row: Row) -> StoredRows:
    texts, reference = TextSet(row["fingerprint"], "", row["n"]), row["reference_outputs"]
    outputs = Ref("outputs", row["outputs"]), reference and Ref("outputs", reference)
    return StoredRows(row["row_set"], texts, *outputs, row["noise"], row["noise_level"])


def _dataset(suite: Row, row: Row) -> Row:
    return dict(next(each for each in suite["datasets"] if each["name"] == row["dataset"]))


def _sampling(suite: Row, row: Row, is_traffic: bool) -> Sampling:
    given = {key for key, value in _dataset(suite, row).items() if value}
    is_cut = not is_traffic and bool(given & {"file", "train", "hub"}) and not given & {"validation", "test"}
    is_divided, shares = suite["max_error"] is not None and not is_traffic, (0.2, 0.8) if is_cut else (1.0, 1.0)
    return Sampling(is_divided, is_traffic, shares, may_have_trained=is_cut and row["training"] == "as_is")


def _cells(row: Row, suite: Row, asked: Spec, can_reuse_fit: bool) -> Iterator[RecordedCell]:
    methods = {method["label"]: method for method in suite["methods"]}
    distances = {each["label"]: distance_signal(each["name"], each["options"]) for each in suite["distances"]}
    for cell in sorted(row["cells"], key=lambda cell: [*methods, cell["method"]].index(cell["method"])):
        # A table's default methods are not among the suite's.
        method = methods.get(cell["method"], {"name": cell["method"], "options": {}})
        implied = {key: value for key, value in json.loads(cell["settings"]).items() if key == "detect_by"}
        spec = replace(
            asked,
            method=method["name"],
            options=implied | method["options"],
            distance=distances.get(cell["distance"], Spec.distance),
            ood_source=cell["ood_source"] or OWN,
            ood_size=cell["ood_size"],
        )
        yield RecordedCell(cell["method"], cell["distance"], spec, cell["cell"], can_reuse_fit)
