"""Joins two runs that are parts of one grid into the run that the whole grid would have recorded.

Nothing else then needs to know of parts: the views, the report and `export` see an ordinary run.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Set
from datetime import datetime, timedelta
from operator import itemgetter
from pathlib import PurePath
from typing import Any

from calibrant.calibration.candidates import SELECTORS
from calibrant.hashing import key_of
from calibrant.outputs.source import Role
from calibrant.storage.merge.rows import BY_CHECKPOINT, Row, Rows
from calibrant.storage.runs.saved_runs import CheckpointRecord

# The keys of a suite along which it may be split, and those that change no figure. `split_seed` is neither, since what
# a repeat draws depends on whether the suite lists several.
_AXES = ("seeds", "datasets", "models", "training", "ablations")
_SWEPT_AXES = ("models", "training")
_WITHOUT_EFFECT = ("regression_tolerance", "fail_on_regression", "report_texts", "commits", "fingerprints")
# What may differ among a model's repeats. Each machine takes the precision that suits it.
_OF_ONE_SEED = ("seed", "rows", "precision", "training_precision", "input_tokens", "output_tokens", "request_seconds")
_BY_RUN = ("artifacts", "problems", "baseline_checks")
_INSTANT = timedelta(microseconds=1)

_checkpoint = itemgetter(*SELECTORS)


def difference(one: Rows, other: Rows) -> str | None:
    """What shows that the figures of two runs are not alike, if anything does."""
    ours, theirs = (_without_folders(json.loads(last_event(run)["settings"])) for run in (one, other))
    # A key that only one has is from a later release.
    for key in sorted((ours.keys() & theirs.keys()) - {*_AXES, *_WITHOUT_EFFECT}):
        if ours[key] != theirs[key]:
            return f"`{key}`"
    ours, theirs = _models(one), _models(other)
    return next((what for what in sorted(ours.keys() & theirs.keys()) if ours[what] != theirs[what]), None)


def pool(older: Rows, newer: Rows, kept_apart: Set[str]) -> Rows | None:
    """A run with the checkpoints of both, or None if the newer is that already.

    Of a checkpoint that both have, it takes the one with more cells, then the one whose weights are not `kept_apart`,
    then the newer.
    """
    runs, offers = (older, newer), defaultdict(list)
    for place, run in enumerate(runs):
        cells = Counter(map(_checkpoint, run["cells"]))
        for row in (row for row in run["checkpoints"] if _checkpoint(row) in cells):
            offers[_checkpoint(row)].append((cells[_checkpoint(row)], row["checkpoint"] not in kept_apart, place))
    source = {checkpoint: max(each)[-1] for checkpoint, each in offers.items()}
    if 0 not in source.values():
        return None

    pooled: Rows = defaultdict(list)
    used = sorted(set(source.values()))
    for place in used:
        # Two checkpoints may share a cell, whose figures must land once.
        earlier = {row["cell"] for row in pooled["cells"]}
        for table in BY_CHECKPOINT:
            pooled[table] += [row for row in runs[place][table] if source.get(_checkpoint(row)) == place]
        added = {row["cell"] for row in pooled["cells"]} - earlier
        pooled["figures"] += [row for row in runs[place]["figures"] if row["cell"] in added]
        for table in _BY_RUN:
            pooled[table] += runs[place][table]
    # The same parts give the same run, in whichever store they are pooled.
    started_at = last_event(newer)["started_at"] + _INSTANT
    identity = key_of([last_event(run)["run_id"] for run in runs], sorted(row["cell"] for row in pooled["cells"]))
    pooled["runs"] = list(_events([last_event(runs[place]) for place in used], started_at))
    run_id = f"{started_at:%Y%m%d-%H%M%S}-{identity[:6]}"
    return {table: [row | {"run_id": run_id} for row in rows] for table, rows in pooled.items()}


def last_event(run: Rows) -> Row:
    """The row of its end, or of its start if it has no end."""
    return max(run["runs"], key=lambda row: (row["status"] != "running", row["recorded_at"]))


def _events(parts: list[Row], started_at: datetime) -> Iterator[Row]:
    suites = [json.loads(part["settings"]) for part in parts]
    suite = suites[-1] | {axis: _joined(axis, suites) for axis in _AXES}
    for pins in ("commits", "fingerprints"):
        suite[pins] = {name: pin for each in suites for name, pin in each.get(pins, {}).items()}
    about = parts[-1] | {"started_at": started_at, "prefect_flow_run": None, "settings": json.dumps(suite)}
    for column in ("device", "code_version"):
        about[column] = ", ".join(sorted({each for part in parts for each in part[column].split(", ")}))
    is_whole = all(part["status"] == "completed" for part in parts)
    ended_at = max(started_at, *(part["recorded_at"] for part in parts))
    yield about | {"status": "running", "recorded_at": started_at}
    yield about | {"status": "completed" if is_whole else "failed", "recorded_at": ended_at}


def _joined(axis: str, suites: list[Row]) -> list[Any]:
    """Each entry once, in the order of their first mention. A sweep that was split has all of its values again."""
    joined: dict[str, Any] = {}
    for entry in (entry for suite in suites for entry in suite.get(axis, [])):
        key = key_of(_identity(axis, entry))
        joined[key] = _with_values_of(joined.get(key), entry) if axis in _SWEPT_AXES else entry
    return list(joined.values())


def _identity(axis: str, entry: Any) -> Any:
    if not isinstance(entry, dict):
        return entry
    name = entry.get("label") or entry.get("name")
    if axis in _SWEPT_AXES:
        # Sweeps of different keys cannot be written as one entry.
        lists = sorted(key for key, value in entry.get("options", entry).items() if isinstance(value, list))
        fixed = {key: value for key, value in entry.items() if key not in (*lists, *_OF_ONE_SEED)}
        return [name or _without_folders(fixed), entry.get("datasets"), lists]
    return name or _without_folders(entry)


def _with_values_of(earlier: Any, later: Any) -> Any:
    """`later`, in which each list starts with the values that `earlier` has there."""
    if isinstance(earlier, dict) and isinstance(later, dict):
        return {key: _with_values_of(earlier.get(key), value) for key, value in later.items()}
    if isinstance(earlier, list) and isinstance(later, list):
        return earlier + [value for value in later if value not in earlier]
    return later


def _models(run: Rows) -> dict[str, set[str]]:
    """What a model's seeds must have in common, by a name for it."""
    found = defaultdict(set)
    for row in run["checkpoints"]:
        settings = {key: value for key, value in json.loads(row["settings"]).items() if key not in _OF_ONE_SEED}
        found["the files of {dataset}/{model}/{training}".format_map(row)].add(row["model_fingerprint"])
        found["the settings of {dataset}/{model}/{training}".format_map(row)].add(key_of(_without_folders(settings)))
    for row in run["records"]:
        of_split = "{dataset}/{model} for the split seed {split_seed}".format_map(row)
        sets = CheckpointRecord.from_json(row["record"]).outputs.sets
        # A mean over noise or shifts would be of other sets for each seed.
        scored = sorted(rows.name for rows in sets if rows.role == Role.EVALUATE)
        found["the noise and shifts of {dataset}/{model}".format_map(row)].add(key_of(scored))
        for rows in sets:
            if rows.role in (Role.TRAIN, Role.EVALUATE) and not rows.noise:
                found[f"the {rows.name} rows of {of_split}"].add(rows.texts.key)
    return found


def _without_folders(value: Any) -> Any:
    """Each machine has the files in a place of its own."""
    if isinstance(value, dict):
        return {_without_folders(key): _without_folders(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_without_folders, value))
    return PurePath(value).name if isinstance(value, str) and value.startswith("/") else value
