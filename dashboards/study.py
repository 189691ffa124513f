"""What a paper is written from: the table of methods by datasets, and a figure for each swept setting."""

import json
from collections import Counter
from collections.abc import Callable, Iterator

from calibrant.dashboards import charts
from calibrant.dashboards.blocks import (
    KEYS,
    METRIC,
    METRICS,
    PER_SHIFT,
    About,
    Block,
    BlockMaker,
    Cells,
    Row,
    missing_seeds,
    with_spread,
)
from calibrant.storage.results.database import quoted

# The start of the name of a setting's figure.
SWEEP = "sweep-"
_SHOWN = ("accuracy", "ece", "brier_top", "auroc", "fpr95")
_SETTINGS = "SELECT setting, list(DISTINCT setting_value) AS ticks FROM sweeps GROUP BY ALL ORDER BY setting"
_MOST_LINES, _MOST_LETTERS_ON_AN_AXIS = 16, 36


def across_datasets(make: BlockMaker) -> Iterator[Block]:
    # A heading ends in a space, so that no dataset's name is taken for another key of a row.
    datasets = {
        f"{row['dataset']} ": row["dataset"] for row in make.fetch("SELECT DISTINCT dataset FROM cells ORDER BY ALL")
    }
    sql = f"""SELECT suite, model, eval_set, figure, series, average_rank, datasets, datasets_needed, p_value, verdict,
       seeds_planned, list({{'dataset': dataset, 'mean': mean, 'spread': spread, 'seeds': seeds}}) AS by_dataset
FROM ({_shown(make, "main_table", "suite, dataset, model")})
GROUP BY ALL ORDER BY min(place), average_rank, series"""
    cells: Cells = {"Figure": "figure", "Method": "series"}
    cells |= {heading: _in_dataset(name, with_spread) for heading, name in datasets.items()}
    cells["Average rank"] = lambda row: row["average_rank"] and f"{row['average_rank']:.2f}"
    cells["Against the first"] = _verdict
    explanation = (
        "Test rows. A method whose settings were swept has those that were best on validation rows. Ranks and tests "
        "are over the datasets that have every method. The test is Wilcoxon's signed-rank test, with Holm's "
        "correction for every pair of methods."
    )
    none = "No method has one of the table's figures on these rows."
    about = About("main-table", "Methods by datasets", ("suite", "model", "eval_set"), explanation, none, "mean")
    yield make.table(about, sql, cells, _notes)

    sql = """SELECT suite, model, series, list({'dataset': dataset, 'chosen': chosen_settings}) AS by_dataset
FROM (SELECT DISTINCT suite, model, series, dataset, chosen_settings FROM main_table WHERE chosen_settings IS NOT NULL)
GROUP BY ALL ORDER BY series"""
    cells = {"Method": "series"} | {heading: _in_dataset(name, _chosen) for heading, name in datasets.items()}
    explanation = "Each seed chooses on its own validation rows. Brackets hold the number of seeds that agree."
    about = About(
        "chosen-settings", "The settings in that table", ("suite", "model"), explanation, "None was swept.", "all"
    )
    yield make.table(about, sql, cells)


def sweeps(make: BlockMaker) -> Iterator[Block]:
    explanation = (
        "Test rows; bars are one standard deviation over seeds. A ring marks what a seed chose on validation rows. "
        f"Of more than {_MOST_LINES} lines, those with rings come first, and the view `sweeps` has the rest."
    )
    for found in make.fetch(_SETTINGS):
        setting = found["setting"]
        swept = f"""(SELECT *, sum(times_best) OVER (PARTITION BY {KEYS}, series) AS rings
      FROM sweeps WHERE setting = {quoted(setting)})"""
        sql = f"""SELECT {KEYS}, eval_set, figure, method, series, setting_value, position, times_best, seeds,
       seeds_planned, mean, mean - spread AS low, mean + spread AS high
FROM ({_shown(make, swept, f"{KEYS}, series")})
QUALIFY dense_rank() OVER (PARTITION BY {KEYS} ORDER BY rings DESC, series) <= {_MOST_LINES}
ORDER BY place, series, position"""
        rows = [row | {"seeds_note": missing_seeds(row).strip(" ()")} for row in make.fetch(sql)]
        is_crowded = len(found["ticks"]) * max(map(len, found["ticks"])) > _MOST_LETTERS_ON_AN_AXIS
        none = "This suite does not vary it for this dataset and model."
        about = About(SWEEP + setting, f"The effect of {setting}", PER_SHIFT, explanation, none, "mean")
        spec = charts.sweep(setting, is_crowded, was_chosen=any(row["times_best"] for row in rows))
        yield Block(about, "chart", sql, rows, spec=spec)

    sql = f"""SELECT {KEYS}, eval_set, series, seeds_planned,
       list({{'figure': figure, 'mean': mean, 'spread': spread, 'seeds': seeds}}) AS figures
FROM ({_shown(make, "(FROM over_seeds WHERE ablation)", KEYS)})
GROUP BY ALL ORDER BY min((method, training, distance, ood_source, ood_size))"""
    cells: Cells = {"Method": "series"} | {heading: _of_figure(heading) for heading in _headings(make).values()}
    explanation, none = "Percent; ± is the standard deviation over seeds.", "This dataset and model have none."
    yield make.table(About("ablations", "Every ablation", PER_SHIFT, explanation, none, "mean"), sql, cells)


def _headings(make: BlockMaker) -> dict[str, str]:
    return {name: METRICS[name] for name in _SHOWN} | make.added_metrics


def _shown(make: BlockMaker, source: str, compared: str) -> str:
    """SQL for the source's rows of the metrics that are shown, each with its heading as `figure`.

    No method changes the accuracy, so it is left out where it is equal among the rows that share `compared`.
    """
    headings = ", ".join(
        f"({place}, {quoted(name)}, {quoted(heading)})" for place, (name, heading) in enumerate(_headings(make).items())
    )
    return f"""FROM (SELECT *, max(mean) OVER same - min(mean) OVER same > 1e-9 AS differs
      FROM {source} JOIN (VALUES {headings}) AS shown(place, name, figure) ON name = {METRIC}
      WINDOW same AS (PARTITION BY {compared}, eval_set, metric))
QUALIFY metric <> 'accuracy' OR bool_or(differs) OVER (PARTITION BY suite, model, metric)"""


def _in_dataset(dataset: str, text: Callable[[Row], str]) -> Callable[[Row], str]:
    return lambda row: "".join(text(row | each) for each in row["by_dataset"] if each["dataset"] == dataset)


def _of_figure(heading: str) -> Callable[[Row], str]:
    return lambda row: "".join(with_spread(row | each) for each in row["figures"] if each["figure"] == heading)


def _chosen(row: Row) -> str:
    def listed(swept: str) -> str:
        return ", ".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in json.loads(swept).items())

    chosen = Counter[str](row["chosen"])
    return "; ".join(f"{listed(swept)} ({seeds})" for swept, seeds in chosen.most_common())


def _verdict(row: Row) -> str:
    if row["verdict"] not in ("best", "tie", "behind"):
        return ""
    return str(row["verdict"]) + ("" if row["p_value"] is None else f" (p = {row['p_value']:.2g})")


def _notes(row: Row) -> list[str]:
    seeds, datasets = row["seeds_planned"] or 1, row["datasets"]
    notes = [f"Percent: mean ± standard deviation over {seeds} seeds." if seeds > 1 else "Percent, with one seed."]
    if row["verdict"] == "too few datasets":
        notes.append(f"Too few datasets to test: {datasets}, where these methods need {row['datasets_needed']}.")
    elif row["verdict"] == "not tested":
        notes.append("Not tested across datasets yet: run the suite again.")
    elif row["verdict"]:
        notes.append(f"Wilcoxon signed-rank tests over {datasets} datasets, with Holm's correction.")
    return notes
