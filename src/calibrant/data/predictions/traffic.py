"""A table of predictions as a dataset: the table is itself the sample of traffic."""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from calibrant.arrays import OUT_OF_SCOPE, Floats, Integers
from calibrant.data.corpus import Corpus, Example
from calibrant.data.hub import Reader
from calibrant.data.labels import class_names, match_label
from calibrant.data.predictions.table import LABEL_LIKE, Answer, AnswerColumns, AnswerParser, AnswerTable, is_fallback
from calibrant.data.tables.dividing import divide
from calibrant.data.tables.labelled import Labelled, cite
from calibrant.data.tables.own import TRAFFIC_MAY_LACK, OwnData
from calibrant.errors import InputError
from calibrant.files.columns import Column, matches, text_columns
from calibrant.text import same_text


@dataclass(frozen=True, eq=False)
class Answers:
    """What a classifier said to each row of `Corpus.traffic`."""

    # Positions in `Corpus.label_names`, and -1 for a refusal.
    predicted: Integers
    # Any finite numbers, and 0 for a refusal. Without a column of scores, the predicted label's probability.
    scores: Floats | None
    # Rows × classes, as given: 0 for a class with no column, and not renormalised.
    probabilities: Floats | None
    columns: AnswerColumns


def load_answers(own: OwnData, table: AnswerTable, reader: Reader) -> tuple[Corpus, Answers]:
    """The corpus has no shifts, since the table answers only its own rows. Its `dropped` is filled in."""
    tables = replace(own, validation=None, test=None, shifts={}).read(reader)
    header, texts = table.header(own.text, own.encoding), text_columns(own.text)
    known = {row.label for row in (*tables.train, *tables.traffic) if row.label}
    nameable = sorted({*known, *own.out_of_scope, *_labels_in(table, header, own)})
    columns = table.columns(header, nameable, own.label, needs_label=not tables.traffic)

    truth = [Column("label", (columns.label,))] if columns.label else []
    records = list(own.records(table.path, [*truth, *columns.wanted], reader, TRAFFIC_MAY_LACK))
    if truth:
        own.refuse_picked(table.path)
        kept = own.labelled(records, reader)
        records, traffic = [record for record, _ in kept], [row for _, row in kept]
        known |= {row.label for row in traffic if row.label}
    labels = sorted(set(class_names(sorted(known)).values()))
    parser = AnswerParser(table.path, columns, labels, own.out_of_scope)
    answers = [parser.parse(record, len(texts)) for record in records]
    if not truth:
        traffic, answers = _joined(tables.traffic, answers, table.path)

    said = {answer.predicted for answer in answers if answer.predicted} | set(answers[0].probabilities)
    if said.isdisjoint(labels):
        first = cite(labels[:1], [*tables.train, *traffic])
        raise InputError(
            f"no predicted label in {table.path} is one of the true labels, such as {first}; "
            "spell them alike, or name the right column with `predicted`"
        )
    # A label may be out of scope although only the classifier uses it.
    refused = {record.cells[-len(columns.wanted)].strip() for record in records} | set(columns.probabilities.values())
    only_said = [name for name in own.out_of_scope if match_label(name, labels) is None]
    only_said = [name for name in only_said if match_label(name, sorted(refused)) is not None]
    outside = [*own.out_of_scope, *filter(is_fallback, labels)]
    tables = replace(tables, out_of_scope_labels=outside, validation=[], test=[], traffic=traffic)
    corpus = divide(tables, reader, {*said, *labels, *only_said})
    arrays = _as_arrays(answers, corpus.label_names, columns)
    notes = (*corpus.notes, *_doubts(arrays, corpus, traffic, Path(table.path).name, bool(outside)))
    return replace(corpus, notes=notes).without_leaks(reader.dropped), arrays


def _labels_in(table: AnswerTable, header: list[str], own: OwnData) -> set[str]:
    """The labels that columns of probabilities could be named after."""
    names = [header[i] for i in matches(header, [own.label] if own.label else LABEL_LIKE)]
    records = own.records(table.path, [Column("label", (name,), required=False) for name in names], Reader(None))
    return {cell for record in records for cell in record.cells[len(record.cells) - len(names) :] if cell.strip()}


def _joined(traffic: list[Labelled], answers: list[Answer], path: str) -> tuple[list[Labelled], list[Answer]]:
    """By text, as it is spelt if possible. The copies of a text take its answers in order, and then the last again."""
    by_text: dict[Example | str, deque[Answer]] = defaultdict(deque)
    for answer in answers:
        by_text[answer.example].append(answer)
        by_text[same_text(*answer.example)].append(answer)
    found = [by_text.get(row.example) or by_text.get(same_text(*row.example)) for row in traffic]
    if not any(found):
        raise InputError(f"{path} has no true labels, and none of its texts is in `traffic`; check both tables")
    # A missing answer may have been a confident mistake, so the certificate must meet it as one.
    surest = deque([max(answers, key=lambda answer: (answer.predicted is not None, answer.score or 0))])
    rows = [row if has else row._replace(label=None, lacks="answer") for row, has in zip(traffic, found, strict=True)]
    queues = [queue or surest for queue in found]
    return rows, [queue.popleft() if len(queue) > 1 else queue[0] for queue in queues]


def _as_arrays(answers: list[Answer], names: tuple[str, ...], columns: AnswerColumns) -> Answers:
    number = cache(lambda label: OUT_OF_SCOPE if label is None else match_label(label, names))
    probabilities = None
    if columns.probabilities:
        probabilities = np.zeros((len(answers), len(names)))
        for label in answers[0].probabilities:
            probabilities[:, number(label)] = [answer.probabilities[label] for answer in answers]
    return Answers(
        predicted=np.array([number(answer.predicted) for answer in answers], np.int64),
        scores=None if answers[0].score is None else np.array([answer.score for answer in answers]),
        probabilities=probabilities,
        columns=columns,
    )


def _doubts(answers: Answers, corpus: Corpus, traffic: list[Labelled], table: str, has_outside: bool) -> Iterator[str]:
    if answers.scores is None:
        yield f"no column of scores was found in {table}; if it has one, name it with `score`"
    if answers.probabilities is not None and not has_outside:
        total = answers.probabilities.sum(axis=1).mean()
        if abs(total - 1) > 0.02:
            yield f"the probabilities in {table} sum to {total:.2f}; if a column was missed, list all `probabilities`"
    labels = corpus.traffic.labels
    commonest = int(np.bincount(labels[labels >= 0], minlength=1).argmax())
    if not has_outside and commonest not in answers.predicted:
        yield (
            f"the commonest true label, {cite([corpus.label_names[commonest]], traffic)}, is never predicted; "
            "if it means out of scope, name it with `out_of_scope`"
        )
