"""The verdict in plain words."""

from collections import defaultdict
from collections.abc import Iterator

from calibrant.dashboards.blocks import PER_MODEL, Block, Row, Section, Source, percent
from calibrant.dashboards.leaderboard import is_single_noise

# What to judge by, most lifelike first. Any other set is another domain, and comes after these two.
_SETTINGS = {"traffic": "traffic with out-of-scope messages", "noise_mean": "noisy text", "test": "clean text"}


def verdict(source: Source, rows: list[Row], sql: str) -> Section:
    """`rows` are the leaderboard's, best first."""
    return Section("Verdict", [_verdict(rows, sql), _thousand(source)])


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
        "The Brier score is the mean squared gap between the stated confidence and being right; lower is better. "
        "Methods are ranked on test rows, so a narrow winner's own figure is a little flattering."
    )
    return Block("verdict", "words", "", explanation, sql, PER_MODEL, words)


def _sentences(by_set: dict[str, list[Row]]) -> Iterator[str]:
    order = sorted(by_set.keys() - {"out_of_scope"}, key=lambda name: (name == "test", name != "traffic", name))
    for position, name in enumerate(order):
        best, *others = by_set[name]
        setting = _SETTINGS.get(name, f"the other domain, {name}")
        if position == 0:
            yield _headline(best, others, setting)
        baseline = next((row for row in others if row["series"] == "uncalibrated"), None)
        against = f", against {percent(baseline['value'])}% with no calibration" if baseline else ""
        score = f"{percent(best['value'])}%{against}"
        yield f"On {setting}, {best['series']} has the lowest Brier score, {score}.{_lead(others)}"
    if "out_of_scope" in by_set:
        best, *others = by_set["out_of_scope"]
        score = f"an AUROC of {percent(best['value'])}%"
        yield f"{best['series']} is best at spotting out-of-scope text, with {score}.{_lead(others)}"


def _headline(best: Row, others: list[Row], setting: str) -> str:
    tied = [row["series"] for row in others if row["rank"] == "tie"]
    if "uncalibrated" in (best["series"], *tied):
        return f"No method is clearly better than the uncalibrated model on {setting}."
    return f"Use {best['series']}" + (f", or {' or '.join(tied[:2])}: they tie." if tied else ".")


def _lead(others: list[Row]) -> str:
    if not others:
        return ""
    second = others[0]
    gap, low, high = (percent(second[key], 2) for key in ("behind_by", "behind_low", "behind_high"))
    judgement = "a tie" if second["rank"] == "tie" else "more than chance"
    return f" Its lead over {second['series']} is {gap} points (95% interval {low} to {high}): {judgement}."


def _thousand(source: Source) -> Block:
    sql = f"""SELECT * FROM thresholds WHERE {source.suite} AND cell IN (SELECT cell FROM featured_cells)
QUALIFY row_number() OVER (
    PARTITION BY suite, dataset, model ORDER BY method <> 'dac_plus', NOT certified, series) = 1"""
    words = [{key: row[key] for key in PER_MODEL} | {"text": _fate(row)} for row in source.fetch(sql)]
    return Block("thousand", "words", "What happens to 1,000 messages", "", sql, PER_MODEL, words)


def _fate(row: Row) -> str:
    limit = f"{percent(row['max_error'])}% errors"
    if not row["certified"]:
        return f"With {row['series']}, no threshold is certified for {limit}: {row['advice']}."
    rule = (
        f"With {row['series']}, accept at a confidence of {percent(row['accept_at'])}% and reject below "
        f"{percent(row['reject_below'])}%, for at most {limit} among the accepted."
    )
    if row["test_error"] is None:
        return rule
    accepted, rejected = round(1000 * row["test_accepted"]), round(1000 * row["test_rejected"])
    return (
        f"{rule} Of 1,000 messages, {accepted} are accepted, {round(accepted * row['test_error'])} of them wrongly; "
        f"{1000 - accepted - rejected} are asked again; {rejected} are rejected."
    )
