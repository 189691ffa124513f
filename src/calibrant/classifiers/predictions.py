"""A table of any classifier's answers to real messages. It is both the classifier and the sample of traffic."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from pydantic import Field

from calibrant.arrays import Integers
from calibrant.calibrators._top_label import look_like_chances
from calibrant.classes import Classes
from calibrant.classifiers.base import Checkpoint, Classifier, Planning, SavedCheckpoint
from calibrant.data import Reader
from calibrant.data.predictions.table import AnswerTable
from calibrant.data.predictions.traffic import Answers, load_answers
from calibrant.deploy.runtime.manifest import Origin, TableColumns
from calibrant.errors import InputError
from calibrant.hashing import key_of
from calibrant.metrics import auroc
from calibrant.models.formats import DEFAULT_ENCODER
from calibrant.outputs.columns import answers_as_columns
from calibrant.outputs.source import Sampling
from calibrant.suites.parts import Name, TablePath
from calibrant.suites.planned_data import PlannedData, parts_of_traffic
from calibrant.suites.schema import DatasetSpec


@dataclass(frozen=True, kw_only=True, eq=False)
class Table(SavedCheckpoint):
    default_methods = ("uncalibrated", "platt", "dac_plus")
    # It has no embeddings of its own.
    default_reference_encoder = DEFAULT_ENCODER

    # How many of its answers are empty.
    blanks: int

    @property
    def sampling(self) -> Sampling:
        return replace(super().sampling, came_with_answers=True)


class Predictions(Classifier):
    """A table of any classifier's answers."""

    brings_rows = True

    predictions: TablePath
    """The table: real messages, with their true labels and the classifier's answers."""
    predicted: Name | None = None
    """Its column of the predicted label. By default it is found by its name."""
    score: Name | None = None
    """Its column of the classifier's score. By default it is found by its name."""
    probabilities: Name | Annotated[list[Name], Field(min_length=2)] | None = None
    """Its columns of each label's probability: their prefix, or a list. By default found by name."""

    @property
    def location(self) -> str:
        return self.predictions

    def checkpoints(self, dataset: DatasetSpec, planning: Planning) -> Iterator[Checkpoint]:
        """Its classes are the dataset's, and one more for the classifier's refusals."""
        if dataset.own is None:
            raise InputError(f"{dataset.name} is a built-in dataset; give the table {self.label} a dataset of its own")
        table = AnswerTable(self.predictions, self.predicted, self.score, self.probabilities)
        corpus, answers = load_answers(dataset.own, table, Reader(None, planning.corpora.split_seed))
        corpus = replace(corpus, notes=(*corpus.notes, *_doubts(answers, corpus.traffic.labels, self.label)))
        data, names = PlannedData.of(dataset, planning.corpora, corpus), corpus.label_names
        columns = answers_as_columns(answers.predicted, answers.scores, answers.probabilities, len(names))
        traits = {"chance": look_like_chances(columns["score"]), "probabilities": answers.probabilities is not None}
        given = [
            None if each is None else np.asarray(each).tolist() for each in (answers.scores, answers.probabilities)
        ]
        found, scores = answers.columns, columns["score"][answers.predicted >= 0]
        score_range = (0.0, 1.0) if traits["chance"] else (float(scores.min()), float(scores.max()))
        header = TableColumns(
            found.predicted,
            found.score,
            tuple(found.probabilities),
            corpus.out_of_scope_labels,
            score_range,
            answers.invented,
        )
        refusal = (*corpus.out_of_scope_labels, "out_of_scope")[0]
        for seed in planning.suite.seeds:
            yield Table(
                data=data,
                classes=Classes((*names, refusal), tuple(range(len(names))), refusals=(len(names),)),
                seed=seed,
                columns=frozenset({"texts", *columns, *(name for name, holds in traits.items() if holds)}),
                train_columns=frozenset({"texts"}),
                origin=Origin(table=header),
                blanks=answers.blanks,
                fingerprint=key_of(names, answers.predicted.tolist(), given),
                saved={
                    data.sets[name]: {column: values[rows] for column, values in columns.items()}
                    for name, rows in parts_of_traffic(corpus.traffic).items()
                    if rows.any()
                },
            )


def _doubts(answers: Answers, labels: Integers, table: str) -> Iterator[str]:
    if answers.scores is None:
        return
    answered = answers.predicted >= 0
    scores, right = answers.scores[answered], np.equal(answers.predicted, labels)[answered]
    strays = scores[np.abs(scores - 0.5) > 1.5]
    if 0 < len(strays) < len(scores) / 20 and 0 < np.median(scores) <= 1:
        raise InputError(
            f"{len(strays)} score(s) of {table}, such as {strays[0]:g}, lie far from the others; use one scale"
        )
    if min(right.sum(), (~right).sum()) >= 20 and auroc(scores[right], scores[~right]) < 0.35:
        yield f"the scores of {table} are lower for right answers than wrong ones; if they are distances, negate them"
