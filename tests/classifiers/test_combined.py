"""A combination: what it learns from, whom it asks, and what its export does without an answer."""

import csv
import json
from collections import Counter
from itertools import compress
from random import Random

import numpy as np
import pytest
from fastapi.testclient import TestClient
from helpers import INTENTS, built_once, easy_rows, plan_of, record_run, sql, with_answers, write_csv
from llm_server import llm_entry, stand_in

import calibrant
from calibrant.calibration.combining import Lesson, fit_combination
from calibrant.calibration.partition import Partition
from calibrant.dashboards.report import build_report
from calibrant.deploy.runtime.server import create_app
from calibrant.errors import InputError
from calibrant.outputs.columns import ASKED, FOLD, NO_FOLD
from calibrant.outputs.combination import Messages
from calibrant.storage.runs.resolve import open_outputs
from calibrant.storage.store import Store
from calibrant.suites.loading import suite_from_options
from calibrant.suites.provenance import pinned_suite

QUARTER = {"model": "team", "training": "ask=0.25"}


def traffic():
    chance, pool = Random(0), easy_rows(300, seed=1)
    return [*chance.choices(pool, [1 / rank for rank in range(1, 301)], k=300), *easy_rows(400, seed=2)]


def vendor_suite(folder, encoder, rows, header=("text", "label", "predicted", "score"), ask=0.25, **dataset):
    tables = {"train": write_csv(folder / "train.csv", easy_rows(100)), "out_of_scope": "other"}
    models = [
        {"name": "vendor", "predictions": write_csv(folder / "answers.csv", rows, header)},
        {"name": "team", "combine": ["vendor"], "ask": {"vendor": ask}},
    ]
    settings = {"reference_encoder": str(encoder), "methods": ["dac_plus"], "resamples": 20}
    return {"name": "bot", "datasets": [{"name": "bot", **tables, **dataset}], "models": models, **settings}


@pytest.fixture(scope="session")
def cascade(tmp_path_factory, tiny_model):
    """A store with a run that states no error, and a certified export that asks a vendor about a quarter."""

    def build(folder):
        record_run(vendor_suite(folder, tiny_model, with_answers(traffic()), ask=[0, 0.25, 1]), folder / "store")
        calibrant.export("bot", folder / "bot", store=folder / "store", max_error=0.2, **QUARTER)

    return built_once(tmp_path_factory, "cascade", build)[0]


def validation_column(partition, name, rows):
    return np.concatenate([np.asarray(each.read(name))[mask] for each, mask in partition.by_set(rows)])


@pytest.mark.slow
def test_an_error_stated_after_the_run_is_certified_on_what_the_export_gives(cascade):
    source, bot = open_outputs("bot", cascade / "store", QUARTER).source, calibrant.load(cascade / "bot")
    partition, vendor = Partition.of(source), Partition.of(source.as_given())
    rows, names = partition.certifying, np.array([*source.classes.names, "other"])
    assert np.array_equal(validation_column(partition, FOLD, np.ones_like(rows)) != NO_FOLD, partition.fitting)
    texts = validation_column(partition, "texts", rows)
    wanted = np.array(bot.wanted(texts))
    assert np.array_equal(wanted, validation_column(partition, ASKED, rows)) and 0.1 < wanted.mean() < 0.4
    said = np.where(wanted, names[validation_column(vendor, "logits", rows).argmax(1)], None)
    answers = bot.predict(
        texts, predicted=said, scores=np.where(wanted, validation_column(vendor, "score", rows), None)
    )
    right = [
        each.label == names[y]
        for each, y in zip(answers, partition.labels[rows], strict=True)
        if each.decision == "accept"
    ]
    rule = bot.manifest.thresholds
    assert rule.certified and (len(right), right.count(False)) == (rule.n_accepted, rule.n_wrong) and len(right) > 100


@pytest.mark.slow
def test_a_missing_answer_is_clarified_only_where_it_is_wanted(cascade, cli, tmp_path):
    bot, texts = calibrant.load(cascade / "bot"), [text for text, _ in easy_rows(80, seed=5)]
    wanted = bot.wanted(texts)
    for given in ({}, {"predicted": [None] * 80}, {"predicted": [""] * 80, "scores": [0.9] * 80}):
        answers = bot.predict(texts, **given)
        assert [bool(each.down) for each in answers] == wanted and any(wanted)
        assert {(each.decision, each.certified) for each in answers if each.down} == {("clarify", False)}
        assert "accept" in {each.decision for each in answers}
    assert not any(each.down for each in bot.predict(texts, predicted=["nlu_fallback"] * 80, scores=[None] * 80))
    with pytest.raises(InputError, match="one answer for each"):
        bot.predict(texts, predicted=["cancel"], scores=[1])

    def down_in(rows, header):
        out, _ = cli("predict", cascade / "bot", write_csv(tmp_path / "new.csv", rows, header))
        return [bool(line["down"]) for line in csv.DictReader(out.splitlines())]

    assert down_in([(text,) for text in texts], ("text",)) == wanted
    assert down_in([(text, "", "") for text in texts], ("text", "predicted", "score")) == wanted
    assert not any(down_in([(text, "other", "") for text in texts], ("text", "predicted", "score")))


@pytest.mark.slow
def test_the_server_says_which_answers_it_wants_and_its_log_can_be_certified_on(cascade, tmp_path):
    bot, rows = calibrant.load(cascade / "bot", log=tmp_path / "logs"), with_answers(easy_rows(1000, seed=6))
    with TestClient(create_app(bot), base_url="http://localhost") as client:
        for part in (rows[at : at + 250] for at in range(0, 1000, 250)):
            messages = [{"text": text} for text, *_ in part]
            wanted = client.post("/v1/wanted", json={"messages": messages}).json()["wanted"]
            for message, is_wanted, (_, _, said, score) in zip(messages, wanted, part, strict=True):
                message |= {"predicted": said, "score": score} if is_wanted else {}
            answers = client.post("/v1/predict", json={"messages": messages}).json()["answers"]
            assert any(wanted) and {each["down"] for each in answers} == {None}
        assert client.post("/v1/wanted", json={"messages": [{"txt": "hi"}]}).status_code == 400
    logged = [json.loads(line) for path in (tmp_path / "logs").iterdir() for line in path.read_text().splitlines()]
    assert len(logged) == 1000 and {"", "cancel"} < {line["predicted"] for line in logged}
    calibrant.certify(cascade / "bot", tmp_path / "logs", max_error=0.2, to_label=tmp_path / "round", rows=50)
    assert (tmp_path / "round" / "audit.csv").exists()


@pytest.mark.slow
def test_a_few_missing_answers_stop_neither_the_monitor_nor_certify(cascade, cli, tmp_path):
    rows = with_answers(easy_rows(1000, seed=6))
    wanted = np.flatnonzero(calibrant.load(cascade / "bot").wanted([text for text, *_ in rows]))

    def without(count):
        lines = [(text, *(("", "") if at in wanted[:count] else said)) for at, (text, _, *said) in enumerate(rows)]
        return write_csv(tmp_path / f"{count}.csv", lines, ("text", "predicted", "score"))

    calibrant.certify(cascade / "bot", without(3), max_error=0.2, to_label=tmp_path / "round", rows=900)
    drawn = {
        line["text"] for line in csv.DictReader((tmp_path / "round/audit.csv").read_text("utf-8-sig").splitlines())
    }
    assert len(drawn) > 300 and drawn.isdisjoint(rows[at][0] for at in wanted[:3])
    with pytest.raises(InputError, match="lack an answer that the export wants"):
        calibrant.certify(cascade / "bot", without(100), max_error=0.2)
    out = "".join(cli("monitor", cascade / "bot", without(100), "--store", tmp_path / "store"))
    assert "was down for 100 messages" in out


@pytest.mark.slow
def test_a_vendor_that_gives_only_probabilities_is_asked_logged_and_certified(tiny_model, tmp_path):
    def chances(said, score):
        return [score if intent == said else 0.01 for intent in INTENTS]

    rows = [(text, label, *chances(*said)) for text, label, *said in with_answers(easy_rows(400, seed=2))]
    header = ("text", "label", *(f"prob_{intent}" for intent in INTENTS))
    record_run(vendor_suite(tmp_path, tiny_model, rows, header) | {"methods": ["platt"]}, tmp_path / "store")
    calibrant.export("bot", tmp_path / "bot", store=tmp_path / "store", max_error=0.2, model="team")
    bot, new = calibrant.load(tmp_path / "bot", log=tmp_path / "logs"), with_answers(easy_rows(400, seed=6))
    texts, order = [text for text, *_ in new], [INTENTS.index(name) for name in bot.label_names]
    given = [
        np.array(chances(*said))[order] if is_wanted else None
        for (_, _, *said), is_wanted in zip(new, bot.wanted(texts), strict=True)
    ]
    assert not any(each.down for each in bot.predict(texts, probabilities=given))
    calibrant.certify(tmp_path / "bot", tmp_path / "logs", max_error=0.2, to_label=tmp_path / "round", rows=50)
    assert [bool(each.down) for each in bot.predict(texts)] == [each is not None for each in given]
    with pytest.raises(InputError, match="numbers for each text"):
        bot.predict(texts[:2], probabilities=[[0.5], [0.5, 0.5]])


@pytest.mark.slow
def test_invented_labels_are_an_alarm_only_past_the_samples_share(cli, tiny_model, tmp_path):
    def inventing(rows, every):
        return [(*row[:2], "I cannot tell", 0.5) if at % every == 0 else row for at, row in enumerate(rows)]

    content = vendor_suite(tmp_path, tiny_model, inventing(with_answers(easy_rows(400, seed=2)), 12), ask=1)
    record_run(content | {"methods": ["platt"]}, store := tmp_path / "store")
    calibrant.export("bot", tmp_path / "bot", store=store, max_error=0.2, model="team")
    for every, code in ((12, 0), (4, 1)):
        log = write_csv(tmp_path / f"{every}.csv", inventing(with_answers(easy_rows(400, seed=6)), every))
        out = "".join(cli("monitor", tmp_path / "bot", log, "--store", store, expect=code))
        assert ("a label that the export lacks" in out) == bool(code)


def test_empty_answers_in_the_table_are_warned_of(tiny_model, tmp_path):
    rows = with_answers(easy_rows(100, seed=1))
    for blanks in (0, 7):
        given = [(*row[:2], "", "") if at < blanks else row for at, row in enumerate(rows)]
        problems = plan_of(vendor_suite(tmp_path, tiny_model, given)).problems
        assert [each.message[:7] for each in problems if "NO_MATCH" in each.message] == ["7 empty"] * bool(blanks)


@pytest.mark.slow
def test_a_costly_llm_that_names_no_intent_is_warned_of(tiny_model, tmp_path):
    tables = {"traffic": write_csv(tmp_path / "traffic.csv", easy_rows(80, seed=1)), "out_of_scope": "other"}
    with stand_in() as server:
        server.fault = lambda body: (200, json.dumps(server.completion(body)).replace("out_of_scope", "Let me think"))
        models = [llm_entry(tmp_path, server.url), {"name": "team", "combine": ["llm"], "ask": {"llm": 0.25}}]
        content = {"name": "s", "datasets": [{"name": "bot", **tables}], "models": models, "methods": ["platt"]}
        record_run(content | {"reference_encoder": str(tiny_model), "resamples": 20}, tmp_path / "store")
    (warning,) = sql(tmp_path / "store", "FROM problems WHERE message LIKE '%name no intent%'")
    assert warning["message"].startswith("llm: ")


@pytest.mark.slow
def test_a_combination_costs_its_share_of_what_its_llm_costs(tiny_model, tmp_path):
    tables = {"traffic": write_csv(tmp_path / "traffic.csv", easy_rows(80, seed=1)), "out_of_scope": "other"}
    with stand_in() as server:
        models = [llm_entry(tmp_path, server.url), llm_entry(tmp_path, server.url, name="spared")]
        models += [
            {"name": "whole", "combine": ["llm"]},
            {"name": "part", "combine": "spared", "ask": {"spared": 0.25}},
        ]
        content = {"name": "s", "datasets": [{"name": "bot", **tables}], "models": models, "methods": ["platt"]}
        record_run(content | {"reference_encoder": str(tiny_model), "resamples": 20}, tmp_path / "store")
    llm, part, whole = sql(tmp_path / "store", "FROM classifiers ORDER BY classifier")
    assert llm["input_tokens"] == whole["input_tokens"] > 0 and llm["request_seconds"] > 0 and 0 < part["asked"] < 0.6
    assert part["input_tokens"] == pytest.approx(part["asked"] * llm["input_tokens"], rel=0.05)
    (table,) = (each for each in build_report(Store(tmp_path / "store")).blocks() if each.about.name == "classifiers")
    costs = {row["Classifier"]: row["Cost of a message"] for row in table.rows}
    assert costs["llm"].startswith(f"{llm['input_tokens']:,.0f} tokens in") and "asks spared about" in costs["part"]


@pytest.mark.slow
def test_the_report_has_a_certificate_for_each_share_asked(cascade):
    rows = sql(cascade / "store", "FROM cascades WHERE max_error = 0.2 ORDER BY ask")
    assert [row["ask"] for row in rows] == [0, 0.25, 1] and all(row["accepted"] > 0.5 for row in rows)
    assert [row["asked"] for row in rows] == [0, pytest.approx(0.25, abs=0.1), 1]
    blocks = {block.about.name: block for block in build_report(Store(cascade / "store")).blocks()}
    assert "at most 20% errors" in {row["series"] for row in blocks["accepted-by-asked"].rows}
    assert "ask:" in (pinned := pinned_suite(Store(cascade / "store"), "bot")) and "[0.0, 0.25, 1.0]" in pinned


@pytest.mark.slow
def test_check_gives_an_export_the_vendors_answers_and_not_the_combinations(cascade, tiny_model, tmp_path):
    content = vendor_suite(tmp_path, tiny_model, with_answers(easy_rows(300, seed=7)))
    record_run(content, tmp_path / "store")
    found = [
        calibrant.check(cascade / "bot", "bot", store=tmp_path / "store", model=model).set_index("metric")["old"]
        for model in ("vendor", "team")
    ]
    assert found[0].to_dict() == pytest.approx(found[1].to_dict(), nan_ok=True)


@pytest.mark.parametrize("group", [None, "user"])
@pytest.mark.slow
def test_no_row_is_scored_by_a_fit_that_met_its_text(group, tiny_model, tmp_path):
    """The labels are noise and each text is repeated, so a leak would show as accuracy."""
    chance = Random(0)
    texts = [(text, chance.choice(INTENTS)) for text, _ in easy_rows(120, seed=3, outside=0)]
    rows = [(*row, chance.choice(INTENTS), 0.5, chance.randrange(60)) for row in chance.choices(texts, k=600)]
    content = vendor_suite(tmp_path, tiny_model, rows, ("text", "label", "predicted", "score", "user"), 1, group=group)
    record_run(content | {"methods": ["platt"]}, tmp_path / "store")
    source = open_outputs("bot", tmp_path / "store", {"model": "team"}).source
    partition, test = Partition.of(source), source.named("test")
    assert (test.read("logits").argmax(1) == test.labels).mean() < 1 / len(INTENTS) + 0.15
    assert partition.sample(partition.fitting, ()).correct.mean() < 1 / len(INTENTS) + 0.15
    known = Counter(validation_column(partition, "texts", partition.fitting))
    assert [fold != NO_FOLD for fold in test.read(FOLD)] == [text in known for text in test.read("texts")]


@pytest.mark.slow
def test_the_labels_of_the_certifying_rows_change_nothing_that_is_exported(cascade, tiny_model, tmp_path):
    partition = Partition.of(open_outputs("bot", cascade / "store", QUARTER).source)
    fitted = set(validation_column(partition, "texts", partition.fitting))
    rows = [
        (text, label if text in fitted or label == "other" else INTENTS[0], *answer)
        for text, label, *answer in with_answers(traffic())
    ]
    record_run(vendor_suite(tmp_path, tiny_model, rows) | {"methods": ["platt"]}, tmp_path / "store")
    was, now = (np.load(*each.glob("store/artifacts/combination/*/combination.npz")) for each in (cascade, tmp_path))
    assert all(np.array_equal(was[name], now[name]) for name in was.files)


@pytest.mark.slow
def test_half_of_a_vendors_sample_certifies_no_combination(tiny_model, tmp_path):
    rows = [(text, label, INTENTS[INTENTS.index(label) - 1], 0.5) for text, label in easy_rows(400, 4, 0, 0)]
    record_run(vendor_suite(tmp_path, tiny_model, rows) | {"methods": ["platt"], "max_error": 0.2}, tmp_path / "store")
    (row,) = sql(tmp_path / "store", "FROM thresholds WHERE model = 'team'")
    assert not row["certified"] and "half of a sample" in row["advice"]


@pytest.mark.slow
def test_an_endpoint_sees_only_the_picked_messages_and_none_is_accepted_while_it_is_down(tiny_model, tmp_path):
    """On validation and test rows, under noise and a shift."""
    sizes = {"train": 100, "validation": 600, "test": 300, "later": 100}
    tables = {
        name: write_csv(tmp_path / f"{name}.csv", easy_rows(sizes[name], seed)) for seed, name in enumerate(sizes)
    }
    dataset = {"name": "bot", "out_of_scope": "other", "shifts": {"later": tables.pop("later")}, **tables}
    with stand_in() as server:
        small = {"name": "small", "id": str(tiny_model), "finetune": "head"}
        team = {"name": "team", "combine": ["llm", "small"], "ask": {"llm": 0.25}}
        content = {"name": "s", "datasets": [dataset], "models": [small, llm_entry(tmp_path, server.url), team]}
        content |= {"reference_encoder": str(tiny_model), "noise": {"keyboard": [3]}, "oos_rate": 0.2, "seeds": [1]}
        record_run(content | {"methods": ["dac_plus"], "resamples": 20}, store := tmp_path / "store")
        source = open_outputs("s", store, {"model": "team"}).source
        partition, scored = Partition.of(source), [rows for rows in source.sets if rows.name != "train"]
        picked = {text for rows in scored for text in compress(rows.read("texts"), rows.read(ASKED))}
        assert sorted(server.answered[1:]) == sorted(
            picked | {*validation_column(partition, "texts", partition.fitting)}
        )
        assert 0.1 < source.named("test").read(ASKED).mean() < 0.4
        found = {(row["model"], row["eval_set"]) for row in sql(store, "FROM results")}
        assert {("team", "keyboard-3"), ("team", "later")} < found and "llm" not in {model for model, _ in found}

        texts, labels = (
            validation_column(partition, "texts", partition.certifying),
            partition.labels[partition.certifying],
        )
        for runtime in ("torch", "onnx"):
            rule = calibrant.export(
                "s", tmp_path / runtime, store=store, model="team", max_error=0.2, runtime=runtime
            ).certificate
            bot = calibrant.load(tmp_path / runtime)
            server.answered.clear()
            answers = bot.predict(texts)
            right = [
                bot.label_names.index(each.label) == y
                for each, y in zip(answers, labels, strict=True)
                if each.decision == "accept"
            ]
            assert (len(right), right.count(False)) == (rule.n_accepted, rule.n_wrong) and rule.certified
        asked, server.fault = set(server.answered), lambda body: (401, "")
        assert 0 < len(asked) < len(texts) / 2
        for text, was, now in zip(texts, answers, bot.predict(texts), strict=True):
            assert (
                (now.decision, now.down[:4]) == ("clarify", "llm:") if text in asked else now.decision == was.decision
            )


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"combine": ["vendr"]}, "did you mean 'vendor'"),
        ({"combine": ["vendor", "vendor"]}, "twice"),
        ({"combine": ["vendor", "team"]}, "cannot have the combination"),
        ({"combine": ["vendor"], "ask": 0.25}, "ask names a member"),
        ({"combine": ["vendor"], "ask": [0.1, 0.25]}, "ask names a member"),
        ({"combine": ["vendor"], "ask": {"llm": 0.25}}, "unknown member 'llm'"),
        ({"combine": ["vendor"], "ask": {"vendor": 25}}, "less than or equal to 1"),
        ({"combine": ["vendor", "b"], "ask": {"vendor": 0.2, "b": 0.2}}, "one costly member"),
    ],
)
def test_a_wrong_entry_is_refused_before_the_run(entry, message, tiny_model, tmp_path):
    content = vendor_suite(tmp_path, tiny_model, with_answers(easy_rows(100, seed=1)))
    content["models"][1] = {"name": "team", **entry}
    with pytest.raises(InputError, match=message):
        plan_of(content)


def test_letters_tell_apart_what_the_encoder_and_the_members_cannot():
    def heard(texts):
        return Messages(texts, np.ones((len(texts), 4))), [{"logits": np.zeros((len(texts), 1))}]

    rows = np.arange(20)
    messages, members = heard([f"{('zolpidem', 'quinapril')[row % 2]} {row}" for row in rows])
    lesson, train = Lesson(rows % 2, rows, rows % 5), (heard([])[0], rows[:0])
    combination = fit_combination(lesson, messages, members, [[-1]], train, 2)
    found = combination.columns(*heard(["quinapirl", "ZOLPIDM", ""]), np.full(3, NO_FOLD), np.ones(3, bool))
    assert found["logits"].argmax(1)[:2].tolist() == [1, 0] and np.isfinite(found["score"]).all()


def test_the_flags_add_a_model_called_combined():
    table, combined = suite_from_options(predictions="llm.csv", train="t.csv", combine=True, ask=[0.25]).models
    assert (table.label, combined.label, combined.ask) == ("llm", "combined", {"llm": 0.25})
    for options, message in (({"combine": True}, "needs --predictions and --train"), ({"ask": 0.25}, "add --combine")):
        with pytest.raises(InputError, match=message):
            suite_from_options(predictions="llm.csv", **options)
