"""The sections that a report opens with: four answers, then what is certified and an explorer of other thresholds."""

import math
import re
from collections.abc import Iterator
from functools import partial

from calibrant.calibration.candidates import SELECTORS
from calibrant.calibration.summaries import described, no_threshold, threshold_in_words
from calibrant.certificate import Certificate
from calibrant.dashboards import charts
from calibrant.dashboards.blocks import (
    KEYS,
    PER_MODEL,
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
from calibrant.storage.runs.readiness import MODELS, reason_to_wait

_CERTIFICATES = "FROM certificates ORDER BY max_error"
_CHOICE = f"""SELECT {KEYS}, training, series, validation_brier, chosen, clearly_behind
FROM featured_cells ORDER BY validation_brier IS NULL, choice_loss, series"""
_SHARES = """SELECT *, (SELECT list({'seed': seed, 'split_seed': split_seed, 'certified': certified,
                          'accepted': test_accepted} ORDER BY split_seed, seed) FROM thresholds t
           WHERE (t.run_id, t.dataset, t.model, t.series) = (c.run_id, c.dataset, c.model, c.series)) AS by_seed
FROM certificates c ORDER BY max_error"""
_MODELS = f"(FROM {MODELS} SEMI JOIN featured_cells USING (run_id, {KEYS}))"
_BASELINE = f"""SELECT {KEYS}, run_id, training, baseline_run_id, outcome, detail, is_baseline, is_uncompared,
       list(DISTINCT dataset || ', ' || model) FILTER (outcome = 'worse') OVER (PARTITION BY suite) AS worse_models
FROM {_MODELS} LEFT JOIN baseline_checks USING (run_id, {KEYS})
ORDER BY outcome <> 'worse', outcome NOT IN ('unsettled', 'not_compared'), training"""
# Each model's certificates, with all that `export_command` and `reason_to_wait` read.
READINESS = f"""SELECT *,
       (SELECT count(*) FROM failures
        WHERE run_id = (SELECT arg_max(run_id, started_at) FROM runs WHERE suite = m.suite)) AS failures,
       (SELECT count(*) FROM checkpoints WHERE run_id = m.run_id) AS checkpoints,
       (SELECT count(DISTINCT split_seed) FROM checkpoints WHERE run_id = m.run_id) AS splits
FROM {_MODELS} m LEFT JOIN ({_CERTIFICATES}) USING (run_id, {KEYS})"""
_EXPLORER = f"""SELECT {KEYS}, d.accept_at, decision, n_right, d.n_wrong, n_out_of_scope, oos_rate,
       min(max_error) FILTER (certified AND c.accept_at = d.accept_at) AS certified_error
FROM decision_counts d JOIN certificates c USING ({KEYS})
GROUP BY ALL ORDER BY d.accept_at, decision"""
_OUTCOMES = {
    None: "No earlier run to compare.",
    "worse": "Yes. It is worse than the baseline.",
    "unsettled": "Perhaps. It lost more than the tolerance, on too few rows to be sure.",
    "not_worse": "No.",
    "unchanged": "No. Nothing has changed.",
    "not_compared": "Unknown. It could not be compared.",
}


def answers(make: BlockMaker) -> Iterator[Block]:
    brier = "The Brier score is the mean squared gap between the stated confidence and being right."
    none = "Nothing is certified for this model. Run its suite again, which trains nothing that it has."
    yield make.words(About("choice", "Which method?", PER_MODEL, brier), _CHOICE, _method)
    yield make.words(About("thousand", "How much traffic can be accepted?", PER_MODEL, "", none), _SHARES, _share)
    yield make.words(About("baseline", "Has it got worse?", PER_MODEL, seeds="all"), _BASELINE, _since_baseline)
    yield make.words(About("next", "What next?", PER_MODEL), READINESS, partial(_next_steps, make.store))


def thresholds(make: BlockMaker) -> Iterator[Block]:
    none = "This model has no thresholds. The answer on traffic, at the top, says why."
    explanation = (
        "The chosen method, on the rows that its certificate was measured on. Only the diamonds are certified, and "
        "only at the share out of scope that was stated. Every other point is a measurement, with no promise. "
        "Click a point to try it. The last three columns divide each decision's own messages."
    )
    about = About("explorer", "Try a threshold", PER_MODEL, explanation, none)
    yield Block(about, "explorer", _EXPLORER, _with_commands(make, make.fetch(_EXPLORER)), spec=charts.explorer())

    cells: Cells = {
        "Errors at most %": in_percent("max_error"),
        "Accept from": lambda row: threshold_in_words(row["accept_at"], 4) if row["certified"] else "not certified",
        "Accepted %": lambda row: in_percent("test_accepted")(row) if row["certified"] else "",
        "Errors seen %": in_percent("test_error"),
        "More labels needed": lambda row: row["labels_needed"] or ("" if row["certified"] else "out of reach"),
    }
    about = About("certificates", "What can be certified", PER_MODEL, "With the chosen method.", none)
    yield make.table(about, f"FROM ({_CERTIFICATES}) WHERE max_error IS NOT NULL", cells, _shared_risk)
    yield make.words(About("certificate", "The certificate", PER_MODEL), _CERTIFICATES, _promise)


def _shared_risk(row: Row) -> list[str]:
    note = (
        "The lines share the risk, so that you may pick any after looking. That is why each may accept less than the "
        "same error would if it had been stated beforehand."
    )
    return [note] if row["picked"] else []


def _with_commands(make: BlockMaker, counts: list[Row]) -> list[Row]:
    """Gives each certified point its `command`, and each model's first row what the page needs for the others."""
    levels = {(*map(row.get, PER_MODEL), row["max_error"]): row for row in make.fetch(READINESS)}
    models = {key[:-1]: row for key, row in levels.items()}
    for row in counts:
        key = tuple(map(row.get, PER_MODEL))
        if model := models.pop(key, None):
            row["own_command"] = export_command(model | {"max_error": None, "picked": None}, make.store)
            row |= {"reason_to_wait": reason_to_wait(model), "has_intent_bounds": bool(model["intents"])}
        if row["certified_error"] and row["decision"] == "accept":
            row["command"] = export_command(levels[*key, row["certified_error"]], make.store)
    return counts


def _method(cells: list[Row]) -> Iterator[Paragraph]:
    if not (best := next((cell for cell in cells if cell["chosen"]), None)):
        yield Paragraph("This run chose no method.", "trouble")
        yield Paragraph("Run its suite again, with enough validation rows, to have one chosen.")
        return
    rivals = (cell for cell in cells if cell["training"] == best["training"] and cell is not best)
    level = [cell["series"] for cell in rivals if cell["clearly_behind"] is False]
    score = f"It has the lowest Brier score on held-out validation rows, {percent(best['validation_brier'])}%."
    if len(cells) == 1:
        score = (
            f"It is the suite's only one. Its Brier score on validation rows is {percent(best['validation_brier'])}%."
        )
    elif any(cell["training"] != best["training"] for cell in cells):
        score += " That is among its own variant's methods. Among the model's variants, wrong answers count too."
    yield Paragraph(f"Use {best['series']}.", "headline")
    yield Paragraph(score + (f" Within chance of it: {', '.join(level)}." if level else ""))


def _share(levels: list[Row]) -> Iterator[Paragraph]:
    row = _foremost(levels)
    found = Certificate.from_json(row)
    if not found.certified:
        yield Paragraph("None with a promise, yet.", "trouble")
        yield Paragraph(no_threshold(found))
        yield from _other_seeds(row)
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
    yield from _other_seeds(row)
    if found.held_on_test is False:
        yield Paragraph(f"The test rows had {percent(found.test_error)}% errors, which may be chance.", "trouble")
    if len(levels) > 1:
        yield Paragraph(
            f"The suite states no error, so {len(levels)} were tried at once, and this is the lowest that passed. "
            "An error that the suite states beforehand, as max_error, has the whole risk and accepts more."
        )


def _other_seeds(row: Row) -> Iterator[Paragraph]:
    every = row["by_seed"] or []
    others = [each for each in every if (each["seed"], each["split_seed"]) != (row["seed"], row["split_seed"])]
    name = "seed {seed} of split {split_seed}" if len({each["split_seed"] for each in every}) > 1 else "seed {seed}"
    if refused := [name.format(**each) for each in others if not each["certified"]]:
        yield Paragraph(f"With this method, nothing is certified for {', '.join(refused)}.", "trouble")
    if passed := [each for each in others if each["certified"] and each["accepted"] is not None]:
        shares = ", ".join(f"{percent(each['accepted'])}% for {name.format(**each)}" for each in passed)
        yield Paragraph(f"At the same error, it accepts {shares}.")


def _since_baseline(checks: list[Row]) -> Iterator[Paragraph]:
    first = checks[0]
    if first["is_uncompared"]:
        yield Paragraph("Unknown. This run was never compared with the earlier ones.", "trouble")
        return
    is_trouble = first["outcome"] in ("worse", "unsettled", "not_compared") and not first["is_baseline"]
    yield Paragraph(_OUTCOMES[first["outcome"]], "trouble" if is_trouble else "headline")
    for check in (check for check in checks if check["outcome"]):
        training = f" ({check['training']})" if len(checks) > 1 else ""
        yield Paragraph(f"Against run {check['baseline_run_id']}{training}: {check['detail'] or 'the same results'}.")
    others = sorted(set(first["worse_models"] or ()) - {f"{first['dataset']}, {first['model']}"})
    if first["is_baseline"]:
        yield Paragraph("This run is now the baseline, which later runs are compared with.")
    elif others:
        yield Paragraph(f"Elsewhere in this suite, worse than the baseline: {'; '.join(others)}.", "trouble")


def _next_steps(store: str, levels: list[Row]) -> Iterator[Paragraph]:
    row = _foremost(levels)
    if row["failures"]:
        yield Paragraph(
            f"{row['failures']} step(s) of the suite's last run failed. Mend the causes, which are under "
            "“How it was made”, and run it again: it does only what is missing."
        )
    outcomes = set(row["outcomes"] or ())
    if reason := reason_to_wait(row):
        yield Paragraph(reason)
        if "worse" in outcomes and row["status"] == "completed":
            yield Paragraph("If the loss is meant, make this run the baseline:")
            yield Paragraph(command_line("baseline", row["run_id"], store=store), "command")
    elif row["held_on_test"] is False:
        yield Paragraph("Check that the validation rows are drawn as the test rows are, before you rely on the bound.")
    elif row["certified"]:
        doubt = "Once you are sure that it is no worse than the baseline, export it"
        yield Paragraph(f"{doubt if outcomes & {'unsettled', 'not_compared'} else 'Export it'} with that certificate:")
        yield Paragraph(export_command(row, store), "command")
        yield Paragraph("Once it serves, watch its logs: calibrant monitor FOLDER LOGS.")
    elif row["labels_needed"]:
        yield Paragraph(f"Label about {row['labels_needed']:,} more messages, and run the suite again.")
    else:
        yield Paragraph("Do as the answer on traffic says, and run the suite again. Mistakes shows where it fails.")


def export_command(row: Row, store: str) -> str:
    """For a row of `READINESS`. It ends in a folder that no other model or error is given."""
    options = {"store": store, "method": row["series"], "max_error": row["max_error"], "picked": row["picked"]}
    options |= {key: row[key] for key in SELECTORS if row["splits" if key == "split_seed" else "checkpoints"] > 1}
    name = re.sub(r"[^A-Za-z0-9]+", "-", row["model"])[:30].strip("-")
    which = key_of([row[key] for key in ("run_id", "series", "max_error", *SELECTORS)])[:6]
    return command_line("export", row["run_id"], **options, out=f"bot-{name}-{which}")


def _promise(levels: list[Row]) -> Iterator[Paragraph]:
    if (row := _foremost(levels))["certified"]:
        yield Paragraph(f"For {row['series']}.")
        yield from map(Paragraph, described(Certificate.from_json(row)))
    else:
        yield Paragraph("There is none yet. The answer on traffic, at the top, says what one would take.")


def _foremost(levels: list[Row]) -> Row:
    """Of a model's certificates, the one with the lowest error, or else the one that is nearest to hand."""
    if certified := [row for row in levels if row["certified"]]:
        return min(certified, key=lambda row: row["max_error"])
    return min(levels, key=lambda row: (row["labels_needed"] or math.inf, -(row["max_error"] or 0)))
