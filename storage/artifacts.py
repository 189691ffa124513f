"""Folders named by a hash of what determines them. A run reuses those that exist and match their checksums."""

import hashlib
import json
import shutil
import time
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from calibrant.errors import InputError, RunError
from calibrant.hashing import file_digest
from calibrant.storage.files import flush_to_disk, write_whole

MANIFEST = "artifact.json"
_CLOCK_TICK_NS = 2 * 10**9


class Ref(NamedTuple):
    """Names an artifact."""

    kind: str
    key: str


class Artifacts:
    """The artifacts under `root`. They are drafted under `scratch`."""

    def __init__(self, root: Path, scratch: Path) -> None:
        self._root = root
        self._scratch = scratch

    @property
    def store_root(self) -> Path:
        return self._root.parent

    def path(self, ref: Ref) -> Path:
        """The artifact's folder, whether or not it exists."""
        return self._root / ref.kind / ref.key

    def __iter__(self) -> Iterator[Ref]:
        return (Ref(path.parent.name, path.name) for path in sorted(self._root.glob("[!.]*/[!.]*")) if path.is_dir())

    def has(self, ref: Ref) -> bool:
        """False also for a damaged artifact, which is then made again."""
        return self.path(ref).is_dir() and self.damage(ref) is None

    def require(self, ref: Ref) -> Path:
        """The folder of an artifact that must be whole. Raises InputError if it is gone, and RunError if damaged."""
        if not self.path(ref).is_dir():
            raise InputError(
                f"the store no longer has the run's {ref.kind} files, or was given only its results; "
                "run its suite again, or merge a store that has them"
            )
        if damaged := self.damage(ref):
            raise RunError(f"{damaged} is damaged; run its suite again to make it anew, or restore it from a backup")
        return self.path(ref)

    def damage(self, ref: Ref) -> Path | None:
        """The first file that is missing or not as it was written."""
        path = self.path(ref) / MANIFEST
        try:
            manifest = self._manifest(ref)
            if manifest.pop("checksum") != _checksum_of(manifest):
                return path
            for name, checksum in manifest["checksums"].items():
                if _digest(path := self.path(ref) / str(name)) != checksum:
                    return path
        except (OSError, ValueError, KeyError, AttributeError, TypeError):
            return path
        return None

    def facts(self, ref: Ref) -> dict[str, Any]:
        """What the builder returned."""
        return dict(self._manifest(ref)["facts"])

    def files(self, ref: Ref) -> list[Path]:
        """What the builder wrote, without what others have left in the folder since."""
        return [self.path(ref) / name for name in self._manifest(ref)["sizes"]]

    def checksums(self, ref: Ref) -> dict[str, str]:
        """Of each file that the builder wrote."""
        return dict(self._manifest(ref)["checksums"])

    def copy(self, source: "Artifacts", ref: Ref, target: Ref) -> None:
        """Takes `ref` of another store as `target`. Raises RunError unless the copy matches its checksums."""

        def build(folder: Path) -> dict[str, Any]:
            for name, checksum in source.checksums(ref).items():
                if not (path := folder / name).resolve().is_relative_to(folder.resolve()):
                    raise RunError(f"{source.path(ref) / MANIFEST} names a file outside its folder; remove the folder")
                path.parent.mkdir(parents=True, exist_ok=True)
                if file_digest(shutil.copyfile(source.path(ref) / name, path)) != checksum:
                    raise RunError(f"{source.path(ref) / name} changed while it was being copied; try again")
            return source.facts(ref)

        self.ensure(target, build)

    def ensure(self, ref: Ref, build: Callable[[Path], dict[str, Any] | None]) -> None:
        """Has `build` fill a folder, unless it exists. A second run waits for the first, then reuses it."""
        if self.has(ref):
            return
        self._scratch.mkdir(parents=True, exist_ok=True)
        draft = self._scratch / f"{ref.kind}-{ref.key}"
        with FileLock(draft.with_suffix(".lock")):
            if self.has(ref):
                return
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            try:
                facts = build(draft) or {}
                written = [path for path in draft.rglob("*") if path.is_file()]
                for path in written:
                    flush_to_disk(path)
                write_manifest(draft, [path.relative_to(draft).as_posix() for path in written], facts)
                self.remove(ref)
                self.path(ref).parent.mkdir(parents=True, exist_ok=True)
                draft.rename(self.path(ref))
            finally:
                shutil.rmtree(draft, ignore_errors=True)

    def remove(self, ref: Ref) -> None:
        """Does nothing if it is not there."""
        shutil.rmtree(self.path(ref), ignore_errors=True)

    def _manifest(self, ref: Ref) -> Any:
        return json.loads((self.path(ref) / MANIFEST).read_text("utf-8"))


def write_manifest(folder: Path, names: list[str], facts: dict[str, Any]) -> None:
    manifest = {
        "facts": facts,
        "sizes": {name: (folder / name).stat().st_size for name in names},
        "checksums": {name: _digest(folder / name) for name in names},
    }
    write_whole(folder / MANIFEST, json.dumps(manifest | {"checksum": _checksum_of(manifest)}).encode())


def version_of(path: Path) -> str | None:
    """Changes with every write to the file, so a check of it may be remembered under this name.

    None just after a write, when a second one could still leave the file's times as they are.
    """
    status = path.stat()
    if time.time_ns() - status.st_ctime_ns < _CLOCK_TICK_NS:
        return None
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def _checksum_of(manifest: object) -> str:
    """The facts hold figures and thresholds, so the manifest needs a checksum too."""
    return hashlib.sha256(json.dumps(manifest).encode()).hexdigest()


def _digest(path: Path) -> str:
    """A run asks after an artifact many times, and reads it once."""
    version = version_of(path)
    return _remembered_digest(path, version) if version else file_digest(path)


@lru_cache(maxsize=100_000)
def _remembered_digest(path: Path, version: str) -> str:
    return file_digest(path)
