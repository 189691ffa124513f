"""Writes train.csv and answers.csv: the travel messages, as a bot's owner would have them from a vendor."""

import csv
from pathlib import Path

from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from calibrant.data import DATASETS, Reader
from calibrant.data.corpus import concatenate

_PHRASES = 225


def main() -> None:
    corpus = DATASETS.get("travel")(Reader(None))
    phrases, spare = corpus.train.divide(_PHRASES, seed=0)
    traffic = concatenate([spare, corpus.validation, corpus.test, corpus.out_of_scope_own, corpus.out_of_scope_test])
    traffic = traffic.take(traffic.stratified_order(0, "example"))
    names = [*corpus.label_names, "other"]
    taught, asked = ([text for (text,) in rows.examples] for rows in (phrases, traffic))
    vendor = make_pipeline(TfidfVectorizer(), LogisticRegression(C=100)).fit(taught, phrases.labels)
    answers = zip(asked, traffic.labels, vendor.predict(asked), vendor.predict_proba(asked).max(1), strict=True)
    tables = {
        "train.csv": [("text", "label"), *((text, names[y]) for text, y in zip(taught, phrases.labels, strict=True))],
        "answers.csv": [
            ("text", "label", "predicted", "score"),
            *((text, names[label], names[answer], f"{score:.3f}") for text, label, answer, score in answers),
        ],
    }
    for name, rows in tables.items():
        with Path(__file__).with_name(name).open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(rows)


if __name__ == "__main__":
    main()
