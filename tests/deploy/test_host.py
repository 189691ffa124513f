import json
import os
import re
import shutil
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict
from http.client import HTTPResponse

import httpx
import pytest
import uvicorn
from helpers import ROOT, finish, record_run, running, wait_until
from prometheus_client.parser import text_string_to_metric_families
from travel import CORPUS, table_suite, vendor_rows

import calibrant
from calibrant.deploy.runtime import server
from calibrant.deploy.runtime.messages import LONGEST_TEXT, MOST_MESSAGES
from calibrant.errors import InputError


@contextmanager
def hosted(bot, key=None):
    """A client of the real server, which runs in a thread."""
    running_server = uvicorn.Server(uvicorn.Config(server.create_app(bot, key), log_config=None, ws="none"))
    with server.listen("127.0.0.1", 0, key) as listener, ThreadPoolExecutor(1) as pool:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        pool.submit(running_server.run, [listener])
        try:
            with httpx.Client(base_url=address, timeout=60, trust_env=False) as client:
                yield client
        finally:
            running_server.should_exit = True


def post(client, *messages, **options):
    return client.post("/v1/predict", content=json.dumps({"messages": messages}), **options)


def logged(bot):
    return list(map(json.loads, bot.log.path.read_text().splitlines()))


def metrics_of(client):
    samples = (
        each for family in text_string_to_metric_families(client.get("/metrics").text) for each in family.samples
    )
    return {(each.name.removeprefix("calibrant_"), *each.labels.values()): each.value for each in samples}


def begin_request(port, length):
    connection = socket.create_connection(("127.0.0.1", port), 60)
    head = f"POST /v1/predict HTTP/1.1\r\nHost: localhost\r\nExpect: 100-continue\r\nContent-Length: {length}\r\n\r\n"
    connection.sendall(head.encode())
    return connection


def test_answers_are_the_predictors_and_a_bad_message_spoils_no_other(released_bot, tmp_path):
    bot, nested = calibrant.load(released_bot, log=tmp_path), json.loads("[" * 500 + "]" * 500)
    good = [{"id": "m1", "text": "my bag", "user": "u7"}, {"text": "cut \ud83d", "deep": nested}, {"id": 3, "text": ""}]
    bad = [{"id": "a"}, {"id": "b", "text": 5}, {"id": "c", "text": "secret " * LONGEST_TEXT}, "secret"]
    bad += [{"id": ["d"], "text": "hi"}, {"id": "e", "text": "hi", "text_pair": "there"}]
    with hosted(bot) as client:
        response, figures = post(client, good[0], *bad, *good[1:]), metrics_of(client)
        assert post(client).json() == {"export": bot.id, "answers": []}
        schemas = client.get("/openapi.json").json()["components"]["schemas"]
    first, *refused, second, third = response.json()["answers"]
    expected = calibrant.load(released_bot).predict([each["text"] for each in good])
    for answer, prediction in zip((first, second, third), expected, strict=True):
        rounded = {name: pytest.approx(getattr(prediction, name)) for name in ("confidence", "in_scope", "distance")}
        assert answer == json.loads(json.dumps(asdict(prediction))) | rounded | {"id": answer["id"]}
    assert [each["id"] for each in refused] == ["a", "b", "c", None, None, "e"] and "secret" not in response.text
    assert all(each.keys() == {"id", "error"} for each in refused) and "single texts" in refused[-1]["error"]
    assert [line["id"] for line in logged(bot)] == ["m1", second["id"], "3"] and logged(bot)[0]["user"] == "u7"
    assert schemas["Answer"]["properties"].keys() == first.keys()
    assert sum(figures["answers_total", each] for each in ("accept", "clarify", "reject")) == 3
    assert (figures["errors_total", "message"], figures["requests_total", "200"]) == (len(bad), 1)
    assert (figures["export_info", bot.id], figures["unlogged_total",]) == (1, 0)


def test_a_vendors_export_takes_the_vendors_answers(vendor_bot, tmp_path):
    bot, message = calibrant.load(vendor_bot[0], log=tmp_path), {"text": "a room", "predicted": "book_hotel"}
    others = message | {"predicted": None}, message | {"score": 93}, message, {"text": "a room", "score": 0.9}
    with hosted(bot) as client:
        answered, refusal, *errors = post(client, message | {"score": 0.9}, *others).json()["answers"]
    (expected,) = calibrant.load(vendor_bot[0]).predict(["a room"], predicted=["book_hotel"], scores=[0.9])
    assert (answered["confidence"], refusal["confidence"]) == (expected.confidence, 0)
    for error, words in zip(errors, ("far outside", "give a number", "send its predicted and score"), strict=True):
        assert words in error["error"]
    assert [(line["predicted"], line["score"]) for line in logged(bot)] == [("book_hotel", 0.9), ("", None)]


def test_a_vendors_probabilities_come_by_label(tmp_path):
    names = CORPUS.label_names
    rows = [
        (text, label, *(score if name == said else (1 - score) / (len(names) - 1) for name in names))
        for text, label, said, score in vendor_rows()
        if said in names
    ]
    suite = table_suite(tmp_path, rows, None, ("text", "label", *(f"prob_{name}" for name in names)))
    record_run(suite | {"methods": ["platt"]}, tmp_path / "store")
    calibrant.export("bot", tmp_path / "bot", store=tmp_path / "store", method="platt")
    bot, chances = calibrant.load(tmp_path / "bot", log=tmp_path), dict(zip(names, rows[0][2:], strict=True))
    with hosted(bot) as client:
        answer, error = post(client, {"text": "hi", "probabilities": chances}, {"text": "hi"}).json()["answers"]
    (expected,) = bot.predict(["hi"], probabilities=[[chances[name] for name in bot.label_names[:-1]]])
    assert answer["confidence"] == expected.confidence and "send its probabilities" in error["error"]
    assert [line["probabilities"] for line in logged(bot)] == [chances] * 2


def test_what_is_past_a_limit_or_no_request_is_refused_whole(released_bot, tmp_path):
    bot = calibrant.load(released_bot, log=tmp_path)
    with hosted(bot) as client:
        for body in (b"", b"{", b"\xff", b'["hi"]', b'{"messages": "hi"}', b"[" * 10**5):
            response = client.post("/v1/predict", content=body)
            assert response.status_code == 400 and '{"messages": [' in response.json()["detail"]
        assert post(client, *[{"text": "hi"}] * (MOST_MESSAGES + 1)).status_code == 413
        assert client.post("/v1/predict", content=iter([b" " * server.LARGEST_BODY, b"{}"])).status_code == 413
        with begin_request(client.base_url.port, server.LARGEST_BODY + 1) as connection:
            assert connection.recv(1024).startswith(b"HTTP/1.1 413")
    assert not logged(bot)


def test_requests_that_wait_share_a_batch_and_too_many_are_turned_away(released_bot, monkeypatch):
    bot, busy, go, sizes = calibrant.load(released_bot), threading.Event(), threading.Event(), []
    predict = bot.predict

    def slowly(texts, **given):
        sizes.append(len(texts))
        busy.set()
        go.wait(60)
        return predict(texts, **given)

    monkeypatch.setattr(bot, "predict", slowly)
    monkeypatch.setattr(server, "MOST_WAITING", 3)
    texts = ["my bag is lost", "book a hotel", "cancel my flight", "what is the time"]
    with hosted(bot) as client, ThreadPoolExecutor(4) as pool:
        asked = [pool.submit(post, client, {"text": texts[0]})]
        busy.wait(60)
        asked += [pool.submit(post, client, {"text": text}) for text in texts[1:]]
        wait_until(lambda: metrics_of(client)["waiting_messages",] == 3, pause=0.02)
        turned_away = post(client, {"text": "one more"})
        go.set()
        confidences = [each.result().json()["answers"][0]["confidence"] for each in asked]
    assert (turned_away.status_code, turned_away.headers["retry-after"], sizes) == (503, "1", [1, 3])
    assert confidences == pytest.approx([each.confidence for each in predict(texts)])


def test_a_fault_of_the_server_quotes_no_text_and_a_broken_log_fails_no_answer(released_bot, tmp_path, caplog):
    bot = calibrant.load(released_bot, log=tmp_path / "logs")
    outputs = bot.answerer.outputs

    def failing(examples, given):
        if ("sec" + "ret",) in examples:
            raise KeyError(examples)
        return outputs(examples, given)

    bot.answerer.outputs = failing
    with hosted(bot) as client:
        assert client.get("/health").json()["status"] == "ok"
        shutil.rmtree(tmp_path / "logs")
        (tmp_path / "logs").touch()
        mixed, alone = post(client, {"text": "secret"}, {"text": "hi"}), post(client, {"text": "secret"})
        health, figures = client.get("/health").json(), metrics_of(client)
    assert ["error" in each for each in mixed.json()["answers"]] == [True, False]
    assert (mixed.status_code, alone.status_code) == (200, 500)
    assert "KeyError" in caplog.text and "secret" not in mixed.text + caplog.text
    assert (health["status"], health["unlogged"], health["export"]) == ("degraded", 1, bot.id)
    assert (figures["unlogged_total",], figures["errors_total", "server"]) == (1, 2)


def test_with_a_key_only_health_is_open_and_without_one_only_this_machine_gets_in(released_bot):
    bot, message = calibrant.load(released_bot), {"text": "hi"}
    with hosted(bot, "the-key") as client:
        for given, status in ((None, 401), ("Bearer the", 401), ("the-key", 401), ("bearer the-key", 200)):
            headers = {"Host": "bot.example"} | ({"Authorization": given} if given else {})
            assert post(client, message, headers=headers).status_code == status
        assert [client.get(path).status_code for path in ("/health", "/metrics", "/openapi.json")] == [200, 401, 401]
    with hosted(bot) as client:
        for headers in ({"Host": "bot.example"}, {"Host": "127.0.0.1.example"}, {"Origin": "https://site.example"}):
            assert server.KEY_VARIABLE in post(client, message, headers=headers).json()["detail"]
        assert all(post(client, message, headers={"Host": name}).is_success for name in ("localhost:1", "[::1]:1"))


def test_what_cannot_be_served_gets_one_line(cli, released_bot, tmp_path, monkeypatch):
    monkeypatch.setenv(server.KEY_VARIABLE, " ")
    with monkeypatch.context() as patched:
        patched.setattr(socket, "create_server", None)
        for address in ("0.0.0.0", "::", "", "bot.example"):
            assert server.KEY_VARIABLE in cli("host", released_bot, "--host", address, expect=2)
    assert "no port 70000" in cli("host", released_bot, "--port", 70000, expect=2)
    with server.listen("127.0.0.1", 0, None) as taken:
        assert "already in use" in cli("host", released_bot, "--port", taken.getsockname()[1], expect=2)
    assert "calibrant.json" in cli("host", tmp_path, "--port", 0, expect=2)
    bare = shutil.copytree(released_bot, tmp_path / "bare", ignore=shutil.ignore_patterns("model"))
    with pytest.raises(InputError, match="holds no model"):
        calibrant.host(bare, port=0)


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_it_serves_its_export_for_life_and_finishes_a_request_that_it_has_begun(stop, released_bot, tmp_path):
    folder, body = shutil.copytree(released_bot, tmp_path / "bot"), b'{"messages": [{"id": "m1", "text": "my bag"}]}'
    with running("host", folder, "--port", 0, "--log", tmp_path, "--no-texts") as process:
        export, port = re.search(r"export (\w+) at http://127.0.0.1:(\d+)", process.stderr.readline()).groups()
        shutil.rmtree(folder)
        with begin_request(int(port), len(body)) as connection:
            assert connection.recv(1024).startswith(b"HTTP/1.1 100")
            os.kill(process.pid, stop)
            wait_until(lambda: not is_listening(int(port)))
            connection.sendall(body)
            (response := HTTPResponse(connection)).begin()
            assert json.load(response)["answers"][0]["export"] == export
        assert finish(process) == ("", "Stopped\n")
    line = json.loads((tmp_path / "decisions.jsonl").read_text())
    assert line["id"] == "m1" and "text" not in line


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.slow
def test_stopped_under_load_it_has_logged_just_what_it_sent(released_bot, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks.hosting import stopped_under_load

    stopped_under_load(released_bot, ["my bag", "a flight"], tmp_path, 3)
    assert len((tmp_path / "stopped.jsonl").read_text().splitlines()) >= 3 * 8
