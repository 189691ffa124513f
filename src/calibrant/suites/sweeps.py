"""A list in the place of one value is a sweep: the entry stands for one variant for each combination of values."""

import math
from collections.abc import Callable, Collection, Mapping
from itertools import product
from types import UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

T = TypeVar("T")

_MOST_VARIANTS = 10_000


def list_depth(kind: Any) -> int:
    """How many lists deep a value of this type may be: 0 for `int`, and 1 for `list[int] | None`."""
    origin, arguments = get_origin(kind) or kind, get_args(kind)
    if origin is Annotated:
        return list_depth(arguments[0])
    inner = max(map(list_depth, arguments), default=0)
    if origin in (Union, UnionType):
        return inner
    is_list = isinstance(origin, type) and issubclass(origin, Collection) and not issubclass(origin, str | Mapping)
    return 1 + inner if is_list else 0


def depth_of(value: object) -> int:
    return 1 + max(map(depth_of, value), default=0) if isinstance(value, list | tuple) else 0


def axes_of(entry: Mapping[str, Any], depths: Mapping[str, int]) -> dict[str, list[Any]]:
    """The lists that are sweeps. `depths` has the keys that may be swept, and how deep one value of each may be."""
    axes = {key: entry[key] for key in sorted(entry.keys() & depths) if depth_of(entry[key]) > depths[key]}
    for key, values in axes.items():
        if not values:
            raise ValueError(f"{key} is an empty list, which sweeps nothing; give it values, or remove it")
        if depth_of(values) > depths[key] + 1:
            raise ValueError(f"{key} has a list within its list of values; write them in one list")
    if (count := math.prod(map(len, axes.values()))) > _MOST_VARIANTS:
        sizes = " × ".join(f"{len(values):,} of {key}" for key, values in axes.items())
        raise ValueError(f"{sizes} give {count:,} variants, and the limit is {_MOST_VARIANTS:,}; sweep fewer values")
    return axes


def fan_out(entry: Mapping[str, Any], axes: Mapping[str, list[Any]], make: Callable[[dict[str, Any]], T]) -> list[T]:
    """What `make` gives for the entry with each combination of values. The last axis varies fastest."""
    return [make({**entry, **dict(zip(axes, values, strict=True))}) for values in product(*axes.values())]


def one_for_each(entries: Any, keys: Collection[str]) -> Any:
    """Under a key that names its entry, a list gives separate entries, as `{id: [a, b], epochs: 2}` does."""
    separate = []
    for entry in entries if isinstance(entries, list) else [entries]:
        axes = axes_of(entry, dict.fromkeys(keys, 0)) if isinstance(entry, dict) else {}
        separate += fan_out(entry, axes, dict) if axes else [entry]
    return separate


def with_settings(label: str, settings: Mapping[str, Any]) -> str:
    """As in `dac(grid_end=10,phi=0.5)`. Without a label it is the settings alone."""
    listed = ",".join(f"{key}={spelt(value)}" for key, value in settings.items())
    if not (label and listed):
        return label or listed
    return f"{label[:-1]},{listed})" if label.endswith(")") else f"{label}({listed})"


def spelt(value: object) -> str:
    """A number is short, but never so short that it reads as another."""
    if not isinstance(value, float):
        return str(value)
    return f"{value:g}" if float(f"{value:g}") == value else repr(float(value))
