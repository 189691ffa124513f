"""What approximate search does to the figures, on real embeddings of every SST-2 training row."""

from collections.abc import Iterator

import numpy as np

from benchmarks.setting import TINY, Setting
from benchmarks.timing import Line
from calibrant import metrics
from calibrant.arrays import Floats
from calibrant.calibrators import Dac, DacPlus
from calibrant.data import Rows
from calibrant.data.rows import concatenate
from calibrant.distances import NearestNeighbours, WhitenedNeighbours
from calibrant.models.classifier import Classifier
from calibrant.models.inference import infer
from calibrant.models.recipe import Recipe
from calibrant.models.source import fetch
from calibrant.models.training import fine_tune


def recall(setting: Setting) -> Iterator[Line]:
    corpus, others = setting.corpus("sst2"), setting.corpus("clinc")
    classifier = Classifier.pretrained(fetch(TINY), corpus.label_names, 256, seed=0)
    taught = corpus.train.at_most(12_000, 0)
    fine_tune(classifier, taught.examples, taught.labels, Recipe(3e-4, 1))
    fit = concatenate([corpus.validation, others.train.at_most(1000, 0).out_of_scope()])
    test = concatenate([corpus.test, others.test.at_most(1000, 0).out_of_scope()])

    def outputs(rows: Rows) -> list[Floats]:
        chunks = list(infer(classifier, rows.examples))
        return [np.concatenate([chunk[name] for chunk in chunks]) for name in ("logits", "embeddings")]

    (_, reference), (fit_logits, fit_vectors), (logits, vectors) = map(outputs, (corpus.train, fit, test))
    inside, correct = test.labels >= 0, logits.argmax(1) == test.labels
    for name, method, kind in (("dac", Dac(), NearestNeighbours), ("dac_plus", DacPlus(), WhitenedNeighbours)):
        figures = []
        for exact_up_to in (0, len(reference)):
            index = kind(exact_up_to=exact_up_to).fit(reference, corpus.train.labels)
            top = method.fit(fit_logits, fit.labels, index.measure(fit_vectors)).confidence(
                logits, index.measure(vectors)
            )
            figures.append([metrics.ece(top[inside], correct[inside]), metrics.auroc(top[inside], top[~inside])])
        approximate, exact = 100 * np.array(figures)
        gaps = "ECE {:+.2f}, AUROC {:+.2f} points".format(*(approximate - exact))
        stage = f"Approximate search in {name}, {len(reference):,} real embeddings"
        yield Line(stage, "exact search", gaps, "from ECE {:.2f}, AUROC {:.2f}".format(*exact))
