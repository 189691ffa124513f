"""A user's own dataset, from files or from the Hub. Rows that are left out are counted by reason."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import compress, groupby, islice, product
from pathlib import Path

from calibrant.data.corpus import Corpus
from calibrant.data.hub import HubDataset, Reader
from calibrant.data.tables.dividing import Tables, divide, divide_by_intents
from calibrant.data.tables.intents import Intents
from calibrant.data.tables.joining import joined
from calibrant.data.tables.labelled import MOST_CLASSES, NO_CLASS, Labelled
from calibrant.data.tables.several_labels import one_label_each
from calibrant.data.tables.slices import slice_columns, with_slices
from calibrant.errors import InputError
from calibrant.files.columns import ROW_KEY, Column, NotATable, label_column, matches, text_columns
from calibrant.files.expressions import roots, search
from calibrant.files.folders import BROKEN_STREAM, FileName, open_bytes, stored_size
from calibrant.files.formats import read_arrow, split_of
from calibrant.files.layouts import OUTSIDE, PASSED, SEVERAL
from calibrant.files.listing import every_table
from calibrant.files.spreadsheet import as_typed
from calibrant.files.table import NO_ROW, Record, read_table, records_of
from calibrant.files.table_file import Say, TableFile

# What a row of traffic may lack. Leaving it out could hide an error from the certificate.
TRAFFIC_MAY_LACK = ("text", "label")
# Prodigy keeps the suggestions that its annotator turned down.
_VERDICT = Column("answer", ("answer",), required=False)
# The column that marks the rows which `calibrant monitor` picked for being hard.
PICKED_BECAUSE = "picked_because"
MOST_BYTES, MOST_ROWS = 4 * 2**30, 10_000_000

# The rows of a JSON file or a folder that names its splits, by split. Any other table is all under "".
Splits = dict[str, list[Labelled]]


@dataclass(frozen=True)
class OwnData:
    """Where a dataset's tables are, and how to read them. docs/data.md describes each field."""

    name: str
    # Paths, or with `hub` the names of splits. Those left out are cut from the others.
    train: str | Sequence[str] | None = None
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
    where: str | None = None
    group: str | None = None
    slice: Sequence[str] | None = None
    # The tables of intents of its classifiers. Without training rows, they say which labels are in scope.
    intents: Sequence[str] = ()

    @property
    def blank_is_outside(self) -> bool:
        """Whether the user has said that an empty label means out of scope."""
        return NO_CLASS in map(str.strip, self.out_of_scope)

    def load(self, reader: Reader) -> Corpus:
        """Reads the tables and divides their rows."""
        tables = self.read(reader)
        if tables.train or not self.intents:
            return divide(tables, reader)
        intents = [label for table in self.intents for label in Intents.read(table, self.encoding).labels]
        return divide_by_intents(tables, reader, intents)

    def read(self, reader: Reader) -> Tables:
        """Reads every table that is given."""
        oldest, *later = [self.train] if self.train is None or isinstance(self.train, str) else self.train
        first, *more = self._training_splits([oldest, *later], reader)
        added = [(str(table), _pick("train", table, splits)) for table, splits in zip(later, more, strict=True)]
        validation, test = (
            _pick(split, table, self._splits_in(table, reader, self.hub)) if table else first.get(split, [])
            for split, table in (("validation", self.validation), ("test", self.test))
        )
        strays = self.records(self.out_of_scope_file, [], reader) if self.out_of_scope_file else ()
        of_traffic = self._with_columns_of(self.traffic, may_differ=False)
        if self.traffic:
            of_traffic.refuse_picked(self.traffic)
        traffic = of_traffic._splits_in(self.traffic, reader, is_traffic=True)
        tables = Tables(
            name=self.name,
            out_of_scope_labels=self.out_of_scope,
            train=joined(_pick("train", oldest, first), added, self.out_of_scope, reader),
            validation=validation,
            test=test,
            out_of_scope=[Labelled(each.cells, NO_CLASS, each.place, slices=each.slices) for each in strays],
            traffic=[row for split in sorted(traffic) for row in traffic[split]],
            shifts={name: _pick("test", table, self._splits_in(table, reader)) for name, table in self.shifts.items()},
        )
        marked = {row.label for table in tables.given for row in table if row.label and row.is_outside}
        return replace(tables, out_of_scope_labels=[*self.out_of_scope, *sorted(marked)])

    def records(
        self, table: str, more: list[Column], reader: Reader, may_lack: Sequence[str] = (), say: Say | None = None
    ) -> Iterator[Record]:
        """A file's or folder's texts and `more` columns, where every required cell but `may_lack` is filled in."""
        path, wanted = Path(table), [*text_columns(self.text), *more]
        refuse_oversized(path)
        has_verdicts = not any(matches(column.names, _VERDICT.names) for column in wanted)
        say = say or reader.notes.append
        columns = [*wanted, _VERDICT] if has_verdicts else wanted
        is_sample = may_lack == TRAFFIC_MAY_LACK and any(column.setting == "label" for column in more)
        group = [Column("group", (self.group,))] if self.group and is_sample else []
        where = self._where_for(path, say)
        records = read_table(path, [*columns, *slice_columns(self.slice), *group], self.encoding, say, where)
        records = map(_unguarded, map(_with_group, records) if group else records)
        records = self._sliced(records, columns, partial(read_table, encoding=self.encoding, where=where))
        return _usable(records, wanted, table, path.name, reader, may_lack)

    def _sliced(
        self,
        records: Iterator[Record],
        before: Sequence[Column],
        read: Callable[[Path, list[Column]], Iterator[Record]],
    ) -> Iterator[Record]:
        """For records in which the cells of `slice` follow those of the columns `before`."""
        required = [*before, *slice_columns(self.slice, required=True)]
        return with_slices(records, len(before), lambda file: read(file, required)) if self.slice else records

    def _where_for(self, table: Path, say: Say) -> str | None:
        """One `where` serves all of a dataset's tables, and what picks a log's records may mean nothing in `train`."""
        if not self.where or not (keys := roots(self.where)):
            return self.where
        first = islice(read_table(table, text_columns(self.text), self.encoding), 1000)
        if any(search(json.dumps(key), record.row.record) is not None for record in first for key in keys):
            return self.where
        say(f"{table.name} has no column {keys[0]!r} for `where`, so all its rows were read")
        return None

    def labelled(
        self, records: Iterable[Record], reader: Reader, is_traffic: bool = True
    ) -> list[tuple[Record, Labelled]]:
        """Records whose text is followed by a label, without each file's tail that nobody has labelled yet."""
        at = len(text_columns(self.text))
        records = one_label_each(records, at)
        last = {record.file: i for i, record in enumerate(records) if record.cells[at].strip() or record.about_label}
        reached = [i <= last.get(record.file, -1) for i, record in enumerate(records)]
        labels = [(record.file, record.cells[at].strip()) for record in compress(records, reached)]
        # Sorting by label puts the blanks last, wherever they were.
        is_sorted = len(last) < len(set(labels)) == len(list(groupby(labels))) < len(labels) / 2
        # If the tails are the only blanks, they are the ones that the user means.
        keeps_tails = is_sorted or (self.blank_is_outside and all(name for _, name in labels))
        rows = []
        for record, is_reached in zip(records, reached, strict=True):
            example, name, file = record.cells[:at], record.cells[at].strip(), record.file.name
            has_label = name or (self.blank_is_outside and not record.about_label)
            lacks = "text" if not all(example) else "" if has_label else "label"
            if (is_reached or keeps_tails) and (is_traffic or not lacks):
                place, is_outside = f"{file}, {record.place}", record.about_label == OUTSIDE
                if self.group and is_traffic and not record.group:
                    raise InputError(f"{place} has no {self.group}; fill it in, with a value of its own if it is alone")
                row = Labelled(example, None if lacks else name, place, lacks, is_outside, record.group, record.slices)
                rows.append((record, row))
            else:
                reader.dropped[f"{record.about_label or 'no label'} in {file}"] += 1
        return rows

    def refuse_picked(self, table: str) -> None:
        """For a table that stands for the traffic, since a certificate holds only on a random sample."""
        for file in every_table(Path(table)):
            if is_picked(file, self.text, self.encoding):
                raise InputError(
                    f"{file} holds rows that were picked, not drawn at random, so it cannot stand for the traffic; "
                    "use the audit.csv of `calibrant monitor` for that, and add these to the training rows"
                )

    def _training_splits(self, tables: Sequence[str | None], reader: Reader) -> list[Splits]:
        readings = [self if self.hub else self._with_columns_of(table, len(tables) > 1) for table in tables]
        if len(tables) > 1 and any(
            (named := getattr(self, key)) and all(getattr(each, key) != named for each in readings)
            for key in ("text", "label")
        ):
            # No table has a column that was named, and reading them says so.
            readings = [self] * len(tables)
        return [each._splits_in(table, reader, self.hub) for each, table in zip(readings, tables, strict=True)]

    def _with_columns_of(self, table: str | None, may_differ: bool) -> "OwnData":
        """As the table is read. If it `may_differ` from the others, usual names stand in for those that it lacks.

        A file to label has `text` and `label`. A column that it kept from the logs may be the classifier's answer.
        """
        if table is None or not (self.text or self.label):
            return self
        sides = ("text", "text_pair")[: len(self.text or "1")]
        others = product([self.text, sides if sides[1:] else None], [self.label, None]) if may_differ else ()
        for text, label, marks in [(sides, "label", [Column(ROW_KEY, (ROW_KEY,))]), *((*each, []) for each in others)]:
            with suppress(InputError, StopIteration):
                next(read_table(Path(table), [*text_columns(text), label_column(label), *marks], self.encoding))
                return replace(self, text=text, label=label)
        return self

    def _splits_in(self, table: str | None, reader: Reader, hub: str | None = None, is_traffic: bool = False) -> Splits:
        if table is None:
            return {"": []}
        may_lack = TRAFFIC_MAY_LACK if is_traffic else ("label",) if self.blank_is_outside else ()
        if hub:
            dataset, where = reader.fetch(HubDataset(hub, self.config or "", (), ""), table), f"{hub} ({table})"
            _refuse_too_many(len(dataset), where)
            wanted, arrow = (*text_columns(self.text), label_column(self.label)), dataset.with_format("arrow")

            def read(name: Path, columns: list[Column]) -> Iterator[Record]:
                rows = read_arrow(dataset.features.arrow_schema, lambda _: arrow.iter(4096), tuple(columns))
                return records_of(rows, TableFile(name, tuple(columns)))

            records = self._sliced(read(Path(where), [*wanted, *slice_columns(self.slice)]), wanted, read)
            records = _usable(records, wanted, where, table, reader, may_lack)
        else:
            records = self.records(table, [label_column(self.label)], reader, may_lack)
        return _by_split(self.labelled(records, reader, is_traffic), hub or table)


def is_picked(file: Path, text: Sequence[str] | None, encoding: str | None) -> bool:
    """Whether a file holds rows that were picked, and so are no sample of the traffic."""
    with suppress(NotATable):
        first = islice(read_table(file, text_columns(text), encoding), 1)
        return any(matches(record.header, [PICKED_BECAUSE]) for record in first)
    return False


def _with_group(record: Record) -> Record:
    return record._replace(cells=record.cells[:-1], group=record.cells[-1].strip())


def _unguarded(record: Record) -> Record:
    """In a file to label, a text that a spreadsheet would run as a formula was written behind an apostrophe."""
    return record._replace(cells=tuple(map(as_typed, record.cells))) if ROW_KEY in record.header else record


def _by_split(rows: Iterable[tuple[Record, Labelled]], where: str) -> Splits:
    parts: Splits = defaultdict(list)
    for record, row in rows:
        parts[record.part].append(row)
    splits: Splits = defaultdict(list)
    has_splits = len(set(map(split_of, parts)) - {None}) > 1
    for part, members in parts.items():
        if (split := split_of(part) if has_splits else "") is None:
            raise InputError(f"{where} holds splits, and {part!r}, which is not one; move it, or name each table")
        splits[split] += members
    return dict(splits) or {"": []}


def _pick(split: str, table: str | None, splits: Splits) -> list[Labelled]:
    if "" not in splits and split not in splits:
        raise InputError(f"{table} holds splits, but none for {split}; add it, or give another table")
    return splits.get(split) or splits[""]


def _usable(
    records: Iterable[Record], wanted: Sequence[Column], where: str, name: str, reader: Reader, may_lack: Sequence[str]
) -> Iterator[Record]:
    required = [(i, column) for i, column in enumerate(wanted) if column.required]
    last, last_column = required[-1]

    @cache
    def is_header_name(label: str) -> bool:
        """Each distinct label comes here once, so a column of ids or texts is refused early."""
        if is_header_name.cache_info().currsize > 3 * MOST_CLASSES:
            raise InputError(f"{where} has over {MOST_CLASSES:,} classes; check the column named by `label`")
        return bool(matches([label], last_column.names))

    count = filled = several = 0
    for record in records:
        cells = record.cells
        empty = [column.setting for i, column in required if not cells[i].strip()]
        is_turned_down = cells[len(wanted) :] in (("reject",), ("ignore",))
        # Several people's labels for one message are weighed together, once all have been read.
        is_weighed_later = record.task is not None or record.about_label in (PASSED, SEVERAL)
        if needed := [each for each in empty if each not in may_lack and not (each == "label" and is_weighed_later)]:
            reader.dropped[f"no {needed[0]} in {name}"] += 1
        elif is_turned_down and may_lack != TRAFFIC_MAY_LACK:
            reader.dropped[f"the answer is reject or ignore in {name}"] += 1
        elif (last_column.setting != "label" or is_header_name(cells[last])) and all(
            matches([cells[i]], column.names) for i, column in required
        ):
            reader.dropped[f"a repeated header in {name}"] += 1
        else:
            _refuse_too_many(count := count + 1, where)
            if is_turned_down and last_column.setting == "label":
                cells, empty = (*cells[:last], "", *cells[last + 1 :]), ["label"]
            filled += not empty
            several += record.about_label == SEVERAL
            yield record._replace(cells=cells[: len(wanted)], row=NO_ROW)
    if several and not filled:
        raise InputError(
            f"the rows of {where} have several labels each; name one with `label`, as a JMESPath expression"
        )
    if not filled:
        raise InputError(f"{where} has no row with every one of its cells filled in; check `text` and `label`")


def refuse_oversized(path: Path) -> None:
    """Takes a file, a folder or a zip. What is compressed is counted as it streams by, up to the limit."""
    tables = every_table(path)
    size, rows = sum(map(stored_size, tables)), 0
    for table in tables:
        if size <= MOST_BYTES:
            unpacked, its_rows = _measured(table, MOST_BYTES - size + stored_size(table))
            size, rows = size + max(unpacked - stored_size(table), 0), rows + its_rows
            _refuse_too_many(rows, path)
    if size > MOST_BYTES:
        raise InputError(f"{path} is over {MOST_BYTES >> 30} GiB; give a sample of its rows")


def _refuse_too_many(rows: int, table: object) -> None:
    if rows > MOST_ROWS:
        raise InputError(f"{table} has over {MOST_ROWS:,} rows; give a sample of them")


def _measured(table: Path, most_bytes: int) -> tuple[int, int]:
    """Its bytes and rows, at least. One that cannot be opened counts for nothing: its reader says what is wrong."""
    import pyarrow.parquet

    name = FileName.of(table)
    # A .json file may spread a row over many lines, and a workbook has no lines.
    has_lines = name.format not in (".json", ".xlsx")
    size, lines, in_quotes = 0, 0, False
    with suppress(OSError, ValueError, RuntimeError, pyarrow.ArrowException, *BROKEN_STREAM), open_bytes(table) as file:
        if name.format == ".parquet":
            return 0, int(pyarrow.parquet.read_metadata(file).num_rows)
        for block in iter(partial(file.read, 2**20), b"") if has_lines or name.compression else ():
            between_quotes = block.replace(b'\\"', b"").split(b'"') if has_lines else [b""]
            size, lines = size + len(block), lines + b"".join(between_quotes[in_quotes::2]).count(b"\n")
            in_quotes ^= len(between_quotes) % 2 == 0
            if lines > MOST_ROWS + 1 or size > most_bytes:
                break
    return size, max(lines - 1, 0)
