"""An installed package's entry point, imported as Python does it, but never from code older than its source."""

import importlib
import sys
import threading
from contextlib import suppress
from functools import cache
from importlib.metadata import EntryPoint
from importlib.util import cache_from_source, find_spec
from pathlib import Path
from typing import Any

from calibrant.errors import PLUGIN_PATHS, UnavailableError
from calibrant.plugins.fingerprint import fingerprint
from calibrant.plugins.names import PartName
from calibrant.plugins.sources import Module, Sources, file_of, read_sources

# Each module as it was when it was imported, by its name.
_IMPORTED: dict[str, Module] = {}
_IMPORTING = threading.RLock()


def pin(entry: EntryPoint) -> str:
    """The name that stands for the package's release and its source as it is now."""
    return str(PartName(None, entry.name, _fingerprint(entry, _read(entry))))


def load(entry: EntryPoint, pinned: str | None) -> Any:
    """Raises UnavailableError if its fingerprint is no longer `pinned`, and whatever the code itself raises."""
    if place := _place(entry):
        PLUGIN_PATHS.add(str(place))
    if pinned is None:
        return entry.load()
    if _fingerprint(entry, sources := _read(entry)) != pinned:
        raise UnavailableError(f"{entry.name}: the plugin has changed since the run was planned; run the suite again")
    with _IMPORTING:
        if any(map(_is_stale, sources)):
            for module in sources:
                sys.modules.pop(module.name, None)
        for module in sources:
            _remove_stale_bytecode(Path(module.path))
            PLUGIN_PATHS.add(module.path)
            _IMPORTED[module.name] = module
        importlib.invalidate_caches()
        return entry.load()


def _fingerprint(entry: EntryPoint, sources: Sources) -> str:
    # The release stands for what has no source, such as compiled code.
    return fingerprint(sources, entry.attr or "", f"{entry.dist.name}=={entry.dist.version}" if entry.dist else "")


def _place(entry: EntryPoint) -> Path | None:
    """The folder of its top-level package, or the file of a module that is in none."""
    spec = find_spec(entry.module.partition(".")[0])
    found = spec and next(iter(spec.submodule_search_locations or ()), spec.origin)
    return Path(found) if found else None


def _read(entry: EntryPoint) -> Sources:
    place = _place(entry)
    if place is None or (path := file_of(entry.module, place.parent)) is None:
        return (Module(entry.module, "", ""),)
    main = Module.read(entry.module, path)
    if not _holds_several_packages(place.parent):
        return read_sources(main, place.parent)
    listed = entry.dist.files if entry.dist else None
    own = {place.stem, *(Path(file.parts[0]).stem for file in listed or ())}
    return read_sources(main, place.parent, own.__contains__)


@cache
def _holds_several_packages(folder: Path) -> bool:
    """As site-packages does, where a neighbour may be any library."""
    return len(list(folder.glob("*.dist-info"))) > 1


def _is_stale(module: Module) -> bool:
    """Whether this process has the module from before an edit."""
    import psutil

    if module.name not in sys.modules or not module.text:
        return False
    if module.name in _IMPORTED:
        return _IMPORTED[module.name] != module
    # Something else imported it, and the system knows a process's start only to the second.
    return Path(module.path).stat().st_ctime > psutil.Process().create_time() - 1


def _remove_stale_bytecode(source: Path) -> None:
    """Python misses an edit that keeps a file's size, if it came within the second."""
    with suppress(OSError):
        if (bytecode := Path(cache_from_source(str(source)))).stat().st_mtime_ns <= source.stat().st_ctime_ns:
            bytecode.unlink()
