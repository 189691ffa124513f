"""The text of a module and of the neighbours that it imports, read at one moment and without running any of it."""

import ast
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import decode_source
from pathlib import Path


@dataclass(frozen=True)
class Module:
    name: str
    path: str
    text: str

    @classmethod
    def read(cls, name: str, path: Path) -> "Module":
        return cls(name, str(path), decode_source(path.read_bytes()))

    @property
    def is_package(self) -> bool:
        return Path(self.path).name == "__init__.py"

    def parse(self) -> ast.Module:
        return ast.parse(self.text, self.path)

    def absolute(self, name: str | None, level: int) -> str:
        """The module that `from ..name import` means here. `level` counts the dots."""
        parts = self.name.split(".")
        package = parts[: max(len(parts) + self.is_package - level, 0)] if level else []
        return ".".join(filter(None, [*package, name]))


Sources = tuple[Module, ...]


def read_sources(main: Module, root: Path, is_neighbour: Callable[[str], bool] = lambda name: True) -> Sources:
    """`main`, then each module under `root` that it imports, directly or not. Raises SyntaxError and OSError.

    `is_neighbour` is asked about top-level names.
    """
    found, unread = {main.name: main}, [main]
    while unread:
        module = unread.pop()
        for name in (module.name.rpartition(".")[0], *_imported_by(module)):
            top = name.partition(".")[0]
            if not top or top == "calibrant" or top in sys.stdlib_module_names or not is_neighbour(top):
                continue
            for each in _with_packages(name, root):
                if each.name not in found:
                    found[each.name] = each
                    unread.append(each)
    return tuple(found.values())


def file_of(name: str, root: Path) -> Path | None:
    base = root.joinpath(*name.split("."))
    return next((path for path in (base / "__init__.py", base.with_suffix(".py")) if path.is_file()), None)


def _with_packages(name: str, root: Path) -> Iterator[Module]:
    """The module, after the packages that hold it. A folder without `__init__.py` counts only if the module exists."""
    parts, exists = name.split("."), file_of(name, root) is not None
    for prefix in (parts[:end] for end in range(1, len(parts) + 1)):
        if path := file_of(".".join(prefix), root):
            yield Module.read(".".join(prefix), path)
        elif exists:
            yield Module(".".join(prefix), str(root.joinpath(*prefix, "__init__.py")), "")


@lru_cache(maxsize=256)
def _imported_by(module: Module) -> tuple[str, ...]:
    """Every name that may be a module: in `from a import b`, both `a` and `a.b`."""
    names = []
    for node in ast.walk(module.parse()):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            package = module.absolute(node.module, node.level)
            names += [package, *(f"{package}.{alias.name}".lstrip(".") for alias in node.names)]
    return tuple(dict.fromkeys(names))
