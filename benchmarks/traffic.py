"""The studies of real traffic, each made of several runs, and the tables of docs/evidence/traffic.md."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

import calibrant
from benchmarks.kept import Cell, Study
from benchmarks.study import DATA, Figures, measure, read_table, write_table
from benchmarks.study_tables import methods_table, with_interval
from calibrant.calibration.figures import average
from calibrant.certificate import Evidence
from calibrant.dashboards.blocks import percent
from calibrant.dashboards.markup import markdown_table
from calibrant.storage.runs.resolve import open_outputs

_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_VENDORS = ("bert", "dialogflow", "haptik", "luis", "rasa")
_SPLITS = ("train", "validation", "test")
_ON_TRAFFIC = {"Brier": ("traffic", "brier"), "ECE": ("traffic", "ece"), "AUROC": ("out_of_scope", "auroc")}
_ON_SPEECH = {
    "Brier, written": ("test", "brier_top"),
    "Brier, speech": ("speech", "brier_top"),
    "ECE, speech": ("speech", "ece"),
}


def tables(studies: Mapping[str, Study]) -> dict[str, str]:
    """By the names that mark their places in the page."""
    found = {}
    for name in STUDIES:
        study = studies[name]
        columns = _ON_SPEECH if name == "traffic-speech" else _ON_TRAFFIC
        found[name] = _by_bot(study) if name == "traffic-hint3" else methods_table(study, columns)
        found |= {f"{name}-{title}": markdown_table(lines) for title, lines in study.facts.items()}
    return found


def _by_bot(study: Study) -> str:
    lines = [
        [cell.dataset, cell.method, *(with_interval(study.figures[cell][key]) for key in _ON_TRAFFIC.values())]
        for cell in study.cells
    ]
    return markdown_table([["Bot", "Method", *_ON_TRAFFIC], *lines])


def _hint3(name: str) -> Study:
    means, certified = dict[Cell, Figures](), [["Bot", "Vendor", "10%", "15%", "20%", "30%"]]
    for bot in ("curekart", "sofmattress"):
        files = DATA / "traffic" / "hint3" / bot
        dataset = {"name": bot, "train": files / "train.csv", "out_of_scope": "NO_NODES_DETECTED"}
        models = [{"name": vendor, "predictions": files / f"predictions-{vendor}.csv"} for vendor in _VENDORS]
        methods = ["uncalibrated", "platt", "dac_plus"]
        found = _measure(bot, {"datasets": [dataset], "models": models, "methods": methods})
        for method in methods:
            vendors = [figures for cell, figures in found.items() if cell.method == method]
            mean = {key: average(key[0], [each[key] for each in vendors]) for key in _ON_TRAFFIC.values()}
            means[Cell(bot, "mean of five vendors", "as_is", method)] = mean
        for vendor in _VENDORS:
            lines = calibrant.thresholds(bot, model=vendor).set_index("max_error").loc[[0.1, 0.15, 0.2, 0.3]]
            certified.append(
                [bot, vendor, *(percent(n.test_accepted) if n.certified else "" for n in lines.itertuples())]
            )
    return Study.of(name, means, {"certified": certified})


def _near(name: str) -> Study:
    tables = {split: DATA / "traffic" / "banking77-near" / f"{split}.csv" for split in _SPLITS}
    tables = _with_new_topics(tables) if name == "traffic-near-new" else tables
    return Study.of(name, _with_and_without_reference(name, {"name": "near", "out_of_scope": "oos", **tables}), {})


def _with_new_topics(tables: Mapping[str, Path]) -> dict[str, Path]:
    """A seeded half of the unwanted topics is left to the fit, and the others to the test."""
    rows = {split: read_table(path) for split, path in tables.items()}
    topics = np.random.default_rng(0).permutation(sorted({row["topic"] for row in rows["test"]} - {""}))
    tested = set(topics[: len(topics) // 2])

    def written(split: str) -> Path:
        kept = (row for row in rows[split] if not row.get("topic") or (row["topic"] in tested) == (split == "test"))
        return write_table(f"new-topics-{split}.csv", ((row["text"], row["label"]) for row in kept))

    return {split: written(split) for split in _SPLITS}


def _clinc(name: str) -> Study:
    measured = _with_and_without_reference(name, {"name": "clinc"})
    options = [["Error bound", "Accepted", "Clarified", "Right label in the answer or options", "Options"]]
    for error in (0.01, 0.02):
        run = open_outputs(f"{name}-reference", None, {}, max_error=error)
        calibration, test = run.calibrate(run.find("dac_plus")), run.source.named("test")
        certificate, method = calibration.certificate, calibration.calibrator
        assert certificate and test
        rows = run.source.sample(test, calibration.signals)
        given = rows.logits, rows.distances
        decisions = certificate.decide(Evidence.of(method, *given, run.source.unreadable(test)))
        asked = decisions == "clarify"
        menus = list(map(certificate.options, method.label_chances(*given)[asked]))
        held = [
            *rows.correct[decisions == "accept"],
            *(y in menu for y, menu in zip(rows.labels[asked], menus, strict=True)),
        ]
        shares = (decisions == "accept").mean(), asked.mean(), np.mean(held)
        bound = f"{error:.0%}" + ("" if certificate.certified else ", not certified")
        options.append([bound, *(percent(float(share)) for share in shares), f"{np.mean(list(map(len, menus))):.2f}"])
    return Study.of(name, measured, {"options": options})


def _speech(name: str) -> Study:
    files = DATA / "traffic" / "trec6-speech"
    tables = {split: files / f"{split}.csv" for split in _SPLITS}
    dataset = {"name": "trec", **tables, "shifts": {"speech": files / "test-speech.csv"}}
    rivals = ["uncalibrated", "ts", "platt", "isotonic", "density_ts"]
    return Study.of(name, _with_and_without_reference(name, dataset, rivals), {})


def _with_and_without_reference(
    name: str, dataset: Mapping[str, object], rivals: Sequence[str] = ("uncalibrated", "platt_traffic")
) -> dict[Cell, Figures]:
    """Two suites on one fine-tuned checkpoint."""
    suite = {"datasets": [dataset], "models": [_ENCODER], "ood_sources": ["own"], "oos_rate": 0.22}
    plain = _measure(f"{name}-plain", suite | {"methods": [*rivals, "dac_plus"]})
    stronger = _measure(f"{name}-reference", suite | {"methods": ["dac_plus"], "reference_encoder": _ENCODER})
    return plain | {replace(cell, method="dac_plus with the reference encoder"): f for cell, f in stronger.items()}


def _measure(name: str, suite: Mapping[str, object]) -> dict[Cell, Figures]:
    return measure(name, json.dumps(suite, default=str))


STUDIES = {
    "traffic-hint3": _hint3,
    "traffic-near": _near,
    "traffic-near-new": _near,
    "traffic-clinc": _clinc,
    "traffic-speech": _speech,
}
