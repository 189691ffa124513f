"""Retries for downloads."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def with_retries(download: Callable[[], T]) -> T:
    """Three attempts, with pauses of 1 and 3 seconds."""
    from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_exponential

    pauses = wait_exponential(exp_base=3)
    return Retrying(retry=retry_if_exception(_may_pass), stop=stop_after_attempt(3), wait=pauses, reraise=True)(
        download
    )


def _may_pass(error: BaseException | None) -> bool:
    """A dropped connection or a busy server may pass; a refusal will not."""
    while error is not None:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status is not None:
            return bool(status == 429 or status >= 500)
        # By name, because the Hub's libraries use more than one HTTP client.
        transport = any(kind.__name__ == "TransportError" for kind in type(error).__mro__)
        if transport or isinstance(error, ConnectionError | TimeoutError):
            return True
        error = error.__cause__ or error.__context__
    return False
