"""Gathers a report's pages from a store."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import Any

from calibrant.dashboards import (
    answers,
    automating,
    cascades,
    classifiers,
    evidence,
    leaderboard,
    mistakes,
    monitoring,
    records,
    slices,
    study,
)
from calibrant.dashboards.blocks import KEYS, Block, BlockMaker, Page, Report, Section
from calibrant.errors import InputError, unknown_name
from calibrant.storage.results.database import connect, query
from calibrant.storage.store import Store

_RUNS_PAGE = {
    "Notice": records.unfinished,
    "Which classifier?": classifiers.classifiers,
    "Is it as good for everyone?": slices.answer,
    "Answers": answers.answers,
    "Side by side": classifiers.side_by_side,
    "Thresholds": answers.thresholds,
    "Slices": slices.slices,
    "Which intents are safe?": automating.intents,
    "Asking a costly member": cascades.cascades,
    "Leaderboard": leaderboard.leaderboard,
    "Across datasets": study.across_datasets,
    "Sweeps and ablations": study.sweeps,
    "Reliability": evidence.reliability,
    "Mistakes": mistakes.mistakes,
    "The paper's figures": evidence.paper_figures,
    "Behind the figures": evidence.reasons,
    "History": records.history,
    "How it was made": records.provenance,
}
_MONITORING_PAGE = {
    "What is live now?": monitoring.live,
    "The chosen window": monitoring.status,
    "Over time": monitoring.over_time,
}
# From the cells, so that a run whose figures are damaged still has a page that says so.
_CHOICES = f"""SELECT {KEYS}, coalesce(eval_set, 'test') AS eval_set
FROM cell_history LEFT JOIN stored.figures USING (run_id, cell) WHERE run_id IN (SELECT run_id FROM latest_runs)
GROUP BY {KEYS}, eval_set
ORDER BY max(started_at) DESC, dataset,
    (suite, dataset, model) NOT IN (SELECT (suite, dataset, model) FROM classifiers WHERE to_ship),
    model, eval_set <> 'test', bool_or(noise IS NOT NULL), eval_set"""
_SEEDS = f"""SELECT {KEYS}, count(DISTINCT (seed, split_seed)) AS count,
       'seed ' || arg_min(seed, (split_seed, seed))
           || if(count(DISTINCT split_seed) > 1, ' of split ' || min(split_seed), '') AS lowest
FROM cells WHERE NOT ablation GROUP BY ALL HAVING count > 1"""
# A table, a combination or an LLM has no network of the owner's to study.
_ONLY_ANSWERS = """
SELECT suite FROM (SELECT suite, unnest(json_extract(settings, '$.models[*]')) AS model FROM latest_runs)
GROUP BY suite HAVING bool_and(list_has_any(json_keys(model), ['predictions', 'combine', 'endpoint']))"""
# For each section that some readers never need, the query of their suites.
_NEEDLESS_FOR = {
    "Across datasets": "SELECT suite FROM cells GROUP BY suite HAVING count(DISTINCT dataset) = 1",
    "The paper's figures": _ONLY_ANSWERS,
    "Behind the figures": _ONLY_ANSWERS,
}
# Views that many blocks read. Each comes after those that it is built on.
_COMPUTED_ONCE = (
    "runs", "cell_history", "latest_runs", "cells", "featured_cells", "certificates", "leaderboard", "main_table",
    "sweeps", "classifiers", "slices",
)  # fmt: skip


def build_report(store: Store, suite: str | None = None, with_texts: bool = True, as_of: str | None = None) -> Report:
    """Of each suite's latest run that ran to its end and of what is monitored, or of one suite alone.

    `as_of` is a run to report on, even if a later one has landed.
    """
    empty = InputError(f"{store.root} has no results yet; run a suite first, such as `calibrant run demo`")
    if not store.results.is_dir():
        raise empty
    with connect(store, as_of, only_current=True, prefer_whole=as_of is None) as connection:
        suites = [row["suite"] for row in query(connection, "SELECT suite FROM latest_runs")]
        if suite is not None and suites and suite not in suites:
            raise unknown_name("suite in this store", suite, suites)
        _prepare(connection, suite)
        # Sections that ask the same share the rows, and must leave them as they are.
        make = BlockMaker(cache(partial(query, connection)), with_texts, str(store.root))
        pages = _page(make, "Runs", slices.with_filter(make, _CHOICES), _RUNS_PAGE)
        pages += _page(make, "Monitoring", monitoring.MONITORED, _MONITORING_PAGE) if suite is None else []
    if not pages:
        raise empty
    return Report(make.store, pages)


def _prepare(connection: Any, suite: str | None) -> None:
    """The connection is private, so this changes nothing in the store."""
    if suite is not None:
        connection.execute("DELETE FROM stored.runs WHERE suite <> ?", [suite])
    for view in _COMPUTED_ONCE:
        connection.execute(
            f"CREATE TABLE computed AS FROM {view}; DROP VIEW {view}; ALTER TABLE computed RENAME TO {view}"
        )


def _page(
    make: BlockMaker, title: str, choices: str, sections: Mapping[str, Callable[[BlockMaker], Iterable[Block]]]
) -> list[Page]:
    """The page, unless the query `choices` finds nothing for its filters to offer."""
    if not (offered := make.fetch(choices)):
        return []
    made = []
    for name, build in sections.items():
        if blocks := [block for block in build(make) if block.rows or name == "Answers"]:
            suites = make.fetch(_NEEDLESS_FOR[name]) if name in _NEEDLESS_FOR else []
            made.append(Section(name, blocks, [row["suite"] for row in suites]))
    return [Page(title, offered, made, make.fetch(_SEEDS) if "model" in offered[0] else ())]
