"""The run tables of a store, in memory."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from calibrant.storage.results.database import OFFLINE, load_table, query
from calibrant.storage.results.tables import RUN_TABLES
from calibrant.storage.store import Store

Row = dict[str, Any]
# By table.
Rows = dict[str, list[Row]]

# The tables whose rows each belong to one checkpoint.
BY_CHECKPOINT = ("cells", "checkpoints", "row_sets", "records", "slice_figures")
# Earlier releases have it only among a run's settings.
_FILL_SPLIT_SEED = """
UPDATE stored.{0} own SET split_seed = coalesce(
    (SELECT max(try_cast(settings ->> 'split_seed' AS BIGINT)) FROM stored.runs WHERE run_id = own.run_id), 0)
WHERE split_seed IS NULL"""


@dataclass
class RunTables:
    """What a store had recorded at one moment. Reading it writes nothing."""

    connection: duckdb.DuckDBPyConnection
    damaged: list[Path] = field(default_factory=list)

    @classmethod
    def of(cls, store: Store) -> "RunTables":
        tables = cls(duckdb.connect(config=OFFLINE))
        tables.connection.execute("SET enable_progress_bar = false; CREATE SCHEMA stored")
        # Whatever marks a run or a window as finished is read before the rest of its rows.
        for name in sorted(RUN_TABLES, key=lambda name: name not in ("runs", "monitor_windows")):
            tables.damaged += load_table(tables.connection, store, name).damaged
        for name in BY_CHECKPOINT:
            tables.connection.execute(_FILL_SPLIT_SEED.format(name))
        return tables

    def query(self, sql: str, *parameters: object) -> list[Row]:
        return query(self.connection, sql, *parameters)

    def values(self, table: str, column: str) -> set[Any]:
        """The distinct values of a column, without NULL."""
        return {row[column] for row in self.query(f"SELECT DISTINCT {column} FROM stored.{table}")} - {None}

    def of_runs(self, table: str, run_ids: Collection[str]) -> pa.Table:
        sql = f"FROM stored.{table} WHERE run_id IN (SELECT unnest(?::VARCHAR[])) ORDER BY ALL"
        return self.connection.sql(sql, params=[list(run_ids)]).to_arrow_table().cast(RUN_TABLES[table])

    def of_run(self, run_id: str) -> Rows:
        return {table: self.of_runs(table, [run_id]).to_pylist() for table in RUN_TABLES}

    def add(self, table: str, rows: pa.Table) -> pa.Table:
        """In memory only. Returns those of the rows that are new."""
        self.connection.register("given", rows)
        new = self.connection.sql(f"FROM given EXCEPT FROM stored.{table}").to_arrow_table().cast(RUN_TABLES[table])
        self.connection.from_arrow(new).insert_into(f"stored.{table}")
        return new
