"""The sections that list things: mistakes, history, and how the run was made."""

import json
from collections.abc import Callable
from operator import itemgetter
from typing import Any

from calibrant.dashboards import charts
from calibrant.dashboards.blocks import (
    HEADINGS,
    PER_MODEL,
    PER_SHIFT,
    PER_SUITE,
    Block,
    Row,
    Section,
    Source,
    in_percent,
)

_LONGEST_TEXT = 240
_RUNS_SHOWN = 60
_LATEST = "run_id IN (SELECT run_id FROM latest_runs)"
_TEXTS = {
    "Text": "text",
    "Before the noise": "clean_text",
    "Nearest training text": "nearest_text",
    "Second nearest": "second_nearest_text",
}


def regressions(source: Source) -> Section:
    """Empty, and so left out, unless the run is worse than its baseline."""
    sql = f"""SELECT suite, subject || ' is ' || message || '.' AS text FROM problems
WHERE {source.suite} AND {_LATEST} AND kind = 'regression' ORDER BY subject"""
    explanation = "On the test rows that both runs share, the whole 95% interval of the loss is past the tolerance."
    return Section("Regression", [Block("regressions", "words", "", explanation, sql, PER_SUITE, source.fetch(sql))])


def mistakes(source: Source) -> Section:
    texts = _TEXTS if source.with_texts else {}
    shown = "".join(f", {column}" for column in texts.values())
    cells: dict[str, Callable[[Row], Any]] = {"Row": itemgetter("row"), "Confidence %": in_percent("confidence")}
    cells |= {"Said": itemgetter("predicted"), "Truth": lambda row: row["label"] or "(out of scope)"}
    cells |= {heading: _shortened(column) for heading, column in texts.items()}
    trainings = source.fetch(f"SELECT DISTINCT training FROM featured_cells WHERE {source.suite}")
    variant = {"Training": itemgetter("training")} if len(trainings) > 1 else {}
    blocks = [
        source.table(
            "mistakes", "The most confident mistakes", "What the model itself was surest of, and got wrong.",
            f'SELECT suite, dataset, model, eval_set, training, "row", confidence, predicted, label{shown}\n'
            f"FROM mistakes WHERE {source.suite} ORDER BY training <> 'standard', training, confidence DESC",
            PER_SHIFT, {**variant, **cells},
        ),
        source.table(
            "classes", "The worst classes", "",
            f"FROM class_errors WHERE {source.suite} AND accuracy < 1\n"
            "QUALIFY row_number() OVER (\n"
            "    PARTITION BY suite, dataset, model, training, eval_set ORDER BY accuracy, label) <= 6\n"
            "ORDER BY training <> 'standard', training, accuracy, label",
            PER_SHIFT,
            {**variant, "Class": itemgetter("label"), "Rows": itemgetter("n"),
             "Right %": in_percent("accuracy"), "Confidence %": in_percent("confidence"),
             "Most often taken for": itemgetter("mistaken_for")},
        ),
    ]  # fmt: skip
    return Section("Mistakes", blocks)


def history(source: Source) -> Section:
    recent = f"""FROM summary WHERE {source.suite}
QUALIFY dense_rank() OVER (PARTITION BY suite ORDER BY started_at DESC) <= {_RUNS_SHOWN}
    AND count(DISTINCT run_id) OVER (PARTITION BY suite, dataset, model) > 1"""
    over_time = f"""SELECT suite, dataset, model, method, series, figure, value,
       strftime(started_at, '%Y-%m-%dT%H:%M:%SZ') AS started
FROM ({recent}) UNPIVOT (value FOR figure IN (accuracy AS 'Accuracy', ece AS 'ECE', auroc AS 'AUROC'))"""
    when = {
        "field": "started",
        "type": "temporal",
        "title": "Run started (UTC)",
        "axis": {"tickCount": 3},
        "scale": {"type": "utc"},
    }
    spec = charts.lines(when, charts.share("value", "Percent", zero=False), points=True, panels="figure")
    spec["resolve"]["scale"]["y"] = "independent"
    by_run = (
        f"SELECT suite, dataset, model, run_id, series, {', '.join(HEADINGS)}\n{recent} ORDER BY started_at, series"
    )
    rows = [{HEADINGS.get(key, key): value for key, value in row.items()} for row in source.fetch(by_run)]
    blocks = [
        source.chart(
            "history", "Over the runs", f"The suite's last {_RUNS_SHOWN} runs at most.", over_time, PER_MODEL, spec
        ),
        Block(
            "two-runs",
            "two_runs",
            "Two runs side by side",
            "Percent.",
            by_run,
            PER_MODEL,
            rows,
            list(HEADINGS.values()),
        ),
    ]
    return Section("History", blocks)


def provenance(source: Source) -> Section:
    where = f"{source.suite} AND {_LATEST}"
    last_attempt = "run_id IN (SELECT arg_max(run_id, started_at) FROM runs GROUP BY suite)"
    blocks = [
        source.table(
            "problems", "Failures, skipped cells and warnings", "",
            f"FROM problems WHERE {source.suite} AND ({_LATEST} OR {last_attempt})\nORDER BY kind <> 'failed', subject",
            PER_SUITE, {"Kind": itemgetter("kind"), "Where": itemgetter("subject"), "What": itemgetter("message")},
        ),
        source.table(
            "run", "The run", "", f"FROM runs WHERE {where}", PER_SUITE,
            {"Run": itemgetter("run_id"), "Status": itemgetter("status"), "Device": itemgetter("device"),
             "calibrant": itemgetter("code_version"), "Libraries": _listed("libraries")},
        ),
        source.table(
            "checkpoints", "The model", "", f"FROM checkpoints WHERE {where} ORDER BY training, seed", PER_MODEL,
            {"Training": itemgetter("training"), "Seed": itemgetter("seed"),
             "Fingerprint": itemgetter("model_fingerprint"),
             "Validation accuracy %": in_percent("validation_accuracy"), "Settings": _listed("settings")},
        ),
        source.table(
            "methods", "The methods", "", f"FROM featured_cells WHERE {source.suite} ORDER BY series", PER_MODEL,
            {"Method": itemgetter("series"), "OOD source": itemgetter("ood_source"), "OOD rows": itemgetter("ood_size"),
             "Settings": _listed("settings"), "Fitted": _listed("parameters")},
        ),
        source.table(
            "rows", "The rows", "",
            "SELECT suite, dataset, model, row_set, max(n) AS n,\n"
            "       avg(word_edit_rate) AS words, avg(character_edit_rate) AS characters\n"
            f"FROM row_sets WHERE {where} GROUP BY ALL ORDER BY words IS NOT NULL, row_set",
            PER_MODEL,
            {"Set": itemgetter("row_set"), "Rows": itemgetter("n"), "Words changed %": in_percent("words"),
             "Characters changed %": in_percent("characters")},
        ),
    ]  # fmt: skip
    return Section("How it was made", blocks)


def _shortened(column: str) -> Callable[[Row], str]:
    return lambda row: (text := row[column] or "")[:_LONGEST_TEXT] + "…" * (len(text) > _LONGEST_TEXT)


def _listed(column: str) -> Callable[[Row], str]:
    """A JSON object's single values."""

    def listed(row: Row) -> str:
        values = {k: v for k, v in json.loads(row[column]).items() if v is not None and not isinstance(v, list)}
        return ", ".join(f"{name} {f'{v:.4g}' if isinstance(v, float) else v}" for name, v in values.items())

    return listed
