import pytest
from helpers import ROOT, built_once, record_run, vendor_suite

import calibrant
from calibrant.flows.monitor_pass import MonitorOptions, run_pass
from calibrant.monitoring.logs import LogFormat
from calibrant.monitoring.windows import MonitoredExport
from calibrant.storage.results import monitor_results, tables
from calibrant.storage.store import Store


@pytest.fixture(scope="session")
def platt_bots(tmp_path_factory):
    """Two exports of the examples' vendor, which need no encoder. The second accepts less."""

    def build(folder):
        suite = vendor_suite(ROOT / "examples/answers.csv", None) | {"reference_encoder": None, "methods": ["platt"]}
        record_run(suite, folder / "store")
        for name, rule in (("bot", {"max_error": 0.45}), ("strict", {"accept_at": 0.7})):
            calibrant.export("bot", folder / name, method="platt", store=folder / "store", **rule)

    folder = built_once(tmp_path_factory, "platt-bots", build)[0]
    return folder / "bot", folder / "strict"


@pytest.fixture
def passing(platt_bots, tmp_path, monkeypatch):
    """One pass without Prefect, MLflow or results.duckdb. Returns its findings, and the windows of new alarms."""
    monkeypatch.setattr(monitor_results, "mirror_windows", lambda _: None)
    monkeypatch.setattr("calibrant.flows.monitor_pass.refresh_database", tables.create_tables)

    def call(logs, form=None, export=platt_bots[0], **options):
        news, asked = [], MonitorOptions(logs, form or LogFormat(), **options)
        findings = run_pass(MonitoredExport(export), asked, Store(tmp_path / "store").create(), news.append)
        return findings, [window["window"] for window in news]

    return call
