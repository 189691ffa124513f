"""The sections that show how the methods behave: reliability, the paper's figures, and the reasons."""

from collections.abc import Iterator

from calibrant.dashboards import charts
from calibrant.dashboards.blocks import (
    KEYS,
    PER_MODEL,
    PER_SHIFT,
    SERIES_WITH_SEEDS,
    About,
    Block,
    BlockMaker,
    Cells,
    in_percent,
    with_spread,
)
from calibrant.dashboards.charts import number, share

_FEATURED = f"({KEYS}, cell) IN (SELECT ({KEYS}, cell) FROM featured_cells)"
_LEVEL = number("noise_level", "Noise level (0 is clean)", format="d")
_PAPER = "“Distance-aware Calibration for Pre-trained Language Models” (DAC), by Gasparin and Detommaso"
_NEEDS_ANSWERS = (
    "This needs one set of rows with right and wrong answers. Choose the clean rows, traffic, a shift or one noise."
)


def reliability(make: BlockMaker) -> Iterator[Block]:
    sql = f"""SELECT {KEYS}, eval_set, method, series, bin_low, bin_high, n, share, confidence, accuracy,
       (method <> 'uncalibrated')::INT AS position
FROM reliability WHERE {_FEATURED} ORDER BY series, bin_low"""
    explanation = (
        "A panel for each method. The line is how often answers of each confidence were right. On "
        "the diagonal is honest; below it is over-confident, and above it is under-confident: right more often than "
        "it says. The bars are the share of rows at that confidence, so points over a low bar rest on few rows."
    )
    about = About("reliability", "", PER_SHIFT, explanation, _NEEDS_ANSWERS)
    yield make.chart(about, sql, charts.reliability())


def paper_figures(make: BlockMaker) -> Iterator[Block]:
    ece = share("mean", "Calibration error (ECE)")
    explanation = f"Lower is better. Figures 2 and 5 of the paper, which is {_PAPER}."
    none = "This suite adds no noise to this dataset."
    about = About("noise", "Calibration error as noise rises", PER_MODEL, explanation, none, "mean")
    sql = f"""SELECT {KEYS}, method, noise, noise_level, mean,
       {SERIES_WITH_SEEDS} AS series
FROM noise_curves
WHERE metric = 'ece' AND NOT ablation ORDER BY noise, series, noise_level"""
    yield make.chart(about, sql, charts.lines(_LEVEL, ece, panels="noise"))

    yield _beside_paper(make, "paper_table2", "Content shift: ECE in and out of the domain", "eval_set", "Rows")
    yield _beside_paper(make, "paper_table3", "Out-of-scope detection", "metric", "Figure")


def reasons(make: BlockMaker) -> Iterator[Block]:
    explanation = (
        "φ is DAC's one parameter: how fast it lowers confidence with distance. At 0 it changes nothing. Each dot is a "
        "value of φ. It is on the front if no other has both better calibration (left) and better detection (down). "
        "The ring is the choice: the knee, or the lowest ECE where the front has none. Unless the suite allows it, no "
        "φ is taken that raises ECE."
    )
    about = About("knee", "Why DAC chose its φ", PER_MODEL, explanation, "This suite does not fit DAC on this model.")
    sql = f"""SELECT {KEYS}, series, phi, ece, 1 - prauc AS missed, on_front, chosen FROM phi_curves
WHERE {_FEATURED} ORDER BY series, on_front, phi"""
    yield make.chart(about, sql, charts.front())

    explanation = "A wide pale line is how often a trained model was right. An honest confidence follows it down."
    none = "This needs a method that measures distances, and one set of rows, which traffic and the mean are not."
    about = About("confidence-distance", "Confidence against distance", PER_SHIFT, explanation, none)
    sql = f"""SELECT {KEYS}, eval_set, method, series, distance, confidence, accuracy,
       'Share right, ' || training AS checkpoint
FROM confidence_by_distance ORDER BY series, part"""
    x, y = number("distance", "Distance from the training set"), share("confidence", "Confidence", domain=[0, 1])
    yield make.chart(
        about, sql, charts.lines(x, y, under=charts.pale_lines(x, y | {"field": "accuracy"}, "checkpoint"))
    )

    explanation, none = "Nearer the top left corner is better.", "This dataset has no out-of-scope test rows."
    about = About("roc", "Telling out-of-scope text apart (ROC)", PER_MODEL, explanation, none)
    sql = "FROM roc ORDER BY series, true_positive_rate, false_positive_rate"
    x, y = share("false_positive_rate", "Out-of-scope rows let in"), share("true_positive_rate", "In-scope rows kept")
    yield make.chart(about, sql, charts.lines(x, y, marked_every=12))

    explanation = "The error if only the most confident answers are accepted. Lower is better."
    about = About("risk-coverage", "Risk against coverage", PER_SHIFT, explanation, _NEEDS_ANSWERS)
    sql = "FROM risk_coverage UNION ALL FROM traffic_risk_coverage ORDER BY series, coverage"
    x, y = share("coverage", "Answers accepted"), share("risk", "Errors among them")
    yield make.chart(about, sql, charts.lines(x, y, marked_every=3))


def _beside_paper(make: BlockMaker, view: str, title: str, column: str, heading: str) -> Block:
    sql = f"FROM {view} WHERE paper_bert IS NOT NULL ORDER BY dataset, model, {column}, method, ood_source"
    cells: Cells = {heading: column, "Method": "method", "Ours": with_spread}
    cells |= {"Paper, BERT": in_percent("paper_bert"), "Paper, RoBERTa": in_percent("paper_roberta")}
    cells |= {"OOD source": "ood_source", "Doubt about the paper's value": "caveat"}
    explanation = (
        f"Percent; ± is the spread over seeds. Table {view[-1]} of {_PAPER}, is for full-size BERT-base and "
        "RoBERTa-base, so other models are not like for like."
    )
    none = "This dataset is not in that table."
    return make.table(About(view.replace("_", "-"), title, PER_MODEL, explanation, none, "mean"), sql, cells)
