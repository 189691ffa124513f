"""Writes that a reader sees whole or not at all."""

import os
import sqlite3
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path


def flush_to_disk(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A name to write under, which no query's glob matches. It becomes `path` if the block succeeds."""
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        yield draft
        flush_to_disk(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def replacing_privately(path: Path, sources: Iterable[Path]) -> Iterator[Path]:
    """As `replacing`, for a file that nobody may read who cannot read all of `sources`, even while it is written."""
    with tempfile.TemporaryDirectory(prefix=".", suffix=".draft", dir=path.parent) as folder:
        yield (draft := Path(folder) / "draft")
        flush_to_disk(draft)
        mode = (path if path.exists() else draft).stat().st_mode & 0o777
        for source in sources:
            if not _is_readable(source, None):
                mode &= 0o770 if _is_readable(source, draft.stat().st_gid) else 0o700
        draft.chmod(mode)
        draft.replace(path)


def _is_readable(path: Path, group: int | None) -> bool:
    """By a user of that group, or of none, who must also get through every folder above it."""

    def allows(place: Path, bit: int) -> bool:
        status = place.stat()
        return bool(status.st_mode & (bit << 3 if status.st_gid == group else bit))

    return allows(path, os.R_OK) and all(allows(folder, os.X_OK) for folder in path.resolve().parents)


def cache_file(name: str) -> Path:
    """A path in the user's cache. A scheduler's user may have none, and then this raises OSError or RuntimeError."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "calibrant"
    folder.mkdir(0o700, parents=True, exist_ok=True)
    # What it holds goes into reports and into the servers' databases.
    if (status := folder.stat()).st_uid != os.geteuid():
        raise PermissionError(f"{folder} belongs to another user")
    if status.st_mode & 0o077:
        folder.chmod(0o700)
    if os.path.lexists(path := folder / name) and path.lstat().st_uid != os.geteuid():
        path.unlink()
    return path


def write_whole(path: Path, content: bytes) -> None:
    """Writes or replaces a file in one step."""
    with replacing(path) as draft:
        draft.write_bytes(content)


def sqlite_uri(path: Path, driver: str = "") -> str:
    # The URI's readers unquote it, and would end the path at a question mark.
    return f"sqlite{driver}:///" + str(path).replace("%", "%25").replace("?", "%3F")


def copy_empty_database(library: str, path: Path) -> bool:
    """Makes a library's new SQLite database from the user's cache, which spares its migrations. False if it cannot."""
    with suppress(OSError, RuntimeError, sqlite3.Error):
        if (kept := _empty_database(library)).exists():
            with closing(sqlite3.connect(kept)) as source:
                if source.execute("PRAGMA quick_check").fetchone() == ("ok",):
                    source.execute("SELECT * FROM alembic_version")
                    with closing(sqlite3.connect(path)) as target:
                        source.backup(target)
                    return True
    return False


def keep_empty_database(library: str, path: Path, own_table: str) -> None:
    """For a database that its library has just made, and that only in `own_table` may differ from another."""
    with suppress(OSError, RuntimeError, sqlite3.Error), replacing(_empty_database(library)) as draft:
        with closing(sqlite3.connect(path)) as source, closing(sqlite3.connect(":memory:")) as copy:
            source.backup(copy)
            copy.executescript(f"DELETE FROM {own_table}")
            # A vacuum leaves no trace of the deleted rows.
            copy.execute("VACUUM INTO ?", [str(draft)])
        draft.chmod(0o600)


def _empty_database(library: str) -> Path:
    return cache_file(f"{library}-{version(library)}.db")
