"""A table of predictions as a dataset: the table is itself the sample of traffic."""

from collections import Counter, defaultdict, deque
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
from calibrant.data.tables.own import TRAFFIC_MAY_LACK, OwnData, refuse_oversized
from calibrant.errors import InputError
from calibrant.files.columns import Column, is_name, matches, text_columns
from calibrant.files.listing import each_table
from calibrant.files.table import Record
from calibrant.files.table_file import Say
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
    # How many of the refusals were left empty, and the share of the table's answers that were no class.
    blanks: int
    invented: float


def load_answers(own: OwnData, table: AnswerTable, reader: Reader) -> tuple[Corpus, Answers]:
    """The corpus has no shifts, since the table answers only its own rows. Its `dropped` is filled in."""
    tables = replace(own, validation=None, test=None, shifts={}).read(reader)
    refuse_oversized(Path(table.path))
    known = {row.label for row in (*tables.train, *tables.traffic) if row.label}
    columns_in, records = _read(own, table, known, not tables.traffic, reader)
    columns, has_truth = next(iter(columns_in.values())), any(each.label for each in columns_in.values())
    if has_truth:
        own.refuse_picked(table.path)
        kept = own.labelled(records, reader)
        records, tables = [record for record, _ in kept], replace(tables, traffic=[row for _, row in kept])
    cells = {record.cells[-len(columns_in[record.file].wanted)].strip() for record in records}
    tables, whole = tables.with_retrieval_intents(reader, cells)
    known = {whole.get(label, label) for label in known} | {row.label for row in tables.traffic if row.label}
    labels, traffic = sorted(set(class_names(sorted(known)).values())), tables.traffic
    parsers = {
        file: AnswerParser(str(file), its, labels, tables.out_of_scope_labels) for file, its in columns_in.items()
    }
    answers = [parsers[record.file].parse(record, len(text_columns(own.text))) for record in records]

    with_chances = {label for answer in answers for label in answer.probabilities}
    said = {answer.predicted for answer in answers if answer.predicted} | with_chances
    if said.isdisjoint(labels):
        first = cite(labels[:1], [*tables.train, *traffic])
        raise InputError(
            f"no predicted label in {table.path} is one of the true labels, such as {first}; "
            "spell them alike, or name the right column with `predicted`"
        )
    answers, invented = _without_invented(answers, {*labels, *with_chances}, Path(table.path).name, reader)
    if not has_truth:
        traffic, answers = _joined(traffic, answers, table.path)
    # A label may be out of scope although only the classifier uses it.
    refused = {whole.get(cell, cell) for cell in cells} | set(columns.probabilities.values())
    only_said = [name for name in own.out_of_scope if match_label(name, labels) is None]
    only_said = [name for name in only_said if match_label(name, sorted(refused)) is not None]
    outside = [*tables.out_of_scope_labels, *filter(is_fallback, labels)]
    tables = replace(tables, out_of_scope_labels=outside, validation=[], test=[], traffic=traffic)
    corpus = divide(tables, reader, {*with_chances, *labels, *only_said})
    arrays = _as_arrays(answers, corpus.label_names, columns, invented)
    notes = (*corpus.notes, *_doubts(arrays, corpus, traffic, Path(table.path).name, bool(outside)))
    return replace(corpus, notes=notes).without_leaks(reader.dropped), arrays


def _read(
    own: OwnData, table: AnswerTable, known: set[str], needs_label: bool, reader: Reader
) -> tuple[dict[Path, AnswerColumns], list[Record]]:
    """Each file's columns, which may be named differently in each, and the records of all."""
    columns_in: dict[Path, AnswerColumns] = {}

    def labels_in(file: Path, _: Say) -> Iterator[str]:
        """Those that columns of probabilities could be named after."""
        header = replace(table, path=str(file)).header(own.text, own.encoding, own.label)
        names = [header[i] for i in matches(header, [own.label] if own.label else LABEL_LIKE)]
        wanted = [Column("label", (name,), required=False) for name in names]
        for record in own.records(str(file), wanted, Reader(None)) if names else ():
            yield from filter(str.strip, record.cells[-len(names) :])

    def records_in(file: Path, say: Say) -> Iterator[Record]:
        its = replace(table, path=str(file))
        if header := its.header_of(first := its.first_records(own.text, own.encoding), own.text, own.label):
            columns = columns_in[file] = its.columns(header, nameable, own.label, needs_label, first)
            truth = [Column("label", (columns.label,))] if columns.label else []
            yield from own.records(str(file), [*truth, *columns.wanted], reader, TRAFFIC_MAY_LACK, say)

    nameable = sorted({*known, *own.out_of_scope, *each_table(Path(table.path), labels_in)})
    if not (records := list(each_table(Path(table.path), records_in, reader.notes.append))):
        raise InputError(f"{table.path} has no row with an answer; name the classifier's column with `predicted`")
    for setting in ("label", "score", "probabilities"):
        with_it = {bool(getattr(columns, setting)): file.name for file, columns in columns_in.items()}
        if len(with_it) > 1:
            raise InputError(
                f"{with_it[True]} has a column for `{setting}`, and {with_it[False]} has none; "
                "give it a usual name there, or move that file out of the folder"
            )
    return columns_in, records


def _without_invented(
    answers: list[Answer], classes: set[str], table: str, reader: Reader
) -> tuple[list[Answer], float]:
    """An answer that is no class, such as an LLM's own invention, is a refusal. Also gives the share of those."""
    invented = Counter(each.predicted for each in answers if each.predicted and each.predicted not in classes)
    if invented:
        example = next((f", such as {name!r}," for name, _ in invented.most_common() if is_name(name)), "")
        reader.notes.append(
            f"{invented.total()} answer(s) in {table}{example} are neither a true label nor a training class, "
            "and count as refusals; if they are classes, give `train`"
        )
    return [
        each._replace(predicted=None, score=None if each.score is None else 0.0) if each.predicted in invented else each
        for each in answers
    ], invented.total() / len(answers)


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
    taken = [queue.popleft() if len(queue) > 1 else queue[0] for queue in queues]
    return list(map(_sliced_by_either, rows, taken)), taken


def _sliced_by_either(row: Labelled, answer: Answer) -> Labelled:
    """A log often has the channel, and its table of labels does not."""
    if isinstance(row.slices, InputError) and answer.record and not isinstance(answer.record.slices, InputError):
        return row._replace(slices=() if row.lacks == "answer" else answer.record.slices)
    return row


def _as_arrays(answers: list[Answer], names: tuple[str, ...], columns: AnswerColumns, invented: float) -> Answers:
    number = cache(lambda label: OUT_OF_SCOPE if label is None else match_label(label, names))
    probabilities = None
    if columns.probabilities:
        probabilities = np.zeros((len(answers), len(names)))
        for label in {label for answer in answers for label in answer.probabilities}:
            probabilities[:, number(label)] = [answer.probabilities.get(label, 0.0) for answer in answers]
    return Answers(
        predicted=np.array([number(answer.predicted) for answer in answers], np.int64),
        scores=None if answers[0].score is None else np.array([answer.score for answer in answers]),
        probabilities=probabilities,
        columns=columns,
        blanks=sum(answer.is_blank for answer in answers),
        invented=invented,
    )


def _doubts(answers: Answers, corpus: Corpus, traffic: list[Labelled], table: str, has_outside: bool) -> Iterator[str]:
    if answers.scores is None:
        yield f"no column of scores was found in {table}; if it has one, name it with `score`"
    if answers.probabilities is not None and not has_outside:
        total = answers.probabilities.sum(axis=1).mean()
        if abs(total - 1) > 0.02:
            yield f"the probabilities in {table} sum to {total:.2f}; if a column was missed, list all `probabilities`"
    labels = corpus.traffic.labels
    if not np.any((answers.predicted == labels) & (labels >= 0)):
        yield f"no answer in {table} is right; `rasa test` writes the right ones only with --successes, in another file"
    commonest = int(np.bincount(labels[labels >= 0], minlength=1).argmax())
    if not has_outside and commonest not in answers.predicted:
        yield (
            f"the commonest true label, {cite([corpus.label_names[commonest]], traffic)}, is never predicted; "
            "if it means out of scope, name it with `out_of_scope`"
        )
