"""Gathers a report's pages from a store."""

from dataclasses import replace
from functools import partial
from typing import Any

from calibrant.dashboards import evidence, records
from calibrant.dashboards.answers import answers
from calibrant.dashboards.blocks import KEYS, Page, Report, Source
from calibrant.dashboards.leaderboard import leaderboard
from calibrant.dashboards.mistakes import mistakes
from calibrant.dashboards.monitoring import monitoring
from calibrant.dashboards.thresholds import thresholds
from calibrant.errors import InputError, unknown_name
from calibrant.storage.results.database import connect, query
from calibrant.storage.store import Store

_SECTIONS = (
    answers,
    thresholds,
    leaderboard,
    evidence.reliability,
    mistakes,
    evidence.paper_figures,
    evidence.reasons,
    records.history,
    records.provenance,
)
# From the cells, so that a run whose figures are damaged still has a page that says so.
_CHOICES = f"""SELECT {KEYS}, coalesce(eval_set, 'test') AS eval_set
FROM cell_history LEFT JOIN stored.figures USING (run_id, cell) WHERE run_id IN (SELECT run_id FROM latest_runs)
GROUP BY {KEYS}, eval_set
ORDER BY max(started_at) DESC, dataset, model, eval_set <> 'test', bool_or(noise IS NOT NULL), eval_set"""
# Views that many blocks read. Each comes after those that it is built on.
_COMPUTED_ONCE = ("runs", "cell_history", "latest_runs", "cells", "featured_cells", "certificates", "leaderboard")


def build_report(store: Store, suite: str | None = None, with_texts: bool = True, as_of: str | None = None) -> Report:
    """Of each suite's latest run and of what is monitored, or of one suite alone.

    `as_of` is a run to report on, even if a later one has landed.
    """
    empty = InputError(f"{store.root} has no results yet; run a suite first, such as `calibrant run demo`")
    if not store.results.is_dir():
        raise empty
    with connect(store, as_of, only_current=True) as connection:
        suites = [row["suite"] for row in query(connection, "SELECT suite FROM latest_runs")]
        if suite is not None and suites and suite not in suites:
            raise unknown_name("suite in this store", suite, suites)
        _prepare(connection, suite)
        source = Source(partial(query, connection), with_texts, str(store.root))
        pages = [Page("Runs", source.fetch(_CHOICES), [build(source) for build in _SECTIONS])] if suites else []
        pages += [monitoring(source)] if suite is None else []
    if not (pages := [_without_empty_blocks(page) for page in pages if page.choices]):
        raise empty
    return Report(source.store, pages)


def _prepare(connection: Any, suite: str | None) -> None:
    """The connection is private, so this changes nothing in the store."""
    if suite is not None:
        connection.execute("DELETE FROM stored.runs WHERE suite <> ?", [suite])
    for view in _COMPUTED_ONCE:
        connection.execute(
            f"CREATE TABLE computed AS FROM {view}; DROP VIEW {view}; ALTER TABLE computed RENAME TO {view}"
        )


def _without_empty_blocks(page: Page) -> Page:
    """A block that has rows under any filter stays under all of them, so that nothing jumps."""
    kept = [
        replace(each, blocks=[b for b in each.blocks if b.rows or each.title == "Answers"]) for each in page.sections
    ]
    return replace(page, sections=[section for section in kept if section.blocks])
