"""Gives each row of a user's tables its purpose: cuts the splits that they lack, and keeps each text to one split."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from calibrant.data.corpus import LEAKED, NO_ROWS, Corpus, Example, Rows, concatenate, divide_by_scope
from calibrant.data.hub import Reader
from calibrant.data.labels import match_label, retrieval_intents
from calibrant.data.tables.intents import spelt_otherwise
from calibrant.data.tables.labelled import Labelled, Numbering, about_rows, about_sample, about_splits, cite
from calibrant.errors import InputError
from calibrant.hashing import seed_of
from calibrant.text import same_text

# With traffic to calibrate and score on, a given validation or test table becomes a shift of this name.
TABLE_SHIFTS = ("validation_table", "test_table")
_TRAIN_SHARE = 0.6


@dataclass(frozen=True)
class Tables:
    """A dataset's rows as they were read. A table that was not given is empty."""

    name: str
    out_of_scope_labels: Sequence[str]
    train: list[Labelled]
    validation: list[Labelled]
    test: list[Labelled]
    out_of_scope: list[Labelled]
    traffic: list[Labelled]
    shifts: Mapping[str, list[Labelled]]

    @property
    def given(self) -> tuple[list[Labelled], ...]:
        """Those whose labels make the classes."""
        return self.train, self.validation, self.test, self.traffic

    def with_retrieval_intents(
        self, reader: Reader, predicted: Collection[str] = ()
    ) -> tuple["Tables", dict[str, str]]:
        """With sub-intents read as their retrieval intent where that is meant, and each label that was so renamed."""
        labels = [{row.label for row in table if row.label} for table in self.given]
        if not (whole := retrieval_intents([*labels, predicted], self.out_of_scope_labels)):
            return self, whole
        names = cite(sorted(set(whole.values())), [])
        reader.notes.append(f"the sub-intents of {names} were read as their retrieval intent")

        def renamed(table: list[Labelled]) -> list[Labelled]:
            return [row._replace(label=whole.get(row.label or "", row.label)) for row in table]

        train, validation, test, traffic = map(renamed, self.given)
        shifts = {name: renamed(table) for name, table in self.shifts.items()}
        return replace(self, train=train, validation=validation, test=test, traffic=traffic, shifts=shifts), whole


def divide(tables: Tables, reader: Reader, predicted: Iterable[str] = ()) -> Corpus:
    """Gives each row its purpose. `predicted` labels are classes even if no row has them."""
    tables, _ = tables.with_retrieval_intents(reader)
    shifts = dict(tables.shifts)
    if tables.traffic:
        named = zip(TABLE_SHIFTS, (tables.validation, tables.test), strict=True)
        shifts |= {name: rows for name, rows in named if rows}
        tables = replace(tables, validation=[], test=[])
    given = tables.given
    numbering = Numbering.of(given, predicted, tables.out_of_scope_labels, tables.name)
    train, strays = numbering.rows(tables.train), numbering.rows(tables.out_of_scope)
    strays = _once_each(strays, "an out-of-scope", reader)
    if tables.traffic:
        validation, test = strays, NO_ROWS
    else:
        validation, test = numbering.rows(tables.validation), numbering.rows(tables.test)
        train, validation, test = _three_splits(train, validation, test, reader.seed)
        calibrating, tested = strays.split(0.5, reader.seed)
        validation = concatenate([_once_each(validation, "a validation", reader), calibrating])
        test = concatenate([test, tested])
    corpus, trained = divide_by_scope(numbering.names, numbering.outside, train, validation, test), _texts_of(train)
    corpus = replace(_without_overlap(corpus, trained, reader), traffic=numbering.by_scope(tables.traffic))
    shifted = _shifts(shifts, numbering, trained, reader)
    held_out = bool(tables.validation) + bool(tables.test)
    judged = [row for table in given for row in table if row.label is not None]
    doubts = (*about_sample(tables.traffic), *about_rows(judged, numbering), *about_splits(corpus, judged))
    return replace(
        corpus,
        is_cut_from_train=not (tables.traffic or held_out),
        validation_shares=(1.0, 1.0) if tables.traffic else _validation_shares(held_out, bool(len(strays))),
        shifts=shifted,
        notes=tuple(dict.fromkeys([*reader.notes, *doubts])),
    )


def divide_by_intents(tables: Tables, reader: Reader, intents: Sequence[str]) -> Corpus:
    """For a dataset without training rows. Its classes are the `intents`, and any other label is out of scope."""
    tables, _ = tables.with_retrieval_intents(reader, intents)
    rows = [row for table in tables.given for row in table if row.label]
    labels = sorted({row.label for row in rows if row.label})
    intent_of = {label: intents[at] for label in labels if (at := match_label(label, intents)) is not None}
    if labels and not intent_of:
        raise spelt_otherwise(labels)
    named = list(tables.out_of_scope_labels)
    if others := [label for label in labels if label not in intent_of and match_label(label, named) is None]:
        reader.notes.append(
            f"{sum(row.label in others for row in rows)} row(s) count as out of scope, since the table of intents "
            f"lacks {cite(others, rows)}; add any that is an intent, and name the others with `out_of_scope`"
        )

    def respelt(table: list[Labelled]) -> list[Labelled]:
        return [row._replace(label=intent_of.get(row.label or "", row.label)) for row in table]

    _, validation, test, traffic = map(respelt, tables.given)
    tables = replace(tables, out_of_scope_labels=[*named, *others], validation=validation, test=test, traffic=traffic)
    return divide(tables, reader, intents)


def with_shifts(corpus: Corpus, tables: Tables, reader: Reader) -> Corpus:
    """A dataset that came divided, with the user's shifts beside its own."""
    if taken := sorted(tables.shifts.keys() & corpus.shifts.keys()):
        raise InputError(f"{tables.name} already has a shift called {taken[0]}; call yours something else")
    for name, rows in tables.shifts.items():
        if rows and (len(rows[0].example) == 2) != corpus.train.paired:
            wanted = "pairs, so name two columns" if corpus.train.paired else "single texts, so name one column"
            raise InputError(f"{tables.name} has {wanted} of the shift {name} with `text`")
    names = [*corpus.label_names, *corpus.out_of_scope_labels]
    numbering = Numbering(names, frozenset(corpus.out_of_scope_labels), {name: i for i, name in enumerate(names)})
    shifts = _shifts(tables.shifts, numbering, _texts_of(corpus.train), reader)
    return replace(corpus, shifts={**corpus.shifts, **shifts}, notes=(*corpus.notes, *reader.notes))


def _shifts(
    tables: Mapping[str, list[Labelled]], numbering: Numbering, trained: set[str], reader: Reader
) -> dict[str, Callable[[], Rows]]:
    """They are read now, since the rows that a shift loses are counted with the others."""
    shifted = {
        name: _unseen(numbering.shift(name, rows, reader), trained, f"also in train, in the shift {name}", reader)
        for name, rows in tables.items()
    }
    return {name: partial(Rows, rows.examples, rows.labels) for name, rows in shifted.items()}


def _validation_shares(held_out_tables: int, has_out_of_scope_file: bool) -> tuple[float, float]:
    """Of the in-scope and the out-of-scope rows that a user adds, the shares that become validation rows."""
    inside = ((1 - _TRAIN_SHARE) / 2, 0.5, 1.0)[held_out_tables]
    # A single table's out-of-scope training rows calibrate too.
    return inside, 0.5 if has_out_of_scope_file else inside + _TRAIN_SHARE * (not held_out_tables)


def _three_splits(train: Rows, validation: Rows, test: Rows, seed: int) -> tuple[Rows, Rows, Rows]:
    """Train, validation and test, of which the last two may be given empty."""
    if len(validation) and len(test):
        return train, validation, test
    if len(validation) or len(test):
        # Not from train, which a model that is used as it is has seen.
        return train, *_split_apart(validation if len(validation) else test, 0.5, seed)
    train, rest = _split_apart(train, _TRAIN_SHARE, seed)
    return train, *_split_apart(rest, 0.5, seed)


def _split_apart(rows: Rows, share: float, seed: int) -> tuple[Rows, Rows]:
    """By a hash of each text, within each label.

    So repeats go to one side, or the test would reward remembering them, and new rows move few old ones.
    """
    members: dict[int, list[Example]] = defaultdict(list)
    spellings = _first_spellings(rows)
    distinct = Rows(spellings, rows.labels).distinct()
    for example, label in zip(distinct.examples, distinct.labels.tolist(), strict=True):
        members[label].append(example)
    chosen: set[Example] = set()
    for examples in members.values():
        examples.sort(key=lambda example: seed_of(seed, example))
        chosen.update(examples[: math.floor(share * len(examples) + 0.5)])
    keep = np.array([example in chosen for example in spellings], bool)
    return rows.where(keep), rows.where(~keep)


def _texts_of(*parts: Rows) -> set[str]:
    """Their texts, whatever the case and spacing."""
    return {same_text(*example) for rows in parts for example in rows.examples}


def _unseen(rows: Rows, seen: set[str], reason: str, reader: Reader) -> Rows:
    """The rows whose text is not among `_texts_of` some others. The rest are counted."""
    kept = rows.where(np.array([same_text(*example) not in seen for example in rows.examples], bool))
    return _counted(rows, kept, reason, reader)


def _once_each(rows: Rows, kind: str, reader: Reader) -> Rows:
    """Copies of a text are not independent draws, and would make a threshold look surer than it is."""
    return _counted(rows, _in_one_spelling(rows).distinct(), f"a repeat of {kind} text", reader)


def _without_overlap(corpus: Corpus, trained: set[str], reader: Reader) -> Corpus:
    """No row that trained is tested, and none that trained or is tested calibrates."""
    test, strays = (
        _unseen(rows, trained, "test text also in train", reader) for rows in (corpus.test, corpus.out_of_scope_test)
    )
    tested = _texts_of(test, strays)
    # The training table's out-of-scope rows are in `trained`, and are themselves here to calibrate.
    own = _unseen(corpus.out_of_scope_own, tested | _texts_of(corpus.train), LEAKED, reader)
    return replace(
        corpus,
        validation=_unseen(corpus.validation, tested | trained, LEAKED, reader),
        test=test,
        out_of_scope_test=strays,
        # Planning takes out exact copies, after it has drawn its sample.
        out_of_scope_own=_counted(own, _in_one_spelling(own), "a repeat of an out-of-scope text", reader),
    )


def _first_spellings(rows: Rows) -> list[Example]:
    """Each row's text, as the first row with the same text spells it."""
    first: dict[str, Example] = {}
    return [first.setdefault(same_text(*example), example) for example in rows.examples]


def _in_one_spelling(rows: Rows) -> Rows:
    return rows.without(set(rows.examples).difference(_first_spellings(rows)))


def _counted(rows: Rows, kept: Rows, reason: str, reader: Reader) -> Rows:
    if len(kept) < len(rows):
        reader.dropped[reason] += len(rows) - len(kept)
    return kept
