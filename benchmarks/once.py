"""Work that is done once and in proportion: one encoder in two roles, and a table with thousands of classes."""

import csv
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.pipelines import RELEASE, unpack_release, warm_up
from benchmarks.processes import run_suite
from benchmarks.setting import MINILM, Setting
from benchmarks.timing import Line
from calibrant.data.corpus import concatenate


def shared_encoder(setting: Setting) -> Iterator[Line]:
    """The default methods, each side on a new store."""
    rows = 500 if setting.quick else 2000
    stage, peer = f"A head with the same reference encoder, on {rows:,} rows", f"The same at {RELEASE}"
    if (released := unpack_release(setting.scratch)) is None:
        yield Line(stage, peer, "not measured", "This is not a clone with that commit")
        return
    warm_up(setting)
    dataset = {"name": "clinc", "limit": {"train": rows, "validation": rows // 2, "test": rows // 2}}
    suite = {"datasets": [dataset], "models": [{"id": MINILM, "finetune": "head"}], "reference_encoder": MINILM}
    now, then = run_suite(setting, "now", suite), run_suite(setting, "then", suite, released)
    ours, theirs = ([row["accuracy"] for row in json.loads(cost.output)] for cost in (now, then))
    np.testing.assert_allclose(ours[0], theirs[0], atol=0.005)
    yield Line.ratio(stage, peer, now.seconds, then.seconds)


def many_classes(setting: Setting) -> Iterator[Line]:
    yield _many_classes(setting, "by their scores alone", None)


def many_classes_embedded(setting: Setting) -> Iterator[Line]:
    yield _many_classes(setting, "with the default reference encoder", MINILM)


def _many_classes(setting: Setting, how: str, encoder: str | None) -> Line:
    """The memory is that of the command and its Prefect server together."""
    rows, classes = (2000, 500) if setting.quick else (20_000, 5000)
    right = _write_answers(table := setting.scratch / "answers.csv", setting, rows, classes)
    suite = {"datasets": [{"name": "bot"}], "models": [{"predictions": str(table)}], "reference_encoder": encoder}
    cost = run_suite(setting, "store", suite)
    np.testing.assert_allclose([row["accuracy"] for row in json.loads(cost.output)], right, atol=1e-4)
    stored = sum(path.stat().st_size for path in (setting.scratch / "store").rglob("*") if path.is_file())
    detail = f"A store of {stored / 1e6:.0f} MB for a table of {table.stat().st_size / 1e6:.1f}; {cost.seconds:.0f} s"
    return Line(f"{rows:,} answers of {classes:,} classes, {how}", "", f"{cost.gigabytes:.2f} GB", detail)


def _write_answers(path: Path, setting: Setting, rows: int, classes: int) -> float:
    """CLINC150's messages, with each intent cut into many classes, and made-up answers. Returns their accuracy."""
    corpus, generator = setting.corpus("clinc"), np.random.default_rng(0)
    every = concatenate([corpus.train, corpus.validation, corpus.test])
    labelled = every.take(np.argsort(every.labels, kind="stable")).examples
    texts = [labelled[row][0] for row in np.linspace(0, len(labelled) - 1, rows).astype(int)]
    labels, scores = np.arange(rows) * classes // rows, generator.beta(8, 1, rows).round(3)
    predicted = np.where(generator.random(rows) < scores, labels, generator.integers(classes, size=rows))
    with path.open("w", newline="", encoding="utf-8") as file:
        cells = zip(texts, (f"c{k}" for k in labels), (f"c{k}" for k in predicted), scores, strict=True)
        csv.writer(file).writerows([("text", "label", "predicted", "score"), *cells])
    return float((predicted == labels).mean())
