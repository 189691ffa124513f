"""Runs a user's own file from the text that it had when a suite named it, whatever has happened to the file since.

That text travels with each step, and a copy stays in the user's home for later commands on the run. It is never in a
store or an export, so opening someone else's cannot run code.
"""

import builtins
import json
import os
import sys
import tempfile
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple
from functools import cache
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from calibrant.errors import PLUGIN_PATHS, InputError, UnavailableError, unknown_name
from calibrant.hashing import key_of
from calibrant.plugins.fingerprint import fingerprint
from calibrant.plugins.names import PartName
from calibrant.plugins.sources import Module, Sources, read_sources

# The file's name as a module. With one for all, renaming a file changes no fingerprint.
_MAIN = "<main>"
# By pinned name.
_SOURCES: dict[str, Sources] = {}
_IMPORTING = threading.RLock()


def pin(path: Path, name: str) -> str:
    """Reads the file and its neighbours now, and returns the pinned name that stands for that text."""
    if not path.is_file():
        raise InputError(f"there is no file {path}; put it beside the suite, or correct the path")
    sources = read_sources(Module.read(_MAIN, path), path.parent)
    pinned = PartName(str(path), name, fingerprint(sources, name))
    if _SOURCES.get(str(pinned)) != sources or not _copy_of(pinned).exists():
        _SOURCES[str(pinned)] = sources
        _keep_copy(pinned, sources)
    return str(pinned)


def load(pinned: PartName) -> Any:
    """Raises UnavailableError unless this user has had that code in a suite, and whatever the code itself raises."""
    if str(pinned) not in _SOURCES:
        try:
            kept = json.loads(_copy_of(pinned).read_text("utf-8"))
            _SOURCES[str(pinned)] = tuple(Module(*fields) for fields in kept)
        except (OSError, ValueError, TypeError):
            raise UnavailableError(
                f"{pinned.short}: it is code from {pinned.file}, and no suite of yours has named that version here; "
                "if you trust the file, run the suite again"
            ) from None
    with _IMPORTING:
        module = _importer(_SOURCES[str(pinned)]).module(_MAIN)
    with suppress(AttributeError):
        return attrgetter(pinned.short)(module)
    public = [name for name in vars(module) if not name.startswith("_")]
    raise unknown_name(f"name in {pinned.file}", pinned.short, public)


def sources_of(names: Iterable[str | None]) -> dict[str, Sources]:
    """What another process needs to load those of these names that are in users' files."""
    return {name: _SOURCES[name] for name in names if name and name in _SOURCES}


def receive(sources: Mapping[str, Sources]) -> None:
    """Takes what `sources_of` gave in another process."""
    _SOURCES.update(sources)


def forget_modules() -> None:
    """Has each file run again when it is next needed, since it may read data that has changed."""
    _importer.cache_clear()


def _copy_of(pinned: PartName) -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111
    return Path(state, "calibrant", "code", f"{pinned.fingerprint}.json")


def _keep_copy(pinned: PartName, sources: Sources) -> None:
    path = _copy_of(pinned)
    # Without a home to write in the run still works, and later commands say what they lack.
    with suppress(OSError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as draft:
            json.dump(list(map(astuple, sources)), draft)
        Path(draft.name).replace(path)


class _Importer:
    """Gives these modules an `import` of their own. Python's would know one `helpers` a process, and use .pyc files."""

    def __init__(self, sources: Sources) -> None:
        self._sources = {each.name: each for each in sources}
        self._modules: dict[str, ModuleType] = {}
        PLUGIN_PATHS.update(each.path for each in sources)

    def module(self, name: str) -> ModuleType:
        if name in self._modules:
            return self._modules[name]
        if name not in self._sources:
            raise ModuleNotFoundError(f"No module named {name!r}")
        source, (package, _, last) = self._sources[name], name.rpartition(".")
        parent = self.module(package) if package else None
        if name in self._modules:  # its package has just imported it
            return self._modules[name]
        module = self._modules[name] = ModuleType(
            f"{Path(source.path).stem.replace('.', '_')}_{key_of(astuple(source))}"
        )

        def import_here(name: str, scope: Any = None, _: Any = None, fromlist: Any = (), level: int = 0) -> Any:
            if not level and name.partition(".")[0] not in self._sources:
                return builtins.__import__(name, None, None, fromlist)
            with _IMPORTING:
                return self._import(source.absolute(name, level), fromlist or ())

        vars(module).update(__file__=source.path, __builtins__=vars(builtins) | {"__import__": import_here})
        # Dataclasses and pickle look a class's module up there.
        sys.modules[module.__name__] = module
        try:
            exec(compile(source.text, source.path, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del self._modules[name]
            raise
        if parent:
            setattr(parent, last, module)
        return module

    def _import(self, name: str, fromlist: Sequence[str]) -> ModuleType:
        # `from . import helpers` in a file that is in no package.
        module = self.module(name) if name else ModuleType("")
        for each in fromlist:
            if (inner := f"{name}.{each}".lstrip(".")) in self._sources and not hasattr(module, each):
                setattr(module, each, self.module(inner))
        return module if fromlist else self.module(name.partition(".")[0])


_importer = cache(_Importer)
