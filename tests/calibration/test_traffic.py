"""Samples of real traffic, tables of predictions, the second opinion and the memory."""

import json

import numpy as np
import pandas
import pytest
from helpers import built_once, plan_of, record_run, simulate, sql, write_csv
from scipy.special import expit
from travel import CORPUS, NAMES, labelled, table_suite, vendor_rows

import calibrant
from calibrant.arrays import unit_length
from calibrant.calibration import calibrate as calibrating
from calibrant.calibration.candidates import ModelOutputs
from calibrant.calibration.contenders import Contender, meet
from calibrant.calibration.partition import Partition
from calibrant.calibration.spec import Spec
from calibrant.calibrators._dac_plus_reference import Memory
from calibrant.classes import Classes
from calibrant.deploy.runtime.answerers import TableOptions
from calibrant.errors import InputError
from calibrant.metrics import auroc
from calibrant.outputs.columns import answers_as_columns
from calibrant.outputs.source import OutputSource, Role, RowSet, Sampling
from calibrant.signals import REFERENCE


@pytest.fixture(scope="session")
def vendor(tmp_path_factory, tiny_model):
    def build(folder):
        train = write_csv(folder / "train.csv", labelled(CORPUS.train))
        limits = {"max_error": 0.2, "max_reject": 0.1}
        record_run(table_suite(folder, vendor_rows(), str(tiny_model), train=train) | limits, folder / "store")

    return built_once(tmp_path_factory, "vendor", build)[0]


def test_a_table_is_its_own_traffic_and_a_refusal_has_no_confidence(vendor):
    rows = list(vendor_rows())
    raw = np.mean([((0 if said == "nlu_fallback" else score) - (said == label)) ** 2 for _, label, said, score in rows])
    found = sql(vendor / "store", "FROM results WHERE eval_set = 'traffic' AND metric = 'brier'")
    brier = {row["method"]: row["value"] for row in found}
    assert brier.keys() == {"uncalibrated", "platt", "dac_plus"} and {row["n"] for row in found} == {len(rows)}
    assert brier["uncalibrated"] == pytest.approx(raw) and raw > brier["platt"] > 1.5 * brier["dac_plus"]
    refused = sql(vendor / "store", "FROM predictions WHERE predicted = 'other'")
    assert refused and not any(row["correct"] or row["confidence"] or row["traffic_confidence"] for row in refused)
    by_intent = sql(vendor / "store", "FROM intent_decisions WHERE method = 'uncalibrated' AND intent = 'book_hotel'")
    assert by_intent[0]["error"] == pytest.approx(
        np.mean([label != said for _, label, said, _ in rows if said == "book_hotel"])
    )


def test_a_tables_export_takes_a_text_with_the_vendors_answer(cli, vendor, tmp_path):
    written = calibrant.export("bot", tmp_path / "bot", store=vendor / "store")
    (viewed,) = sql(vendor / "store", "FROM thresholds WHERE method = 'dac_plus'")
    assert written.certificate.accept_at == viewed["accept_at"] and written.certificate.held_on_test is None
    bot, (texts, labels, said, scores) = calibrant.load(tmp_path / "bot"), zip(*vendor_rows(), strict=True)
    answers = bot.predict(texts, predicted=said, scores=scores)
    assert bot.predict(pandas.read_csv(vendor / "answers.csv")) == answers
    out, _ = cli("predict", tmp_path / "bot", vendor / "answers.csv", "--format", "jsonl")
    assert [json.loads(line)["confidence"] for line in out.splitlines()] == [each.confidence for each in answers]
    assert {each.decision for each, answer in zip(answers, said, strict=True) if answer == "nlu_fallback"} == {"reject"}
    assert all(bool(each.options) == (each.decision == "clarify") for each in answers)
    assert (
        np.mean([each.decision == "reject" for each, label in zip(answers, labels, strict=True) if label == "other"])
        > 0.5
    )
    with pytest.warns(UserWarning, match="knows no label 'a new intent'"):
        assert bot.predict(["hi"], predicted=["a new intent"], scores=0.99)[0].decision == "reject"
    for score, message in ((93, "far outside"), ("93%", "give a number"), (None, "give a number")):
        with pytest.raises(InputError, match=message):
            bot.predict(["hi"], predicted=["book_hotel"], scores=[score])
    with pytest.raises(InputError, match="predicted= and scores="):
        bot.predict(["hi"])
    assert set(calibrant.check("bot", "bot", store=vendor / "store")["verdict"]) == {"tie"}
    assert set(calibrant.compare("bot", store=vendor / "store")["method"]) == {"uncalibrated", "platt", "dac_plus"}


def test_a_line_says_when_another_method_was_clearly_better(vendor):
    (behind,) = sql(vendor / "store", "FROM choices WHERE method = 'uncalibrated'")
    worse, best = (calibrant.thresholds("bot", method=m, store=vendor / "store") for m in ("uncalibrated", "best"))
    assert behind["clearly_behind"] and "dac_plus was clearly better" in " ".join(worse.attrs["notes"])
    assert best["method"][0] == "dac_plus" and "clearly better" not in " ".join(best.attrs["notes"])


@pytest.mark.slow
def test_scores_of_any_scale_or_none_or_probabilities(tmp_path):
    def brier(rows, *header, **suite):
        content = table_suite(tmp_path, rows, None, ("text", "label", *header)) | suite
        run = record_run(content, tmp_path / "store")
        found = sql(
            tmp_path / "store", "FROM history WHERE run_id = ? AND eval_set = 'traffic' AND metric = 'brier'", run
        )
        return {row["method"]: row["value"] for row in found}

    rows = list(vendor_rows())
    small, large = (brier([(*row[:3], a * row[3] - 5) for row in rows], "predicted", "score") for a in (10, 1000))
    assert small.keys() == {"platt", "dac_plus"} and small == pytest.approx(large, abs=1e-5)
    assert brier([row[:3] for row in rows], "predicted")["platt"] > small["platt"]
    spread = [
        (t, y, *(s if name == said else (1 - s) / 14 for name in NAMES[:-1])) for t, y, said, s in rows if said in NAMES
    ]
    assert brier(spread, *NAMES[:-1], methods=["uncalibrated", "ts"]).keys() == {"uncalibrated", "ts"}
    with pytest.raises(InputError, match="needs each class's probability"):
        brier(rows, "predicted", "score", methods=["ts"])


def test_an_export_of_probabilities_reads_them_from_a_table(tmp_path):
    rows = [(t, y, *(s if n == said else (1 - s) / 14 for n in NAMES[:-1])) for t, y, said, s in vendor_rows()]
    record_run(
        table_suite(tmp_path, rows, None, ("text", "label", *(f"p_{n}" for n in NAMES[:-1]))), tmp_path / "store"
    )
    bot = calibrant.load(calibrant.export("bot", tmp_path / "bot", store=tmp_path / "store").folder)
    frame = pandas.read_csv(tmp_path / "answers.csv")
    expected = [prediction for *_, prediction in bot.predict_file(tmp_path / "answers.csv", TableOptions())]
    assert bot.predict(frame) == bot.predict(frame["text"], probabilities=frame.iloc[:, 2:]) == expected


def test_scores_on_two_scales_are_refused_and_scores_that_fall_draw_a_warning(tmp_path):
    rows = list(vendor_rows())
    with pytest.raises(InputError, match="such as 93"):
        plan_of(table_suite(tmp_path, [*rows, (*rows[5][:3], 93)], None))
    plan = plan_of(table_suite(tmp_path, [(*row[:3], -row[3]) for row in rows], None))
    assert any("negate them" in problem.message for problem in plan.problems)


@pytest.mark.slow
def test_a_model_on_traffic_with_a_shift_and_a_second_opinion(tiny_model, tmp_path):
    traffic = labelled(CORPUS.validation, CORPUS.out_of_scope_test)
    shifted = [(text.replace("a", "e"), label) for text, label in labelled(CORPUS.test)]
    tables = {"train": labelled(CORPUS.train), "traffic": traffic, "speech": shifted}
    paths = {name: write_csv(tmp_path / f"{name}.csv", rows) for name, rows in tables.items()}
    dataset = {"name": "bot", "out_of_scope": "other", "shifts": {"speech": paths.pop("speech")}, **paths}
    suite = {"name": "bot", "datasets": [dataset], "models": [{"id": str(tiny_model), "finetune": "head"}]}
    store = tmp_path / "store"
    record_run(suite | {"reference_encoder": str(tiny_model), "noise": {"keyboard": 3}, "resamples": 50}, store)
    sizes = {row["eval_set"]: row["n"] for row in sql(store, "FROM results WHERE method = 'dac_plus'")}
    assert (sizes["traffic"], sizes["speech"], sizes["keyboard-3"]) == (
        len(traffic),
        len(shifted),
        len(CORPUS.validation),
    )
    assert sql(store, "FROM choices WHERE chosen")[0]["method"] == "dac_plus"
    bot = calibrant.load(calibrant.export("bot", tmp_path / "bot", store=store).folder)
    stored = sql(store, "FROM predictions WHERE method = 'dac_plus' AND eval_set = 'speech'")
    found = [each.confidence for each in bot.predict([row["text"] for row in stored])]
    assert found == pytest.approx([row["traffic_confidence"] for row in stored], abs=1e-3)
    assert not [path for path in (tmp_path / "bot").rglob("*") if path.suffix in (".pkl", ".bin")]


def simulated_traffic(seed, rows):
    """A vendor's answers with the embeddings of their texts, half of them out of scope."""
    generator = np.random.default_rng(seed)
    drawn = simulate(seed, inside := generator.binomial(rows, 0.5), rows - inside, noise=1.3)
    score = expit(drawn["logits"].max(1) / 6 - 2 + generator.normal(size=rows))
    columns = answers_as_columns(drawn["logits"].argmax(1), score, None, 4)
    columns |= {REFERENCE: unit_length(drawn["embeddings"]), "texts": np.array([f"{seed} {n}" for n in range(rows)])}
    return columns, drawn["labels"]


def traffic_source(columns, labels):
    def part(name, role, rows):
        return RowSet(name, role, labels[rows], lambda column: columns[column][rows])

    sets = [part("calibration", Role.FIT, labels >= 0), part("own_source", Role.FIT, labels < 0)]
    sets += [part("test", Role.EVALUATE, labels >= 0), part("out_of_scope", Role.EVALUATE, labels < 0)]
    classes = Classes(("a", "b", "c", "d", "other"), (0, 1, 2, 3), (4,))
    return OutputSource(classes, sets, frozenset({*columns, "chance"}), frozenset(), Sampling(is_traffic=True))


def test_no_row_is_scored_by_a_calibrator_that_saw_it_or_its_repeat():
    """With labels that are pure chance, a memory that had seen a row would score far above 50."""
    columns, _ = simulated_traffic(0, 200)
    columns[REFERENCE] = unit_length(np.random.default_rng(0).normal(size=(200, 64)))
    labels = np.where(np.random.default_rng(1).random(200) < 0.5, -1, columns["logits"].argmax(1))
    columns["score"][:] = 0.5
    twice = np.tile(np.arange(200), 2)
    source = traffic_source({name: values[twice] for name, values in columns.items()}, labels[twice])
    calibration = calibrating.calibrate(source, Spec())
    inside, outside = (calibration.scored[name].score for name in ("test", "out_of_scope"))
    assert 0.35 < auroc(inside, outside) < 0.62
    assert np.ptp(expit(np.r_[inside, outside])) < 0.6


def test_against_a_certified_export_a_run_learns_from_as_few_rows_as_the_export_did(monkeypatch):
    source, shares, fit = traffic_source(*simulated_traffic(0, 200)), [], calibrating.fit
    run = Contender.of("run", calibrating.calibrate(source, Spec("platt")))
    answers = lambda rows, chosen: (rows.read("logits")[chosen].argmax(1), rows.read("score")[chosen])  # noqa: E731
    export = Contender("export", run.columns, max_error=0.1, answering=lambda _: answers)
    monkeypatch.setattr(calibrating, "fit", lambda *given: shares.append(given[-1].mean()) or fit(*given))
    meet(export, run)
    assert shares == pytest.approx([0.5, 0.5], abs=0.02)


def test_leaving_an_entry_out_of_the_memory_is_never_having_had_it():
    generator = np.random.default_rng(0)
    vectors, labels = unit_length(generator.normal(size=(30, 5))), np.r_[generator.integers(3, size=20), [-1] * 10]
    whole, query, predicted = Memory.of(vectors, labels, labels == 0, 3), vectors[[4]] + 0.01, labels[[4]]
    without = Memory.of(np.delete(vectors, 4, 0), np.delete(labels, 4), np.delete(labels, 4) == 0, 3)
    left_out = whole.recall(query, predicted, np.array([4]))
    assert left_out == pytest.approx(without.recall(query, predicted), abs=0.02)
    assert whole.votes(query, 3, np.array([4])) == pytest.approx(without.votes(query, 3), abs=1e-5)
    assert whole.recall(query, predicted)[0, 2] > left_out[0, 2]


def test_certifying_rows_of_traffic_are_in_no_memory():
    source = traffic_source(*simulated_traffic(0, 300))
    method, partition = calibrating.calibrate(source, Spec(max_error=0.3)).method, Partition.of(source)
    vectors = np.concatenate([rows.read(REFERENCE) for rows in source.having(Role.FIT)])
    remembered = (vectors @ method.remembered_.T).max(1) > 0.9999
    assert (remembered == partition.fitting).all() and (partition.certifying == ~partition.fitting).all()


@pytest.mark.slow
@pytest.mark.parametrize("confidence", [0.95, 0.6])
def test_every_line_of_the_table_holds_at_once_for_the_shipped_calibrator(confidence):
    world, draws, broken, lines = Partition.of(traffic_source(*simulated_traffic(10**6, 12_000))), 60, 0, 0
    for seed in range(draws):
        candidates = ModelOutputs(
            "simulated", traffic_source(*simulated_traffic(seed, 600)), Spec(confidence=confidence)
        )
        calibration, certificates = candidates.certificates(candidates.find("dac_plus"))
        rows = world.sample(np.ones(12_000, bool), calibration.signals)
        stated = calibration.calibrator.confidence(rows.logits, rows.distances)
        errors = [
            (1 - rows.correct[stated >= each.accept_at].mean(), each.max_error)
            for each in certificates
            if each.certified
        ]
        broken, lines = broken + any(error > bound for error, bound in errors), lines + len(errors)
    print(f"{lines} lines certified; some line broken in {broken} of {draws}")
    assert lines > 3 * draws and broken <= (1 - confidence) * draws
