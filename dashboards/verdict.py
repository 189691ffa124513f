"""The verdict in plain words."""

from collections import defaultdict
from collections.abc import Iterator

from calibrant.calibration.wording import described, no_threshold
from calibrant.certificate import Certificate
from calibrant.dashboards.blocks import PER_MODEL, Block, Row, Section, Source, percent
from calibrant.dashboards.leaderboard import is_single_noise

# What to judge by, most lifelike first. Any other set is another domain, and comes after these two.
_SETTINGS = {"traffic": "traffic with out-of-scope messages", "noise_mean": "noisy text", "test": "clean text"}


def verdict(source: Source, rows: list[Row], sql: str) -> Section:
    """`rows` are the leaderboard's, best first."""
    return Section("Verdict", [_choice(source), _verdict(rows, sql), _thousand(source)])


def _choice(source: Source) -> Block:
    sql = f"""SELECT suite, dataset, model, series, validation_brier, chosen, clearly_behind, training
FROM featured_cells WHERE {source.suite} ORDER BY validation_brier, NOT chosen, series"""
    models: dict[tuple[str, ...], list[Row]] = defaultdict(list)
    for row in source.fetch(sql):
        models[tuple(row[key] for key in PER_MODEL)].append(row)
    words = [
        dict(zip(PER_MODEL, key, strict=True)) | {"text": sentence}
        for key, cells in models.items()
        for sentence in _headline(cells)
    ]
    return Block("choice", "words", "", "", sql, PER_MODEL, words)


def _verdict(rows: list[Row], sql: str) -> Block:
    rankings: dict[tuple[str, ...], dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        if row["metric"] in ("brier_top", "auroc") and not is_single_noise(row["eval_set"]):
            rankings[tuple(row[key] for key in PER_MODEL)][row["eval_set"]].append(row)
    words = [
        dict(zip(PER_MODEL, key, strict=True)) | {"text": sentence}
        for key, by_set in rankings.items()
        for sentence in _sentences(by_set)
    ]
    explanation = (
        "The top-label Brier score is the mean squared gap between the stated confidence and being right. "
        "These rankings are on test rows, and do not decide the choice above."
    )
    return Block("verdict", "words", "", explanation, sql, PER_MODEL, words)


def _sentences(by_set: dict[str, list[Row]]) -> Iterator[str]:
    order = sorted(by_set.keys() - {"out_of_scope"}, key=lambda name: (name == "test", name != "traffic", name))
    for name in order:
        best, *others = by_set[name]
        setting = _SETTINGS.get(name, f"the other domain, {name}")
        baseline = next((row for row in others if row["series"] == "uncalibrated"), None)
        against = f", against {percent(baseline['value'])}% with no calibration" if baseline else ""
        score = f"{percent(best['value'])}%{against}"
        lowest = f"{best['series']} has the lowest top-label Brier score, {score}"
        yield f"On test rows of {setting}, {lowest}.{_lead(others)}"
    if "out_of_scope" in by_set:
        best, *others = by_set["out_of_scope"]
        score = f"an AUROC of {percent(best['value'])}%"
        yield f"{best['series']} is best at spotting out-of-scope text, with {score}.{_lead(others)}"


def _headline(cells: list[Row]) -> list[str]:
    if not (best := next((cell for cell in cells if cell["chosen"]), None)):
        return ["This run chose no method.", "Run its suite again, with enough validation rows, to have one chosen."]
    rivals = (cell for cell in cells if cell["training"] == best["training"] and cell is not best)
    level = [cell["series"] for cell in rivals if cell["clearly_behind"] is False]
    score = (
        f"It has the lowest top-label Brier score on held-out validation rows, {percent(best['validation_brier'])}%."
    )
    return [f"Use {best['series']}.", score + (f" Within chance of it: {', '.join(level)}." if level else "")]


def _lead(others: list[Row]) -> str:
    if not others:
        return ""
    second = others[0]
    gap, low, high = (percent(second[key], 2) for key in ("behind_by", "behind_low", "behind_high"))
    judgement = "a tie" if second["rank"] == "tie" else "more than chance"
    return f" Its lead over {second['series']} is {gap} points (95% interval {low} to {high}): {judgement}."


def _thousand(source: Source) -> Block:
    sql = f"""SELECT * FROM thresholds JOIN (SELECT run_id, cell, seed, series, chosen FROM featured_cells)
USING (run_id, cell, seed, series) WHERE {source.suite}
QUALIFY row_number() OVER (
    PARTITION BY suite, dataset, model ORDER BY chosen IS NOT TRUE, method <> 'dac_plus', series) = 1"""
    words = [{key: row[key] for key in PER_MODEL} | {"text": _fate(row)} for row in source.fetch(sql)]
    return Block("thousand", "words", "What happens to 1,000 messages", "", sql, PER_MODEL, words)


def _fate(row: Row) -> str:
    certificate = Certificate.from_json(row)
    if not certificate.certified:
        return f"With {row['series']}: {no_threshold(certificate)}"
    rule = f"With {row['series']}: {' '.join(described(certificate))}"
    if row["test_error"] is None:
        return rule
    accepted, rejected = round(1000 * row["test_accepted"]), round(1000 * row["test_rejected"])
    return (
        f"{rule} Of 1,000 messages, {accepted} are accepted, {round(accepted * row['test_error'])} of them wrongly; "
        f"{1000 - accepted - rejected} are asked again; {rejected} are rejected."
    )
