"""Whether an intent that is called safe keeps the bound, on simulated rows whose errors are known."""

from dataclasses import replace

import numpy as np
import pytest

from calibrant.calibration.intents import IntentRows, standings
from calibrant.calibration.rules import LabelledEvidence
from calibrant.certificate import Certificate, Evidence, IntentBound
from calibrant.classes import Classes

CLASSES = Classes.in_order(("common", "other"))
RULE = Certificate(certified=True, accept_at=0.5, reject_below=0.0, max_error=0.1)


def drawn(chance, size, errors, groups=None):
    """Half of the rows are answered with each intent, and are wrong at its rate whatever their confidence."""
    said = np.arange(size) % 2
    wrong, inside = chance.random(size) < np.array(errors)[said], np.ones(size, bool)
    evidence = Evidence(chance.random(size), None, ~inside, said)
    return LabelledEvidence(evidence, wrong, inside, ~inside, groups), np.where(wrong, 1 - said, said)


def rows_of(seed, size, errors, groups=None):
    chance = np.random.default_rng(seed)
    return IntentRows(drawn(chance, size, errors)[0], *drawn(chance, size, errors, groups), None, None, (1.0, 1.0))


def judged(rows, rule=RULE):
    return list(standings(rule, 1, CLASSES, rows))


@pytest.mark.slow
def test_an_intent_just_past_the_bound_is_seldom_safe_even_at_its_luckiest_threshold():
    passes = []
    for seed in range(150):
        rows = rows_of(seed, 1000, (0.02, 0.101))
        own, confidence = rows.certifying.evidence.predicted == 1, rows.certifying.evidence.confidence
        order = np.argsort(-confidence[own])
        sizes = np.arange(1, own.sum() + 1)
        luck = (0.1 * sizes - np.cumsum(rows.certifying.wrong[own][order])) / np.sqrt(sizes)
        rule = replace(RULE, accept_at=confidence[own][order][luck.argmax()])
        passes.append(judged(rows, rule)[1].verdict == "safe")
    # Its part of the risk is 2.5%.
    assert sum(passes) <= 5


def test_the_labels_that_are_asked_for_are_about_enough():
    first = judged(rows_of(0, 200, (0.02, 0.02)))[0]
    assert first.verdict == "unproven"
    size = 200 + first.labels_needed // 2
    assert size < 3000 and sum(judged(rows_of(seed, size, (0.02, 0.02)))[0].verdict == "safe" for seed in range(10)) > 6


def test_groups_test_rows_and_an_own_bound_each_withhold_a_pass():
    rows = rows_of(0, 2000, (0.01, 0.01))
    assert [each.verdict for each in judged(rows)] == ["safe", "safe"]
    assert {each.verdict for each in judged(rows_of(0, 2000, (0.01, 0.01), np.arange(2000) // 100))} == {"unproven"}
    test = drawn(np.random.default_rng(1), 1000, (0.01, 0.3))[0]
    assert [each.verdict for each in judged(replace(rows, test=test))] == ["safe", "past the bound"]
    own = judged(rows, replace(RULE, intents=(IntentBound("other", 1, 0.001, labels_needed=900),)))[1]
    assert (own.verdict, own.n_accepted, own.labels_needed, own.max_error) == ("not accepted", 0, 900, 0.001)
