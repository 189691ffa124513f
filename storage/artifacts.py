"""Folders named by a hash of what determines them. Their existence decides what a run reuses."""

import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from calibrant.storage.files import flush_to_disk

_MANIFEST = "artifact.json"


class Ref(NamedTuple):
    kind: str
    key: str


class Artifacts:
    def __init__(self, root: Path, scratch: Path) -> None:
        self._root = root
        self._scratch = scratch

    def path(self, ref: Ref) -> Path:
        return self._root / ref.kind / ref.key

    def __iter__(self) -> Iterator[Ref]:
        return (Ref(path.parent.name, path.name) for path in sorted(self._root.glob("*/*")))

    def has(self, ref: Ref) -> bool:
        """False also for an artifact with a missing or truncated file, which is then made again."""
        try:
            sizes = self._manifest(ref)["sizes"]
            return all((self.path(ref) / name).stat().st_size == size for name, size in sizes.items())
        except (OSError, ValueError, KeyError):
            return False

    def facts(self, ref: Ref) -> dict[str, Any]:
        """What the builder returned."""
        return dict(self._manifest(ref)["facts"])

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
                sizes = {path.name: path.stat().st_size for path in draft.iterdir()}
                (draft / _MANIFEST).write_text(json.dumps({"facts": facts, "sizes": sizes}), "utf-8")
                for path in draft.iterdir():
                    flush_to_disk(path)
                self.remove(ref)
                self.path(ref).parent.mkdir(parents=True, exist_ok=True)
                draft.rename(self.path(ref))
            finally:
                shutil.rmtree(draft, ignore_errors=True)

    def remove(self, ref: Ref) -> None:
        shutil.rmtree(self.path(ref), ignore_errors=True)

    def _manifest(self, ref: Ref) -> Any:
        return json.loads((self.path(ref) / _MANIFEST).read_text("utf-8"))
