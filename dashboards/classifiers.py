"""Which of a suite's classifiers to ship, as `calibrant thresholds --method best` says."""

import json
from collections.abc import Iterator
from functools import partial

from calibrant.dashboards import charts
from calibrant.dashboards.answers import READINESS
from calibrant.dashboards.blocks import (
    About,
    Block,
    BlockMaker,
    Cells,
    Paragraph,
    Row,
    command_line,
    in_percent,
    percent,
)
from calibrant.hashing import key_of
from calibrant.storage.runs.readiness import reason_to_wait

_PER_DATASET = ("suite", "dataset")
# Also the datasets whose run stored no comparison, such as a pooled one.
_VERDICT = """SELECT suite, dataset, run_id, model, classifier, which, to_ship, verdict, standing, max_error, picked,
       confidence, test_accepted, test_error, held_on_test,
       (run_id, dataset, model, training) IN (SELECT (run_id, dataset, model, training) FROM baseline_checks
                                              WHERE outcome = 'worse')
           AND run_id NOT IN (SELECT run_id FROM baselines) AS is_worse,
       run_id IN (SELECT run_id FROM failures) AS has_failures
FROM (SELECT run_id, suite, dataset FROM featured_cells GROUP BY ALL
      HAVING count(DISTINCT (model, training_family)) > 1)
LEFT JOIN classifiers USING (run_id, suite, dataset)
LEFT JOIN (SELECT * EXCLUDE (model, training) FROM side_by_side WHERE certified
           QUALIFY row_number() OVER (PARTITION BY run_id, dataset, classifier ORDER BY NOT ship, max_error) = 1
) USING (run_id, suite, dataset, classifier)
ORDER BY NOT to_ship, classifier"""
_POINTS = """SELECT suite, dataset, classifier AS series, accepted, error, false AS certified FROM classifier_curves
UNION ALL SELECT suite, dataset, classifier, test_accepted, max_error, true FROM side_by_side
WHERE certified AND test_accepted IS NOT NULL ORDER BY series, certified, error"""
_TABLE = """FROM classifiers LEFT JOIN (
    SELECT run_id, dataset, classifier, list({'max_error': max_error, 'certified': certified, 'ship': ship,
                                              'accepted': test_accepted}) AS lines
    FROM (FROM side_by_side QUALIFY bool_or(certified) OVER (PARTITION BY run_id, dataset, max_error)) GROUP BY ALL
) USING (run_id, dataset, classifier) ORDER BY NOT to_ship, classifier"""


def classifiers(make: BlockMaker) -> Iterator[Block]:
    waiting = {(row["run_id"], row["dataset"], row["model"]): reason_to_wait(row) for row in make.fetch(READINESS)}
    yield make.words(About("ship", "", _PER_DATASET), _VERDICT, partial(_verdict, make.store, waiting))

    explanation = "A mark is a certificate, at its bound. A line is what other thresholds measured, with no promise."
    about = About("accepted-by-error", "Accepted against error", _PER_DATASET, explanation)
    yield make.chart(about, _POINTS, charts.classifiers())


def side_by_side(make: BlockMaker) -> Iterator[Block]:
    cells: Cells = {"Classifier": "classifier", "Method": "series", "Accuracy %": in_percent("accuracy")}
    for row in make.fetch("SELECT DISTINCT max_error FROM side_by_side WHERE certified ORDER BY max_error"):
        cells[f"Accepted % within {100 * row['max_error']:g}% errors"] = partial(_accepted, row["max_error"])
    cells["Cost of a message"] = _cost
    explanation = (
        "These certificates hold all at once, so you may pick any. The best accepts the most certifying rows. A dash "
        "is not certified, and an empty cell was not tried."
    )
    about = About("classifiers", "Each classifier, with its chosen method", _PER_DATASET, explanation)
    yield make.table(about, _TABLE, cells, lambda row: [row["standing"]] if row["standing"] else [])


def _verdict(store: str, waiting: dict[tuple[str, str, str], str | None], rows: list[Row]) -> Iterator[Paragraph]:
    best = rows[0]
    if best["verdict"] is None:
        yield Paragraph("This run has not compared its classifiers.", "trouble")
        yield Paragraph("This command compares them, or says why it cannot. Running the suite again does too.")
        options = {"store": store, "dataset": best["dataset"], "method": "best"}
        yield Paragraph(command_line("thresholds", best["run_id"], **options), "command")
        return
    if not best["to_ship"]:
        yield Paragraph(best["verdict"], "trouble")
        yield Paragraph("Choose a model, and its answer on traffic says what a certificate would take.")
    elif best["is_worse"]:
        yield Paragraph(f"{best['classifier']} accepts the most, but it is worse than the baseline.", "trouble")
        yield Paragraph("Find what changed before you ship it. Choose it as the model to see what it lost.")
    elif reason := waiting[best["run_id"], best["dataset"], best["model"]]:
        yield Paragraph(f"{best['classifier']} accepts the most, but it is not ready to ship.", "trouble")
        yield Paragraph(reason)
    elif best["held_on_test"] is False:
        yield Paragraph(best["verdict"], "trouble")
        yield Paragraph(
            f"But its test rows had {percent(best['test_error'])}% errors against a bound of "
            f"{percent(best['max_error'])}%. Check that the validation rows are drawn as they are before you export it."
        )
    else:
        yield Paragraph(best["verdict"], "headline")
        share = "traffic" if best["test_accepted"] is None else f"{percent(best['test_accepted'])}% of the traffic"
        yield Paragraph(f"This exports it to accept {share}, with at most {percent(best['max_error'])}% errors:")
        yield Paragraph(_export_command(store, best), "command")
        yield Paragraph(
            "The classifiers share the risk, since one is picked after looking. The certificates further down may "
            "accept more, and are for a classifier that you had settled on beforehand."
        )
    if best["has_failures"]:
        yield Paragraph("Some steps of this run failed, so a classifier or a method may be missing here.", "trouble")


def _export_command(store: str, row: Row) -> str:
    options = {"store": store, "out": f"ship-{row['run_id']}-{key_of(row['dataset'])[:4]}", "method": "best"}
    options |= json.loads(row["which"]) | {"max_error": row["max_error"], "confidence": row["confidence"]}
    return command_line("export", row["run_id"], "--picked" if row["picked"] else "--no-picked", **options)


def _accepted(max_error: float, row: Row) -> str | None:
    """Empty where the classifier's table of errors has no such line."""
    for line in (line for line in row["lines"] or () if line["max_error"] == max_error):
        return (percent(line["accepted"]) or "certified") + " best" * line["ship"] if line["certified"] else "–"
    return None


def _cost(row: Row) -> str:
    parts = [f"asks {row['member']} about {percent(row['asked'], 0)}%"] if row["member"] else []
    if row["input_tokens"] is not None and row["output_tokens"] is not None:
        parts.append(f"{row['input_tokens']:,.0f} tokens in and {row['output_tokens']:,.1f} out")
    if row["request_seconds"] is not None:
        parts.append(f"{1000 * row['request_seconds']:,.0f} ms of requests")
    return "; ".join(parts)
