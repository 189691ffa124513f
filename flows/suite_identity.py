"""A store knows a suite by its name, so another suite of that name would take over its results and checkpoints."""

from contextlib import suppress
from pathlib import Path

from calibrant.errors import InputError
from calibrant.flows.planning.plan import Plan
from calibrant.storage.database import connect, query
from calibrant.storage.store import Store
from calibrant.tasks.prepare import Prepare

_ORIGINS = """
SELECT origin, arg_max(run_id, started_at) AS run_id FROM stored.runs SEMI JOIN stored.cells USING (run_id)
WHERE suite = ? AND origin IS NOT NULL GROUP BY origin ORDER BY max(started_at) DESC"""
_CLEAN_TEXTS = """
SELECT DISTINCT text FROM stored.texts
WHERE fingerprint IN (SELECT fingerprint FROM stored.row_sets WHERE run_id = ? AND row_set IN ('train', 'test'))"""
# Of the smaller side's texts. Unrelated bots still share "hi" and "thanks".
_LEAST_SHARED = 0.2


def refuse_namesake(store: Store, plan: Plan) -> None:
    """Raises InputError if the store has another suite of this name. An edited, moved or copied one is the same."""
    suite, origin = plan.suite, plan.suite.origin
    if origin is None:
        return
    with connect(store, only_current=True) as connection:
        earlier = query(connection, _ORIGINS, suite.name)
        if not earlier or any(row["origin"] == str(origin.path) for row in earlier):
            return
        before = {row["text"] for row in query(connection, _CLEAN_TEXTS, earlier[0]["run_id"])}
    other = Path(earlier[0]["origin"])
    is_rival = origin.kind == "unnamed suite" and _differs(other, origin.path)
    if is_rival or not _share_texts(before, _texts_of(plan)):
        remedy = "rename the file" if origin.kind == "data" else "give this one a `name:` of its own"
        same = f", or `name: {suite.name}` if they are the same suite" if is_rival else ""
        raise InputError(
            f"the store's suite {suite.name!r} came from {other}, and {origin.path} is another; "
            f"{remedy}{same}, or use another --store"
        )


def _differs(other: Path, path: Path) -> bool:
    with suppress(OSError):
        return other.read_bytes() != path.read_bytes()
    return False


def _texts_of(plan: Plan) -> set[str]:
    prepared = [step.rows_of(texts) for step in plan.steps if isinstance(step, Prepare) for texts in step.sets]
    return {example[0] for rows in prepared for example in rows.examples}


def _share_texts(before: set[str], now: set[str]) -> bool:
    return len(before & now) >= _LEAST_SHARED * min(len(before), len(now))
