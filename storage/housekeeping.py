"""Looking after a store: checking its files, showing what takes its space, and freeing what nothing needs."""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from calibrant.storage.artifacts import Ref
from calibrant.storage.replies import Replies
from calibrant.storage.results import database_file
from calibrant.storage.results.database import connect_to_runs
from calibrant.storage.results.monitor_results import forget_old_words
from calibrant.storage.results.result_files import check_table, remembering_checks
from calibrant.storage.results.tables import TABLES
from calibrant.storage.runs import history
from calibrant.storage.runs.live import cleanup_lock, refuse_while_running
from calibrant.storage.store import Store

# Of each suite: the baseline, the last run whatever became of it, the last two with results and the last two whole
# ones, so that a failed run cannot orphan good checkpoints and `NAME~1` still works.
_REFERENCED = """
SELECT DISTINCT kind, key FROM stored.artifacts WHERE run_id IN (
    SELECT run_id FROM baselines
    UNION SELECT arg_max(run_id, started_at) FROM runs GROUP BY suite
    UNION SELECT unnest(arg_max(run_id, started_at, 2)) FROM runs SEMI JOIN stored.cells USING (run_id) GROUP BY suite
    UNION SELECT unnest(arg_max(run_id, started_at, 2)) FROM runs WHERE status = 'completed' GROUP BY suite)
"""
_LOST_REPLIES = "its whole lines still count, and a run asks again for the others if it needs them; or restore it"


@dataclass(frozen=True)
class Damage:
    """A file that is not as it was written, by its path in the store."""

    path: str
    remedy: str


def verify(store: Store) -> list[Damage]:
    """Reads every artifact, result and reply. It removes nothing."""
    damaged = [path for ref in store.artifacts if (path := store.artifacts.damage(ref))]
    damaged += [path for name in TABLES for path in check_table(store, name).damaged]
    found = [(path, "run its suite again, or restore it from a backup") for path in damaged]
    found += [(path, _LOST_REPLIES) for path in Replies(store.root).damaged()]
    if database_file.is_damaged(store):
        found.append((store.database, "remove it, and any `calibrant sql` writes its views again"))
    if found:
        # Queries would go on trusting a file that decayed without being written.
        with remembering_checks(store) as known:
            known.clear()
    with connect_to_runs(store) as connection:
        lost = history.lost_runs(store, connection)
    for run_id, table in lost:
        if not any(path.parent.name == table for path in damaged):
            found.append((store.results / table, f"it has lost a file of run {run_id}, so {history.LOST_REMEDY}"))
    return [Damage(path.relative_to(store.root).as_posix(), remedy) for path, remedy in found]


def keep_checkpoint(store: Store, key: str, export: Path) -> None:
    """Keeps weights from `clean` for as long as their note in `kept/` is there."""
    # Nobody can clean a store that is read-only.
    with suppress(OSError):
        (store.root / "kept").mkdir(exist_ok=True)
        with (store.root / "kept" / key).open("a", encoding="utf-8") as note:
            note.write(f"The export {export} has no other copy of artifacts/checkpoint/{key}\n")


def sizes(store: Store) -> list[dict[str, Any]]:
    """The bytes in each part of the store."""
    folders = [
        *sorted(store.root.glob("artifacts/*")),
        *(store.root / n for n in ("results", "replies", "reports", "set-aside", "mlflow", "prefect", "work")),
    ]
    return [
        {"part": path.relative_to(store.root).as_posix(), "bytes": _bytes(path)} for path in folders if path.exists()
    ]


def clean(store: Store, dry_run: bool) -> list[dict[str, Any]]:
    """Removes what no export and no suite's baseline, latest or previous run uses, and leftovers of killed runs."""
    # A lost record would make needed artifacts look unused.
    with FileLock(cleanup_lock(store)), history.connect_to_whole_runs(store) as connection:
        refuse_while_running(store)
        referenced = {Ref(*row) for row in connection.execute(_REFERENCED).fetchall()}
        referenced |= {Ref("checkpoint", path.name) for path in store.root.glob("kept/*")}
        doomed = [store.artifacts.path(ref) for ref in store.artifacts if ref not in referenced]
        doomed += [path for path in store.work.glob("drafts/*") if path.is_dir()]
        doomed += [path for path in store.work.glob("snapshots/*") if Ref("checkpoint", path.stem) not in referenced]
        doomed += store.results.glob("*/.*.draft")
        removed = [{"path": path.relative_to(store.root).as_posix(), "bytes": _bytes(path)} for path in doomed]
        for path in [] if dry_run else doomed:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        # Last, since it needs some free space.
        return removed + forget_old_words(store, dry_run)


def _bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file())
