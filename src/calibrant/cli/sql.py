"""`calibrant sql`."""

import sys
from argparse import Namespace

from calibrant.cli.output import print_rows
from calibrant.errors import InputError
from calibrant.storage.results.named_queries import answer, named_queries
from calibrant.storage.store import Store


def sql(arguments: Namespace) -> None:
    if arguments.list:
        print_rows([{"name": name, "shows": each.purpose} for name, each in named_queries().items()], arguments.format)
        return
    if not arguments.query:
        raise InputError("give a query, as in `calibrant sql 'FROM summary'`, or see `calibrant sql --list`")
    text = sys.stdin.read().strip() if arguments.query == "-" else arguments.query
    # Not through the API's DataFrame, which would turn decimals, lists and nulls into other things.
    if (table := answer(Store(arguments.store), text)).column_names:
        print_rows(table.to_pylist(), arguments.format, table.column_names)
