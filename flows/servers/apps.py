"""Prefect's and MLflow's web apps, as uvicorn runs them for a store.

By their own settings, Prefect answers any host name, and MLflow any page on this machine.
"""

import os
from collections.abc import Callable
from typing import Any


def prefect() -> Any:
    from prefect.server.api.server import create_app

    return _guarded(create_app(final=True))


def mlflow() -> Any:
    from mlflow.server.constants import ARTIFACT_ROOT_ENV_VAR, BACKEND_STORE_URI_ENV_VAR

    os.environ[BACKEND_STORE_URI_ENV_VAR] = os.environ["CALIBRANT_MLFLOW_URI"]
    os.environ[ARTIFACT_ROOT_ENV_VAR] = "mlartifacts"
    from mlflow.server.fastapi_app import app

    # It has no password, and a run's artifacts can be any folder that we can read, such as the store.
    return _guarded(app, is_closed=lambda path: "artifact" in path and not path.endswith("/artifacts/list"))


def _guarded(app: Any, is_closed: Callable[[str], bool] = lambda _: False) -> Any:
    """Refuses other sites' pages, and other host names, which a site can point at this address."""

    async def guard(scope: dict[str, Any], receive: Any, send: Any) -> None:
        headers = dict(scope.get("headers", ()))
        host = headers.get(b"host", b"")
        is_local = host.partition(b":")[0] in (b"127.0.0.1", b"localhost")
        is_own_page = headers.get(b"origin") in (None, b"http://" + host)
        if scope["type"] == "lifespan" or (is_local and is_own_page and not is_closed(scope["path"])):
            await app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await send({"type": "http.response.start", "status": 403})
            await send({"type": "http.response.body", "body": b"Forbidden"})

    return guard
