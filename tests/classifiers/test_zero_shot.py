"""Tables of intents, datasets without training rows, and the classifier that needs neither rows nor a server."""

import re

import numpy as np
import pytest
from helpers import INTENTS, ROOT, easy_rows, plan_of, record_run, sql, write_csv

import calibrant
from calibrant.data.tables.intents import Intents
from calibrant.errors import InputError
from calibrant.models.formats import DEFAULT_ENCODER, ENCODER, ModelRecord, open_model
from calibrant.signals import REFERENCE
from calibrant.suites.loading import suite_from_options

DESCRIBED = [("cancel", "cancel my flight"), ("hotel", "a hotel"), ("refund", "i need a refund")]


def suite(folder, model, intents=DESCRIBED, rows=None, **dataset):
    table = write_csv(folder / "intents.csv", intents, ("label", "description"))
    dataset = dataset or {"traffic": write_csv(folder / "traffic.csv", rows or easy_rows(200))}
    models = [{"id": str(model), "intents": table}]
    return {"name": "s", "datasets": [{"name": "bot", **dataset}], "models": models, "resamples": 20}


def planned(*arguments, **options):
    plan = plan_of(suite(*arguments, **options))
    return plan.checkpoints[0].checkpoint, " ".join(map(str, plan.problems))


def test_a_label_has_any_number_of_descriptions_in_any_spelling(tmp_path):
    lines = ["Intent;Description", "card_lost;My card  is gone", ";", "Card Lost;It was stolen", "TopUp;"]
    (tmp_path / "a.csv").write_text("\n".join([*lines, "card_lost;It was stolen", lines[0]]))
    intents = Intents.read(str(tmp_path / "a.csv"))
    assert intents.descriptions == {"card_lost": ("My card is gone", "It was stolen"), "TopUp": ()}
    assert intents.texts("TopUp") == ("top up",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("label,description\na,one\n,two\nb,three", "line 3 has a description and no label"),
        ("label,description\na,one\nA,two", r"has 1 intent\(s\)"),
        ("topic,description\na,one\nb,two", "call its columns `label` and `description`"),
        ("label,what it is\na,the first\nb,the second", "call its columns `label` and `description`"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(content, message, tmp_path):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        Intents.read(str(tmp_path / "a.csv"))


def test_without_training_rows_the_table_says_what_is_in_scope(tiny_model, tmp_path):
    rows = [(text, label.upper()) for text, label in easy_rows(200)]
    checkpoint, said = planned(tmp_path, tiny_model, [*DESCRIBED[:2], ("weather", "")], rows)
    assert checkpoint.classes.names == ("cancel", "hotel", "weather")
    outside = sum(label in ("OTHER", "REFUND") for _, label in rows)
    assert len(checkpoint.data.named["out_of_scope"]) == outside
    assert f"{outside} row(s) count as out of scope, since the table of intents lacks 'OTHER', 'REFUND'" in said
    with pytest.raises(InputError, match="has none of the data's labels"):
        planned(tmp_path, tiny_model, [("a", "one"), ("b", "two")])


def test_with_training_rows_every_class_is_described(tiny_model, tmp_path):
    table = [("Hotel", "a hotel"), ("weather", "the weather"), ("other", "anything else")]
    data = write_csv(tmp_path / "data.csv", easy_rows(200))
    checkpoint, said = planned(tmp_path, tiny_model, table, file=data, out_of_scope="other")
    assert checkpoint.classes.names == (*INTENTS, "weather") and "lacks 'cancel', 'refund'" in said
    assert checkpoint.data.train.size > 80


def test_a_model_that_learns_still_needs_training_rows(tiny_model, tmp_path):
    content = suite(tmp_path, tiny_model)
    content["models"].append({"name": "head", "id": str(tiny_model), "finetune": "head"})
    with pytest.raises(InputError, match="head needs training rows; add file, train or hub"):
        plan_of(content)


def test_the_flags_default_to_zero_shot():
    (model,) = suite_from_options(intents="intents.csv", traffic="traffic.csv").models
    assert (type(model).__name__, model.id) == ("ZeroShot", DEFAULT_ENCODER)
    for options, message in (
        ({"intents": "i.csv"}, "give them with --traffic"),
        ({"intents": "i.csv", "traffic": "t.csv", "head": True}, "--head does not go with --intents"),
        ({"endpoint": "http://127.0.0.1:1/v1", "model": "m", "traffic": "t.csv"}, "--endpoint needs --intents"),
    ):
        with pytest.raises(InputError, match=message):
            suite_from_options(**options)


def test_the_example_of_the_manual_is_planned(tiny_model, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(ROOT)
    (flags,) = re.findall(r"calibrant run (--name described .*)", (ROOT / "docs/models.md").read_text())
    assert "zero_shot" in cli("plan", *flags.split(), "--model", tiny_model, "--store", tmp_path / "store")[0]


@pytest.mark.parametrize("settings", [{}, {"reference_encoder": None}])
def test_a_null_reference_encoder_turns_off_the_second_opinion(settings, tiny_model, tmp_path):
    content = suite(tmp_path, tiny_model) | {"methods": ["dac_plus"]} | settings
    (cell,) = plan_of(content).checkpoints[0].cells
    assert any(signal.on == REFERENCE for signal in cell.step.signals) == (not settings)
    # The suite that repeats the run must mean the same.
    record_run(content | {"methods": ["uncalibrated"]}, tmp_path / "store")
    assert ("reference_encoder:" in calibrant.suite("s", store=tmp_path / "store")) == bool(settings)


@pytest.mark.slow
def test_it_answers_with_the_nearest_mean_under_noise_and_shifts(tiny_model, tmp_path):
    table = [*DESCRIBED, ("hotel", "book a room")]
    tables = {name: write_csv(tmp_path / f"{name}.csv", easy_rows(300, seed)) for seed, name in enumerate("ab")}
    content = suite(tmp_path, tiny_model, table, test=tables["a"], shifts={"later": tables["b"]}, out_of_scope="other")
    record_run(content | {"noise": {"keyboard": 1}, "seeds": [0, 1]}, tmp_path / "store")
    found = sql(tmp_path / "store", "SELECT DISTINCT eval_set FROM results WHERE method = 'dac_plus'")
    assert {row["eval_set"] for row in found} >= {"test", "keyboard-1", "later", "out_of_scope"}

    encoder = open_model(tiny_model, ModelRecord("", 32, kind=ENCODER.name))

    def embedded(texts):
        vectors = encoder.outputs([(text,) for text in texts])["embeddings"]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    means = np.array([embedded([name, *(d for label, d in table if label == name)]).mean(0) for name in INTENTS])
    texts = [text for text, _ in easy_rows(50, seed=5)]
    nearest = [INTENTS[k] for k in (embedded(texts) @ means.T / np.linalg.norm(means, axis=1)).argmax(1)]
    for method in ("ts", "dac_plus"):
        calibrant.export("s", tmp_path / method, method=method, store=tmp_path / "store", seed=0, texts=True)
        bot = calibrant.load(tmp_path / method)
        assert [each.label for each in bot.predict(texts)] == nearest and len(set(nearest)) > 1
        assert bot.predict(["book a room"])[0].nearest[0].text == "book a room"
        assert not (tmp_path / method / "reference").exists()
