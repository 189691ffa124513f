"""The sections on a suite's earlier runs, and on how its latest was made."""

import json
from collections.abc import Callable, Iterator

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
_LATEST = "run_id IN (SELECT run_id FROM latest_runs)"


def history(make: BlockMaker) -> Iterator[Block]:
    recent = f"""FROM summary
QUALIFY dense_rank() OVER (PARTITION BY suite ORDER BY started_at DESC) <= {_RUNS_SHOWN}
    AND count(DISTINCT run_id) OVER (PARTITION BY {KEYS}) > 1"""
    over_time = f"""SELECT {KEYS}, method, series, figure, value, strftime(started_at, '%Y-%m-%dT%H:%M:%SZ') AS started
FROM ({recent}) UNPIVOT (value FOR figure IN (accuracy AS 'Accuracy', ece AS 'ECE', auroc AS 'AUROC'))
ORDER BY figure, series, started"""
    when = charts.moment("started", "Run started (UTC)")
    spec = charts.lines(when, charts.share("value", "Percent", zero=False), panels="figure")
    spec["resolve"]["scale"]["y"] = "independent"
    by_run = f"SELECT {KEYS}, run_id, series, {', '.join(HEADINGS)}\n{recent} ORDER BY started_at, series"
    rows = [{HEADINGS.get(key, key): value for key, value in row.items()} for row in make.fetch(by_run)]
    once = "This model has been in only one run of this suite."
    about = About("history", "Over the runs", PER_MODEL, f"The suite's last {_RUNS_SHOWN} runs at most.", once)
    yield make.chart(about, over_time, spec)
    about = About("two-runs", "Two runs side by side", PER_MODEL, "Percent.", once)
    yield Block(about, "two_runs", by_run, rows, [*HEADINGS.values()])


def provenance(make: BlockMaker) -> Iterator[Block]:
    about = About("problems", "Failures, skipped cells and warnings", PER_SUITE, "", "There were none.")
    last_attempt = "run_id IN (SELECT arg_max(run_id, started_at) FROM runs GROUP BY suite)"
    sql = f"FROM problems WHERE {_LATEST} OR {last_attempt}\nORDER BY kind <> 'failed', subject"
    yield make.table(about, sql, {"Kind": "kind", "Where": "subject", "What": "message"})

    cells: Cells = {"Run": "run_id", "Status": "status", "Device": "device", "calibrant": "code_version"}
    cells["Libraries"] = _listed("libraries")
    yield make.table(About("run", "The run", PER_SUITE), "FROM latest_runs", cells)

    sql = f"FROM checkpoints WHERE {_LATEST} ORDER BY training, seed"
    cells = {"Training": "training", "Seed": "seed", "Fingerprint": "model_fingerprint"}
    cells |= {"Validation accuracy %": in_percent("validation_accuracy"), "Settings": _listed("settings")}
    yield make.table(About("checkpoints", "The model", PER_MODEL), sql, cells)

    cells = {"Method": "series", "OOD source": "ood_source", "OOD rows": "ood_size"}
    cells |= {"Settings": _listed("settings"), "Fitted": _listed("parameters")}
    yield make.table(About("methods", "The methods", PER_MODEL), "FROM featured_cells ORDER BY series", cells)

    sql = f"""SELECT {KEYS}, row_set, max(n) AS n, avg(word_edit_rate) AS words, avg(character_edit_rate) AS characters
FROM row_sets WHERE {_LATEST} GROUP BY ALL ORDER BY words IS NOT NULL, row_set"""
    cells = {"Set": "row_set", "Rows": "n", "Words changed %": in_percent("words")}
    cells["Characters changed %"] = in_percent("characters")
    cells["What it is"] = lambda row: _ROWS.get(row["row_set"].partition("/")[0], "noisy or shifted test rows")
    yield make.table(About("rows", "The rows", PER_MODEL), sql, cells)


def _listed(column: str) -> Callable[[Row], str]:
    """A JSON object's single values."""

    def listed(row: Row) -> str:
        values = {k: v for k, v in json.loads(row[column]).items() if v is not None and not isinstance(v, list)}
        return ", ".join(f"{name} {f'{v:.4g}' if isinstance(v, float) else v}" for name, v in values.items())

    return listed
