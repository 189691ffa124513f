"""Gathers a report's sections from a store."""

from functools import partial

from calibrant.dashboards import evidence, records
from calibrant.dashboards.blocks import Report, Section, Source
from calibrant.dashboards.leaderboard import leaderboard, ranked_rows
from calibrant.dashboards.verdict import verdict
from calibrant.errors import InputError, unknown_name
from calibrant.storage.database import connect, query, quoted
from calibrant.storage.store import Store


def build_report(store: Store, suite: str | None = None, with_texts: bool = True, as_of: str | None = None) -> Report:
    """Of each suite's latest run, or of the run `as_of` even if a later one has landed."""
    empty = InputError(f"{store.root} has no results yet; run a suite first, such as `calibrant run demo`")
    if not store.results.is_dir():
        raise empty
    with connect(store, as_of, only_current=True) as connection:
        suites = [row["suite"] for row in query(connection, "SELECT suite FROM latest_runs")]
        if not suites:
            raise empty
        if suite is not None and suite not in suites:
            raise unknown_name("suite in this store", suite, suites)
        source = Source(partial(query, connection), f"suite = {quoted(suite)}" if suite else "true", with_texts)
        builders = (
            evidence.reliability,
            evidence.paper_figures,
            evidence.reasons,
            records.mistakes,
            records.history,
            records.provenance,
        )
        ranked = ranked_rows(source)
        sections = [verdict(source, *ranked), leaderboard(*ranked), *(build(source) for build in builders)]
        sections.insert(0, records.regressions(source))
        choices = source.fetch(
            f"""SELECT suite, dataset, model, eval_set FROM history
                WHERE {source.suite} AND run_id IN (SELECT run_id FROM latest_runs) GROUP BY 1, 2, 3, 4
                ORDER BY max(started_at) DESC, dataset, model,
                         eval_set <> 'test', bool_or(noise IS NOT NULL), eval_set"""
        )
    filled = [Section(section.title, [block for block in section.blocks if block.rows]) for section in sections]
    return Report([section for section in filled if section.blocks], choices)
