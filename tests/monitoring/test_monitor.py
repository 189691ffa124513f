"""The monitor: its estimates on simulated traffic, its times, and whole passes over the bundled logs."""

import csv
import json
import shutil
import stat
import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import httpx
import numpy as np
import pandas
import pytest
from helpers import ROOT, built_once, command, record_run, saved_arrays, sql, vendor_suite, wait_until
from scipy.special import expit

import calibrant
from calibrant.deploy.export.reference_rows import Readings, ReferenceRows, Spelling, pooled_words
from calibrant.distances._texts import word_hash
from calibrant.errors import InputError
from calibrant.flows.monitor_pass import MonitorOptions, run_pass
from calibrant.monitoring.estimate import TrafficMixture
from calibrant.monitoring.logs import LogFormat
from calibrant.monitoring.times import NO_TIME, one_reading, read_time, spans
from calibrant.monitoring.topics import growing_topics
from calibrant.monitoring.windows import MonitoredExport, Promise, judge
from calibrant.noise import NOISES
from calibrant.storage.mlflow_mirror import open_client
from calibrant.storage.results import monitor_results, tables
from calibrant.storage.results.compaction import compact
from calibrant.storage.store import Store

EXAMPLES, PARIS, TIMED = ROOT / "examples", ZoneInfo("Europe/Paris"), LogFormat(time="time")
ACCEPT_AT = 0.8


def traffic(seed, rows, rate, has_scope=True):
    """Readings of a calibrator that is too sure of the scope, with which rows are outside and which are right."""
    generator = np.random.default_rng(seed)
    outside = generator.random(rows) < rate
    in_scope = expit(2 * generator.normal(np.where(outside, -0.5, 2), 1))
    right = expit(generator.normal(2.5, 1.5, rows))
    readings = Readings(in_scope * right, in_scope if has_scope else np.full(rows, np.nan), np.zeros(rows, int))
    return readings, outside, ~outside & (generator.random(rows) < right)


def mixture(seed=0, rows=2000, rate=0.2, has_scope=True):
    nothing = np.empty(0, np.int64)
    return TrafficMixture(
        ReferenceRows(*traffic(seed, rows, rate, has_scope), nothing, nothing, Spelling(nothing)), ACCEPT_AT
    )


@pytest.mark.parametrize("has_scope", [True, False])
def test_estimates_follow_the_share_out_of_scope_and_their_intervals_hold(has_scope):
    errors, held = [], []
    for seed, rate in enumerate([0.0, 0.05, 0.22, 0.5, 0.8] * 3):
        readings, outside, correct = traffic([seed, 1], 2000, rate, has_scope)
        found = mixture(seed, has_scope=has_scope).estimate(readings)
        truths = outside.mean(), correct.mean(), 1 - correct[readings.confidence >= ACCEPT_AT].mean()
        pairs = list(zip((found.oos_rate, found.accuracy, found.accepted_error), truths, strict=True))
        errors += [abs(figure.value - truth) for figure, truth in pairs]
        held += [figure.low <= truth <= figure.high for figure, truth in pairs]
    assert np.mean(errors) < 0.02 and np.mean(held) > 0.85


def test_few_reference_rows_widen_the_interval_of_a_large_window():
    window = traffic(1, 50_000, 0.4)[0]
    few, many = (mixture(rows=rows).estimate(window).oos_rate for rows in (200, 5000))
    assert few.high - few.low > 3 * (many.high - many.low)


@pytest.mark.parametrize(("rows", "rate", "status"), [(100_000, 0.3, "ok"), (500, 0.05, "ok"), (2000, 0.7, "alarm")])
def test_only_a_harmful_shift_is_an_alarm(rows, rate, status):
    verdict = judge(mixture().estimate(traffic(1, rows, rate)[0]), [], Promise(0.12, 0.2))
    assert verdict.status == status and ("probably broken" in verdict.reason) == (status == "alarm")


@pytest.mark.parametrize(("certified_rate", "status"), [(0.2, "alarm"), (0.55, "warning")])
def test_a_vague_error_past_the_bound_is_an_alarm_once_the_certified_share_is_plainly_wrong(certified_rate, status):
    found = mixture(rows=400).estimate(traffic(1, 2000, 0.6)[0])
    bound = (found.accepted_error.low + found.accepted_error.value) / 2
    assert judge(found, [], Promise(bound, certified_rate)).status == status


def test_messages_that_are_like_neither_kind_are_an_alarm():
    readings = traffic(1, 2000, 0.2)[0]
    readings.in_scope[:600], readings.confidence[:600] = 0.6, 0.4
    verdict = judge(mixture().estimate(readings), [], None)
    assert verdict.status == "alarm" and "borderline" in verdict.reason


def test_a_window_of_refusals_and_a_reference_without_out_of_scope_rows():
    found = mixture(rate=0).estimate(Readings(np.zeros(300), np.full(300, 0.1), np.zeros(300, int)))
    assert (found.oos_rate, found.accuracy, found.accepted_error) == (None, (0, 0, 0), None)


@pytest.mark.parametrize(
    "cell",
    [
        *("2026-03-13T10:30:00Z", "2026-03-13 11:30", "2026/3/13 11:30:00.250", "2026-03-13T05:30:00-05:00"),
        *("1773397800", "1773397800123", "1773397800.5", "20260313113000", "2026-03-13 10:30:00 UTC"),
        *("13/Mar/2026:03:30:00 -0700", "Fri, 13 Mar 2026 10:30:00 GMT", "March 13, 2026 1:30 PM GMT+3"),
        *("13.03.2026 11:30", "3/13/2026 11:30 AM"),
    ],
)
def test_times_as_logs_spell_them(cell):
    assert set(read_time(cell, PARIS)) - {NO_TIME} == {datetime(2026, 3, 13, 10, 30, tzinfo=UTC).timestamp()}


@pytest.mark.parametrize("cell", ["Mar 13 11:30:00", "26-03-13", "2026-13-03", "2026-03-13 10:30 CST", "46094", "soon"])
def test_a_time_that_would_take_a_guess_is_not_read(cell):
    assert read_time(cell, PARIS) == (NO_TIME, NO_TIME)


def test_one_order_of_day_and_month_holds_for_every_row():
    def days(*cells, pattern=None):
        times = one_reading(*np.array([read_time(cell, UTC, pattern) for cell in cells]).T, "logs")
        return [span.name for span in spans(times, "day", UTC)]

    assert days("01-09-2018", "13-09-2018") == ["2018-09-01", "2018-09-13"]
    assert days("01-09-2018", "01-13-2018") == ["2018-01-09", "2018-01-13"]
    assert days("01-09-18", pattern="%d-%m-%y") == ["2018-09-01"]
    with pytest.raises(InputError, match="--time-format"):
        days("01-09-2018", "02-09-2018")
    with pytest.raises(InputError, match="all alike"):
        days("13-09-2018", "09-13-2018")


def test_windows_follow_the_stated_zone_and_not_the_machines(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "Asia/Tokyo")
        time.tzset()
        hours = read_time("2026-10-24 00:00", PARIS)[0] + 3600 * np.arange(73)[::-1]
        found = {every: list(spans(hours, every, PARIS)) for every in ("hour", "day", "week")}
    time.tzset()
    assert [len(span.holds(hours)) for span in found["day"]] == [24, 25, 24] and len(found["hour"]) == 73
    assert [span.starts_at for span in found["week"]] == [datetime(2026, 10, 18, 22), datetime(2026, 10, 25, 23)]


@pytest.mark.parametrize(("options", "rows"), [({"max_error": 0.1, "oos_rate": 0.2}, 900), ({"method": "ts"}, 1300)])
def test_reference_rows_are_those_that_did_not_fit_or_else_are_cross_fitted(tmp_path, options, rows):
    arrays = saved_arrays()
    np.savez(tmp_path / "outputs.npz", **arrays)
    watched = MonitoredExport(calibrant.export(tmp_path / "outputs.npz", tmp_path / "bot", **options).folder)
    answers = watched.predictor.predict_outputs(arrays["validation_logits"], arrays["validation_embeddings"])
    own, kept = np.array([each.confidence for each in answers]), watched.reference.readings.confidence
    as_shipped = np.isclose(kept[:, None], own, rtol=1e-10, atol=0).any(1)
    assert len(kept) == rows and (as_shipped.all() if "max_error" in options else as_shipped.mean() < 0.1)


def test_an_export_keeps_no_rare_word_and_not_which_words_were_together(tmp_path):
    arrays, generator = saved_arrays(), np.random.default_rng(0)
    common = [f"w{a}{b}" for a in "abcde" for b in "abcdef"]
    for split in ("train", "validation", "test"):
        names = [str(row).translate(str.maketrans("0123456789", "klmnopqrst")) for row in range(1300)]
        rows = names[: len(arrays[f"{split}_labels"])]
        texts = [" ".join([*generator.choice(common, 5), f"mr{name}", "4111222233334444", "de89x"]) for name in rows]
        arrays[f"{split}_texts"] = np.array([f"{text} {split}" for text in texts])
    np.savez(tmp_path / "outputs.npz", **arrays)
    folder = calibrant.export(tmp_path / "outputs.npz", tmp_path / "bot", max_error=0.1, oos_rate=0.2).folder
    with np.load(folder / "monitor.npz") as saved:
        assert set(saved["words"].tolist()) == set(map(word_hash, [*common, "validation"]))
        assert (np.diff(saved["words"]) >= 0).all() and len(set(saved["word_rows"])) == 2
        assert word_hash("e89") not in saved["trigrams"]


@pytest.mark.parametrize("as_in_0_2", [False, True])
def test_a_frequent_message_is_a_topic_only_once_it_has_grown(as_in_0_2):
    def texts(greetings):
        return ["hello"] * greetings + [f"about {'abcdefgh'[row % 8] * 3}" for row in range(400 - greetings)]

    readings, nowhere = traffic(0, 400, 0)[0], np.zeros(400, bool)
    words = pooled_words(texts(80), nowhere, nowhere)
    if as_in_0_2:
        words = np.array([(word_hash(word), row) for row, text in enumerate(texts(80)) for word in text.split()]).T
    reference = ReferenceRows(readings, nowhere, ~nowhere, *words, Spelling.of([]))
    same, grown = (growing_topics(texts(n), 1, reference, np.full(400, 1 / 400)) for n in (80, 160))
    assert all(topic.growth.low < 0 for topic in same)
    assert grown[0].words == ("hello",) and grown[0].growth.value == pytest.approx(0.2)


@pytest.fixture(scope="session")
def bot(tmp_path_factory, tiny_model):
    def build(folder):
        record_run(vendor_suite(EXAMPLES / "answers.csv", tiny_model), folder / "store")
        calibrant.export("bot", folder / "bot", max_error=0.3, store=folder / "store")

    return built_once(tmp_path_factory, "watched", build)[0] / "bot"


@pytest.fixture
def passing(bot, tmp_path, monkeypatch):
    """One pass without Prefect, MLflow or results.duckdb. Returns its findings, and the windows of new alarms."""
    monkeypatch.setattr(monitor_results, "mirror_windows", lambda _: None)
    monkeypatch.setattr("calibrant.flows.monitor_pass.refresh_database", tables.create_tables)

    def call(logs, form=TIMED, export=bot, **options):
        news, asked = [], MonitorOptions(logs, form, "week" if form.time else None, **options)
        return run_pass(MonitoredExport(export), asked, Store(tmp_path / "store").create(), news.append), [
            n["window"] for n in news
        ]

    return call


@pytest.mark.slow
def test_a_new_topic_is_an_alarm_from_its_week_on_and_nothing_counts_twice(passing, tmp_path):
    logs = shutil.copytree(EXAMPLES / "logs", tmp_path / "logs")
    last = (logs / "2026-03-23.csv").rename(tmp_path / "last.csv")
    assert passing(logs)[1] == ["2026-W12"]
    shutil.copy(logs / "2026-03-02.csv", logs / "backup.csv")
    (logs / "2026-04-06.csv").write_text("time,text,predicted,score\n2026-04-06,hello,,\n,no time,,\n")
    (logs / "2026-04-13.csv").write_text("time,text,predicted,score\n")
    shutil.copy(last, logs)
    findings, news = passing(logs)
    assert news == ["2026-W13"] and [row["status"] for row in findings.windows] == [
        "ok",
        "ok",
        "alarm",
        "alarm",
        "warning",
    ]
    assert all("cruise" in row["reason"] for row in findings.alarms) and "too few" in findings.windows[-1]["reason"]
    assert all(words in " ".join(findings.notes) for words in ("3 new or changed", "is a copy", "1 message(s) have no"))
    assert sql(tmp_path / "store", "SELECT sum(n) AS n FROM monitor_windows") == [{"n": 2401}]
    (first,) = sql(tmp_path / "store", "FROM monitor_groups WHERE rank = 1 AND \"window\" = '2026-W13'")
    assert "cruise" in first["topic"] and "cruise" in first["examples"][0] and first["growth_low"] > 0.05

    # The same messages in another order and format are the same window.
    pandas.read_csv(last)[::-1].to_parquet(tmp_path / "turned.parquet")
    again, news = passing(tmp_path / "turned.parquet")
    assert again.windows == findings.windows[3:4] and not news


def test_without_texts_no_word_is_stored(passing, tmp_path):
    findings, _ = passing(EXAMPLES / "logs/2026-03-23.csv", LogFormat(), no_texts=True)
    stored = [sql(tmp_path / "store", f"FROM stored.monitor_{name}") for name in ("windows", "groups")]
    assert findings.alarms and all(stored) and "cruise" not in str([findings, stored]).lower()
    assert not any(b"cruise" in path.read_bytes() for path in (tmp_path / "store").rglob("*") if path.is_file())


def test_typos_are_an_alarm(passing, tmp_path):
    logs = pandas.read_csv(EXAMPLES / "logs/2026-03-02.csv")
    logs.loc[::2, "text"] = NOISES.get("keyboard").apply(list(logs.text[::2]), 3, 0)
    logs.to_csv(tmp_path / "typos.csv")
    (window,) = passing(tmp_path / "typos.csv")[0].alarms
    assert "typos" in window["reason"]


@pytest.mark.slow
def test_only_the_random_sample_measures_and_certifies(passing, tiny_model, tmp_path):
    logs, folder = EXAMPLES / "logs/2026-03-02.csv", tmp_path / "round"
    passing(logs, to_label=folder)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())] == [0o700, 0o600, 0o600]
    truth = pandas.read_csv(EXAMPLES / "answers.csv").set_index("text").label
    audit, picked = (pandas.read_csv(folder / name) for name in ("audit.csv", "worth-labelling.csv"))
    assert len(audit) == 500 and picked.text.is_unique and not set(audit.text) & set(picked.text)
    for rows, name in ((audit, "audit.csv"), (picked, "worth-labelling.csv")):
        rows["label"] = rows.text.map(truth)
        rows.to_csv(folder / name, index=False)
    (window,) = passing(logs, labels=folder)[0].windows
    assert window["labelled"] == 500 and window["status"] == "ok"
    assert window["measured_accuracy"] == pytest.approx((audit.label == audit.predicted).mean())
    assert window["measured_oos_rate"] == pytest.approx((audit.label == "other").mean())
    with pytest.raises(InputError, match="already has rows"):
        passing(logs, to_label=folder)
    with pytest.raises(InputError, match="not drawn at random"):
        record_run(vendor_suite(folder / "worth-labelling.csv", tiny_model), tmp_path / "new")
    record_run(vendor_suite(folder / "audit.csv", tiny_model), tmp_path / "new")
    assert calibrant.thresholds("bot", store=tmp_path / "new").on_traffic.all()

    # Labels that have changed their meaning, which no estimate can see.
    audit.assign(label="check_in").to_csv(folder / "audit.csv", index=False)
    assert "the measured error is" in passing(logs, labels=folder)[0].alarms[0]["reason"]


@pytest.mark.parametrize(
    ("form", "rows"),
    [(TIMED, 250), *(pytest.param(*each, marks=pytest.mark.slow) for each in ((LogFormat(), 250), (TIMED, 150)))],
)
@pytest.mark.slow
def test_measurements_stay_until_new_labels_replace_them(passing, tmp_path, form, rows):
    logs, audit = tmp_path / "log.csv", tmp_path / "audit.csv"
    messages = pandas.read_csv(EXAMPLES / "logs/2026-03-02.csv")[:rows]
    messages[:-10].to_csv(logs, index=False)
    messages.assign(label="check_in").to_csv(audit, index=False)
    (unlabelled,) = passing(logs, form)[0].windows
    (measured,) = passing(logs, form, labels=audit)[0].alarms
    again, news = passing(logs, form)
    assert again.alarms == [measured] and not news

    # Release 0.2 recorded such a pass without the measurement.
    later = unlabelled | {"recorded_at": measured["recorded_at"] + timedelta(microseconds=1)}
    tables.append(Store(tmp_path / "store"), "monitor_windows", "old", [later])
    assert passing(logs, form)[0].alarms[0]["key"] == measured["key"]
    messages.to_csv(logs, index=False)
    (grown,) = passing(logs, form)[0].alarms
    assert grown["n"] == rows and grown["measured_accepted_error"] == measured["measured_accepted_error"]

    messages.assign(label=messages.predicted).to_csv(audit, index=False)
    assert not passing(logs, form, labels=audit)[0].alarms and not passing(logs, form)[0].alarms


@pytest.mark.slow
def test_messages_without_a_time_are_judged_and_measured_too(passing, tmp_path):
    timed, timeless = (pandas.read_csv(EXAMPLES / f"logs/2026-03-{day}.csv") for day in ("02", "23"))
    pandas.concat([timed, timeless.assign(time="")]).to_csv(tmp_path / "log.csv", index=False)
    assert passing(tmp_path / "log.csv", to_label=tmp_path / "round")[1] == ["no time"]
    audit = tmp_path / "round/audit.csv"
    pandas.read_csv(audit).assign(label="unheard of").to_csv(audit, index=False)
    findings, _ = passing(tmp_path / "log.csv", labels=audit)
    assert sum(row["labelled"] for row in findings.windows) == 500 and "unheard" not in str(findings.notes)
    assert "in no window" in str(passing(EXAMPLES / "logs/2026-03-02.csv", labels=audit)[0].notes)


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
    assert after.alarms and not news and "safari" not in str(after)
    assert [row["growth"] for row in after.groups] == [row["growth"] for row in findings.groups]


def test_a_model_of_ones_own_without_a_threshold(passing, finished, tmp_path):
    export = calibrant.export("tiny", tmp_path / "own", method="ts", oos_rate=0.22, store=finished.store).folder
    (window,) = passing(EXAMPLES / "logs/2026-03-02.csv", export=export)[0].windows
    assert window["accepted"] is None and 0 < window["accuracy_low"] < window["accuracy"] < window["accuracy_high"] < 1


def test_bad_input_gets_one_line(cli, bot, passing, tmp_path):
    logs, store = EXAMPLES / "logs", ("--store", tmp_path / "unused")
    assert "--time" in cli("monitor", bot, logs, "--every", "day", *store, expect=2)
    assert "'week'" in cli("monitor", bot, logs, "--time", "time", "--every", "weekly", *store, expect=2)
    assert "time zone" in cli("monitor", bot, logs, "--timezone", "Paris", *store, expect=2)
    manifest = shutil.copytree(bot, tmp_path / "old") / "calibrant.json"
    content = json.loads(manifest.read_text())
    del content["sha256"]["monitor.npz"]
    manifest.write_text(json.dumps(content))
    assert "calibrant export" in cli("monitor", manifest.parent, logs, *store, expect=2)
    assert not store[1].exists()
    with pytest.raises(InputError, match="row 1: cannot read"):
        passing(logs, replace(TIMED, time="predicted"))


@pytest.mark.slow
def test_the_command_reaches_prefect_and_mlflow(bot, prefect_env, tmp_path):
    logs = shutil.copytree(EXAMPLES / "logs", tmp_path / "logs")
    arguments = "monitor", bot, logs, "--time", "time", "--every", "week", "--store", tmp_path / "store"
    command(*arguments, env=prefect_env, expect=1)
    with (logs / "2026-03-02.csv").open("a") as file:
        file.write("2026-03-03 10:00,one more,,\n")
    out, err = command(*arguments, "--format", "csv", env=prefect_env, expect=1)
    assert [row["n"] for row in csv.DictReader(out.splitlines())] == ["601", "600", "600", "600"] and "cruise" in err

    def alarms():
        # Other tests raise alarms on this server too.
        named = {"filter": {"event": {"name": ["calibrant.alarm"]}, "resource": {"id": ["calibrant.export.bot"]}}}
        return httpx.post(f"{prefect_env['PREFECT_API_URL']}/events/filter", json=named, timeout=60).json()["events"]

    assert sorted(event["payload"]["window"] for event in wait_until(alarms, pause=1)) == ["2026-W12", "2026-W13"]
    client = open_client(Store(tmp_path / "store"))
    runs = client.search_runs([client.get_experiment_by_name("monitor-bot").experiment_id])
    assert sorted(run.data.metrics["n"] for run in runs) == [600, 600, 600, 601]
    assert "a topic has grown" in str(runs) and "monitor_groups" in str(runs) and "cruise" not in str(runs)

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
        return "failures.log" in str(lines) and str([flow_runs, lines, found("events"), alarms()])

    assert "a topic has grown" in (everything := wait_until(told, pause=1)) and "cruise" not in everything


def test_refusals_that_the_reference_lacks_cost_only_their_own_share():
    (window, *_), fitted = traffic(1, 4000, 0.2), mixture()
    refused = replace(window, confidence=np.where(np.arange(4000) % 10, window.confidence, 0))
    before, after = fitted.estimate(window), fitted.estimate(refused)
    assert after.accuracy.value == pytest.approx(0.9 * before.accuracy.value, abs=0.015)
    assert after.oos_rate.value == pytest.approx(0.1 + 0.9 * before.oos_rate.value, abs=0.015)


@pytest.mark.parametrize(
    "cell",
    [
        "2026-03-13 10-30-00",
        "13.03.2026 10.30",
        "2026-03-13 10:30:00 +0000 UTC",
        "2026-03-13T11:30:00+01:00[Europe/Paris]",
        "Fri Mar 13 2026 11:30:00 GMT+0100 (Central European Standard Time)",
        "Mar 13, 2026 @ 10:30:00.123",
    ],
)
def test_times_as_programs_print_them(cell):
    assert read_time(cell, UTC)[0] == datetime(2026, 3, 13, 10, 30, tzinfo=UTC).timestamp()
    assert read_time("2026031310", UTC) == (NO_TIME, NO_TIME)


def test_a_rotated_log_is_not_skipped_in_silence(passing, tmp_path):
    (logs := tmp_path / "logs").mkdir()
    for name in ("a.csv", "a.csv.1", ".hidden"):
        (logs / name).write_text("time,text,predicted,score\n2026-04-06,hello,check_in,0.5\n")
    assert "1 file(s) were not read, such as a.csv.1" in str(passing(logs)[0].notes)
