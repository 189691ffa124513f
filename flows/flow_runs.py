"""What both flows need of a Prefect flow run: starting one in this process, noticing a cancel, and ending it."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

import httpx
from prefect import State, flow, get_client, runtime
from prefect.exceptions import CancelledRun, FailedRun, ObjectNotFound, PrefectException
from prefect.states import Cancelled, Failed

from calibrant._environment import keep_libraries_quiet
from calibrant.errors import (
    CancelledError,
    InputError,
    RunError,
    UnavailableError,
    describe_failure,
    one_line,
    without_secrets,
)
from calibrant.storage.store import Store
from calibrant.tasks.prefect_tasks import failed_state

T = TypeVar("T")

# Dask workers are sent the flow with its parameters and all that its body names, so it may only name functions.
_WORK: ContextVar[Callable[[], State[Any]]] = ContextVar("work")


class _ParameterError(InputError):
    """It is about a flow's parameters or its suite, and quotes no message, so Prefect may show it."""


@contextmanager
def about_parameters() -> Iterator[None]:
    """For a block that reads none of the user's messages."""
    try:
        yield
    except InputError as error:
        raise _ParameterError(str(error)) from error


def raise_if_cancelled() -> None:
    """Lets the Cancel button in Prefect stop a run that no worker started. Call it inside the flow."""
    # A busy server is no reason to abandon hours of training.
    with suppress(httpx.HTTPError, ObjectNotFound), get_client(sync_client=True) as client:
        state = client.read_flow_run(runtime.flow_run.id).state
        if state and (state.is_cancelling() or state.is_cancelled()):
            raise CancelledError("cancelled in Prefect; finished steps are kept, and a new run goes on from there")


def worker_path(parameter: str, given: str) -> Path:
    """A path that a deployed flow was given."""
    if not (path := Path(given.strip()).expanduser()).is_absolute():
        raise _ParameterError(f"a worker runs in a temporary folder; give the parameter {parameter} an absolute path")
    return path.resolve()


def worker_store(given: str | None) -> Store:
    """The store of a deployed flow, which is made if need be."""
    keep_libraries_quiet()
    logging.getLogger("prefect.flow_runs").addFilter(_is_no_ordinary_ending)
    root = given or os.environ.get("CALIBRANT_STORE") or "."
    return Store(worker_path("`store`, or the worker's CALIBRANT_STORE,", root)).create()


def _is_no_ordinary_ending(record: logging.LogRecord) -> bool:
    """A worker raises any state that a flow returns but Completed, and logs that as an unexpected exception."""
    return not (record.exc_info and isinstance(record.exc_info[1], FailedRun | CancelledRun))


def run_as_flow(
    flow_name: str, run_name: str, store: Store, work: Callable[[], T], final_state: Callable[[T], State[Any]]
) -> T:
    """Calls `work` as a run of the flow `flow_name`, which ends in the state that `final_state` gives its result.

    Call it inside `prefect_session`, after the server's `wait`.
    """
    results: list[T] = []
    errors: list[Exception] = []

    def work_and_keep() -> State[Any]:
        try:
            results.append(work())
        except Exception as error:  # Prefect would log whatever is raised
            errors.append(error)
            return state_after(error, store)
        return final_state(results[0])

    token = _WORK.set(work_and_keep)
    try:
        state = _inline.with_options(name=flow_name)(run_name, str(store.root), return_state=True)
        if errors:
            raise errors[0]
        if not results:
            state.result()
    except (httpx.HTTPError, PrefectException) as error:
        raise RunError(f"Prefect ended the run ({one_line(error)}); finished steps are kept, so run again") from error
    except OSError as error:
        raise RunError(describe_failure(error)) from error
    finally:
        _WORK.reset(token)
    return results[0]


def state_after(error: Exception, store: Store) -> State[Any]:
    """How a flow run that `error` ended shows in Prefect."""
    if isinstance(error, CancelledError):
        return Cancelled(message="Cancelled in Prefect")
    if isinstance(error, _ParameterError | UnavailableError):
        return Failed(name="Refused", message=without_secrets(str(error)))
    return failed_state(error, store)


# Prefect reads braces in a run's name as a template.
@flow(flow_run_name="{name}", persist_result=False)
def _inline(name: str, store: str) -> Any:
    return _do_work()


def _do_work() -> State[Any]:
    return _WORK.get()()
