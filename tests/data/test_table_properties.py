"""For each reader: what is written reads back the same, and a damaged file gives rows or one of our errors."""

import csv
import io
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from calibrant.data import Reader
from calibrant.data.tables.own import OwnData
from calibrant.errors import InputError
from calibrant.files.columns import label_column, text_columns
from calibrant.files.table import read_table
from calibrant.suites.loading import load_suite


def delimited(rows, delimiter, encoding):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("text", "label"), *rows])
    return text.getvalue().encode(encoding)


def objects(rows):
    return [{"text": text, "label": label} for text, label in rows]


def parquet(rows):
    pq.write_table(pa.Table.from_pylist(objects(rows)), file := io.BytesIO())
    return file.getvalue()


def workbook(rows):
    book = openpyxl.Workbook()
    for row in [("text", "label"), *rows]:
        book.active.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


def rasa(rows):
    blocks = (
        f"- intent: {json.dumps(label, ensure_ascii=False)}\n  examples: |\n    - {text}\n" for text, label in rows
    )
    return f"nlu:\n{''.join(blocks)}".encode()


WRITERS = {
    "t.csv": lambda rows: delimited(rows, ",", "utf-8"),
    "excel.csv": lambda rows: delimited(rows, ";", "utf-8-sig"),
    "t.tsv": lambda rows: delimited(rows, "\t", "utf-16"),
    "t.jsonl": lambda rows: "\n".join(json.dumps(row, ensure_ascii=False) for row in objects(rows)).encode(),
    "t.json": lambda rows: json.dumps(objects(rows), indent=1).encode(),
    "splits.json": lambda rows: json.dumps({"train": rows[:1], "test": rows[1:]}).encode(),
    "rasa.json": lambda rows: json.dumps({"rasa_nlu_data": {"common_examples": objects(rows)}}).encode(),
    "nlu.yml": rasa,
    "fasttext.txt": lambda rows: "".join(f"__label__{label} {text}\n" for text, label in rows).encode(),
    "t.parquet": parquet,
    "t.xlsx": workbook,
}
TEXTS = st.text("ab ,;:#-\"'\\éж語😀", max_size=12).map("x{}y".format)
LABELS = st.sampled_from(["01", "1", "1.10", "NA", "null", "no", "livré", "a,b", "2026-13-45"])
EDITS = st.lists(
    st.tuples(st.floats(0, 1), st.integers(0, 6), st.binary(max_size=3) | st.sampled_from([b'"', b"\n", b"[", b"*"])),
    min_size=1,
    max_size=3,
)


def damaged(content, edits):
    for where, length, replacement in edits:
        start = int(where * len(content))
        content = content[:start] + replacement + content[start + length :]
    return content


@pytest.mark.parametrize("name", WRITERS)
@settings(max_examples=25)
@given(rows=st.lists(st.tuples(TEXTS, LABELS), min_size=1, max_size=4))
def test_what_is_written_reads_back(name, tmp_path_factory, rows):
    path = tmp_path_factory.getbasetemp() / name
    path.write_bytes(WRITERS[name](rows))
    assert [record.cells for record in read_table(path, [*text_columns(None), label_column(None)])] == rows


@pytest.mark.parametrize("name", WRITERS)
@settings(max_examples=25)
@given(edits=EDITS)
def test_a_damaged_table_gives_rows_or_one_line(name, tmp_path_factory, edits):
    path = tmp_path_factory.getbasetemp() / name
    path.write_bytes(damaged(WRITERS[name]([(f"café {i}", "ab"[i % 2]) for i in range(8)]), edits))
    try:
        corpus = OwnData(name, str(path)).load(Reader(None))
    except InputError as error:
        assert name in str(error) and "\n" not in str(error)
    else:
        assert len(corpus.train) and all(text.strip().encode() for (text,) in corpus.train.examples)


@given(edits=EDITS)
def test_a_damaged_suite_gives_a_suite_or_one_line(tmp_path_factory, edits):
    content = b"datasets: [{name: t, file: t.csv, shifts: {a: b.csv}}]\nmodels:\n- &m {id: a/b, epochs: 2}\nseeds: 1\n"
    path = tmp_path_factory.getbasetemp() / "damaged.yaml"
    path.write_bytes(damaged(content, edits))
    try:
        assert load_suite(str(path)).models
    except InputError as error:
        assert path.name in str(error) and "\n" not in str(error)
