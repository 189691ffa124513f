"""The monitor on what a predictor logged: no model runs, and the figures are of what was served."""

import gzip
import json
import shutil
import tracemalloc

import pandas
import pytest
from helpers import ROOT, sql

import calibrant
from calibrant.deploy.runtime.predictor import Predictor
from calibrant.errors import InputError
from calibrant.flows.monitor import final_state
from calibrant.monitoring import log_files, logs
from calibrant.monitoring.logs import LogFormat, read_logs

WEEKS = sorted((ROOT / "examples/logs").iterdir())


def served(export, weeks, folder, **options):
    """The lines that a predictor logs for the examples' messages, with the times at which those were sent."""
    rows = pandas.concat(map(pandas.read_csv, weeks))
    predictor = calibrant.load(export, log=folder / "served.jsonl", **options)
    predictor.predict(rows, ids=["m1"] * len(rows), keep=[{"channel": "web"}] * len(rows))
    lines = map(json.loads, predictor.log.path.read_text().splitlines())
    times = pandas.to_datetime(rows.time).dt.strftime("%Y-%m-%dT%H:%M:%S")
    predictor.log.path.unlink()
    stamped = (line | {"time": f"{time}.{row:06}Z"} for row, (line, time) in enumerate(zip(lines, times, strict=True)))
    return [json.dumps(line).encode() + b"\n" for line in stamped]


@pytest.fixture(scope="module")
def lines(platt_bots, tmp_path_factory):
    return served(platt_bots[0], WEEKS, tmp_path_factory.mktemp("served"))


def write(path, lines):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(gzip.compress(b"".join(lines)) if path.suffix == ".gz" else b"".join(lines))
    return path.parent


def figures(findings):
    return [(row["window"], row["n"], row["status"], row["accepted"], row["accuracy"]) for row in findings.windows]


def test_rotated_overlapping_and_cut_files_give_what_the_messages_give(passing, lines, tmp_path, monkeypatch):
    scored = passing(ROOT / "examples/logs")[0]
    monkeypatch.delattr(Predictor, "_answer")
    folder = write(tmp_path / "logs/decisions.jsonl.2.gz", lines[:900])
    write(folder / "decisions.jsonl.1", [lines[879][40:], *lines[880:1700], b'{"text": "caf\xc3'])
    write(folder / "decisions.jsonl", [b'{"id": {"a": 1}\n', *lines[1690:], b"\n", b'{"level": "info"}\n'])
    write(folder / "other.jsonl", [])
    (folder / "notes.pdf").write_bytes(b"%PDF")
    findings, _ = passing(folder)
    assert figures(findings) == figures(scored) and "cruise" in findings.now.latest["reason"]
    assert sum(row["unreadable"] for row in findings.windows) == 3
    assert all(words in str(findings.notes) for words in ("30 line(s) repeat", "3 line(s) cannot be read", "notes.pdf"))


@pytest.mark.slow
def test_a_decision_log_that_was_turned_into_a_table_is_not_scored_again(passing, lines, tmp_path, monkeypatch):
    monkeypatch.delattr(Predictor, "_answer")
    pandas.DataFrame(map(json.loads, lines[:600])).to_csv(tmp_path / "log.csv", index=False)
    assert figures(passing(tmp_path / "log.csv")[0]) == figures(passing(write(tmp_path / "a/b.jsonl", lines[:600]))[0])


@pytest.mark.slow
def test_exports_are_kept_apart_and_each_is_reported_as_it_served(passing, platt_bots, lines, tmp_path):
    old, new = platt_bots
    later = served(new, WEEKS[1:2], tmp_path)
    folder = write(tmp_path / "logs/decisions.jsonl", lines[:600])
    findings, _ = passing(folder, export=new)
    assert findings.now is None and final_state(findings).name == "Unjudged"
    shares = [sum(b'"decision": "accept"' in line for line in each) / 600 for each in (lines[:600], later)]
    assert figures(findings) == [("2026-W10", 600, "unjudged", shares[0], None)] and shares[0] > shares[1]

    (judged,) = passing(folder, export=old)[0].windows
    write(folder / "decisions.jsonl", lines[:600] + later)
    findings, _ = passing(folder, export=new)
    assert findings.windows[0] == judged and findings.windows[1]["accepted"] == shares[1]
    assert str(findings.now) == "ok since 2026-W11" and len(sql(tmp_path / "store", "FROM monitor_windows")) == 2


@pytest.mark.slow
def test_a_replaced_export_is_not_ok_for_ever_and_its_words_are_not_shown_without_texts(
    passing, platt_bots, lines, tmp_path
):
    later = served(platt_bots[1], WEEKS[1:], tmp_path)[::20]
    findings, _ = passing(folder := write(tmp_path / "logs/decisions.jsonl", lines[:600] + later), every="week")
    assert findings.windows[0]["status"] == "ok" and str(findings.now) == "unjudged since 2026-W11"
    assert "has served nothing since 2026-W11" in str(findings.notes)

    write(folder / "decisions.jsonl", lines[1800:] + later)
    assert "cruise" in str(passing(folder, every="week")[0])
    findings, _ = passing(folder, export=platt_bots[1], every="week", no_texts=True)
    assert findings.groups and "a topic near" in str(findings) and "cruise" not in str(findings)


@pytest.mark.slow
@pytest.mark.parametrize(("messages", "audited", "fewest"), [(450, 300, 5), (2400, 500, 150)])
def test_an_audit_leaves_a_new_topics_messages_to_learn_from(passing, lines, tmp_path, messages, audited, fewest):
    one_day = []
    for row, line in enumerate(map(json.loads, (2 * lines[1200:])[-messages:]), 1):
        reworded = {"text": f"{line['text']} {row}", "text_hash": None} if "cruise" in line["text"] else {}
        one_day.append(json.dumps(line | reworded | {"id": row, "time": "2026-03-23"}).encode() + b"\n")
    folder = write(tmp_path / "logs/decisions.jsonl", one_day)
    passing(folder, to_label=tmp_path / "round")
    audit, picked = (pandas.read_csv(tmp_path / "round" / name) for name in ("audit.csv", "worth-labelling.csv"))
    assert len(audit) == audited and not set(audit.text) & set(picked.text)
    assert picked.picked_because.str.contains("cruise").sum() >= fewest


@pytest.mark.slow
def test_rotation_neither_shortens_an_alarm_nor_replaces_a_whole_window_with_its_rest(passing, lines, tmp_path):
    passing(folder := write(tmp_path / "logs/decisions.jsonl", lines))
    findings, news = passing(write(folder / "decisions.jsonl", lines[2300:]), every="week")
    assert str(findings.now) == "alarm since 2026-W12" and findings.windows[0]["n"] == 600 and not news
    quiet = [line.replace(b"2026-03-0", b"2026-03-2") for line in lines[100:400]]
    (window,) = passing(write(folder / "decisions.jsonl", quiet), every="week")[0].windows
    assert (window["window"], window["n"]) == ("2026-W13", 300), "other messages at the same path are judged"


@pytest.mark.slow
def test_a_log_without_texts_is_judged_and_cannot_be_labelled(passing, platt_bots, tmp_path):
    quiet = served(platt_bots[0], WEEKS[:2], tmp_path, log_texts=False)
    # A third of the second week is new messages that the vendor takes for one intent, with little confidence.
    odd = {"label": "book_hotel", "confidence": 0.4, "decision": "clarify"}
    quiet[600::3] = [json.dumps(json.loads(line) | odd).encode() + b"\n" for line in quiet[600::3]]
    findings, _ = passing(folder := write(tmp_path / "logs/decisions.jsonl", quiet))
    assert [row["status"] for row in findings.windows] == ["ok", "alarm"]
    assert "a topic near book_hotel" in findings.now.latest["reason"]
    with pytest.raises(InputError, match="without texts"):
        passing(folder, to_label=tmp_path / "round")


@pytest.mark.slow
def test_an_audit_measures_what_was_served_and_keeps_the_callers_fields(passing, lines, tmp_path):
    folder = write(tmp_path / "logs/decisions.jsonl", lines)
    since = LogFormat(since="2026-03-23", where="channel == 'web'")
    passing(folder, since, to_label=tmp_path / "round")
    audit = pandas.read_csv(tmp_path / "round/audit.csv")
    assert audit.time.min() >= "2026-03-23" and set(audit.channel) == {"web"} and set(audit.id) == {"m1"}
    audit.assign(label=audit.predicted).to_csv(tmp_path / "round/audit.csv", index=False)
    (window,) = passing(folder, since, labels=tmp_path / "round")[0].windows
    assert (window["labelled"], window["measured_accepted_error"]) == (400, 0)
    assert window["status"] == "warning" and "cruise" in window["reason"], "the audit shows that the bound holds"
    with pytest.raises(InputError, match="no messages that --where keeps"):
        passing(folder, LogFormat(where="channel == 'app'"))


def test_a_file_that_is_rotated_while_it_is_read_gives_no_wrong_text(platt_bots, lines, tmp_path):
    folder = write(tmp_path / "logs/decisions.jsonl", lines[:50])
    with read_logs(folder, calibrant.load(platt_bots[0]), LogFormat(), print) as found:
        assert [each.answer.example for each in found.each()] == [(json.loads(line)["text"],) for line in lines[:50]]
        shutil.move(folder / "decisions.jsonl", folder / "decisions.jsonl.1")
        write(folder / "decisions.jsonl", lines[50:100])
        with pytest.raises(InputError, match="run again"):
            list(found.each())


@pytest.mark.slow
def test_memory_does_not_grow_with_the_lines(platt_bots, lines, tmp_path, monkeypatch):
    for module in (log_files, logs):
        monkeypatch.setattr(module, "ENTRIES_AT_ONCE", 500)
    predictor, peaks = calibrant.load(platt_bots[0]), []
    for copies in (2, 2, 20):
        many = [line.replace(b'"m1"', b'"m%d"' % copy) for line in lines[:500] for copy in range(copies)]
        folder = write(tmp_path / "logs/decisions.jsonl", many + many[:7])
        tracemalloc.start()
        with read_logs(folder, predictor, LogFormat(), print) as found:
            assert found.quarters[predictor.id].total() == len(many)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 9000 * log_files.ENTRY.itemsize / 2


@pytest.mark.parametrize(("down", "status"), [(30, "warning"), (200, "alarm"), (600, "alarm")])
def test_an_outage_is_named_and_is_in_no_estimate(down, status, passing, lines, tmp_path):
    outage = {"down": "no connection", "confidence": 0, "decision": "clarify", "in_scope": None}
    failed = [json.dumps(json.loads(line) | outage).encode() + b"\n" for line in lines[:down]]
    (window,) = passing(write(tmp_path / "a/log.jsonl", [*failed, *lines[down:600]]), every="week")[0].windows
    assert (window["n"], window["status"]) == (600, status) and f"was down for {down} messages" in window["reason"]
    if down < 600:
        (others,) = passing(write(tmp_path / "b/log.jsonl", lines[down:600]), every="week")[0].windows
        assert window["accuracy"] == pytest.approx(others["accuracy"])
