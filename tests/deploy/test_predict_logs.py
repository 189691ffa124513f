"""`calibrant predict` on folders and vendors' logs."""

import json
import shutil

from helpers import ROOT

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
