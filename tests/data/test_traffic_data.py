"""Samples of traffic, shifts of the user's own, and tables of predictions."""

import csv
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from helpers import SHARED, needs_shared

from calibrant.cli.arguments import build_parser
from calibrant.cli.run import suite_of
from calibrant.data import DATASETS, Reader
from calibrant.data.predictions.table import AnswerTable, read_answers
from calibrant.data.predictions.traffic import load_answers
from calibrant.data.tables.own import OwnData
from calibrant.errors import InputError
from calibrant.suites.loading import load_suite, parse_suite, suite_from_options
from calibrant.suites.planned_data import Corpora

FILES = {
    "train.csv": "text,label\nwhere is it,late\nnot here,late\nmoney back,refund\nsing,other\n",
    "traffic.csv": "text,label\nhi,other\nstill waiting,late\nhi,other\nlet me in,login\n",
    "speech.csv": "text,label\nwear is it,late\nthing,other\nhuh,new\nmoney bag,refund\n",
    "strays.csv": "text\ndance\n",
}


@pytest.fixture(autouse=True)
def tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, content in FILES.items():
        Path(name).write_text(content)


def suite_with(dataset, model="a/b"):
    return parse_suite({"name": "s", "datasets": [{"name": "t"} | dataset], "models": [model]}, Path.cwd(), "suite")


def load(**dataset):
    reader = Reader(None)
    return suite_with(dataset).datasets[0].own.load(reader).without_leaks(reader.dropped)


def answered(content, columns=None, name="answers.csv", **dataset):
    Path(name).write_text(content)
    own = suite_with(dataset, {"predictions": name}).datasets[0].own
    return load_answers(own, AnswerTable(name, **columns or {}), Reader(None))


def test_traffic_is_kept_whole_and_all_of_train_trains():
    corpus = load(
        train="train.csv",
        test="speech.csv",
        traffic="traffic.csv",
        out_of_scope="other",
        out_of_scope_file="strays.csv",
    )
    assert (corpus.label_names, corpus.out_of_scope_labels) == (("late", "login", "refund"), ("other",))
    assert corpus.traffic.examples == [("hi",), ("still waiting",), ("hi",), ("let me in",)]
    assert (corpus.traffic.labels.tolist(), corpus.train.labels.tolist()) == ([-1, 0, -1, 1], [0, 0, 2])
    assert not len(corpus.validation) + len(corpus.test) + len(corpus.out_of_scope_test)
    assert corpus.out_of_scope_own.examples == [("sing",), ("dance",)]
    assert {name: read().labels.tolist() for name, read in corpus.shifts.items()} == {"test_table": [0, 2]}
    (warning,) = corpus.notes
    assert "train has no rows of 'login'" in warning


def test_traffic_that_was_trained_on_draws_a_warning():
    assert "4 of 4 traffic texts are also in train" in load(file="train.csv", traffic="train.csv").notes[0]


def test_rows_that_the_monitor_picked_are_no_sample_of_traffic():
    picked = "text,label,predicted,picked_because\nhi,late,late,near the threshold\n"
    with pytest.raises(InputError, match="not drawn at random"):
        answered(picked)
    with pytest.raises(InputError, match="not drawn at random"):
        load(train="train.csv", traffic="answers.csv")


def test_a_shift_keeps_its_in_scope_rows_and_changes_no_split():
    plain = load(file="train.csv", out_of_scope="other")
    corpus = load(file="train.csv", out_of_scope="other", shifts={"speech": "speech.csv"})
    rows = corpus.shifts["speech"]()
    assert (rows.examples, rows.labels.tolist()) == ([("wear is it",), ("money bag",)], [0, 1])
    assert (corpus.label_names, corpus.train.key) == (plain.label_names, plain.train.key)
    assert corpus.dropped["an unknown label in the shift speech"] == 1
    assert corpus.dropped["out of scope in the shift speech"] == 1


def test_a_built_in_dataset_takes_shifts(tmp_path):
    def travel(**keys):
        suite = {"datasets": [{"name": "travel", "shifts": {"mine": "mine.csv"}, **keys}], "models": ["a/b"]}
        (tmp_path / "suite.yaml").write_text(json.dumps(suite))
        return Corpora(load_suite(str(tmp_path / "suite.yaml")), None, 0).get("travel")

    plain = DATASETS.get("travel")(Reader(None))
    last, (trained,) = plain.label_names[-1], plain.train.examples[0]
    with (tmp_path / "mine.csv").open("w", newline="") as file:
        rows = [("said", "label"), ("new words", last.upper()), ("hm", "out_of_scope"), (trained, last), ("x", "?")]
        csv.writer(file).writerows([(*row, "more") for row in rows])
    corpus = travel(text="said")
    rows = corpus.shifts["mine"]()
    assert (rows.examples, rows.labels.tolist()) == ([("new words",)], [len(plain.label_names) - 1])
    assert corpus.train.key == plain.train.key
    assert sum(count for reason, count in corpus.dropped.items() if "the shift mine" in reason) == 3
    with pytest.raises(InputError, match="single texts, so name one column"):
        travel(text=["said", "more"])


@pytest.mark.parametrize("name", ["test", "Traffic", "noise_mean", "keyboard-3", "spare_validation", "calibration/a"])
def test_a_shift_cannot_take_one_of_our_names(name):
    with pytest.raises(InputError, match="call the shift something else"):
        load(file="train.csv", shifts={name: "speech.csv"})


def test_a_built_in_dataset_names_its_out_of_scope_labels():
    assert DATASETS.get("travel")(Reader(None)).out_of_scope_labels == ("out_of_scope",)


def test_refusals_and_scores_as_vendors_write_them():
    corpus, answers = answered(
        "message;intent;Predicted Intent;Confidence\n"
        "a;late;LATE;0,75\nb;refund;cancel;0.5\nc;other;refund;-1.204,5\n"
        "d;other;other;0.9\ne;late;nlu_fallback;1\nf;late;None;\ng;late;Default Fallback Intent;1\n"
        "h;late;refund;93 %\ni;;late;1\n",
        out_of_scope="other",
    )
    assert corpus.label_names == ("late", "refund") and not len(corpus.train)
    assert corpus.traffic.labels.tolist() == [0, 1, -1, -1, 0, 0, 0, 0]
    assert answers.predicted.tolist() == [0, -1, 1, -1, -1, -1, -1, 1]
    assert answers.scores.tolist() == [0.75, 0, -1204.5, 0, 0, 0, 0, 0.93] and answers.probabilities is None
    assert (answers.columns.predicted, answers.columns.score) == ("Predicted Intent", "Confidence")
    assert corpus.dropped["no label in answers.csv"] == 1
    assert corpus.notes[0].startswith("1 answer(s) in answers.csv, such as 'cancel', are neither a true label nor")


@pytest.mark.parametrize(
    ("header", "named"),
    [
        ("refund,late,other", None),
        ("prob_refund,prob_late,prob_other", None),
        ("m refund,m late,m other", "m"),
        ("m_refund,m_late,m_other", ["m_refund", "m_late", "m_other"]),
    ],
)
def test_a_column_of_probabilities_for_each_class(header, named):
    content = f"id,text,label,{header}\n1,a,late,0.2,0.7,0.1\n2,b,refund,0.6,,0.4\n3,c,other,0.1,0.1,0.8\n"
    corpus, answers = answered(content, {"probabilities": named}, out_of_scope="other")
    assert corpus.label_names == ("late", "refund") and answers.predicted.tolist() == [0, 1, -1]
    assert answers.scores.tolist() == [0.7, 0.6, 0]
    assert answers.probabilities.tolist() == [[0.7, 0.2], [0, 0.6], [0.1, 0.1]]


def test_a_table_may_have_no_score_and_its_labels_follow_the_rules():
    corpus, answers = answered("text,y_true,y_pred\na,1,1.0\nb,2.0,1\nc,2,-1\n", out_of_scope="-1")
    assert (corpus.label_names, answers.predicted.tolist(), answers.scores) == (("1", "2"), [0, 0, -1], None)
    assert "name it with `score`" in corpus.notes[0]


def test_a_log_with_no_true_labels_is_joined_to_traffic_by_text():
    said = [("Still  waiting", "late", 0.9), ("hi", "refund", 0.2), ("hi", "late", 0.3), ("unlabelled", "late", 1)]
    log = "\n".join(json.dumps({"text": t, "intent": {"name": name, "confidence": c}}) for t, name, c in said)
    corpus, answers = answered(log, name="log.jsonl", train="train.csv", traffic="traffic.csv", out_of_scope="other")
    assert corpus.traffic.examples == [("hi",), ("still waiting",), ("hi",), ("let me in",)] and len(corpus.train) == 3
    assert [corpus.label_names[i] for i in answers.predicted] == ["refund", "late", "late", "late"]
    # The message that the log lacks is met as its most confident answer, and wrong.
    assert answers.scores.tolist() == [0.2, 0.9, 0.3, 1] and corpus.traffic.labels.tolist() == [-1, 0, -1, -2]
    assert "1 row(s) of traffic have no answer, such as traffic.csv, line 5" in corpus.notes[0]


BLANKS = "text,label,predicted,score\na,,x,0.1\nb,x,x,0.2\n,y,x,0.3\nc, ,y,0.4\nd,y,y,0.5\ne,,x,0.6\nf,,x,0.7\n"


@pytest.mark.parametrize(("declared", "labels"), [({}, [-2, 0, -2, -2, 1]), ({"out_of_scope": ""}, [-1, 0, -2, -1, 1])])
def test_blanks_among_labels_stay_and_an_unlabelled_tail_goes(declared, labels):
    corpus, answers = answered(BLANKS, **declared)
    assert answers.scores.tolist() == [0.1, 0.2, 0.3, 0.4, 0.5]
    Path("train.csv").write_text("text,label\ng,x\nh,y\n")
    for each in (corpus, load(train="train.csv", traffic="answers.csv", **declared)):
        assert (each.traffic.labels.tolist(), each.label_names, each.out_of_scope_labels) == (labels, ("x", "y"), ())
        assert each.dropped["no label in answers.csv"] == 2
        said = " ".join(each.notes)
        assert "1 row(s) of traffic have no text, such as answers.csv, line 4; they count as wrong" in said
        assert ("2 row(s) of traffic have no label" in said) == ('--out-of-scope ""' in said) == (not declared)


def test_each_file_has_its_own_tail_and_a_turned_down_label_is_blank():
    Path("days").mkdir()
    for day in "12":
        Path(f"days/{day}.csv").write_text("text,label,answer\na,late,reject\nb,late,accept\nc,,\n")
    assert load(train="train.csv", traffic="days").traffic.labels.tolist() == [-2, 0, -2, 0]


def test_declared_blanks_are_out_of_scope_in_a_sorted_table_and_in_train():
    Path("sorted.csv").write_text("text,label\na,x\nb,y\nc,\n")
    flags = ["plan", "--train", "sorted.csv", "--traffic", "sorted.csv", "--model", "a/b", "--out-of-scope", ""]
    corpus = suite_of(build_parser().parse_args(flags)).datasets[0].own.load(Reader(None))
    assert corpus.traffic.labels.tolist() == [0, 1, -1] and corpus.out_of_scope_own.examples == [("c",)]


def test_a_vendors_spellings_of_a_label_are_one():
    content = "text,label,p_late,p_Late,p_refund,p_other\na,late,.3,.3,.4,0\nb,Refund,0,0,.1,.9\nc,Other,0,0,1,0\n"
    corpus, answers = answered(content, out_of_scope="OTHER")
    assert (corpus.label_names, corpus.traffic.labels.tolist()) == (("Refund", "late"), [1, 0, -1])
    assert answers.predicted.tolist() == [1, -1, 0] and answers.probabilities[0].tolist() == [0.4, 0.6]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label,predicted,score\na,x,x,1\nb,y,y,high\n", "line 3: the score in 'score' is not a finite number"),
        ("text,label,predicted,score\na,x,x,inf\n", "not a finite number"),
        ("text,label,predicted,score,confidence\na,x,x,1,1\n", "both 'score' and 'confidence' could be `score`"),
        ("text,label,guess\na,x,x\n", "name yours with `predicted`"),
        ("text,predicted\na,x\n", "name yours with `label`"),
        ("text,label,predicted\na,x,0\nb,y,1\n", "no predicted label .* is one of the true labels"),
        ("text,label,x,y\na,x,2.5,-1\nb,y,0,1\n", "not a probability"),
        ("text,label,predicted\n", "has no row"),
    ],
)
def test_an_unclear_table_of_predictions(content, message):
    with pytest.raises(InputError, match=message):
        answered(content)


def test_predict_streams_one_answer_a_row_from_an_unlabelled_table():
    Path("log.csv").write_text("id,text,intent,confidence\n7,a,Late,90%\n8,,other,1\n9,c,new,0.5\n")
    answers = read_answers(AnswerTable("log.csv"), ["late", "refund"], ["other"], keep=["id"])
    assert [(a.kept, a.example, a.predicted, a.score) for a in answers] == [
        (("7",), ("a",), "late", 0.9),
        (("8",), ("",), None, 0),
        (("9",), ("c",), "new", 0.5),
    ]


@needs_shared
@pytest.mark.parametrize("vendor", ["bert", "dialogflow", "haptik", "luis", "rasa"])
def test_real_vendors_tables_need_no_column_named(vendor):
    folder, outside = SHARED / "traffic/hint3/curekart", ["NO_NODES_DETECTED"]
    own = OwnData("t", str(folder / "train.csv"), out_of_scope=outside)
    corpus, answers = load_answers(own, AnswerTable(str(folder / f"predictions-{vendor}.csv")), Reader(None))
    assert (len(corpus.train), len(corpus.traffic), len(answers.scores)) == (600, 991, 991)
    assert round(np.mean(corpus.traffic.labels < 0), 2) == 0.54
    assert np.mean((answers.predicted == corpus.traffic.labels)[corpus.traffic.labels >= 0]) > 0.7


@pytest.mark.parametrize(
    ("dataset", "model", "message"),
    [
        ({"traffic": "traffic.csv"}, "a/b", "add file, train or hub"),
        ({}, {"predictions": "a.csv", "epochs": 2}, "epochs goes with id"),
        ({}, {"predictions": "a.csv", "id": "a/b"}, "predictions and id each name a classifier"),
        ({"file": "train.csv"}, {"id": "a/b", "score": "s"}, "score goes with predictions"),
    ],
)
def test_keys_that_do_not_go_together(dataset, model, message):
    with pytest.raises(InputError, match=message):
        suite_with(dataset, model)


def test_flags_make_a_suite_that_survives_being_stored():
    flags = ["plan", "--predictions", "answers.csv", "--score", "s", "--encoding", "gbk", "--out-of-scope", "other"]
    suite = suite_of(build_parser().parse_args(flags))
    assert (suite.name, suite.models[0].label, suite.noise) == ("answers", "answers", {})
    assert (suite.models[0].predictions, suite.models[0].score) == (str(Path("answers.csv").resolve()), "s")
    assert suite.datasets[0].own == OwnData("answers", out_of_scope=["other"], encoding="gbk")
    stored = parse_suite(json.loads(suite.model_dump_json(exclude_unset=True)), Path("/"), "stored")
    assert stored.coming_from(*suite.file) == suite == pickle.loads(pickle.dumps(suite))
    assert suite_from_options(train=Path("train.csv"), traffic="traffic.csv", model="a/b").name == "traffic"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"suite": "demo", "traffic": "t.csv"}, "--traffic is for running without a suite"),
        ({"data": "a.csv", "train": "b.csv", "model": "a/b"}, "keep one"),
        ({"data": "a.csv", "model": "a/b", "score": "s"}, "--score names a column of --predictions"),
        ({"traffic": "t.csv", "model": "a/b"}, "--train, --traffic and --model"),
    ],
)
def test_options_that_do_not_go_together(options, message):
    with pytest.raises(InputError, match=message):
        suite_from_options(**options)
