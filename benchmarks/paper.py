"""`make paper`: rewrites the marked tables of docs/evidence/paper.md from the runs that the store holds.

Arguments name suites of benchmarks/suites, such as paper-sst2, to run first. The tables of a suite that the store has
no run of are left as they are.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

import calibrant
from benchmarks.study import EVIDENCE, SUITES, Cell, from_latest_run, run, stored_cells, write_tables
from benchmarks.study_tables import paired_gap, with_interval
from calibrant.calibration.figures import Figure
from calibrant.dashboards.blocks import percent
from calibrant.dashboards.markup import markdown_table

_FORMS_OF_DAC = ("dac", "dac_unconstrained")
_UNDER_NOISE = ("uncalibrated", "ts", *_FORMS_OF_DAC, "dac_plus")
# A column's title, and its evaluation set and metric.
Columns = dict[str, tuple[str, str]]
_DETECTION: Columns = {
    "AUROC": ("out_of_scope", "auroc"),
    "PRAUC": ("out_of_scope", "prauc"),
    "FPR95": ("out_of_scope", "fpr95_ood"),
    "ECE": ("test", "ece"),
}
_CONTENT_SHIFT: Columns = {"ECE, SNLI": ("test", "ece"), "ECE, MNLI": ("mnli", "ece")}
_ARTICLE: Columns = {
    "ECE, in scope": ("test", "ece"),
    "ECE, traffic": ("traffic", "ece"),
    "AUROC": ("out_of_scope", "auroc"),
}


def main() -> None:
    for name in sys.argv[1:]:
        run(SUITES / f"{name}.yaml")
    for suite in sorted(SUITES.glob("paper-*.yaml")):
        if cells := stored_cells(suite):
            write_tables(EVIDENCE / "paper.md", tables_of(suite.stem, cells))
        else:
            print(f"The store has no run of {suite.stem}; `make paper RUN={suite.stem}` makes one")


def tables_of(suite: str, cells: Sequence[Cell]) -> dict[str, str]:
    """By the names that mark their places in the page."""
    main_cells = [cell for cell in cells if not cell.ablation]
    checkpoints = "\n" + _checkpoints(suite, main_cells)
    if suite == "paper-sst2":
        return {
            suite: _noise(main_cells) + checkpoints,
            f"{suite}-gaps": _gaps_to_temperature(main_cells),
            f"{suite}-sources": _sources([cell for cell in cells if cell.ablation and cell.distance == "knn"]),
            f"{suite}-distances": _distances(cells),
        }
    columns = _ARTICLE if suite.startswith("paper-article") else _CONTENT_SHIFT if suite == "paper-snli" else _DETECTION
    return {suite: _beside_published(main_cells, columns) + checkpoints}


def _beside_published(cells: Sequence[Cell], columns: Columns) -> str:
    family = "roberta" if "roberta" in cells[0].model else "bert"
    published = {
        # The paper's FPR95 on CLINC150 probably takes out-of-scope rows as positive.
        (row.method, row.eval_set, row.metric.replace("fpr95", "fpr95_ood")): row.value
        for row in calibrant.sql("FROM published").itertuples()
        if (row.dataset, row.plm) == (cells[0].dataset, family)
    }
    lines = [["Method", *columns]]
    for cell in cells:
        theirs = _name_in_paper(cell)
        figures = [_placed(cell.figures[key], published.get((theirs, *key))) for key in columns.values()]
        lines.append([cell.method if cell.training == "standard" else f"{cell.training}, {cell.method}", *figures])
    return markdown_table(lines)


def _name_in_paper(cell: Cell) -> str | None:
    if cell.training == "standard":
        return "dac" if cell.method in _FORMS_OF_DAC else cell.method
    return "sngp" if (cell.training, cell.method) == ("sngp", "uncalibrated") else None


def _placed(figure: Figure, published: float | None) -> str:
    if published is None:
        return with_interval(figure)
    low, high = figure.interval
    where = "below" if published < low else "above" if published > high else "inside"
    return f"{with_interval(figure)}; paper {percent(published)}, {where}"


def _noise(cells: Sequence[Cell]) -> str:
    methods = {cell.method: cell.figures for cell in cells}
    lines = [["Rows", "Accuracy", *_UNDER_NOISE]]
    for name, title in _eval_sets(cells[0]).items():
        errors = [with_interval(methods[method][name, "ece"]) for method in _UNDER_NOISE]
        lines.append([title, percent(methods["uncalibrated"][name, "accuracy"].value), *errors])
    return markdown_table(lines)


def _gaps_to_temperature(cells: Sequence[Cell]) -> str:
    methods = {cell.method: cell.figures for cell in cells}
    lines = [["Rows", *(f"{method} less ts" for method in _FORMS_OF_DAC)]]
    for name, title in _eval_sets(cells[0]).items():
        lines.append([title, *(paired_gap(methods[m][name, "ece"], methods["ts"][name, "ece"]) for m in _FORMS_OF_DAC)])
    return markdown_table(lines)


def _eval_sets(cell: Cell) -> dict[str, str]:
    noises = sorted({name for name, _ in cell.figures} - {"test", "noise_mean"})
    return {"test": "clean", **{name: name.replace("-", " ") for name in noises}, "noise_mean": "mean under noise"}


def _sources(cells: Sequence[Cell]) -> str:
    errors: dict[tuple[str | None, str], list[float]] = defaultdict(list)
    for cell in cells:
        errors[cell.ood_source, cell.method].append(cell.figures["random-3", "ece"].value)

    def over_sizes(values: list[float]) -> str:
        return f"{percent(float(np.mean(values)))} ± {percent(float(np.std(values, ddof=1)))}"

    sources = sorted({str(source) for source, _ in errors})
    lines = [[source, *(over_sizes(errors[source, method]) for method in _FORMS_OF_DAC)] for source in sources]
    return markdown_table([["OOD source", *_FORMS_OF_DAC], *lines])


def _distances(cells: Sequence[Cell]) -> str:
    lines = [["Method", "Distance", "Clean", "Mean under noise", "The mean, less that of knn"]]
    for method in _FORMS_OF_DAC:
        (knn,) = (cell for cell in cells if cell.method == method and not cell.ablation)
        others = [cell for cell in cells if cell.method == method and cell.distance != "knn"]
        for cell in (knn, *sorted(others, key=lambda cell: str(cell.distance))):
            clean, noisy = cell.figures["test", "ece"], cell.figures["noise_mean", "ece"]
            gap = "" if cell is knn else paired_gap(noisy, knn.figures["noise_mean", "ece"])
            lines.append([method, str(cell.distance), with_interval(clean), with_interval(noisy), gap])
    return markdown_table(lines)


def _checkpoints(suite: str, cells: Sequence[Cell]) -> str:
    """How each checkpoint was trained, and what the methods with one parameter found on it."""
    lines = []
    for row in from_latest_run("checkpoints", suite):
        own, settings = [cell for cell in cells if cell.training == row["training"]], json.loads(row["settings"])
        accuracy = own[0].figures["test", "accuracy"]
        fitted = [
            f"{symbol} = {parameters[name]:.2f} for `{cell.method}`"
            for name, symbol in (("temperature", "T"), ("phi", "φ"))
            for cell in own
            if cell.method in ("ts", "ts_ece", *_FORMS_OF_DAC) and name in (parameters := json.loads(cell.parameters))
        ]
        confident, right = (percent(row[f"validation_{name}"]) for name in ("confidence", "accuracy"))
        lines += [
            f"The `{row['training']}` checkpoint took {settings['rows']:,} rows, in {settings['training_precision']}.",
            f"Its accuracy is {with_interval(accuracy)} on {accuracy.n:,} test rows.",
            f"On validation rows it is {confident} confident at an accuracy of {right}.",
            *([f"The fits found {', '.join(fitted)}."] if fitted else []),
        ]
    return "".join(f"{line}\n" for line in lines)


if __name__ == "__main__":
    main()
