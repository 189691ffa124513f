"""Scores each file of logs once. The store keeps figures and a hash for each message, and no text."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from calibrant.errors import InputError
from calibrant.files.table import tables_in
from calibrant.hashing import file_digest, key_of
from calibrant.monitoring.logs import LogFormat, Logs, Scores, score_log
from calibrant.monitoring.windows import MonitoredExport
from calibrant.storage.artifacts import Artifacts, Ref

_VERSION = 1
_FILE = "scores.npz"


def score_logs(
    artifacts: Artifacts, export: MonitoredExport, logs: Path, form: LogFormat, say: Callable[[str], None]
) -> Logs:
    """The scores of a file or folder. Only files that are new or changed meet the model, and copies count once."""
    files: dict[Ref, Path] = {}
    for path in (each for each in tables_in(logs) if each.stat().st_size):
        ref = Ref("log", key_of(_VERSION, export.identity, file_digest(path), path.suffix.lower(), asdict(form)))
        if files.setdefault(ref, path) != path:
            say(f"{path.name} is a copy of {files[ref].name}, and was left out.")
    new = [ref for ref in files if not artifacts.has(ref)]
    for ref in new:
        artifacts.ensure(ref, partial(_build, export, files[ref], form, say))
    sizes = {path: artifacts.facts(ref)["rows"] for ref, path in files.items()}
    if not sum(sizes.values()):
        raise InputError(f"{logs} holds no messages; give logs that have some")
    say(f"Scored {len(new)} new or changed file(s) of {len(files)}.")
    return Logs(Scores.load([artifacts.path(ref) / _FILE for ref in files]), sizes, export.predictor, form)


def _build(
    export: MonitoredExport, path: Path, form: LogFormat, say: Callable[[str], None], folder: Path
) -> dict[str, Any]:
    scores = score_log(export.predictor, export.reference.spelling, path, form, say)
    scores.save(folder / _FILE)
    return {"rows": len(scores.identity)}
