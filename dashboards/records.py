"""The sections on a suite's earlier runs, and on how its latest was made."""

import json
from collections.abc import Callable, Iterator
from datetime import datetime

from calibrant.dashboards import charts
from calibrant.dashboards.blocks import (
    HEADINGS,
    KEYS,
    PER_MODEL,
    PER_SUITE,
    About,
    Block,
    BlockMaker,
    Cells,
    Paragraph,
    Row,
    in_percent,
)

_RUNS_SHOWN = 60
# By a set's stored name, or that name's first part.
_ROWS = {
    "train": "training rows",
    "calibration": "in-scope validation rows, or a noisy copy of them",
    "spare_validation": "more in-scope validation rows, which only certify",
    "own_source": "your out-of-scope validation rows",
    "spare_out_of_scope": "more of those, which only certify",
    "unlabelled": "traffic whose label is blank, which only certifies, and counts as wrong",
    "source": "another dataset's rows, as the OOD source",
    "test": "in-scope test rows",
    "out_of_scope": "out-of-scope test rows",
}
_ENDINGS = {
    "running": "had not ended when this page was written",
    "interrupted": "was interrupted",
    "crashed": "crashed",
    "failed": "failed before it had any results",
}
_LATEST = "run_id IN (SELECT run_id FROM latest_runs)"


def unfinished(make: BlockMaker) -> Iterator[Block]:
    """A line for each suite whose last run is not the whole run that a reader would take it for."""
    sql = """SELECT suite, last.run_id, last.status, last.started_at, shown.run_id AS shown_run_id,
       shown.started_at AS shown_started_at, shown.status AS shown_status,
       last.run_id IN (SELECT run_id FROM cell_history) AS has_results
FROM latest_runs shown
JOIN (FROM runs QUALIFY row_number() OVER (PARTITION BY suite ORDER BY started_at DESC) = 1) last USING (suite)
WHERE last.run_id <> shown.run_id OR last.status NOT IN ('completed', 'failed')"""
    yield make.words(About("unfinished", "", PER_SUITE, seeds="all"), sql, _unfinished)


def _unfinished(runs: list[Row]) -> Iterator[Paragraph]:
    (row,) = runs
    ending = _ENDINGS.get(row["status"], "has no results")
    last = f"Run {row['run_id']}, which started at {_when(row['started_at'])}, {ending}."
    if row["run_id"] == row["shown_run_id"]:
        yield Paragraph(f"{last} These are its results so far, and they are not final.", "trouble")
        return
    state = {"completed": "the last that completed", "failed": "which had failures"}.get(row["shown_status"])
    shown = f"This page shows run {row['shown_run_id']} of {_when(row['shown_started_at'])}"
    yield Paragraph(f"{last} {shown}, {state or 'which is not final either'}.", "trouble")
    if row["has_results"]:
        yield Paragraph("SQL, also the commands under the blocks, reads what the later run has stored so far.")


def _when(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S} UTC"


def history(make: BlockMaker) -> Iterator[Block]:
    sql = f"""SELECT suite, run_id, started_at, status, run_id IN (SELECT run_id FROM baselines) AS is_baseline,
       {_LATEST} AS is_shown,
       (SELECT list(DISTINCT outcome ORDER BY outcome) FROM baseline_checks WHERE run_id = runs.run_id) AS outcomes
FROM runs WINDOW of_suite AS (PARTITION BY suite)
QUALIFY count(*) OVER of_suite > 1 AND row_number() OVER (of_suite ORDER BY started_at DESC) <= {_RUNS_SHOWN}
ORDER BY started_at DESC"""
    cells: Cells = {"Started": lambda row: _when(row["started_at"]), "Status": "status", "Run": "run_id"}
    cells["Against the baseline"] = lambda row: (
        "is the baseline" if row["is_baseline"] else ", ".join(row["outcomes"] or ()).replace("_", " ")
    )
    cells["This page"] = lambda row: "shows it" if row["is_shown"] else ""
    yield make.table(About("runs", "The runs", PER_SUITE, f"The last {_RUNS_SHOWN} at most.", seeds="all"), sql, cells)

    recent = f"""FROM summary JOIN (SELECT run_id, status FROM runs) USING (run_id)
QUALIFY dense_rank() OVER (PARTITION BY suite ORDER BY started_at DESC) <= {_RUNS_SHOWN}
    AND count(DISTINCT run_id) OVER (PARTITION BY {KEYS}) > 1"""
    over_time = f"""SELECT {KEYS}, method, series, figure, value, status,
       strftime(started_at, '%Y-%m-%dT%H:%M:%S.%gZ') AS started, strftime(started_at, '%Y-%m-%d %H:%M:%S UTC') AS "when"
FROM ({recent}) UNPIVOT (value FOR figure IN (accuracy AS 'Accuracy', ece AS 'ECE', auroc AS 'AUROC'))
ORDER BY figure, series, started"""
    once = "This model has been in only one run of this suite."
    explanation = "Each point is the mean over a run's seeds. A ring marks a run that did not complete."
    yield make.chart(
        About("history", "Over the runs", PER_MODEL, explanation, once, "all"), over_time, charts.history()
    )

    by_run = f"""SELECT {KEYS}, run_id, strftime(started_at, '%Y-%m-%d %H:%M:%S UTC, ') || status AS run,
       {_LATEST} AS is_shown, series, {", ".join(HEADINGS)}
{recent} ORDER BY started_at, series"""
    rows = [{HEADINGS.get(key, key): value for key, value in row.items()} for row in make.fetch(by_run)]
    explanation = "Percent. Each is the mean over a run's seeds, but the validation score is its lowest seed's."
    about = About("two-runs", "Two runs side by side", PER_MODEL, explanation, once, "all")
    yield Block(about, "two_runs", by_run, rows, [*HEADINGS.values()])


def provenance(make: BlockMaker) -> Iterator[Block]:
    about = About("problems", "Failures, skipped cells and warnings", PER_SUITE, "", "There were none.", "all")
    last_attempt = "run_id IN (SELECT arg_max(run_id, started_at) FROM runs GROUP BY suite)"
    sql = f"FROM problems WHERE {_LATEST} OR {last_attempt}\nORDER BY kind <> 'failed', subject"
    yield make.table(about, sql, {"Kind": "kind", "Where": "subject", "What": "message"})

    cells: Cells = {"Run": "run_id", "Status": "status", "Device": "device", "calibrant": "code_version"}
    cells["Libraries"] = _listed("libraries")
    yield make.table(About("run", "The run", PER_SUITE, seeds="all"), "FROM latest_runs", cells)

    sql = f"FROM checkpoints WHERE {_LATEST} ORDER BY training, seed"
    cells = {"Training": "training", "Seed": "seed", "Fingerprint": "model_fingerprint"}
    cells |= {"Validation accuracy %": in_percent("validation_accuracy"), "Settings": _listed("settings")}
    yield make.table(About("checkpoints", "The model", PER_MODEL, seeds="all"), sql, cells)

    cells = {"Method": "series", "OOD source": "ood_source", "OOD rows": "ood_size"}
    cells |= {"Settings": _listed("settings"), "Fitted": _listed("parameters")}
    yield make.table(About("methods", "The methods", PER_MODEL), "FROM featured_cells ORDER BY series", cells)

    sql = f"""SELECT {KEYS}, row_set, max(n) AS n, avg(word_edit_rate) AS words, avg(character_edit_rate) AS characters
FROM row_sets WHERE {_LATEST} GROUP BY ALL ORDER BY words IS NOT NULL, row_set"""
    cells = {"Set": "row_set", "Rows": "n", "Words changed %": in_percent("words")}
    cells["Characters changed %"] = in_percent("characters")
    cells["What it is"] = lambda row: _ROWS.get(row["row_set"].partition("/")[0], "noisy or shifted test rows")
    yield make.table(About("rows", "The rows", PER_MODEL, seeds="all"), sql, cells)


def _listed(column: str) -> Callable[[Row], str]:
    """A JSON object's single values."""

    def listed(row: Row) -> str:
        values = {k: v for k, v in json.loads(row[column]).items() if v is not None and not isinstance(v, list)}
        return ", ".join(f"{name} {f'{v:.4g}' if isinstance(v, float) else v}" for name, v in values.items())

    return listed
