"""What the reader of each format is given, and what it gives back."""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import chardet

from calibrant.errors import InputError
from calibrant.files.columns import Column
from calibrant.files.folders import BROKEN_STREAM, FileName, open_bytes, stored_size

# What spreadsheets save. Among all that chardet knows, it is wrong more often on small tables.
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_LEGACY = (*(f"cp{page}" for page in (874, 932, 949, 950, *range(1250, 1258))), "gb18030")
_SAMPLE = 16 * 2**20
# UTF-8's accented letters and curly quotes, as they look in Windows-1252 or 1250.
GARBLED = re.compile("[ÃĂ][\xa1-\xbf]|â€")
LONGEST_CELL = 1_000_000
# In a log's line, this stands for bytes that are no text. No decoder gives it otherwise.
DAMAGE = "\udcff"
codecs.register_error("calibrant.damage", lambda error: (DAMAGE, error.end))


Say = Callable[[str], None]


def silent(_: str) -> None:
    """Says nothing."""


class Row(NamedTuple):
    """A row's values, by their position in its header. `place` is as "line 7"; `part` is its key or file."""

    place: str
    header: tuple[str, ...]
    values: Any
    part: str = ""
    # As the file has it, if that is more than the values by name.
    nested: dict[str, Any] | None = None
    # The name of its known layout, and what that says of its label and of whose message it is.
    layout: str = ""
    about_label: str = ""
    task: str | None = None

    @property
    def record(self) -> dict[str, Any]:
        """What expressions are evaluated on."""
        return dict(zip(self.header, self.values, strict=False)) if self.nested is None else self.nested

    @property
    def is_damaged(self) -> bool:
        return self.values is None


def row_of(record: dict[str, Any], place: str, part: str = "") -> Row:
    """The keys of an object in it are columns too, so that `intent.name` is found among the usual names."""
    flat = record
    if dict in map(type, record.values()):
        flat = {key: value for key, value in record.items() if not isinstance(value, dict)}
        flat |= {f"{key}.{k}": v for key, value in record.items() if isinstance(value, dict) for k, v in value.items()}
    return Row(place, tuple(flat), list(flat.values()), part, record)


def damaged_row(place: str) -> Row:
    """A line of a log that cannot be read. It keeps its place among the others."""
    return Row(place, (), None)


@dataclass
class TableFile:
    """A file, the columns to take from it, its encoding if the user gave one, and where remarks go."""

    path: Path
    wanted: tuple[Column, ...]
    given_encoding: str | None = None
    say: Say = silent
    # In a log, a damaged line is left out. In any other table it is an error.
    is_log: bool = False

    @cached_property
    def encoding(self) -> str:
        """The given one, or else chardet's."""
        if self.given_encoding:
            return self.given_encoding
        start = bytearray()
        with open_bytes(self.path) as file, suppress(*BROKEN_STREAM):
            while len(start) < _SAMPLE and (block := file.read1(2**16)):
                start += block
        sample = _undamaged(bytes(start)) if self.is_log else bytes(start)
        # Plain ASCII would outweigh the few lines that tell encodings apart. UTF-16, which has zeros, stays whole.
        telling = sample if 0 in sample else b"".join(line for line in sample.splitlines(True) if not line.isascii())
        found = chardet.detect(telling, max_bytes=_SAMPLE, include_encodings=_UNICODE + _LEGACY, compat_names=False)
        name = (telling and found["encoding"]) or "utf-8"
        text = sample.decode(name, "replace")
        if name in _LEGACY and (mixed := GARBLED.search(text)):
            line = text.count("\n", 0, mixed.start()) + 1
            raise InputError(
                f"{self.path}: line {line} is UTF-8, and other lines are not; save it all as UTF-8, or set `encoding`"
            )
        if text != sample.decode("utf-8-sig", "replace"):
            self.say(f"{self.path.name} is not UTF-8, and was read as {name}; if that is wrong, set `encoding`")
        return name

    def lines(self, longest: int = 2**25) -> Iterator[str]:
        """The file's text, with `\\n` for every kind of line end."""
        number, errors = 0, "calibrant.damage" if self.is_log else "strict"
        try:
            with open_bytes(self.path) as content, io.TextIOWrapper(content, self.encoding, errors) as file:
                for number, line in enumerate(iter(partial(file.readline, longest + 1), ""), 1):
                    if len(line) > longest and not self.is_log:
                        raise InputError(f"{self.path}: line {number} has over {longest:,} characters; split it")
                    # A log that was truncated under its writer, or by a crash, has a hole of zeros.
                    yield line.lstrip("\ufeff\0") if number == 1 or self.is_log else line
        except BROKEN_STREAM as error:
            if not self.is_log:
                raise InputError(f"{self.path} is cut or damaged after line {number}; compress it again") from error
            yield DAMAGE
        except LookupError as error:
            raise InputError(f"unknown encoding {self.encoding!r}; name one such as utf-8, cp1252 or gbk") from error
        except UnicodeError as error:
            number += 1 + (error.object[: error.start].count(b"\n") if isinstance(error, UnicodeDecodeError) else 0)
            raise InputError(
                f"{self.path}, line {number}: this is not valid {self.encoding} text; save the file as UTF-8, "
                "set `encoding`, or correct the extension if it is a workbook, Parquet or compressed"
            ) from error

    def whole(self, mebibytes: int) -> str:
        """For the formats that are read whole. A compressed file's size shows only as it is unpacked."""
        self.refuse_over(mebibytes)
        if FileName.of(self.path).compression:
            with open_bytes(self.path) as file, suppress(*BROKEN_STREAM):
                self.refuse_over(mebibytes, sum(map(len, islice(iter(partial(file.read, 2**20), b""), mebibytes + 1))))
        return "".join(self.lines(mebibytes << 20))

    def refuse_over(self, mebibytes: int, size: int | None = None) -> None:
        if (size or stored_size(self.path)) > mebibytes << 20:
            raise InputError(f"{self.path} holds over {mebibytes:,} MiB, the limit for its format; save it as CSV")


def _undamaged(sample: bytes) -> bytes:
    """Without what damage leaves in a log: zeros, and UTF-8 that is cut. Either would pass for another encoding."""
    if 0 in (sample := re.sub(b"\0{4,}", b"", sample) if 0 in sample else sample):
        return sample
    lines = [line for line in sample.splitlines(True) if not line.isascii()]
    whole = [line for line in lines if line.decode(errors="ignore").encode() == line]
    return b"".join(whole) if len(lines) - len(whole) <= max(len(whole), 1) else sample


def as_text(value: Any) -> str:
    """A typed cell as it would be shown. Spreadsheets and pandas store the label 1 as 1.0."""
    if value is None or value != value:
        return ""
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() else str(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
