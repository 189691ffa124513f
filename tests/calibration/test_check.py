"""The comparison of two classifiers, which `check` and the nightly gate share."""

import shutil

import numpy as np
import pytest
from helpers import INTENTS, easy_rows, record_run, sql, with_answers, write_csv
from hypothesis import given
from hypothesis import strategies as st

import calibrant
from calibrant.calibration.contenders import Answers
from calibrant.calibration.regression import _Traffic, _verdict, answered_share
from calibrant.errors import InputError
from calibrant.flows.run.gate import apply_gate
from calibrant.metrics._bootstrap import unweighted
from calibrant.storage.store import Store
from calibrant.suites.loading import parse_suite


@given(st.lists(st.tuples(st.sampled_from([0, 0.2, 0.5, 0.7, 1]), st.booleans()), min_size=1), st.floats(0.01, 0.6))
def test_the_answered_share_is_that_of_the_best_threshold(rows, max_error):
    confidence, wrong = map(np.array, zip(*rows, strict=True))
    accepted = [confidence >= threshold for threshold in set(confidence) - {0}]
    best = max(((each & ~wrong).mean() for each in accepted if wrong[each].mean() <= max_error + 1e-9), default=0)
    assert unweighted(answered_share(confidence.astype(float), wrong, max_error)) == pytest.approx(best)


def test_refusing_what_is_out_of_scope_costs_nothing():
    wrong = np.arange(10) >= 8
    refusing, answering = (unweighted(answered_share(each, wrong, 0.2)) for each in (1.0 - wrong, np.ones(10)))
    assert refusing == answering == 0.8


@pytest.mark.parametrize(
    ("points", "margins_to_doubt", "expected"),
    [
        ((-1.2, -2.2, -0.4), 1, "better"),
        ((0.3, 0.1, 0.6), 1, "within the margin"),
        ((0.3, -1, 2), 1, "tie"),
        ((2, -1, 5), 1, "unsettled"),
        ((2, -1, 5), 10, "tie"),
        ((2, 0.2, 5), 10, "unsettled"),
        ((8, -1, 15), 10, "unsettled"),
        ((2, 0.6, 5), 10, "worse"),
    ],
)
def test_verdicts(points, margins_to_doubt, expected):
    assert _verdict(*points, 0.5, margins_to_doubt) == expected


def test_the_messages_of_one_user_are_resampled_together():
    def spread(groups):
        said = np.repeat(np.array(["a", "a", "a", "b"] * 10, object), 16)
        answers = Answers(np.full(len(said), "a", object), said, np.ones(len(said)), groups)
        return _Traffic.of(answers, 0).accuracy(500)[1].std()

    assert spread(np.repeat(np.arange(40), 16)) == pytest.approx(4 * spread(None), rel=0.15)


class Shop:
    """Runs of one suite, each gated as a nightly run is."""

    def __init__(self, folder):
        self.folder, self.store = folder, folder / "store"

    def run(self, model, dataset=(), **settings):
        dataset = {"name": "shop", "out_of_scope": "other", **dict(dataset)}
        content = {"name": "shop", "datasets": [dataset], "models": [model], "methods": ["platt"], "resamples": 200}
        content |= {"reference_encoder": None, "noise": {}, **settings}
        run = record_run(content, self.store)
        apply_gate(Store(self.store), parse_suite(content, self.folder, "suite"), run)
        return run

    def table(self, rows, **dataset):
        return self.run({"name": "vendor", "predictions": write_csv(self.folder / "answers.csv", rows)}, dataset)

    def head(self, model, traffic, *train):
        tables = [write_csv(self.folder / f"train-{n}.csv", rows) for n, rows in enumerate(train)]
        dataset = {"train": tables, "traffic": write_csv(self.folder / "traffic.csv", traffic)}
        return self.run({"name": "head", "id": str(model), "finetune": "head"}, dataset)

    def check(self, old, new, **options):
        frame = calibrant.check(old, new, method="platt", store=self.store, **options)
        accuracy, answered = frame.to_dict("records")
        return accuracy, answered, " ".join(frame.attrs["notes"])

    def gate(self, run):
        (row,) = sql(self.store, "FROM baseline_checks WHERE run_id = ?", run)
        return row["outcome"], row["detail"]


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path)


ANSWERS = with_answers(easy_rows(400))


@pytest.mark.slow
def test_a_classifier_that_is_predictably_wrong_is_the_worse_one(shop):
    # Its scores tell exactly when it is wrong, so its Brier score is next to 0.
    poor = [
        (text, label, label, 0.9)
        if row % 3 == 0 and label != "other"
        else (text, label, next(each for each in INTENTS if each != label), 0.1)
        for row, (text, label, *_) in enumerate(ANSWERS)
    ]
    old, new = shop.table(poor), shop.table(ANSWERS)
    assert [each["verdict"] for each in shop.check(old, new)[:2]] == ["better", "better"]
    assert [each["verdict"] for each in shop.check(new, old)[:2]] == ["worse", "worse"]
    assert shop.gate(new)[0] == "not_worse"


@pytest.mark.slow
def test_the_same_labels_with_useless_scores_answer_less(shop):
    old = shop.table(ANSWERS)
    new = shop.table([(*row[:3], number % 7 / 7) for number, row in enumerate(ANSWERS)])
    accuracy, answered, _ = shop.check(old, new, max_error=0.08)
    assert (accuracy["verdict"], answered["verdict"], answered["max_error"]) == ("tie", "worse", 0.08)
    outcome, detail = shop.gate(new)
    assert outcome == "worse" and detail.startswith("the share answered rightly at")


@pytest.mark.slow
def test_an_added_intent_is_not_blamed_for_old_labels_and_gains_on_new_ones(shop):
    def sample(label, said, score):
        return [*ANSWERS, *((f"lost card {n}", label, said, score) for n in range(60))]

    old = shop.table(sample("other", "hotel", 0.2))
    train = write_csv(shop.folder / "train.csv", [(f"about {name}", name) for name in (*INTENTS, "lost_card")])
    stale = shop.table(sample("other", "lost_card", 1.0), train=train)
    accuracy, answered, notes = shop.check(old, stale)
    assert accuracy["verdict"] == "tie" and answered["verdict"] in ("tie", "better") and answered["new"] > 0.5
    assert "60 such answers to out-of-scope rows count as unanswered" in notes
    outcome, detail = shop.gate(stale)
    assert outcome == "not_worse" and "No test row is labelled 'lost_card'" in detail
    # Seen from the other side, the intent was removed.
    assert shop.check(stale, old)[1]["old"] == answered["new"]

    accuracy, answered, notes = shop.check(old, shop.table(sample("lost_card", "lost_card", 1.0)))
    assert accuracy["verdict"] == answered["verdict"] == "better" and "On the intents that both have" in notes


@pytest.mark.slow
def test_a_renamed_intent_is_no_gain(shop):
    renamed = [tuple("stay" if cell == "hotel" else cell for cell in row) for row in ANSWERS]
    accuracy, *_ = shop.check(shop.table(ANSWERS), shop.table(renamed))
    assert accuracy["old"] == accuracy["new"] > 0.9


@pytest.mark.slow
def test_rows_that_trained_either_side_are_left_out(shop):
    learnt = [(text, label, label, 1.0) if label != "other" else row for row in ANSWERS for text, label in [row[:2]]]
    # The training table spells them otherwise.
    train = write_csv(shop.folder / "train.csv", [(text.upper(), label) for text, label, *_ in ANSWERS[:200]])
    old = shop.table(ANSWERS)
    accuracy, _, notes = shop.check(old, shop.table(learnt[:200] + ANSWERS[200:], train=train))
    assert accuracy["old"] == accuracy["new"] and accuracy["n"] == sum(row[1] != "other" for row in ANSWERS[200:])
    assert "more were left out" in notes

    everything = shop.table(learnt, train=write_csv(shop.folder / "train.csv", [row[:2] for row in ANSWERS]))
    with pytest.raises(InputError, match="trained or fitted on nearly all"):
        shop.check(old, everything)
    assert shop.gate(everything)[0] == "not_compared"


@pytest.mark.slow
def test_a_vendors_export_is_given_the_runs_answers(shop):
    old = shop.table(ANSWERS)
    calibrant.export(old, bot := shop.folder / "bot", method="platt", accept_at=0.7, store=shop.store)
    accuracy, answered, notes = shop.check(bot, old)
    assert accuracy["old"] == accuracy["new"] and answered["n"] == pytest.approx(200, abs=3)
    assert f"holds no classifier, so it was given the run's answers. To compare those, check {old}" in notes
    # An intent that sorts first moves every column of the table.
    added = shop.table([*with_answers(easy_rows(200, 1)), *((f"a card {n}", "card", "card", 1.0) for n in range(50))])
    accuracy, *_ = shop.check(bot, added)
    assert accuracy["new"] - accuracy["old"] == pytest.approx(50 / accuracy["n"], abs=0.01)


@pytest.mark.slow
def test_the_way_back_from_an_export_to_a_retrained_model(shop, tiny_model):
    def of_baggage(count, seed, label):
        rows = easy_rows(count * 3, seed, outside=0, wrong=0)
        return [(text.replace("hotel", "baggage"), label) for text, was in rows if was == "hotel"]

    train, sample = easy_rows(200, 1, outside=0, wrong=0), [*easy_rows(400, 2), *of_baggage(50, 3, "other")]
    old = shop.head(tiny_model, sample, train)
    calibrant.export(old, bot := shop.folder / "bot", method="platt", max_error=0.4, store=shop.store)

    # The export fitted on half of its own sample. On the rest it is the model of its run.
    accuracy, answered, _ = shop.check(bot, old)
    assert accuracy["old"] == accuracy["new"] and answered["n"] == pytest.approx(len(sample) / 2, abs=10)
    assert (answered["max_error"], answered["verdict"]) == (0.4, "tie")

    # The same model on harder traffic has not got worse.
    harder = shop.head(tiny_model, easy_rows(300, 4, wrong=0.4), train)
    accuracy, *_ = shop.check(old, harder)
    assert accuracy["paired"] and accuracy["old"] == accuracy["new"] < 0.85 and shop.gate(harder)[0] == "not_worse"

    taught = of_baggage(60, 5, "baggage")
    stale = shop.head(tiny_model, sample, train, taught)
    assert shop.gate(stale)[0] == "not_worse"
    assert all(each["verdict"] in ("tie", "better") for each in shop.check(bot, stale)[:2])

    fresh = shop.head(tiny_model, [*easy_rows(300, 6), *of_baggage(60, 7, "baggage")], train, taught)
    by_export, by_run = shop.check(bot, fresh), shop.check(old, fresh, max_error=0.4)
    assert by_export[0]["verdict"] == by_export[1]["verdict"] == "better" and shop.gate(fresh)[0] == "not_worse"
    assert by_export[0]["old"] == pytest.approx(by_run[0]["old"], abs=0.01)
    assert by_export[1]["old"] == pytest.approx(by_run[1]["old"], abs=0.01)
    assert shop.check(fresh, bot)[0]["verdict"] == "worse"

    shutil.rmtree(bot / "model")
    with pytest.raises(InputError, match=f"holds no model to answer with; check {old} instead"):
        shop.check(bot, fresh)
