"""Folders, zips and logs as logrotate and a crash leave them."""

import bz2
import gzip
import json
import lzma
import zipfile

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from calibrant.data import Reader
from calibrant.data.predictions.table import AnswerTable, read_answers
from calibrant.data.tables.own import OwnData
from calibrant.errors import InputError
from calibrant.files.columns import NotATable, id_column, text_columns, time_column
from calibrant.files.table import read_table, tables_in

TEXT = text_columns(None)


def lines(*texts):
    return "".join(json.dumps({"text": text, "more": {"a": 1}}, ensure_ascii=False) + "\n" for text in texts).encode()


def texts_in(path, **options):
    return [record.cells[0] for record in read_table(path, TEXT, **options)]


def as_log(path):
    """The texts, and in their midst the places of the lines that were left out."""
    found = []
    for record in read_table(path, TEXT, damaged=found.append):
        found.append(record.cells[0])
    return found


def zipped(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


ROTATED = {
    "bot.jsonl.10.gz": gzip.compress(lines("a")),
    "bot.jsonl.3.bz2": bz2.compress(lines("b")),
    "bot.jsonl.2.xz": lzma.compress(lines("c")),
    "bot.jsonl.1": lines("d"),
    "bot.jsonl": lines("e"),
    "web.csv-20260301.zst": pa.compress(b"Message\nf\n", "zstd", asbytes=True),
    "web.csv-20260302": b"id;utterance\n1;g\n",
    "x.log.2026-03-02_10": lines("h"),
    "y/000000.gz": gzip.compress(b"2026-03-02T10:00:00.000Z " + lines("i")),
    "y/new.jsonl": b"",
    "bot.jsonl.bak": lines("never"),
    "errors.log": b"Traceback (most recent call last):\n",
    "report.json": b'{"accuracy": 0.9}',
    ".hidden.jsonl": lines("never"),
}


@pytest.mark.parametrize("in_zip", [False, True])
def test_rotations_are_read_oldest_first_and_other_files_are_named(in_zip, tmp_path):
    (tmp_path / "logs/y").mkdir(parents=True)
    for name, content in ROTATED.items():
        (tmp_path / "logs" / name).write_bytes(content)
    path, said = zipped(tmp_path / "logs.zip", ROTATED) if in_zip else tmp_path / "logs", []
    assert texts_in(path, say=said.append) == list("abcdefghi")
    names = "bot.jsonl.bak, errors.log, report.json"
    assert said == [f"3 file(s) of {path.name} are no table of messages, and were skipped: {names}"]
    assert all(file.is_file() for file in tables_in(path))
    with pytest.raises(NotATable) as raised:
        texts_in(path / "report.json")
    assert "report.json" in raised.value.skipped


def test_a_table_whose_messages_have_another_name_is_not_skipped(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\na,x\n")
    (tmp_path / "b.csv").write_text("body,label\nb,x\n")
    with pytest.raises(InputError, match=r"b\.csv: no column is called 'text'"):
        texts_in(tmp_path)


WHOLE = lines("café")
DAMAGED = {
    "in_a_character.jsonl": (WHOLE + WHOLE[:14], ["café", 2]),
    "in_its_only_accent.jsonl": (lines("a") + WHOLE[:14], ["a", 2]),
    "after_a_brace.jsonl": (WHOLE + WHOLE[:-2], ["café", 2]),
    "first_line.jsonl": (WHOLE[5:] + WHOLE, [1, "café"]),
    "only_line.jsonl": (WHOLE[:9], [1]),
    "then_appended.jsonl": (WHOLE[:14] + WHOLE + WHOLE, [1, "café"]),
    "hole.jsonl": (b"\0" * 4096 + WHOLE + WHOLE, ["café", "café"]),
    "no_trailer.jsonl.gz": (gzip.compress(WHOLE * 2)[:-6], ["café", "café", 3]),
    "in_quotes.csv": (b'id,text\n1,a\n2,"b, and', ["a", 3]),
    "swallowing.csv": (b'id,text\n1,"a, and\n2,b\n3,"c\nd"\n4\nid,text\n5,e\n', [2, "b", "c\nd", 6, "e"]),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_a_logs_damaged_line_is_left_out_in_its_place(name, tmp_path):
    content, expected = DAMAGED[name]
    (tmp_path / name).write_bytes(content)
    assert as_log(tmp_path / name) == [f"{name}, line {each}" if isinstance(each, int) else each for each in expected]


@settings(max_examples=60)
@given(start=st.integers(0, 30), end=st.integers(0, 30))
def test_a_log_that_is_cut_anywhere_keeps_its_whole_lines(tmp_path_factory, start, end):
    path = tmp_path_factory.getbasetemp() / "cut.jsonl"
    content = lines("où est", "語 b", "😀 c", "é語😀")
    path.write_bytes(content[start : len(content) - end])
    assert as_log(path)[1:3] == ["語 b", "😀 c"] and len(as_log(path)) == 4


def test_a_cut_archive_of_labelled_rows_is_refused(tmp_path):
    (tmp_path / "t.jsonl.gz").write_bytes(gzip.compress(WHOLE * 2)[:-6])
    with pytest.raises(InputError, match="cut or damaged"):
        texts_in(tmp_path / "t.jsonl.gz")


def test_each_file_of_a_log_has_its_own_columns(tmp_path):
    (tmp_path / "1.csv").write_text("date,Timestamp,text,predicted,score,channel\nd,t1,a,x,0.5,web\nd,t2,b,x,,web\n")
    record = {"message_id": 7, "message": "c", "intent": {"name": "y", "confidence": 0.7}, "tags": ["u", "v"]}
    (tmp_path / "2.jsonl").write_text(json.dumps(record))
    damaged, keep = [], [time_column(), id_column()]
    answers = list(read_answers(AnswerTable(str(tmp_path)), ["x", "y"], keep=keep, damaged=damaged.append))
    assert [(each.kept, each.predicted, each.score) for each in answers] == [
        (("t1", ""), "x", 0.5),
        (("", "7"), "y", 0.7),
    ]
    assert [each.record.others for each in answers] == [{"date": "d", "channel": "web"}, {"tags": '["u", "v"]'}]
    assert damaged == ["1.csv, line 3"]


@pytest.mark.parametrize("limit", ["MOST_BYTES", "MOST_ROWS"])
@pytest.mark.parametrize("name", ["t.zip", "t.csv.gz", "nested.zip"])
def test_what_is_packed_has_a_folders_limits(name, limit, tmp_path, monkeypatch):
    content = b"text,label\n" + b"a,x\nb,y\n" * 2000
    zipped(tmp_path / "t.zip", {"a.csv": content[:8011], "b.csv": content[:8011]})
    zipped(tmp_path / "nested.zip", {"a.csv.gz": gzip.compress(content)})
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(content))
    monkeypatch.setattr(f"calibrant.data.tables.own.{limit}", 3000)
    with pytest.raises(InputError, match=r"is over \d GiB|over 3,000 rows"):
        OwnData("t", str(tmp_path / name)).load(Reader(None))
