"""An OUTPUTS argument: an .npz file, or a run in a store."""

from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from calibrant.errors import InputError
from calibrant.evaluation.saved import SavedOutputs, read_npz
from calibrant.files.table import TABLE_SUFFIXES

if TYPE_CHECKING:
    from calibrant.storage.saved_runs import SavedRun


def open_outputs(name: str, arguments: Namespace) -> tuple[SavedOutputs, "SavedRun | None"]:
    path = Path(name).expanduser()
    if path.is_file() and path.suffix.lower() in TABLE_SUFFIXES:
        raise InputError(
            f"{path} holds data, not a model's outputs; pass it to `calibrant run --data`, then name that run"
        )
    if path.is_file():
        return read_npz(path), None
    if path.suffix.lower() == ".npz":
        raise InputError(f"there is no file {path}; correct the path")
    from calibrant.storage.saved_runs import SELECTORS, SavedRun
    from calibrant.storage.store import Store

    run = SavedRun.find(Store(arguments.store).open(), name, {key: getattr(arguments, key) for key in SELECTORS})
    return run.outputs(), run
