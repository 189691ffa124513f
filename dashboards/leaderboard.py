"""The methods ranked on test rows, with intervals and ties."""

from collections.abc import Callable, Iterator

from calibrant.dashboards import charts
from calibrant.dashboards.blocks import (
    KEYS,
    METRIC,
    METRICS,
    PER_MODEL,
    PER_SHIFT,
    SERIES_WITH_SEEDS,
    About,
    Block,
    BlockMaker,
    Cells,
    Paragraph,
    Row,
    in_percent,
    missing_seeds,
    percent,
    with_interval,
)
from calibrant.storage.results.database import quoted

# Any other set is one of the user's own shifts.
_SHORT_NAMES = {"traffic": "traffic", "test": "clean", "noise_mean": "noisy"}
_LONG_NAMES = {"traffic": "traffic with out-of-scope messages", "noise_mean": "noisy text", "test": "clean text"}
_MARKS = {"best": " best", "tie": " tie", "behind": "", None: ""}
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

_FIGURES = f"""(SELECT * REPLACE ({METRIC} AS metric),
        (run_id, dataset, eval_set) IN (SELECT (run_id, dataset, row_set) FROM row_sets WHERE noise IS NOT NULL)
            AS is_noise,
        if(count(*) OVER (PARTITION BY {KEYS}, eval_set, metric) > 1, rank, NULL) AS rank_among_rivals
 FROM leaderboard)"""


def leaderboard(make: BlockMaker) -> Iterator[Block]:
    yield from (_verdict(make), _overview(make), _every_shift(make), _of_one_shift(make))


def _verdict(make: BlockMaker) -> Block:
    sql = f"""SELECT {KEYS}, eval_set, method, series, value, rank, behind_by, behind_low, behind_high,
       seeds, seeds_planned
FROM {_FIGURES} WHERE metric IN ('brier_top', 'auroc') AND NOT is_noise AND rank IS NOT NULL
ORDER BY eval_set = 'out_of_scope', eval_set = 'test', eval_set <> 'traffic', eval_set, behind_by, series"""
    explanation = "These rankings are on test rows, and do not decide the choice of method. With several seeds, "
    explanation += "an interval allows for their spread too."
    none = "The methods cannot be ranked, since no seed has the results of them all."
    return make.words(About("verdict", "", PER_MODEL, explanation, none, "mean"), sql, _rankings)


def _rankings(rows: list[Row]) -> Iterator[Paragraph]:
    for name in dict.fromkeys(row["eval_set"] for row in rows):
        best, *others = (row for row in rows if row["eval_set"] == name)
        series, value = best["series"], percent(best["value"])
        if name == "out_of_scope":
            wins = (
                f"{series} {'is best at spotting' if others else 'spots'} out-of-scope text, with an AUROC of {value}%"
            )
        else:
            setting = _LONG_NAMES.get(name, f"the shift {name}")
            wins = f"On {setting}, {series} has {'the lowest Brier score,' if others else 'a Brier score of'} {value}%"
            if plain := next((row for row in others if row["method"] == "uncalibrated"), None):
                wins += f", against {percent(plain['value'])}% with no calibration"
        yield Paragraph(f"{wins}{missing_seeds(best)}.{_lead(others[0]) if others else ''}")


def _lead(second: Row) -> str:
    if round(second["behind_high"], 4) == 0:
        return f" {second['series']} scores the same."
    gap, low, high = (percent(second[key], 2) for key in ("behind_by", "behind_low", "behind_high"))
    judgement = "a tie" if second["rank"] == "tie" else "more than chance"
    return f" Its lead over {second['series']} is {gap} points (95% interval {low} to {high}): {judgement}."


def _overview(make: BlockMaker) -> Block:
    sql = f"""SELECT {KEYS}, series, l.training, l.method, validation_brier, min(seeds) AS seeds, seeds_planned,
       list({{'metric': metric, 'eval_set': eval_set, 'value': value, 'rank': rank_among_rivals}}
            ORDER BY metric, eval_set) AS figures
FROM {_FIGURES} l LEFT JOIN featured_cells USING ({KEYS}, series)
WHERE NOT is_noise
GROUP BY {KEYS}, series, l.training, l.method, validation_brier, seeds_planned
ORDER BY l.method <> 'uncalibrated', series"""
    found = make.fetch("SELECT DISTINCT suite, eval_set FROM leaderboard")
    names = _SHORT_NAMES | {name: name for name in sorted({row["eval_set"] for row in found} - {*_SHORT_NAMES})}
    cells: Cells = {"Method": _named, "Brier, validation ↓": in_percent("validation_brier")}
    for metric, title in (("brier_top", "Brier"), ("ece", "ECE")):
        cells |= {f"{title}, {short} ↓": _figure(metric, name) for name, short in names.items()}
    cells |= {heading: _figure(metric, "test") for metric, heading in make.added_metrics.items()}
    cells |= {"AUROC ↑": _figure("auroc", "out_of_scope"), "What it is": _described}
    explanation = (
        "Percent. The lowest Brier score on validation rows is chosen, and that column is always the lowest seed's. "
        "ECE is the average gap between confidence and accuracy. AUROC is how well out-of-scope text is told apart, "
        "where 50 is guessing. “Tie” means level with the best, within chance. Brackets after a method hold its "
        "variant: the training, the distance, or the OOD source, whose rows stood for out-of-scope text in its fit."
    )
    return make.table(About("overview", "At a glance", PER_MODEL, explanation, seeds="mean"), sql, cells)


def _named(row: Row) -> str:
    return f"{row['series']}{missing_seeds(row)}"


def _figure(metric: str, eval_set: str) -> Callable[[Row], str]:
    def cell(row: Row) -> str:
        found = (each for each in row["figures"] if (each["metric"], each["eval_set"]) == (metric, eval_set))
        return "".join(percent(each["value"]) + _MARKS[each["rank"]] for each in found)

    return cell


def _described(row: Row) -> str:
    method, training = (row[key].partition("(")[0] for key in ("method", "training"))
    return (_METHODS.get(method, "") + _TRAININGS.get(training, "")).removeprefix("; ")


def _every_shift(make: BlockMaker) -> Block:
    sql = f"""SELECT {KEYS}, method, if(metric = 'ece', 'ECE', 'Brier score') AS figure, value, low, high,
       {SERIES_WITH_SEEDS} AS series,
       if(eval_set = 'test', 'clean', eval_set) AS rows_of
FROM {_FIGURES} WHERE metric IN ('brier_top', 'ece') AND eval_set <> 'noise_mean'
ORDER BY eval_set <> 'test', eval_set <> 'traffic', is_noise, eval_set, series"""
    explanation = "Clean text, traffic, your own shifts, then each noise. Left is better; lines are 95% intervals."
    about = About(
        "shifts", "Every shift and noise", PER_MODEL, explanation, "No method here gives a confidence.", "mean"
    )
    return make.chart(about, sql, charts.dots_by_shift())


def _of_one_shift(make: BlockMaker) -> Block:
    figure = "any_value({'value': value, 'low': low, 'high': high, 'rank': rank_among_rivals})"
    # Numbered, since a user's metric may have any name.
    metrics = {f"figure_{number}": name for number, name in enumerate(make.added_metrics)}
    metrics, headings = {name: name for name in METRICS} | metrics, METRICS | make.added_metrics
    figures = ",\n       ".join(f"{figure} FILTER (metric = {quoted(name)}) AS {key}" for key, name in metrics.items())
    sql = f"""FROM (SELECT {KEYS}, eval_set, series, max(n) AS n, min(seeds) AS seeds, seeds_planned,
       any_value(floor) FILTER (metric = 'ece') AS ece_floor,
       {figures}
FROM {_FIGURES} GROUP BY ALL) ORDER BY brier_top.value, auroc.value DESC, series"""
    cells: Cells = {"Method": _named, "Rows": "n"}
    for key, name in metrics.items():
        cells[headings[name]] = _ranked(key)
        cells |= {"ECE if perfect": in_percent("ece_floor")} if name == "ece" else {}
    explanation = (
        "Percent, with 95% bootstrap intervals. “If perfect” is the ECE that chance alone leaves at this many rows. "
        "AURC is the average error as more answers are accepted. Choose the out-of-scope rows above for AUROC, PRAUC "
        "(average precision) and FPR95 (those let in while 95% of in-scope rows are kept)."
    )
    return make.table(About("leaderboard", "In detail", PER_SHIFT, explanation, seeds="mean"), sql, cells)


def _ranked(metric: str) -> Callable[[Row], str]:
    def cell(row: Row) -> str:
        if (figure := row[metric]) is None:
            return ""
        # No method changes the accuracy, so none is best at it.
        mark = "" if metric == "accuracy" else _MARKS[figure["rank"]]
        return with_interval(figure["value"], figure["low"], figure["high"]) + mark

    return cell
