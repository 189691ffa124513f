"""Measure and mend the confidence of text classifiers.

The public Python surface is `load`, `calibrant.metrics`, `calibrant.calibrators` and `calibrant.distances`,
and for plugins the names in `__all__` of `calibrant.data` and `calibrant.noise`.
"""

from pathlib import Path
from typing import TYPE_CHECKING

from calibrant._environment import keep_libraries_offline

if TYPE_CHECKING:
    from calibrant.deploy.predictor import Predictor

__version__ = "0.1.0"

keep_libraries_offline()


def load(folder: str | Path, model: str | Path | None = None) -> "Predictor":
    """Opens a folder that `calibrant export` wrote. `model` is a folder or Hub id, if the export holds none."""
    from calibrant.deploy.predictor import Predictor

    return Predictor(Path(folder).expanduser().resolve(), model)
