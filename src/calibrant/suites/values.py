"""Kinds of value that several sections of a suite take."""

from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationInfo,
)

from calibrant.noise import NOISES

T = TypeVar("T")

Count = Annotated[int, Field(ge=1)]
Location = Annotated[str, Field(min_length=1)]
Share = Annotated[float, Field(gt=0, lt=1)]
# A list of at least one, which may be written as a bare value.
Several = Annotated[list[T], BeforeValidator(lambda v: v if isinstance(v, list) else [v]), Field(min_length=1)]


def _known_levels(noise: dict[str, list[int]]) -> dict[str, list[int]]:
    for name, levels in noise.items():
        known = sorted(NOISES.get(name).levels)
        if wrong := [level for level in levels if level not in known]:
            raise ValueError(f"{name} has no level {wrong[0]}; use {', '.join(map(str, known))}")
    return {name: sorted(set(levels)) for name, levels in noise.items()}


def from_suite_folder(given: str, info: ValidationInfo) -> str:
    """The absolute form of a path in a suite."""
    return str(((info.context or Path.cwd()) / Path(given).expanduser()).resolve())


Noises = Annotated[dict[str, Several[int]], AfterValidator(_known_levels)]
TablePath = Annotated[Location, AfterValidator(from_suite_folder)]
