"""What may be called certified: which rows can carry a certificate, and that its bounds hold for messages."""

import json
import shlex
import shutil
from functools import cache

import numpy as np
import pytest
from helpers import easy_rows, record_run, saved_arrays, sql, tiny_suite, with_answers, write_csv
from scipy import stats
from scipy.special import expit

import calibrant
from calibrant.calibration.bound import Counts, Risk, p_value_of_excess
from calibrant.calibration.calibrate import calibrate
from calibrant.calibration.objections import objection
from calibrant.calibration.partition import Partition
from calibrant.calibration.spec import Spec
from calibrant.calibration.summaries import described
from calibrant.certificate import Evidence
from calibrant.classes import Classes
from calibrant.errors import InputError, RunError
from calibrant.outputs.columns import answers_as_columns
from calibrant.outputs.source import OutputSource, Role, RowSet, Sampling
from calibrant.storage.runs.resolve import open_outputs

TEXTS = 3000


@pytest.fixture
def vendor(tmp_path):
    """Runs a table of answers as the suite `bot`, and returns the store."""

    def run(rows, train=None, out_of_scope="other", group=None, **settings):
        dataset = {"name": "bot", "out_of_scope": out_of_scope, "group": group}
        dataset |= {"train": write_csv(tmp_path / "train.csv", train)} if train else {}
        models = [
            {
                "predictions": write_csv(
                    tmp_path / "answers.csv", rows, ("text", "label", "predicted", "score", "User ID")
                )
            }
        ]
        content = {"name": "bot", "datasets": [dataset], "models": models, "reference_encoder": None, "resamples": 20}
        record_run(content | {"methods": ["dac_plus"]} | settings, tmp_path / "store")
        return tmp_path / "store"

    return run


def served_error(bot, rows):
    texts, labels, said, scores = zip(*rows, strict=True)
    answers = calibrant.load(bot).predict(texts, predicted=said, scores=scores)
    return np.mean(
        [each.label != label for each, label in zip(answers, labels, strict=True) if each.decision == "accept"]
    )


def refusal(cli, *arguments):
    """The one line with which `thresholds` and `export` both refuse."""
    _, said = cli("thresholds", *arguments, expect=1)
    assert said.splitlines()[-1] in cli("export", *arguments, "--out", "never-written", expect=1)[1]
    return said.splitlines()[-1]


def test_a_frequent_mistake_counts_as_often_as_it_is_sent_even_if_it_is_a_training_phrase(vendor, tmp_path):
    mistake = ("cancel my hotel", "hotel", "cancel", 1.0)
    rows = with_answers(easy_rows(1000, seed=1)) + [mistake] * 250
    store = vendor(rows, train=[*easy_rows(100), mistake[:2]])
    partition = Partition.of(open_outputs("bot", store, {}).source)
    assert (partition.fitting != partition.certifying).all() and partition.certifying.sum() == len(rows) // 2
    assert 100 < (partition.certifying & partition.trained_on).sum() < 160
    with pytest.raises(RunError, match="No threshold is certified"):
        calibrant.export("bot", tmp_path / "strict", max_error=0.1, store=store)
    loose = calibrant.export("bot", tmp_path / "loose", max_error=0.4, store=store)
    assert loose.certificate.test_error == pytest.approx(served_error(loose.folder, rows), abs=0.04)
    assert loose.certificate.test_error > 0.2 and "counts every message" in " ".join(described(loose.certificate))


def test_bounds_by_intent_reach_the_export_and_the_view(cli, vendor, tmp_path):
    rows = with_answers(easy_rows(1500))
    store = vendor(rows, max_error=0.2, max_error_by_intent={"hotel": 0.1, "CANCEL": 0.001})
    out, _ = cli("export", "bot", "--store", store, "--out", tmp_path / "bot", "--max-error", "hotel=0.15")
    assert "Never accept cancel" in out and "At most 15.0% of those" in out
    texts, _, said, scores = zip(*rows, strict=True)
    answers = calibrant.load(tmp_path / "bot").predict(texts, predicted=said, scores=scores)
    accepted = {each.label for each in answers if each.decision == "accept"}
    assert "hotel" in accepted and "cancel" not in accepted
    viewed = {row["intent"]: row for row in sql(store, "FROM intent_decisions")}
    assert viewed["cancel"]["accepted"] == 0 and viewed["hotel"]["accepted"] > 0.5
    assert viewed["hotel"]["max_error_of_intent"] == 0.1
    asked = "thresholds", "bot", "--store", store, "--max-error"
    assert json.loads(cli(*asked, 0.2, "--format", "json")[0])[0]["intents"][0]["max_error"] in (0.1, 0.001)
    assert "hotel" in cli(*asked, "hotl=0.1", expect=2) and "looser" in cli(*asked, "hotel=0.3", expect=2)


def test_the_view_of_intents_has_intervals_and_needs_no_stated_error(vendor):
    store = vendor(with_answers(easy_rows(600)))
    (lowest,) = sql(store, "FROM certificates WHERE certified ORDER BY max_error LIMIT 1")
    # The run has shown that line, so it ships as it was shown unless it is said to have been stated beforehand.
    for picked in (None, False):
        (asked,) = calibrant.thresholds("bot", max_error=lowest["max_error"], picked=picked, store=store).itertuples()
        assert asked.picked == (picked is None) and (not asked.picked or asked.accept_at == lowest["accept_at"])
    (row,) = sql(store, "FROM intent_decisions WHERE intent = 'hotel'")
    assert (row["max_error"], row["accept_at"]) == (lowest["max_error"], lowest["accept_at"]) and row["accepted"] > 0.3
    for name, count in (("error", 1), ("accepted", 1), ("accepted_error", row["accepted"])):
        n = round(row["n"] * count)
        ends = stats.binomtest(round(row[name] * n), n).proportion_ci(method="wilson")
        assert (row[f"{name}_low"], row[f"{name}_high"]) == pytest.approx(ends, abs=1e-4)


def test_a_groups_rows_stay_together_and_count_for_less(vendor):
    """Each of 150 users sends one message 1 to 8 times."""
    once = with_answers(easy_rows(150))
    rows = [(*row, f"user-{number}") for number, row in enumerate(once) for _ in range(1 + number % 8)]
    assert sql(vendor(rows, max_error=0.06), "FROM thresholds")[0]["certified"]
    store = vendor(rows, group="user_id", max_error=0.06)
    assert sql(store, "SELECT certified, n_groups FROM thresholds") == [{"certified": False, "n_groups": 75}]
    partition = Partition.of(open_outputs("bot", store, {}).source)
    groups = np.concatenate([each.groups for each in partition.source.having(Role.FIT)])
    assert set(groups[partition.fitting]).isdisjoint(groups[partition.certifying])
    for bad, group, words in (([*rows, (*once[0], " ")], "user_id", "has no user_id"), (rows, "session", "session")):
        with pytest.raises(InputError, match=words):
            vendor(bad, group=group)


def world_of(seed, steps):
    """Each text's chance of being sent, its score in so many `steps`, and its label. The answer is always class 0."""
    generator = np.random.default_rng(seed)
    sent, odds = 1 / np.arange(1, TEXTS + 1) ** 1.1, generator.normal(1.5, 2, TEXTS)
    labels = np.where(generator.random(TEXTS) < expit(odds), 0, generator.choice([1, -1], TEXTS))
    return sent / sent.sum(), np.round(expit(odds) * steps) / steps, labels


def sample_of(world, drawn):
    columns = answers_as_columns(np.zeros(len(drawn), int), world[1][drawn], None, 2) | {"texts": drawn.astype(str)}
    labels = world[2][drawn]

    def part(name, rows):
        return RowSet(name, Role.FIT, labels[rows], cache(lambda column: columns[column][rows]))

    sets = [part("calibration", labels >= 0), part("own_source", labels < 0)]
    classes = Classes(("a", "b", "other"), (0, 1), (2,))
    return OutputSource(classes, sets, frozenset(columns), frozenset(), Sampling(is_traffic=True))


@pytest.mark.slow
@pytest.mark.parametrize("steps", [10**9, 10], ids=["zipf", "zipf and tied scores"])
def test_of_400_certificates_no_more_fail_on_messages_than_chance_explains(steps):
    broken = certified = over_rejected = seed = 0
    while certified < 400:
        world, seed = world_of(seed, steps), seed + 1
        sent, scores, labels = world
        source = sample_of(world, np.random.default_rng([1, seed]).choice(TEXTS, 1000, p=sent))
        calibration = calibrate(source, Spec("platt", max_error=0.1))
        columns = answers_as_columns(np.zeros(TEXTS, int), scores, None, 2)
        evidence = Evidence.of(calibration.method, columns["logits"], scores[:, None], np.zeros(TEXTS, bool))
        decisions = calibration.certificate.decide(evidence)
        over_rejected += np.average((decisions == "reject")[labels >= 0], weights=sent[labels >= 0]) > 0.02
        if calibration.certificate.certified:
            certified += 1
            broken += np.average(labels[decisions == "accept"] != 0, weights=sent[decisions == "accept"]) > 0.1
    print(f"{broken} of {certified} broken, from {seed} samples, of which {over_rejected} rejected too many")
    assert broken <= 30 and seed < 1200 and over_rejected <= stats.binom.ppf(0.99, seed, 0.05)


def test_rare_labels_that_only_the_sample_makes_classes_do_not_flatter_the_bound():
    """Of 500 equally common labels, 30% of the answers are wrong. Those that no row has as its truth are refusals."""
    certified = {False: [], True: []}
    for seed in range(6):
        generator = np.random.default_rng(seed)
        truth = generator.integers(500, size=400)
        said = np.where(generator.random(400) < 0.3, generator.integers(500, size=400), truth)
        names, labels = np.unique(truth, return_inverse=True)
        predicted = np.where(np.isin(said, names), np.searchsorted(names, said), -1)
        columns = answers_as_columns(predicted, generator.uniform(0.5, 1, 400), None, len(names))
        sets = [
            RowSet(name, role, labels, columns.__getitem__, has_texts=False)
            for name, role in (("calibration", Role.FIT), ("test", Role.EVALUATE))
        ]
        classes = Classes((*map(str, names), "other"), tuple(range(len(names))), (len(names),))
        for is_corrected, found in certified.items():
            sampling = Sampling(is_traffic=True, came_with_answers=is_corrected)
            source = OutputSource(classes, sets, frozenset({*columns, "chance"}), frozenset(), sampling)
            found.append(calibrate(source, Spec("uncalibrated", max_error=0.28, picked=False)).certificate.certified)
    assert any(certified[False]) and not any(certified[True])


def test_the_order_of_a_samples_rows_changes_no_certificate():
    world = world_of(3, 10)
    drawn = np.random.default_rng(0).choice(TEXTS, 1000, p=world[0])
    first, second = (
        calibrate(sample_of(world, rows), Spec("platt", max_error=0.3)) for rows in (drawn, np.sort(drawn))
    )
    assert first.certificate.certified and first.certificate.to_json() == pytest.approx(second.certificate.to_json())


def test_blank_labels_among_filled_rows_count_as_wrong_and_a_tail_is_left_out(vendor):
    rows = with_answers(easy_rows(800, outside=0.3))
    blanked = [(text, "", said, 1.0) if label == "other" else (text, label, said, s) for text, label, said, s in rows]
    blanked += [(rows[0][0], "hotel", "hotel", 0.5)] + [(text, "", said, s) for text, _, said, s in rows[:300]]
    store = vendor(blanked, out_of_scope=None)
    (line,) = calibrant.thresholds("bot", max_error=0.4, store=store).to_dict("records")
    assert line["n_certifying"] == 400 and line["n_wrong"] > 60 and line["test_error"] > 0.2
    assert not calibrant.thresholds("bot", max_error=0.1, store=store)["certified"][0]
    assert sql(store, "FROM summary")[0]["accuracy"] > 0.95
    assert sql(store, """FROM problems WHERE message LIKE '%--out-of-scope ""%'""")


@pytest.mark.parametrize(("right", "words"), [(True, "no wrong answer"), (False, "no right answer")])
def test_half_of_a_sample_is_not_certified_unless_its_owner_vouches(right, words, cli, vendor, tmp_path):
    rows = [row for row in with_answers(easy_rows(900, outside=0, wrong=0.5)) if (row[1] == row[2]) == right]
    stray = ("cancel it", "hotel" if right else "cancel", "cancel", 0.9)
    store = vendor([*rows, stray], out_of_scope=None, max_error=0.15)
    assert words in refusal(cli, "bot", "--store", store) and words in sql(store, "FROM thresholds")[0]["advice"]
    assert sql(store, "FROM summary")[0]["accuracy"] == pytest.approx(int(right), abs=0.01)
    if right:
        cli("export", "bot", "--store", store, "--out", tmp_path / "bot", "--vouch")
        assert calibrant.load(tmp_path / "bot").manifest.thresholds.vouched


def test_a_sample_that_was_copied_into_training_is_not_certified(cli, vendor):
    rows = easy_rows(500)
    store = vendor(with_answers(rows), train=[(f"{text.upper()} ?!", label) for text, label in rows])
    assert "trained on the sample" in refusal(cli, "bot", "--store", store, "--max-error", 0.3)
    cli("thresholds", "bot", "--store", store, "--max-error", 0.3, "--vouch")


def doubt_about(drawn):
    return objection(Partition.of(sample_of(world_of(3, 10), drawn)), Spec(max_error=0.3))


@pytest.mark.parametrize("copies", [2, 3])
def test_a_sample_that_holds_each_message_several_times_is_not_certified(copies):
    drawn = np.random.default_rng(0).choice(TEXTS, 500, p=world_of(3, 10)[0])
    assert f"in the sample {copies} times" in doubt_about(np.tile(drawn, copies))


@pytest.mark.parametrize("texts", [30, 100, 1000])
def test_real_repeats_are_no_copies(texts):
    assert not any(doubt_about(np.random.default_rng(seed).choice(texts, 1000)) for seed in range(10))


def test_blanks_that_sorting_by_label_has_put_last_count_as_wrong(vendor):
    rows = [(text, label.replace("other", ""), said, 1.0) for text, label, said, _ in with_answers(easy_rows(400))]
    store = vendor(sorted(rows, key=lambda row: row[1], reverse=True), out_of_scope=None, max_error=0.1)
    assert sql(store, "SELECT certified, n_certifying FROM thresholds") == [{"certified": False, "n_certifying": 200}]


def test_the_limit_on_rejections_is_kept_when_the_classifier_refuses_too_many(vendor, tmp_path):
    rows = with_answers(easy_rows(1500))
    for share, limit in ((10, 0.02), (10, 0.2)):
        refusing = [(*row[:2], "nlu_fallback", 0) if at % share == 0 else row for at, row in enumerate(rows)]
        written = calibrant.export(
            "bot", tmp_path / str(limit), max_error=0.1, max_reject=limit, store=vendor(refusing)
        )
        assert written.certificate.test_rejected_in_scope <= written.certificate.reject_bound <= limit
        (answer,) = calibrant.load(written.folder).predict(["cancel it"], predicted=["nlu_fallback"], scores=[0])
        assert answer.decision == ("clarify" if limit < 1 / share else "reject")


@pytest.fixture(scope="module")
def own_run(tiny_model, tmp_path_factory):
    """A model trained on one table, with no share out of scope stated: its folder, its suite and its store."""
    folder = tmp_path_factory.mktemp("own")
    dataset = {"name": "bot", "file": write_csv(folder / "rows.csv", easy_rows(1500)), "out_of_scope": "other"}
    content = tiny_suite(tiny_model, datasets=[dataset], methods=["dac_plus"], noise={}, oos_rate=None, max_error=0.2)
    content["models"][0]["epochs"] = 3
    record_run(content, folder / "store")
    return folder, content, folder / "store"


def test_an_unstated_share_out_of_scope_gives_figures_but_no_certificate_and_zero_may_be_stated(cli, own_run):
    store = own_run[2]
    assert "--oos-rate" in refusal(cli, "tiny", "--store", store) and sql(store, "FROM summary")[0]["accuracy"] > 0.9
    assert not sql(store, "FROM thresholds WHERE certified OR advice NOT LIKE '%--oos-rate%'")
    out, _ = cli("thresholds", "tiny", "--store", store, "--oos-rate", 0)
    assert "if 0.0% of the traffic is out of scope" in out and "counts each text once" in out


@pytest.mark.slow
def test_a_ready_model_is_not_certified_on_a_table_that_it_may_have_learnt(cli, own_run, tmp_path):
    folder, content, store = own_run
    models = [{"id": str(next(store.glob("artifacts/checkpoint/*"))), "name": "ready"}]
    content = content | {"models": models, "oos_rate": 0, "methods": ["ts"]}
    record_run(content, tmp_path)
    assert "trained elsewhere" in refusal(cli, "tiny", "--store", tmp_path, "--method", "ts")
    assert calibrant.thresholds("tiny", store=tmp_path, method="ts", vouch=True)["vouched"][0]
    record_run(content | {"models": [models[0] | {"finetune": "head"}]}, tmp_path)
    assert "trained elsewhere" in sql(tmp_path, "FROM thresholds WHERE training = 'head'")[0]["advice"]
    new = write_csv(tmp_path / "new.csv", easy_rows(600, seed=5))
    apart = {"name": "bot", "train": str(folder / "rows.csv"), "test": new, "out_of_scope": "other"}
    for changes, vouched in (({"vouch": True}, True), ({"datasets": [apart]}, False)):
        record_run(content | changes, tmp_path)
        assert sql(tmp_path, "SELECT certified, vouched FROM thresholds WHERE training = 'as_is'") == [
            {"certified": True, "vouched": vouched}
        ]


def test_saved_outputs_are_exported_only_with_the_model_that_made_them(own_run, tmp_path):
    source = open_outputs("tiny", own_run[2], {}).source
    model, arrays = shutil.copytree(next(own_run[2].glob("artifacts/checkpoint/*")), tmp_path / "model"), {}
    for split, name in (("validation", "spare_validation"), ("test", "test")):
        rows = source.named(name)
        arrays |= {f"{split}_{key}": rows.read(key) for key in ("logits", "texts")} | {f"{split}_labels": rows.labels}

    def export(name, arrays, **options):
        np.savez(tmp_path / "outputs.npz", **arrays)
        return calibrant.export(
            tmp_path / "outputs.npz", tmp_path / name, model=model, oos_rate=0, max_error=0.2, **options
        )

    assert export("same", arrays).certificate.checks_reading
    reordered = {k: v[:, ::-1] if "logits" in k else 2 - v if "labels" in k else v for k, v in arrays.items()}
    for wrong, options in ((reordered, {}), (arrays, {"max_length": 4})):
        with pytest.raises(InputError, match="does not give the saved logits"):
            export("other", wrong, **options)
    without_texts = {key: values for key, values in arrays.items() if "texts" not in key}
    with pytest.raises(InputError, match="no texts on which to check"):
        export("other", without_texts)
    assert export("vouched", without_texts, vouch=True).certificate.vouched


@pytest.mark.parametrize("rate", [0, 0.2])
def test_a_bound_that_the_test_rows_clearly_contradict_is_refused(rate, cli, tmp_path):
    arrays = saved_arrays()
    arrays["test_labels"][:200] = 0
    np.savez(tmp_path / "outputs.npz", **arrays)
    asked = tmp_path / "outputs.npz", "--oos-rate", rate, "--max-error", 0.05, "--vouch"
    assert "clearly contradict" in refusal(cli, *asked)


@pytest.mark.parametrize("error", [0, 0.02, 0.05])
def test_the_test_of_contradiction_is_exact_on_the_boundary(error):
    risk, accepted, outside, leak = Risk(0.05, oos_rate=0.3), 200, 60, 0.7 * (0.05 - error) / (0.3 * 0.95)
    chance = 0
    for leaked in range(25):
        p_values = (p_value_of_excess(Counts(accepted, accepted, w, outside, leaked), risk) for w in range(accepted))
        fewest = next(wrong for wrong, p in enumerate(p_values) if p <= 0.01)
        chance += stats.binom.pmf(leaked, outside, leak) * stats.binom.sf(fewest - 1, accepted, error)
    assert 0 < chance <= 0.01


def test_validation_rows_that_trained_certify_nothing_whatever_their_case(tmp_path):
    arrays = saved_arrays()
    texts = {"train_texts": [f"text {n}" for n in range(600)], "validation_texts": [f"TEXT  {n}" for n in range(1300)]}
    np.savez(tmp_path / "outputs.npz", **arrays, **texts)
    partition = Partition.of(open_outputs(tmp_path / "outputs.npz", None, {}).source)
    assert not partition.certifying[:600].any() and partition.certifying[600:].sum() > 400


@pytest.mark.parametrize("column", ["embeddings", "logits"])
def test_training_rows_are_told_by_their_outputs_when_only_one_side_has_texts(column, tmp_path):
    arrays = {name: values for name, values in saved_arrays().items() if column != "logits" or "embed" not in name}
    arrays[f"validation_{column}"][:600] = arrays[f"train_{column}"]
    np.savez(tmp_path / "outputs.npz", **arrays, validation_texts=np.arange(1300).astype(str))
    certifying = Partition.of(open_outputs(tmp_path / "outputs.npz", None, {}).source).certifying
    assert not certifying[:600].any() and certifying[600:].sum() > 400


def test_each_line_of_the_table_ships_with_the_command_beside_it(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("outputs.npz", **saved_arrays(noise=1.2))
    asked = "thresholds", "outputs.npz", "--oos-rate", 0.22, "--method", "ts", "--max-reject", 0.05
    line = next(row for row in json.loads(cli(*asked, "--format", "json")[0]) if row["certified"])
    cli(*next(shlex.split(each)[1:] for each in cli(*asked)[0].splitlines() if "calibrant export" in each))
    assert {"method": "ts"} | calibrant.load("bot").manifest.thresholds.to_json() == line
    assert "Both bounds hold together with 90%" in cli(*asked, "--max-error", 0.3)[0]


def test_an_export_of_pairs_knows_its_columns_and_refuses_single_texts(cli, tiny_model, tmp_path):
    rows = [(first, *row) for (first, _), row in zip(easy_rows(200, seed=1), easy_rows(200, outside=0), strict=True)]
    table = write_csv(tmp_path / "pairs.csv", rows, ("before", "message", "label"))
    dataset = {"name": "bot", "file": table, "text": ["before", "message"]}
    content = tiny_suite(tiny_model, datasets=[dataset], methods=["ts"], noise={}, oos_rate=0)
    record_run(content, tmp_path / "store")
    bot = calibrant.load(calibrant.export("tiny", tmp_path / "bot", method="ts", store=tmp_path / "store").folder)
    streamed = [
        json.loads(line) for line in cli("predict", tmp_path / "bot", table, "--format", "jsonl")[0].splitlines()
    ]
    assert [(row["text"], row["text_pair"]) for row in streamed] == [row[:2] for row in rows]
    assert bot.predict({"before": [rows[0][0]], "message": [rows[0][1]]}) == bot.predict([rows[0][:2]])
    with pytest.raises(InputError, match="calibrated on pairs"):
        bot.predict(["cancel it"])
    assert "calibrated on pairs" in cli("predict", tmp_path / "bot", table, "--text", "message", expect=2)
