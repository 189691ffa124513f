"""Several tables of training rows."""

from pathlib import Path

import pytest

from calibrant.cli.arguments import build_parser
from calibrant.cli.run import suite_of
from calibrant.data import Reader
from calibrant.errors import InputError
from calibrant.suites.loading import parse_suite, suite_from_options

FILES = {
    "old.csv": "utterance,intent\nwhere is it,late\nnot here,late\nMoney back,late\nrepay me,refund\nsing,refund\n",
    "traffic.csv": "utterance,intent\nhi,other\nstill waiting,late\n",
    "audit.csv": "time,text,predicted,label,channel\n"
    "1,money  back,late,Refund,web\n2,give it back,late,Refund,web\n3,what,late,,app\n4,sing,refund,other,web\n"
    "5,let me in,late,login,app\n6,not here,late,late,web\n7,never reached,late,,web\n",
}


@pytest.fixture(autouse=True)
def tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, content in FILES.items():
        Path(name).write_text(content)


def load(train=("old.csv", "audit.csv"), traffic="traffic.csv", **options):
    options = {"model": "a/b", "out_of_scope": "other"} | options
    reader = Reader(None)
    corpus = suite_from_options(train=train, traffic=traffic, **options).datasets[0].own.load(reader)
    return corpus.without_leaks(reader.dropped)


def trained(corpus):
    rows = zip(corpus.train.examples, corpus.train.labels, strict=True)
    return sorted((text, corpus.label_names[label]) for (text,), label in rows)


@pytest.mark.parametrize("columns", [{}, {"text": "utterance", "label": "intent"}])
def test_a_filled_audit_adds_rows_and_classes_and_overrules_old_labels(columns):
    corpus = load(**columns)
    assert trained(corpus) == [
        ("give it back", "refund"),
        ("let me in", "login"),
        ("money  back", "refund"),
        ("not here", "late"),
        ("not here", "late"),
        ("repay me", "refund"),
        ("where is it", "late"),
    ]
    assert corpus.out_of_scope_train.examples == [("sing",)]
    dropped = {reason: count for reason, count in corpus.dropped.items() if count}
    assert dropped == {"no label in audit.csv": 2, "an earlier table's label that audit.csv overrules": 2}
    assert any(note.startswith("audit.csv adds the class(es) 'login';") for note in corpus.notes)
    assert not any("two labels" in note for note in corpus.notes)


def test_the_order_of_the_tables_says_which_label_counts():
    assert ("Money back", "late") in trained(load(["audit.csv", "old.csv"]))


def test_a_blank_may_mean_out_of_scope():
    assert load(out_of_scope=["", "other"]).out_of_scope_train.examples == [("what",), ("sing",)]


def test_a_file_to_label_is_read_by_its_own_columns_whatever_the_logs_had():
    Path("old.csv").write_text(FILES["old.csv"].replace("intent", "topic"))
    Path("audit.csv").write_text("text,label,row_key,topic\nlet me in,login,m1,late\nhi,other,m2,late\n")
    corpus = load(traffic="audit.csv", text="utterance", label="topic")
    assert ("let me in", "login") in trained(corpus)
    assert corpus.traffic.labels.tolist() == [corpus.label_names.index("login"), -1]


def test_a_named_column_that_no_table_has_is_refused():
    with pytest.raises(InputError, match="no column is called 'intnet'"):
        load(traffic=None, label="intnet")


def test_flags_and_a_suite_give_the_same_tables():
    flags = ["run", "--name", "shop", "--train", "old.csv", "--train", "audit.csv", "--model", "a/b"]
    content = {"name": "shop", "datasets": [{"name": "shop", "train": ["old.csv", "audit.csv"]}], "models": ["a/b"]}
    assert suite_of(build_parser().parse_args(flags)).datasets == parse_suite(content, Path.cwd(), "suite").datasets
    with pytest.raises(InputError, match="twice; give each table once"):
        load(["old.csv", "./old.csv"])
