"""Small inputs on which other libraries go wrong. Each case in cases.json says why."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Dataset

from calibrant import metrics
from calibrant.calibration.figures import Scored
from calibrant.calibrators import Dac, TemperatureScaling, Uncalibrated
from calibrant.calibrators._base import Sample
from calibrant.calibrators._dac import knee
from calibrant.classifiers.network import match_classes
from calibrant.data import HubDataset, Reader
from calibrant.distances import NearestNeighbours
from calibrant.files.columns import label_column, text_columns
from calibrant.files.table import read_table
from calibrant.models import sngp
from calibrant.models.checkpoints.source import longest_input
from calibrant.models.training.finetune import smoothed_targets
from calibrant.noise import NOISES, Noise

CASES = json.loads(Path(__file__).with_name("cases.json").read_text())


def log(probabilities):
    return np.log(np.maximum(np.atleast_2d(probabilities), 1e-300))


def ece(bins, confidence=None, correct=None, probs=None, labels=None):
    if probs is not None:
        outputs = Sample(log(probs), np.array(labels), np.empty((len(labels), 0)))
        scored = Scored.by(Uncalibrated().fit(outputs.logits, labels), outputs)
        confidence, correct = scored.confidence, scored.correct
    return metrics.ece(confidence, correct, bins)


def auroc(in_scores=None, out_scores=None, in_logits=None, out_logits=None):
    if in_logits is not None:
        method = Uncalibrated().fit(in_logits, [0, 0])
        in_scores, out_scores = (method.score(np.float32(logits)) for logits in (in_logits, out_logits))
    return metrics.auroc(in_scores, out_scores)


def temperature(labels, logits=None, probs=None):
    fitted = TemperatureScaling().fit(log(probs) if logits is None else logits, labels)
    return {"at_bound": fitted.at_bound_} if fitted.at_bound_ else fitted.temperature_


def dac(probs, distance, phi):
    logits = log(probs)
    fitted = Dac(phi=phi).fit(np.r_[logits, logits], [0, -1], [1, 2])
    mixed, predicted = fitted.predict_proba(logits, [distance])[0].tolist(), fitted.predict(logits)[0]
    return {"probs": mixed, "predicted": predicted} if predicted else mixed


def knn(reference, query, k, normalize=False):
    return NearestNeighbours(k, normalize).fit(reference).measure([list(map(float, query))])[0]


def corrupted(text, words, characters, cap=None):
    return Noise({1: (words, characters)}, NOISES.get("keyboard").make).apply([text], 1, 0, cap)[0]


def noise_count(tokens, eligible, p_word, cap):
    clean = ["word"] * eligible + ["a", ","] * tokens
    noisy = corrupted(" ".join(clean[:tokens]), p_word, 0.1, cap).split(" ")
    return sum(before != after for before, after in zip(clean[:tokens], noisy, strict=True))


def noise_chars(length, p_char):
    return length - corrupted("g" * length, 1, p_char).count("g")


def spectral_norm(weight, bound):
    matrix = torch.tensor(weight, dtype=torch.float64)
    return sngp.bounded(matrix, torch.linalg.matrix_norm(matrix, 2), bound).numpy()


def accuracy(model_labels, data_labels, predicted, labels):
    Path("some/data/default").mkdir(parents=True)
    Dataset.from_dict({"text": list(map(str, predicted)), "label": labels}).to_parquet("some/data/default/test.parquet")
    reader = Reader(Path())
    rows = reader.rows(HubDataset("some/data", "default", ("text",), "label"), "test")
    truth = match_classes("model", model_labels, data_labels).columns(rows.labels)
    return {"accuracy": np.mean(truth == [int(text) for (text,) in rows.examples]), "skipped": reader.dropped.total()}


def table(csv):
    Path("rows.csv").write_text(csv)
    rows = [record.cells for record in read_table(Path("rows.csv"), [*text_columns(None), label_column(None)])]
    return {"text": [row[0] for row in rows], "label": [row[1] for row in rows]}


def max_length(positions, pad_id):
    return longest_input({"model_type": "roberta", "max_position_embeddings": positions, "pad_token_id": pad_id})


def pooling(mask):
    from sentence_transformers.sentence_transformer.modules import Pooling

    given = {"token_embeddings": torch.arange(len(mask))[None, :, None], "attention_mask": torch.tensor([mask])}
    first, last = Pooling(1, ("cls", "lasttoken"))(given)["sentence_embedding"][0].tolist()
    return {"first": first, "last": last}


KINDS = {
    "ece": ece,
    "auroc": auroc,
    "prauc": metrics.prauc,
    "fpr95": metrics.fpr95,
    "temperature": temperature,
    "dac": dac,
    "knn": knn,
    "knee": lambda x, y: knee(np.array(x, float), np.array(y, float)),
    "noise_count": noise_count,
    "noise_chars": noise_chars,
    "label_smoothing": lambda classes, label, eps: smoothed_targets(torch.tensor([label]), classes, eps)[0].tolist(),
    "spectral_norm": spectral_norm,
    "mean_field": lambda logits, variance, factor: sngp.mean_field(
        torch.tensor(logits), torch.tensor(variance), factor
    ).tolist(),
    "accuracy": accuracy,
    "read_table": table,
    "max_length": max_length,
    "pooling": pooling,
}


def same(found, expected):
    if isinstance(expected, dict):
        return found.keys() == expected.keys() and all(same(found[key], expected[key]) for key in expected)
    if isinstance(expected, list):
        return len(found) == len(expected) and all(map(same, found, expected))
    return found == (pytest.approx(expected, rel=1e-6) if isinstance(expected, int | float) else expected)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_case(case, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    compute, expected = KINDS[case["kind"]], case["expected"]
    if isinstance(expected, dict) and "error" in expected:
        with pytest.raises(ValueError, match=re.escape(expected["error"])):
            compute(**case["input"])
    else:
        found = compute(**case["input"])
        assert same(found, expected), (found, case["why"])
