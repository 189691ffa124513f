"""Which files under `results/` count. Those that are damaged, or not the store's own, never reach a view."""

import re
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

from calibrant.errors import RunError
from calibrant.storage.artifacts import version_of
from calibrant.storage.files import write_whole
from calibrant.storage.results.tables import SHARED_TABLES, TABLES, matches_checksum, write_table
from calibrant.storage.store import Store

_OF_A_RUN = re.compile(r"schema-\d+|.+-[0-9a-f]{8}")
_SHARED = re.compile(r"schema-\d+|[0-9a-f]{24}")


@dataclass
class TableFiles:
    """A table's Parquet files, by what they turned out to be."""

    sound: list[Path] = field(default_factory=list)
    damaged: list[Path] = field(default_factory=list)
    stray: list[Path] = field(default_factory=list)


def check_table(
    store: Store, table: str, keys: Collection[str] | None = None, known: set[str] | None = None
) -> TableFiles:
    """Reads and checks a table's files.

    Args:
        keys: Only the files of these cells or sets of texts.
        known: The versions of files found sound before, which are not read again. It gains those found now.
    """
    while True:
        listed = sorted((store.results / table).glob("[!.]*.parquet"))
        unfinished = {marker.name for marker in _unfinished(store)}
        wanted = [path for path in listed if (keys is None or path.stem in keys) and path.stem not in unfinished]
        try:
            return _check_files(wanted, table, known)
        except FileNotFoundError:
            # Merged since the listing, into a file that the next listing has.
            continue


def append_together(store: Store, rows: Mapping[str, pa.Table]) -> None:
    """Adds rows to several run tables, all or none. Only one process at a time may call it.

    The new files have one name, and do not count while a marker of that name exists.
    """
    for marker in _unfinished(store):
        for path in store.results.glob(f"*/{marker.name}.parquet"):
            path.unlink()
        marker.unlink()
    marker = store.work / f"merged-{uuid.uuid4().hex[:8]}"
    write_whole(marker, b"")
    # A plain DuckDB shell knows no marker, and shows no row until its run has one.
    for table in sorted(rows, key=lambda name: name == "runs"):
        if len(rows[table]):
            write_table(store.results / table / f"{marker.name}.parquet", rows[table])
    marker.unlink()


def _unfinished(store: Store) -> list[Path]:
    return list(store.work.glob("merged-*"))


def require_sound_results(store: Store, tables: Collection[str] = TABLES) -> None:
    """Raises RunError if a file of these tables is damaged: a sum without its rows would look like a whole one."""
    with remembering_checks(store) as known:
        for name in tables:
            for path in check_table(store, name, known=known if name in SHARED_TABLES else None).damaged:
                raise RunError(f"{path} is damaged; restore it from a backup, or run its suite again")


@contextmanager
def remembering_checks(store: Store) -> Iterator[set[str]]:
    """The versions of the files that earlier commands found sound. Changes are kept, unless the store is read-only."""
    path, before = store.work / "verified", set[str]()
    with suppress(OSError, ValueError):
        before = set(path.read_text().split())
    yield (known := set(before))
    if known != before:
        with suppress(OSError):
            write_whole(path, "\n".join(known).encode())


def _check_files(paths: list[Path], table: str, known: set[str] | None) -> TableFiles:
    found = TableFiles()
    for path in paths:
        is_ours = (_SHARED if table in SHARED_TABLES else _OF_A_RUN).fullmatch(path.stem)
        # A second copy of a run's file is harmless, because repeated rows count once.
        may_count = is_ours or table not in SHARED_TABLES
        if path.is_dir() or (path.is_symlink() and not path.exists()):
            found.stray.append(path)
        elif may_count and _is_sound(path, known):
            found.sound.append(path)
        else:
            (found.damaged if is_ours else found.stray).append(path)
    return found


def _is_sound(path: Path, known: set[str] | None) -> bool:
    version = version_of(path)
    if known is not None and version in known:
        return True
    is_sound = bool(matches_checksum(path.read_bytes()))
    if is_sound and version and known is not None:
        known.add(version)
    return is_sound


def set_aside(store: Store, path: Path) -> None:
    """Moves a file out of `results/`, where a plain DuckDB shell would read it."""
    target = store.root / "set-aside" / path.parent.name / path.name
    target.parent.mkdir(parents=True, exist_ok=True)
    # Another run may have been quicker.
    with suppress(FileNotFoundError):
        path.replace(target)
