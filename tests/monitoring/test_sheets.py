"""Files to label: what is written comes back, however people and spreadsheets handle the file."""

import csv
import shutil
import stat
import zipfile
from types import SimpleNamespace

import pandas
import pytest
from helpers import ROOT, write_csv
from hypothesis import given
from hypothesis import strategies as st

from calibrant.data.hub import Reader
from calibrant.data.predictions.table import Answer, AnswerTable
from calibrant.data.tables.own import OwnData
from calibrant.deploy.runtime.answerers import GivenAnswers
from calibrant.deploy.runtime.manifest import TableColumns
from calibrant.errors import InputError
from calibrant.files.spreadsheet import _inert, as_typed
from calibrant.monitoring.sheets import is_as_written, read_audit, write_sheets

TEXTS = ["- refund please", "@bot hi", "+44 call me", "=1+1", "'=quoted", "-5", "two\nlines", "plain", "plain"]
COLUMNS = TableColumns("label", "score", (), ("other",), (0, 1))
VENDOR = SimpleNamespace(
    answerer=GivenAnswers(COLUMNS, ["hotel", "refund"]), manifest=SimpleNamespace(table=COLUMNS, takes_pairs=False)
)


@pytest.fixture
def audit(tmp_path):
    other = {"id": "m1", "channel": "web", "label": "hotel", "intent": "hotel", "confidence": 0.9, "message": "hi"}
    messages = [
        SimpleNamespace(key=f"m{n}", time=1773397800 + n, answer=Answer((text,), "hotel", 0.5, {}, ()), other=other)
        for n, text in enumerate(TEXTS)
    ]
    write_sheets(tmp_path / "round", messages, [(messages[0], "near the threshold")], VENDOR)
    return tmp_path / "round/audit.csv"


def fill(path, labels):
    rows = pandas.read_csv(path, dtype=str).assign(label=labels)
    rows.to_csv(path, index=False)
    return rows


def read(path):
    return read_audit(path, VENDOR, lambda _: None)


@given(st.text("'=+-@ \t1a"))
def test_the_guard_against_formulas_can_be_undone(text):
    assert as_typed(_inert(text)) == text


def test_texts_come_back_the_same_for_an_audit_and_for_training(audit):
    assert [stat.S_IMODE(path.stat().st_mode) for path in (audit.parent, audit)] == [0o700, 0o600]
    with audit.open(encoding="utf-8-sig", newline="") as file:
        assert [row["text"][0] for row in csv.DictReader(file)][:4] == ["'"] * 4
    fill(audit, "refund")
    assert [(row.key, *row.example) for row in read(audit.parent)] == [(f"m{n}", t) for n, t in enumerate(TEXTS)]
    trained = OwnData("bot", str(audit)).read(Reader(None)).train
    assert [(*row.example, row.label) for row in trained] == [(text, "refund") for text in TEXTS]


def test_the_logs_columns_are_kept_and_never_taken_for_the_files_own(audit):
    rows = fill(audit, "refund")
    assert {"id", "channel", "log_label", "log_intent", "log_confidence", "log_message"} < set(rows)
    assert {row.label for row in read(audit)} == {"refund"}
    table = AnswerTable(str(audit))
    found = table.columns(table.header(None, None), ["hotel", "refund"], None, needs_label=True)
    assert (found.label, found.predicted, found.score) == ("label", "predicted", "score")


def test_a_vendors_column_called_label_is_not_the_truth(tmp_path):
    write_csv(tmp_path / "log.csv", [("hi there", "hotel", 0.5)], ("text", "label", "score"))
    with pytest.raises(InputError, match="classifier's own answer"):
        read(tmp_path / "log.csv")
    write_csv(tmp_path / "log.csv", [("hi there", "hotel", "refund")], ("text", "label", "gold"))
    assert [row.label for row in read(tmp_path / "log.csv")] == ["refund"]


@pytest.mark.parametrize("dropped", [[], ["row_key"], ["row_key", "time"]])
def test_a_copy_counts_once_and_may_not_disagree(audit, dropped):
    rows = fill(audit, "refund").drop(columns=dropped)
    rows.to_csv(audit, index=False)
    rows[::-1].to_excel(audit.with_name("copy.xlsx"), index=False)
    rows.assign(label="").to_csv(audit.with_name("as it was.csv"), index=False)
    assert [row.label for row in read(audit.parent)] == ["refund"] * len(TEXTS)
    fill(shutil.copy(audit, audit.with_name("second opinion.csv")), "hotel")
    with pytest.raises(InputError, match="two labels"):
        read(audit.parent)


def test_a_skipped_row_is_kept_and_an_unlabelled_tail_is_not(audit):
    fill(audit, ["hotel", "", "hotel", *[""] * 6])
    notes = []
    assert [row.label for row in read_audit(audit, VENDOR, notes.append)] == ["hotel", "", "hotel"]
    assert "1 row(s) were skipped, such as round/audit.csv, line 3" in notes[0]


def test_an_audit_of_release_0_2_opens(tmp_path):
    with zipfile.ZipFile(ROOT / "tests/formats/release-0.2.zip") as archive:
        path = archive.extract("round-1/audit.csv", tmp_path)
    written, rows = pandas.read_csv(path), read(tmp_path / "round-1")
    assert [(row.key, *row.example, row.label) for row in rows] == [
        (None, *pair) for pair in zip(written.text, written.label, strict=True)
    ]
    assert rows[0].time == pandas.Timestamp(written.time[0]).timestamp()


@pytest.mark.parametrize(
    ("written", "saved", "is_same"),
    [
        *(("007", "7", True), ("1/2", "02-Jan", True), ("4915112345678", "4.91511E+12", True), ("true", "TRUE", True)),
        *(("thanks 👍", "thanks ??", True), ("cancel it", "cancel", False), ("007", "my order", False)),
        *(("where is it?", "when is it?", False), ("👍", "👎", False), ("order 12", "cancel 12", False)),
    ],
)
def test_an_edit_is_told_from_what_a_spreadsheet_does(written, saved, is_same):
    assert is_as_written((written,), (saved,)) == is_same
