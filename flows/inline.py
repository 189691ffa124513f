"""Work of this process as a Prefect flow run, with its result and its errors handed back as they are."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

import httpx
from prefect import flow
from prefect.client.schemas.objects import State
from prefect.exceptions import PrefectException
from prefect.states import Cancelled

from calibrant.errors import RunError, describe_failure, one_line
from calibrant.flows.cancelling import CancelledError
from calibrant.storage.store import Store
from calibrant.tasks.prefect_tasks import failed_state

T = TypeVar("T")

# Dask workers are sent the flow with its parameters and all that its body names, so it may only name functions.
_WORK: ContextVar[Callable[[], State[Any]]] = ContextVar("work")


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
    return failed_state(error, store)


# Prefect reads braces in a run's name as a template.
@flow(flow_run_name="{name}", persist_result=False)
def _inline(name: str, store: str) -> Any:
    return _do_work()


def _do_work() -> State[Any]:
    return _WORK.get()()
