"""dac_plus on rows whose distances rise alike with typos, with a new domain and out of scope."""

import numpy as np
import pytest
from helpers import simulate

from calibrant import metrics
from calibrant.calibrators import DacPlus, TemperatureScaling
from calibrant.calibrators._dac_plus_reference import DacPlusWithReference
from calibrant.signals import DAMAGE, REFERENCE, Signal

DISTANCE = Signal("knn")


def draw(seed, kind, count=1000):
    """Only typos make the model worse, and only they damage words."""
    drawn = simulate(seed, *((0, count) if kind == "outside" else (count, 0)), noise=3.0 if kind == "typos" else 1.0)
    generator = np.random.default_rng([seed, 1])
    distance = generator.lognormal(0, 0.2, count) * (1 if kind == "clean" else 2.5)
    damage = generator.uniform(0.25, 0.35, count) * (kind == "typos")
    return drawn["logits"], drawn["labels"], np.column_stack([distance, damage, generator.normal(size=(count, 4))])


def fitted(kind, seed, signals=(DISTANCE, DAMAGE), **options):
    """The method, and a function from a kind of row to that method's arguments and the rows' labels."""
    method, width = kind(**options), 6 if kind is DacPlusWithReference else len(signals)
    method.expect([*signals, Signal(None, REFERENCE)] if kind is DacPlusWithReference else signals)
    parts = draw(seed, "clean", 400), draw(seed + 1, "outside", 200), draw(seed + 2, "typos", 400)
    logits, labels, distances = map(np.concatenate, zip(*parts, strict=True))
    method.fit(logits, labels, distances[:, :width], shifted=np.arange(1000) >= 600)

    def rows(name):
        logits, labels, distances = draw(seed + 3, name)
        return (logits, distances[:, :width]), labels

    return method, rows


@pytest.mark.parametrize("seed", [0, 10, 20])
def test_a_new_domain_gets_temperature_scaling_and_typos_get_doubt(seed):
    (method, rows), plain = fitted(DacPlus, seed), TemperatureScaling().fit(*draw(seed, "clean", 400)[:2])
    given, _ = rows("new domain")
    np.testing.assert_allclose(method.confidence(*given), plain.confidence(given[0]))
    given, labels = rows("typos")
    ours, theirs = (metrics.ece(each.confidence(*given), given[0].argmax(1) == labels) for each in (method, plain))
    assert ours < theirs / 3


def test_copies_teach_nothing_where_damage_cannot_be_measured():
    method, rows = fitted(DacPlus, 0, signals=[DISTANCE])
    given, _ = rows("new domain")
    plain = TemperatureScaling().fit(*draw(0, "clean", 400)[:2])
    np.testing.assert_allclose(method.confidence(*given), plain.confidence(given[0]))


@pytest.mark.parametrize("kind", [DacPlus, DacPlusWithReference])
def test_no_rate_is_assumed_and_the_score_still_detects(kind):
    method, rows = fitted(kind, 0)
    (inside, _), (outside, _) = rows("clean"), rows("outside")
    assert method.in_scope(*outside) is None
    np.testing.assert_array_equal(method.confidence(*outside), method.confidence_in_scope(*outside))
    assert metrics.auroc(method.score(*inside), method.score(*outside)) > 0.99


@pytest.mark.parametrize("kind", [DacPlus, DacPlusWithReference])
def test_typos_are_not_read_as_out_of_scope(kind):
    method, rows = fitted(kind, 0, oos_rate=0.2)
    (typos, labels), (outside, _) = rows("typos"), rows("outside")
    assert (method.in_scope(*typos) > 0.5).mean() > 0.95 and (method.in_scope(*outside) < 0.5).mean() > 0.9
    assert method.confidence_in_scope(*typos).mean() == pytest.approx((typos[0].argmax(1) == labels).mean(), abs=0.1)


@pytest.mark.parametrize("kind", [DacPlus, DacPlusWithReference])
def test_one_pass_gives_both_the_confidence_and_the_scope(kind, monkeypatch):
    method, rows = fitted(kind, 0, oos_rate=0.2)
    method.refusals_, (given, _) = [0], rows("typos")
    apart, passes, once = (method.confidence(*given), method.in_scope(*given)), [], DacPlus._in_scope
    monkeypatch.setattr(DacPlus, "_in_scope", lambda *arguments: passes.append(1) or once(*arguments))
    np.testing.assert_array_equal(method.confidence_and_scope(*given), apart)
    assert len(passes) == 1
