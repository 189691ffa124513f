import numpy as np
import pytest
from helpers import simulate
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from scipy.special import logsumexp
from scipy.stats import multivariate_normal
from sklearn.feature_extraction.text import HashingVectorizer, TfidfVectorizer

from calibrant import metrics
from calibrant.catalogue import DISTANCES
from calibrant.distances import (
    DamagedWords,
    GaussianMixture,
    Mahalanobis,
    NearestNeighbours,
    UnfamiliarWords,
    WhitenedNeighbours,
)
from calibrant.distances._search import least, sketch_search
from calibrant.distances._texts import HASHED_NGRAMS, SecondOpinion, ngram_counts
from calibrant.outputs.fitted_signal import FittedSignal
from calibrant.signals import Signal

TRAIN, QUERIES = simulate(0, 400), simulate(1, 200, 100)["embeddings"]
VECTORS, LABELS = TRAIN["embeddings"], TRAIN["labels"]
CLASSES = [VECTORS[label == LABELS] for label in range(4)]


@pytest.mark.parametrize("name", DISTANCES.names())
def test_contract(name, tmp_path):
    distance = DISTANCES.get(name)().fit(VECTORS, LABELS)
    distance.save(tmp_path / "saved.npz")
    values = distance.measure(QUERIES)
    assert (values >= 0).all()
    assert metrics.auroc(-values[:200], -values[200:]) > 0.8
    np.testing.assert_array_equal(type(distance).load(tmp_path / "saved.npz").measure(QUERIES), values)
    np.testing.assert_allclose(distance.measure(QUERIES[7:8]), values[7:8])
    with pytest.raises(ValueError, match="columns"):
        distance.measure(QUERIES[:, 1:])


@pytest.mark.parametrize("name", DISTANCES.names())
def test_fewer_rows_than_dimensions(name):
    vectors = np.random.default_rng(0).normal(size=(13, 40))
    values = DISTANCES.get(name)().fit(vectors, np.arange(13) // 4).measure(vectors + 0.1)
    assert np.isfinite(values).all()


def test_neighbours_are_exact():
    expected = np.sqrt(2 * np.sort(cdist(QUERIES, VECTORS, "cosine"))[:, 9])
    np.testing.assert_allclose(NearestNeighbours().fit(VECTORS).measure(QUERIES), expected, rtol=1e-6)


@given(st.integers(0, 999), st.sampled_from([1, 40, 150]), st.sampled_from([1e-4, 0.3, 30]), st.integers(1, 12))
def test_one_query_at_a_time_is_exact(seed, width, spread, k):
    generator = np.random.default_rng(seed)
    rows = generator.normal(size=(30, width))[generator.integers(30, size=410)]
    rows += spread * generator.normal(size=rows.shape)
    reference, queries = np.r_[rows[:400], rows[:20]], np.r_[rows[400:], rows[:2], 50 * rows[:2]]
    index = NearestNeighbours(k, normalize=False).fit(reference)
    found = [index.measure(query[None])[0] for query in queries]
    rounding = 1e-7 * np.linalg.norm(reference, axis=1).max()
    np.testing.assert_allclose(found, np.sort(cdist(queries, reference))[:, k - 1], rtol=1e-6, atol=rounding)


def test_sketches_spare_most_queries_the_scan(monkeypatch):
    scanned = []
    monkeypatch.setattr("calibrant.distances._search._partition", lambda costs, count: scanned.append(costs) or [[0]])
    search = sketch_search(VECTORS.astype(np.float32))
    for query in QUERIES.astype(np.float32):
        search(query[None], 5)
    assert len(scanned) < len(QUERIES) / 10


@pytest.mark.parametrize("kind", [NearestNeighbours, WhitenedNeighbours])
def test_approximate_search(kind, tmp_path):
    exact = kind(k=10, exact_up_to=400).fit(VECTORS, LABELS).measure(QUERIES)
    found = {}
    for probes in (1, 8, 1000):
        kind(k=10, exact_up_to=399, probes=probes).fit(VECTORS, LABELS).save(tmp_path / "index.npz")
        found[probes] = kind.load(tmp_path / "index.npz").measure(QUERIES)
        assert (found[probes] >= exact - 1e-9).all()
    assert found[1].mean() > found[8].mean() > exact.mean() > 0.98 * found[8].mean()
    np.testing.assert_allclose(found[1000], exact)
    nearest = kind.load(tmp_path / "index.npz").neighbours(VECTORS, 1)[1]
    np.testing.assert_array_equal(nearest[:, 0], np.arange(len(VECTORS)))


def test_approximate_search_among_repeated_rows():
    vectors = np.repeat(VECTORS[:3], 30, axis=0)
    exact, approximate = (NearestNeighbours(40, exact_up_to=most, probes=1).fit(vectors) for most in (100, 0))
    np.testing.assert_allclose(approximate.measure(QUERIES), exact.measure(QUERIES))


@given(st.integers(0, 999), st.integers(1, 3000), st.integers(1, 20), st.sampled_from([3, 10**6]))
def test_the_least_costs_are_found_among_ties_and_in_the_last_columns(seed, columns, count, distinct):
    costs = np.random.default_rng(seed).integers(distinct, size=(3, columns)).astype(np.float32)
    costs[0, -1] = -1
    found = least(costs, count)
    assert all(len(set(line)) == min(count, columns) for line in found)
    np.testing.assert_array_equal(np.sort(np.take_along_axis(costs, found, 1)), np.sort(costs)[:, :count])


@given(st.lists(st.text(max_size=30), min_size=1, max_size=4))
def test_ngrams_are_hashed_as_scikit_learn_hashes_them(texts):
    settings = {"n_features": HASHED_NGRAMS, "alternate_sign": False, "norm": None}
    expected = HashingVectorizer(analyzer="char_wb", ngram_range=(2, 4), **settings).transform(texts).tocoo()
    np.testing.assert_array_equal(ngram_counts(texts), [expected.row, expected.col, expected.data])


def test_similarity_by_letters_is_the_cosine_of_tf_idf():
    phrases, texts = ["book a flight", "flights to Köln", "cancel my hotel"], ["a flight to köln", "hotel hotel", " "]
    tf_idf = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 4), sublinear_tf=True).fit(phrases)
    opinion = SecondOpinion().fit(np.eye(3), phrases, [0, 1, 2], 3)
    cosines = (tf_idf.transform(texts) @ tf_idf.transform(phrases).T).toarray()
    found = opinion.measure(np.eye(3), texts, np.array([1, 2, 0]), 1)[0][:, 2]
    assert found == pytest.approx([cosines[0, 1], cosines[1, 2], 0], abs=1e-6)


def test_mahalanobis_distances_match_scipy():
    inverse = np.linalg.inv(np.cov(np.concatenate([rows - rows.mean(0) for rows in CLASSES]).T, bias=True))
    for kind, targets in ((Mahalanobis, [rows.mean(0) for rows in CLASSES]), (WhitenedNeighbours, VECTORS)):
        found = kind(shrinkage=1e-9).fit(VECTORS, LABELS).measure(QUERIES)
        np.testing.assert_allclose(found, cdist(QUERIES, targets, "mahalanobis", VI=inverse).min(1), rtol=1e-5)


def test_mixture_is_the_negative_log_likelihood_shifted():
    densities = [
        np.log(len(c)) + multivariate_normal(c.mean(0), np.cov(c.T, bias=True)).logpdf(QUERIES) for c in CLASSES
    ]
    shift = GaussianMixture(shrinkage=1e-9).fit(VECTORS, LABELS).measure(QUERIES) + logsumexp(densities, axis=0)
    assert np.ptp(shift) < 1e-3


def test_unfamiliar_words():
    words = UnfamiliarWords().fit(["book a flight", "a cheap flight", "cancel a hotel", "stray"], [0, 0, 1, -1])
    found = words.measure(["Book FLIGHT!", "book flight", "a stray flight", "", "订机票"], [0, 1, 0, 0, 0])
    assert found == pytest.approx([0, 1, np.log(4) / (np.log(4) + np.log(4 / 3)), 1, 1])


@pytest.fixture(scope="module")
def spelling():
    trained = ["I want to transfer money from my card", "where is the refund for my payment", "so good", "订机票"]
    return DamagedWords().fit(trained, ["cart", "pizza", "sushi", "restaurant", "shin"])


@pytest.mark.parametrize("word", ["tranfser", "transfr", "trransfer", "transger", "tr4bsf3r", "tra$sfer", "mQnfy"])
def test_a_mistyped_word_is_damaged(spelling, word):
    assert spelling.measure([f"my {word}?", word.capitalize()]).tolist() == [1 / 3, 1 / 2]


@pytest.mark.parametrize(
    "word",
    [
        *("cart", "pizzas", "sushin", "goooood", "Zyxwv", "QXZT", "250mb", "ab1234", "tbh", "12:30", "😂", "天气很好"),
        *("@xq_zzk9", "#qzxday", "https://t.co/zQ9x", "qzx@wvk.org", "<br />", "card/refund", "money's", "(refund)"),
    ],
)
def test_a_new_word_is_not_damaged(spelling, word):
    assert spelling.measure([f"my {word}", ""]).tolist() == [0, 0]


def test_shouted_typos_are_damaged_and_no_word_is_saved(spelling, tmp_path):
    spelling.save(tmp_path / "saved.npz")
    assert DamagedWords.load(tmp_path / "saved.npz").measure(["MY TRANFSER"]).tolist() == [1 / 3]
    saved = (tmp_path / "saved.npz").read_bytes()
    assert not any("transfer".encode(encoding) in saved for encoding in ("utf-8", "utf-32-le"))


def test_a_plugin_that_subclasses_the_neighbours_is_measured_its_own_way():
    class Doubled(NearestNeighbours):
        def _measure(self, vectors):
            return 2 * super()._measure(vectors)

    rows = np.random.default_rng(0).normal(size=(30, 4))
    stock, own = (
        FittedSignal(Signal("knn"), kind().fit(rows)).measure(lambda _: rows) for kind in (NearestNeighbours, Doubled)
    )
    assert own.values == pytest.approx(2 * stock.values) and (own.nearest == stock.nearest).all()
