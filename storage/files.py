"""Writes that a reader sees whole or not at all."""

import os
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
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
    folder.mkdir(parents=True, exist_ok=True)
    return folder / name


def write_whole(path: Path, content: bytes) -> None:
    """Writes or replaces a file in one step."""
    with replacing(path) as draft:
        draft.write_bytes(content)


def sqlite_uri(path: Path, driver: str = "") -> str:
    # The URI's readers unquote it, and would end the path at a question mark.
    return f"sqlite{driver}:///" + str(path).replace("%", "%25").replace("?", "%3F")
