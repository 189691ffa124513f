"""The methods ranked, with intervals and ties."""

from calibrant.dashboards.blocks import PER_MODEL, PER_SHIFT, Block, Row, Section, Source, percent

_METRICS = {
    "accuracy": "Accuracy ↑",
    "ece": "ECE ↓",
    "brier_top": "Top-label Brier ↓",
    "aurc": "AURC ↓",
    "auroc": "AUROC ↑",
    "prauc": "PRAUC ↑",
    "fpr95": "FPR95 ↓",
}
_SETTINGS = {"test": "clean", "noise_mean": "noisy", "traffic": "traffic"}
_MARKS = {"best": " best", "tie": " tie", "behind": ""}
_METHODS = {
    "uncalibrated": "the model's own confidence",
    "ts": "temperature scaling: softens or sharpens every answer alike",
    "ts_ece": "temperature scaling, fitted for the lowest ECE",
    "ts_ece_traffic": "temperature scaling, fitted for the lowest ECE on traffic with out-of-scope messages",
    "dac": "distance-aware calibration: lowers confidence far from the training texts",
    "ts_dac": "temperature scaling, then distance-aware calibration",
    "dac_plus": "learns from several distances how far to lower each confidence",
    "density_ts": "a temperature that rises far from the training texts",
    "platt": "a logistic curve from the model's confidence to the chance of being right",
    "platt_traffic": "the same curve, fitted on traffic with out-of-scope messages",
    "isotonic": "a rising staircase from the model's confidence to the chance of being right",
}
_TRAININGS = {
    "sngp": "; the model is retrained with a Gaussian-process head (SNGP)",
    "label_smoothing": "; the model is retrained with softened labels",
}


def ranked_rows(source: Source) -> tuple[list[Row], str]:
    """Best first, with their SQL."""
    sql = f"""SELECT suite, dataset, model, eval_set, series, training, method, n, value, low, high, floor, rank,
       CASE WHEN (eval_set, metric) = ('traffic', 'brier') THEN 'brier_top' ELSE metric END AS metric,
       behind_by, behind_low, behind_high
FROM leaderboard WHERE {source.suite} ORDER BY behind_by, series"""
    return [row for row in source.fetch(sql) if row["metric"] in _METRICS], sql


def leaderboard(rows: list[Row], sql: str) -> Section:
    return Section("Leaderboard", [_overview(rows, sql), _of_one_shift(rows, sql)])


def is_single_noise(eval_set: str) -> bool:
    return eval_set.rpartition("-")[2].isdigit()


def _overview(rows: list[Row], sql: str) -> Block:
    lines: dict[tuple[str, ...], Row] = {}
    columns = dict.fromkeys(["Method", *(f"ECE, {name} ↓" for name in _SETTINGS.values())])
    for row in sorted(rows, key=lambda row: (row["metric"] != "ece", row["method"] != "uncalibrated", row["series"])):
        if row["metric"] in ("ece", "auroc") and not is_single_noise(row["eval_set"]):
            setting = _SETTINGS.get(row["eval_set"], row["eval_set"])
            heading = f"ECE, {setting} ↓" if row["metric"] == "ece" else "AUROC ↑"
            line = _line(lines, row, PER_MODEL)
            line[heading], columns[heading] = percent(row["value"]) + _MARKS[row["rank"]], None
            line["What it is"] = _described(row)
    explanation = (
        "Percent. ECE is the average gap between confidence and accuracy. AUROC is how well out-of-scope text is told "
        "apart, where 50 is guessing. “Tie” means level with the best, within chance. Brackets after a method hold "
        "its variant: the training, the distance, or the source of its out-of-domain (OOD) rows."
    )
    shown = [*columns, "What it is"]
    return Block("overview", "table", "At a glance", explanation, sql, PER_MODEL, list(lines.values()), shown)


def _described(row: Row) -> str:
    method, training = (row[key].partition("(")[0] for key in ("method", "training"))
    return (_METHODS.get(method, "") + _TRAININGS.get(training, "")).removeprefix("; ")


def _of_one_shift(rows: list[Row], sql: str) -> Block:
    lines: dict[tuple[str, ...], Row] = {}
    for row in sorted(rows, key=lambda row: row["metric"] not in ("brier_top", "auroc")):
        line, mark = _line(lines, row, PER_SHIFT), "" if row["metric"] == "accuracy" else _MARKS[row["rank"]]
        line[_METRICS[row["metric"]]] = f"{percent(row['value'])} ({percent(row['low'])}–{percent(row['high'])}){mark}"
        if row["metric"] == "ece":
            line["ECE if perfect"] = percent(row["floor"])
    headings = list(_METRICS.values())
    explanation = (
        "Percent, with 95% bootstrap intervals. “If perfect” is the ECE that chance alone leaves at this many rows. "
        "AURC is the average error as more answers are accepted. Choose the out-of-scope rows above for AUROC, PRAUC "
        "(average precision) and FPR95 (those let in while 95% of in-scope rows are kept)."
    )
    columns = ["Method", *headings[:2], "ECE if perfect", *headings[2:]]
    return Block("leaderboard", "table", "In detail", explanation, sql, PER_SHIFT, list(lines.values()), columns)


def _line(lines: dict[tuple[str, ...], Row], row: Row, by: tuple[str, ...]) -> Row:
    start = {key: row[key] for key in by} | {"Method": row["series"]}
    return lines.setdefault(tuple(start.values()), start)
