"""Copies what another store has and this one lacks: artifacts first, then the files of cells, then all rows at once."""

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock

from calibrant.errors import InputError
from calibrant.storage.artifacts import Ref
from calibrant.storage.files import write_whole
from calibrant.storage.merge.pooling import difference, last_event, pool
from calibrant.storage.merge.rows import Row, Rows, RunTables
from calibrant.storage.merge.weights import key_changes
from calibrant.storage.mlflow_mirror import mark_pending
from calibrant.storage.replies import Replies
from calibrant.storage.results.compaction import compact_if_due
from calibrant.storage.results.database_file import refresh_database
from calibrant.storage.results.monitor_results import mark_windows_pending
from calibrant.storage.results.result_files import append_together, require_sound_results
from calibrant.storage.results.tables import (
    RUN_TABLES,
    SHARED_TABLES,
    create_tables,
    matches_checksum,
    shared_path,
    write_table,
)
from calibrant.storage.results.verdicts import record_tests
from calibrant.storage.runs.live import cleanup_lock, refuse_while_running
from calibrant.storage.store import Store

_MONITOR_TABLES = ("monitor_windows", "monitor_groups", "monitor_labels")
_OF_EVERY_RESULT = ("artifacts", "records", "cells", "figures")
_OF_MANY_RUNS = ("compact", "merged", "migrated")
_RUNS = """
SELECT run_id, bool_or(status = 'running') AS has_start, bool_or(status <> 'running') AS has_ended,
       bool_or(status = 'completed') OR run_id IN (SELECT run_id FROM stored.cells) AS has_results
FROM stored.runs GROUP BY run_id ORDER BY run_id"""
_LATEST = """
SELECT suite, arg_max(run_id, (started_at, run_id)) AS run_id FROM stored.runs SEMI JOIN stored.cells USING (run_id)
WHERE run_id IN (SELECT unnest(?::VARCHAR[])) GROUP BY suite"""
_BASELINES = """
SELECT suite, arg_max(run_id, accepted_at) AS run_id, max(accepted_at) AS accepted_at
FROM stored.baselines JOIN stored.runs USING (run_id) GROUP BY suite"""


@dataclass
class Merge:
    """What `merge` did."""

    # The ids of the runs that were new to this store.
    runs: list[str] = field(default_factory=list)
    # How many artifacts were copied.
    artifacts: int = 0
    # For each suite whose parts were pooled, the id of the run that has them all.
    pooled: dict[str, str] = field(default_factory=dict)
    # The other store's files that are not as they were written, and were not taken.
    damaged: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def merge_stores(store: Store, other: Store) -> Merge:
    """Only reads `other`. If it is killed, `store` shows the results that it showed before, or all of the new ones."""
    if not other.exists:
        raise InputError(f"there is no store at {other.root}; give the folder that has its store.json and results/")
    if store.exists and store.root.samefile(other.root):
        raise InputError(f"{other.root} is the store itself; give the other store, and this one as --store")
    if store.root.is_relative_to(other.root) and not store.exists:
        raise InputError(f"{store.root} is inside the store to be merged; pass --store with a folder outside it")
    source, store = other.open_to_read(), store.create()
    # With this lock no run starts, and nothing is cleaned away.
    with FileLock(cleanup_lock(store)):
        refuse_while_running(store)
        # Without its own rows, the store would not know which weights its results came from.
        require_sound_results(store, RUN_TABLES)
        create_tables(store)
        done = _Merger(store, source).merge()
        record_tests(store)
    compact_if_due(store)
    refresh_database(store)
    done.damaged = [other.root / path.relative_to(source.root) for path in dict.fromkeys(done.damaged)]
    return done


class _Merger:
    def __init__(self, store: Store, other: Store) -> None:
        self._store, self._other = store, other
        self._mine, self._theirs = RunTables.of(store), RunTables.of(other)
        self._keys = key_changes(self._mine, store.artifacts, self._theirs, other.artifacts)
        self._new_rows: dict[str, list[pa.Table]] = defaultdict(list)
        self._done = Merge(damaged=list(self._theirs.damaged))

    def merge(self) -> Merge:
        my_runs, their_runs = self._mine.values("runs", "run_id"), self._whole_runs()
        self._done.runs = sorted(their_runs - my_runs)
        self._take_replies()
        self._take_artifacts()
        self._take_shared_files(their_runs)
        self._take_rows()
        self._note_weights()
        my_latest = _by_suite(self._mine, _LATEST, list(my_runs))
        my_baselines, their_baselines = _by_suite(self._mine, _BASELINES), _by_suite(self._theirs, _BASELINES)
        for suite, theirs in _by_suite(self._mine, _LATEST, list(their_runs)).items():
            baselines = [each[suite] for each in (my_baselines, their_baselines) if suite in each]
            if suite in my_latest:
                self._pool(suite, {my_latest[suite]["run_id"], theirs["run_id"]}, baselines)
            elif suite not in my_baselines:
                self._add({"baselines": [each for each in baselines if each["run_id"] in their_runs]})
        for run_id in [*self._done.runs, *self._done.pooled.values()]:
            mark_pending(self._store, run_id)
        if any(map(len, self._new_rows["monitor_windows"])):
            mark_windows_pending(self._store)
        append_together(self._store, {name: pa.concat_tables(parts) for name, parts in self._new_rows.items()})
        return self._done

    def _whole_runs(self) -> set[str]:
        """Theirs that have ended, and of which no row is damaged or lost."""
        with_rows = set.intersection(*(self._theirs.values(table, "run_id") for table in _OF_EVERY_RESULT))
        # A file is named after its run, until it is compacted with those of others.
        owners = {path.stem.rpartition("-")[0] for path in self._theirs.damaged if not path.match("monitor_*/*")}
        whole = set()
        for run in self._theirs.query(_RUNS):
            if not run["has_ended"]:
                self._note(f"run {run['run_id']} has not ended, so its results were left; merge again when it has")
            elif owners & {run["run_id"], *_OF_MANY_RUNS}:
                self._note(f"run {run['run_id']} was left, since a damaged file may hold some of its rows")
            elif not run["has_start"] or (run["has_results"] and run["run_id"] not in with_rows):
                self._note(f"run {run['run_id']} was left, since a file of its rows is missing; copy the store again")
            else:
                whole.add(run["run_id"])
        return whole

    def _take_replies(self) -> None:
        """Also those of runs that never ended, since they were paid for."""
        Replies(self._store.root).take(theirs := Replies(self._other.root))
        self._done.damaged += theirs.damaged()

    def _take_artifacts(self) -> None:
        mine, theirs = self._store.artifacts, self._other.artifacts
        planned = {Ref(**row) for row in self._theirs.query("SELECT DISTINCT kind, key FROM stored.artifacts")}
        # Weights first, since nothing that was made from them may be here without them.
        for ref in sorted(planned.intersection(theirs) | self._keys.whole, key=lambda ref: ref.kind != "checkpoint"):
            target = Ref(ref.kind, self._keys.key(ref.key))
            if mine.has(target):
                continue
            # Weights that were found whole must arrive, or the merge must stop.
            if ref not in self._keys.whole and (damaged := theirs.damage(ref)):
                self._done.damaged.append(damaged)
            elif ref not in self._keys.left_behind:
                mine.copy(theirs, ref, target)
                self._done.artifacts += 1

    def _take_shared_files(self, run_ids: set[str]) -> None:
        for table, schema in SHARED_TABLES.items():
            # Each file is named after the value of its first column.
            column = schema.names[0]
            named_in = "cells" if column == "cell" else "row_sets"
            known = self._mine.values(named_in, column)
            for key in set(self._theirs.of_runs(named_in, run_ids)[column].to_pylist()) - {None}:
                source, target = (
                    shared_path(self._other, table, key),
                    shared_path(self._store, table, self._keys.key(key)),
                )
                # A file that no row names yet was left by a merge that was killed.
                if not source.is_file() or (target.stem in known and target.exists()):
                    continue
                if not matches_checksum(content := source.read_bytes()):
                    self._done.damaged.append(source)
                elif target.stem == key:
                    write_whole(target, content)
                else:
                    write_table(target, self._keys.apply(pq.read_table(pa.BufferReader(content))))

    def _take_rows(self) -> None:
        passes = self._theirs.values("monitor_windows", "run_id") - self._mine.values("monitor_windows", "run_id")
        if any(path.match("monitor_*/*") for path in self._theirs.damaged):
            passes = set()
        for table in RUN_TABLES.keys() - {"baselines"}:
            rows = self._theirs.of_runs(table, passes if table in _MONITOR_TABLES else self._done.runs)
            self._new_rows[table].append(self._mine.add(table, self._keys.apply(rows)))

    def _note_weights(self) -> None:
        rows = self._theirs.of_runs("checkpoints", self._done.runs).to_pylist()
        for row in {row["checkpoint"]: row for row in rows if row["checkpoint"] in self._keys.trained_twice}.values():
            self._note(
                f"both stores have trained {row['dataset']}/{row['model']}/{row['training']}/seed-{row['seed']}, to "
                f"different weights; runs here go on with this store's, and run {row['run_id']} keeps the other's"
            )

    def _pool(self, suite: str, run_ids: set[str], baselines: list[Row]) -> None:
        if len(run_ids) == 1:
            return
        older, newer = sorted(map(self._mine.of_run, sorted(run_ids)), key=lambda run: last_event(run)["started_at"])
        if what := difference(older, newer):
            self._note(
                f"the stores' latest runs of {suite} differ in {what}, so they are not pooled and the newer one, "
                f"{last_event(newer)['run_id']}, is current; a run of the whole suite here reuses what fits of both"
            )
        elif pooled := pool(older, newer, set(self._keys.renamed.values())):
            run_id = self._done.pooled[suite] = last_event(pooled)["run_id"]
            # Otherwise the next run would have no baseline for the other part's models.
            were_baselines = baselines and all(each["run_id"] in run_ids for each in baselines)
            if were_baselines and last_event(pooled)["status"] == "completed":
                accepted_at = max(each["accepted_at"] for each in baselines) + timedelta(microseconds=1)
                pooled["baselines"] = [{"run_id": run_id, "accepted_at": accepted_at}]
            self._add(pooled)

    def _add(self, rows: Rows) -> None:
        for table, listed in rows.items():
            self._new_rows[table].append(self._mine.add(table, pa.Table.from_pylist(listed, RUN_TABLES[table])))

    def _note(self, warning: str) -> None:
        self._done.notes.append(f"warning: {warning}")


def _by_suite(tables: RunTables, sql: str, *parameters: object) -> dict[str, Row]:
    return {row["suite"]: row for row in tables.query(sql, *parameters)}
