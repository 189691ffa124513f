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
    cancellations: list[CancelledError] = []

    def work_and_keep() -> State[Any]:
        try:
            results.append(work())
        except CancelledError as error:
            cancellations.append(error)
            return Cancelled(message="Cancelled in Prefect")
        return final_state(results[0])

    token = _WORK.set(work_and_keep)
    try:
        state = _inline.with_options(name=flow_name)(run_name, str(store.root), return_state=True)
        if cancellations:
            raise cancellations[0]
        if not results:
            state.result()
    except (httpx.HTTPError, PrefectException) as error:
        raise RunError(f"Prefect ended the run ({one_line(error)}); finished steps are kept, so run again") from error
    except OSError as error:
        raise RunError(describe_failure(error)) from error
    finally:
        _WORK.reset(token)
    return results[0]


# Prefect reads braces in a run's name as a template.
@flow(flow_run_name="{name}", persist_result=False)
def _inline(name: str, store: str) -> Any:
    return _do_work()


def _do_work() -> State[Any]:
    return _WORK.get()()
