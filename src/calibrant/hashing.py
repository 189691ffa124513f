"""Content hashes, which name artifacts and seed random choices."""

import hashlib
import json
from pathlib import Path

_KEY_LENGTH = 24


def key_of(*parts: object) -> str:
    """A stable name for JSON values."""
    encoded = json.dumps(parts, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()
    return hashlib.sha256(encoded).hexdigest()[:_KEY_LENGTH]


def seed_of(*parts: object) -> int:
    return int(key_of(*parts)[:15], 16)


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
