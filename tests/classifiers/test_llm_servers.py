"""An LLM with real processes: a server that runs SmolLM2, and the command on a Dask cluster."""

import json
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import pytest
from distributed import LocalCluster
from helpers import (
    answers,
    command,
    easy_rows,
    record_run,
    running,
    save_bayes,
    sql,
    wait_until,
    write_csv,
    write_suite,
)
from llm_server import llm_entry, stand_in

import calibrant
from calibrant.flows.servers.services import free_port

pytestmark = pytest.mark.slow

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEY = "sk-secret0123456789wxyz"


def suite_of(folder, rows, model):
    dataset = {"name": "bot", "traffic": write_csv(folder / "traffic.csv", rows), "out_of_scope": "other"}
    settings = {"methods": ["uncalibrated"], "reference_encoder": None, "resamples": 20}
    return {"name": "bot", "datasets": [dataset], "models": [model], **settings}


def test_a_real_server_from_a_suite_to_an_answer(tmp_path):
    port, store = free_port(), tmp_path / "store"
    # Each costs the server a whole prompt. A run needs ten in scope, and the last one here has a row less.
    starts, intents = ("a", "my", "about a", "one"), ("cancel", "hotel", "refund")
    rows = [(f"{start} {intent}", intent) for start in starts for intent in intents][:11]
    inside, rows = len(rows), [*rows, ("the weather", "other")]
    serve = "serve", SMOLLM, "--host", "127.0.0.1", "--port", port, "--device", "cpu", "--dtype", "float32"
    content = suite_of(
        tmp_path, rows, llm_entry(tmp_path, f"http://127.0.0.1:{port}/v1", id=SMOLLM, max_tokens=6, timeout=300)
    )
    with running(*serve, module="transformers.cli.transformers", log=tmp_path / "serve.log") as server:
        wait_until(lambda: server.poll() is not None or answers(f"http://127.0.0.1:{port}/health"), 600, 1)
        record_run(content, store)
        bot = calibrant.load(
            calibrant.export("bot", tmp_path / "bot", method="uncalibrated", accept_at=0.5, store=store).folder
        )
        measured = [row["predicted"] for row in sql(store, "FROM predictions WHERE eval_set = 'test' ORDER BY row")]
        assert set(measured) - {"other"}, "no reply was a label"
        served = bot.predict([text for text, _ in rows[:2]])
        assert [(each.label, each.down) for each in served] == [(label, None) for label in measured[:2]]
    settings = json.loads(sql(store, "FROM checkpoints")[0]["settings"])
    assert SMOLLM in settings["server_model"] and not settings["log_probabilities"]
    (test,) = sql(store, "FROM row_sets WHERE row_set = 'test'")
    assert test["input_tokens"] > 100 * inside and inside <= test["output_tokens"] <= 6 * inside
    (down,) = bot.predict(["a hotel"])
    assert down.decision == "clarify" and "cannot be reached" in down.down
    # A new table of the same messages needs no server.
    record_run(suite_of(tmp_path, rows[:0:-1], content["models"][0]), store)


def test_a_cluster_asks_in_its_own_role_runs_a_users_kind_and_never_records_the_key(prefect_env, tmp_path):
    store, rows, env = tmp_path / "store", easy_rows(40), prefect_env | {"LLM_KEY": KEY}
    with ExitStack() as stack:
        server = stack.enter_context(stand_in())
        content = suite_of(tmp_path, rows, llm_entry(tmp_path, server.url, api_key_env="LLM_KEY"))
        content["datasets"][0]["train"] = write_csv(tmp_path / "train.csv", easy_rows(30, seed=1))
        content["models"].append(f"{save_bayes(tmp_path)}:NaiveBayes")
        suite = write_suite(tmp_path / "bot.yaml", content)
        # The scheduler is in this process, which has already imported what the steps need.
        cluster = stack.enter_context(LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0"))

        def worker(roles):
            flags = "--host", "127.0.0.1", "--no-nanny", "--no-dashboard", "--nthreads", 1, "--resources", roles
            # As on another machine, it has no copy of the user's code.
            options = {"env": env | {"XDG_STATE_HOME": str(tmp_path / "state")}, "log": tmp_path / "dask.log"}
            return stack.enter_context(running("worker", cluster.scheduler_address, *flags, module="dask", **options))

        asker, fitter = worker("LLM=1"), worker("GPU=1,CPU=1")
        wait_until(lambda: len(cluster.scheduler.workers) == 2)
        printed = command("run", suite, "--store", store, "--dask", cluster.scheduler_address, env=env)
    (fit,) = sql(store, "FROM steps WHERE stage = 'finetune'")
    assert fit["worker"].endswith(f":{fitter.pid}") and len(sql(store, "FROM summary WHERE accuracy > 0.6")) == 2
    assert Counter(server.answered) == Counter(["Hello", *(text for text, _ in rows)])
    (step,) = sql(store, "FROM steps WHERE stage = 'ask'")
    assert (step["role"], step["requests"], step["input_tokens"]) == ("LLM", 40, 4000)
    assert step["worker"].endswith(f":{asker.pid}") and list(store.glob("reports/*.html"))
    written = [*tmp_path.rglob("*"), *Path(env["PREFECT_HOME"]).rglob("*")]
    assert KEY not in "".join(printed) and not [p for p in written if p.is_file() and KEY.encode() in p.read_bytes()]
