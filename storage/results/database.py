"""SQL over a store, on a private connection that sees only sound files."""

import glob
import json
import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import duckdb

from calibrant.storage.results.result_files import TableFiles, check_table, remembering_checks
from calibrant.storage.results.tables import RUN_TABLES, SHARED_TABLES, TABLES, sql_types
from calibrant.storage.store import Store

OFFLINE: dict[str, Any] = {"autoinstall_known_extensions": False}
_VIEWS_OF_RUNS, _VIEWS_OF_FIGURES = (
    ("records", "monitor"),
    ("summaries", "verdicts", "sweeps", "paper", "detail", "shipping", "slices"),
)
_VIEW = r"(?m)^(CREATE OR REPLACE VIEW \S+) AS"
_SETTING_TYPES: dict[str, set[type]] = {"BIGINT": {int}, "DOUBLE": {int, float}, "BOOLEAN": {bool}}
_LEFT_OUT = "is damaged, and its rows are left out; restore it from a backup, or run its suite again"
_CURRENT_KEYS = """
SELECT cell FROM cells
UNION SELECT unnest([fingerprint, slices]) FROM stored.row_sets WHERE run_id IN (SELECT run_id FROM latest_runs)"""
_FORGET_LATER_RUNS = """
DELETE FROM stored.runs later USING stored.runs own
WHERE own.run_id = ? AND later.suite = own.suite AND later.started_at > own.started_at"""

_LATEST_ENDED = """
CREATE OR REPLACE VIEW latest_runs AS FROM runs WHERE run_id IN (
    SELECT arg_max(run_id, (status IN ('completed', 'failed'), started_at))
    FROM runs SEMI JOIN stored.cells USING (run_id) GROUP BY suite)"""


def quoted(text: object) -> str:
    """As an SQL string."""
    return "'" + str(text).replace("'", "''") + "'"


def connect(
    store: Store, as_of: str | None = None, only_current: bool = False, prefer_whole: bool = False
) -> duckdb.DuckDBPyConnection:
    """The store's views in memory, over the runs recorded so far. Damage is logged, and is a row of `problems`.

    Args:
        as_of: A run, which is then the latest of its suite.
        only_current: Skips the predictions, bins, curves and draws of superseded cells, which no view shows.
        prefer_whole: A run that is under way or was cut short is its suite's latest only if no other has results.
    """
    connection = _open(store, as_of, _VIEWS_OF_RUNS, _VIEWS_OF_FIGURES)
    if prefer_whole:
        connection.execute(_LATEST_ENDED)
    keys = {key for (key,) in connection.execute(_CURRENT_KEYS).fetchall()} if only_current else None
    _report_damage(connection, store, _open_shared_tables(connection, store, keys))
    return connection


def connect_to_runs(store: Store, as_of: str | None = None) -> duckdb.DuckDBPyConnection:
    """Quicker than `connect`: it has only the views of what was run, and the shared tables look empty."""
    return _open(store, as_of, _VIEWS_OF_RUNS)


@contextmanager
def one_database(store: Store) -> Iterator[None]:
    """In this block, connections to `store` share its tables and views, which are read again only when they change.

    Each connection is a transaction that is never committed, so what it changes is still its own. Two that are open
    at once may not change the same table or view, as `connect` and `as_of` do.

    DuckDB needs no interpreter lock, so a thread loads the database while the block begins. A block within another
    uses the outer one's.
    """
    if (outer := _SHARED.get()) and outer.database.store is store:
        yield
        return
    database = _Database(store)
    with database.connection, ThreadPoolExecutor(1) as thread:
        token = _SHARED.set(_Shared(database, thread.submit(database.update, _VIEWS_OF_RUNS, _VIEWS_OF_FIGURES)))
        try:
            yield
        finally:
            _SHARED.reset(token)


class _Database:
    """A store's run tables, and views over them, in memory."""

    def __init__(self, store: Store) -> None:
        self.store, self.connection = store, duckdb.connect(config=OFFLINE)
        self._loaded: dict[str, list[Path]] = {}
        self._defined: dict[Sequence[str], str] = {}
        self.connection.execute("SET enable_progress_bar = false; SET GLOBAL TimeZone = 'UTC'; CREATE SCHEMA stored")
        for name in SHARED_TABLES:
            self.connection.execute(f"CREATE VIEW stored.{name} AS {_rows_in([], name)}")

    def update(self, *groups_of_scripts: Sequence[str]) -> list[Path]:
        """Returns the damaged files."""
        damaged = []
        # Cells are written last, so reading them first gives none without its figures.
        for name in sorted(RUN_TABLES, key=lambda name: name != "cells"):
            found = load_table(self.connection, self.store, name, self._loaded.get(name))
            self._loaded[name] = found.sound
            damaged += found.damaged
        for scripts in groups_of_scripts:
            if (definitions := view_definitions(self.connection, scripts)) != self._defined.get(scripts):
                # A view is resolved only when a query uses it. Resolving them all takes longer than most queries.
                self.connection.execute(re.sub(_VIEW, r"\1 WITH (DEFER_BINDING) AS", definitions))
                self._defined[scripts] = definitions
        return damaged


class _Shared(NamedTuple):
    database: _Database
    loading: Future[list[Path]]


_SHARED: ContextVar[_Shared | None] = ContextVar("shared", default=None)


def _open(store: Store, as_of: str | None, *groups_of_scripts: Sequence[str]) -> duckdb.DuckDBPyConnection:
    if (shared := _SHARED.get()) and shared.database.store is store:
        # Whatever failed there is met again here.
        wait([shared.loading])
        damaged = shared.database.update(*groups_of_scripts)
        connection = shared.database.connection.cursor().execute("SET enable_progress_bar = false; BEGIN")
    else:
        database = _Database(store)
        damaged, connection = database.update(*groups_of_scripts), database.connection
    if as_of:
        connection.execute(_FORGET_LATER_RUNS, [as_of])
    _report_damage(connection, store, damaged)
    return connection


def query(connection: duckdb.DuckDBPyConnection, sql: str, *parameters: object) -> list[dict[str, Any]]:
    """The rows of a query, by column name."""
    result = connection.execute(sql, parameters)
    names = [column[0] for column in result.description]
    return [dict(zip(names, row, strict=True)) for row in result.fetchall()]


def view_definitions(
    connection: duckdb.DuckDBPyConnection, scripts: Sequence[str] = _VIEWS_OF_RUNS + _VIEWS_OF_FIGURES
) -> str:
    """The SQL that defines the views over the tables in the schema `stored`, for the settings in `connection`'s."""
    text = "\n".join((files(__package__) / "sql" / f"{name}.sql").read_text("utf-8") for name in scripts)
    return text.replace("/* settings */", "".join(_setting_columns(connection)))


def _setting_columns(connection: duckdb.DuckDBPyConnection) -> Iterator[str]:
    """A column for each setting that was ever swept, of the narrowest type that holds all its values."""
    kinds: dict[str, set[type]] = defaultdict(set)
    for (swept,) in connection.execute("SELECT DISTINCT swept FROM stored.cells WHERE swept IS NOT NULL").fetchall():
        for name, value in json.loads(swept).items():
            kinds[name] |= set() if value is None else {type(value)}
    for name in sorted(filter(str.isidentifier, kinds)):
        kind = next((kind for kind, holds in _SETTING_TYPES.items() if kinds[name] <= holds), "VARCHAR")
        yield f""", try_cast(swept ->> '{name}' AS {kind}) AS "{name}\""""


def load_table(
    connection: duckdb.DuckDBPyConnection, store: Store, name: str, loaded: list[Path] | None = None
) -> TableFiles:
    """Copies a run table to `stored.NAME`, where no compaction can disturb it, unless those files are `loaded`."""
    while True:
        found = check_table(store, name)
        try:
            if found.sound != loaded:
                # A restored backup, or a compaction under way, has the same rows in two files.
                rows = f"SELECT DISTINCT * FROM ({_rows_in(found.sound, name)})"
                connection.execute(f"CREATE OR REPLACE TABLE stored.{name} AS {rows}")
            return found
        except duckdb.Error:
            if all(path.exists() for path in found.sound):
                raise


def _report_damage(connection: duckdb.DuckDBPyConnection, store: Store, damaged: list[Path]) -> None:
    for path in damaged:
        logging.getLogger("calibrant").warning("warning: %s %s", path, _LEFT_OUT)
        connection.execute(
            "INSERT INTO stored.problems SELECT run_id, 'warning', ?, ? FROM latest_runs",
            [path.relative_to(store.root).as_posix(), f"it {_LEFT_OUT}"],
        )


def _open_shared_tables(
    connection: duckdb.DuckDBPyConnection, store: Store, keys: Collection[str] | None
) -> list[Path]:
    """These can hold gigabytes, so a file is read again only if it has been written since. Returns the damaged."""
    damaged = []
    with remembering_checks(store) as known:
        for name in SHARED_TABLES:
            found = check_table(store, name, keys, known)
            connection.execute(f"CREATE OR REPLACE VIEW stored.{name} AS {_rows_in(found.sound, name)}")
            damaged += found.damaged
    return damaged


def _rows_in(paths: list[Path], table: str) -> str:
    types = sql_types(TABLES[table])
    if not paths:
        columns = ", ".join(f'NULL::{kind} AS "{name}"' for name, kind in types.items())
        return f"SELECT {columns} WHERE false"
    # With the columns stated, DuckDB opens no file until a query needs it.
    schema = ", ".join(f"'{n}': {{name: '{n}', type: '{kind}', default_value: NULL}}" for n, kind in types.items())
    listed = ", ".join(quoted(glob.escape(str(path))) for path in paths)
    return f"FROM read_parquet([{listed}], schema = MAP {{{schema}}}, hive_partitioning = false)"
