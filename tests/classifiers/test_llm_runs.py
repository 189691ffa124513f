"""An LLM in a suite: what is paid for, what is kept, and what its export does when the server changes."""

import asyncio
import json
import pickle
import shutil
from collections import Counter
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import easy_rows, plan_of, record_run, run_steps, sql, write_csv, write_suite
from llm_server import llm_entry, stand_in

import calibrant
from calibrant.deploy.runtime.messages import Batcher, checked
from calibrant.errors import InputError, RunError
from calibrant.flows.monitor_pass import MonitorOptions, run_pass
from calibrant.flows.run.scheduling import _outcome
from calibrant.monitoring.windows import MonitoredExport
from calibrant.storage import housekeeping
from calibrant.storage.merge.merging import merge_stores
from calibrant.storage.runs.live import LiveRun
from calibrant.storage.store import Store
from calibrant.tasks.prefect_tasks import run_step
from calibrant.tasks.step import StepContext

KEY = "sk-secret0123456789wxyz"
ROWS = easy_rows(40) + easy_rows(40)[:10]
TEXTS = {text for text, _ in ROWS}


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("LLM_KEY", KEY)
    with stand_in() as running:
        yield running


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store").create()


@pytest.fixture
def suite(server, tmp_path):
    def content(rows=ROWS, url=server.url, keys=None, **settings):
        dataset = {"name": "bot", "traffic": write_csv(tmp_path / "traffic.csv", rows), "out_of_scope": "other"}
        models = [llm_entry(tmp_path, url, **{"api_key_env": "LLM_KEY"} | (keys or {}))]
        usual = {"methods": ["uncalibrated"], "reference_encoder": None, "resamples": 20}
        return {"name": "bot", "datasets": [dataset], "models": models} | usual | settings

    return content


def ask(content, store):
    """Only the steps up to the LLM's."""
    for step in plan_of(content, artifacts=store.artifacts).missing(store.artifacts):
        if step.stage in ("prepare", "corrupt", "ask"):
            step.run(StepContext(store))


def requests_of(content, store):
    (requests,) = plan_of(content, artifacts=store.artifacts).requests(store.artifacts)
    return requests.known, requests.to_make


def test_nothing_is_asked_twice(server, suite, store):
    assert requests_of(suite(), store) == (len(TEXTS), 0)
    run_steps(suite(), store)
    assert Counter(server.answered) == Counter(["Hello", *TEXTS])
    assert not run_steps(suite(), store)
    run_steps(suite(methods=["platt"]), store)
    shutil.rmtree(store.root / "artifacts")
    # It is longer, begins with another label, and spells one otherwise.
    grown = suite([("a new refund", "Refund"), *ROWS[::-1]], noise={"keyboard": [3]})
    assert requests_of(grown, store)[0] == 1
    at_most = sum(requests_of(grown, store))
    ask(grown, store)
    assert len(TEXTS) + 2 < len(server.requests) <= len(TEXTS) + 1 + at_most
    assert max(Counter(server.answered).values()) == 1 and requests_of(grown, store) == (0, 0)


def test_plan_counts_the_requests_and_pays_for_none(server, suite, tmp_path, cli):
    err = cli("plan", write_suite(tmp_path / "bot.yaml", suite()), "--store", tmp_path / "none")[1]
    assert f"{len(TEXTS)} request(s) to stand-in at {server.url}. One more" in err
    assert not server.requests and not (tmp_path / "none").exists()


def test_spent_credit_and_a_cut_line_lose_no_whole_reply(server, suite, store):
    server.fault = lambda body: len(server.answered) > 15 and (429, f"insufficient_quota of {KEY}")
    with pytest.raises(RunError, match="credit is spent") as caught:
        ask(suite(), store)
    left = len(TEXTS) + 1 - len(server.answered)
    assert f"only the other {left}" in str(caught.value) and requests_of(suite(), store) == (left, 0)
    (file,) = store.root.glob("replies/*.jsonl")
    file.write_bytes(file.read_bytes() + b'["half of a line')
    server.fault = lambda body: None
    ask(suite(), store)
    assert Counter(server.answered) == Counter(["Hello", *TEXTS]) and not housekeeping.verify(store)


def test_a_step_that_fails_still_says_what_it_paid(server, suite, store):
    prepare, step, *_ = plan_of(suite(keys={"concurrency": 1}), artifacts=store.artifacts).missing(store.artifacts)
    prepare.run(StepContext(store))
    server.fault = lambda body: len(server.answered) > 15 and (402, "")
    with LiveRun(store, "run").held():
        state = run_step(step, str(store.root), "run")
    # As it comes back from a worker.
    (done := Future()).set_exception(pickle.loads(pickle.dumps(state.data)))
    future, runner = SimpleNamespace(wrapped_future=done, result=done.result), SimpleNamespace(lost=lambda role: None)
    outcome = _outcome(step, future, runner)
    assert outcome.status == "failed" and "credit is spent" in outcome.error
    assert outcome.where == {"requests": 15, "input_tokens": 1500, "output_tokens": 30}


def test_a_reply_is_on_the_disk_before_the_next_request_is_answered(server, suite, store):
    stored = []
    server.fault = lambda body: stored.append(
        sum(path.read_text().count("\n") for path in store.root.glob("replies/*.jsonl"))
    )
    ask(suite(keys={"concurrency": 1}), store)
    assert stored == list(range(len(TEXTS) + 1))


def test_stored_replies_need_no_server_and_no_key_and_follow_their_model(suite, store, monkeypatch):
    with stand_in() as first:
        ask(suite(url=first.url), store)
        monkeypatch.delenv("LLM_KEY")
        shutil.rmtree(store.root / "artifacts")
        first.fault = lambda body: (500, "")
        ask(suite(url=first.url), store)
    with stand_in() as moved:
        with pytest.raises(InputError, match="LLM_KEY is not set"):
            ask(suite(url=moved.url), store)
        ask(suite(url=moved.url, keys={"api_key_env": None}), store)
        assert moved.answered == ["Hello"]


def test_two_models_replies_are_never_mixed(server, suite, store):
    ask(suite(), store)
    server.model, grown = "stand-in-2", suite([*ROWS, ("a new refund", "refund")])
    with pytest.raises(RunError, match="reports the model 'stand-in-2', not 'stand-in-1'"):
        ask(grown, store)
    assert requests_of(grown, store) == (len(TEXTS), 0)
    # A server that lists other models is greeted again.
    server.model, server.listed = "stand-in-1", "another"
    assert requests_of(grown, store) == (1, 0)


def test_two_servers_may_not_report_one_model(suite, store, tmp_path):
    with stand_in() as other, pytest.raises(InputError, match="two endpoints report the model"):
        content = suite()
        ask(content | {"models": [*content["models"], llm_entry(tmp_path, other.url, name="other")]}, store)


@pytest.mark.slow
def test_replies_outlast_clean_go_with_a_merge_and_are_verified(server, suite, store, tmp_path):
    ask(suite(), store)
    mine = Store(tmp_path / "mine").create()
    for _ in range(2):
        merge_stores(mine, store)
    housekeeping.clean(mine, dry_run=False)
    (file,) = mine.root.glob("replies/*.jsonl")
    assert requests_of(suite(), mine) == (0, 0) and file.read_text().count("\n") == len(TEXTS) + 1
    file.write_text(file.read_text().replace('"content":"hotel"', '"content":"cancel"', 1))
    assert [each.path for each in housekeeping.verify(mine)] == [f"replies/{file.name}"]
    assert requests_of(suite(), mine) == (1, 0)
    ask(suite(), mine)
    assert not housekeeping.verify(mine)


@pytest.mark.parametrize(
    "keys",
    [
        {"endpoint": f"http://me:{KEY}@127.0.0.1/v1"},
        {"endpoint": f"http://127.0.0.1/v1?key={KEY}"},
        {"endpoint": KEY},
        {"api_key_env": KEY},
    ],
)
def test_a_key_in_the_suite_is_refused_and_not_quoted(keys, suite):
    with pytest.raises(InputError, match=next(iter(keys))) as caught:
        plan_of(suite(keys=keys))
    assert KEY not in str(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize("gives_logprobs", [True, False])
def test_an_export_answers_only_with_the_certified_model(gives_logprobs, server, suite, store, tmp_path):
    server.gives_logprobs = gives_logprobs
    rows = easy_rows(260)
    record_run(
        suite(rows, methods=["uncalibrated", "ts", "platt", "dac_plus"], max_error=0.2, max_reject=0.1), store.root
    )
    (test,) = sql(store.root, "FROM row_sets WHERE row_set = 'test'")
    assert (test["input_tokens"], test["output_tokens"]) == (100 * test["n"], 2 * test["n"]) and test["request_seconds"]
    export = calibrant.export("bot", tmp_path / "bot", store=store.root)
    (holds_for,) = (note for note in export.notes if "'stand-in-1'" in note and "prompt" in note)
    assert ("without log" not in holds_for) == gives_logprobs
    assert len(server.requests) == len(set(rows)) + 1
    bot, texts = calibrant.load(export.folder, log=tmp_path / "logs"), ["my refund", "the weather", "my refund"]
    said = bot.predict(texts)
    assert [(each.label, each.decision) for each in said[:2]] == [("refund", "accept"), ("other", "reject")]
    assert said[0] == said[2] and server.answered.count("my refund") == 1

    def causes():
        said = bot.predict(texts)
        assert {(each.decision, each.certified) for each in said} == {("clarify", False)}
        return " ".join(each.down for each in said)

    server.gives_logprobs = not gives_logprobs
    assert "stopped giving log-probabilities" in causes() if gives_logprobs else bot.predict(texts) == said
    server.gives_logprobs, server.model = gives_logprobs, "stand-in-2"
    assert "reports the model 'stand-in-2'" in causes()
    server.fault = lambda body: (401, KEY)
    assert "refuses the key in LLM_KEY" in causes()
    assert "stand-in-1" in json.dumps(json.loads((export.folder / "calibrant.json").read_text())["answerer"])
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


@pytest.fixture
def bot(suite, store, tmp_path):
    record_run(suite(easy_rows(260), methods=["platt"], max_error=0.2), store.root)
    return calibrant.export("bot", tmp_path / "bot", method="platt", store=store.root).folder


def test_certify_pays_only_for_what_the_export_has_not_answered(server, bot, tmp_path):
    texts, logs = [text for text, _ in easy_rows(200, seed=1)], tmp_path / "logs"
    served = calibrant.load(bot, log=logs)
    served.predict(texts)
    server.answered.clear()
    assert calibrant.certify(bot, logs, rows=100).messages == 100 and not server.answered
    # Another export's answers are not this one's, and a message that found the server down has none.
    lines = served.log.path.read_text()
    served.log.path.write_text(lines.replace(served.id, "another", 1))
    server.fault = lambda body: (401, "")
    served.predict(["a new refund"] * 3)
    # It is a job, so it outlasts a rate limit.
    limited = [(429, "")] * 8
    server.fault = lambda body: limited and limited.pop()
    calibrant.certify(bot, logs, rows=1000)
    assert sorted(server.answered) == sorted([texts[0], "a new refund"])


def test_check_pays_for_no_reply_that_the_store_has(server, suite, bot, store, monkeypatch):
    record_run(suite(easy_rows(260, seed=2), methods=["platt"]), store.root)
    server.requests.clear()
    monkeypatch.delenv("LLM_KEY")
    for old in (bot, "bot~1"):
        found = calibrant.check(old, "bot", method="platt", store=store.root)
        assert found["paired"].all() and found["verdict"][0] == "tie" and not server.requests


@pytest.mark.parametrize("no_texts", [False, True])
def test_the_monitor_pays_only_for_the_new_rows_of_a_table(no_texts, server, bot, store, tmp_path, monkeypatch):
    monkeypatch.setattr("calibrant.storage.results.monitor_results.mirror_windows", lambda _: None)
    monkeypatch.setattr("calibrant.flows.monitor_pass.refresh_database", lambda _: True)
    server.answered.clear()
    for count in (5, 8):
        table = write_csv(tmp_path / "messages.csv", [(f"refund number {at}",) for at in range(count)], ("text",))
        run_pass(MonitoredExport(bot), MonitorOptions(Path(table), no_texts=no_texts), store)
    # Without texts, it keeps no replies either.
    assert len(server.answered) == (13 if no_texts else 8)


def test_served_requests_never_add_up_to_a_job_that_waits_out_a_rate_limit(server, bot):
    batcher = Batcher(calibrant.load(bot))
    server.fault, messages = lambda body: (429, ""), [checked({"text": "a hotel"})] * 200
    server.requests.clear()

    async def both():
        return await asyncio.gather(batcher.answer(messages), batcher.answer(messages))

    assert all("limiting requests" in answers[0].down for answers in asyncio.run(both()))
    assert len(server.requests) == 2 * 3
