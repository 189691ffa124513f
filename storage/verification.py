"""Checks a store's files against their checksums. Files from before checksums get theirs here."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from calibrant.storage import database_file
from calibrant.storage.checksums import matches_checksum, with_checksum
from calibrant.storage.files import write_whole
from calibrant.storage.result_files import check_table, remember_checks, remembered_checks
from calibrant.storage.store import Store
from calibrant.storage.tables import SHARED_TABLES, TABLES

_RUN_AGAIN = "run its suite again, or restore it from a backup"


@dataclass(frozen=True)
class Damage:
    """A file that is not as it was written, by its path in the store."""

    path: str
    remedy: str


def verify(store: Store) -> list[Damage]:
    """Reads every artifact, result and report. It removes nothing."""
    found = [(path, _RUN_AGAIN) for ref in store.artifacts if (path := store.artifacts.damage(ref))]
    for name in TABLES:
        files = check_table(store, name)
        found += [(path, _RUN_AGAIN) for path in files.damaged]
        for path in files.sound:
            _add_checksum(path)
    found += [(path, "remove it; `calibrant report` writes a new one") for path in _damaged_reports(store)]
    if database_file.is_damaged(store):
        found.append((store.database, "remove it, and any `calibrant sql` writes its views again"))
    if found:
        # Queries would go on trusting a file that decayed without being written.
        remember_checks(store, set())
    return [Damage(path.relative_to(store.root).as_posix(), remedy) for path, remedy in found]


def set_aside(store: Store) -> list[Damage]:
    """Moves damaged and stray files out of `results/`, where a plain DuckDB shell would read them."""
    moved = []
    for name in TABLES:
        files = check_table(store, name, known=remembered_checks(store) if name in SHARED_TABLES else None)
        for path in [*files.damaged, *files.stray]:
            target = store.root / "set-aside" / name / path.name
            target.parent.mkdir(parents=True, exist_ok=True)
            # Another run may have been quicker.
            with suppress(FileNotFoundError):
                path.replace(target)
        remedy = "it was damaged, and is now in set-aside/; only a backup brings back its rows for earlier runs"
        moved += [Damage(path.relative_to(store.root).as_posix(), remedy) for path in files.damaged]
    return moved


def _damaged_reports(store: Store) -> Iterator[Path]:
    for path in sorted(store.root.glob("reports/[0-9]*.html")):
        page = path.read_bytes()
        matches = matches_checksum(page)
        if matches is False or (matches is None and not page.rstrip().endswith(b"</html>")):
            yield path
        else:
            _add_checksum(path)


def _add_checksum(path: Path) -> None:
    # The store may be read-only, or the file merged since it was listed.
    with suppress(OSError):
        content = path.read_bytes()
        if (marked := with_checksum(content)) != content:
            write_whole(path, marked)
