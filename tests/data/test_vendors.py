"""The files in vendors/ have the shapes of real ones, and each was misread or refused once."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from calibrant.data import Reader
from calibrant.data.predictions.table import AnswerTable, read_answers
from calibrant.data.predictions.traffic import load_answers
from calibrant.data.tables.own import OwnData
from calibrant.deploy.runtime.answerers import GivenAnswers, OwnModel, TableOptions
from calibrant.deploy.runtime.manifest import TableColumns
from calibrant.errors import InputError

VENDORS = Path(__file__).with_name("vendors")
TRAVEL = ("flight_status", "lost_baggage", "car_rental")
ASKED = ["has my plane left yet", "my suitcase never came out", "I need a hire car in Porto"]
SHOP = dict.fromkeys(("delivery", "refund", "stock"), 10)


def labelled(name, **options):
    """The rows of each label, the labels that are out of scope, and the reader with its counts."""
    reader = Reader(None)
    tables = OwnData("t", str(VENDORS / name), **options).read(reader)
    return tables.train, list(tables.out_of_scope_labels), reader


def answered(name, train=None, **options):
    own = OwnData("t", train and str(VENDORS / train), **options)
    return load_answers(own, AnswerTable(str(VENDORS / name)), Reader(None))


@pytest.mark.parametrize(
    "name",
    [
        "rasa_tracker.json",
        "cloudwatch.json",
        "query_results.jsonl",
        "detect_intent.jsonl",
        "lex_v2.jsonl",
        "luis_log.csv",
    ],
)
def test_a_log_gives_its_three_messages_and_answers(name, tmp_path):
    said = []
    messages = OwnModel(tmp_path / "absent", None).read(VENDORS / name, TableOptions(say=said.append))
    assert [each.example[0] for each in messages] == ASKED
    assert sum(line.startswith(f"{name} was read as ") for line in said) == 1
    # The run's own columns, which are those of Rasa, must not be taken in Dialogflow's records.
    vendor = GivenAnswers(TableColumns("intent.name", "intent.confidence", (), (), (0, 1)), TRAVEL)
    answers = [(*each.example, each.predicted, each.score) for each in vendor.read(VENDORS / name, TableOptions())]
    assert answers == list(zip(ASKED, TRAVEL, (0.93, 0.95, 0.91), strict=True))


def test_naming_the_text_keeps_the_layouts_answer():
    answers = read_answers(AnswerTable(str(VENDORS / "query_results.jsonl")), TRAVEL, text=["queryText"])
    assert tuple(each.predicted for each in answers) == TRAVEL


def test_a_compressed_rotation_is_read():
    assert len(list(read_answers(AnswerTable(str(VENDORS / "rotated")), TRAVEL))) == 6


@pytest.mark.parametrize(
    ("name", "outside"),
    [
        ("dialogflow_es", "Default Fallback Intent"),
        ("dialogflow_es.zip", "Default Fallback Intent"),
        ("watson_skill.json", "Irrelevant"),
        ("luis_app.json", "None"),
    ],
)
def test_a_project_gives_whole_phrases_and_its_own_out_of_scope_rows(name, outside):
    rows, found, reader = labelled(name)
    assert (Counter(row.label for row in rows), found) == (SHOP | {outside: 5}, [outside])
    assert {row.example for row in rows if row.label != outside} == {row.example for row in labelled("rasa_data")[0]}
    assert sum(" was read as " in line for line in reader.notes) == 1
    corpus = OwnData("t", str(VENDORS / name)).load(Reader(None))
    assert corpus.label_names == tuple(SHOP) and len(corpus.out_of_scope_own) + len(corpus.out_of_scope_test) == 5


@pytest.mark.parametrize(
    ("name", "label", "dropped"),
    [
        ("label_studio.csv", None, {"several labels in label_studio.csv": 6}),
        ("label_studio.json", None, {}),
        ("argilla_two_annotators.jsonl", None, {}),
        ("argilla_discarded.jsonl", None, {"no submitted label in argilla_discarded.jsonl": 5}),
        ("argilla_discarded.jsonl", "label.responses", {"no submitted label in argilla_discarded.jsonl": 5}),
        ("rasa_data", None, {}),
    ],
)
def test_a_labelling_tool_gives_the_labels_that_stand(name, label, dropped):
    rows, _, reader = labelled(name, label=label)
    assert (Counter(row.label for row in rows), reader.dropped) == (SHOP, dropped)


def test_a_label_that_does_not_stand_is_wrong_in_traffic():
    tables = OwnData("t", traffic=str(VENDORS / "label_studio.csv"), out_of_scope=[""]).read(Reader(None))
    assert Counter(row.lacks for row in tables.traffic) == {"": 30, "label": 6}


def test_labels_joined_by_a_mark_are_several(tmp_path):
    labels = ["a", "b", "a#b", "b | a", "C#", "a+b", "a, or not", '["a", "b"]', "['a']"]
    (tmp_path / "t.jsonl").write_text("\n".join(json.dumps({"text": each, "label": each}) for each in labels))
    rows, _, reader = labelled(tmp_path / "t.jsonl")
    assert [row.label for row in rows] == ["a", "b", "C#", "a+b", "a, or not", "a"]
    assert reader.dropped == {"several labels in t.jsonl": 3}


def test_the_other_files_of_rasas_folders_are_named():
    corpus, answers = answered("rasa_results")
    assert len(corpus.traffic) == 120 and np.mean(answers.predicted == corpus.traffic.labels) == 0.75
    assert any(line.endswith("were skipped: intent_report.json") for line in corpus.notes)
    assert labelled("rasa_data")[2].notes[0].endswith("were skipped: lookups/products.txt")
    assert any("--successes" in line for line in answered("rasa_results/intent_errors.json")[0].notes)


@pytest.mark.parametrize("name", ["pipeline.jsonl", "openai_batch.jsonl"])
def test_answers_in_lists_are_found(name):
    corpus, answers = answered(name)
    assert corpus.label_names == tuple(SHOP) and len(answers.predicted) == 30 and min(answers.predicted) == 0
    assert (answers.scores is None) == (name == "openai_batch.jsonl")


def test_no_match_is_a_refusal():
    corpus, answers = answered("cx_evals.csv")
    assert corpus.label_names == tuple(SHOP) and np.sum(answers.predicted < 0) == 5


def test_a_retrieval_intent_matches_its_sub_intents():
    corpus = OwnData("t", str(VENDORS / "retrieval/nlu.yml"), out_of_scope=["out_of_scope"]).load(Reader(None))
    assert corpus.label_names == ("faq/delivery", "faq/stock", "refund")
    assert len(corpus.out_of_scope_own) + len(corpus.out_of_scope_test) == 5
    corpus, answers = answered("retrieval/answers.json", "retrieval/nlu.yml", out_of_scope=["out_of_scope"])
    assert corpus.label_names == ("faq", "refund") and np.bincount(corpus.train.labels).tolist() == [20, 10]
    assert min(answers.predicted) == 0 and not any("no rows" in line for line in corpus.notes)


def test_a_class_and_its_subclass_in_one_table_stay_apart(tmp_path):
    (tmp_path / "t.csv").write_text("text,label\na,billing\nb,billing/refund\n")
    assert OwnData("t", str(tmp_path / "t.csv")).load(Reader(None)).label_names == ("billing", "billing/refund")


def test_each_file_of_predictions_has_its_own_columns(tmp_path):
    (tmp_path / "1-jan.csv").write_text("text,label,predicted,score\na,x,x,0.9\nb,y,x,0.2\n")
    (tmp_path / "2-feb.csv").write_text("confidence,message,gold,prediction\n0.8,c,y,y\n")
    (tmp_path / "3-mar.csv").write_text("text,label,predicted,score\n")
    corpus, answers = answered(tmp_path)
    assert (corpus.traffic.labels.tolist(), answers.predicted.tolist()) == ([0, 1, 1], [0, 0, 1])
    assert answers.scores.tolist() == [0.9, 0.2, 0.8]
    (tmp_path / "3-mar.csv").write_text("text,label,predicted,sureness\nd,x,x,1\n")
    with pytest.raises(InputError, match=r"`score`, and 3-mar\.csv has none"):
        answered(tmp_path)


def test_one_where_picks_from_the_tables_that_have_its_column(tmp_path):
    (tmp_path / "t.csv").write_text("text,label,predicted,site\na,refund,refund,eu\nb,stock,stock,us\n")
    corpus, _ = answered(tmp_path / "t.csv", "rasa_data", where="site == 'eu'")
    assert (corpus.traffic.examples, len(corpus.train)) == ([("a",)], 30)
    assert "rasa_data has no column 'site' for `where`, so all its rows were read" in corpus.notes
