"""Merges the small files that runs add, since queries slow down with their number."""

import uuid
from dataclasses import dataclass
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock

from calibrant.storage.results.database import OFFLINE
from calibrant.storage.results.database_file import is_open_elsewhere
from calibrant.storage.results.result_files import check_table
from calibrant.storage.results.tables import RUN_TABLES, write_table
from calibrant.storage.store import Store

_FILES_WHEN_DUE = 12
_FILES_WHEN_OVERDUE = 200


@dataclass(frozen=True)
class Merged:
    """What became of one table."""

    table: str
    files_merged: int
    rows: int


def compact(store: Store, least_files: int = 2) -> list[Merged]:
    """Merges each table that has so many files. Runs and calibrant's readers may go on beside it.

    The merged file is in place before its parts go, and repeated rows count once, so it may be killed at any moment.
    """
    merged = []
    with FileLock(store.work / "compaction.lock"):
        for name in RUN_TABLES:
            parts = [path for path in check_table(store, name).sound if not path.name.startswith("schema-")]
            if len(parts) >= least_files:
                rows = _distinct_rows(parts)
                write_table(store.results / name / f"compact-{uuid.uuid4().hex[:8]}.parquet", rows)
                # A shell's query lists the files before it reads them, and would fail on one that went in between.
                if least_files == _FILES_WHEN_DUE and is_open_elsewhere(store):
                    break
                for path in parts:
                    path.unlink(missing_ok=True)
                merged.append(Merged(name, len(parts), len(rows)))
    return merged


def compact_if_due(store: Store) -> None:
    """After a run. It waits while a shell has `results.duckdb` open, but not for ever."""
    compact(store, _FILES_WHEN_OVERDUE if is_open_elsewhere(store) else _FILES_WHEN_DUE)


def _distinct_rows(parts: list[Path]) -> pa.Table:
    rows = pa.concat_tables([pq.ParquetFile(path).read() for path in parts], promote_options="default")
    with duckdb.connect(config=OFFLINE) as connection:
        return connection.from_arrow(rows).distinct().order("ALL").to_arrow_table()
