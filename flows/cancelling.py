"""Lets the Cancel button in Prefect stop a run that no worker started."""

import time
from collections.abc import Callable
from contextlib import suppress

import httpx
from prefect import get_client
from prefect.context import FlowRunContext
from prefect.exceptions import ObjectNotFound

from calibrant.errors import RunError

_SECONDS_BETWEEN_LOOKS = 2


class CancelledError(RunError):
    """The flow run was cancelled in Prefect."""


def cancellation_check() -> Callable[[], None]:
    """For use inside a flow: a function to call often, which raises CancelledError once the run is cancelled."""
    context, looked_at = FlowRunContext.get(), -float("inf")

    def check() -> None:
        nonlocal looked_at
        if context is None or context.flow_run is None or time.monotonic() - looked_at < _SECONDS_BETWEEN_LOOKS:
            return
        looked_at = time.monotonic()
        # A busy server is no reason to abandon hours of training.
        with suppress(httpx.HTTPError, ObjectNotFound), get_client(sync_client=True) as client:
            state = client.read_flow_run(context.flow_run.id).state
            if state and (state.is_cancelling() or state.is_cancelled()):
                raise CancelledError("cancelled in Prefect; finished steps are kept, and a new run goes on from there")

    return check
