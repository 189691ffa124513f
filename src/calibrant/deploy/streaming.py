"""A predictor's answers for a table of any length, a batch at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from calibrant.data.predictions.table import Answer, AnswerTable, read_answers
from calibrant.deploy.predictor import Prediction, Predictor
from calibrant.errors import InputError
from calibrant.files.columns import Column, matches, text_columns
from calibrant.files.table import read_table

_BATCH = 1024


def predict_file(
    predictor: Predictor,
    path: Path,
    *,
    text: Sequence[str] | None = None,
    keep: Sequence[str] = (),
    encoding: str | None = None,
    predicted: str | None = None,
    score: str | None = None,
    say: Callable[[str], None] = lambda _: None,
) -> Iterator[tuple[tuple[str, ...], tuple[str, ...], Prediction]]:
    """Each row's text or pair, its cells in the columns to `keep`, and its prediction.

    `predicted` and `score` name the columns of a vendor's answers, for an export that takes them.
    """
    table, classes = predictor.manifest.table, predictor.label_names[:-1]
    rows = read_messages(
        predictor, path, text=text, keep=keep, encoding=encoding, predicted=predicted, score=score, say=say
    )
    while batch := list(islice(rows, _BATCH)):
        examples = [row.example for row in batch]
        if table is None:
            found = predictor.predict(examples)
        elif (table.score and batch[0].score is None) or (table.probabilities and not batch[0].probabilities):
            raise InputError(
                f"{path} lacks the vendor's scores, which this export needs; name their column with --score"
            )
        else:
            found = predictor.predict(
                examples,
                predicted=[row.predicted for row in batch],
                scores=[row.score or 0.0 for row in batch],
                probabilities=[[row.probabilities.get(name, 0.0) for name in classes] for row in batch],
            )
        yield from zip(examples, (row.kept for row in batch), found, strict=True)


def read_messages(
    predictor: Predictor,
    path: Path,
    *,
    text: Sequence[str] | None = None,
    keep: Sequence[str] = (),
    encoding: str | None = None,
    predicted: str | None = None,
    score: str | None = None,
    say: Callable[[str], None] = lambda _: None,
) -> Iterator[Answer]:
    """The rows that `predict_file` answers. Only those for a vendor's export have a label and a score."""
    table, classes = predictor.manifest.table, predictor.label_names[:-1]
    if table is None:
        if predicted or score:
            raise InputError("this export runs its own model; leave out --predicted and --score")
        texts = text_columns(text)
        records = read_table(path, [*texts, *(Column("--keep", (name,)) for name in keep)], encoding, say)
        return (Answer(each.cells[: len(texts)], None, None, {}, each.cells[len(texts) :]) for each in records)
    answers = AnswerTable(str(path))
    # The columns that the run had, where this table has them too. Otherwise they are found by their usual names.
    header = answers.header(text, encoding)
    was_predicted, was_score = (
        name if name and matches(header, [name]) else None for name in (table.predicted, table.score)
    )
    answers = replace(answers, predicted=predicted or was_predicted, score=score or was_score)
    if table.probabilities:
        answers = replace(answers, probabilities=table.probabilities)
    return read_answers(answers, classes, table.out_of_scope, text=text, keep=keep, encoding=encoding, say=say)
