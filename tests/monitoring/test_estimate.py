"""The monitor's estimates, verdicts and audit intervals, on simulated traffic."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit

from calibrant.deploy.export.reference_rows import MarkCounts, Readings, ReferenceRows
from calibrant.deploy.runtime.spelling import Spelling
from calibrant.monitoring.audit import confidence_sequence
from calibrant.monitoring.estimate import Interval, TrafficMixture
from calibrant.monitoring.verdicts import Now, Observed, Promise, judge

ACCEPT_AT = 0.8


def traffic(seed, rows, rate, has_scope=True):
    """Readings of a calibrator that is too sure of the scope, with which rows are outside and which are right."""
    generator = np.random.default_rng(seed)
    outside = generator.random(rows) < rate
    in_scope = expit(2 * generator.normal(np.where(outside, -0.5, 2), 1))
    right = expit(generator.normal(2.5, 1.5, rows))
    readings = Readings(in_scope * right, in_scope if has_scope else np.full(rows, np.nan), np.zeros(rows, int))
    return readings, outside, ~outside & (generator.random(rows) < right)


def fitted(readings, outside, correct, is_traffic=False):
    marks = MarkCounts.of([""], ["label"], np.ones(1), np.zeros(1, bool), is_traffic)
    return TrafficMixture(ReferenceRows(readings, outside, correct, marks, Spelling.of([])), ACCEPT_AT)


def mixture(seed=0, rows=2000, rate=0.2, has_scope=True):
    return fitted(*traffic(seed, rows, rate, has_scope))


def estimate(by, window, texts=None):
    return by.estimate(window, window.confidence >= ACCEPT_AT, np.arange(len(window)) if texts is None else texts)


def verdict_on(found, promise):
    return judge(Observed(1000, found), promise)


@pytest.mark.parametrize("has_scope", [True, False])
def test_estimates_follow_the_share_out_of_scope_and_their_intervals_hold(has_scope):
    errors, held = [], []
    for seed, rate in enumerate([0.0, 0.05, 0.22, 0.5, 0.8] * 3):
        readings, outside, correct = traffic([seed, 1], 2000, rate, has_scope)
        found = estimate(mixture(seed, has_scope=has_scope), readings)
        truths = outside.mean(), correct.mean(), 1 - correct[readings.confidence >= ACCEPT_AT].mean()
        pairs = list(zip((found.oos_rate, found.accuracy, found.accepted_error), truths, strict=True))
        errors += [abs(figure.value - truth) for figure, truth in pairs]
        held += [figure.low <= truth <= figure.high for figure, truth in pairs]
    assert np.mean(errors) < 0.02 and np.mean(held) > 0.85


def test_few_reference_rows_widen_the_interval_of_a_large_window():
    window = traffic(1, 20_000, 0.4)[0]
    few, many = (estimate(mixture(rows=rows), window).oos_rate for rows in (200, 5000))
    assert few.high - few.low > 3 * (many.high - many.low)


@pytest.mark.parametrize(("rows", "rate", "status"), [(5000, 0.3, "ok"), (500, 0.05, "ok"), (2000, 0.7, "alarm")])
def test_only_a_harmful_shift_is_an_alarm(rows, rate, status):
    verdict = verdict_on(estimate(mixture(), traffic(1, rows, rate)[0]), Promise(0.12, 0.2))
    assert verdict.status == status and ("probably broken" in verdict.reason) == (status == "alarm")


@pytest.mark.parametrize(("certified_rate", "status"), [(0.2, "alarm"), (0.55, "warning")])
def test_a_vague_error_past_the_bound_is_an_alarm_once_the_certified_share_is_plainly_wrong(certified_rate, status):
    found = estimate(mixture(rows=400), traffic(1, 2000, 0.6)[0])
    bound = (found.accepted_error.low + found.accepted_error.value) / 2
    assert verdict_on(found, Promise(bound, certified_rate)).status == status


def test_messages_that_are_like_neither_kind_are_an_alarm():
    readings = traffic(1, 2000, 0.2)[0]
    readings.in_scope[:600], readings.confidence[:600] = 0.6, 0.4
    verdict = verdict_on(estimate(mixture(), readings), None)
    assert verdict.status == "alarm" and "borderline" in verdict.reason


def test_a_window_of_refusals_and_a_reference_without_out_of_scope_rows():
    found = estimate(mixture(rate=0), Readings(np.zeros(300), np.full(300, 0.1), np.zeros(300, int)))
    assert (found.oos_rate, found.accuracy, found.accepted_error) == (None, (0, 0, 0), None)


def test_refusals_that_the_reference_lacks_cost_only_their_own_share():
    (window, *_), reference = traffic(1, 4000, 0.2), mixture()
    refused = replace(window, confidence=np.where(np.arange(4000) % 10, window.confidence, 0))
    before, after = estimate(reference, window), estimate(reference, refused)
    assert after.accuracy.value == pytest.approx(0.9 * before.accuracy.value, abs=0.015)
    assert after.oos_rate.value == pytest.approx(0.1 + 0.9 * before.oos_rate.value, abs=0.015)


def test_reference_rows_without_a_mistake_leave_an_error_of_a_few_percent_at_most():
    outside = np.arange(200) < 40
    in_scope = expit(np.where(outside, -6, 6) + np.random.default_rng(0).normal(size=200))
    readings = Readings(in_scope * 0.99, in_scope, np.zeros(200, int))
    found = estimate(fitted(readings, outside, ~outside), readings)
    assert 0.005 < found.accepted_error.high < 0.05 and 0.7 < found.accuracy.low < 0.8 < found.accuracy.high


def test_a_frequent_text_is_one_draw_unless_the_reference_rows_are_traffic_too():
    rows = np.r_[np.arange(300), np.zeros(100, int)]
    window = traffic(1, 300, 0.2)[0].take(rows)
    curated, sampled = (estimate(fitted(*traffic(0, 2000, 0.2), each), window, rows).accuracy for each in (False, True))
    assert curated.value == sampled.value and curated.high - curated.low > 1.5 * (sampled.high - sampled.low)


def test_the_audits_interval_holds_however_often_one_looks():
    labels, error = 300, 0.05
    wrong = (np.random.default_rng(0).random((2000, labels)) < error).cumsum(1)
    looks = np.arange(10, labels + 1, 10)

    def ever_missed(interval):
        ends = {(hits, rows): interval(hits, rows) for rows in looks for hits in set(wrong[:, rows - 1].tolist())}
        missed = [[not ends[row[n - 1], n].low <= error <= ends[row[n - 1], n].high for n in looks] for row in wrong]
        return np.any(missed, axis=1).mean()

    assert ever_missed(confidence_sequence) < 0.05 < ever_missed(Interval.counted)
    assert confidence_sequence(0, 300).high < 0.025 and confidence_sequence(30, 300).low > 0.05
    assert confidence_sequence(5, 5).high == 1 and confidence_sequence(0, 1).low == 0


@pytest.mark.parametrize(
    ("statuses", "now"),
    [
        ("ok alarm alarm ok ok", "ok since 3"),
        ("ok alarm alarm unjudged", "alarm since 1"),
        ("alarm unjudged alarm unjudged unjudged", "alarm since 0"),
        ("ok ok unjudged", "ok since 0"),
        ("ok unjudged unjudged", "unjudged since 1"),
        ("warning unjudged", "warning since 0"),
        ("warning unjudged unjudged", "unjudged since 1"),
        ("ok unreadable", "warning since 1"),
        ("alarm unreadable", "alarm since 0"),
        ("unjudged", "unjudged since 0"),
    ],
)
def test_the_status_is_about_now(statuses, now):
    small = {"unjudged": {"accuracy": None}, "unreadable": {"accuracy": None, "status": "warning"}}
    windows = [
        {"window": number, "starts_at": number + 1, "status": status, "accuracy": 0.9} | small.get(status, {})
        for number, status in enumerate(statuses.split())
    ]
    assert str(Now.of(windows)) == now
