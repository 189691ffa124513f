"""The four answers that a report opens with."""

import shlex
from collections.abc import Iterator
from functools import partial

from calibrant.calibration.candidates import SELECTORS
from calibrant.calibration.summaries import no_threshold
from calibrant.certificate import Certificate
from calibrant.dashboards.blocks import KEYS, PER_MODEL, About, Paragraph, Row, Section, Source, percent
from calibrant.dashboards.thresholds import CERTIFICATES, foremost

_CHOICE = f"""SELECT {KEYS}, training, series, validation_brier, chosen, clearly_behind
FROM featured_cells ORDER BY validation_brier, series"""
_MODELS = f"(SELECT DISTINCT run_id, {KEYS} FROM featured_cells)"
_BASELINE = f"""SELECT {KEYS}, run_id, training, baseline_run_id, outcome, detail,
       run_id IN (SELECT run_id FROM baselines) AS is_baseline,
       list(DISTINCT dataset || ', ' || model) FILTER (outcome = 'worse') OVER (PARTITION BY suite) AS worse_models
FROM {_MODELS} LEFT JOIN baseline_checks USING (run_id, {KEYS})
ORDER BY outcome <> 'worse', outcome NOT IN ('unsettled', 'not_compared'), training"""
_NEXT = f"""SELECT *,
       (SELECT count(*) FROM failures
        WHERE run_id = (SELECT arg_max(run_id, started_at) FROM runs WHERE suite = m.suite)) AS failures,
       (run_id, dataset, model) IN (SELECT (run_id, dataset, model) FROM baseline_checks WHERE outcome = 'worse')
           AND run_id NOT IN (SELECT run_id FROM baselines) AS is_worse,
       (SELECT count(*) FROM checkpoints WHERE run_id = m.run_id) AS checkpoints
FROM {_MODELS} m LEFT JOIN ({CERTIFICATES}) USING (run_id, {KEYS})"""
_OUTCOMES = {
    "worse": "Yes. It is worse than the baseline.",
    "unsettled": "Perhaps. It lost more than the tolerance, on too few rows to be sure.",
    "not_worse": "No.",
    "unchanged": "No. Nothing has changed.",
    "not_compared": "Unknown. It could not be compared.",
}


def answers(source: Source) -> Section:
    brier = "The Brier score is the mean squared gap between the stated confidence and being right."
    none = "Nothing is certified for this model. Run its suite again, which trains nothing that it has."
    blocks = [
        source.words(About("choice", "Which method?", PER_MODEL, brier), _CHOICE, _method),
        source.words(About("thousand", "How much traffic can be accepted?", PER_MODEL, "", none), CERTIFICATES, _share),
        source.words(About("baseline", "Has it got worse?", PER_MODEL), _BASELINE, _since_baseline),
        source.words(About("next", "What next?", PER_MODEL), _NEXT, partial(_next_steps, source.store)),
    ]
    return Section("Answers", blocks)


def _method(cells: list[Row]) -> Iterator[Paragraph]:
    if not (best := next((cell for cell in cells if cell["chosen"]), None)):
        yield Paragraph("This run chose no method.", "trouble")
        yield Paragraph("Run its suite again, with enough validation rows, to have one chosen.")
        return
    rivals = (cell for cell in cells if cell["training"] == best["training"] and cell is not best)
    level = [cell["series"] for cell in rivals if cell["clearly_behind"] is False]
    score = f"It has the lowest Brier score on held-out validation rows, {percent(best['validation_brier'])}%."
    yield Paragraph(f"Use {best['series']}.", "headline")
    yield Paragraph(score + (f" Within chance of it: {', '.join(level)}." if level else ""))


def _share(levels: list[Row]) -> Iterator[Paragraph]:
    row = foremost(levels)
    found = Certificate.from_json(row)
    if not found.certified:
        yield Paragraph("None with a promise, yet.", "trouble")
        yield Paragraph(no_threshold(found))
        return
    share = "Some" if found.test_accepted is None else f"{percent(found.test_accepted)}%"
    yield Paragraph(f"{share}, with at most {percent(found.max_error)}% errors.", "headline")
    if found.test_accepted is not None:
        accepted, rejected = round(1000 * found.test_accepted), round(1000 * (found.test_rejected or 0))
        yield Paragraph(
            f"Of 1,000 messages, {percent(found.oos_rate, 0)}% of them out of scope, {row['series']} accepts "
            f"{accepted}, {round(accepted * (found.test_error or 0))} of them wrongly. It clarifies "
            f"{round(1000 * (found.test_clarified or 0))} and rejects {rejected}."
        )
    if found.held_on_test is False:
        yield Paragraph(
            f"The test rows had {percent(found.test_error)}% errors, which chance could explain.", "trouble"
        )
    if len(levels) > 1:
        yield Paragraph(
            f"The suite states no error, so {len(levels)} were tried at once, and this is the lowest that passed. "
            "One error on its own is tested less strictly, so a lower one may pass too: try it with "
            "calibrant thresholds --max-error."
        )


def _since_baseline(checks: list[Row]) -> Iterator[Paragraph]:
    first = checks[0]
    is_trouble = first["outcome"] in ("worse", "unsettled", "not_compared") and not first["is_baseline"]
    yield Paragraph(
        _OUTCOMES.get(first["outcome"], "No earlier run to compare."), "trouble" if is_trouble else "headline"
    )
    for check in (check for check in checks if check["outcome"]):
        training = f" ({check['training']})" if len(checks) > 1 else ""
        yield Paragraph(f"Against run {check['baseline_run_id']}{training}: {check['detail'] or 'the same results'}.")
    others = sorted(set(first["worse_models"] or ()) - {f"{first['dataset']}, {first['model']}"})
    if first["is_baseline"]:
        yield Paragraph("This run is now the baseline, which later runs are compared with.")
    elif others:
        yield Paragraph(f"Elsewhere in this suite, worse than the baseline: {'; '.join(others)}.", "trouble")


def _next_steps(store: str, levels: list[Row]) -> Iterator[Paragraph]:
    row = foremost(levels)
    if row["failures"]:
        yield Paragraph(
            f"{row['failures']} step(s) of the suite's last run failed. Mend the causes, which are under "
            "“How it was made”, and run it again: it does only what is missing."
        )
    if row["is_worse"]:
        yield Paragraph("Find what changed before you ship it. If the loss is meant, make this run the baseline:")
        yield Paragraph(shlex.join(["calibrant", "baseline", row["run_id"], "--store", store]), "command")
    elif row["held_on_test"] is False:
        yield Paragraph("Check that the validation rows are drawn as the test rows are, before you rely on the bound.")
    elif row["certified"]:
        yield Paragraph("Export it with that certificate:")
        yield Paragraph(_export_command(row, store, is_one_of_many=len(levels) > 1), "command")
        yield Paragraph("Once it serves, watch its logs: calibrant monitor FOLDER LOGS --time COLUMN --every week.")
    elif row["labels_needed"]:
        yield Paragraph(f"Label about {row['labels_needed']:,} more messages, and run the suite again.")
    else:
        yield Paragraph(
            "Do as the answer on traffic says, and run the suite again. Mistakes shows where the model fails."
        )


def _export_command(row: Row, store: str, is_one_of_many: bool) -> str:
    words = [
        "calibrant",
        "export",
        row["run_id"],
        "--store",
        store,
        "--out",
        f"bot-{row['run_id']}",
        f"--method={row['series']}",
    ]
    words += ["--max-error", f"{row['max_error']:g}"]
    # The levels hold all at once only at their own, higher confidence.
    words += ["--confidence", f"{row['confidence']:g}"] if is_one_of_many and not row["on_traffic"] else []
    words += [f"--{key}={row[key]}" for key in SELECTORS] if row["checkpoints"] > 1 else []
    return shlex.join(words)
