"""Process-wide defaults, set before libraries are imported. The user's own variables win."""

import ctypes
import os
import platform
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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

_WAYS_TO_WAIT = {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"}
_SECONDS_BETWEEN_LOOKS = 0.25
# When others take more than this of the cores that torch counts on, spinning costs more than sleeping does.
_CORES_TO_SPARE = 0.25
_SOFT_PAUSE = 1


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
    if openmp := _torchs_openmp():
        openmp.omp_pause_resource_all(_SOFT_PAUSE)


@contextmanager
def sharing_cores() -> Iterator[None]:
    """While it is open, torch's threads sleep between operations whenever other processes want their cores.

    They usually spin, which is quicker on an idle machine. Beside a busy process, one spins through its turn
    while the other waits for a core. No variable suits both, and fewer threads would change the results' last bits.
    """
    if _WAYS_TO_WAIT & os.environ.keys() or not (openmp := _torchs_openmp()):
        yield
        return
    done, threads = threading.Event(), sys.modules["torch"].get_num_threads()
    watcher = threading.Thread(target=_give_way, args=(openmp, threads, done), daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def _give_way(openmp: ctypes.CDLL, threads: int, done: threading.Event) -> None:
    """GNU OpenMP hardly spins once it has more threads than cores, so this holds an idle team while cores are short."""
    cores = os.sched_getaffinity(0)
    unused, is_holding = max(len(cores) - threads, 0), False
    for taken in _cores_taken(cores, done):
        is_short = taken > unused + _CORES_TO_SPARE
        if is_short and not is_holding:
            does_nothing = openmp.omp_get_thread_num
            openmp.GOMP_parallel(does_nothing, None, unused + 2, 0)
        elif is_holding and not is_short:
            openmp.omp_pause_resource_all(_SOFT_PAUSE)
        is_holding = is_short
    openmp.omp_pause_resource_all(_SOFT_PAUSE)


def _cores_taken(cores: set[int], done: threading.Event) -> Iterator[float]:
    """How many of `cores` other processes kept busy, in each stretch of time until `done`."""
    names = {f"cpu{core}" for core in cores}

    def look() -> tuple[float, float]:
        lines = map(str.split, Path("/proc/stat").read_text().splitlines())
        # The first three figures are the ticks spent in programs, in niced ones and in the kernel.
        ticks = sum(sum(map(int, line[1:4])) for line in lines if line[0] in names)
        return ticks / os.sysconf("SC_CLK_TCK") - time.process_time(), time.monotonic()

    # A sandbox may hide the file.
    with suppress(OSError):
        last = look()
        while not done.wait(_SECONDS_BETWEEN_LOOKS):
            before, last = last, look()
            yield (last[0] - before[0]) / (last[1] - before[1])


def _torchs_openmp() -> ctypes.CDLL | None:
    """GNU OpenMP from 5.0 on, if torch computes with it on several threads."""
    if sys.platform == "linux" and "torch" in sys.modules and sys.modules["torch"].get_num_threads() > 1:
        with suppress(OSError):
            openmp = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
            return openmp if hasattr(openmp, "omp_pause_resource_all") else None
    return None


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
