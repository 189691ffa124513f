"""Files as people really save them."""

import csv
import io
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import ClassLabel, Dataset
from helpers import plan_of, tiny_suite
from hypothesis import assume, given
from hypothesis import strategies as st

from calibrant.data import Reader
from calibrant.data.tables.own import OwnData
from calibrant.errors import InputError
from calibrant.files.columns import label_column, text_columns
from calibrant.files.table import read_table

ROWS = [("NA", "01"), ('say "hi", café; ok', "1"), ("two\nlines", "null"), ("=1+1 – €", "01")]
OBJECTS = [{"text": text, "label": label} for text, label in ROWS]


def delimited(rows=ROWS, header=("text", "label"), **options):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | options).writerows([header, *rows])
    return text.getvalue()


def read(path):
    return [record.cells for record in read_table(path, [*text_columns(None), label_column(None)])]


SAVED = {
    "clean.csv": delimited().encode(),
    "semicolons.csv": delimited(delimiter=";").encode(),
    "tabs.csv": delimited(delimiter="\t").encode(),
    "quoted.TSV": delimited(delimiter="\t", quoting=csv.QUOTE_ALL).encode(),
    "bom.csv": delimited().encode("utf-8-sig"),
    "utf16.csv": delimited().encode("utf-16"),
    "bare-utf16.csv": delimited().encode("utf-16-le"),
    "windows.csv": delimited().replace("\n", "\r\n").encode("cp1252"),
    "mac.csv": delimited().replace("\n", "\r").encode(),
    "title.csv": ('Export of "tickets, March\n\nsep=;\n' + delimited(delimiter=";")).encode(),
    "blank.csv": delimited([(), ("", ""), *ROWS, (" ", "")]).encode(),
    "header.csv": delimited(header=(" Message ", "INTENT")).encode(),
    "extra.csv": delimited([(i, *row[::-1], "") for i, row in enumerate(ROWS)], ("", "label", "text", "")).encode(),
    "rows.jsonl": "\n\n".join(map(json.dumps, OBJECTS)).encode("utf-8-sig"),
    "rows.json": json.dumps(OBJECTS, indent=1).encode("utf-16"),
    "wrapped.json": json.dumps({"version": 1, "data": OBJECTS}).encode(),
    "lines.json": "\n".join(map(json.dumps, OBJECTS)).encode(),
}


@pytest.mark.parametrize("name", SAVED)
def test_gives_the_rows_of_a_clean_file(name, tmp_path):
    (tmp_path / name).write_bytes(SAVED[name])
    assert read(tmp_path / name) == ROWS


def test_parquet_and_xlsx(tmp_path):
    pq.write_table(pa.Table.from_pylist(OBJECTS), tmp_path / "rows.parquet")
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes"])
    sheet = workbook.create_sheet("rows")
    for row in (["A title"], [], ["Text", "Label"], ROWS[0], (ROWS[1][0], 1.0), [], *ROWS[2:]):
        sheet.append(row)
    sheet["A8"].data_type = "s"
    workbook.save(tmp_path / "rows.xlsx")
    assert read(tmp_path / "rows.parquet") == read(tmp_path / "rows.xlsx") == ROWS
    workbook.copy_worksheet(sheet)
    workbook.save(tmp_path / "rows.xlsx")
    with pytest.raises(InputError, match="both hold rows"):
        read(tmp_path / "rows.xlsx")


def test_a_stray_quote_does_not_join_tsv_rows(tmp_path):
    (tmp_path / "rows.tsv").write_text('text\tlabel\n"so he said\ta\nfine"\tb\n')
    assert read(tmp_path / "rows.tsv") == [('"so he said', "a"), ('fine"', "b")]


@given(
    st.lists(st.tuples(*[st.text('ab,;\t"\n é', min_size=1).map("x{}".format)] * 2), max_size=5),
    st.sampled_from(",;\t|"),
)
def test_whatever_a_csv_writer_wrote_is_read_back(tmp_path_factory, rows, delimiter):
    # A TSV cell that holds both a tab and a line break can look like two rows with stray quotes.
    assume(delimiter != "\t" or not any("\t" in cell and "\n" in cell for row in rows for cell in row))
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_text(delimited(rows, delimiter=delimiter))
    assert read(path) == [(text.strip(), label) for text, label in rows]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b'text,label\n"two\nlines",a\nshort\n', "line 4 has 1 fields"),
        ("a.csv", b'text,label\nfine,a\n"never closed,b\nmore,c\n', "line 3: a quote is not closed"),
        ("a.csv", b"text,Text ,label\na,b,c\n", "both 'text' and 'Text '"),
        ("a.csv", b"body,label\nx,y\n", "name yours with `text`"),
        ("a.csv", b"", "no column"),
        ("a.csv", b"text,label\n" + b"x" * 1_000_001 + b",a", "line 2"),
        ("a.csv", b"PK\x03\x04\x14\x00\x08\xa7\x9b", "workbook"),
        ("a.jsonl", b'{"text": "a", "label": "b"}\n{"text": ', "line 2"),
        ("a.jsonl", b'{"text": ["a", "b"], "label": "c"}', "a cell holds several values"),
        ("a.json", b"[" * 100_000, "nested too deeply"),
        ("a.xlsx", b"text,label", "not readable as .xlsx"),
        ("a.parquet", b"text,label", "not readable as .parquet"),
        ("a.docx", b"", "cannot tell the format"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_ambiguous_file_names_itself_and_the_cause(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError) as raised:
        read(tmp_path / name)
    assert name in str(raised.value) and message in str(raised.value)


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(5 * 2**30)
    with pytest.raises(InputError, match="over 4 GiB"):
        OwnData("huge", str(tmp_path / "huge.csv")).load(Reader(None))


def test_one_file_is_split_by_label_and_nothing_is_dropped_uncounted(tmp_path):
    rows = [(f"text {i % 100}", ["01", "1", "other", "1"][i % 4]) for i in range(120)]
    (tmp_path / "t.csv").write_text(delimited([*rows, ("", "1"), ("unlabelled", " "), ("text", "label")]))
    (tmp_path / "strays.csv").write_text("text\n" + "".join(f"stray {i}\n" for i in range(10)))
    reader = Reader(None)
    corpus = OwnData(
        "t", str(tmp_path / "t.csv"), out_of_scope=["other"], out_of_scope_file=str(tmp_path / "strays.csv")
    ).load(reader)
    parts = [corpus.train, corpus.validation, corpus.test, corpus.out_of_scope_own, corpus.out_of_scope_test]
    repeats = reader.dropped.pop("a repeat of a validation text")
    assert corpus.label_names == ("01", "1") and sum(map(len, parts)) + repeats == 130
    assert repeats and len(set(corpus.validation.examples)) == len(corpus.validation)
    assert sum(len(set(part.examples)) for part in parts) == 110
    assert reader.dropped == {"no text in t.csv": 1, "no label in t.csv": 1, "a repeated header in t.csv": 1}


def test_new_rows_leave_the_old_ones_in_their_splits(tmp_path):
    def test_texts(count):
        (tmp_path / "t.csv").write_text(delimited([(f"text {i}", i % 3) for i in range(count)][::-1]))
        return set(OwnData("t", str(tmp_path / "t.csv")).load(Reader(None)).test.examples)

    assert len(test_texts(600)) == 120 and len(test_texts(600) & test_texts(660)) > 110


def test_thresholds_get_every_spare_row_and_never_assume_that_all_is_in_scope(tmp_path, tiny_model):
    (tmp_path / "t.csv").write_text(delimited([(f"text {i}", i % 3) for i in range(600)]))
    dataset = {"name": "t", "file": str(tmp_path / "t.csv")}
    suite = {"name": "t", "datasets": [dataset], "models": [str(tiny_model)], "calibration_size": 50}
    assert plan_of(suite).checkpoints[0].data.sets["spare_validation"].size == 70
    # A run that states no share out of scope still gives figures, and no share is assumed for its certificate.
    (planned,) = plan_of(suite | {"datasets": [dataset | {"out_of_scope": "2"}], "max_error": 0.03}).checkpoints
    assert {cell.step.spec.oos_rate for cell in planned.cells} == {None}


def test_pairs_from_any_hub_dataset(tmp_path):
    rows = Dataset.from_dict({"a": list("abcdefghijk"), "b": list("lmnopqrstuv"), "gold": [0, 1] * 5 + [-1]})
    (tmp_path / "some/pairs/default").mkdir(parents=True)
    rows.cast_column("gold", ClassLabel(names=["no", "yes"])).to_parquet(tmp_path / "some/pairs/default/train.parquet")
    corpus = OwnData("p", "train", hub="some/pairs", text=["a", "b"], label="gold").load(Reader(tmp_path))
    assert corpus.label_names == ("no", "yes") and corpus.train.paired and len(corpus.train) == 6


def test_doubtful_data_draws_warnings(tmp_path, tiny_model):
    train = [(f"train {i}", ["Refund", "refund ", "rare"][i % 3]) for i in range(30)]
    for name, rows in (("train", train), ("validation", [("v", "Refund")]), ("test", [*train[:3], ("t", "rare")])):
        (tmp_path / f"{name}.csv").write_text(delimited(rows))
    dataset = {"name": "t"} | {name: str(tmp_path / f"{name}.csv") for name in ("train", "validation", "test")}
    said = " ".join(
        problem.message
        for problem in plan_of({"name": "t", "datasets": [dataset], "models": [str(tiny_model)]}).problems
    )
    for warning in (
        "read as one class for 'Refund'",
        "3 row(s) left out: test text also in train",
        "validation has no rows of 'rare'",
        "only 1 rows",
        "needs out-of-scope rows",
    ):
        assert warning in said
    with pytest.raises(InputError, match="dac needs out-of-scope rows"):
        plan_of(tiny_suite(tiny_model, datasets=[dataset]))
