"""Planning for a table of predictions, which is both the classifier and the sample of traffic."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from calibrant.arrays import Integers
from calibrant.calibrators._given_scores import look_like_chances
from calibrant.classes import Classes
from calibrant.data import Reader
from calibrant.data.predictions.traffic import Answers, load_answers
from calibrant.deploy.manifest import TableColumns
from calibrant.errors import InputError
from calibrant.flows.planning.data import Corpora, PlannedData
from calibrant.hashing import key_of
from calibrant.metrics import auroc
from calibrant.outputs.source import OUT_OF_SCOPE_SET, TEST
from calibrant.outputs.tables import answers_as_columns
from calibrant.suites.schema import DatasetSpec, ModelSpec
from calibrant.tasks.tabulate import Table


def plan_table(dataset: DatasetSpec, model: ModelSpec, corpora: Corpora) -> tuple[PlannedData, Table, Classes]:
    """Reads the table. Its classes are the dataset's, and one more for the classifier's refusals."""
    if dataset.own is None or model.answers is None:
        raise InputError(f"{dataset.name} is a built-in dataset; give the table {model.label} a dataset of its own")
    corpus, answers = load_answers(dataset.own, model.answers, Reader(None, corpora.suite.split_seed))
    corpus = replace(corpus, notes=(*corpus.notes, *_doubts(answers, corpus.traffic.labels, model.label)))
    data, names = PlannedData(dataset, corpora, corpus), corpus.label_names
    columns = answers_as_columns(answers.predicted, answers.scores, answers.probabilities, len(names))
    inside = corpus.traffic.labels >= 0
    by_set = {
        data.sets[name]: {column: values[rows] for column, values in columns.items()}
        for name, rows in ((TEST, inside), (OUT_OF_SCOPE_SET, ~inside))
        if rows.any()
    }
    traits = {"chance": look_like_chances(columns["score"]), "probabilities": answers.probabilities is not None}
    given = [None if each is None else np.asarray(each).tolist() for each in (answers.scores, answers.probabilities)]
    found, scores = answers.columns, columns["score"][answers.predicted >= 0]
    score_range = (0.0, 1.0) if traits["chance"] else (float(scores.min()), float(scores.max()))
    table = Table(
        location=model.id,
        fingerprint=key_of(names, answers.predicted.tolist(), given),
        header=TableColumns(
            found.predicted, found.score, tuple(found.probabilities), corpus.out_of_scope_labels, score_range
        ),
        columns=(*columns, *(name for name, holds in traits.items() if holds)),
        answers=by_set,
    )
    refusal = (*corpus.out_of_scope_labels, "out_of_scope")[0]
    return data, table, Classes((*names, refusal), tuple(range(len(names))), refusals=(len(names),))


def _doubts(answers: Answers, labels: Integers, table: str) -> Iterator[str]:
    if answers.scores is None:
        return
    answered = answers.predicted >= 0
    scores, right = answers.scores[answered], np.equal(answers.predicted, labels)[answered]
    if (
        len(strays := scores[np.abs(scores - 0.5) > 1.5])
        and len(strays) < len(scores) / 20
        and 0 < np.median(scores) <= 1
    ):
        yield f"{len(strays)} score(s) of {table}, such as {strays[0]:g}, lie far from the others; use one scale"
    if min(right.sum(), (~right).sum()) >= 20 and auroc(scores[right], scores[~right]) < 0.35:
        yield f"the scores of {table} are lower for right answers than wrong ones; if they are distances, negate them"
