"""What calibrators and distances share: scikit-learn's habits, and saving without pickle."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from calibrant._environment import IS_RUNTIME

if not TYPE_CHECKING and IS_RUNTIME:
    # There, estimators are only loaded and asked, which takes nothing of scikit-learn's.
    BaseEstimator, NotFittedError = object, ValueError
else:
    from sklearn.base import BaseEstimator
    from sklearn.exceptions import NotFittedError


def saved_type(path: Path) -> str:
    """The name of the class whose `save` wrote this file."""
    with np.load(path, allow_pickle=False) as file:
        return str(json.loads(str(file["header"]))["type"])


class Estimator(BaseEstimator):  # type: ignore[misc]
    """Settings are the constructor's arguments. Fitted state ends in `_`, and is arrays or JSON values."""

    def check_settings(self) -> None:
        """Raises ValueError for a bad setting. Called when a suite is read, and by `fit`."""

    def check_rows(self, rows: int) -> None:
        """Raises ValueError if the training set is too small. Called before any training starts."""

    def fitted_state(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name.endswith("_") and name[0] != "_"}
        if not state:
            raise NotFittedError(f"this {type(self).__name__} is not fitted; call fit first")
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
