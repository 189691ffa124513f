"""What the reader of each format is given, and what it gives back."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import chardet

from calibrant.errors import InputError
from calibrant.files.columns import Column

# What spreadsheets save. Among all that chardet knows, it is wrong more often on small tables.
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_LEGACY = (*(f"cp{page}" for page in (874, 932, 949, 950, *range(1250, 1258))), "gb18030")
_SAMPLE = 16 * 2**20
# UTF-8's accented letters and curly quotes, as they look in Windows-1252 or 1250.
GARBLED = re.compile("[ÃĂ][\xa1-\xbf]|â€")


class Row(NamedTuple):
    """A row's values, by their position in its header. `place` is as "line 7"; `part` is its key or file."""

    place: str
    header: tuple[str, ...]
    values: Any
    part: str = ""


@dataclass
class TableFile:
    """A file, the columns to take from it, its encoding if the user gave one, and where remarks go."""

    path: Path
    wanted: tuple[Column, ...]
    given_encoding: str | None
    say: Callable[[str], None]

    @cached_property
    def encoding(self) -> str:
        """The given one, or else chardet's."""
        if self.given_encoding:
            return self.given_encoding
        with self.path.open("rb") as file:
            sample = file.read(_SAMPLE)
        # Plain ASCII would outweigh the few lines that tell encodings apart. UTF-16, which has zeros, stays whole.
        telling = sample if 0 in sample else b"".join(line for line in sample.splitlines(True) if not line.isascii())
        found = chardet.detect(telling, max_bytes=_SAMPLE, include_encodings=_UNICODE + _LEGACY, compat_names=False)
        name = found["encoding"] or "utf-8"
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
        number = 0
        try:
            with self.path.open(encoding=self.encoding) as file:
                for number, line in enumerate(iter(partial(file.readline, longest + 1), ""), 1):
                    if len(line) > longest:
                        raise InputError(f"{self.path}: line {number} has over {longest:,} characters; split it")
                    yield line.removeprefix("\ufeff") if number == 1 else line
        except LookupError as error:
            raise InputError(f"unknown encoding {self.encoding!r}; name one such as utf-8, cp1252 or gbk") from error
        except UnicodeError as error:
            number += 1 + (error.object[: error.start].count(b"\n") if isinstance(error, UnicodeDecodeError) else 0)
            raise InputError(
                f"{self.path}, line {number}: this is not valid {self.encoding} text; save the file as UTF-8, "
                "set `encoding`, or correct the extension if it is a workbook, Parquet or compressed"
            ) from error

    def refuse_over(self, mebibytes: int, size: int | None = None) -> None:
        """For the formats that are read whole."""
        if (size or self.path.stat().st_size) > mebibytes << 20:
            raise InputError(f"{self.path} holds over {mebibytes:,} MiB, the limit for its format; save it as CSV")


def as_text(value: Any) -> str:
    """A typed cell as it would be shown. Spreadsheets and pandas store the label 1 as 1.0."""
    if value is None or value != value:
        return ""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)
