"""SQL over a store. `results.duckdb` holds only views, so an open shell and a run never block each other."""

import glob
from importlib.resources import files
from typing import Any

import duckdb
from filelock import FileLock

from calibrant.hashing import key_of
from calibrant.storage.files import replacing
from calibrant.storage.store import Store
from calibrant.storage.tables import TABLES, create_tables

_OFFLINE: dict[str, Any] = {"autoinstall_known_extensions": False}


def quoted(text: object) -> str:
    return "'" + str(text).replace("'", "''") + "'"


def connect(store: Store) -> duckdb.DuckDBPyConnection:
    """A private connection in memory, with the same views."""
    connection = duckdb.connect(config=_OFFLINE)
    connection.execute("SET enable_progress_bar = false")
    connection.execute(_definitions(store))
    return connection


def query(connection: duckdb.DuckDBPyConnection, sql: str, *parameters: object) -> list[dict[str, Any]]:
    result = connection.execute(sql, parameters)
    names = [column[0] for column in result.description]
    return [dict(zip(names, row, strict=True)) for row in result.fetchall()]


def attach_new(connection: duckdb.DuckDBPyConnection, path: object, name: str) -> None:
    # In the oldest format, so that DuckDB 1.x clients open it.
    connection.execute(f"ATTACH {quoted(path)} AS {name} (STORAGE_VERSION 'v1.0.0')")


def refresh_database(store: Store) -> bool:
    """Rewrites the views if the store has moved or calibrant has new ones. False if a shell holds the file."""
    create_tables(store)
    definitions, stamp = _definitions(store), store.work / "views.key"
    store.work.mkdir(exist_ok=True)
    with FileLock(store.work / "views.lock"):
        if store.database.exists() and stamp.exists() and stamp.read_text() == key_of(definitions):
            return True
        if not store.database.exists():
            with replacing(store.database) as draft, duckdb.connect(config=_OFFLINE) as connection:
                attach_new(connection, draft, "fresh")
        try:
            # In place, because people keep tables of their own in this file.
            with duckdb.connect(store.database, config=_OFFLINE) as connection:
                connection.execute(f"BEGIN; {definitions}; COMMIT")
        except duckdb.IOException:
            return False
        stamp.write_text(key_of(definitions))
    return True


def _definitions(store: Store) -> str:
    statements = ["CREATE SCHEMA IF NOT EXISTS stored;"]
    for name in TABLES:
        pattern = quoted(glob.escape(str(store.results / name)) + "/*.parquet")
        source = f"read_parquet({pattern}, union_by_name = true, hive_partitioning = false)"
        statements.append(f"CREATE OR REPLACE VIEW stored.{name} AS SELECT * FROM {source};")
    return "\n".join([*statements, view_definitions()])


def view_definitions() -> str:
    scripts = sorted(files("calibrant.storage").joinpath("sql").iterdir(), key=lambda script: script.name)
    return "\n".join(script.read_text("utf-8") for script in scripts)
