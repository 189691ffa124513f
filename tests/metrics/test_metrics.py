import numpy as np
import pytest
from helpers import simulate
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from scipy.stats import norm
from sklearn import metrics as reference
from sklearn.calibration import calibration_curve

from calibrant import metrics
from calibrant.calibration.figures import (
    Figure,
    Scored,
    Scoring,
    all_figures,
    average,
    reliability_bins,
    verdict,
    worsening,
)
from calibrant.calibrators import Uncalibrated
from calibrant.calibrators._base import Sample
from calibrant.metrics import _calibration
from calibrant.metrics._bootstrap import Statistic, resample
from calibrant.metrics._calibration import ece_by_line
from calibrant.metrics._ranking import Ranking, prauc_by_line

# Few distinct values, so that ties are common.
scores = st.lists(st.integers(-8, 8).map(float), min_size=1, max_size=40)
outcomes = st.lists(st.tuples(st.floats(0, 1), st.booleans()), min_size=1, max_size=50)


def by_name(figures):
    return {(figure.eval_set, figure.metric): figure for figure in figures}


@given(scores, scores)
def test_detection_agrees_with_scikit_learn(inside, outside):
    truth, both = [1] * len(inside) + [0] * len(outside), inside + outside
    false, true, _ = reference.roc_curve(truth, both, drop_intermediate=False)
    assert metrics.auroc(inside, outside) == pytest.approx(reference.roc_auc_score(truth, both))
    assert metrics.prauc(inside, outside) == pytest.approx(reference.average_precision_score(truth, both))
    assert metrics.fpr95(inside, outside) == pytest.approx(false[np.argmax(true >= 0.95)])


@given(scores, scores)
def test_auroc_depends_only_on_order(inside, outside):
    assert metrics.auroc(inside, outside) == pytest.approx(1 - metrics.auroc(outside, inside))
    assert metrics.auroc(inside, outside) == metrics.auroc(np.exp(inside[::-1]), np.exp(outside))


@pytest.mark.parametrize("error", [metrics.ece, metrics.equal_mass_ece, metrics.smooth_ece])
@given(rows=outcomes)
def test_calibration_error_lies_between_the_overall_and_the_mean_gap(error, rows):
    confidence, correct = np.array(rows).T
    value = error(confidence, correct)
    assert abs((correct - confidence).mean()) - 1e-9 <= value <= np.abs(correct - confidence).mean() + 1e-9
    assert value == pytest.approx(error(confidence[::-1], correct[::-1]), abs=1e-6)


def test_smooth_ece_is_the_fixed_point_of_a_reflected_kernel():
    generator = np.random.default_rng(0)
    confidence = generator.random(400)
    correct = generator.random(400) < 0.5
    value, grid = metrics.smooth_ece(confidence, correct), (np.arange(2000)[:, None] + 0.5) / 2000
    kernel = sum(norm.pdf(grid, centre, value) for centre in (confidence, -confidence, 2 - confidence))
    assert np.abs(kernel @ (correct - confidence) / 400).mean() == pytest.approx(value, abs=1e-3)


@given(st.integers(0, 2**32 - 1), st.integers(2, 12), st.integers(1, 15))
def test_classwise_ece_is_the_mean_of_each_class_s_ece(seed, classes, bins):
    generator = np.random.default_rng(seed)
    # Tenths, which lie on the edges of bins.
    probabilities = generator.multinomial(10, generator.dirichlet(np.ones(classes)), size=40) / 10
    labels = generator.integers(classes, size=40)
    each = [metrics.ece(probabilities[:, k], labels == k, bins) for k in range(classes)]
    assert metrics.classwise_ece(probabilities, labels, bins) == pytest.approx(np.mean(each))


def test_known_values():
    assert metrics.aurc([0.9, 0.8, 0.7, 0.6], [1, 0, 1, 1]) == pytest.approx((0 + 1 / 2 + 1 / 3 + 1 / 4) / 4)
    assert metrics.equal_mass_ece([0.91, 0.92, 0.93, 0.94], [1, 1, 0, 1], bins=2) == pytest.approx((0.085 + 0.435) / 2)


@pytest.mark.parametrize(
    "arguments",
    [([0.5], [1, 0]), ([np.nan], [1]), ([1.5], [1]), ([0.5], [2]), ([[0.5]], [1]), (["a"], [1]), ([0.5], [1], 0)],
)
def test_bad_input_is_refused(arguments):
    with pytest.raises(ValueError):
        metrics.ece(*arguments)


def test_reported_figures_agree_with_scikit_learn():
    rows = simulate(0, 500, 100, noise=1.5)
    logits, labels = rows["logits"] / 4, rows["labels"]
    method, everything = Uncalibrated().fit(logits, labels), Sample(logits, labels, np.empty((600, 0)))
    sets = {
        "test": Scored.by(method, everything.where(labels >= 0)),
        "out_of_scope": Scored.by(method, everything.where(labels < 0)),
    }
    scoring = Scoring(oos_rate=0.3, resamples=20)
    found = {key: figure.value for key, figure in by_name(all_figures(sets, scoring)).items()}
    proba = softmax(logits, axis=1)
    top, right, weights = proba.max(1), proba.argmax(1) == labels, np.where(labels < 0, 0.3 / 100, 0.7 / 500)
    accuracy, confidence = calibration_curve(right[:500], top[:500], n_bins=10)
    counts = np.histogram(top[:500], np.linspace(0, 1, 11))[0]
    expected = {
        ("test", "accuracy"): reference.accuracy_score(labels[:500], proba[:500].argmax(1)),
        ("test", "nll"): reference.log_loss(labels[:500], proba[:500]),
        ("test", "brier"): reference.brier_score_loss(labels[:500], proba[:500]),
        ("test", "ece"): np.average(np.abs(accuracy - confidence), weights=counts[counts > 0]),
        ("out_of_scope", "auroc"): reference.roc_auc_score(labels >= 0, top),
        ("out_of_scope", "prauc_ood"): reference.average_precision_score(labels < 0, -top),
        ("traffic", "brier"): reference.brier_score_loss(right, top, sample_weight=weights),
    }
    assert {key: found[key] for key in expected} == pytest.approx(expected)
    bins = [row for row in reliability_bins(sets, scoring) if row["eval_set"] == "traffic"]
    assert sum(row["share"] * abs(row["accuracy"] - row["confidence"]) for row in bins) == pytest.approx(
        found["traffic", "ece"]
    )


@given(st.lists(st.tuples(st.integers(0, 10), st.booleans(), st.integers(0, 3)), max_size=30))
def test_counts_as_weights_equal_repeated_rows(rows):
    tenths, correct, counts = np.array([*rows, (3, True, 1), (7, False, 1)]).T
    confidence, ranking = tenths / 10, Ranking(tenths / 10, correct == 1)
    repeated, right = np.repeat(confidence, counts), np.repeat(correct, counts)

    def weighted(statistic: Statistic):
        return pytest.approx(statistic.of(counts[:, None].astype(float))[0])

    assert metrics.ece(repeated, right) == weighted(_calibration.equal_width(confidence, correct, 10))
    assert metrics.aurc(repeated, right) == weighted(ranking.aurc)
    for name in ("auroc", "prauc", "fpr95"):
        assert getattr(metrics, name)(repeated[right == 1], repeated[right == 0]) == weighted(getattr(ranking, name))


def sampled_figures(generator, rows, overconfidence, resamples):
    chance = generator.uniform(0.5, 0.9, rows)
    wrong, stated = (generator.random(rows) > chance).astype(int), chance + overconfidence
    inside = Scored(wrong, np.zeros(rows, int), generator.normal(1.5, 1, rows), stated, stated)
    outside = Scored(np.full(rows // 2, -1), np.zeros(rows // 2, int), generator.normal(0, 1, rows // 2))
    return by_name(all_figures({"test": inside, "out_of_scope": outside}, Scoring(resamples=resamples)))


@pytest.mark.slow
def test_intervals_cover_as_claimed():
    generator, trials = np.random.default_rng(0), 300
    brier = 0.7 - (0.7**2 + 0.4**2 / 12)
    truths = {("test", "accuracy"): 0.7, ("test", "ece"): 0.1, ("test", "brier_top"): brier + 0.01}
    truths["out_of_scope", "auroc"] = norm.cdf(1.5 / 2**0.5)
    covered = dict.fromkeys([*truths, "paired"], 0)
    for _ in range(trials):
        state = generator.bit_generator.state
        honest = sampled_figures(generator, 1000, 0.0, 400)
        generator.bit_generator.state = state
        figures = sampled_figures(generator, 1000, 0.1, 400)
        for key, truth in truths.items():
            covered[key] += figures[key].row()["low"] <= truth <= figures[key].row()["high"]
        low, high = np.quantile(figures["test", "brier_top"].draws - honest["test", "brier_top"].draws, [0.025, 0.975])
        covered["paired"] += low <= 0.01 <= high
    # Three standard errors of 300 trials are 3.8 points.
    assert all(0.912 <= count / trials <= 0.988 for count in covered.values()), covered


def sampled_ece(generator, overconfidence, copies, rows=150):
    """The mean ECE of several copies of a few rows, as over the noises. Its true value is 0.6 * overconfidence."""
    figures = []
    for _ in range(copies):
        stated = generator.uniform(0.2, 1, rows)
        error = _calibration.equal_width(stated, generator.random(rows) < stated * (1 - overconfidence), 10)
        figures.append(Figure("test", "ece", rows, *resample([error], [rows], np.ones(rows), 200)[0]))
    return average("noise_mean", figures)


@pytest.mark.parametrize("copies", [1, pytest.param(4, marks=pytest.mark.slow)])
@pytest.mark.parametrize("overconfidence", [0, 0.05, 0.25])
def test_an_ece_interval_holds_its_figure_and_covers_the_truth_even_near_zero(overconfidence, copies):
    generator, trials, covered, tied = np.random.default_rng(0), 150, 0, 0
    for _ in range(trials):
        figure, twin = (sampled_ece(generator, overconfidence, copies) for _ in range(2))
        (low, high), (gap, gap_low, gap_high) = figure.interval, worsening(figure, twin)
        assert low <= figure.value <= high and gap_low <= gap <= gap_high
        covered += low <= 0.6 * overconfidence <= high
        tied += verdict(figure, twin) == "tie"
    assert min(covered, tied) / trials >= 0.9, (covered, tied)


def test_the_floor_is_what_perfect_calibration_scores():
    generator = np.random.default_rng(0)
    errors = [sampled_figures(generator, 400, 0.0, 20)["test", "ece"] for _ in range(60)]
    assert np.mean([e.value for e in errors]) == pytest.approx(np.mean([e.floor for e in errors]), rel=0.15)


@given(st.integers(0, 10**6), st.sampled_from([3, 10, 1000]))
def test_many_candidates_at_once_give_what_each_gives(seed, levels):
    generator = np.random.default_rng(seed)
    scores, correct = generator.integers(levels + 1, size=(4, 30)) / levels, generator.random(30) < 0.7
    assert ece_by_line(scores, correct) == pytest.approx([metrics.ece(line, correct) for line in scores])
    assert prauc_by_line(scores, 12) == pytest.approx([metrics.prauc(line[:12], line[12:]) for line in scores])
