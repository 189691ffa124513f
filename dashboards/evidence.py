"""The sections that show how the methods behave: reliability, the paper's figures, and the reasons."""

from operator import itemgetter, methodcaller

from calibrant.dashboards import charts
from calibrant.dashboards.blocks import (
    PER_MODEL,
    PER_SHIFT,
    PER_SUITE,
    Block,
    Row,
    Section,
    Source,
    in_percent,
    percent,
)
from calibrant.dashboards.charts import number, share

_KEYS = "suite, dataset, model"
_FEATURED = f"({_KEYS}, cell) IN (SELECT ({_KEYS}, cell) FROM featured_cells)"
_LEVEL = number("noise_level", "Noise level (0 is clean)", tickMinStep=1, format="d")


def reliability(source: Source) -> Section:
    sql = f"""SELECT {_KEYS}, eval_set, method, series, bin_low, bin_high, n, share, confidence, accuracy,
       (method <> 'uncalibrated')::INT AS position
FROM reliability WHERE {source.suite} AND {_FEATURED} ORDER BY series, bin_low"""
    explanation = (
        "Before calibration, then after each method. The line is how often answers of each confidence were right: on "
        "the diagonal is honest, below it is overconfident. The bars are the share of rows at that confidence, so "
        "points over a low bar rest on few rows."
    )
    return Section("Reliability", [source.chart("reliability", "", explanation, sql, PER_SHIFT, charts.reliability())])


def paper_figures(source: Source) -> Section:
    where, ece = source.suite, share("mean", "Calibration error (ECE)")
    sizes = number("ood_size", "OOD rows in the fit", values=[100, 500, 1000, 5000]) | {"scale": {"type": "log"}}
    blocks = [
        source.chart(
            "noise", "Calibration error as noise rises", "Lower is better. The paper's Figures 2 and 5.",
            f"SELECT {_KEYS}, method, series, noise, noise_level, mean FROM noise_curves\n"
            f"WHERE {where} AND metric = 'ece' AND NOT ablation",
            PER_MODEL, charts.lines(_LEVEL, ece, points=True, panels="noise"),
        ),
        _beside_paper(source, "paper_table2", "Content shift: ECE in and out of the domain", "eval_set", "Rows"),
        _beside_paper(source, "paper_table3", "Out-of-scope detection", "metric", "Figure"),
        source.chart(
            "sources", "Does DAC depend on its OOD source?",
            "ECE at random noise level 3. Sources that lead to the same φ overlap. The paper's Figures 3 and 6.",
            f"SELECT {_KEYS}, ood_source, ood_size, mean FROM paper_source_sizes WHERE {where}\n"
            f"QUALIFY count(*) OVER (PARTITION BY {_KEYS}) > 2",
            PER_MODEL, charts.variants_of_dac(sizes, ece, "ood_source"),
        ),
        source.chart(
            "distances", "Which distance suits DAC?", "Lower is better. The paper's Figures 4 and 7.",
            f"SELECT {_KEYS}, distance, noise, noise_level, avg(mean) AS mean\n"
            f"FROM paper_distances WHERE {where} GROUP BY ALL",
            PER_MODEL, charts.variants_of_dac(_LEVEL, ece, "distance", "noise"),
        ),
    ]  # fmt: skip
    return Section("The paper's figures", blocks)


def reasons(source: Source) -> Section:
    where, distance = source.suite, number("distance", "Distance from the training set")
    confidence = share("confidence", "Confidence", domain=[0, 1])
    accuracy = charts.grey_line(distance, confidence | {"field": "accuracy"}, "training")
    let_in = share("false_positive_rate", "Out-of-scope rows let in")
    blocks = [
        source.chart(
            "knee", "Why DAC chose its φ",
            "Each dot is a value of φ. Blue ones are the front: no other has both better calibration (left) and better "
            "detection (down). The ring is the choice: the knee, or the lowest ECE where the front has none.",
            f"SELECT {_KEYS}, series, phi, ece, 1 - prauc AS missed, on_front, chosen FROM phi_curves\n"
            f"WHERE {where} AND {_FEATURED}",
            PER_MODEL, charts.front(),
        ),
        source.chart(
            "confidence-distance", "Confidence against distance",
            "A wide grey line is how often a trained model was right. An honest confidence follows it down.",
            f"SELECT {_KEYS}, eval_set, training, method, series, distance, confidence, accuracy\n"
            f"FROM confidence_by_distance WHERE {where}",
            PER_SHIFT, charts.lines(distance, confidence, under=accuracy),
        ),
        source.chart(
            "roc", "Telling out-of-scope text apart (ROC)", "Nearer the top left corner is better.",
            f"FROM roc WHERE {where} ORDER BY true_positive_rate", PER_MODEL,
            charts.lines(let_in, share("true_positive_rate", "In-scope rows kept")),
        ),
        source.chart(
            "risk-coverage", "Risk against coverage",
            "The error if only the most confident answers are accepted. Lower is better.",
            f"FROM risk_coverage WHERE {where}", PER_SHIFT,
            charts.lines(share("coverage", "Answers accepted"), share("risk", "Errors among them")),
        ),
    ]  # fmt: skip
    return Section("Behind the figures", blocks)


def _beside_paper(source: Source, view: str, title: str, column: str, heading: str) -> Block:
    def ours(row: Row) -> str:
        return percent(row["mean"]) + ("" if row["spread"] is None else f" ± {percent(row['spread'])}")

    sql = f"""FROM {view} WHERE {source.suite} AND paper_bert IS NOT NULL
ORDER BY dataset, model, {column}, method, ood_source"""
    cells = {"Dataset": itemgetter("dataset"), heading: itemgetter(column), "Method": itemgetter("method")}
    values = {"Ours": ours, "Paper, BERT": in_percent("paper_bert"), "Paper, RoBERTa": in_percent("paper_roberta")}
    explanation = (
        f"Percent; ± is the spread over seeds. The paper's Table {view[-1]} is for full-size BERT-base and "
        "RoBERTa-base, so other models are not like for like."
    )
    notes = {"Our model": itemgetter("model"), "OOD source": itemgetter("ood_source")}
    doubts = {"Doubt about the paper's value": methodcaller("get", "caveat")}
    return source.table(
        view.replace("_", "-"), title, explanation, sql, PER_SUITE, {**cells, **values, **notes, **doubts}
    )
