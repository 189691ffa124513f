"""Certificates from arrays: the whole risk, the table's share of it, bounds by intent, and groups."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import expit

from calibrant.calibration.bound import Counts, Risk, design_effect, p_value
from calibrant.calibration.levels import ERROR_LEVELS, next_useful, risks_of_levels, table_of
from calibrant.calibration.rules import LabelledEvidence, with_accepting, with_counts, with_rejecting
from calibrant.calibration.spec import split_errors
from calibrant.calibration.summaries import described
from calibrant.certificate import ANY_ANSWER, Certificate, Evidence, IntentBound
from calibrant.errors import InputError

ASKED = Certificate(False, None, 0.0, max_error=0.1, on_traffic=True)
CANCEL, REFUND, RARE = IntentBound("cancel", 0, 0.06), IntentBound("refund", 1, 0.05), IntentBound("rare", 3, 0.02)


def labelled(confidence, wrong, predicted=None, groups=None):
    none = np.zeros(len(wrong), bool)
    return LabelledEvidence(Evidence(confidence, None, none, predicted), wrong, ~none, none, groups)


def outcomes(chances, luck, is_world):
    """The world's rows keep their chances of being wrong, so that few of them give the true error."""
    return chances if is_world else luck < chances


def with_intents(seed, count, is_world=False):
    """The first intent is more often wrong than its confidence says, and the last is rare."""
    generator = np.random.default_rng(seed)
    odds, predicted = generator.normal(3, 2, count), generator.choice(4, count, p=[0.3, 0.3, 0.39, 0.01])
    wrong = outcomes(expit(0.5 * (predicted == 0) - odds), 1 - generator.random(count), is_world)
    return labelled(expit(odds), wrong, predicted)


def in_groups(seed, count, kind, is_world=False):
    """So many users' messages. Each repeats one message, or else 4% of them are never understood."""
    generator = np.random.default_rng(seed)
    sizes = np.minimum(generator.zipf(2, count), 40) if kind == "repeats" else generator.geometric(1 / 5, count)
    groups = np.repeat(np.arange(count), sizes)
    if kind == "repeats":
        odds, luck = generator.normal(2, 2, count)[groups], generator.random(count)[groups]
        return labelled(expit(odds), outcomes(expit(-odds), luck, is_world), groups=groups)
    odds, lost = generator.normal(2, 2, len(groups)), outcomes(0.04, generator.random(count)[groups], is_world)
    wrong = outcomes(expit(-odds), 1 - generator.random(len(groups)), is_world)
    return labelled(expit(odds), 1 - (1 - lost) * (1 - wrong), groups=groups)


def is_broken(certificate, world):
    accepted = certificate.decide(world.evidence) == "accept"
    bounds = [(accepted & world.evidence.answered_with(each), each.max_error) for each in certificate.intents]
    return any(
        world.wrong[rows].sum() > error * rows.sum() for rows, error in [(accepted, certificate.max_error), *bounds]
    )


def failures_of_400(certify, world):
    found, seed = [], 0
    while len(found) < 400:
        certificate, seed = certify(seed), seed + 2
        found += [certificate] if certificate.certified else []
        assert seed < 2400
    broken = sum(is_broken(each, world) for each in found)
    print(f"{broken} of 400 broken, from {seed // 2} samples")
    return broken, found


def test_a_stated_error_gets_the_whole_risk():
    """2 errors in 91 have an exact upper bound of 6.8%."""
    confidence = np.r_[np.full(91, 0.97), np.full(200, 0.2)]
    rows = labelled(confidence, np.r_[np.arange(91) < 2, np.ones(200, bool)])
    passed = [with_accepting(replace(ASKED, max_error=error), rows, rows, 0.05).certified for error in (0.067, 0.069)]
    assert passed == [False, True]


def test_the_table_divides_one_risk_and_spends_it_where_it_counts():
    scores = with_intents(0, 500).scores(None)
    risks = risks_of_levels(scores, scores.sizes, 0.0, 0.05)
    assert sum(risks.values()) == pytest.approx(0.05) and set(ERROR_LEVELS) <= risks.keys()
    assert risks[0.4] < 0.05 / 16 and max(risks.values()) > 0.05 / 4


def test_the_table_shows_where_the_traffic_accepted_leaps():
    """Past the surest 40%, all are 8% wrong. So 6% errors accept everything, and 5% barely may."""
    confidence = np.r_[np.full(1600, 0.99), np.full(2400, 0.92)]
    rows = labelled(confidence, np.r_[np.arange(1600) < 16, np.arange(2400) < 192])
    table = list(table_of(ASKED, rows, rows))
    table = [replace(line, test_accepted=(line.decide(rows.evidence) == "accept").mean()) for line in table]
    shares = [line.test_accepted for line in table]
    assert shares == sorted(shares) and all(line.picked and line.confidence == 0.95 for line in table)
    at_five = next(line for line in table if line.max_error == 0.05)
    assert at_five.test_accepted == 0.4 and next_useful(at_five, table).max_error in (0.06, 0.07)
    assert next_useful(table[-2], table) is None


def test_an_intent_keeps_its_own_bound_and_one_that_cannot_is_never_accepted():
    proposing, certifying, world = with_intents(0, 2000), with_intents(1, 2000), with_intents(2, 50_000)
    found = with_counts(with_accepting(replace(ASKED, intents=(CANCEL, RARE)), proposing, certifying, 0.05), certifying)
    cancel, rare = found.intents
    assert cancel.accept_at > found.accept_at and cancel.n_wrong < 0.06 * cancel.n_accepted
    assert not is_broken(found, world) and Certificate.from_json(found.to_json()) == found
    assert set(found.decide(world.evidence)[world.evidence.predicted == 3]) == {"clarify"}
    assert rare.accept_at is None and f"About {rare.labels_needed:,} more labelled rows" in " ".join(described(found))
    assert rare.labels_needed > 4000
    with pytest.raises(ValueError, match="predicted label"):
        found.decide(replace(world.evidence, predicted=None))


def test_an_intent_with_too_few_rows_takes_no_risk_from_the_others():
    rows = with_intents(0, 600), with_intents(1, 600)
    refused = [replace(each, evidence=replace(each.evidence, unreadable=each.evidence.predicted == 3)) for each in rows]
    bounded = with_accepting(replace(ASKED, intents=(RARE,)), *rows, 0.05)
    assert bounded.accept_at == with_accepting(ASKED, *refused, 0.05).accept_at


def test_every_label_may_have_a_bound():
    intents = tuple(IntentBound(str(column), column, 0.1) for column in range(4))
    found = with_accepting(replace(ASKED, intents=intents), with_intents(0, 2000), with_intents(1, 2000), 0.05)
    sure = Evidence(np.ones(2), None, np.zeros(2, bool), np.array([0, 4]))
    assert found.certified and found.decide(sure).tolist() == ["accept", "clarify"]


def test_copies_within_a_group_add_no_evidence():
    once = with_intents(0, 400)
    copies = np.repeat(np.arange(400), 5)
    copied = labelled(once.evidence.confidence[copies], once.wrong[copies], groups=copies)
    for threshold in (0.7, 0.9, 0.999):
        single, grouped = (p_value(rows.scores(None).counts(threshold, 0.1), Risk(0.1)) for rows in (once, copied))
        assert grouped == pytest.approx(single)
    assert with_rejecting(ASKED, copied).reject_bound <= 0.02
    assert with_rejecting(ASKED, copied).reject_below == with_rejecting(ASKED, once).reject_below


@given(st.integers(1, 300), st.floats(0, 1), st.floats(0.01, 0.5))
def test_groups_of_one_row_give_the_exact_test(rows, share, max_error):
    wrong = np.arange(rows) < share * rows
    effect = design_effect(np.ones(rows), wrong.astype(float), max_error)
    found = p_value(Counts(rows, rows, wrong.sum(), 0, 0, effect), Risk(max_error))
    assert found == pytest.approx(stats.binom.cdf(wrong.sum(), rows, max_error))


def test_few_errors_are_no_sign_of_independence_and_many_are():
    rows, scattered = np.full(100, 10.0), np.arange(100) < 95
    assert design_effect(rows, np.zeros(100), 0.1) == 10 and design_effect(rows, 1.0 * scattered, 0.1) < 1.5


def test_the_lowest_threshold_is_called_any_answer():
    confidence = np.r_[np.full(200, ANY_ANSWER), np.zeros(20)]
    rows = labelled(confidence, confidence == 0)
    assert next(described(with_accepting(ASKED, rows, rows, 0.05))).startswith("Accept any answer")


def test_errors_as_people_give_them():
    assert split_errors([np.float32(0.5), "a=b = 0.02", {"c": 0.01}]) == (0.5, {"a=b": 0.02, "c": 0.01})
    assert split_errors("0.1") == (0.1, {}) and split_errors(None) == (None, {})
    for bad, words in (([0.1, 0.2], "twice"), ("refund=2", "22% is 0.22"), ("refund", "is refund"), (np.nan, "is nan")):
        with pytest.raises(InputError, match=words):
            split_errors(bad)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "users"), [("repeats", 900), ("lost users", 350)])
def test_of_400_certificates_on_groups_no_more_fail_than_chance_explains(kind, users):
    world = in_groups(10**6, 8000, kind, is_world=True)

    def certify(seed, **changes):
        return with_accepting(ASKED, *(replace(in_groups(seed + n, users, kind), **changes) for n in (0, 1)), 0.05)

    assert failures_of_400(certify, world)[0] <= 30
    ungrouped = sum(is_broken(certify(seed, groups=None), world) for seed in range(0, 200, 2))
    print(f"{ungrouped} of 100 samples without their groups")
    assert ungrouped > 10


@pytest.mark.slow
def test_of_400_certificates_with_bounds_by_intent_no_more_fail_than_chance_explains():
    """One fails if any of its three bounds does."""
    asked = replace(ASKED, intents=(CANCEL, REFUND))
    broken, found = failures_of_400(
        lambda seed: with_accepting(asked, with_intents(seed, 1000), with_intents(seed + 1, 1500), 0.05),
        with_intents(10**6, 20_000, is_world=True),
    )
    whole = sum(all(intent.accept_at for intent in each.intents) for each in found)
    print(f"{whole} certified both intents")
    assert broken <= 30 and whole > 100
