"""The tables of docs/evidence/paper.md."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from benchmarks.kept import Cell, Row, Study
from benchmarks.study_tables import Columns, noise_table, noisy_sets, paired_gap, with_interval
from calibrant.dashboards.blocks import percent
from calibrant.dashboards.markup import markdown_table

# By their seeds, from 0.
_SEEDS = ("paper-snli", "paper-snli-seed-1", "paper-snli-seed-2")
_FORMS_OF_DAC = ("dac", "dac_unconstrained")
_UNDER_NOISE = ("uncalibrated", "ts", *_FORMS_OF_DAC, "dac_plus")
_DETECTION: Columns = {
    "AUROC": ("out_of_scope", "auroc"),
    "PRAUC": ("out_of_scope", "prauc"),
    "FPR95": ("out_of_scope", "fpr95"),
    "ECE": ("test", "ece"),
}
_CONTENT_SHIFT: Columns = {
    "ECE, in domain": ("test", "ece"),
    "ECE, MNLI": ("mnli", "ece"),
    "ECE, edited SNLI": ("edited", "ece"),
    "ECE, TwitterPPDB": ("twitterppdb", "ece"),
}
_ARTICLE: Columns = {
    "ECE, in scope": ("test", "ece"),
    "ECE, traffic": ("traffic", "ece"),
    "AUROC": ("out_of_scope", "auroc"),
}


def tables(studies: Mapping[str, Study]) -> dict[str, str]:
    """By the names that mark their places in the page."""
    found = {"paper-snli-seeds": _over_seeds([studies[name] for name in _SEEDS])}
    for name, study in studies.items():
        if name.startswith("paper-") and name not in _SEEDS[1:]:
            found |= own_tables(study)
    return found


def own_tables(study: Study) -> dict[str, str]:
    found = {study.name: _main_table(study) + _checkpoints(study)}
    if any(cell.ablation for cell in study.cells):
        parts = {"gaps": _gaps_to_temperature, "sources": _sources, "distances": _distances}
        found |= {f"{study.name}-{part}": table(study) for part, table in parts.items()}
    return found


def _main_table(study: Study) -> str:
    figures = study.figures[study.cells[0]]
    if ("noise_mean", "ece") in figures:
        return noise_table(study, _UNDER_NOISE)
    is_detection = ("out_of_scope", "auroc") in figures
    columns = _ARTICLE if "article" in study.name else _DETECTION if is_detection else _CONTENT_SHIFT
    return _beside_published(study, {title: key for title, key in columns.items() if key in figures})


def _beside_published(study: Study, columns: Columns) -> str:
    published = {(row["method"], row["eval_set"], row["metric"]): row["value"] for row in study.facts["published"]}
    # The paper's FPR95 on CLINC150 probably takes out-of-scope rows as positive.
    ours = {_DETECTION["FPR95"]: ("out_of_scope", "fpr95_ood")} if study.cells[0].dataset == "clinc" else {}
    lines = [["Method", *columns]]
    for cell in study.cells:
        theirs = _name_in_paper(cell)
        own = study.figures[cell]
        figures = [_placed(own[ours.get(key, key)], published.get((theirs, *key))) for key in columns.values()]
        lines.append([cell.method if cell.training == "standard" else f"{cell.training}, {cell.method}", *figures])
    return markdown_table(lines)


def _name_in_paper(cell: Cell) -> str | None:
    if cell.training == "standard":
        return "dac" if cell.method in _FORMS_OF_DAC else cell.method
    return "sngp" if (cell.training, cell.method) == ("sngp", "uncalibrated") else None


def _placed(figure: Row, published: float | None) -> str:
    if published is None:
        return with_interval(figure)
    where = "below" if published < figure["low"] else "above" if published > figure["high"] else "inside"
    return f"{with_interval(figure)}; paper's {percent(published)} is {where}"


def _over_seeds(seeds: Sequence[Study]) -> str:
    """The figures on MNLI of each seed's checkpoint, and their spread."""
    lines = [["On MNLI", *(f"Seed {number}" for number in range(len(seeds))), "Mean ± deviation"]]
    shown = {"Accuracy": ("uncalibrated", "accuracy")} | {f"ECE, {method}": (method, "ece") for method in _UNDER_NOISE}
    for title, (method, metric) in shown.items():
        figures = [study.figures[study.cell(method)]["mnli", metric] for study in seeds]
        lines.append([title, *map(with_interval, figures), _mean_and_deviation([each["value"] for each in figures])])
    for title, method, metric in (*(("ECE", form, "ece") for form in _FORMS_OF_DAC), ("Brier", "dac_plus", "brier")):
        gaps = (paired_gap(study, study.cell(method), study.cell("ts"), ("mnli", metric)) for study in seeds)
        lines.append([f"{title}, {method} less ts", *gaps, ""])
    return markdown_table(lines)


def _mean_and_deviation(values: Sequence[float]) -> str:
    return f"{percent(float(np.mean(values)))} ± {percent(float(np.std(values, ddof=1)))}"


def _gaps_to_temperature(study: Study) -> str:
    lines, plain = [["Rows", *(f"{method} less ts" for method in _FORMS_OF_DAC)]], study.cell("ts")
    for name, title in noisy_sets(study).items():
        lines.append([title, *(paired_gap(study, study.cell(m), plain, (name, "ece")) for m in _FORMS_OF_DAC)])
    return markdown_table(lines)


def _sources(study: Study) -> str:
    errors: dict[tuple[str | None, str], list[float]] = defaultdict(list)
    for cell in (cell for cell in study.cells if cell.ablation and cell.distance == "knn"):
        errors[cell.ood_source, cell.method].append(study.figures[cell]["random-3", "ece"]["value"])

    sources = sorted({str(source) for source, _ in errors if len(errors[source, "dac"]) > 1})
    lines = [[name, *(_mean_and_deviation(errors[name, method]) for method in _FORMS_OF_DAC)] for name in sources]
    return markdown_table([["OOD source", *_FORMS_OF_DAC], *lines])


def _distances(study: Study) -> str:
    lines = [["Method", "Distance", "Clean", "Mean under noise", "The mean, less that of knn"]]
    for method in _FORMS_OF_DAC:
        knn, others = study.cell(method), [c for c in study.cells if c.method == method and c.distance != "knn"]
        for cell in (knn, *sorted(others, key=lambda cell: str(cell.distance))):
            clean, noisy = (with_interval(study.figures[cell][name, "ece"]) for name in ("test", "noise_mean"))
            gap = "" if cell == knn else paired_gap(study, cell, knn, ("noise_mean", "ece"))
            lines.append([method, str(cell.distance), clean, noisy, gap])
    return markdown_table(lines)


def _checkpoints(study: Study) -> str:
    """How the suite's one checkpoint was trained, and what the methods with one parameter found on it."""
    (checkpoint,), accuracy = study.facts["checkpoints"], study.figures[study.cells[0]]["test", "accuracy"]
    fitted = [
        f"{symbol} = {parameters[name]:.2f} for `{method}`"
        for name, symbol in (("temperature", "T"), ("phi", "φ"))
        for method in ("ts", "ts_ece", *_FORMS_OF_DAC)
        if name in (parameters := study.facts["parameters"].get(method, {}))
    ]
    confident, right = (percent(checkpoint[f"validation_{name}"]) for name in ("confidence", "accuracy"))
    training, rows, precision = (checkpoint[key] for key in ("training", "rows", "training_precision"))
    lines = [
        "",
        f"The `{training}` checkpoint took {rows:,} rows, in {precision}.",
        f"Its accuracy is {with_interval(accuracy)} on {accuracy['n']:,} test rows.",
        f"On validation rows it is {confident} confident at an accuracy of {right}.",
        *([f"The fits found {', '.join(fitted)}."] if fitted else []),
    ]
    return "".join(f"{line}\n" for line in lines)
