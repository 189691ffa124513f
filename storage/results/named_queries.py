"""A user's queries, and the named ones in named_queries.sql, each under a line `-- name: purpose`."""

import re
from contextlib import suppress
from importlib.resources import files
from itertools import count
from typing import Any, NamedTuple

import duckdb
import pyarrow

from calibrant.errors import InputError, one_line, unknown_name
from calibrant.storage.results.database import connect
from calibrant.storage.results.database_file import refresh_database
from calibrant.storage.results.result_files import require_sound_results
from calibrant.storage.store import Store


class NamedQuery(NamedTuple):
    purpose: str
    sql: str


def named_queries() -> dict[str, NamedQuery]:
    text = files("calibrant.storage.results").joinpath("named_queries.sql").read_text("utf-8")
    return {name: NamedQuery(purpose, sql) for name, purpose, sql in re.findall(r"-- ([\w-]+): (.+)\n([^;]+);", text)}


def answer(store: Store, text: str) -> Any:
    """The result of SQL, or of a named query, as an Arrow table.

    Raises InputError if DuckDB refuses it, and RunError if a result file is damaged.
    """
    if re.fullmatch(r"[\w-]+", text):
        if text not in (named := named_queries()):
            raise unknown_name("named query", text, named)
        text = named[text].sql
    require_sound_results(store := store.open())
    # A store that is read-only can still be queried.
    with suppress(OSError):
        refresh_database(store)
    try:
        with connect(store) as connection:
            table = pyarrow.table({}) if (result := connection.sql(text)) is None else result.to_arrow_table()
    except duckdb.Error as error:
        cause = one_line(Exception(str(error).partition("\n\nLINE")[0]), 300)
        raise InputError(f"{cause}; `SHOW TABLES` lists the views and `DESCRIBE view` its columns") from error
    return table.rename_columns(_made_distinct(table.column_names))


def _made_distinct(names: list[str]) -> list[str]:
    """A join can return two columns of one name, and a row object would keep only the last."""
    distinct: list[str] = []
    for name in names:
        unused = (each for number in count(1) if (each := f"{name}_{number}") not in (*names, *distinct))
        distinct.append(next(unused) if name in distinct else name)
    return distinct
