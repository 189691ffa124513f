"""A store is a folder with a format version."""

import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from calibrant.errors import InputError
from calibrant.storage.artifacts import Artifacts
from calibrant.storage.files import replacing

FORMAT = 1
_MARKER = "store.json"


class Store:
    """Paths only: making one touches nothing. `create` and `open` check the folder."""

    def __init__(self, root: Path | str | None = None) -> None:
        self.root = Path(root or os.environ.get("CALIBRANT_STORE") or "calibrant-store").expanduser().resolve()
        self.results = self.root / "results"
        self.database = self.root / "results.duckdb"
        # Locks, drafts and snapshots: nothing here is a result.
        self.work = self.root / "work"
        self.artifacts = Artifacts(self.root / "artifacts", self.work / "drafts")

    @property
    def exists(self) -> bool:
        return os.path.isfile(self.root / _MARKER)  # noqa: PTH113 (Path.is_file raises on a locked parent)

    def report_of(self, run_id: str) -> Path:
        return self.root / "reports" / f"{run_id}.html"

    def open(self) -> "Store":
        if not self.exists:
            raise InputError(f"there is no store at {self.root}; pass --store, or make one with `calibrant run`")
        try:
            found = int(json.loads((self.root / _MARKER).read_text("utf-8"))["format"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f'{self.root / _MARKER} is damaged; restore it, or write {{"format": {FORMAT}}} into it'
            ) from error
        if found > FORMAT:
            raise InputError(
                f"the store {self.root} has format {found}, and this calibrant reads up to {FORMAT}; upgrade calibrant"
            )
        return self

    def create(self) -> "Store":
        """Opens the store for writing, making it if need be."""
        if os.name == "nt":
            raise InputError("a store needs Linux or macOS; on Windows, run calibrant under WSL")
        try:
            # A folder that exists keeps its mode, which is how a team shares a store.
            self.root.mkdir(0o700, parents=True, exist_ok=True)
            if not self.exists:
                self._claim_folder()
            self.open()
            self.work.mkdir(exist_ok=True)
            tempfile.TemporaryFile(dir=self.work).close()
        except OSError as error:
            raise InputError(
                f"cannot write to the store {self.root} ({error.strerror}); pass --store with a writable folder"
            ) from error
        return self

    def _claim_folder(self) -> None:
        # The store's own housekeeping deletes files, so it must never share folders with the user's.
        own = ("artifacts", "results", "work", "reports", "mlflow", "prefect", "set-aside", self.database.name)
        found = {path.name for path in self.root.iterdir()}
        if (taken := sorted(found.intersection(own))) and not self.exists:
            raise InputError(f"{self.root} is not a store but already has a {taken[0]}; pass --store with a new folder")
        # Beside the user's files, git is told to ignore only ours.
        ignored = [f"/{name}" for name in (*own, _MARKER, "report.html") if name not in found] if found else ["*"]
        with suppress(FileExistsError), (self.root / ".gitignore").open("x") as file:
            print(*ignored, sep="\n", file=file)
        with replacing(self.root / _MARKER) as draft:
            draft.write_text(json.dumps({"format": FORMAT}), "utf-8")
