"""What nightly runs add to a store, in bytes and in the time of its commands."""

import resource
import shutil
import subprocess
import sys
from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import pairwise
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.processes import cost_of
from benchmarks.timing import Line
from calibrant.hashing import key_of
from calibrant.storage.results import tables
from calibrant.storage.results.compaction import compact_if_due
from calibrant.storage.results.database import connect, query
from calibrant.storage.store import Store

_COMMANDS = (("sql", "latest"), ("report",))


def rerun(store: Store, suite: Path) -> Iterator[Line]:
    """The bytes that each of three real reruns adds."""
    sizes = [_kilobytes(store)]
    for _ in range(3):
        cost_of(store.root.parent, "calibrant", "run", suite, "--store", store.root)
        sizes.append(_kilobytes(store))
    added = [after - before for before, after in pairwise(sizes)]
    yield Line("An unchanged rerun", "under 100 KB", f"{max(added)} KB", f"the most of {added}")


def year(first: Store, nights: int) -> Iterator[Line]:
    """Nights are copies of the first run's records, compacted as a run would."""
    for kind, changes in (("unchanged", False), ("retrained", True)):
        store = Store(shutil.copytree(first.root, first.root.with_name(kind)))
        _add_nights(store, nights - 1, changes)
        for command in _COMMANDS:
            # In turn, so that a machine whose speed drifts treats both alike.
            rounds = [[_cpu_seconds(each, command) for each in (first, store)] for _ in range(5)]
            before, after = (min(times) for times in zip(*rounds, strict=True))
            what = f"`{' '.join(command)}` after {nights} {kind} nights"
            yield Line(what, "2 times", f"{after / before:.2f} times", f"{after:.2f} CPU s against {before:.2f}")


def _add_nights(store: Store, nights: int, with_new_cells: bool) -> None:
    with connect(store) as connection:
        first = {name: query(connection, f"FROM stored.{name}") for name in tables.RUN_TABLES}
    for night in range(1, nights + 1):
        run_id = f"{first['runs'][0]['started_at'] + timedelta(night):%Y%m%d-%H%M%S}-{night:06x}"
        cells = {row["cell"]: key_of(row["cell"], night) for row in first["cells"]} if with_new_cells else {}
        for name, rows in first.items():
            copies = [{key: _moved_on(value, night, cells) for key, value in row.items()} for row in rows]
            # A run writes its start and its end apart.
            for part in [[row] for row in copies] if name == "runs" else [copies]:
                tables.append(store, name, run_id, [row | {"run_id": run_id} for row in part])
        for old, new in cells.items():
            _copy_cell(store, old, new)
        compact_if_due(store)


def _moved_on(value: object, nights: int, cells: dict[str, str]) -> object:
    if isinstance(value, datetime):
        return value + timedelta(nights)
    return cells.get(value, value) if isinstance(value, str) else value


def _copy_cell(store: Store, old: str, new: str) -> None:
    for name in tables.SHARED_TABLES:
        if (path := tables.shared_path(store, name, old)).exists():
            rows = pq.ParquetFile(path).read()
            renamed = rows.set_column(0, "cell", pa.array([new] * len(rows)))
            tables.write_table(tables.shared_path(store, name, new), renamed)


def _cpu_seconds(store: Store, command: tuple[str, ...]) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(
        [sys.executable, "-m", "calibrant", *command, "--store", store.root], check=True, capture_output=True
    )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def _kilobytes(store: Store) -> int:
    ours = [
        path for path in store.root.rglob("*") if path.relative_to(store.root).parts[0] not in ("mlflow", "prefect")
    ]
    return sum(path.stat().st_size for path in ours if path.is_file()) // 1000
