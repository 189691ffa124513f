"""`make traffic`: runs the study of real traffic, and rewrites the marked tables of docs/evidence/traffic.md.

TRAFFIC_DIR holds hint3/, banking77-near/ and trec6-speech/. Arguments name the parts to redo: hint3, near, clinc
or speech.
"""

import csv
import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

import calibrant
from benchmarks.study import EVIDENCE, Figures, run_and_read, write_tables
from benchmarks.study_tables import with_interval
from calibrant.calibration.figures import average
from calibrant.certificate import Evidence
from calibrant.dashboards.blocks import percent
from calibrant.dashboards.markup import markdown_table
from calibrant.storage.runs.resolve import open_outputs
from calibrant.storage.store import Store

_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_VENDORS = ("bert", "dialogflow", "haptik", "luis", "rasa")
_SPLITS = ("train", "validation", "test")
_ON_TRAFFIC = {"Brier": ("traffic", "brier"), "ECE": ("traffic", "ece"), "AUROC": ("out_of_scope", "auroc")}


def main() -> None:
    folder = Path(os.environ["TRAFFIC_DIR"]).resolve()
    parts = {"hint3": _hint3, "near": _near, "clinc": _clinc, "speech": _speech}
    for part in sys.argv[1:] or parts:
        write_tables(EVIDENCE / "traffic.md", parts[part](folder))


def _hint3(folder: Path) -> dict[str, str]:
    figures, certified = [["Bot", "Method", *_ON_TRAFFIC]], [["Bot", "Vendor", "10%", "15%", "20%", "30%"]]
    for bot in ("curekart", "sofmattress"):
        files = folder / "hint3" / bot
        dataset = {"name": bot, "train": files / "train.csv", "out_of_scope": "NO_NODES_DETECTED"}
        models = [{"name": vendor, "predictions": files / f"predictions-{vendor}.csv"} for vendor in _VENDORS]
        methods = ["uncalibrated", "platt", "dac_plus"]
        found = _run(bot, {"datasets": [dataset], "models": models, "methods": methods}).values()
        for method in methods:
            means = (average("traffic", [vendor[method][key] for vendor in found]) for key in _ON_TRAFFIC.values())
            figures.append([bot, method, *map(with_interval, means)])
        for vendor in _VENDORS:
            lines = calibrant.thresholds(bot, model=vendor).set_index("max_error").loc[[0.1, 0.15, 0.2, 0.3]]
            certified.append(
                [bot, vendor, *(percent(n.test_accepted) if n.certified else "" for n in lines.itertuples())]
            )
    return {"hint3": markdown_table(figures), "hint3-certified": markdown_table(certified)}


def _near(folder: Path) -> dict[str, str]:
    whole = {split: folder / "banking77-near" / f"{split}.csv" for split in _SPLITS}
    lines = [["Unwanted topics", "Method", *_ON_TRAFFIC]]
    for name, tables in (("recurring", whole), ("new", _with_new_topics(whole))):
        dataset = {"name": "near", "out_of_scope": "oos", **tables}
        lines += [[name, *line] for line in _with_and_without_reference(f"near-{name}", dataset)]
    return {"near": markdown_table(lines)}


def _with_new_topics(tables: Mapping[str, Path]) -> dict[str, Path]:
    """A seeded half of the unwanted topics is left to the fit, and the others to the test."""
    rows = {split: list(csv.DictReader(path.read_text("utf-8").splitlines(True))) for split, path in tables.items()}
    topics = np.random.default_rng(0).permutation(sorted({row["topic"] for row in rows["test"]} - {""}))
    tested = set(topics[: len(topics) // 2])
    for split in _SPLITS:
        with _beside_store(f"new-topics-{split}.csv").open("w", encoding="utf-8", newline="") as file:
            kept = (r for r in rows[split] if not r.get("topic") or (r["topic"] in tested) == (split == "test"))
            csv.writer(file).writerows([("text", "label"), *((row["text"], row["label"]) for row in kept)])
    return {split: _beside_store(f"new-topics-{split}.csv") for split in _SPLITS}


def _clinc(_: Path) -> dict[str, str]:
    lines = [["Method", *_ON_TRAFFIC], *_with_and_without_reference("clinc", {"name": "clinc"})]
    options = [["Error bound", "Accepted", "Clarified", "Right label in the answer or options", "Options"]]
    for error in (0.01, 0.02):
        run = open_outputs("clinc-reference", None, {}, max_error=error)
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
    return {"clinc": markdown_table(lines), "clinc-options": markdown_table(options)}


def _speech(folder: Path) -> dict[str, str]:
    files = folder / "trec6-speech"
    dataset = {
        "name": "trec",
        **{s: files / f"{s}.csv" for s in _SPLITS},
        "shifts": {"speech": files / "test-speech.csv"},
    }
    keys = {
        "Brier, written": ("test", "brier_top"),
        "Brier, speech": ("speech", "brier_top"),
        "ECE, speech": ("speech", "ece"),
    }
    rivals = ["uncalibrated", "ts", "platt", "isotonic", "density_ts"]
    return {"speech": markdown_table([["Method", *keys], *_with_and_without_reference("trec", dataset, rivals, keys)])}


def _with_and_without_reference(
    name: str,
    dataset: Mapping[str, object],
    rivals: Sequence[str] = ("uncalibrated", "platt_traffic"),
    keys: Mapping[str, tuple[str, str]] = _ON_TRAFFIC,
) -> Iterator[list[str]]:
    """Two suites on one fine-tuned checkpoint."""
    suite = {"datasets": [dataset], "models": [_ENCODER], "ood_sources": ["own"], "oos_rate": 0.22}
    (plain,) = _run(f"{name}-plain", suite | {"methods": [*rivals, "dac_plus"]}).values()
    (stronger,) = _run(f"{name}-reference", suite | {"methods": ["dac_plus"], "reference_encoder": _ENCODER}).values()
    for method, figures in (plain | {"dac_plus with the reference encoder": stronger["dac_plus"]}).items():
        yield [method, *(with_interval(figures[key]) for key in keys.values())]


def _run(name: str, suite: Mapping[str, object]) -> dict[tuple[str, str], dict[str, Figures]]:
    _beside_store(f"{name}.yaml").write_text(json.dumps(suite, default=str), "utf-8")
    return run_and_read(_beside_store(f"{name}.yaml"))


def _beside_store(name: str) -> Path:
    (folder := Store().create().root / "study").mkdir(exist_ok=True)
    return folder / name


if __name__ == "__main__":
    main()
