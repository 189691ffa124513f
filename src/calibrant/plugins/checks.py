"""Whether an object can serve as the part that it was named as. Each check raises TypeError with what is wanted."""

import inspect
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

Check = Callable[[Any], None]


def subclass_of(*bases: str) -> Check:
    def check(part: Any) -> None:
        if not (isinstance(part, type) and issubclass(part, tuple(map(resolve_name, bases)))):
            raise TypeError(f"it must be a subclass of {' or '.join(bases)}")

    return check


def estimator(*bases: str) -> Check:
    """It can be made with no arguments, and it keeps each under its own name, by which results are told apart."""

    def check(part: Any) -> None:
        subclass_of(*bases)(part)
        made = part()
        for name, parameter in inspect.signature(part).parameters.items():
            if parameter.default is not parameter.empty and not hasattr(made, name):
                raise TypeError(f"its constructor must keep the argument {name} as self.{name}")

    return check


def instance_of(kind: str) -> Check:
    def check(part: Any) -> None:
        if not isinstance(part, resolve_name(kind)):
            raise TypeError(f"it must be a {kind}")

    return check


def function_of(*arguments: str) -> Check:
    def check(part: Any) -> None:
        wanted = TypeError(f"it must be a function of ({', '.join(arguments)})")
        if isinstance(part, type):
            raise wanted
        try:
            inspect.signature(part).bind(*arguments)
        except TypeError:
            raise wanted from None

    return check
