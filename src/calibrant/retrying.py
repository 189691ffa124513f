"""Retries for downloads."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_PAUSES = (1.0, 3.0)


def with_retries(download: Callable[[], T]) -> T:
    for pause in _PAUSES:
        try:
            return download()
        except Exception as error:
            if not _may_pass(error):
                raise
        time.sleep(pause)
    return download()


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
