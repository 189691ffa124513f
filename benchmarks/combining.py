"""The studies of combinations, and the tables of docs/evidence/combining.md."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
from scipy.stats import binomtest

from benchmarks.kept import Cell, Study
from benchmarks.study import DATA, Figures, measure
from calibrant.arrays import Floats
from calibrant.calibration.calibrate import calibrate, scoring_for
from calibrant.calibration.figures import Figure, worsening
from calibrant.calibration.partition import Partition
from calibrant.certificate import Certificate
from calibrant.dashboards.blocks import percent, with_interval
from calibrant.dashboards.markup import markdown_table
from calibrant.models.training.linear import fit_head
from calibrant.outputs.columns import ASKED, FOLD
from calibrant.outputs.source import OutputSource, Role, RowSet
from calibrant.signals import REFERENCE
from calibrant.storage.runs.resolve import open_outputs

_MAX_ERROR, _ACCURACY = 0.1, ("test", "accuracy")
_COMBINED = {"Combined": 1, "Combined, asking a quarter": 0.25, "Combined, asking nothing": 0}
_HEADS = {"A head on the training rows": False, "A head on those and the rows that fit": True}
# For each study's datasets: the folder, the table of answers in it, and the label for out of scope.
_TABLES = {
    "combining": {
        "Banking77, Qwen3-30B": ("llm-answers/banking77-qwen3-30b", "answers.csv", "oos"),
        "curekart, Dialogflow": ("traffic/hint3/curekart", "predictions-dialogflow.csv", "NO_NODES_DETECTED"),
        "sofmattress, Dialogflow": ("traffic/hint3/sofmattress", "predictions-dialogflow.csv", "NO_NODES_DETECTED"),
    },
    "combining-held-out": {"Banking77, Qwen3-8B": ("llm-answers/banking77-qwen3-8b", "answers.csv", "oos")},
}
_HEADINGS = ["Data", "Classifier", "Asked", "Accuracy in scope", "Behind the combination", "Accepted at 10% errors"]


def tables(studies: Mapping[str, Study]) -> dict[str, str]:
    return {name: markdown_table(studies[name].facts["lines"]) for name in STUDIES}


def _study(name: str) -> Study:
    """One run, with a dataset for each table."""
    datasets, models = [], list[dict[str, Any]]()
    for folder, answers, outside in _TABLES[name].values():
        dataset = (DATA / folder).name
        datasets.append({"name": dataset, "train": DATA / folder / "train.csv", "out_of_scope": outside})
        models.append({"name": "vendor", "predictions": DATA / folder / answers, "datasets": dataset})
    models.append({"combine": ["vendor"], "ask": {"vendor": list(_COMBINED.values())}})
    # No method changes the accuracy, so the run has a quick one. `dac_plus` is fitted only for its certificate.
    suite = {"datasets": datasets, "models": models, "methods": ["platt"], "max_error": _MAX_ERROR}
    measured, lines, kept = measure(name, json.dumps(suite, default=str)), [_HEADINGS], dict[Cell, Figures]()
    for title, dataset in zip(_TABLES[name], (str(each["name"]) for each in datasets), strict=True):
        found = {each[0]: each[1:] for each in _classifiers(name, dataset, measured)}
        for place, (label, (asked, figures, certificate)) in enumerate(found.items()):
            kept[Cell(dataset, "every classifier", "as_is", label)] = figures
            accuracy, gap = figures[_ACCURACY], worsening(figures[_ACCURACY], found["Combined"][1][_ACCURACY])
            behind = "" if label == "Combined" else "{} ({} to {})".format(*map(percent, gap))
            shown = percent(asked, 0), with_interval(accuracy.value, *accuracy.interval), behind, _accepted(certificate)
            lines.append(["" if place else title, label, *shown])
    return Study.of(name, kept, {"lines": lines})


def _classifiers(
    suite: str, dataset: str, measured: Mapping[Cell, Figures]
) -> Iterator[tuple[str, float, Figures, Certificate | None]]:
    """Each one's name, the share that it asks the vendor about, its figures and its certificate."""

    def of_run(model: str, training: str) -> tuple[Figures, Certificate | None]:
        run = open_outputs(suite, None, {"dataset": dataset, "model": model, "training": training})
        figures = measured[next(c for c in measured if (c.dataset, c.model, c.training) == (dataset, model, training))]
        return figures, run.calibrate(run.find("dac_plus")).certificate

    runs = {
        label: open_outputs(suite, None, {"dataset": dataset, "model": "combined", "training": f"ask={share:g}"})
        for label, share in _COMBINED.items()
    }
    yield "The vendor", 1.0, *of_run("vendor", "as_is")
    run = runs["Combined"]
    spec = run.spec_of(run.find("dac_plus"))
    for label, learns_from_traffic in _HEADS.items():
        source = _with_head(run.source, learns_from_traffic)
        plain = calibrate(source, replace(spec, method="uncalibrated")).figures(scoring_for(source, run.scoring))
        accuracy: Figure = next(each for each in plain if (each.eval_set, each.metric) == _ACCURACY)
        yield label, 0.0, {_ACCURACY: accuracy}, calibrate(source, spec).certificate
    for label, run in runs.items():
        asked = np.concatenate([rows.read(ASKED) for rows in run.source.having(Role.EVALUATE)]).mean()
        yield label, float(asked), *of_run("combined", str(run.dimensions["training"]))


def _with_head(source: OutputSource, learns_from_traffic: bool) -> OutputSource:
    """A combination's rows under the head of `finetune: head`, on the same embeddings and with the same folds."""
    partition, (train,) = Partition.of(source), source.having(Role.TRAIN)
    taught = partition.by_set(partition.fitting & (partition.labels >= 0) & learns_from_traffic)
    vectors, folds = (np.concatenate([rows.read(name)[mask] for rows, mask in taught]) for name in (REFERENCE, FOLD))
    labels = np.concatenate([rows.labels[mask] for rows, mask in taught])

    @cache
    def without(fold: int) -> Any:
        rows = np.r_[train.read(REFERENCE), vectors[folds != fold]], np.r_[train.labels, labels[folds != fold]]
        return fit_head(*rows, len(source.classes.names))[0]

    def read(rows: RowSet, column: str) -> Any:
        if column != "logits":
            return rows.read(REFERENCE if column == "embeddings" else column)
        embeddings, own = np.asarray(rows.read(REFERENCE)), np.asarray(rows.read(FOLD))
        logits: Floats = np.empty((len(own), len(source.classes.names)))
        for fold in np.unique(own).tolist():
            head = without(fold if learns_from_traffic else 0)
            logits[own == fold] = embeddings[own == fold] @ head.weight.T + head.bias
        return logits

    sets = [replace(rows, read=cache(partial(read, rows))) for rows in source.sets]
    columns = frozenset({"texts", "logits", "embeddings", REFERENCE})
    sampling = replace(source.sampling, came_with_answers=False)
    return OutputSource(source.classes, sets, columns, columns - {"logits"}, sampling)


def _accepted(certificate: Certificate | None) -> str:
    """Of the certifying rows, with the exact binomial interval at its threshold."""
    if not (certificate and certificate.certified and certificate.n_accepted and certificate.n_certifying):
        return "not certified"
    share = binomtest(certificate.n_accepted, certificate.n_certifying)
    return with_interval(share.statistic, *share.proportion_ci())


STUDIES = dict.fromkeys(_TABLES, _study)
