"""Folders of vendors' logs, as `calibrant predict` and the monitor read them."""

import json
import shutil

import pytest
from helpers import ROOT

import calibrant
from calibrant.monitoring.logs import LogFormat, read_logs

VENDORS = ROOT / "tests/data/vendors"


def test_a_folder_of_unlike_logs_is_one_table(cli, vendor_bot, tmp_path):
    shutil.copytree(VENDORS / "rotated", logs := tmp_path / "logs")
    for name in ("cloudwatch.json", "rasa_tracker.json", "rasa_results/intent_report.json"):
        shutil.copy(VENDORS / name, logs)
    out, where = tmp_path / "out.jsonl", "contains(text, 'plane')"
    result = cli("predict", vendor_bot[0], logs, "--out", out, "--keep", "time", "--where", where)
    rows = list(map(json.loads, out.read_text().splitlines()))
    assert [(row["text"], row["label"]) for row in rows] == [("has my plane left yet", "flight_status")] * 4
    assert [row["time"] for row in rows[2:]] == ["2026-03-02T10:00:00.000Z", "1772445601.25"]
    assert "were skipped: intent_report.json" in str(result) and "logs was read as Lex V2" in str(result)


@pytest.mark.parametrize(
    ("name", "first"),
    [("cloudwatch.json", 1772445600), ("rasa_tracker.json", 1772445601), ("luis_log.csv", 1773396000)],
)
def test_a_layouts_time_reaches_the_monitor(name, first, vendor_bot):
    with read_logs(VENDORS / name, calibrant.load(vendor_bot[0]), LogFormat(), print) as logs:
        assert [message.time for message in logs.each()] == [first, first + 60, first + 120]


def test_a_layouts_id_makes_overlapping_files_count_once(vendor_bot, tmp_path):
    lines = (VENDORS / "detect_intent.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "bot.jsonl.1").write_text("".join(lines[:2]))
    (tmp_path / "bot.jsonl").write_text("".join(lines[1:]))
    with read_logs(tmp_path, calibrant.load(vendor_bot[0]), LogFormat(), print) as logs:
        assert [message.other["id"] for message in logs.each()] == ["0", "1", "2"]
