"""Measure and mend the confidence of text classifiers. docs/reference/python.md lists the public Python surface."""

from pathlib import Path
from typing import TYPE_CHECKING

from calibrant._environment import keep_libraries_offline
from calibrant._version import __version__ as __version__
from calibrant.api import certify, check, compare, export, host, merge, monitor, run, sql, suite, thresholds

if TYPE_CHECKING:
    from calibrant.deploy.runtime.predictor import Predictor

__all__ = [
    "certify",
    "check",
    "compare",
    "export",
    "host",
    "load",
    "merge",
    "monitor",
    "run",
    "sql",
    "suite",
    "thresholds",
]

keep_libraries_offline()


def load(
    folder: str | Path, model: str | Path | None = None, *, log: str | Path | None = None, log_texts: bool = True
) -> "Predictor":
    """Opens a folder that `calibrant export` wrote.

    Args:
        model: The model's folder or Hub id, if the export holds none.
        log: A folder or a .jsonl file, to which every answer is appended.
        log_texts: False leaves the messages' texts out of the log.
    """
    from calibrant.deploy.runtime.predictor import Predictor

    return Predictor(folder, model, log, log_texts)
