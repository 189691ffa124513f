"""A stand-in for an OpenAI-compatible server, which counts its requests and fails on demand."""

import json
import math
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from helpers import INTENTS, write_csv

from calibrant.hashing import seed_of


class StandIn(ThreadingHTTPServer):
    """It answers with the intent that a message names. `fault(body)` may give a status, a text and headers instead."""

    request_queue_size = 64

    def __init__(self, port):
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.model, self.listed, self.gives_logprobs, self.pause = "stand-in-1", "stand-in", True, 0
        self.fault = lambda body: None
        # The headers and the body of every request for a completion, and the messages that got one.
        self.requests, self.answered = [], []
        self.under_way, self.most_at_once = set(), 0

    def completion(self, body):
        text = json.loads(body["messages"][-1]["content"])["message"]
        self.answered.append(text)
        said = next((word for word in text.split() if word in INTENTS), "out_of_scope")
        doubt = (1 + seed_of(text) % 30) / 100
        top = [(said, 1 - doubt), (next(other for other in INTENTS if other != said), doubt)]
        top = [{"token": token, "logprob": math.log(chance)} for token, chance in top]
        logprobs = {"content": [top[0] | {"top_logprobs": top}]} if self.gives_logprobs and "logprobs" in body else None
        choice = {"message": {"role": "assistant", "content": said}, "logprobs": logprobs, "finish_reason": "stop"}
        return {"model": self.model, "choices": [choice], "usage": {"prompt_tokens": 100, "completion_tokens": 2}}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send(200, json.dumps({"data": [{"id": self.server.listed}]}))

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["content-length"])))
        server.requests.append((self.headers, body))
        server.under_way.add(self)
        server.most_at_once = max(server.most_at_once, len(server.under_way))
        time.sleep(server.pause)
        server.under_way.remove(self)
        self._send(*server.fault(body) or (200, json.dumps(server.completion(body))))

    def _send(self, status, text, headers=None):
        self.send_response(status)
        for name, value in ({"content-type": "application/json", "retry-after-ms": "1"} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


@contextmanager
def stand_in(port=0):
    with StandIn(port) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def llm_entry(folder, url, **keys):
    """An entry of `models` for the intents of `easy_rows`."""
    described = [(intent, f"a question about a {intent}") for intent in INTENTS]
    intents = write_csv(folder / "llm-intents.csv", described, ("label", "description"))
    return {"name": "llm", "endpoint": url, "id": "stand-in", "intents": intents, **keys}
