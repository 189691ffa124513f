"""Intent data as its owners keep it. The files in tables/ were each misread or refused once."""

import json
import shutil
from collections import Counter
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calibrant.data import Reader
from calibrant.data.labels import class_names, match_label
from calibrant.data.predictions.table import AnswerTable
from calibrant.data.tables.own import OwnData
from calibrant.errors import InputError
from calibrant.files.columns import label_column, text_columns
from calibrant.files.table import read_table
from calibrant.text import clean_text, same_text

TABLES = Path(__file__).with_name("tables")


def read(path, text=None, label=None, **options):
    return [record.cells for record in read_table(path, [*text_columns(text), label_column(label)], **options)]


def texts_in(path, names=None):
    return [record.cells[0] for record in read_table(path, text_columns(names))]


def load(table, **options):
    reader = Reader(None)
    return OwnData("t", str(TABLES / table), **options).load(reader).without_leaks(reader.dropped)


def written(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize(
    "name", ["fasttext.txt", "nlu.yml", "rasa.json", "per_intent", "label_lists.jsonl", "side_note.csv"]
)
def test_every_form_gives_the_same_rows(name):
    rows = [(row["text"], row["label"]) for row in json.loads((TABLES / "array.jsonl").read_text())]
    assert read(TABLES / name) == read(TABLES / "array.jsonl") == rows


@pytest.mark.parametrize(("name", "encoding"), [("cp1250", "cp1250"), ("cp1251", "cp1251"), ("gbk", "gb18030")])
def test_a_legacy_encoding_is_read_and_named(name, encoding, tmp_path):
    legacy, said = TABLES / f"{name}.csv", []
    clean = written(tmp_path / "clean.csv", legacy.read_text(name))
    assert read(legacy, say=said.append) == read(clean, say=said.append)
    assert said == [f"{name}.csv is not UTF-8, and was read as {encoding}; if that is wrong, set `encoding`"]


@pytest.mark.parametrize(
    "text",
    ["it’s £5 – “ok”", "où est ma commande, déjà payée", "Größe ändern", "¿dónde está?", "não é", "på ønske"],  # noqa: RUF001
)
@pytest.mark.parametrize("rows_before", [20, 30_000])
def test_windows_1252_however_late_its_first_accent(text, rows_before, tmp_path):
    content = "text\tlabel\n" + "where is my parcel\tlate\n" * rows_before + f"{text}\tother\n"
    assert read(written(tmp_path / "t.tsv", content.encode("cp1252")))[-1] == (text, "other")


@pytest.mark.parametrize("encoding", ["cp1251", "gbk", "cp932", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(("english", "repeats"), [(300, 4), (2, 3000)])
def test_rows_in_another_script_among_english_ones(encoding, english, repeats, tmp_path):
    other = {"cp1251": "где моя посылка, верните деньги", "cp932": "荷物はどこですか、アカウント"}.get(
        encoding, "我的包裹在哪里"
    )
    texts = (["where is my parcel, which was due on the first Monday"] * english + [other]) * repeats
    assert texts_in(written(tmp_path / "t.tsv", "\n".join(["text", *texts]).encode(encoding))) == texts


def test_a_given_encoding_overrules():
    corpus = load("cp1251.csv", encoding="koi8-r")
    assert corpus.train.examples[0][0] in (TABLES / "cp1251.csv").read_text("koi8-r") and not corpus.notes
    with pytest.raises(InputError, match="line 2: this is not valid utf-8 text"):
        load("cp1251.csv", encoding="utf-8")
    with pytest.raises(InputError, match="unknown encoding 'russian'"):
        load("cp1251.csv", encoding="russian")


def test_a_file_in_two_encodings_is_refused_and_garbled_texts_are_cited(tmp_path):
    mixed = "text,label\nmon café est très bon,a\n".encode() + "mon café est très froid,b\n".encode("cp1252")
    with pytest.raises(InputError, match="line 2 is UTF-8, and other lines are not"):
        load(written(tmp_path / "t.csv", mixed))
    assert (
        "garbled, such as that at t.csv, line 2" in load(written(tmp_path / "t.csv", mixed.decode("cp1252"))).notes[0]
    )


def test_a_row_is_not_taken_for_the_header(tmp_path):
    path = written(tmp_path / "t.csv", "body,kind\nhello,greeting\nwhere is it,query\nbye,greeting\n")
    with pytest.raises(InputError, match="the header has 'body', 'kind'"):
        texts_in(path)
    assert texts_in(written(path, "Report,March\nid,message\n1,hello\n")) == ["hello"]


def test_columns_by_number_where_there_is_no_header(tmp_path):
    with pytest.raises(InputError, match="header is missing"):
        read(TABLES / "no_header.tsv")
    assert read(TABLES / "no_header.tsv", ["2"], "1") == read(TABLES / "fasttext.txt")
    assert read(written(tmp_path / "t.csv", "2;a, b\n1;c\n1;d\n"), ["2"], "1") == [
        ("a, b", "2"),
        ("c", "1"),
        ("d", "1"),
    ]
    # pandas numbers columns that have no names.
    assert read(written(tmp_path / "t.csv", ",0,1\n0,a,b\n"), ["0"], "1") == [("a", "b")]


def test_one_column_gives_a_record_for_each_row_even_an_empty_one(tmp_path):
    assert texts_in(written(tmp_path / "t.csv", 'text\nfirst\n""\n"  "\nlast\n\n')) == ["first", "", "", "last"]


def test_rasas_marks_and_other_blocks_are_left_out(tmp_path):
    written(tmp_path / "stories.yml", "stories:\n- story: happy\n")
    written(
        tmp_path / "nlu/travel.yml",
        """version: "3.1"
nlu:
- intent: 1.10
  examples: |
    - to [Paris](city) from [NY]{"entity": "city", "value": "New York"}
    - [two][{"entity": "a"}, {"entity": "b"}] seats [maybe] (or not)
- synonym: New York
  examples: |
    - NY
- intent: no
  examples:
  - text: |
      not [today](day:now)
    metadata: {sentiment: sad}
""",
    )
    assert read(tmp_path, ["sentence"], "gold") == [
        ("to Paris from NY", "1.10"),
        ("two seats [maybe] (or not)", "1.10"),
        ("not today", "no"),
    ]


def test_splits_come_from_keys_or_from_a_folders_files(tmp_path):
    content = json.loads((TABLES / "splits.json").read_text())
    for split, rows in content.items():
        written(tmp_path / f"folder/{split}.jsonl", "\n".join(map(json.dumps, rows)))
    keyed = str(TABLES / "splits.json")
    for corpus in (load("splits.json"), load(tmp_path / "folder"), load("splits.json", validation=keyed, test=keyed)):
        found = [[text for (text,) in rows.examples] for rows in (corpus.train, corpus.validation, corpus.test)]
        assert found == [[text for text, _ in rows] for rows in content.values()]
    clinc = written(tmp_path / "clinc.json", json.dumps(content | {"oos_test": [["sing", "oos"]]}))
    assert load(clinc, out_of_scope=["oos"]).out_of_scope_test.examples == [("sing",)]
    shutil.copy(TABLES / "ints.csv", tmp_path / "folder")
    with pytest.raises(InputError, match="'ints', which is not one"):
        load(tmp_path / "folder")


@pytest.mark.parametrize("orient", ["columns", "records", "split", "table", "values"])
def test_json_as_pandas_writes_it(orient, tmp_path):
    pd.DataFrame({"text": ["a", "b"], "label": ["x", "y"]}).to_json(tmp_path / "t.json", orient=orient)
    assert read(tmp_path / "t.json") == [("a", "x"), ("b", "y")]


@pytest.mark.parametrize(
    ("name", "dropped"),
    [
        ("prodigy.jsonl", {"the answer is reject or ignore in prodigy.jsonl": 30}),
        ("missing_key.jsonl", {"no label in missing_key.jsonl": 1}),
    ],
)
def test_rows_that_are_no_examples_are_dropped_and_counted(name, dropped):
    assert {reason: count for reason, count in load(name).dropped.items() if count} == dropped


def test_one_line_of_json_lines_is_one_row(tmp_path):
    assert texts_in(written(tmp_path / "t.jsonl", '{"message": "hi", "tags": ["a", "b"]}')) == ["hi"]


def test_a_column_called_answer_may_be_the_label(tmp_path):
    path = written(tmp_path / "t.csv", "text,answer\na,accept\nb,reject\n")
    assert load(path, label="answer").label_names == ("accept", "reject")


def test_escapes_in_a_workbook_are_decoded(tmp_path):
    assert "my parcel\nlate again" in texts_in(TABLES / "line_breaks.xlsx")
    workbook = openpyxl.Workbook()
    for text in ("text", "a_x0009_b _xD83D__xDE00_ _xD83D_"):
        workbook.active.append([text])
    workbook.save(tmp_path / "t.xlsx")
    assert texts_in(tmp_path / "t.xlsx") == ["a\tb 😀 ?"]


def test_spellings_of_one_label_are_one_class():
    assert load("mixed_floats.csv").label_names == ("0", "1", "2")
    assert load("floats.csv", test=str(TABLES / "ints.csv")).label_names == ("0", "1", "2")
    assert load("floats.csv", out_of_scope=["2"]).label_names == ("0.0", "1.0")
    assert load("label_forms.csv").label_names == ("livré", "login", "refund")
    apart = ["-1", "01", "1", "1.1", "1.10", "10", "12", "1_2", "?", "A", "A+", "A-", "C", "C#", "_"]
    assert sorted(set(class_names([*apart, "1.00", "10.0"]).values())) == apart


@pytest.mark.parametrize(
    ("label", "position"), [("1.0", 1), ("01", 0), ("livre\u0301", 2), ("3.00", 3), ("Refund", 4), ("1.10", None)]
)
def test_a_models_labels_are_matched_by_the_same_rules(label, position):
    assert match_label(label, ["01", "1", "livré", "LABEL_3", "REFUND", "1.1"]) == position


@pytest.mark.parametrize(
    ("name", "out_of_scope", "warning"),
    [
        ("label_forms.csv", [], "read as one class for 'livré', 'refund'"),
        ("conflicts.csv", [], "15 text(s) have two labels, such as that at conflicts.csv, line 2 and at conflicts.csv"),
        ("side_note.csv", [], "1 note(s) in a column with no name"),
    ],
)
def test_doubtful_labels_draw_a_warning_with_an_example(name, out_of_scope, warning):
    (said,) = load(name, out_of_scope=out_of_scope).notes
    assert warning in said


@pytest.mark.parametrize("twin", ["Order Status", "order  status ", "ORDER_STATUS", "order-status.", "orderStatus"])
def test_a_label_is_one_class_in_every_table_and_is_spelt_as_in_train(twin, tmp_path):
    train = written(tmp_path / "train.csv", "text,label\na,order status\nb,refund\nc,other\n")
    rows = written(tmp_path / "rows.csv", f"text,label\nd,{twin}\ne,{twin}\nf,Other\ng,OTHER \nh,Refund\n")
    corpus = load(train, traffic=str(rows), shifts={"s": str(rows)}, out_of_scope=["oTher"])
    assert (corpus.label_names, corpus.out_of_scope_labels) == (("order status", "refund"), ("other",))
    assert corpus.traffic.labels.tolist() == [0, 0, -1, -1, 1] and corpus.shifts["s"]().labels.tolist() == [0, 0, 1]
    assert match_label(twin, ["refund", "order status"]) == 1


def test_minus_one_is_a_class_only_on_a_scale_with_a_sign(tmp_path):
    with pytest.raises(InputError, match="has the label -1; name it with `out_of_scope`"):
        load("minus_one.csv")
    assert load("minus_one.csv", out_of_scope=["-1"]).label_names == ("0", "1", "2")
    corpus = load(written(tmp_path / "t.csv", "text,label\na,-1\nb,0\nc,1\n"))
    assert corpus.label_names == ("-1", "0", "1") and "'-1' is taken for a class" in corpus.notes[0]


def spread(corpus):
    parts = (corpus.train, corpus.validation, corpus.test, corpus.out_of_scope_own, corpus.out_of_scope_test)
    return [[same_text(*example) for example in rows.examples] for rows in parts]


def test_twins_stay_on_one_side_of_our_splits(tmp_path):
    strays = written(tmp_path / "s.csv", "text\n" + "".join(f"stray {i}\nSTRAY  {i}\n" for i in range(20)))
    corpus = load("case_twins.csv", out_of_scope_file=str(strays))
    parts = spread(corpus)
    assert sum(len(set(part)) for part in parts) == len(set().union(*parts))
    assert len(parts[1]) == len(set(parts[1])) and (len(parts[3]), len(parts[4])) == (10, 10)
    assert set(+Counter(corpus.dropped)) == {"a repeat of a validation text", "a repeat of an out-of-scope text"}


def test_a_split_without_twins_keeps_the_keys_of_stored_models(tmp_path):
    rows = "".join(f"text {i % 90},{['b', 'A', 'other'][i % 3]}\n" for i in range(120))
    corpus = load(written(tmp_path / "t.csv", f"text,label\n{rows}"), out_of_scope=["other"])
    parts = (corpus.train, corpus.validation, corpus.test, corpus.out_of_scope_own, corpus.out_of_scope_test)
    assert [rows.key[:8] for rows in parts] == ["c81d9fec", "805c7755", "571bfe2e", "73f78c86", "aff4e50c"]


def test_training_texts_neither_calibrate_nor_test(tmp_path):
    def table(name, rows):
        return str(written(tmp_path / f"{name}.csv", "text,label\n" + rows.replace(";", "\n")))

    seen = "A,x;b  B,y;sing,x;SING,other;a,other;"
    corpus = load(
        table("train", "a,x;b b,y;sing,other;Sing,other"),
        validation=table("validation", f"{seen}v,x;V,x;T,y;hum,other;Hum,other;DANCE,other"),
        test=table("test", f"{seen}t,y;t,y;dance,other"),
        shifts={"s": table("shift", "A,x;s,y")},
        out_of_scope=["other"],
    )
    assert spread(corpus) == [["a", "b b"], ["v"], ["t", "t"], ["sing", "hum"], ["dance"]]
    assert corpus.shifts["s"]().examples == [("s",)] and corpus.dropped["also in train, in the shift s"] == 1
    assert corpus.dropped["test text also in train"] == 5


MESSAGE = "my card 4111 was stolen"


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("t.csv", f"{MESSAGE},fraud\nhello,greeting\n", {}),
        ("t.csv", "stolen,fraud\nlost,fraud\n", {}),
        ("t.json", json.dumps({MESSAGE: "fraud"}), {}),
        ("t.yml", f"nlu:\n- intent: a\n  examples: {MESSAGE}\n  examples: {MESSAGE}\n", {}),
        ("t.csv", f"text,label\nfraud,{MESSAGE}\nfraud,{MESSAGE}\ngreeting,hello\n", {}),
        ("t.csv", f"text,label\nfraud,{MESSAGE}\ngreeting,hello\n", {"out_of_scope": ["other"]}),
        ("t.csv", f"text,label\n{MESSAGE} cafÃ©,a\n{MESSAGE} cafÃ©,b\n", {}),
    ],
)
def test_no_warning_or_error_quotes_a_message(name, content, options, tmp_path):
    try:
        said = " ".join(load(written(tmp_path / name, content), **options).notes)
    except InputError as error:
        said = str(error)
    assert name in said and "stolen" not in said


def test_a_hub_dataset_has_its_own_default_config(tmp_path, monkeypatch):
    import datasets

    rows, asked = datasets.Dataset.from_dict({"text": list("abcdef"), "label": [0, 1] * 3}), []
    monkeypatch.setattr(datasets, "load_dataset", lambda _, config, split: asked.append(config) or rows)
    (tmp_path / "some/reviews/plain_text").mkdir(parents=True)
    rows.to_parquet(tmp_path / "some/reviews/plain_text/train.parquet")
    own = OwnData("t", "train", hub="some/reviews")
    assert own.load(Reader(tmp_path)).train.key == own.load(Reader(None)).train.key and asked == [None]


@given(st.text(st.characters() | st.sampled_from("\r\n \ud83d")))
def test_clean_text_is_safe_to_encode_and_to_clean_again(text):
    cleaned = clean_text(text)
    assert cleaned.encode().decode() == cleaned.strip() == clean_text(cleaned) and "\r" not in cleaned


def test_a_log_that_is_being_written_loses_only_its_unfinished_line(tmp_path):
    whole, said = '{"text": "a", "label": "x"}\n{"text": "b", "label": "y"}\n', []
    log = written(tmp_path / "log.jsonl", whole + '{"text": "c')
    assert [record.cells for record in read_table(log, text_columns(None), say=said.append)] == [("a",), ("b",)]
    assert said == ["line 3 of log.jsonl, its last, is unfinished and was left out"]
    with pytest.raises(InputError, match="line 3"):
        read(log)
    with pytest.raises(InputError, match="line 3"):
        texts_in(written(log, whole + '{"text": "c\n' + whole))


@pytest.mark.parametrize("name", ["Confidence (%)", "score %", "confidence"])
def test_a_score_is_found_with_its_unit(name):
    assert AnswerTable("t.csv").columns(["label", "predicted", name], [], None, True).score == name
