"""The grid of `pipelines.py` as a plain script: Trainer, nlpaug, FAISS and scikit-learn, each used once."""

import json
import sys
from pathlib import Path
from typing import Any

import faiss
import numpy as np
import transformers
from kneed import KneeLocator
from nlpaug.augmenter.char import KeyboardAug
from scipy.optimize import minimize_scalar
from scipy.special import softmax
from sklearn.metrics import average_precision_score, brier_score_loss, log_loss
from sklearn.preprocessing import normalize

from benchmarks.fitting import sklearn_ece
from benchmarks.stock import BATCH, batched_loop
from calibrant.arrays import Floats


def train(job: dict[str, Any], folder: Path) -> tuple[Any, Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["id"])
    model = transformers.AutoModelForSequenceClassification.from_pretrained(job["id"], num_labels=2)
    texts, labels = job["train"]
    rows = [{"input_ids": ids, "label": label} for ids, label in zip(tokenizer(texts).input_ids, labels, strict=True)]
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=BATCH, num_train_epochs=job["epochs"], learning_rate=job["learning_rate"],
        weight_decay=0.01, warmup_steps=0.06, save_strategy="no", report_to=[], disable_tqdm=True,
    )  # fmt: skip
    transformers.Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer).train()
    return model, tokenizer


def dac(logits: Floats, distances: Floats, phi: float) -> Floats:
    weight = np.exp(-phi * distances)[:, None]
    return np.asarray(weight * softmax(logits, 1) + (1 - weight) / 2)


def main(path: Path) -> None:
    job = json.loads(path.read_text())
    model, tokenizer = train(job, path.with_suffix(""))
    index = faiss.IndexFlatL2(model.config.hidden_size)
    index.add(normalize(batched_loop(model, tokenizer, job["train"][0])[:, 2:]))

    def outputs(texts: list[str]) -> tuple[Floats, Floats]:
        both = batched_loop(model, tokenizer, texts)
        return both[:, :2].astype(float), np.sqrt(index.search(normalize(both[:, 2:]), 10)[0][:, -1])

    (texts, labels), (fit_texts, fit_labels) = job["test"], job["calibration"]
    inside, outside = outputs(fit_texts), outputs(job["ood"])
    temperature = minimize_scalar(lambda t: log_loss(fit_labels, softmax(inside[0] / t, 1)), bounds=(0.01, 100)).x
    phis, curve = np.geomspace(0.001, 1, 200) / np.median(inside[1]), []
    for phi in phis:
        near, far = dac(*inside, phi).max(1), dac(*outside, phi).max(1)
        precision = average_precision_score(np.arange(len(near) + len(far)) < len(near), np.r_[near, far])
        curve.append((sklearn_ece(near, inside[0].argmax(1) == fit_labels), 1 - precision))
    order = np.argsort(np.array(curve)[:, 0])
    bend = KneeLocator(*np.array(curve)[order].T, curve="convex", direction="decreasing").y_difference.argmax()
    noisy = [KeyboardAug(aug_word_p=words, aug_char_p=letters).augment(texts) for words, letters in job["noise"]]
    figures = []
    for logits, distances in map(outputs, [texts, *noisy]):
        correct = logits.argmax(1) == labels
        for proba in (softmax(logits, 1), softmax(logits / temperature, 1), dac(logits, distances, phis[order[bend]])):
            scores = sklearn_ece(proba.max(1), correct), log_loss(labels, proba), brier_score_loss(labels, proba[:, 1])
            figures.append([correct.mean(), *scores])
    print(json.dumps(figures))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
