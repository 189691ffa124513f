"""What an export keeps for the monitor, and the topics that are found against it."""

from itertools import product

import numpy as np
import pytest
from helpers import saved_arrays

import calibrant
from calibrant.deploy.export.reference_rows import WORD, MarkCounts, mark_hash
from calibrant.distances._texts import word_hash
from calibrant.monitoring.topics import Said, growing_topics
from calibrant.monitoring.windows import MonitoredExport

WORDS = ["".join(letters) for letters in product("bcdfg", "aeiou", "klmn")]


@pytest.mark.parametrize(("options", "rows"), [({"max_error": 0.1, "oos_rate": 0.2}, 900), ({"method": "ts"}, 1300)])
def test_reference_rows_are_those_that_did_not_fit_or_else_are_cross_fitted(tmp_path, options, rows):
    arrays = saved_arrays()
    np.savez(tmp_path / "outputs.npz", **arrays)
    watched = MonitoredExport(calibrant.export(tmp_path / "outputs.npz", tmp_path / "bot", **options).folder)
    answers = watched.predictor.predict_outputs(arrays["validation_logits"], arrays["validation_embeddings"])
    own, kept = np.array([each.confidence for each in answers]), watched.reference.readings.confidence
    as_shipped = np.isclose(kept[:, None], own, rtol=1e-10, atol=0).any(1)
    assert len(kept) == rows and (as_shipped.all() if "max_error" in options else as_shipped.mean() < 0.1)


def test_an_export_keeps_no_rare_word_and_not_which_words_were_together(tmp_path):
    arrays, generator = saved_arrays(), np.random.default_rng(0)
    common = [f"w{a}{b}" for a in "abcde" for b in "abcdef"]
    for split in ("train", "validation", "test"):
        names = [str(row).translate(str.maketrans("0123456789", "klmnopqrst")) for row in range(1300)]
        rows = names[: len(arrays[f"{split}_labels"])]
        texts = [" ".join([*generator.choice(common, 5), f"mr{name}", "4111222233334444", "de89x"]) for name in rows]
        arrays[f"{split}_texts"] = np.array([f"{text} {split}" for text in texts])
    np.savez(tmp_path / "outputs.npz", **arrays)
    folder = calibrant.export(tmp_path / "outputs.npz", tmp_path / "bot", max_error=0.1, oos_rate=0.2).folder
    with np.load(folder / "monitor.npz") as saved:
        hashes = set(saved["mark_hashes"].tolist())
        assert all(mark_hash((WORD, word, "")) in hashes for word in [*common, "validation"])
        rare = [f"mr{name}" for name in names] + ["4111222233334444", "de89x"]
        assert not hashes & {mark_hash((kind, word, "")) for word in rare for kind in range(5)}
        assert (np.diff(saved["mark_hashes"]) > 0).all() and saved["mark_counts"][:, 0].sum(1).min() >= 3
        assert word_hash("e89") not in saved["trigrams"]


def texts_about(generator, count, topic=""):
    return [" ".join([*generator.choice(WORDS, 5), topic]) for _ in range(count)]


def sent(generator, texts, count):
    """By Zipf's law, so that the first text is about one message in seven."""
    weights = 1 / np.arange(1, len(texts) + 1)
    return generator.choice(texts, count, p=weights / weights.sum()).tolist()


def said(texts, accepted=False):
    return [Said(word_hash(text), text, text[0], text[0], 0.95 if accepted else 0.5, accepted) for text in texts]


def marks(texts, is_traffic):
    rows = len(texts)
    return MarkCounts.of(texts, [text[0] for text in texts], np.full(rows, 0.5), np.zeros(rows, bool), is_traffic)


@pytest.mark.parametrize("is_traffic", [True, False])
def test_repeats_are_no_topic_and_a_new_word_is_one(is_traffic):
    generator = np.random.default_rng(0)
    usual = texts_about(generator, 1000)
    reference = marks(sent(generator, usual, 1000) if is_traffic else texts_about(generator, 1000), is_traffic)
    quiet = [said(sent(generator, usual, 350)) for _ in range(21)]
    assert sum(bool(growing_topics(quiet[week + 1], quiet[week], reference, None)) for week in range(20)) <= 1

    new = said(sent(generator, texts_about(generator, 100, "refund"), 42))
    (topic,) = growing_topics(new + quiet[1][42:], quiet[0], reference, None)
    assert topic.words == ("refund",) and topic.is_certain and not topic.looks_known
    assert topic.growth.low < topic.growth.value == pytest.approx(0.12, abs=0.01) and max(topic.members) < 42
    assert not growing_topics(quiet[2], new + quiet[1][42:], reference, None), "it has passed"


@pytest.mark.parametrize("usual_share", [0, 0.04])
def test_the_interval_of_a_growth_holds_the_true_one(usual_share):
    generator = np.random.default_rng(0)

    def drawn(count, share):
        about = generator.binomial(count, share)
        return texts_about(generator, about, "refund") + texts_about(generator, count - about)

    growths = [
        growing_topics(said(drawn(300, usual_share + 0.15)), [], marks(drawn(500, usual_share), True), None)[0].growth
        for _ in range(30)
    ]
    assert sum(growth.low <= 0.15 <= growth.high for growth in growths) >= 27
    assert all(growth.low > 0 and growth.high < 0.3 for growth in growths)


def test_a_topic_too_small_for_one_window_shows_in_two():
    generator = np.random.default_rng(0)
    reference = marks(texts_about(generator, 600), False)
    first, second = (said(texts_about(generator, 14, "refund") + texts_about(generator, 336)) for _ in range(2))
    assert not any(topic.is_certain for topic in growing_topics(first, [], reference, None))
    assert growing_topics(second, first, reference, None)[0].is_certain


def test_a_frequent_message_is_a_topic_only_once_it_has_grown():
    generator = np.random.default_rng(0)
    reference = marks(["hello"] * 200 + texts_about(generator, 800), True)
    same, grown = (said(["hello"] * count + texts_about(generator, 400 - count)) for count in (80, 200))
    assert not growing_topics(same, [], reference, None)
    (topic,) = growing_topics(grown, [], reference, None)
    assert topic.words == ("hello",) and topic.growth.value == pytest.approx(0.3)


def test_an_export_of_release_0_2_still_finds_a_topic():
    generator = np.random.default_rng(0)
    pairs = [(word_hash(word), row) for row, text in enumerate(texts_about(generator, 500)) for word in {*text.split()}]
    words, rows = np.array(pairs).T
    saved = {"words": words, "word_rows": rows, "outside": np.zeros(500, bool), "confidence": np.full(500, 0.5)}
    reference, usual = MarkCounts.of_earlier_words(saved, 0.8), texts_about(generator, 310)
    assert not growing_topics(said(usual), [], reference, None)
    assert growing_topics(said(usual + texts_about(generator, 40, "refund")), [], reference, None)[0].words == (
        "refund",
    )
