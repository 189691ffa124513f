"""The web apps of Prefect, MLflow and the report, as uvicorn runs them for a store.

By their own settings, Prefect answers any host name, and MLflow any page on this machine.
"""

import os
import secrets
from collections.abc import Callable
from typing import Any

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from calibrant.loopback import is_local_request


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


def report() -> Any:
    """Built afresh for each visit. Its token keeps the machine's other users from the customers' texts."""
    from calibrant.dashboards.page import render_page
    from calibrant.dashboards.report import build_report
    from calibrant.errors import InputError
    from calibrant.storage.store import Store

    store, token = Store(), os.environ["CALIBRANT_REPORT_TOKEN"]

    def page(request: Request) -> Response:
        if not secrets.compare_digest(request.query_params.get("token", "").encode(), token.encode()):
            return PlainTextResponse("Open the whole address that calibrant printed", 403)
        try:
            return HTMLResponse(render_page(build_report(store)))
        except InputError as error:
            return PlainTextResponse(str(error))

    return _guarded(Starlette(routes=[Route("/", page), Route("/health", lambda _: Response())]))


def _guarded(app: Any, is_closed: Callable[[str], bool] = lambda _: False) -> Any:
    """Refuses other sites' pages, and other host names, which a site can point at this address."""

    async def guard(scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan" or (is_local_request(dict(scope["headers"])) and not is_closed(scope["path"])):
            await app(scope, receive, send)
        else:
            await PlainTextResponse("Forbidden", 403)(scope, receive, send)

    return guard
