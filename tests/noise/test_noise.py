import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from calibrant.noise import NOISES
from calibrant.noise.rates import edit_rates

TEXTS = [f"Please change booking {n}, because something happened to the original flight!" for n in range(60)]


@pytest.mark.parametrize("name", NOISES.names())
def test_depends_on_the_seed_and_the_text_alone(name):
    noise = NOISES.get(name)
    serial = noise.apply(TEXTS, 2, seed=0)

    def one(text):
        random.seed()
        return noise.apply([text], 2, seed=0)[0]

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(one, TEXTS[::-1])) == serial[::-1]
    assert serial != TEXTS and serial != noise.apply(TEXTS, 2, seed=1)


@pytest.mark.parametrize("name", NOISES.names())
def test_the_last_level_edits_more_than_the_first(name):
    noise = NOISES.get(name)
    first, last = (edit_rates(TEXTS, noise.apply(TEXTS, level, 0)) for level in (1, max(noise.levels)))
    assert 0 < first["character_edit_rate"] < last["character_edit_rate"]


@pytest.mark.parametrize("name", NOISES.names())
@given(texts=st.lists(st.text(max_size=30), max_size=3))
def test_any_text_gives_one_text(name, texts):
    noisy = NOISES.get(name).apply(texts, 3, 0)
    assert len(noisy) == len(texts) and all(isinstance(text, str) for text in noisy)


def test_untouched_text_stays_as_it_was():
    text = "pay $3.50  (ok?)\nहिन्दी"
    assert NOISES.get("keyboard").apply([text, ""], 5, 0) == [text, ""]
    assert NOISES.get("keyboard").apply([f"refund {text}"], 5, 0)[0][6:] == f" {text}"


def test_random_noise_inserts_deletes_and_swaps_evenly():
    lengths = [len(word) for word in NOISES.get("random").apply([f"word{n:04}" for n in range(900)], 1, 0)]
    assert all(250 < lengths.count(length) < 350 for length in (7, 8, 9))


def test_edit_rates():
    rates = edit_rates(["abcd efgh", "same"], ["bacd efgh", "same"])
    assert rates == pytest.approx({"texts_changed": 1 / 2, "word_edit_rate": 1 / 3, "character_edit_rate": 1 / 13})
