"""The web apps of Prefect, MLflow and the report, as uvicorn runs them for a store.

By their own settings, Prefect answers any host name, and MLflow any page on this machine.
"""

import asyncio
import base64
import gc
import os
import re
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route

from calibrant.loopback import is_local_request

# In the store's `work/`, while `ui` or `serve` runs.
MLFLOW_ADDRESS = "mlflow-address"
# Between the tries of one request, half a minute in all.
_PAUSES = (0.05, 0.1, 0.2, 0.4, 0.8, *[1.5] * 19)


def prefect() -> Any:
    # Its imports make millions of objects that all live on, and each collection would walk them again.
    gc.set_threshold(100_000)
    from prefect.server.api.server import create_app

    store = Path(os.environ["PREFECT_HOME"]).parent
    return _guarded(_with_links(_patient(create_app()), store, os.environ["PREFECT_SERVER_API_AUTH_STRING"]))


def _patient(app: Any) -> Any:
    """Tries a request again where Prefect answers 503, as its Python client does and its UI does not.

    A transaction that reads before it writes, such as the start of a deployment, is not queued by SQLite. It fails at
    once if any other is writing, and is rolled back.
    """

    async def patient(scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] != "http":
            await app(scope, receive, send)
            return
        body = await Request(scope, receive).body()
        for pause in (*_PAUSES, None):
            if await _try(app, scope, body, receive, send, is_last=pause is None):
                break
            await asyncio.sleep(pause or 0)

    return patient


async def _try(app: Any, scope: dict[str, Any], body: bytes, receive: Any, send: Any, is_last: bool) -> bool:
    """False if the answer was 503, and has been held back."""
    unread, is_busy = [{"type": "http.request", "body": body}], False

    async def receive_again() -> Any:
        return unread.pop() if unread else await receive()

    async def send_unless_busy(message: dict[str, Any]) -> None:
        nonlocal is_busy
        is_busy = is_busy or (message.get("status") == 503 and not is_last)
        if not is_busy:
            await send(message)

    try:
        await app(dict(scope), receive_again, send_unless_busy)
    except Exception:  # Starlette raises an error again once it has answered it
        if not is_busy:
            raise
    return not is_busy


def _with_links(app: Any, store: Path, password: str) -> Any:
    """Answers the links in a run's artifact: its report, for whoever has Prefect's password, and MLflow."""

    def report(request: Request) -> Response:
        given, name = request.headers.get("authorization", "").encode(), request.path_params["name"]
        if not secrets.compare_digest(given, b"Basic " + base64.b64encode(password.encode())):
            advice = "Sign in as calibrant, with what follows the colon in the store's prefect/password"
            return PlainTextResponse(advice, 401, {"WWW-Authenticate": 'Basic realm="calibrant"'})
        if not re.fullmatch(r"[\w-]+\.html", name) or not (path := store / "reports" / name).is_file():
            return PlainTextResponse("The store has no such report", 404)
        # The page quotes messages, so it gets none of the rights of Prefect's own pages.
        return FileResponse(path, headers={"Content-Security-Policy": "sandbox allow-scripts allow-downloads"})

    def mlflow(_: Request) -> Response:
        try:
            # The browser keeps the part after the #.
            return RedirectResponse((store / "work" / MLFLOW_ADDRESS).read_text())
        except FileNotFoundError:
            return PlainTextResponse("MLflow is not running; start `calibrant ui`", 404)

    ours = Starlette(routes=[Route("/reports/{name}", report), Route("/mlflow/", mlflow)])

    async def route(scope: dict[str, Any], receive: Any, send: Any) -> None:
        await (ours if scope.get("path", "").startswith(("/reports/", "/mlflow/")) else app)(scope, receive, send)

    return route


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
