"""The Python API. Each function takes what the command of its name takes, and the commands only call these.

Bad input raises `calibrant.errors.InputError`, and work that could not be done `calibrant.errors.RunError`.
What a command would say beside a table is the list `frame.attrs["notes"]`.
"""

from calibrant.api.certifying import certify
from calibrant.api.choosing import check, compare, thresholds
from calibrant.api.deploying import Export, export, host, monitor
from calibrant.api.runs import merge, run, sql, suite

__all__ = [
    "Export",
    "certify",
    "check",
    "compare",
    "export",
    "host",
    "merge",
    "monitor",
    "run",
    "sql",
    "suite",
    "thresholds",
]
