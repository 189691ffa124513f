"""DuckDB files for people's own shells. `results.duckdb` holds only views, so it never blocks a run."""

import glob
from pathlib import Path

import duckdb
from filelock import FileLock

from calibrant.errors import InputError
from calibrant.hashing import key_of
from calibrant.storage.files import replacing, replacing_privately
from calibrant.storage.results.database import OFFLINE, connect, load_table, quoted, view_definitions
from calibrant.storage.results.result_files import require_sound_results
from calibrant.storage.results.tables import RUN_TABLES, TABLES, create_tables
from calibrant.storage.store import Store

# Columns, of any table, that can hold words of a message. A problem's `message` may quote one.
_WITH_WORDS = {"text", "text_pair", "topic", "examples", "reason", "message", "slice"}
# The views must name the store's folder, so a copy of the file would show the original's rows. Older releases of DuckDB
# keep a relative path as it was given, and then nothing can be told.
_IS_IN_PLACE = """(
SELECT CASE WHEN bool_or(path = {path} OR NOT starts_with(path, '/')) THEN true ELSE error({refusal}) END
FROM duckdb_databases())"""


def refresh_database(store: Store) -> bool:
    """Rewrites the views after a move, an upgrade or a newly swept setting. False if the file cannot be had."""
    create_tables(store)
    definitions, stamp = _definitions(store), store.work / "views.key"
    store.work.mkdir(exist_ok=True)
    with FileLock(store.work / "views.lock"):
        if store.database.exists() and stamp.exists() and stamp.read_bytes() == key_of(definitions).encode():
            return True
        if not store.database.exists():
            with replacing(store.database) as draft, duckdb.connect(config=OFFLINE) as connection:
                _attach_new(connection, draft, "fresh")
        try:
            # In place, because people keep tables of their own in this file.
            with duckdb.connect(store.database, config=OFFLINE) as connection:
                connection.execute(f"BEGIN; {definitions}; COMMIT")
        except duckdb.Error:  # a shell holds it, or it or a result file is damaged
            return False
        stamp.write_text(key_of(definitions))
    return True


def is_open_elsewhere(store: Store) -> bool:
    """Whether a shell holds `results.duckdb`. It asks for DuckDB's own lock, and lets go at once."""
    import fcntl

    try:
        with store.database.open("r+b") as file:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return store.database.exists()
    return False


def is_damaged(store: Store) -> bool:
    """Whether DuckDB's own checksums refuse `results.duckdb`."""
    if not store.database.exists() or is_open_elsewhere(store):
        return False
    try:
        with duckdb.connect(config=OFFLINE) as connection:
            connection.execute(f"ATTACH {quoted(store.database)} AS checked (READ_ONLY, TYPE duckdb)")
    except duckdb.BinderException:  # this process has it open
        return False
    except duckdb.Error:
        return not is_open_elsewhere(store)
    return False


def export_database(store: Store, path: Path, with_texts: bool) -> None:
    """One DuckDB file with every table and view, which needs neither the store nor calibrant."""
    if path.exists():
        raise InputError(f"{path} already exists; remove it, or give another name")
    if not path.parent.is_dir():
        raise InputError(f"there is no folder {path.parent}; create it first")
    require_sound_results(store)
    with replacing_privately(path, [store.results] if with_texts else []) as draft, connect(store) as connection:
        _attach_new(connection, draft, "exported")
        connection.execute("CREATE SCHEMA exported.stored")
        for name, schema in TABLES.items():
            columns = ", ".join(f'"{each}"' for each in schema.names if with_texts or each not in _WITH_WORDS)
            connection.execute(f"CREATE TABLE exported.stored.{name} AS FROM memory.stored.{name} LIMIT 0")
            connection.execute(f"INSERT INTO exported.stored.{name} BY NAME SELECT {columns} FROM memory.stored.{name}")
        connection.execute(f"USE exported; {view_definitions(connection)}; USE memory; DETACH exported")


def _attach_new(connection: duckdb.DuckDBPyConnection, path: Path, name: str) -> None:
    # In the oldest format, so that DuckDB 1.x clients open it.
    connection.execute(f"ATTACH {quoted(path)} AS {name} (STORAGE_VERSION 'v1.0.0')")


def _definitions(store: Store) -> str:
    statements = ["CREATE SCHEMA IF NOT EXISTS stored;"]
    refusal = f"these views were written for {store.database}; run any `calibrant sql` on this store to renew them"
    guard = _IS_IN_PLACE.format(path=quoted(store.database), refusal=quoted(refusal))
    for name in TABLES:
        pattern = quoted(glob.escape(str(store.results / name)) + "/[!.]*.parquet")
        source = f"read_parquet({pattern}, union_by_name = true, hive_partitioning = false)"
        rows = "DISTINCT *" if name in RUN_TABLES else "*"
        statements.append(f"CREATE OR REPLACE VIEW stored.{name} AS SELECT {rows} FROM {source} WHERE {guard};")
    with duckdb.connect(config=OFFLINE) as connection:
        connection.execute(statements[0])
        load_table(connection, store, "cells")
        return "\n".join([*statements, view_definitions(connection)])
