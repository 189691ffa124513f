"""Which files of a folder or a zip are tables. Every other one is named."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from calibrant.errors import InputError
from calibrant.files.batches import requests_among
from calibrant.files.columns import NotATable
from calibrant.files.folders import FileName, files_in, is_file, is_zip
from calibrant.files.formats import READERS
from calibrant.files.layouts import project_file
from calibrant.files.table_file import Say, silent

READ_AS = " was read as "
_MOST_NAMED = 20

T = TypeVar("T")


def tables_in(path: Path, say: Say = silent) -> list[Path]:
    """The file itself, or the tables and zips in a folder. `say` is given a line that names the other files."""
    if is_file(path):
        return [path]
    tables, skipped = _sorted_out(path)
    _name_skipped(skipped, path, say)
    return tables


def _sorted_out(folder: Path) -> tuple[list[Path], list[Path]]:
    """The files of a folder or a zip that may hold rows, and those that will not be opened."""
    files = files_in(folder)
    projects = {file: found for file in files if (found := project_file(file))}
    roots, described = {root for root, _, _ in projects.values()}, {about for _, about, _ in projects.values()}

    def may_hold_rows(file: Path) -> bool:
        ending = FileName.of(file).format
        is_setting = ending == ".json" and file not in projects and not roots.isdisjoint(file.absolute().parents)
        return is_zip(file) or (ending in READERS and not is_setting)

    tables = list(filter(may_hold_rows, files))
    if not tables:
        exists = folder.is_dir() or is_zip(folder)
        remedy = f"give one of {', '.join(READERS)}" if files else "correct the path"
        raise InputError(f"there is no {'table in' if exists else 'file'} {folder}; {remedy}")
    used, requests = set(tables), requests_among(tables)
    return [file for file in tables if file not in requests], [
        file for file in files if file not in used and file.absolute() not in described
    ]


def _name_skipped(files: list[Path], folder: Path, say: Say) -> None:
    if files:
        names = ", ".join(str(file.relative_to(folder)) for file in files[:_MOST_NAMED])
        more = f" and {len(files) - _MOST_NAMED} more" if files[_MOST_NAMED:] else ""
        say(f"{len(files)} file(s) of {folder.name} are no table of messages, and were skipped: {names}{more}")


def every_table(path: Path) -> list[Path]:
    """As `tables_in`, with the files of each zip in its place."""
    return [table for file in tables_in(path) for table in (_sorted_out(file)[0] if is_zip(file) else [file])]


def each_table(path: Path, read: Callable[[Path, Say], Iterator[T]], say: Say = silent) -> Iterator[T]:
    """Chains what `read` gives for each file. In a folder, one for which it raises NotATable is skipped and named."""
    if is_file(path) and not is_zip(path):
        yield from read(path, say)
        return
    (tables, skipped), said = _sorted_out(path), set[str]()
    refusals: list[NotATable] = []

    def say_once(line: str) -> None:
        # A layout is named for the whole folder.
        if line.startswith(file.name + READ_AS):
            line = path.name + line.removeprefix(file.name)
        if line not in said:
            said.add(line)
            say(line)

    for file in tables:
        try:
            yield from each_table(file, read, say_once)
        except NotATable as error:
            refusals.append(error)
            skipped.append(file)
    if len(refusals) == len(tables):
        raise refusals[0]
    _name_skipped(sorted(skipped), path, say)
