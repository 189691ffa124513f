"""The sections that show how the methods behave: reliability, the paper's figures, and the reasons."""

from operator import itemgetter, methodcaller

from calibrant.dashboards import charts
from calibrant.dashboards.blocks import (
    KEYS,
    PER_MODEL,
    PER_SHIFT,
    PER_SUITE,
    About,
    Block,
    Row,
    Section,
    Source,
    in_percent,
    percent,
)
from calibrant.dashboards.charts import number, share

_FEATURED = f"({KEYS}, cell) IN (SELECT ({KEYS}, cell) FROM featured_cells)"
_LEVEL = number("noise_level", "Noise level (0 is clean)", tickMinStep=1, format="d")
_PAPER = "“Distance-aware Calibration for Pre-trained Language Models” (DAC), by Gasparin and Detommaso"
_NEEDS_ANSWERS = (
    "This needs one set of rows with right and wrong answers. Choose the clean rows, traffic, a shift or one noise."
)


def reliability(source: Source) -> Section:
    sql = f"""SELECT {KEYS}, eval_set, method, series, bin_low, bin_high, n, share, confidence, accuracy,
       (method <> 'uncalibrated')::INT AS position
FROM reliability WHERE {_FEATURED} ORDER BY series, bin_low"""
    explanation = (
        "Before calibration, then after each method. The line is how often answers of each confidence were right. On "
        "the diagonal is honest; below it is over-confident, and above it is under-confident: right more often than "
        "it says. The bars are the share of rows at that confidence, so points over a low bar rest on few rows."
    )
    about = About("reliability", "", PER_SHIFT, explanation, _NEEDS_ANSWERS)
    return Section("Reliability", [source.chart(about, sql, charts.reliability())])


def paper_figures(source: Source) -> Section:
    ece = share("mean", "Calibration error (ECE)")
    sizes = number("ood_size", "OOD rows in the fit", values=[100, 500, 1000, 5000]) | {"scale": {"type": "log"}}
    noise = About(
        "noise", "Calibration error as noise rises", PER_MODEL,
        f"Lower is better. Figures 2 and 5 of the paper, which is {_PAPER}.",
        "This suite adds no noise to this dataset.",
    )  # fmt: skip
    sources = About(
        "sources", "Does DAC depend on its OOD source?", PER_MODEL,
        "ECE at random noise level 3. Sources that lead to the same fit overlap. The paper's Figures 3 and 6.",
        "This suite does not fit DAC on several OOD sources or sizes, under random noise of level 3.",
    )  # fmt: skip
    distances = About(
        "distances", "Which distance suits DAC?", PER_MODEL, "Lower is better. The paper's Figures 4 and 7.",
        "This suite does not fit DAC with several distances, under noise.",
    )  # fmt: skip
    blocks = [
        source.chart(
            noise,
            f"SELECT {KEYS}, method, series, noise, noise_level, mean FROM noise_curves\n"
            "WHERE metric = 'ece' AND NOT ablation ORDER BY noise, series, noise_level",
            charts.lines(_LEVEL, ece, panels="noise"),
        ),
        _beside_paper(source, "paper_table2", "Content shift: ECE in and out of the domain", "eval_set", "Rows"),
        _beside_paper(source, "paper_table3", "Out-of-scope detection", "metric", "Figure"),
        source.chart(
            sources,
            f"SELECT {KEYS}, ood_source, ood_size, mean FROM paper_source_sizes\n"
            f"QUALIFY count(*) OVER (PARTITION BY {KEYS}) > 2 ORDER BY ood_source, ood_size",
            charts.variants_of_dac(sizes, ece, "ood_source"),
        ),
        source.chart(
            distances,
            f"SELECT {KEYS}, noise, distance, noise_level, avg(mean) AS mean FROM paper_distances\n"
            "GROUP BY ALL ORDER BY ALL",
            charts.variants_of_dac(_LEVEL, ece, "distance", "noise"),
        ),
    ]
    return Section("The paper's figures", blocks)


def reasons(source: Source) -> Section:
    distance, confidence = (
        number("distance", "Distance from the training set"),
        share("confidence", "Confidence", domain=[0, 1]),
    )
    accuracy = charts.grey_line(distance, confidence | {"field": "accuracy"}, "training")
    knee = About(
        "knee", "Why DAC chose its φ", PER_MODEL,
        "φ is DAC's one parameter: how fast it lowers confidence with distance. At 0 it changes nothing. Each dot is a "
        "value of φ. Blue ones are the front: no other has both better calibration (left) and better detection "
        "(down). The ring is the choice: the knee, or the lowest ECE where the front has none. Unless the suite allows "
        "it, no φ is taken that raises ECE.",
        "This suite does not fit DAC on this model.",
    )  # fmt: skip
    by_distance = About(
        "confidence-distance", "Confidence against distance", PER_SHIFT,
        "A wide grey line is how often a trained model was right. An honest confidence follows it down.",
        "This needs a method that measures distances, and one set of rows: not traffic or the mean, which mix several.",
    )  # fmt: skip
    roc = About(
        "roc", "Telling out-of-scope text apart (ROC)", PER_MODEL, "Nearer the top left corner is better.",
        "This dataset has no out-of-scope test rows.",
    )  # fmt: skip
    risk = About(
        "risk-coverage", "Risk against coverage", PER_SHIFT,
        "The error if only the most confident answers are accepted. Lower is better.", _NEEDS_ANSWERS,
    )  # fmt: skip
    blocks = [
        source.chart(
            knee,
            f"SELECT {KEYS}, series, phi, ece, 1 - prauc AS missed, on_front, chosen FROM phi_curves\n"
            f"WHERE {_FEATURED} ORDER BY series, phi",
            charts.front(),
        ),
        source.chart(
            by_distance,
            f"SELECT {KEYS}, eval_set, training, method, series, distance, confidence, accuracy\n"
            "FROM confidence_by_distance ORDER BY series, part",
            charts.lines(distance, confidence, under=accuracy),
        ),
        source.chart(
            roc,
            "FROM roc ORDER BY series, true_positive_rate, false_positive_rate",
            charts.lines(
                share("false_positive_rate", "Out-of-scope rows let in"),
                share("true_positive_rate", "In-scope rows kept"),
                marked_every=12,
            ),
        ),
        source.chart(
            risk,
            "FROM risk_coverage UNION ALL FROM traffic_risk_coverage ORDER BY series, coverage",
            charts.lines(share("coverage", "Answers accepted"), share("risk", "Errors among them"), marked_every=3),
        ),
    ]
    return Section("Behind the figures", blocks)


def _beside_paper(source: Source, view: str, title: str, column: str, heading: str) -> Block:
    def ours(row: Row) -> str:
        return percent(row["mean"]) + ("" if row["spread"] is None else f" ± {percent(row['spread'])}")

    sql = f"FROM {view} WHERE paper_bert IS NOT NULL ORDER BY dataset, model, {column}, method, ood_source"
    cells = {"Dataset": itemgetter("dataset"), heading: itemgetter(column), "Method": itemgetter("method")}
    values = {"Ours": ours, "Paper, BERT": in_percent("paper_bert"), "Paper, RoBERTa": in_percent("paper_roberta")}
    explanation = (
        f"Percent; ± is the spread over seeds. Table {view[-1]} of {_PAPER}, is for full-size BERT-base and "
        "RoBERTa-base, so other models are not like for like."
    )
    notes = {"Our model": itemgetter("model"), "OOD source": itemgetter("ood_source")}
    doubts = {"Doubt about the paper's value": methodcaller("get", "caveat")}
    about = About(
        view.replace("_", "-"), title, PER_SUITE, explanation, "This suite has none of that table's datasets."
    )
    return source.table(about, sql, {**cells, **values, **notes, **doubts})
