"""Process-wide defaults, set before libraries are imported. The user's own variables win."""

import ctypes
import os
import platform
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from calibrant.errors import InputError

# The folder in which the wheel `calibrant-runtime` installs this source.
RUNTIME_PACKAGE = "calibrant_runtime"
IS_RUNTIME = Path(__file__).parent.name == RUNTIME_PACKAGE

_NO_TELEMETRY = {
    "DO_NOT_TRACK": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "ORT_DISABLE_TELEMETRY": "1",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
}

_NO_CHATTER = {
    "DATASETS_VERBOSITY": "critical",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_VERBOSITY": "critical",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "TRANSFORMERS_VERBOSITY": "error",
}


def require_full_package(what: str, otherwise: str = "") -> None:
    if IS_RUNTIME:
        raise InputError(f"{what} needs the full calibrant, and only calibrant-runtime is here; install it{otherwise}")


def set_defaults(values: dict[str, str]) -> None:
    for name, value in values.items():
        os.environ.setdefault(name, value)


def keep_libraries_offline() -> None:
    set_defaults(_NO_TELEMETRY)


def keep_libraries_quiet() -> None:
    set_defaults(_NO_CHATTER)


def end_openmp_team() -> None:
    """Ends the OpenMP threads that torch keeps for the calling thread. Its next product starts new ones.

    Each thread that has used torch keeps a team. Once all teams together outnumber the cores, GNU OpenMP puts the
    working team to sleep after every operation, and waking it takes a third of a CPU's time.
    """
    if "torch" in sys.modules and sys.modules["torch"].get_num_threads() > 1:
        # Another OpenMP, or one from before 5.0, has no such library or function.
        with suppress(OSError, AttributeError):
            soft_pause = 1
            ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD).omp_pause_resource_all(soft_pause)


def data_mirror(given: str | Path | None) -> Path | None:
    """The offline mirror of the datasets: the one given, or else CALIBRANT_DATA_DIR's."""
    folder = given or os.environ.get("CALIBRANT_DATA_DIR")
    return Path(folder).expanduser().resolve() if folder else None


@cache
def survive_forks() -> None:
    """Call it once OpenMP's threads have been used. A forked child lacks them, and would wait for them for ever."""

    def use_one_thread() -> None:
        for library, setter in (("faiss", "omp_set_num_threads"), ("torch", "set_num_threads")):
            if library in sys.modules:
                getattr(sys.modules[library], setter)(1)

    os.register_at_fork(after_in_child=use_one_thread)


def keep_freed_memory() -> None:
    """Stops glibc from returning every large tensor to the kernel, only to fault it in again next step.

    Call it before threads start. It changes the whole process, so only the command does.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        for option, value in ((arena_max, 1), (mmap_max, 0), (trim_threshold, 2**30)):
            ctypes.CDLL(None).mallopt(option, value)
