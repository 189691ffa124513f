"""The usable rows of a user's table, within limits of size. Those left out are counted by reason."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import compress, islice
from pathlib import Path
from typing import NamedTuple

from calibrant.data.corpus import Example
from calibrant.data.hub import HubDataset, Reader
from calibrant.errors import InputError
from calibrant.files.columns import Column, matches, text_columns
from calibrant.files.grids import read_arrow
from calibrant.files.nested import split_of
from calibrant.files.table import Record, read_table, records_of, tables_in

# The label of out-of-scope rows that have none written.
NO_CLASS = ""
# What a row of traffic may lack. Leaving it out could hide an error from the certificate.
SAMPLE = ("text", "label")
# Prodigy keeps the suggestions that its annotator turned down.
_VERDICT = Column("answer", ("answer",), required=False)
# The column that marks the rows which `calibrant monitor` picked for being hard.
PICKED_BECAUSE = "picked_because"

MOST_BYTES = 4 * 2**30
MOST_ROWS = 10_000_000
MOST_CLASSES = 10_000


class Labelled(NamedTuple):
    """A row, with a `place` such as "train.csv, line 7". One of traffic that `lacks` something has no label."""

    example: Example
    label: str | None
    place: str
    lacks: str = ""


def is_picked(file: Path, text: Sequence[str] | None, encoding: str | None) -> bool:
    """Whether a file holds rows that were picked, and so are no sample of the traffic."""
    first = islice(read_table(file, text_columns(text), encoding), 1)
    return any(matches(record.header, [PICKED_BECAUSE]) for record in first)


def refuse_picked(path: str, text: Sequence[str] | None, encoding: str | None) -> None:
    """For a table that stands for the traffic, since a certificate holds only on a random sample."""
    for file in tables_in(Path(path)):
        if is_picked(file, text, encoding):
            raise InputError(
                f"{file} holds rows that were picked, not drawn at random, so it cannot stand for the traffic; "
                "use audit.csv for that, and add these to the training rows"
            )


def table_records(
    path: str, wanted: Sequence[Column], encoding: str | None, reader: Reader, may_lack: Collection[str] = ()
) -> Iterator[Record]:
    """The records of a file or folder in which every required cell is filled in, but for the settings in `may_lack`."""
    refuse_oversized(Path(path))
    has_verdicts = not any(matches(column.names, _VERDICT.names) for column in wanted)
    records = read_table(Path(path), [*wanted, _VERDICT] if has_verdicts else wanted, encoding, reader.notes.append)
    return _usable(records, wanted, path, Path(path).name, reader, may_lack)


def hub_records(
    source: HubDataset, split: str, wanted: Sequence[Column], reader: Reader, may_lack: Collection[str]
) -> Iterator[Record]:
    """As `table_records`, for a split of a dataset on the Hub."""
    dataset, where = reader.fetch(source, split), f"{source.repository} ({split})"
    if len(dataset) > MOST_ROWS:
        raise too_many_rows(where)
    batches = dataset.with_format("arrow").iter(4096)
    rows = read_arrow(dataset.features.arrow_schema, lambda _: batches, tuple(wanted), where)
    return _usable(records_of(rows, tuple(wanted), where), wanted, where, split, reader, may_lack)


def without_tail(records: Iterable[Record], label: int, blank_is_outside: bool, reader: Reader) -> list[Record]:
    """Leaves out each file's rows after its last label, which nobody has reached. `label` is that cell's position."""
    records = list(records)
    last = {record.file: i for i, record in enumerate(records) if record.cells[label].strip()}
    reached = [i <= last.get(record.file, -1) for i, record in enumerate(records)]
    if blank_is_outside and all(record.cells[label].strip() for record in compress(records, reached)):
        # They are the only blanks that the user can mean, as in a table that is sorted by label.
        return records
    tail = (record for record, is_reached in zip(records, reached, strict=True) if not is_reached)
    reader.dropped.update(f"no label in {record.file.name}" for record in tail)
    return list(compress(records, reached))


def labelled(record: Record, label: int, blank_is_outside: bool) -> Labelled:
    """The cells before `label` are the text."""
    example, name = record.cells[:label], record.cells[label].strip()
    lacks = "text" if not all(example) else "" if name or blank_is_outside else "label"
    return Labelled(example, None if lacks else name, f"{record.file.name}, {record.place}", lacks)


def by_split(records: Iterable[Record], where: str) -> dict[str, list[Record]]:
    """The rows of a JSON file or folder that names its splits, by split. Any other table is all under ""."""
    parts: dict[str, list[Record]] = defaultdict(list)
    for record in records:
        parts[record.part].append(record)
    splits = {split_of(part) for part in parts}
    if len(splits - {None}) < 2:
        return {"": [row for rows in parts.values() for row in rows]}
    if None in splits:
        stray = next(part for part in parts if not split_of(part))
        raise InputError(f"{where} holds splits, and {stray!r}, which is not one; move it, or name each table itself")
    return {
        split: [row for part, rows in parts.items() if split_of(part) == split for row in rows]
        for split in filter(None, splits)
    }


def _usable(
    records: Iterable[Record],
    wanted: Sequence[Column],
    where: str,
    origin: str,
    reader: Reader,
    may_lack: Collection[str],
) -> Iterator[Record]:
    required = [(i, column) for i, column in enumerate(wanted) if column.required]
    last, last_column = required[-1]

    @cache
    def is_header_name(label: str) -> bool:
        """Each distinct label comes here once, so a column of ids or texts is refused early."""
        if is_header_name.cache_info().currsize > 3 * MOST_CLASSES:
            raise InputError(f"{where} has over {MOST_CLASSES:,} classes; check the column named by `label`")
        return bool(matches([label], last_column.names))

    count = filled = 0
    for record in records:
        cells = record.cells
        empty = [column.setting for i, column in required if not cells[i].strip()]
        is_turned_down = cells[len(wanted) :] in (("reject",), ("ignore",))
        if needed := [setting for setting in empty if setting not in may_lack]:
            reader.dropped[f"no {needed[0]} in {origin}"] += 1
        elif is_turned_down and may_lack != SAMPLE:
            reader.dropped[f"the answer is reject or ignore in {origin}"] += 1
        elif (last_column.setting != "label" or is_header_name(cells[last])) and all(
            matches([cells[i]], column.names) for i, column in required
        ):
            reader.dropped[f"a repeated header in {origin}"] += 1
        elif (count := count + 1) > MOST_ROWS:
            raise too_many_rows(where)
        else:
            if is_turned_down and last_column.setting == "label":
                cells, empty = (*cells[:last], "", *cells[last + 1 :]), ["label"]
            filled += not empty
            yield record._replace(cells=cells[: len(wanted)])
    if not filled:
        raise InputError(f"{where} has no row with every one of its cells filled in; check `text` and `label`")


def refuse_oversized(path: Path) -> None:
    """Takes a file or a folder of them."""
    tables = tables_in(path)
    size = sum(table.stat().st_size for table in tables)
    if size > MOST_BYTES:
        raise InputError(f"{path} is over {MOST_BYTES >> 30} GiB; give a sample of its rows")
    if sum(map(_rows_at_least, tables)) > MOST_ROWS:
        raise too_many_rows(path)


def too_many_rows(table: object) -> InputError:
    """The error for a table that is past the limit on rows."""
    return InputError(f"{table} has over {MOST_ROWS:,} rows; give a sample of them")


def _rows_at_least(table: Path) -> int:
    """A file that cannot be opened counts for nothing here: its reader says what is wrong with it."""
    import pyarrow.parquet

    try:
        if table.suffix.lower() == ".parquet":
            return int(pyarrow.parquet.read_metadata(table).num_rows)
        # A .json file may spread a row over many lines, and a workbook has no lines.
        return 0 if table.suffix.lower() in (".json", ".xlsx") else _unquoted_lines(table) - 1
    except (OSError, ValueError, pyarrow.ArrowException):
        return 0


def _unquoted_lines(table: Path) -> int:
    lines, in_quotes = 0, False
    with table.open("rb") as file:
        for block in iter(partial(file.read, 2**20), b""):
            between_quotes = block.replace(b'\\"', b"").split(b'"')
            lines += b"".join(between_quotes[in_quotes::2]).count(b"\n")
            in_quotes ^= len(between_quotes) % 2 == 0
            if lines > MOST_ROWS + 1:
                break
    return lines
