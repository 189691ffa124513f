"""Named parts that load on first use, so that listing them imports nothing heavy."""

from functools import cached_property
from importlib.metadata import EntryPoint, entry_points
from typing import Generic, TypeVar, cast

from calibrant.errors import InputError, one_line, unknown_name

T = TypeVar("T")


class Registry(Generic[T]):
    """Built-in parts, plus those that other packages declare under the entry-point `group`."""

    def __init__(self, kind: str, group: str, built_in: dict[str, str]) -> None:
        self.kind = kind
        self._group = group
        self._built_in = built_in

    @cached_property
    def _entries(self) -> dict[str, EntryPoint]:
        ours = {name: EntryPoint(name, target, self._group) for name, target in self._built_in.items()}
        theirs = {entry.name: entry for entry in entry_points(group=self._group) if entry.name not in ours}
        return ours | theirs

    def names(self) -> list[str]:
        return list(self._entries)

    def get(self, name: str) -> T:
        try:
            return cast(T, self._entry(name).load())
        except (ImportError, AttributeError) as error:
            raise InputError(
                f"the {self.kind} {name!r} does not load ({one_line(error)}); reinstall its package"
            ) from error

    def identity(self, name: str) -> str:
        """What goes into an artifact's key: a new release of a plugin may give new results."""
        package = self._entry(name).dist
        return f"{name}@{package.name}=={package.version}" if package else name

    def _entry(self, name: str) -> EntryPoint:
        if name not in self._entries:
            raise unknown_name(self.kind, name, self._entries)
        return self._entries[name]
