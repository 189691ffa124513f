"""A user's own dataset, from files or from the Hub, and what they should know of it before trusting its figures."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from calibrant.data.corpus import NO_ROWS, Corpus, Rows, concatenate, divide_by_scope
from calibrant.data.hub import HubDataset, Reader
from calibrant.data.labels import label_key
from calibrant.data.tables.dividing import (
    Numbering,
    cite,
    once_each,
    texts_of,
    three_splits,
    unseen,
    validation_shares,
    without_overlap,
)
from calibrant.data.tables.reading import (
    NO_CLASS,
    SAMPLE,
    Labelled,
    by_split,
    hub_records,
    labelled,
    refuse_picked,
    table_records,
    without_tail,
)
from calibrant.errors import InputError
from calibrant.files.columns import label_column, text_columns
from calibrant.files.table_file import GARBLED
from calibrant.text import same_text

# With traffic to calibrate and score on, a given validation or test table becomes a shift of this name.
TABLE_SHIFTS = ("validation_table", "test_table")
_ENOUGH_TO_CALIBRATE = 200
_REMEDIES = {
    "label": 'label them, or if no class fits them say so with --out-of-scope "" (in a suite, out_of_scope: "")',
    "text": "fill it in, or remove those that are not messages",
    "answer": "add their answers to the table of predictions",
}


@dataclass(frozen=True)
class Tables:
    """A dataset's rows as they were read. A table that was not given is empty."""

    train: list[Labelled]
    validation: list[Labelled]
    test: list[Labelled]
    out_of_scope: list[Labelled]
    traffic: list[Labelled]
    shifts: Mapping[str, list[Labelled]]


@dataclass(frozen=True)
class OwnData:
    """Where a dataset's tables are, and how to read them. docs/data.md describes each field."""

    name: str
    # Paths, or with `hub` the names of splits. Those left out are cut from the others.
    train: str | None = None
    validation: str | None = None
    test: str | None = None
    hub: str | None = None
    config: str | None = None
    text: Sequence[str] | None = None
    label: str | None = None
    out_of_scope: Sequence[str] = ()
    out_of_scope_file: str | None = None
    traffic: str | None = None
    shifts: Mapping[str, str] = field(default_factory=dict)
    encoding: str | None = None

    @property
    def blank_is_outside(self) -> bool:
        """Whether the user has said that an empty label means out of scope."""
        return NO_CLASS in map(str.strip, self.out_of_scope)

    def load(self, reader: Reader) -> Corpus:
        """Reads the tables and divides their rows."""
        return self.divide(self.read(reader), reader)

    def read(self, reader: Reader) -> Tables:
        """Reads every table that is given."""
        texts = text_columns(self.text)
        wanted = [*texts, label_column(self.label)]

        def splits_in(table: str | None, hub: str | None = None, is_sample: bool = False) -> dict[str, list[Labelled]]:
            if table is None:
                return {"": []}
            may_lack = SAMPLE if is_sample else ("label",) if self.blank_is_outside else ()
            if hub:
                records = hub_records(HubDataset(hub, self.config or "", (), ""), table, wanted, reader, may_lack)
            else:
                records = table_records(table, wanted, self.encoding, reader, may_lack)
            splits = by_split(without_tail(records, -1, self.blank_is_outside, reader), hub or table)
            return {split: [labelled(r, -1, self.blank_is_outside) for r in rows] for split, rows in splits.items()}

        def pick(split: str, table: str | None, splits: dict[str, list[Labelled]]) -> list[Labelled]:
            if "" not in splits and split not in splits:
                raise InputError(f"{table} holds splits, but none for {split}; add it, or give another table")
            return splits.get(split) or splits[""]

        first = splits_in(self.train, self.hub)
        validation, test = (
            pick(split, table, splits_in(table, self.hub)) if table else first.get(split, [])
            for split, table in (("validation", self.validation), ("test", self.test))
        )
        strays = table_records(self.out_of_scope_file, texts, self.encoding, reader) if self.out_of_scope_file else ()
        if self.traffic:
            refuse_picked(self.traffic, self.text, self.encoding)
        return Tables(
            train=pick("train", self.train, first),
            validation=validation,
            test=test,
            out_of_scope=[Labelled(record.cells, NO_CLASS, record.place) for record in strays],
            traffic=[row for _, rows in sorted(splits_in(self.traffic, is_sample=True).items()) for row in rows],
            shifts={name: pick("test", table, splits_in(table)) for name, table in self.shifts.items()},
        )

    def divide(self, tables: Tables, reader: Reader, predicted: Iterable[str] = ()) -> Corpus:
        """Gives each row its purpose. `predicted` labels are classes even if no row has them."""
        shifts = dict(tables.shifts)
        if tables.traffic:
            named = zip(TABLE_SHIFTS, (tables.validation, tables.test), strict=True)
            shifts |= {name: rows for name, rows in named if rows}
            tables = replace(tables, validation=[], test=[])
        given = (tables.train, tables.validation, tables.test, tables.traffic)
        numbering = Numbering.of(given, predicted, self.out_of_scope, self.name)
        train, strays = numbering.rows(tables.train), numbering.rows(tables.out_of_scope)
        strays = once_each(strays, "an out-of-scope", reader)
        if tables.traffic:
            validation, test = strays, NO_ROWS
        else:
            validation, test = numbering.rows(tables.validation), numbering.rows(tables.test)
            train, validation, test = three_splits(train, validation, test, reader.seed)
            calibrating, tested = strays.split(0.5, reader.seed)
            validation = concatenate([once_each(validation, "a validation", reader), calibrating])
            test = concatenate([test, tested])
        corpus, trained = divide_by_scope(numbering.names, numbering.outside, train, validation, test), texts_of(train)
        corpus = replace(without_overlap(corpus, trained, reader), traffic=numbering.by_scope(tables.traffic))
        shifted = {
            name: unseen(numbering.shift(name, rows, reader), trained, f"also in train, in the shift {name}", reader)
            for name, rows in shifts.items()
        }
        held_out = bool(tables.validation) + bool(tables.test)
        judged = [row for table in given for row in table if row.label is not None]
        doubts = (*about_sample(tables.traffic), *about_rows(judged, numbering), *about_splits(corpus, judged))
        return replace(
            corpus,
            is_cut_from_train=not (tables.traffic or held_out),
            validation_shares=(1.0, 1.0) if tables.traffic else validation_shares(held_out, bool(len(strays))),
            shifts={name: _already_read(rows) for name, rows in shifted.items()},
            notes=tuple(dict.fromkeys([*reader.notes, *doubts])),
        )


def _already_read(rows: Rows) -> Callable[[], Rows]:
    # Not on demand, since the rows that a shift loses are counted with the others.
    return partial(rows.slice, 0, len(rows))


def calibration_warning(rows: int) -> str | None:
    """A line if so few rows calibrate that the fit cannot be trusted."""
    if rows >= _ENOUGH_TO_CALIBRATE:
        return None
    return f"only {rows} rows calibrate, too few to trust the fit; give it at least {_ENOUGH_TO_CALIBRATE}"


def about_sample(traffic: list[Labelled]) -> Iterator[str]:
    """The rows that cannot be judged."""
    for lacks, remedy in _REMEDIES.items():
        if places := [row.place for row in traffic if row.lacks == lacks]:
            yield (
                f"{len(places)} row(s) of traffic have no {lacks}, such as {places[0]}; they count as wrong in the "
                f"certificate and are left out of the figures, so {remedy}"
            )


def about_rows(rows: list[Labelled], numbering: Numbering) -> Iterator[str]:
    """What shows only before repeats are dropped and rows are divided."""
    first: dict[str, Labelled] = {}
    conflicts: dict[str, str] = {}
    for row in rows:
        earlier = first.setdefault(text := same_text(*row.example), row)
        if numbering.number_of[earlier.label] != numbering.number_of[row.label]:
            conflicts.setdefault(text, f"{earlier.place} and at {row.place}")
    if conflicts:
        where = next(iter(conflicts.values()))
        yield f"{len(conflicts)} text(s) have two labels, such as that at {where}; keep the right one"
    if garbled := [row.place for row in first.values() if any(map(GARBLED.search, row.example))]:
        yield (
            f"{len(garbled)} text(s) look garbled, such as that at {garbled[0]}; "
            "they are used as they are, so export them again as UTF-8"
        )
    spellings = Counter(numbering.number_of[label] for label in {row.label for row in rows})
    merged = sorted(numbering.names[number] for number, count in spellings.items() if count > 1)
    # That 1.0 is 1 needs no saying.
    if merged := [name for name in merged if any(map(str.isalpha, name))]:
        yield f"several spellings were read as one class for {cite(merged, rows)}; rename any that is another class"


def about_splits(corpus: Corpus, rows: list[Labelled]) -> Iterator[str]:
    """What shows once they are divided."""
    if set(map(label_key, corpus.label_names)) == {"-1", "0", "1"}:
        yield "the label '-1' is taken for a class; name it with `out_of_scope`, or empty it if it means no label"
    trained = {same_text(*example) for example in corpus.train.examples}
    if seen := sum(same_text(*example) in trained for example in corpus.traffic.examples):
        yield (
            f"{seen} of {len(corpus.traffic)} traffic texts are also in train; if they were copied there from this "
            "sample they flatter the figures, so remove them from train"
        )
    splits, remedy = {"train": corpus.train, "validation": corpus.validation, "test": corpus.test}, "remove the class"
    if len(corpus.traffic):
        # A sample of traffic is expected to miss the rarer classes.
        splits, remedy = {"train": corpus.train} if trained else {}, "name it with `out_of_scope`"
    for name, split in splits.items():
        present = set(split.labels.tolist())
        if missing := [label for number, label in enumerate(corpus.label_names) if number not in present]:
            yield f"{name} has no rows of {cite(missing, rows)}; add some, or {remedy}"
