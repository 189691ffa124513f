"""A run in progress, as files in the store, so that workers on other machines see it too."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from calibrant.errors import InputError
from calibrant.storage.files import write_whole
from calibrant.storage.store import Store

_SECONDS_BETWEEN_REPORTS = 0.3
_ENDING = "ending.json"


class RunEndedError(Exception):
    """The run that asked for this work has been stopped."""


def cleanup_lock(store: Store) -> Path:
    """Held while files are being removed or merged, so that no run starts then."""
    return store.work / "care.lock"


def refuse_while_running(store: Store) -> None:
    """Call it under `cleanup_lock`. Raises InputError if a run is using the store."""
    if running := [live.run_id for live in LiveRun.all(store) if live.is_alive]:
        raise InputError(f"run {running[0]} is using the store; try again when it has ended")


class LiveRun:
    def __init__(self, store: Store, run_id: str) -> None:
        self.run_id = run_id
        self._folder = store.work / "running" / run_id
        self._lock = self._folder.with_suffix(".lock")
        self._cleanup_lock = cleanup_lock(store)
        self._reported_at = 0.0
        self._fractions: dict[str, float] = {}

    @classmethod
    def all(cls, store: Store) -> list["LiveRun"]:
        return [cls(store, path.name) for path in sorted((store.work / "running").glob("*")) if path.is_dir()]

    @contextmanager
    def held(self) -> Iterator[None]:
        """The system frees the lock when the process dies, which is how a crash is told from a slow run."""
        self._lock.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self._lock):
            with FileLock(self._cleanup_lock):
                self._folder.mkdir()
            try:
                yield
            except BaseException:
                if self.ending is None:
                    self.clear()
                raise
            self.clear()

    def note_ending(self, ending: str) -> None:
        """Keeps how the run ended for whoever finds it dead, should it be stopped before it has told Prefect."""
        write_whole(self._folder / _ENDING, ending.encode())

    @property
    def ending(self) -> str | None:
        with suppress(FileNotFoundError):
            return (self._folder / _ENDING).read_text("utf-8")
        return None

    @property
    def is_alive(self) -> bool:
        if not self._lock.exists():
            return False
        try:
            with FileLock(self._lock, timeout=0):
                return False
        except Timeout:
            return True

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        self._lock.unlink(missing_ok=True)

    def report(self, step_id: str, fraction: float) -> None:
        """Also the point at which a step learns that its run has ended."""
        if time.monotonic() - self._reported_at < _SECONDS_BETWEEN_REPORTS:
            return
        self._reported_at = time.monotonic()
        try:
            (self._folder / step_id).write_text(str(fraction))
        except FileNotFoundError:
            raise RunEndedError(f"run {self.run_id} has ended") from None

    def progress(self, step_id: str) -> float:
        # The file may not exist yet, or be half written.
        with suppress(OSError, ValueError):
            self._fractions[step_id] = float((self._folder / step_id).read_text())
        return self._fractions.get(step_id, 0.0)
