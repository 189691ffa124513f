"""Serves a store's report, built afresh for each visit."""

import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qs, urlsplit

from calibrant.dashboards.page import render_page
from calibrant.dashboards.report import build_report
from calibrant.errors import InputError
from calibrant.storage.store import Store


@contextmanager
def serving_report(store: Store, host: str, port: int) -> Iterator[str]:
    """Yields its address, whose token keeps the machine's other users from the customers' texts."""
    token = secrets.token_hex(24)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            address, asked = urlsplit(self.path), self.headers.get("Host", "")
            # Another site could point its own name at this address.
            is_local = asked.partition(":")[0] in (host, "localhost")
            is_own_page = self.headers.get("Origin") in (None, f"http://{asked}")
            given = parse_qs(address.query).get("token", [""])[0]
            if not (is_local and is_own_page and secrets.compare_digest(given.encode(), token.encode())):
                self.send_error(HTTPStatus.FORBIDDEN, explain="Open the whole address that calibrant printed")
                return
            if address.path != "/":
                self.send_error(HTTPStatus.NOT_FOUND)
                return
            try:
                kind, body = "text/html", render_page(build_report(store))
            except InputError as error:
                kind, body = "text/plain", str(error)
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", f"{kind}; charset=utf-8")
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_: Any) -> None:
            pass

    with ThreadingHTTPServer((host, port), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://{host}:{port}/?token={token}"
        finally:
            server.shutdown()
