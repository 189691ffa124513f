"""A user's own dataset: files, or any dataset on the Hub."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from calibrant.data.advice import doubts_about
from calibrant.data.corpus import Corpus
from calibrant.data.hub import HubDataset, Reader
from calibrant.data.intents import divide_by_scope
from calibrant.data.labelled import Labelled, by_split, hub_records, refuse_picked, table_records
from calibrant.data.numbering import NO_LABEL, Numbering
from calibrant.data.rows import NO_ROWS, Rows, concatenate
from calibrant.data.splitting import once_each, three_splits
from calibrant.errors import InputError
from calibrant.files.columns import label_column, text_columns

# With traffic to calibrate and score on, a given validation or test table becomes a shift of this name.
TABLE_SHIFTS = ("validation_table", "test_table")


@dataclass(frozen=True)
class Tables:
    """A dataset's rows as they were read. A table that was not given is empty."""

    train: Labelled
    validation: Labelled
    test: Labelled
    out_of_scope: Labelled
    traffic: Labelled
    shifts: Mapping[str, Labelled]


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

    def load(self, reader: Reader) -> Corpus:
        """Reads the tables and divides their rows."""
        return self.divide(self.read(reader), reader)

    def read(self, reader: Reader) -> Tables:
        """Reads every table that is given."""
        texts = text_columns(self.text)
        wanted = [*texts, label_column(self.label)]

        def splits_in(table: str | None, hub: str | None = None) -> dict[str, Labelled]:
            if table is None:
                return {"": []}
            if hub:
                return by_split(hub_records(HubDataset(hub, self.config or "", (), ""), table, wanted, reader), hub)
            return by_split(table_records(table, wanted, self.encoding, reader), table)

        def pick(split: str, table: str | None, splits: dict[str, Labelled]) -> Labelled:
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
            out_of_scope=list(dict.fromkeys((*record.cells, NO_LABEL) for record in strays)),
            traffic=[row for _, rows in sorted(splits_in(self.traffic).items()) for row in rows],
            shifts={name: pick("test", table, splits_in(table)) for name, table in self.shifts.items()},
        )

    def divide(self, tables: Tables, reader: Reader, predicted: Iterable[str] = ()) -> Corpus:
        """Gives each row its purpose. `predicted` labels are classes even if no row has them."""
        shifts = dict(tables.shifts)
        if tables.traffic:
            given = zip(TABLE_SHIFTS, (tables.validation, tables.test), strict=True)
            shifts |= {name: rows for name, rows in given if rows}
            tables = replace(tables, validation=[], test=[])
        labelled = [*tables.train, *tables.validation, *tables.test, *tables.traffic]
        numbering = Numbering.of({*(row[-1] for row in labelled), *predicted}, self.out_of_scope, self.name)
        train, strays = numbering.rows(tables.train), numbering.rows(tables.out_of_scope)
        if tables.traffic:
            corpus = divide_by_scope(numbering.names, numbering.outside, concatenate([train, strays]), NO_ROWS, NO_ROWS)
        else:
            validation, test = numbering.rows(tables.validation), numbering.rows(tables.test)
            train, validation, test = three_splits(train, validation, test, reader.seed)
            calibrating, tested = strays.split(0.5, reader.seed)
            validation, test = concatenate([once_each(validation, reader), calibrating]), concatenate([test, tested])
            corpus = divide_by_scope(numbering.names, numbering.outside, train, validation, test)
        return replace(
            corpus,
            traffic=numbering.by_scope(tables.traffic),
            shifts={name: _already_read(numbering.shift(name, rows, reader)) for name, rows in shifts.items()},
            notes=tuple(dict.fromkeys([*reader.notes, *doubts_about(numbering.rows(labelled), numbering.names)])),
        )


def _already_read(rows: Rows) -> Callable[[], Rows]:
    # Not on demand, since the rows that a shift loses are counted with the others.
    return partial(rows.slice, 0, len(rows))
