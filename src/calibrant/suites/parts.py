"""What a suite is made of: kinds of value, sections with keys, and parts written as `name` or `{name, options}`."""

import inspect
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, TypeVar, get_type_hints

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, model_validator

from calibrant.calibration.figures import ALWAYS_SCORED
from calibrant.catalogue import DISTANCES, METHODS, METRICS, Registry, distance_signal
from calibrant.errors import describe_failure, unknown_name
from calibrant.models.recipe import SngpSettings
from calibrant.noise import NOISES
from calibrant.plugins.names import short_name
from calibrant.signals import Signal

T = TypeVar("T")


def _as_list(given: Any) -> list[Any]:
    return given if isinstance(given, list) else [given]


Name = Annotated[str, Field(min_length=1, max_length=200)]
Count = Annotated[int, Field(ge=1)]
Location = Annotated[str, Field(min_length=1)]
Share = Annotated[float, Field(gt=0, lt=1)]
# A list of at least one, which may be written as a bare value.
Several = Annotated[list[T], BeforeValidator(_as_list), Field(min_length=1)]


def pinned(registry: Registry[Any], name: str, info: ValidationInfo) -> str:
    """The name of a part in a suite, bound to its code as it is now."""
    return registry.pin(name, info.context or Path.cwd())


def _pinned_apart(registry: Registry[Any], names: list[str], info: ValidationInfo) -> list[str]:
    """Results know these parts only by their short names."""
    short = list(map(short_name, names))
    if repeated := [name for name in short if short.count(name) > 1]:
        raise ValueError(f"more than one {registry.kind} is called {repeated[0]!r}; rename one, or list it once")
    return [pinned(registry, name, info) for name in names]


def _new_metrics(names: list[str], info: ValidationInfo) -> list[str]:
    for name in (name for name in map(short_name, names) if name in ALWAYS_SCORED):
        raise ValueError(f"{name} is a figure that every run has; leave it out, or give your own another name")
    return _pinned_apart(METRICS, names, info)


def _known_levels(given: dict[str, list[int]], info: ValidationInfo) -> dict[str, list[int]]:
    noise = dict(zip(_pinned_apart(NOISES, list(given), info), given.values(), strict=True))
    for name, levels in noise.items():
        known = sorted(NOISES.get(name).levels)
        if wrong := [level for level in levels if level not in known]:
            raise ValueError(f"{short_name(name)} has no level {wrong[0]}; use {', '.join(map(str, known))}")
    return {name: sorted(set(levels)) for name, levels in noise.items()}


def from_suite_folder(given: str, info: ValidationInfo) -> str:
    """The absolute form of a path in a suite."""
    return str(((info.context or Path.cwd()) / Path(given).expanduser()).resolve())


Noises = Annotated[dict[str, Several[int]], AfterValidator(_known_levels)]
Metrics = Annotated[list[str], BeforeValidator(_as_list), AfterValidator(_new_metrics)]
TablePath = Annotated[Location, AfterValidator(from_suite_folder)]


class Section(pydantic.BaseModel):
    """A mapping that refuses unknown keys, naming the nearest right one."""

    model_config = pydantic.ConfigDict(frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)
    # The key that a bare value stands for.
    shorthand: ClassVar[str | None] = None

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, given: Any) -> Any:
        if cls.shorthand and isinstance(given, str | int):
            given = {cls.shorthand: given}
        return cls._keys(given) if isinstance(given, dict) else given

    @classmethod
    def _keys(cls, given: dict[Any, Any]) -> dict[Any, Any]:
        for key in given:
            if key not in cls.model_fields:
                raise unknown_name("key", str(key), cls.model_fields)
        return given


class Part(Section):
    """A name with options, whose types are checked."""

    shorthand = "name"
    name: str
    # What the results call it. By default its name, with any options in brackets.
    label: Name
    options: dict[str, Any]

    @classmethod
    def _keys(cls, given: dict[Any, Any]) -> dict[Any, Any]:
        if not isinstance(name := given.get("name"), str):
            raise ValueError("needs a name, as in {name: dac, grid_end: 10}")
        types, short = cls._option_types(name), short_name(name)
        options = {}
        for key in sorted(given.keys() - {"name", "label"}, key=str):
            if key not in types:
                raise unknown_name(f"option of {short}", str(key), [*types, "name", "label"])
            try:
                options[key] = pydantic.TypeAdapter(types[key]).validate_python(given[key])
            except pydantic.ValidationError as error:
                raise ValueError(f"{key} of {short} is {given[key]!r}; {error.errors()[0]['msg'].lower()}") from None
        listed = ",".join(f"{key}={f'{v:g}' if isinstance(v, float) else v}" for key, v in options.items())
        label = given.get("label", f"{short}({listed})" if listed else short)
        return {"name": name, "label": label, "options": options}

    @classmethod
    def _option_types(cls, name: str) -> dict[str, Any]:
        raise NotImplementedError


class _EstimatorPart(Part):
    """Its options are the arguments of a registered estimator's constructor."""

    registry: ClassVar[Registry[Any]]

    @model_validator(mode="before")
    @classmethod
    def _pin(cls, given: Any, info: ValidationInfo) -> Any:
        entry = {"name": given} if isinstance(given, str) else given
        if isinstance(entry, dict) and isinstance(entry.get("name"), str):
            return entry | {"name": pinned(cls.registry, entry["name"], info)}
        return given

    @classmethod
    def _option_types(cls, name: str) -> dict[str, Any]:
        parameters = inspect.signature(cls.registry.get(name), eval_str=True).parameters
        return {key: Any if each.annotation is each.empty else each.annotation for key, each in parameters.items()}

    @model_validator(mode="after")
    def _check(self) -> Self:
        try:
            self.registry.get(self.name)(**self.options).check_settings()
        except ValueError:
            raise
        except Exception as error:  # a plugin may raise anything
            raise ValueError(describe_failure(error)) from error
        return self


class MethodSpec(_EstimatorPart):
    registry = METHODS


class DistanceSpec(_EstimatorPart):
    registry = DISTANCES

    @property
    def signal(self) -> Signal:
        return distance_signal(self.name, self.options)


class TrainingSpec(Part):
    @classmethod
    def _option_types(cls, name: str) -> dict[str, Any]:
        hints = get_type_hints(SngpSettings)
        variants: dict[str, dict[str, Any]] = {
            "standard": {},
            "label_smoothing": {"alpha": Annotated[float, Field(ge=0, lt=1)]},
            "sngp": {f.name: Annotated[hints[f.name], Field(gt=0, lt=1e9)] for f in fields(SngpSettings)}
            # Its covariance is a square of this side.
            | {"random_features": Annotated[int, Field(gt=0, le=16_384)]},
        }
        if name not in variants:
            raise unknown_name("training variant", name, variants)
        return variants[name]

    @property
    def recipe_settings(self) -> dict[str, Any]:
        if self.name == "label_smoothing":
            return {"label_smoothing": self.options.get("alpha", 0.1)}
        return {"sngp": SngpSettings(**self.options)} if self.name == "sngp" else {}
