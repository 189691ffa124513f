"""A store is a folder with a format version."""

import json
import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name

from filelock import FileLock

from calibrant.errors import InputError
from calibrant.storage.artifacts import Artifacts
from calibrant.storage.files import write_whole

FORMAT = 2
_MARKER = "store.json"


class Store:
    """Paths only: making one touches nothing. `create` and `open` check the folder."""

    def __init__(self, root: Path | str | None = None) -> None:
        self.root = Path(root or os.environ.get("CALIBRANT_STORE") or "calibrant-store").expanduser().resolve()
        self.results = self.root / "results"
        self.database = self.root / "results.duckdb"
        # Locks, drafts and snapshots: nothing here is a result.
        self.work = self.root / "work"
        # Tracebacks, which may quote a message.
        self.failures = self.work / "failures.log"
        self.artifacts = Artifacts(self.root / "artifacts", self.work / "drafts")

    @property
    def exists(self) -> bool:
        return os.path.isfile(self.root / _MARKER)  # noqa: PTH113 (Path.is_file raises on a locked parent)

    def report_of(self, run_id: str) -> Path:
        return self.root / "reports" / f"{run_id}.html"

    def open(self) -> "Store":
        """The store in today's format, to which an older one is migrated. Use what this returns."""
        if self._format() == FORMAT:
            return self
        if not os.access(self.root, os.W_OK):
            return self.open_to_read()
        self.work.mkdir(exist_ok=True)
        with FileLock(self.work / "migration.lock"):
            if self._format() < FORMAT:
                resolve_name("calibrant.storage.migration:migrate")(self)
                self._write_format()
        return self

    def open_to_read(self) -> "Store":
        """As `open`, but an older store is left as it is, and a temporary copy is migrated."""
        return self if self._format() == FORMAT else self._temporary_copy().open()

    def _temporary_copy(self) -> "Store":
        """Links to the store's files, which the migration can replace."""
        folder = tempfile.mkdtemp(prefix="calibrant-")
        copy = Store(folder)
        # The artifacts are the last part of a store that is let go of.
        weakref.finalize(copy.artifacts, shutil.rmtree, folder, ignore_errors=True)
        for path in [self.root / _MARKER, *self.results.rglob("*"), *(self.root / "artifacts").rglob("*")]:
            if path.is_file():
                (link := copy.root / path.relative_to(self.root)).parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(path)
        return copy

    def _format(self) -> int:
        if not self.exists:
            raise InputError(f"there is no store at {self.root}; pass --store, or make one with `calibrant run`")
        try:
            found = int(json.loads((self.root / _MARKER).read_text("utf-8"))["format"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f'{self.root / _MARKER} is damaged; restore it, or write {{"format": 1}} into it'
            ) from error
        if found > FORMAT:
            raise InputError(
                f"the store {self.root} has format {found}, and this calibrant reads up to {FORMAT}; upgrade calibrant"
            )
        return found

    def _write_format(self) -> None:
        write_whole(self.root / _MARKER, json.dumps({"format": FORMAT}).encode())

    def create(self) -> "Store":
        """Opens the store for writing, making it if need be."""
        if os.name == "nt":
            raise InputError("a store needs Linux or macOS; on Windows, run calibrant under WSL")
        try:
            # A folder that exists keeps its mode, which is how a team shares a store.
            self.root.mkdir(0o700, parents=True, exist_ok=True)
            if not self.exists:
                self._claim_folder()
            self._format()
            self.work.mkdir(exist_ok=True)
            tempfile.TemporaryFile(dir=self.work).close()
            return self.open()
        except OSError as error:
            raise InputError(
                f"cannot write to the store {self.root} ({error.strerror}); pass --store with a writable folder"
            ) from error

    def open_to_write(self) -> "Store":
        """As `create`, but raises InputError if there is no store yet."""
        self._format()
        return self.create()

    def _claim_folder(self) -> None:
        # The store's own housekeeping deletes files, so it must never share folders with the user's.
        own: tuple[str, ...] = ("artifacts", "results", "work", "reports", "replies", "mlflow", "prefect", "set-aside")
        own += (self.database.name,)
        found = {path.name for path in self.root.iterdir()}
        if (taken := sorted(found.intersection(own))) and not self.exists:
            raise InputError(f"{self.root} is not a store but already has a {taken[0]}; pass --store with a new folder")
        # Beside the user's files, git is told to ignore only ours.
        ignored = [f"/{name}" for name in (*own, _MARKER, "report.html") if name not in found] if found else ["*"]
        with suppress(FileExistsError), (self.root / ".gitignore").open("x") as file:
            print(*ignored, sep="\n", file=file)
        self._write_format()
