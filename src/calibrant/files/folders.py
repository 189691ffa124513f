"""Files wherever they lie: in a folder, in a zip, compressed, or renamed by logrotate.

A file inside a zip has the path `export.zip/intents/refund.json`. Nothing is ever unpacked to the disk.
"""

import bz2
import gzip
import io
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple
from zipfile import BadZipFile, ZipFile, ZipInfo

from calibrant.errors import InputError

# What a compressed stream raises where it is cut or damaged.
BROKEN_STREAM = (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile, BadZipFile)


def _zstandard(file: IO[bytes]) -> Any:
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(file, "zstd"))


_UNPACKERS: dict[str, Callable[[Any], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": _zstandard}
# bot.jsonl.2, bot.jsonl-20260302, bot.log.2026-03-02_10
_ROTATED = re.compile(r"(.+\.[a-z]+)[._-](\d[\d._:T-]*)", re.IGNORECASE)


class FileName(NamedTuple):
    """`bot.jsonl.2.gz` is the table `bot.jsonl`, with the rotation `2` and the compression `.gz`."""

    table: Path
    rotation: str
    compression: str

    @classmethod
    def of(cls, path: Path) -> "FileName":
        compression = path.suffix.lower() if path.suffix.lower() in _UNPACKERS else ""
        name = path.stem if compression else path.name
        name, rotation = rotated.groups() if (rotated := _ROTATED.fullmatch(name)) else (name, "")
        return cls(path.parent / name, rotation, compression)

    @property
    def format(self) -> str:
        """The ending that names it. CloudWatch calls the logs that it exports `000000.gz`."""
        return self.table.suffix.lower() or (".log" if self.compression else "")


def files_in(path: Path, deep: bool = True) -> list[Path]:
    """Those of a folder or a zip that are not hidden, by name, and a log's oldest rotation first."""
    if path.is_dir():
        found = [file for file in path.glob("**/*" if deep else "*") if file.is_file()]
    else:
        archive = next((each for each in (path, *path.parents) if is_zip(each)), None)
        found = [file for file in (_members(archive) if archive else ()) if path in file.parents[: None if deep else 1]]
    hidden = (".", "~$", "README", "__MACOSX")
    shown = (file for file in found if not any(part.startswith(hidden) for part in file.relative_to(path).parts))
    return sorted(shown, key=_age)


def _age(path: Path) -> tuple[Path, bool, int, str]:
    table, rotation, _ = FileName.of(path)
    return table, not rotation, -int(rotation) if rotation.isdigit() and len(rotation) < 6 else 0, rotation


def is_zip(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and path.is_file()


def is_file(path: Path) -> bool:
    """On the disk or in a zip."""
    return path.is_file() or _in_zip(path) is not None


def stored_size(path: Path) -> int:
    """Without unpacking anything. A zip gives no more of a file than the size that it states."""
    return member[1].file_size if (member := _in_zip(path)) else path.stat().st_size


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """The file's content, unpacked as it is read."""
    member = _in_zip(path)
    if member and member[1].flag_bits & 1:
        raise InputError(f"{path} is encrypted; unpack the zip, and give its folder")
    with member[0].open(member[1]) if member else path.open("rb") as file:
        yield _UNPACKERS[ending](file) if (ending := FileName.of(path).compression) else file


def _in_zip(path: Path) -> tuple[ZipFile, ZipInfo] | None:
    return next((_members(parent).get(path) for parent in path.parents if is_zip(parent)), None)


def _members(archive: Path) -> dict[Path, tuple[ZipFile, ZipInfo]]:
    status = archive.stat()
    return _opened(archive, (status.st_ino, status.st_size, status.st_mtime_ns, os.getpid()))


@lru_cache(maxsize=4)
def _opened(archive: Path, _version: object) -> dict[Path, tuple[ZipFile, ZipInfo]]:
    """It stays open, since an agent has thousands of files, and each opening reads the whole index."""
    try:
        opened = ZipFile(archive)
    except (BadZipFile, OSError, ValueError, NotImplementedError) as error:
        raise InputError(f"{archive} is not readable as .zip ({type(error).__name__}); save it again") from error
    names = {each.filename.replace("\\", "/").lstrip("/"): each for each in opened.infolist()}
    return {archive / name: (opened, each) for name, each in names.items() if name and not name.endswith("/")}
