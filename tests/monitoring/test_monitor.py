"""Whole passes of the monitor over tables of messages, and the audits that are drawn from them."""

import csv
import json
import shutil
import stat
from datetime import datetime, timedelta

import httpx
import pandas
import pytest
from helpers import ROOT, SHARED, built_once, command, needs_shared, record_run, sql, vendor_suite, wait_until

import calibrant
from calibrant.errors import InputError
from calibrant.flows.monitor import final_state, monitor
from calibrant.monitoring import log_files
from calibrant.monitoring.logs import LogFormat
from calibrant.noise import NOISES
from calibrant.storage import housekeeping
from calibrant.storage.mlflow_mirror import open_client
from calibrant.storage.results import monitor_results, tables
from calibrant.storage.results.compaction import compact
from calibrant.storage.store import Store

EXAMPLES, FAULTS = ROOT / "examples", SHARED / "faults/inputs/traffic"
QUIET, CRUISES = EXAMPLES / "logs/2026-03-02.csv", EXAMPLES / "logs/2026-03-23.csv"


def statuses(findings):
    return [row["status"] for row in findings.windows]


def fill_in(audit, labels=None):
    """By default with the true labels, of which cruises have none."""
    truth, rows = pandas.read_csv(EXAMPLES / "answers.csv").set_index("text").label, pandas.read_csv(audit)
    rows["label"] = rows.text.map(truth).fillna("other") if labels is None else labels(rows)
    rows.to_csv(audit, index=False)
    return rows


@pytest.fixture(scope="session")
def bot(tmp_path_factory, tiny_model):
    def build(folder):
        record_run(vendor_suite(EXAMPLES / "answers.csv", tiny_model), folder / "store")
        calibrant.export("bot", folder / "bot", max_error=0.3, store=folder / "store")

    return built_once(tmp_path_factory, "watched", build)[0] / "bot"


def test_a_new_topic_is_an_alarm_from_its_week_on_and_nothing_counts_twice(passing, tmp_path):
    logs = shutil.copytree(EXAMPLES / "logs", tmp_path / "logs")
    last = (logs / CRUISES.name).rename(tmp_path / "last.csv")
    assert passing(logs)[1] == ["2026-W12"], "the times and the period are found without being named"
    shutil.copy(QUIET, logs / "backup.csv")
    (logs / "2026-03-30.csv").write_text("time,text,predicted,score\n2026-03-30,hello,,\n,no time,,\n")
    (logs / "2026-04-13.csv").write_text("time,text,predicted,score\n")
    shutil.copy(last, logs)
    findings, news = passing(logs)
    assert news == ["2026-W13"] and statuses(findings) == ["ok", "ok", "alarm", "alarm", "unjudged"]
    assert str(findings.now) == "alarm since 2026-W12" and final_state(findings).name == "Alarm"
    said = " ".join(findings.notes)
    assert all(
        each in said for each in ("3 new or", "600 line(s) repeat", "1 message(s) have no", "--since 2026-03-16")
    )
    assert sql(tmp_path / "store", "SELECT sum(n) AS n FROM monitor_windows") == [{"n": 2401}]
    assert {group["window"] for group in findings.groups} == {"2026-W12", "2026-W13"}, "quiet weeks get no advice"
    assert all(
        "cruise" in group["topic"] and group["growth_low"] > 0.05 for group in findings.groups if group["rank"] == 1
    )

    # The cruises have no right label, so the interval must reach past all of those that were accepted.
    for quiet, changed in zip(findings.windows[:2], findings.windows[2:4], strict=True):
        assert "cruise" in changed["reason"] and "audit" in changed["reason"] and not quiet["reason"]
        assert changed["accepted_error_high"] > quiet["accepted_error_high"] + 0.12


@pytest.mark.slow
def test_an_alarm_that_has_passed_is_not_the_status_now(passing, tmp_path):
    early = pandas.read_csv(CRUISES).assign(time="2026-02-24 10:00")
    pandas.concat([early, pandas.read_csv(QUIET)]).to_csv(tmp_path / "log.csv", index=False)
    findings, _ = passing(tmp_path / "log.csv", every="week")
    assert statuses(findings) == ["alarm", "ok"] and final_state(findings).is_completed()
    assert "Now: ok since 2026-W10." in findings.notes
    assert statuses(passing(tmp_path / "log.csv", LogFormat(since="2026-03-01"), every="week")[0]) == ["ok"]


def test_windows_that_are_too_small_are_never_green(passing):
    findings, _ = passing(QUIET, every="day")
    assert set(statuses(findings)) == {"unjudged"} and final_state(findings).is_failed()
    assert all(row["accepted"] and row["accuracy"] is None for row in findings.windows)


@pytest.mark.slow
def test_sources_are_kept_apart(passing, tmp_path):
    for name, source in (("eu", CRUISES), ("us", QUIET)):
        pandas.read_csv(source).assign(time="2026-03-02 10:00").to_csv(tmp_path / f"{name}.csv", index=False)
        passing(tmp_path / f"{name}.csv")
    passing(tmp_path / "us.csv", source="america")
    found = sql(tmp_path / "store", "SELECT parse_filename(source) AS source, status FROM monitor_windows ORDER BY 1")
    assert [tuple(row.values()) for row in found] == [("america", "ok"), ("eu.csv", "alarm"), ("us.csv", "ok")]


def test_rows_without_text_are_dropped_and_counted(passing, tmp_path):
    rows = pandas.read_csv(QUIET)
    pandas.concat([rows, rows[:150].assign(text="")]).to_json(tmp_path / "events.jsonl", orient="records", lines=True)
    (clean, _), (mixed, _) = passing(QUIET), passing(tmp_path / "events.jsonl")
    assert [(row["n"], row["oos_rate"]) for row in mixed.windows] == [(600, clean.windows[0]["oos_rate"])]
    assert "150 line(s) have no message" in str(mixed.notes)


def test_a_renamed_intent_is_an_alarm_that_names_it(passing, tmp_path):
    (tmp_path / "log.csv").write_text(QUIET.read_text().replace(",check_in,", ",online_check_in,"))
    (window,) = passing(tmp_path / "log.csv")[0].windows
    assert window["status"] == "alarm" and "'online_check_in'" in window["reason"]


@pytest.mark.parametrize(("blanks", "status"), [(1, "ok"), (40, "warning")])
def test_lines_that_cannot_be_read_are_counted_and_many_are_never_ok(passing, tmp_path, blanks, status):
    spoilt = "2026-03-03 10:00,where is my bag,lost_luggage,\n" * blanks + '2026-03-04 10:00,"cut in its quo'
    (tmp_path / "log.csv").write_text(QUIET.read_text() + spoilt)
    (window,) = passing(tmp_path / "log.csv")[0].windows
    assert (window["n"], window["unreadable"], window["status"]) == (600, blanks + 1, status)


@pytest.mark.slow
def test_cleaning_the_store_during_a_pass_lets_both_finish(passing, tmp_path, monkeypatch):
    passing(QUIET)
    entries = log_files.LogFile.entries

    def cleaning(file, say):
        housekeeping.clean(Store(tmp_path / "store"), dry_run=False)
        return entries(file, say)

    monkeypatch.setattr(log_files.LogFile, "entries", cleaning)
    assert [row["n"] for row in passing(EXAMPLES / "logs")[0].windows] == [600] * 4


def test_without_texts_no_word_is_stored(passing, tmp_path):
    findings, _ = passing(CRUISES, no_texts=True)
    stored = [sql(tmp_path / "store", f"FROM stored.monitor_{name}") for name in ("windows", "groups")]
    assert statuses(findings) == ["alarm"] and all(stored) and "cruise" not in str([findings, stored]).lower()
    assert not any(b"cruise" in path.read_bytes() for path in (tmp_path / "store").rglob("*") if path.is_file())


@pytest.mark.slow
def test_typos_are_an_alarm(passing, tmp_path):
    logs = pandas.read_csv(QUIET)
    logs.loc[::2, "text"] = NOISES.get("keyboard").apply(list(logs.text[::2]), 3, 0)
    logs.to_csv(tmp_path / "typos.csv")
    (window,) = passing(tmp_path / "typos.csv")[0].windows
    assert window["status"] == "alarm" and "typos" in window["reason"]


@pytest.mark.slow
def test_only_the_random_sample_measures_and_certifies(passing, platt_bots, tiny_model, tmp_path):
    folder = tmp_path / "round"
    passing(QUIET, to_label=folder)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())] == [0o700, 0o600, 0o600]
    audit, picked = (fill_in(folder / name) for name in ("audit.csv", "worth-labelling.csv"))
    assert len(audit) == 500 and picked.text.is_unique and not set(audit.text) & set(picked.text)
    # The logs were exported again since, with the newest first.
    pandas.read_csv(QUIET)[::-1].to_csv(tmp_path / "again.csv", index=False)
    (window,) = passing(tmp_path / "again.csv", labels=folder)[0].windows
    assert window["labelled"] == 500 and window["status"] == "ok"
    assert window["measured_accuracy"] == pytest.approx((audit.label == audit.predicted).mean())
    assert window["measured_oos_rate"] == pytest.approx((audit.label == "other").mean())
    with pytest.raises(InputError, match="already has rows"):
        passing(QUIET, to_label=folder)
    with pytest.raises(InputError, match="not drawn at random"):
        record_run(vendor_suite(folder / "worth-labelling.csv", tiny_model), tmp_path / "new")
    record_run(vendor_suite(folder / "audit.csv", tiny_model), tmp_path / "new")
    assert calibrant.thresholds("bot", store=tmp_path / "new").on_traffic.all()


@pytest.mark.slow
def test_audits_pool_over_windows_and_rounds_and_stay_until_their_labels_change(passing, tmp_path):
    rows = pandas.concat([pandas.read_csv(path) for path in sorted((EXAMPLES / "logs").iterdir())[:2]])
    weeks = pandas.Timestamp("2026-03-02") + pandas.to_timedelta([7 * (row % 4) for row in range(1200)], "D")
    rows.assign(time=weeks, id=range(1200), channel="web").to_csv(logs := tmp_path / "log.csv", index=False)
    passing(logs, to_label=tmp_path / "one")
    # Labels that have changed their meaning, which no estimate can see.
    first = fill_in(tmp_path / "one/audit.csv", lambda rows: "check_in")
    shutil.copy(tmp_path / "one/audit.csv", tmp_path / "one/audit copy.csv")
    findings, news = passing(logs, labels=tmp_path / "one", to_label=tmp_path / "two")
    assert {"id", "channel"} < set(first) and len(news) == 4 and "measured error" in findings.now.latest["reason"]
    last = findings.windows[-1]
    assert last["pooled_labelled"] == sum(row["labelled"] for row in findings.windows) == 500
    assert last["pooled_accepted_error_low"] > last["measured_accepted_error_low"] and "however" in str(findings.notes)
    again, news = passing(logs)
    assert again.windows == findings.windows and not news

    (tmp_path / "one/audit copy.csv").unlink()
    second = fill_in(tmp_path / "two/audit.csv")
    assert not set(first.id) & set(second.id) and passing(logs, labels=tmp_path / "two")[0].now.status == "alarm"
    fill_in(tmp_path / "one/audit.csv")
    findings, _ = passing(logs, labels=tmp_path / "one")
    assert findings.windows[-1]["pooled_labelled"] == 1000 and findings.now.status == "ok"
    with pytest.raises(InputError, match="not in these logs"):
        passing(CRUISES, labels=tmp_path / "one")


@pytest.mark.slow
def test_a_measurement_of_release_0_2_stays(passing, tmp_path):
    (window,) = passing(QUIET)[0].windows
    figures = {f"measured_{name}{end}": 0.6 for name in tables.MEASURED for end in ("", "_low", "_high")}
    earlier = window | figures | {"labelled": 90, "source": None, "key": "old", "recorded_at": datetime(2026, 1, 1)}
    tables.append(Store(tmp_path / "store"), "monitor_windows", "old", [earlier])
    (window,) = passing(QUIET)[0].windows
    assert (window["status"], window["labelled"]) == ("alarm", 90)
    assert len(sql(tmp_path / "store", "FROM monitor_windows")) == 1


@pytest.mark.slow
def test_messages_without_a_time_are_judged_and_measured_too(passing, tmp_path):
    timed, timeless = pandas.read_csv(QUIET), pandas.read_csv(CRUISES)
    pandas.concat([timed, timeless.assign(time="")]).to_csv(tmp_path / "log.csv", index=False)
    findings, news = passing(tmp_path / "log.csv", to_label=tmp_path / "round")
    assert news == ["no time"] and findings.now.status == "alarm"
    offered = {text for path in (tmp_path / "round").iterdir() for text in pandas.read_csv(path).text}
    assert {text for text in timeless.text if " cruise " in text} <= offered
    fill_in(tmp_path / "round/audit.csv", lambda rows: "unheard of")
    findings, _ = passing(tmp_path / "log.csv", labels=tmp_path / "round")
    assert sum(row["labelled"] for row in findings.windows) == 500 and "unheard" not in str(findings.notes)


@pytest.mark.slow
def test_a_topic_that_an_export_was_certified_with_is_no_longer_new(passing, platt_bots, tmp_path):
    calibrant.certify(platt_bots[0], EXAMPLES / "logs/2026-03-16.csv", max_error=0.45, to_label=tmp_path / "round")
    fill_in(tmp_path / "round/audit.csv", lambda rows: rows.predicted)
    again = calibrant.certify(platt_bots[0], labels=tmp_path / "round", out=tmp_path / "again").folder
    assert not passing(CRUISES, export=again)[0].groups and passing(CRUISES)[0].groups
    assert calibrant.certify(again, labels=tmp_path / "round").certificate.certified


@needs_shared
@pytest.mark.slow
def test_a_vendors_column_called_label_is_not_the_truth(passing, tmp_path):
    record_run(vendor_suite(FAULTS / "label_column/hf.csv", None) | {"reference_encoder": None}, tmp_path / "runs")
    export = calibrant.export("bot", tmp_path / "bot", max_error=0.3, store=tmp_path / "runs").folder
    findings, _ = passing(FAULTS / "label_column/hf-log.csv", export=export, labels=FAULTS / "label_column/audit.csv")
    assert [row["measured_accuracy"] for row in findings.windows] == [pytest.approx(0.432)]


@needs_shared
@pytest.mark.slow
def test_repeated_greetings_are_no_alarm(passing, tiny_model, tmp_path):
    record_run(vendor_suite(FAULTS / "greetings/greet.csv", tiny_model), tmp_path / "runs")
    export = calibrant.export("bot", tmp_path / "bot", max_error=0.3, store=tmp_path / "runs").folder
    assert statuses(passing(FAULTS / "greetings/greet-log.csv", export=export)[0]) == ["ok"] * 3


def test_prefects_form_is_trimmed_and_its_errors_name_its_fields(passing, platt_bots, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "calibrant.flows.monitor.logged_pass", lambda export, options, store: passing(options.logs, options.form)[0]
    )
    monkeypatch.setattr("calibrant.flows.monitor.state_after", lambda error, store: error)
    given = {"export": f" {platt_bots[0]}\n", "logs": f"{QUIET}\n", "store": str(tmp_path / "store"), "score": ""}
    assert monitor.fn(**given, time="time ").is_completed()
    assert "`time`" in str(monitor.fn(**given, time="when"))


@pytest.mark.slow
def test_words_are_forgotten_once_replaced_or_old_and_figures_stay(passing, tmp_path, monkeypatch):
    store, logs = Store(tmp_path / "store"), shutil.copy(EXAMPLES / "logs/2026-03-23.csv", tmp_path / "log.csv")

    def stored():
        return str([pandas.read_parquet(path).to_dict() for path in sorted(store.results.glob("monitor_*/*"))])

    passing(logs)
    logs.write_text(logs.read_text().replace("cruise", "safari").replace("Cruise", "Safari"))
    findings, _ = passing(logs)
    compact(store)
    planned = monitor_results.forget_old_words(store, dry_run=True)
    assert len(planned) == 2 and all(row["bytes"] > 0 for row in planned) and "cruise" in stored()
    assert monitor_results.forget_old_words(store, dry_run=False) == planned and "cruise" not in stored()
    assert passing(logs)[0].groups == findings.groups and "safari" in stored()
    assert not monitor_results.forget_old_words(store, dry_run=False)

    class NextMonth(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(zone) + timedelta(days=31)

    monkeypatch.setattr(monitor_results, "datetime", NextMonth)
    (groups,) = store.results.glob("monitor_groups/compact-*")
    backup = groups.read_bytes()
    assert monitor_results.forget_old_words(store, dry_run=False) and "safari" not in stored()
    # As if it had been killed between two files that have the same rows.
    groups.with_name("backup-00000000.parquet").write_bytes(backup)
    after, news = passing(logs)
    assert after.now.status == "alarm" and not news and "safari" not in str(after)
    assert [row["growth"] for row in after.groups] == [row["growth"] for row in findings.groups]


def test_a_model_of_ones_own_without_a_threshold(passing, finished, tmp_path):
    export = calibrant.export("tiny", tmp_path / "own", method="ts", oos_rate=0.22, store=finished.store).folder
    (window,) = passing(EXAMPLES / "logs/2026-03-02.csv", export=export)[0].windows
    assert window["accepted"] is None and 0 < window["accuracy_low"] < window["accuracy"] < window["accuracy_high"] < 1


def test_bad_input_gets_one_line(cli, platt_bots, passing, tmp_path):
    bot, logs, store = platt_bots[0], EXAMPLES / "logs", ("--store", tmp_path / "unused")
    assert "2026-03-01" in cli("monitor", bot, logs, "--since", "yesterday", *store, expect=2)
    assert "'week'" in cli("monitor", bot, logs, "--time", "time", "--every", "weekly", *store, expect=2)
    assert "time zone" in cli("monitor", bot, logs, "--timezone", "Paris", *store, expect=2)
    manifest = shutil.copytree(bot, tmp_path / "old") / "calibrant.json"
    content = json.loads(manifest.read_text())
    del content["sha256"]["monitor.npz"]
    manifest.write_text(json.dumps(content))
    assert "calibrant export" in cli("monitor", manifest.parent, logs, *store, expect=2)
    assert not store[1].exists()
    with pytest.raises(InputError, match="row 1: cannot read"):
        passing(logs, LogFormat(time="predicted"))
    pandas.read_csv(QUIET).drop(columns="time").to_csv(tmp_path / "timeless.csv")
    with pytest.raises(InputError, match="--time"):
        passing(tmp_path / "timeless.csv", every="day")


@pytest.mark.slow
def test_the_command_reaches_prefect_and_mlflow(bot, prefect_env, tmp_path):
    logs = shutil.copytree(EXAMPLES / "logs", tmp_path / "logs")
    arguments = "monitor", bot, logs, "--store", tmp_path / "store"
    command(*arguments, env=prefect_env, expect=1)
    with (logs / "2026-03-02.csv").open("a") as file:
        file.write("2026-03-03 10:00,one more,,\n")
    out, err = command(*arguments, "--format", "csv", env=prefect_env, expect=1)
    assert [row["n"] for row in csv.DictReader(out.splitlines())] == ["601", "600", "600", "600"] and "cruise" in err
    # With nothing new it gives the same answer, and makes no flow run.
    again, err = command(*arguments, "--format", "csv", env=prefect_env | {"PYTHONPROFILEIMPORTTIME": "1"}, expect=1)
    imported = {line.rpartition("|")[2].strip() for line in err.splitlines() if line.startswith("import time:")}
    assert again == out and "duckdb" in imported and imported.isdisjoint({"prefect", "torch", "mlflow", "sklearn"})

    def alarms():
        # Other tests raise alarms on this server too.
        named = {"filter": {"event": {"name": ["calibrant.alarm"]}, "resource": {"id": ["calibrant.export.bot"]}}}
        return httpx.post(f"{prefect_env['PREFECT_API_URL']}/events/filter", json=named, timeout=60).json()["events"]

    assert sorted(event["payload"]["window"] for event in wait_until(alarms, pause=1)) == ["2026-W12", "2026-W13"]
    client = open_client(Store(tmp_path / "store"))
    runs = client.search_runs([client.get_experiment_by_name("monitor-bot").experiment_id], "metrics.n > 0")
    assert sorted(run.data.metrics["n"] for run in runs) == [600, 600, 600, 601]
    assert "a topic near" in str(runs) and "monitor_groups" in str(runs) and "cruise" not in str(runs)

    # What release 0.2 sent is taken back.
    client.set_tag(runs[0].info.run_id, "mlflow.note.content", "a topic (cruise, ship) has grown")
    monitor_results.mark_windows_pending(Store(tmp_path / "store"))
    monitor_results.mirror_windows(Store(tmp_path / "store"))
    assert "cruise" not in str(client.get_run(runs[0].info.run_id))

    # An error quotes its cell to the user alone.
    (logs / "bad.csv").write_text("time,text,predicted,score\nmy cruise,hello,check_in,0.5\n")
    assert "cannot read 'my cruise' as a date" in command(*arguments, env=prefect_env, expect=2)[1]
    assert "my cruise" in (tmp_path / "store/work/failures.log").read_text()

    def told():
        def found(kind, **asked):
            return httpx.post(f"{prefect_env['PREFECT_API_URL']}/{kind}/filter", json=asked, timeout=60).json()

        flow_runs = found("flow_runs", flow_runs={"name": {"any_": ["bot"]}})
        lines = found("logs", logs={"flow_run_id": {"any_": [run["id"] for run in flow_runs]}})
        tables = found("artifacts", artifacts={"flow_run_id": {"any_": [run["id"] for run in flow_runs]}})
        assert len(flow_runs) == 3 and ["2026-W13" in each["data"] for each in tables] == [True, True]
        return "failures.log" in str(lines) and str([flow_runs, lines, tables, found("events"), alarms()])

    assert "a topic near" in (everything := wait_until(told, pause=1)) and "cruise" not in everything
