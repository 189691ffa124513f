"""The queries in named_queries.sql, each under a line `-- name: purpose`."""

import re
from importlib.resources import files
from typing import NamedTuple


class NamedQuery(NamedTuple):
    purpose: str
    sql: str


def named_queries() -> dict[str, NamedQuery]:
    text = files("calibrant.storage").joinpath("named_queries.sql").read_text("utf-8")
    return {name: NamedQuery(purpose, sql) for name, purpose, sql in re.findall(r"-- ([\w-]+): (.+)\n([^;]+);", text)}
