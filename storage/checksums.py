"""Result files and reports carry their own checksum, so a copy or a backup can never part the two."""

import hashlib
import time
from pathlib import Path

# Either end is enough to find it, so damage to one does not pass for a file from before checksums.
_OPENING, _CLOSING = b"<!--calibrant-sha256:", b":end-of-checksum-->"
_LENGTH = len(_OPENING) + 64 + len(_CLOSING)
_PARQUET = b"PAR1"
_CLOCK_TICK_NS = 2 * 10**9


def with_checksum(content: bytes) -> bytes:
    """A Parquet file or an HTML page with its checksum, in a place that their readers pass over."""
    if _position(content) is not None:
        return content
    at = len(content)
    if content.endswith(_PARQUET):
        # Before the footer, whose length precedes the last four bytes. Nothing in the file points there.
        at -= 8 + int.from_bytes(content[-8:-4], "little")
    return content[:at] + _checksum(content) + content[at:]


def matches_checksum(content: bytes) -> bool | None:
    """None for a file that has none: one from before checksums, or one cut short."""
    if (at := _position(content)) is None:
        return None
    return content[at : at + _LENGTH] == _checksum(content[:at] + content[at + _LENGTH :])


def version_of(path: Path) -> str | None:
    """Changes with every write to the file, so a check of it may be remembered under this name.

    None just after a write, when a second one could still leave the file's times as they are.
    """
    status = path.stat()
    if time.time_ns() - status.st_ctime_ns < _CLOCK_TICK_NS:
        return None
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def _checksum(content: bytes) -> bytes:
    return _OPENING + hashlib.sha256(content).hexdigest().encode() + _CLOSING


def _position(content: bytes) -> int | None:
    if (at := content.rfind(_OPENING)) >= 0:
        return at
    if (at := content.rfind(_CLOSING)) >= 0:
        return max(at + len(_CLOSING) - _LENGTH, 0)
    return None
