"""`calibrant sql`."""

import re
from argparse import Namespace
from contextlib import suppress

import duckdb

from calibrant.cli.output import print_rows
from calibrant.errors import InputError, one_line, unknown_name
from calibrant.storage.database import connect
from calibrant.storage.database_file import refresh_database
from calibrant.storage.named_queries import named_queries
from calibrant.storage.store import Store


def sql(arguments: Namespace) -> None:
    named = named_queries()
    if arguments.list:
        print_rows([{"name": name, "shows": each.purpose} for name, each in named.items()], arguments.format)
        return
    if not arguments.query:
        raise InputError("give a query, as in `calibrant sql 'FROM summary'`, or see `calibrant sql --list`")
    text = arguments.query
    if re.fullmatch(r"[\w-]+", text):
        if text not in named:
            raise unknown_name("named query", text, named)
        text = named[text].sql
    store = Store(arguments.store).open()
    # A store that is read-only can still be queried.
    with suppress(OSError):
        refresh_database(store)
    try:
        with connect(store) as connection:
            if (result := connection.sql(text)) is None:
                return
            table = result.to_arrow_table()
    except duckdb.Error as error:
        cause = one_line(Exception(str(error).partition("\n\nLINE")[0]), 300)
        raise InputError(f"{cause}; `SHOW TABLES` lists the views and `DESCRIBE view` its columns") from error
    columns = _distinct(table.column_names)
    print_rows(table.rename_columns(columns).to_pylist(), arguments.format, columns)


def _distinct(names: list[str]) -> list[str]:
    """A join can return two columns of one name, and a row object would keep only the last."""
    return [f"{name}_{count}" if (count := names[:i].count(name)) else name for i, name in enumerate(names)]
