"""Approximate search on real embeddings of every SST-2 training row: its effect on figures, and FAISS's speed."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks.setting import MINILM, TINY, Setting
from benchmarks.timing import Line, alternate, timed
from calibrant import metrics
from calibrant.arrays import Floats, Integers, unit_length
from calibrant.calibrators import Dac, DacPlus
from calibrant.data import Rows
from calibrant.data.corpus import concatenate
from calibrant.distances import NearestNeighbours, WhitenedNeighbours
from calibrant.distances._faiss import load_faiss
from calibrant.models.checkpoints.folders import fetch
from calibrant.models.network import TransformerNetwork
from calibrant.models.recipe import Recipe
from calibrant.models.training.finetune import fine_tune

# Each of FAISS's indexes, with the setting that trades its speed for recall, and that setting's default.
_FAISS_INDEXES = {"IVF": ("IVF{clusters},Flat", "nprobe", 1), "HNSW": ("HNSW32", "efSearch", 16)}
_LARGEST_SETTING = 1024


def recall(setting: Setting) -> Iterator[Line]:
    corpus, others = setting.corpus("sst2"), setting.corpus("clinc")
    classifier = TransformerNetwork.pretrained(fetch(TINY), corpus.label_names, 256, seed=0)
    taught = corpus.train.at_most(12_000, 0)
    fine_tune(classifier, taught.examples, taught.labels, Recipe(3e-4, 1))
    fit = concatenate([corpus.validation, others.train.at_most(1000, 0).out_of_scope()])
    test = concatenate([corpus.test, others.test.at_most(1000, 0).out_of_scope()])

    def outputs(rows: Rows) -> list[Floats]:
        found = classifier.outputs(rows.examples)
        return [found["logits"], found["embeddings"]]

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
    yield from against_faiss(reference, np.concatenate([fit_vectors, vectors]))


def wide_recall(setting: Setting) -> Iterator[Line]:
    """The embeddings of `recall` are a third as wide as those of the smallest model that people deploy."""
    corpus = setting.corpus("sst2")
    encoder = TransformerNetwork.pretrained(fetch(MINILM), corpus.label_names, 256, seed=0)
    reference, queries = (
        encoder.outputs(rows.examples)["embeddings"]
        for rows in (corpus.train, concatenate([corpus.validation, corpus.test.at_most(2000, 0)]))
    )
    yield from against_faiss(reference, queries)


def against_faiss(reference: Floats, queries: Floats) -> Iterator[Line]:
    """Ours as it comes. Each of FAISS's as it comes, and at the least setting that gives our recall."""
    reference, queries = (unit_length(vectors).astype(np.float32) for vectors in (reference, queries))
    built, ours = timed(lambda: NearestNeighbours(exact_up_to=0).fit(reference))
    reach = NearestNeighbours().fit(reference).measure(queries)[:, None] + 1e-6

    def recall_of(rows: Integers) -> float:
        """By distance, since repeated texts tie."""
        return float(((np.linalg.norm(reference[rows] - queries[:, None], axis=2) <= reach) & (rows >= 0)).mean())

    wanted, faiss = recall_of(ours.neighbours(queries, ours.k)[1]), load_faiss()[0]
    stage = f"Approximate search, {len(reference):,} × {reference.shape[1]} real embeddings"
    for name, (recipe, knob, default) in _FAISS_INDEXES.items():
        index = faiss.index_factory(reference.shape[1], recipe.format(clusters=len(ours.sizes_)))
        index_built = timed(partial(index.train, reference))[0] + timed(partial(index.add, reference))[0]
        search, turn = (
            partial(index.search, queries, ours.k),
            partial(faiss.ParameterSpace().set_index_parameter, index),
        )
        enough = default
        while recall_of(search()[1]) < wanted and enough < _LARGEST_SETTING:
            turn(knob, enough := math.ceil(1.15 * enough))
        for value in dict.fromkeys([default, enough]):
            turn(knob, value)
            seconds, (_, (_, rows)) = alternate(3, lambda: ours.measure(queries), search)
            remark = f"; recall {wanted:.2%} and {recall_of(rows):.2%}; built in {built:.1f} s and {index_built:.1f}"
            yield Line.ratio(stage, f"FAISS's {name}, {knob} {value}", seconds[0], seconds[1], remark)
