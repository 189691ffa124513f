"""The built-in travel messages as a user's tables, and a vendor's answers to them."""

import numpy as np
from helpers import write_csv

from calibrant.data import DATASETS, Reader

CORPUS = DATASETS.get("travel")(Reader(None))
NAMES = [*CORPUS.label_names, "other"]


def labelled(*parts):
    return [(text, NAMES[label]) for rows in parts for (text,), label in zip(rows.examples, rows.labels, strict=True)]


def vendor_rows():
    """A vendor that is right four times in five, and refuses some messages with a score of 1."""
    generator = np.random.default_rng(0)
    for text, label in labelled(CORPUS.test, CORPUS.out_of_scope_test):
        is_right = label != "other" and generator.random() < 0.8
        answer = label if is_right else generator.choice([*CORPUS.label_names, "nlu_fallback"])
        yield (
            text,
            label,
            answer,
            1.0 if answer == "nlu_fallback" else round(generator.beta(9 if is_right else 3, 2), 4),
        )


def table_suite(folder, rows, encoder, header=("text", "label", "predicted", "score"), **dataset):
    models = [{"name": "vendor", "predictions": write_csv(folder / "answers.csv", list(rows), header)}]
    datasets = [{"name": "bot", "out_of_scope": "other", **dataset}]
    return {"name": "bot", "datasets": datasets, "models": models, "reference_encoder": encoder, "resamples": 50}
