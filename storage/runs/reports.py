"""The report that a store keeps for each run."""

from contextlib import suppress
from pathlib import Path

from calibrant.storage.files import replacing, write_whole
from calibrant.storage.results.database import connect_to_runs, query
from calibrant.storage.store import Store

_PREVIOUS_IF_THE_SAME = """
WITH made AS (
    SELECT run_id, suite, started_at, finished_at, list(cell ORDER BY cell) AS cells
    FROM runs JOIN stored.cells USING (run_id) GROUP BY ALL
), own AS (FROM made WHERE run_id = ?)
SELECT made.run_id, made.cells = own.cells AS is_same FROM made, own
WHERE made.suite = own.suite AND made.finished_at < own.started_at ORDER BY made.started_at DESC LIMIT 1"""


def keep_report(store: Store, run_id: str, page: str) -> bool:
    """A report is a megabyte, so that of an unchanged rerun takes the place of the one before.

    The earlier runs' names become links to it, since MLflow still points to them. Returns whether it was one.
    """
    store.report_of(run_id).parent.mkdir(exist_ok=True)
    write_whole(store.report_of(run_id), page.encode())
    with connect_to_runs(store) as connection:
        for previous in query(connection, _PREVIOUS_IF_THE_SAME, run_id):
            if previous["is_same"]:
                _link_to(store.report_of(run_id), store.report_of(previous["run_id"]))
                return True
    return False


def _link_to(new: Path, old: Path) -> None:
    # Links to the old one too, because the system follows a chain of only a few.
    for path in [path for path in new.parent.glob("*.html") if path.resolve() == old]:
        with suppress(OSError), replacing(path) as draft:
            draft.symlink_to(new.name)
