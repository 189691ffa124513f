"""Looking after a store: sizes, unreferenced artifacts, compaction and export."""

import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
from filelock import FileLock

from calibrant.errors import InputError
from calibrant.storage import database
from calibrant.storage.artifacts import Ref
from calibrant.storage.files import replacing
from calibrant.storage.live import LiveRun, care_lock
from calibrant.storage.store import Store
from calibrant.storage.tables import RUN_TABLES, TABLES, finish_compaction, write_table

# A suite's latest run, and its latest whole one, so that a failed run cannot orphan good checkpoints.
_REFERENCED = """
SELECT DISTINCT kind, key FROM stored.artifacts WHERE run_id IN (
    SELECT arg_max(run_id, started_at) FROM runs GROUP BY suite
    UNION SELECT arg_max(run_id, started_at) FROM runs WHERE status = 'completed' GROUP BY suite)
"""


def sizes(store: Store) -> list[dict[str, Any]]:
    folders = [
        *sorted(store.root.glob("artifacts/*")),
        *(store.root / n for n in ("results", "reports", "mlflow", "prefect", "work")),
    ]
    return [
        {"part": path.relative_to(store.root).as_posix(), "bytes": _bytes(path)} for path in folders if path.exists()
    ]


def clean(store: Store, dry_run: bool) -> list[dict[str, Any]]:
    """Removes what no suite's latest run uses, and leftovers of killed runs. Results all stay."""
    with _no_runs(store), database.connect(store) as connection:
        referenced = {Ref(*row) for row in connection.execute(_REFERENCED).fetchall()}
        doomed = [store.artifacts.path(ref) for ref in store.artifacts if ref not in referenced]
        doomed += [path for path in store.work.glob("drafts/*") if path.is_dir()]
        doomed += [path for path in store.work.glob("snapshots/*") if Ref("checkpoint", path.stem) not in referenced]
        doomed += store.results.glob("*/.*.draft")
        removed = [{"path": path.relative_to(store.root).as_posix(), "bytes": _bytes(path)} for path in doomed]
        for path in [] if dry_run else doomed:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    return removed


def compact(store: Store) -> list[dict[str, Any]]:
    """Merges each table's per-run files. A query made at that very moment may fail and need repeating."""
    merged = []
    with _no_runs(store):
        # Recovery finds a crashed run's record by its file's name.
        spared = ("schema-", *(live.run_id for live in LiveRun.all(store)))
        for name, schema in RUN_TABLES.items():
            paths = sorted(p for p in (store.results / name).glob("*.parquet") if not p.name.startswith(spared))
            if len(paths) > 1:
                whole = pa.unify_schemas([schema, *map(pq.read_schema, paths)])
                table = pyarrow.dataset.dataset(list(map(str, paths)), whole).to_table()
                table = table.replace_schema_metadata({"replaces": json.dumps([path.name for path in paths])})
                write_table(store.results / name / f"compact-{uuid.uuid4().hex[:8]}.pending", table)
                finish_compaction(store)
                merged.append({"table": name, "files_merged": len(paths), "rows": len(table)})
    return merged


def export_database(store: Store, path: Path) -> None:
    """One DuckDB file with every table and view, which needs neither the store nor calibrant."""
    if path.exists():
        raise InputError(f"{path} already exists; remove it, or give another name")
    if not path.parent.is_dir():
        raise InputError(f"there is no folder {path.parent}; create it first")
    with replacing(path) as draft, database.connect(store) as connection:
        database.attach_new(connection, draft, "exported")
        connection.execute("CREATE SCHEMA exported.stored")
        for name in TABLES:
            connection.execute(f"CREATE TABLE exported.stored.{name} AS FROM memory.stored.{name}")
        connection.execute(f"USE exported; {database.view_definitions()}; USE memory; DETACH exported")


@contextmanager
def _no_runs(store: Store) -> Iterator[None]:
    with FileLock(care_lock(store)):
        if running := [live.run_id for live in LiveRun.all(store) if live.is_alive]:
            raise InputError(f"run {running[0]} is using the store; try again when it has ended")
        yield


def _bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file())
