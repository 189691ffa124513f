"""What calibrators and distances share: scikit-learn's habits, and saving without pickle."""

import inspect
import json
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Self

import numpy as np

from calibrant._environment import IS_RUNTIME


def saved_type(path: Path) -> str:
    """The name of the class whose `save` wrote this file."""
    with np.load(path, allow_pickle=False) as file:
        return str(json.loads(str(file["header"]))["type"])


@cache
def _setting_names(constructor: Any) -> list[str]:
    parameters = list(inspect.signature(constructor).parameters.values())[1:]
    return sorted(each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))


# It does not derive from scikit-learn's base class, whose import would be half the time of a short command.
class Estimator:
    """Settings are the constructor's arguments. Fitted state ends in `_`, and is arrays or JSON values."""

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _setting_names(type(self).__init__)}

    def set_params(self, **settings: Any) -> Self:
        resolve_name("sklearn.base:BaseEstimator").set_params(self, **settings)
        return self

    @classmethod
    def _get_param_names(cls) -> list[str]:
        return _setting_names(cls.__init__)

    def __sklearn_tags__(self) -> Any:
        return resolve_name("sklearn.base:BaseEstimator")().__sklearn_tags__()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self.get_params().items())})"

    def check_settings(self) -> None:
        """Raises ValueError for a bad setting. Called when a suite is read, and by `fit`."""

    def check_rows(self, rows: int) -> None:
        """Raises ValueError if the training set is too small. Called before any training starts."""

    def fitted_state(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name.endswith("_") and name[0] != "_"}
        if not state:
            error: type[Exception] = ValueError if IS_RUNTIME else resolve_name("sklearn.exceptions:NotFittedError")
            raise error(f"this {type(self).__name__} is not fitted; call fit first")
        return state

    def save(self, path: Path | str) -> None:
        """Writes one .npz file."""
        state = self.fitted_state()
        arrays: dict[str, Any] = {name: value for name, value in state.items() if isinstance(value, np.ndarray)}
        plain = {name: value for name, value in state.items() if name not in arrays}
        header = {"type": type(self).__name__, "settings": self.get_params(), "state": plain}

        def number(value: object) -> object:
            if not isinstance(value, np.generic) and getattr(value, "ndim", None) != 0:
                raise TypeError(
                    f"{type(self).__name__} keeps a {type(value).__name__}, which cannot be saved; make each "
                    "attribute that ends in _ one array or a JSON value"
                )
            return np.asarray(value).item()

        text = json.dumps(header, default=number)
        with Path(path).open("wb") as file:
            np.savez(file, allow_pickle=False, header=text, **arrays)

    @classmethod
    def load(cls, path: Path | str) -> Self:
        """The fitted estimator that `save` wrote. Raises ValueError if it is of another class."""
        with np.load(path, allow_pickle=False) as file:
            header = json.loads(str(file["header"]))
            if header["type"] != cls.__name__:
                raise ValueError(f"{path} holds a {header['type']}; load it with that class")
            loaded = cls(**header["settings"])
            loaded.__dict__.update(header["state"], **{name: file[name] for name in file.files if name != "header"})
        return loaded
