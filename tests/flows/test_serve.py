"""A suite of one's own on a schedule, against the real servers."""

import shutil
import signal
from contextlib import contextmanager

import httpx
import pytest
from helpers import command, finish, own_suite, processes_in, running, sql, wait_until, write_suite
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

pytestmark = pytest.mark.slow


@contextmanager
def serving(store, *arguments):
    with running("serve", *arguments, "--store", store, env={"HF_HUB_OFFLINE": "1"}) as process:
        lines = [process.stdout.readline().strip() for _ in range(4)]
        assert all(lines), process.communicate()
        urls = dict(line.split(": ", 1) for line in lines)
        auth = tuple((store / "prefect/password").read_text().split(":"))
        with httpx.Client(base_url=f"{urls['Prefect']}/api", auth=auth, timeout=60) as api:
            yield process, urls, api


def sign_in(page, url, store):
    page.goto(url)
    page.locator("input[type=password]").fill((store / "prefect/password").read_text())
    page.keyboard.press("Enter")
    page.locator("input[type=password]").wait_for(state="detached")


def deployments(api):
    return {each["name"]: each for each in api.post("/deployments/filter").json()}


def scheduled_runs(api, *states):
    wanted = {"flow_runs": {"deployment_id": {"is_null_": False}, "state": {"name": {"any_": states}}}}
    return api.post("/flow_runs/filter", json=wanted).json()


def test_the_servers_answer_their_own_pages_and_runs_need_the_password(finished, browser, tmp_path):
    store = shutil.copytree(finished.store, tmp_path / "store")
    (run,) = sql(store, "FROM runs")
    with serving(store, finished.suite) as (_, urls, api):
        prefect, mlflow = urls["Prefect"], urls["MLflow"].partition("/#")[0]
        others = [{"Host": "other.test"}, *({"Origin": each} for each in ("http://other.test", "http://127.0.0.1:1"))]
        for url in (prefect, f"{prefect}/api/health", mlflow, f"{mlflow}/health", urls["Report"]):
            assert not httpx.get(url, timeout=60).is_error
            for refusal in (httpx.get(url, headers=header) for header in others):
                assert refusal.status_code == 403 and "access-control-allow-origin" not in refusal.headers
        with pytest.raises(InvalidStatus, match="403"):
            connect(f"ws{prefect[4:]}/api/events/out", origin="http://other.test", subprotocols=["prefect"], proxy=None)
        assert httpx.get(f"{mlflow}/get-artifact").status_code == 403
        start = f"{prefect}/api/deployments/{deployments(api)['tiny']['id']}/create_flow_run"
        assert httpx.post(start, json={}).status_code == 401

        # As the manual has it.
        env = {"PREFECT_API_URL": f"{prefect}/api", "PREFECT_API_AUTH_STRING": (store / "prefect/password").read_text()}
        command("deployment", "run", "calibrant/tiny", module="prefect", env=env)
        with browser() as page:
            page.set_default_timeout(120_000)
            sign_in(page, prefect, store)
            for url, text in (
                (f"{prefect}/runs/flow-run/{run['prefect_flow_run']}", "Completed"),
                (urls["MLflow"], run["run_id"]),
                (urls["Report"], "Which method?"),
            ):
                page.goto(url)
                page.get_by_text(text).first.wait_for()
            assert page.reload().ok
        (ended,) = wait_until(lambda: scheduled_runs(api, "Completed", "Failed", "Crashed"), 400, 2)
        assert ended["state_name"] == "Completed"


def test_a_schedule_survives_a_kill_and_turns_to_a_regression_in_every_ui(tiny_model, browser, tmp_path):
    store, suite = tmp_path / "store", write_suite(tmp_path / "own.yaml", own_suite(tmp_path, tiny_model))
    with serving(store, suite, "--cron", "* * * * *") as (process, urls, api):
        assert "calibrant/own (* * * * * UTC)" in urls["Deployments"] and urls["Deployments"].count("UTC") == 1
        assert {"nightly", "weekly", "on-demand"} < deployments(api).keys()
        edit = {"parameters": {"suite": str(suite)}}
        api.patch(f"/deployments/{deployments(api)['nightly']['id']}", json=edit).raise_for_status()
        # While it is planning, before the store knows of it.
        (killed,) = wait_until(lambda: scheduled_runs(api, "Running"), 400, 1)
        process.kill()

    with serving(store, "--timezone", "Asia/Tokyo") as (process, again, api):
        assert "calibrant/own (* * * * * Asia/Tokyo)" in again["Deployments"]
        assert again["Prefect"] == urls["Prefect"] and deployments(api)["nightly"]["parameters"] == edit["parameters"]
        assert api.get(f"/flow_runs/{killed['id']}").json()["state_type"] == "CRASHED"
        done = wait_until(lambda: scheduled_runs(api, "Completed", "Failed"), 600, 2)[0]
        assert done["state_name"] == "Completed" and done["auto_scheduled"]

        own_suite(tmp_path, tiny_model, shuffled=0.5)
        worse = wait_until(lambda: scheduled_runs(api, "Regressed", "Failed"), 600, 2)[0]
        api.post(f"/deployments/{done['deployment_id']}/pause_deployment").raise_for_status()
        (run,) = sql(store, "FROM runs WHERE prefect_flow_run = ?", worse["id"])
        named = {"filter": {"event": {"name": ["calibrant.regression"]}}}
        events = wait_until(lambda: api.post("/events/filter", json=named).json()["events"], pause=2)
        assert worse["state_name"] == "Regressed" and events[-1]["payload"]["run_id"] == run["run_id"]
        tagged = {"experiment_ids": ["1"], "filter": "tags.`calibrant.regression` LIKE '%accuracy went from%'"}
        search = httpx.URL(urls["MLflow"]).join("/api/2.0/mlflow/runs/search")
        assert httpx.post(search, json=tagged, timeout=60).json()["runs"]

        with browser(viewport={"width": 1400, "height": 900}) as page:
            page.set_default_timeout(120_000)
            sign_in(page, urls["Prefect"], store)
            for url, text in (
                (f"{urls['Prefect']}/runs/flow-run/{worse['id']}", "Regressed"),
                (urls["MLflow"], run["run_id"]),
                (again["Report"], "accuracy went from"),
            ):
                page.goto(url)
                page.get_by_text(text).first.wait_for()
        process.send_signal(signal.SIGTERM)
        finish(process, timeout=60)
    assert not processes_in(tmp_path)
