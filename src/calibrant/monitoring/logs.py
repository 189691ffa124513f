"""The one reader of logs, for `monitor` and `certify`. Entries wait on the disk, so memory does not grow with them."""

import json
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from calibrant.arrays import Booleans
from calibrant.data.predictions.table import Answer
from calibrant.deploy.runtime.predictor import Predictor
from calibrant.deploy.runtime.spelling import Spelling
from calibrant.errors import InputError
from calibrant.files.folders import FileName
from calibrant.files.listing import each_table
from calibrant.files.table_file import Say
from calibrant.hashing import file_digest, key_of
from calibrant.monitoring.log_files import (
    DAMAGED,
    ENTRIES_AT_ONCE,
    ENTRY,
    MESSAGE,
    TEXTLESS,
    Entries,
    LogFile,
    LogFormat,
    MessageTable,
    Served,
    name_hash,
    open_log,
)
from calibrant.monitoring.times import NO_TIME, QUARTER_HOUR, one_reading, start_of

__all__ = ["LogFormat", "Logs", "Message", "read_logs"]

# Given a key, an empty folder and what would fill it, it fills the folder, from an earlier pass if it can.
Cache = Callable[[str, Path, Callable[[Path], None]], None]
_VERSION = 3
_ENTRIES, _ABOUT = "entries.bin", "about.json"
_EVER, _LONGEST_TEXT = 2**32 - 1, 2000


class Message(NamedTuple):
    """A message as the logs have it. `answer.example` is empty in a log without texts."""

    key: str
    time: int
    answer: Answer
    other: Mapping[str, Any]
    # From a decision log, if the export that reads it is the one that answered.
    served: Served | None = None


def key_name(key: int) -> str:
    """A message's key as a file to label has it. The letter keeps a spreadsheet from taking it for a number."""
    return f"m{key:016x}"


def key_number(name: str) -> int:
    """0 for what `key_name` cannot have written."""
    return int(name[1:], 16) if re.fullmatch("m[0-9a-f]{16}", name) else 0


class _Chunk(NamedTuple):
    """Saved entries of one file, in the order of their times."""

    path: Path
    file: int
    first: int
    last: int

    def between(self, first: int, last: int) -> Entries:
        if last < self.first or first > self.last:
            return np.empty(0, ENTRY)
        entries = np.load(self.path, mmap_mode="r")
        start, end = (entries["time"].searchsorted(*each) for each in ((first, "left"), (last, "right")))
        return np.array(entries[start:end])


class Logs:
    """The entries of some files, each message once, with the way back to their texts."""

    def __init__(self, scratch: Path) -> None:
        self._scratch, self._files, self._chunks = scratch, list[LogFile](), list[_Chunk]()
        # By hash, the names of exports and labels.
        self.names: dict[int, str] = {}
        # By export: how many messages it has in each quarter of an hour, which goes by its first second.
        self.quarters: dict[str, Counter[int]] = defaultdict(Counter)
        self.left_out: Counter[str] = Counter()
        # The lines that cannot be read, of files that have no other.
        self.unplaced = 0

    @property
    def are_served(self) -> bool:
        """Whether they are decision logs, which say what an export served. A table's messages are answered now."""
        return not any(isinstance(file, MessageTable) for file in self._files)

    def scan(self, first: int = NO_TIME, last: int = _EVER) -> Iterator[Entries]:
        """The entries with these times, some at a time. Those of lines that are no messages are among them."""
        return (entries for chunk in self._chunks if len(entries := chunk.between(first, last)))

    def sample(self, count: int, where: Callable[[Entries], Booleans]) -> Entries:
        """Messages at random, in random order.

        They have the highest keys. A window's topics are found among its lowest, and an audit must not use those up.
        """
        found = np.empty(0, ENTRY)
        for entries in self.scan():
            entries = entries[(entries["kind"] == MESSAGE) & where(entries)]
            entries["key"] = ~entries["key"]
            found = lowest_keys(found, entries, count)
        found["key"] = ~found["key"]
        return found

    def messages(self, entries: Entries) -> list[Message]:
        """Reads these again. A file that has none of them is not opened."""
        found = {message.key: message for message in self._again(entries)}
        return [found[key_name(key)] for key in entries["key"].tolist()]

    def texts(self, entries: Entries) -> list[str]:
        """As `messages`, in less memory."""
        found = {message.key: " ".join(message.answer.example)[:_LONGEST_TEXT] for message in self._again(entries)}
        return [found[key_name(key)] for key in entries["key"].tolist()]

    def _again(self, entries: Entries) -> Iterator[Message]:
        for number in np.unique(entries["file"]).tolist():
            yield from self._read(number, [entries[entries["file"] == number]])

    def each(self) -> Iterator[Message]:
        """Every message in turn."""
        for number, chunks in groupby(self._chunks, lambda chunk: chunk.file):
            yield from self._read(number, (chunk.between(NO_TIME, _EVER) for chunk in chunks))

    def with_keys(self, keys: Collection[int]) -> Entries:
        """Those that are in these logs."""
        wanted = np.fromiter(keys, np.uint64)
        found = (each[np.isin(each["key"], wanted) & (each["kind"] == MESSAGE)] for each in self.scan())
        return np.concatenate([np.empty(0, ENTRY), *found])

    def add(self, file: LogFile, chunks: Iterable[Entries], since: int) -> None:
        """A file's entries, less the messages that it or an earlier file has already given."""
        self._files.append(file)
        for entries in chunks:
            entries["file"] = len(self._files) - 1
            # A line that is no message goes by the one before it, or at a file's start by the one after it.
            for name in ("time", "export"):
                if len(first := entries[name][entries["kind"] == MESSAGE][:1]):
                    entries[name][(entries["kind"] != MESSAGE) & (entries[name] == 0)] = first
            self.unplaced += int(((entries["kind"] == DAMAGED) & (entries["export"] == 0)).sum())
            entries = entries[entries["time"] >= since]
            for kind, what in ((TEXTLESS, "have no message"), (DAMAGED, "cannot be read")):
                self.left_out[what] += int((entries["kind"] == kind).sum())
            if len(entries := self._without_repeats(entries)):
                entries = entries[np.argsort(entries["time"], kind="stable")]
                np.save(path := self._scratch / f"chunk-{len(self._chunks)}.npy", entries)
                self._chunks.append(_Chunk(path, len(self._files) - 1, *entries["time"][[0, -1]].tolist()))
            messages = entries[entries["kind"] == MESSAGE]
            for export in np.unique(messages["export"]).tolist():
                starts = messages["time"][messages["export"] == export] // QUARTER_HOUR * QUARTER_HOUR
                quarters, counts = np.unique(starts, return_counts=True)
                self.quarters[self.names[export]].update(dict(zip(quarters.tolist(), counts.tolist(), strict=True)))

    def _without_repeats(self, entries: Entries) -> Entries:
        is_message, is_new = entries["kind"] == MESSAGE, np.zeros(len(entries), bool)
        if not is_message.any():
            return entries
        is_new[np.unique(entries["key"], return_index=True)[1]] = True
        # A repeat has its first's time, so the files of other days are not looked at.
        for earlier in self.scan(int(entries["time"].min()), int(entries["time"].max())):
            is_new &= ~np.isin(entries["key"], earlier["key"])
        self.left_out["repeat another"] += int((is_message & ~is_new).sum())
        return np.asarray(entries[is_new | ~is_message])

    def _read(self, number: int, chunks: Iterable[Entries]) -> Iterator[Message]:
        """The chunks must follow one another in the file."""
        file, wanted = self._files[number], dict[int, tuple[int, int]]()
        lines = file.messages(wanted)
        for entries in chunks:
            entries = entries[entries["kind"] == MESSAGE]
            wanted |= {row: (key, time) for row, key, time in entries[["row", "key", "time"]].tolist()}
            while wanted:
                try:
                    row, key, answer, other, served = next(lines)
                except (StopIteration, FileNotFoundError):
                    raise _changed(file) from None
                expected, time = wanted.pop(row, (None, NO_TIME))
                if key != expected:
                    raise _changed(file)
                yield Message(key_name(key), time, answer, other, served)


def _changed(file: LogFile) -> InputError:
    return InputError(f"{file.path} was rotated or rewritten while it was read; run again")


def lowest_keys(sample: Entries, more: Entries, count: int) -> Entries:
    """Keys are hashes, so the lowest are a random sample, which is the same however the files divide the messages."""
    both = np.concatenate([sample, more[more["key"] < sample["key"][-1]] if len(sample) == count > 0 else more])
    return both[np.argsort(both["key"])[:count]]


@contextmanager
def read_logs(
    path: Path,
    predictor: Predictor,
    form: LogFormat,
    say: Say,
    spelling: Spelling | None = None,
    cache: Cache = lambda _, folder, build: build(folder),
) -> Iterator[Logs]:
    """Raises InputError if they hold no message. Only with the export's `spelling` are tables of messages scored."""
    since = start_of(form.since, form.timezone) if form.since else NO_TIME
    with tempfile.TemporaryDirectory(prefix="calibrant-logs-") as scratch:
        logs = Logs(Path(scratch))

        def save(table: Path, say: Say) -> Iterator[tuple[Path, LogFile]]:
            folder, file = Path(tempfile.mkdtemp(dir=scratch)), open_log(table, predictor, form, spelling)
            if isinstance(file, MessageTable) and table.is_file():
                # `since` is applied afterwards, so that another one scores nothing again.
                reading = asdict(replace(form, since=None)), FileName.of(table).format
                cache(key_of(_VERSION, predictor.id, file_digest(table), reading), folder, partial(_save, file))
            else:
                _save(file, folder)
            about = json.loads((folder / _ABOUT).read_text("utf-8"))
            logs.names |= {name_hash(name): name for name in about["names"]}
            for remark in about["remarks"]:
                say(remark)
            yield folder, file

        saved = dict(each_table(path, save, say))
        is_month_first = _is_month_first(saved, path)
        for folder, file in saved.items():
            logs.add(file, _loaded(folder, is_month_first), since)
        if not logs.quarters:
            conditions = "".join(f" that --{name} keeps" for name in ("since", "where") if getattr(form, name))
            raise InputError(f"{path} holds no messages{conditions}; give logs that have some")
        for what, count in (+logs.left_out).items():
            say(f"{count:,} line(s) {what}, and were left out.")
        yield logs


def _save(file: LogFile, folder: Path) -> None:
    remarks: list[str] = []
    with (folder / _ENTRIES).open("wb") as saved:
        for entries in file.entries(remarks.append):
            entries.tofile(saved)
    (folder / _ABOUT).write_text(json.dumps({"names": file.names, "remarks": remarks}), "utf-8")


def _loaded(folder: Path, is_month_first: bool = False) -> Iterator[Entries]:
    with (folder / _ENTRIES).open("rb") as saved:
        while len(entries := np.fromfile(saved, ENTRY, ENTRIES_AT_ONCE)):
            if is_month_first:
                entries["time"] = entries["month_first"]
            yield entries


def _is_month_first(folders: Iterable[Path], where: Path) -> bool:
    """One order of day and month holds for all the files. A few entries of each chunk are enough to tell."""
    telling = [np.empty(0, ENTRY)]
    for entries in (entries for folder in folders for entries in _loaded(folder)):
        differing = entries[entries["time"] != entries["month_first"]]
        kinds: Sequence[Any] = slice(None), differing["time"] == NO_TIME, differing["month_first"] == NO_TIME
        telling += [differing[kind][:1].copy() for kind in kinds]
    found = np.concatenate(telling)
    return not np.array_equal(one_reading(found["time"], found["month_first"], where), found["time"])
