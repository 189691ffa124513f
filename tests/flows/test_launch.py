"""Running a suite inside the caller's process."""

import asyncio
import logging
import os
import shutil
import warnings
from pathlib import Path

import pytest
from helpers import FIGURES, in_prefect, processes_in, sql

from calibrant.errors import InputError
from calibrant.flows.launch import run_suite
from calibrant.storage.store import Store
from calibrant.suites.loading import parse_suite

pytestmark = pytest.mark.slow


def process_state():
    root = logging.getLogger()
    return dict(os.environ), root.handlers[:], root.level, logging.getLogger("prefect").propagate, warnings.filters[:]


def test_twice_in_one_process_and_inside_an_event_loop(finished, tmp_path, capfd):
    suite, before = parse_suite(finished.content, Path.cwd(), "suite"), process_state()
    stores = [shutil.copytree(finished.store, tmp_path / name) for name in ("plain", "notebook")]
    for store in stores:
        shutil.rmtree(min(store.glob("artifacts/cell/*")))

    async def notebook():
        return run_suite(suite, Store(stores[1]))

    summaries = [run_suite(suite, Store(stores[0])), asyncio.run(notebook())]
    assert process_state() == before and not processes_in(tmp_path) and capfd.readouterr() == ("", "")
    for store, summary in zip(stores, summaries, strict=True):
        assert not summary.failed and sql(store, FIGURES) == finished.figures
        assert in_prefect(store, "SELECT state_type FROM flow_run") == [("COMPLETED",)] * 2
        (latest,) = sql(store, "SELECT prefect_flow_run AS id FROM runs WHERE run_id = ?", summary.run_id)
        of_run = f"WHERE flow_run_id = '{latest['id']}'"
        assert in_prefect(store, f"SELECT state_type FROM task_run {of_run}") == [("COMPLETED",)]
        assert "The store already had the results of" in str(in_prefect(store, f"SELECT message FROM log {of_run}"))


def test_bad_input_is_our_error_and_leaves_the_store_usable(finished, tmp_path):
    suite, before = parse_suite(finished.content | {"models": [str(tmp_path)]}, Path.cwd(), "suite"), process_state()
    for _ in range(2):
        with pytest.raises(InputError):
            run_suite(suite, Store(tmp_path / "store"))
    assert process_state() == before and not processes_in(tmp_path)
