import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import simulate
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.optimize import approx_fprime
from scipy.special import log_softmax
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from calibrant import calibrators, metrics
from calibrant.calibrators import Calibrator, Dac, DacPlus, TemperatureScaling, TopLabelCalibrator
from calibrant.calibrators._dac import knee
from calibrant.calibrators._dac_plus_reference import DacPlusWithReference
from calibrant.catalogue import METHODS
from calibrant.distances import NearestNeighbours
from calibrant.models.training.finetune import smoothed_targets
from calibrant.signals import REFERENCE, SCORE, Signal

INDEX = NearestNeighbours(normalize=False).fit(simulate(0, 600)["embeddings"])


def rows(seed, inside=600, outside=200, **options):
    drawn = simulate(seed, inside, outside, **options)
    return drawn["logits"], drawn["labels"], INDEX.measure(drawn["embeddings"])


def test_settings_are_changed_and_shown_as_in_scikit_learn():
    original = METHODS.get("dac")()
    changed = clone(original).set_params(grid_end=3)
    assert changed.get_params() == original.get_params() | {"grid_end": 3} and "grid_end=3" in repr(changed)
    with pytest.raises(ValueError, match="Invalid parameter 'ends'"):
        changed.set_params(ends=3)
    with pytest.raises(NotFittedError):
        check_is_fitted(changed)


@pytest.mark.parametrize("name", METHODS.names())
def test_contract(name, tmp_path):
    (logits, _, distances), unfitted = rows(2), METHODS.get(name)()
    with pytest.raises(NotFittedError):
        unfitted.score(logits, distances)
    method = clone(unfitted).fit(*rows(1))
    method.save(tmp_path / "saved.npz")
    # Ordinary rows, saturated ones, and one very far away.
    logits, distances = np.r_[logits, logits[:3] * 1000], np.r_[distances, 0, 1e-9, 1e9]
    score = method.score(logits, distances)
    assert np.isfinite(score).all()
    assert (method.predict(logits) == logits.argmax(1)).all()
    for twin in (type(method).load(tmp_path / "saved.npz"), unfitted.fit(*rows(1))):
        np.testing.assert_array_equal(twin.score(logits, distances), score)
    np.testing.assert_allclose(method.score(logits[5:6], distances[5:6]), score[5:6])
    if isinstance(method, TopLabelCalibrator):
        confidence = method.confidence(logits, distances)
        assert ((confidence >= 0) & (confidence <= 1)).all()
    if isinstance(method, Calibrator):
        proba = method.predict_proba(logits, distances)
        np.testing.assert_allclose(proba.sum(1), 1)
        np.testing.assert_allclose(proba[np.arange(len(proba)), logits.argmax(1)], proba.max(1))
        np.testing.assert_allclose(confidence, proba.max(1))
    for bad in (logits[:, :3], np.full_like(logits, np.nan), logits[0]):
        with pytest.raises(ValueError):
            method.score(bad, distances)


@pytest.mark.parametrize("name", ["ts", "ts_ece", "dac_plus", "density_ts", "platt", "isotonic"])
def test_mends_an_overconfident_model(name):
    logits, labels, distances = rows(2, 4000, 0, noise=1.6)
    errors = [
        metrics.ece(
            METHODS.get(each)().fit(*rows(1, 2000, 0, noise=1.6)).confidence(logits, distances),
            logits.argmax(1) == labels,
        )
        for each in ("uncalibrated", name)
    ]
    assert errors[0] > 0.1 and errors[1] < 0.04


@given(
    logits=arrays(float, (12, 3), elements=st.floats(-30, 30, width=16)),
    labels=arrays(int, 10, elements=st.integers(0, 2)),
    distances=arrays(float, 12, elements=st.floats(0, 100, width=16)),
)
@pytest.mark.parametrize("name", ["ts", "dac_plus", "density_ts", "platt"])
def test_any_small_sample_fits(name, logits, labels, distances):
    method = METHODS.get(name)().fit(logits, np.r_[labels, -1, -1], distances)
    assert np.isfinite(method.score(logits, distances)).all()


@pytest.mark.parametrize("module", ["_dac_plus", "_temperature", "_solvers"])
def test_gradients_match_their_losses(module, monkeypatch):
    checked = []

    def check(loss, start, bounds):
        point = start + 0.1
        np.testing.assert_allclose(loss(point)[1], approx_fprime(point, lambda theta: loss(theta)[0]), atol=1e-5)
        checked.append(point)
        return start

    monkeypatch.setattr(f"calibrant.calibrators.{module}.minimise", check)
    (calibrators.DensityAwareTemperature if module == "_temperature" else DacPlus)().fit(
        *rows(1), shifted=np.arange(800) % 2
    )
    assert checked


@pytest.mark.parametrize(
    ("temperature", "expected"),
    [(1, [0.0465, 0.9346, 0.0189]), (2, [0.1634, 0.7324, 0.1042]), (0.5, [0.0025, 0.9971, 0.0004])],
)
def test_the_articles_temperatures(temperature, expected):
    method = TemperatureScaling().fit([[1.0, 4.0, 0.1]], [1])
    method.temperature_ = temperature
    assert method.predict_proba([[1.0, 4.0, 0.1]])[0] == pytest.approx(expected, abs=5e-5)


def test_the_articles_smoothed_target():
    assert smoothed_targets(torch.tensor([2]), 3, 0.1)[0].tolist() == pytest.approx([0.05, 0.05, 0.9])


def test_temperature_for_traffic_is_higher():
    plain, traffic = (METHODS.get(name)().fit(*rows(1)) for name in ("ts_ece", "ts_ece_traffic"))
    assert traffic.temperature_ > 1.2 * plain.temperature_


def test_dac_stores_the_curve_that_it_chose_from():
    logits, labels, distances = rows(1)
    dac, inside = Dac(max_ece_increase=None).fit(logits, labels, distances), labels >= 0
    chosen = dac.phis_.tolist().index(dac.phi_)
    confidence, score = dac.confidence(logits, distances), dac.score(logits, distances)
    assert len(dac.phis_) == 201 and dac.phis_[-1] == pytest.approx(1 / np.median(distances[inside]))
    assert dac.has_knee_ and dac.on_front_[chosen]
    assert dac.eces_[chosen] == pytest.approx(metrics.ece(confidence[inside], (logits.argmax(1) == labels)[inside]))
    assert dac.praucs_[chosen] == pytest.approx(metrics.prauc(score[inside], score[~inside]))
    assert dac.eces_[chosen] > dac.eces_[0]


@pytest.mark.parametrize("end", [1, -2])
def test_a_ripple_at_the_end_of_a_front_is_no_knee(end):
    x = np.r_[0, 0.001, np.linspace(0.1, 0.9, 9), 0.999, 1]
    inward, outward = (1 - x) ** 3, 1 - x**3
    outward[end] = 1 - x[end] - 0.0005
    assert knee(x, outward) is None
    assert x[knee(x, inward)] == pytest.approx(0.4)


def test_a_bend_is_a_knee_beside_a_larger_bulge():
    assert knee(np.array([0, 0.02, 0.9, 1]), np.array([1, 0.6, 0.55, 0])) == 1


@given(st.integers(0, 10**6), st.floats(0.05, 3), st.floats(0.5, 2.5))
@settings(max_examples=20)
def test_default_dac_never_raises_ece_on_its_fitting_rows(seed, scale, noise):
    logits, labels, distances = rows(seed, 200, 60, noise=noise)
    logits, inside = logits * scale, labels >= 0
    before, after = (
        metrics.ece(
            method.fit(logits, labels, distances).confidence(logits, distances)[inside],
            (logits.argmax(1) == labels)[inside],
        )
        for method in (calibrators.Uncalibrated(), Dac())
    )
    assert after <= before + 1e-9


def test_default_dac_improves_detection_on_an_overconfident_model():
    fitting, (logits, labels, distances) = rows(1, noise=1.6), rows(2, 2000, 600, noise=1.6)
    scores = (method.fit(*fitting).score(logits, distances) for method in (calibrators.Uncalibrated(), Dac()))
    before, after = (metrics.auroc(score[labels >= 0], score[labels < 0]) for score in scores)
    assert after > before + 0.1


def test_dac_says_why_it_changes_nothing_on_an_underconfident_model():
    logits, labels, distances = rows(1)
    dac = Dac().fit(logits / 20, labels, distances)
    assert dac.phi_ == 0 and "every φ raised ECE" in dac.notes_[0]
    assert calibrators.TemperatureThenDac().fit(logits / 20, labels, distances).phi_ > 0


def test_dac_says_what_it_lacks():
    logits, labels, distances = rows(1, outside=0)
    with pytest.raises(ValueError, match="needs out-of-scope rows"):
        Dac().fit(logits, labels, distances)
    with pytest.raises(ValueError, match="needs distances"):
        Dac().fit(logits, labels)


def test_dac_plus_is_calibrated_on_the_stated_traffic():
    method = DacPlus(oos_rate=0.25).fit(*rows(1, 3000, 300))
    logits, labels, distances = rows(2, 6000, 2000)
    confidence, correct = method.confidence(logits, distances), logits.argmax(1) == labels
    assert metrics.ece(confidence, correct) < 0.025
    assert metrics.ece(method.predict_proba(logits, distances).max(1)[labels >= 0], correct[labels >= 0]) < 0.02
    assert confidence.min() < 1 / 4


def test_dac_plus_learns_from_corrupted_copies():
    clean, (logits, labels, distances) = rows(1, 1500, 0), rows(2, 1500, 0, noise=3)
    both = (np.r_[a, b] for a, b in zip(clean, (logits, labels, distances), strict=True))
    methods = TemperatureScaling().fit(*clean), DacPlus().fit(*both, shifted=np.arange(3000) >= 1500)
    logits, labels, distances = rows(3, 3000, 0, noise=3)
    errors = [metrics.ece(method.confidence(logits, distances), logits.argmax(1) == labels) for method in methods]
    assert errors[1] < errors[0] / 2


def test_dac_plus_works_on_logits_alone_and_says_when_a_rate_is_idle():
    logits, labels, _ = rows(1, outside=0)
    method = DacPlus(oos_rate=0.2).fit(logits, labels)
    assert "no out-of-scope rows" in method.notes_[0]
    assert method.confidence(logits).mean() == pytest.approx((logits.argmax(1) == labels).mean(), abs=0.02)


def with_reference(drawn):
    return np.column_stack([np.abs(drawn["embeddings"]).mean(1), drawn["embeddings"]])


def test_dac_plus_on_a_vendors_score_gives_the_confidences_of_release_0_2():
    fitting, new, method = simulate(1, 200, 60, noise=1.6), simulate(2, 2, 1, noise=1.6), DacPlusWithReference(0.03)
    method.expect([SCORE, Signal(None, REFERENCE)])
    method.fit(fitting["logits"], fitting["labels"], with_reference(fitting))
    assert method.confidence(new["logits"], with_reference(new)) == pytest.approx([0.9358, 0.9357, 0.7928], abs=1e-3)


@pytest.mark.parametrize(
    ("name", "confidences", "in_scope"),
    [
        ("plain", [0.988706807, 0.863172281, 0.250163157], [0.999391265, 0.999919712, 0.001476901]),
        ("rate", [0.986507912, 0.862468418, 0.000079619], [0.997322118, 0.999127573, 0.000220873]),
        ("memory", [0.974552559, 0.922281117, 0.099821434], [0.995732222, 0.998558728, 0.258024622]),
    ],
)
def test_a_dac_plus_that_release_0_2_saved_gives_the_answers_that_it_gave(name, confidences, in_scope, tmp_path):
    new, kind = simulate(2, 2, 1, noise=1.6), DacPlusWithReference if name == "memory" else DacPlus
    given = new["logits"], with_reference(new)[:, : None if name == "memory" else 1]
    kind.load(Path(__file__).parents[1] / "formats" / "dac-plus-0.2" / f"{name}.npz").save(tmp_path / "again.npz")
    method = kind.load(tmp_path / "again.npz")
    assert method.confidence(*given) == pytest.approx(confidences, abs=1e-8)
    assert method.in_scope(*given) == pytest.approx(in_scope, abs=1e-8)


@pytest.mark.slow
def test_the_library_imports_no_torch():
    code = "import sys, calibrant.calibrators, calibrant.distances, calibrant.metrics; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@given(st.integers(0, 10**6), st.sampled_from([2, 3, 40]), st.floats(-4, 4), st.floats(-1, 8))
def test_the_temperature_is_the_best_at_any_scale(seed, classes, log_scale, skill):
    generator = np.random.default_rng(seed)
    labels = generator.integers(classes, size=50)
    logits = (generator.normal(size=(50, classes)) + skill * np.eye(classes)[labels]) * 10**log_scale

    def loss(temperature):
        return -log_softmax(logits / temperature, axis=1)[np.arange(50), labels].mean()

    found = TemperatureScaling().fit(logits, labels).temperature_
    assert loss(found) <= min(map(loss, np.geomspace(0.01, 100, 200))) + 1e-7


def test_dac_plus_stays_modest_on_a_few_rows_without_a_mistake():
    few, many = simulate(0, 30, noise=0.1), simulate(1, 2000)
    fitted = DacPlus().fit(few["logits"] / 6, few["labels"], INDEX.measure(few["embeddings"]))
    log_proba = fitted.predict_log_proba(many["logits"] / 6, INDEX.measure(many["embeddings"]))
    assert "no calibration row was a mistake" in fitted.notes_[0]
    assert -log_proba[np.arange(2000), many["labels"]].mean() < 0.25
