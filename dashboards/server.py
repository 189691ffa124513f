"""Serves a store's report, built afresh for each visit."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import urlsplit

from calibrant.dashboards.page import render_page
from calibrant.dashboards.report import build_report
from calibrant.errors import InputError
from calibrant.storage.store import Store


@contextmanager
def serving_report(store: Store, host: str, port: int) -> Iterator[str]:
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            # Another site could point its own name at this address, and read the customers' texts.
            is_local = self.headers.get("Host", "").rpartition(":")[0] in (host, "localhost")
            if urlsplit(self.path).path != "/" or not is_local:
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
            yield f"http://{host}:{port}"
        finally:
            server.shutdown()
