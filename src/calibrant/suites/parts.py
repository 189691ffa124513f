"""What a suite is made of: kinds of value, sections with keys, and parts written as `name` or `{name, options}`."""

import inspect
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import asdict, fields
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, TypeVar, get_type_hints

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, model_serializer, model_validator

from calibrant.calibration.figures import ALWAYS_SCORED
from calibrant.catalogue import DISTANCES, METHODS, METRICS, Registry, distance_signal
from calibrant.errors import describe_failure, unknown_name
from calibrant.hashing import key_of
from calibrant.models.recipe import SngpSettings
from calibrant.noise import NOISES
from calibrant.plugins.names import short_name
from calibrant.signals import Signal
from calibrant.suites.sweeps import axes_of, depth_of, fan_out, list_depth, one_for_each, spelt, with_settings

T = TypeVar("T")


def _as_list(given: Any) -> list[Any]:
    return given if isinstance(given, list) else [given]


Name = Annotated[str, Field(min_length=1, max_length=200)]
Count = Annotated[int, Field(ge=1)]
Location = Annotated[str, Field(min_length=1)]
Share = Annotated[float, Field(gt=0, lt=1)]
# A list of at least one, which may be written as a bare value.
Several = Annotated[list[T], BeforeValidator(_as_list), Field(min_length=1)]
Parts = Annotated[list[T], BeforeValidator(lambda given: one_for_each(given, ["name"])), Field(min_length=1)]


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


class Sweepable(Section):
    """An entry in which a list, in the place of one value, is a sweep. Its own values are then its first variant's."""

    # The keys that were given as lists, each with its values as they were understood.
    _axes: dict[str, list[Any]] = {}
    _variants: tuple[Self, ...] = ()

    @property
    def variants(self) -> tuple[Self, ...]:
        """One for each combination of the swept values. Without a sweep, the entry itself."""
        return self._variants or (self,)

    @property
    def swept(self) -> dict[str, Any]:
        """Its value of each swept key."""
        return {key: self._value(key) for key in self._axes}

    @model_validator(mode="wrap")
    @classmethod
    def _sweep(cls, given: Any, validate: Any, info: ValidationInfo) -> Any:
        has_lists = isinstance(given, dict) and any(map(depth_of, given.values()))
        if not (axes := axes_of(given, cls._depths(given, info)) if has_lists else {}):
            return validate(given)
        variants = fan_out(given, axes, lambda one: cls.model_validate(one, context=info.context))
        understood, step = {}, len(variants)
        for key, values in axes.items():
            step //= len(values)
            understood[key] = [variant._value(key) for variant in variants[: step * len(values) : step]]
            refuse_repeats(key, map(spelt, understood[key]), "list it once")
        variants = [variant._as_variant(understood) for variant in variants]
        entry = variants[0].model_copy()
        entry._variants = tuple(variants)
        return entry

    @model_serializer(mode="wrap")
    def _dump(self, dump: Any) -> Any:
        return self._with_lists(dump(self)) if self._variants else dump(self)

    @classmethod
    def _depths(cls, given: dict[str, Any], info: ValidationInfo) -> dict[str, int]:
        """The keys that may be swept, each with how many lists deep one value of it may be."""
        return {key: list_depth(field.annotation) for key, field in cls.model_fields.items()}

    def _value(self, key: str) -> Any:
        return getattr(self, key)

    def _as_variant(self, axes: dict[str, list[Any]]) -> Self:
        self._axes = axes
        return self

    def _with_lists(self, dumped: dict[str, Any]) -> dict[str, Any]:
        return dumped | self._axes


S = TypeVar("S", bound=Sweepable)


def variants_of(entries: Iterable[S]) -> list[S]:
    return [variant for entry in entries for variant in entry.variants]


def refuse_repeats(axis: str, names: Iterable[Any], remedy: str) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{axis} has {repeated[0]!r} twice; {remedy}")


class Part(Sweepable):
    """A name with options, whose types are checked."""

    shorthand = "name"
    name: str
    # What the results call it. By default its name, with any options in brackets.
    label: Name
    options: dict[str, Any]
    # What the suite called the entry that this is a variant of.
    _entry_label: str | None = None

    @property
    def stated_label(self) -> str | None:
        """None if the suite gave it no label of its own."""
        if self._axes:
            return self._entry_label
        return None if self.label == self.label_without(()) else self.label

    @property
    def with_defaults(self) -> dict[str, Any]:
        """Every option that it has."""
        return self._defaults(self.name) | self.options

    def label_without(self, keys: Collection[str]) -> str:
        """Its name, with its other options in brackets."""
        return with_settings(
            short_name(self.name), {key: value for key, value in self.options.items() if key not in keys}
        )

    def family(self, swept: Collection[str]) -> str:
        """The label that it shares with the parts that differ from it only in these options."""
        return self.stated_label or self.label_without(swept)

    @classmethod
    def _depths(cls, given: dict[str, Any], info: ValidationInfo) -> dict[str, int]:
        if not isinstance(name := given.get("name"), str):
            return {}
        name = cls._pinned(name, info)
        types, defaults = cls._option_types(name), cls._defaults(name)
        return {key: max(list_depth(kind), depth_of(defaults.get(key))) for key, kind in types.items()}

    @classmethod
    def _pinned(cls, name: str, info: ValidationInfo) -> str:
        return name

    def _value(self, key: str) -> Any:
        return self.options[key]

    def _as_variant(self, axes: dict[str, list[Any]]) -> Self:
        stated = None if self.label == self.label_without(axes) else self.stated_label
        label = with_settings(stated, {key: self.options[key] for key in axes}) if stated else self.label_without(())
        variant = self.model_copy(update={"label": label})
        variant._axes, variant._entry_label = axes, stated
        return variant

    def _with_lists(self, dumped: dict[str, Any]) -> dict[str, Any]:
        return dumped | {"label": self.family(self._axes), "options": dumped["options"] | self._axes}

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
        return {"name": name, "label": given.get("label", with_settings(short, options)), "options": options}

    @classmethod
    def _option_types(cls, name: str) -> dict[str, Any]:
        raise NotImplementedError

    @classmethod
    def _defaults(cls, name: str) -> dict[str, Any]:
        raise NotImplementedError


def _type_of(option: inspect.Parameter) -> Any:
    if option.annotation is not option.empty:
        return option.annotation
    return Annotated[Any, BeforeValidator(_as_number)] if type(option.default) in (int, float) else Any


def _as_number(given: Any) -> Any:
    """Tools that know only YAML 1.1 read 2e-5 as text, and write it back in quotes."""
    for number in (int, float) if isinstance(given, str) else ():
        with suppress(ValueError):
            return number(given)
    return given


class _EstimatorPart(Part):
    """Its options are the arguments of a registered estimator's constructor."""

    registry: ClassVar[Registry[Any]]

    @model_validator(mode="before")
    @classmethod
    def _pin(cls, given: Any, info: ValidationInfo) -> Any:
        entry = {"name": given} if isinstance(given, str) else given
        if isinstance(entry, dict) and isinstance(entry.get("name"), str):
            return entry | {"name": cls._pinned(entry["name"], info)}
        return given

    @classmethod
    def _pinned(cls, name: str, info: ValidationInfo) -> str:
        return pinned(cls.registry, name, info)

    @classmethod
    def _option_types(cls, name: str) -> dict[str, Any]:
        parameters = inspect.signature(cls.registry.get(name), eval_str=True).parameters
        return {key: _type_of(each) for key, each in parameters.items()}

    @classmethod
    def _defaults(cls, name: str) -> dict[str, Any]:
        parameters = inspect.signature(cls.registry.get(name)).parameters
        return {key: each.default for key, each in parameters.items() if each.default is not each.empty}

    @model_validator(mode="after")
    def _check(self) -> Self:
        try:
            (estimator := self.registry.get(self.name)(**self.options)).check_settings()
        except ValueError:
            raise
        except Exception as error:  # a plugin may raise anything
            raise ValueError(describe_failure(error)) from error
        for key, value in estimator.get_params().items():
            try:
                key_of(value)
            except (TypeError, ValueError):
                raise ValueError(
                    f"{key} of {short_name(self.name)} is {value!r}, which results cannot be keyed on; make it a "
                    "finite number, a text, a list or None"
                ) from None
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

    @classmethod
    def _defaults(cls, name: str) -> dict[str, Any]:
        return {"label_smoothing": {"alpha": 0.1}, "sngp": asdict(SngpSettings())}.get(name, {})

    @property
    def recipe_settings(self) -> dict[str, Any]:
        if self.name == "label_smoothing":
            return {"label_smoothing": self.with_defaults["alpha"]}
        return {"sngp": SngpSettings(**self.options)} if self.name == "sngp" else {}
