"""The usable rows of a user's table. Those left out are counted by reason."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import islice
from pathlib import Path

from calibrant.data.hub import HubDataset, Reader
from calibrant.data.limits import MOST_CLASSES, MOST_ROWS, refuse_oversized, too_many_rows
from calibrant.data.rows import Example
from calibrant.errors import InputError
from calibrant.files.binary import read_arrow
from calibrant.files.columns import Column, matches, text_columns
from calibrant.files.intents import split_of
from calibrant.files.table import Record, read_table, records_of, tables_in

# Each row is its text or pair of texts, and then its label.
Labelled = list[Example]

# Prodigy keeps the suggestions that its annotator turned down.
_VERDICT = Column("answer", ("answer",), required=False)
# The column that marks the rows which `calibrant monitor` picked for being hard.
PICKED_BECAUSE = "picked_because"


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


def table_records(path: str, wanted: Sequence[Column], encoding: str | None, reader: Reader) -> Iterator[Record]:
    """The records of a file or folder in which every required cell is filled in."""
    refuse_oversized(Path(path))
    has_verdicts = not any(matches(column.names, _VERDICT.names) for column in wanted)
    records = read_table(Path(path), [*wanted, _VERDICT] if has_verdicts else wanted, encoding, reader.notes.append)
    return _usable(records, wanted, path, Path(path).name, reader)


def hub_records(source: HubDataset, split: str, wanted: Sequence[Column], reader: Reader) -> Iterator[Record]:
    """As `table_records`, for a split of a dataset on the Hub."""
    dataset, where = reader.fetch(source, split), f"{source.repository} ({split})"
    if len(dataset) > MOST_ROWS:
        raise too_many_rows(where)
    batches = dataset.with_format("arrow").iter(4096)
    rows = read_arrow(dataset.features.arrow_schema, lambda _: batches, tuple(wanted), where)
    return _usable(records_of(rows, tuple(wanted), where), wanted, where, split, reader)


def by_split(records: Iterable[Record], where: str) -> dict[str, Labelled]:
    """The rows of a JSON file or folder that names its splits, by split. Any other table is all under ""."""
    parts: dict[str, Labelled] = defaultdict(list)
    for record in records:
        parts[record.part].append(record.cells)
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
    records: Iterable[Record], wanted: Sequence[Column], where: str, origin: str, reader: Reader
) -> Iterator[Record]:
    required = [(i, column) for i, column in enumerate(wanted) if column.required]
    last, last_column = required[-1]

    @cache
    def is_header_name(label: str) -> bool:
        """Each distinct label comes here once, so a column of ids or texts is refused early."""
        if is_header_name.cache_info().currsize > 3 * MOST_CLASSES:
            raise InputError(f"{where} has over {MOST_CLASSES:,} classes; check the column named by `label`")
        return bool(matches([label], last_column.names))

    count = 0
    for record in records:
        cells = record.cells
        if empty := next((column.setting for i, column in required if not cells[i].strip()), None):
            reader.dropped[f"no {empty} in {origin}"] += 1
        elif cells[len(wanted) :] in (("reject",), ("ignore",)):
            reader.dropped[f"the answer is reject or ignore in {origin}"] += 1
        elif (last_column.setting != "label" or is_header_name(cells[last])) and all(
            matches([cells[i]], column.names) for i, column in required
        ):
            reader.dropped[f"a repeated header in {origin}"] += 1
        elif (count := count + 1) > MOST_ROWS:
            raise too_many_rows(where)
        else:
            yield record._replace(cells=cells[: len(wanted)])
    if not count:
        raise InputError(f"{where} has no row with every one of its cells filled in; check `text` and `label`")
