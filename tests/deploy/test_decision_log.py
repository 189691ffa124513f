import gzip
import hashlib
import json
import multiprocessing
import os
import pickle
import resource
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import numpy as np
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

import calibrant
from calibrant.deploy.runtime import decision_log
from calibrant.deploy.runtime.manifest import Manifest
from calibrant.errors import InputError
from calibrant.text import clean_text

FORK = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def whole_lines(*paths):
    found = []
    for line in (line for path in paths for line in path.read_bytes().splitlines()):
        with suppress(ValueError):
            found.append(json.loads(line))
    return found


def ask(bot, *ids):
    return bot.predict(
        ["my bag " * 50] * len(ids), predicted=["book_hotel"] * len(ids), scores=[0.9] * len(ids), ids=ids
    )


def test_an_export_is_named_by_its_manifest_and_says_what_made_it(released_bot, vendor_bot, tmp_path):
    old = calibrant.load(released_bot)
    assert old.id == hashlib.sha256((released_bot / "calibrant.json").read_bytes()).hexdigest()[:24]
    assert old.predict(["hi"])[0].export == old.id and (old.manifest.run, old.manifest.created) == (None, None)
    new = Manifest.read(vendor_bot[0])
    assert new.run == vendor_bot[1] and new.id != old.id
    assert timedelta(0) <= datetime.now(UTC) - datetime.fromisoformat(new.created) < timedelta(hours=6)


def test_a_line_has_what_was_served_and_only_its_owner_can_read_it(released_bot, tmp_path):
    bot = calibrant.load(released_bot, log=tmp_path / "logs")
    keep = [{"user": np.int64(7), "label": "mine"}, {"wait": float("nan")}]
    answers = bot.predict([" where is my bag\r\n", "whrze iq my bag"], ids=pandas.Series([5, 6], [9, 8]), keep=keep)
    first, second = lines = whole_lines(path := tmp_path / "logs/decisions.jsonl")
    for line, answer in zip(lines, answers, strict=True):
        served = {name: getattr(answer, name) for name in ("export", "label", "confidence", "decision", "in_scope")}
        assert line.items() >= served.items() and line["nearest_label"] == answer.nearest[0].label
        assert abs(datetime.now(UTC) - datetime.fromisoformat(line["time"])) < timedelta(minutes=5)
    assert (first["id"], first["text"], first["user"], first["given_label"]) == ("5", "where is my bag", 7, "mine")
    assert second["wait"] is None and second["odd_words"] > first["odd_words"]
    assert first.keys() - decision_log.FIELDS == {"user", "given_label"}
    assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    for bad in ({"ids": ["a", "b"]}, {"ids": "a"}, {"keep": {"user": 7}}):
        with pytest.raises(InputError, match="one for each"):
            bot.predict(["hi"], **bad)
    assert len(whole_lines(path)) == 2


def test_without_texts_repeats_still_show_and_a_pickled_predictor_logs_alike(released_bot, tmp_path):
    bot = calibrant.load(released_bot, log=tmp_path / "eu.jsonl", log_texts=False)
    pickle.loads(pickle.dumps(bot)).predict(["Secret  Suitcase", "secret suitcase", "another suitcase"])
    lines = whole_lines(tmp_path / "eu.jsonl")
    assert "suitcase" not in (tmp_path / "eu.jsonl").read_text().lower() and len({line["id"] for line in lines}) == 3
    assert lines[0]["text_hash"] == lines[1]["text_hash"] != lines[2]["text_hash"]


def test_a_vendors_answer_is_logged_as_it_was_given(vendor_bot, tmp_path):
    table = {"text": ["hi", "bag"], "predicted": ["renamed", None], "score": [0.9, float("nan")]}
    with pytest.warns(UserWarning, match="knows no label"):
        calibrant.load(vendor_bot[0], log=tmp_path).predict(pandas.DataFrame(table))
    logged = [(line["predicted"], line["score"], line["confidence"]) for line in whole_lines(*tmp_path.iterdir())]
    assert logged == [("renamed", 0.9, 0), ("", None, 0)]


def test_any_text_is_one_line(vendor_bot, tmp_path):
    bot = calibrant.load(vendor_bot[0], log=tmp_path)

    @given(st.text(st.characters() | st.sampled_from("\n\r\x85\u2028\ud83d")))
    def check(text):
        bot.log.path.unlink()
        bot.predict([text], predicted=["book_hotel"], scores=[0.9], keep=[{"note": text}])
        (line,) = bot.log.path.read_text("ascii").splitlines()
        assert json.loads(line)["text"] == clean_text(text)

    check()


def test_threads_and_forks_lose_and_repeat_nothing_while_the_file_is_rotated(vendor_bot, tmp_path):
    bot = calibrant.load(vendor_bot[0], log=tmp_path)

    def serve(name):
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda n: ask(bot, *(f"{name}-{n}-{k}" for k in range(8))), range(60)))

    children = [FORK.Process(target=serve, args=(name,)) for name in "abc"]
    for child in children:
        child.start()
    rotations = 0
    while any(child.is_alive() for child in children):
        with suppress(FileNotFoundError):
            bot.log.path.rename(tmp_path / f"decisions.jsonl.{(rotations := rotations + 1)}")
        time.sleep(0.01)
    files = [path for path in tmp_path.iterdir() if path.stat().st_size]
    lines = [json.loads(line) for path in files for line in path.read_bytes().splitlines()]
    assert len(files) > 1 and len(lines) == len({line["id"] for line in lines}) == 3 * 60 * 8


def test_a_file_that_is_compressed_while_it_is_open_or_truncated_loses_nothing(vendor_bot, tmp_path, monkeypatch):
    bot, write = calibrant.load(vendor_bot[0], log=tmp_path), os.write

    def rotate_first(file, content):
        monkeypatch.undo()
        (tmp_path / "decisions.jsonl.1.gz").write_bytes(gzip.compress(bot.log.path.read_bytes()))
        bot.log.path.unlink()
        return write(file, content)

    ask(bot, "before")
    monkeypatch.setattr(os, "write", rotate_first)
    ask(bot, "during")
    assert [line["id"] for line in whole_lines(bot.log.path)] == ["during"]
    os.truncate(bot.log.path, 0)
    ask(bot, "after")
    assert json.loads(bot.log.path.read_bytes())["id"] == "after"


def test_after_a_kill_every_answer_that_was_returned_is_there_once(vendor_bot, tmp_path):
    bot, (heard, tell) = calibrant.load(vendor_bot[0], log=tmp_path), FORK.Pipe(False)

    def serve():
        for number in range(10**6):
            ask(bot, str(number))
            tell.send(str(number))

    (child := FORK.Process(target=serve)).start()
    returned = [heard.recv() for _ in range(30)]
    child.kill()
    child.join()
    while heard.poll():
        returned.append(heard.recv())
    # What a kill in the middle of a write leaves.
    with bot.log.path.open("a") as file:
        file.write('{"log_format":1,"id":"torn","ti')
    ask(bot, "next", "and the one after")
    counts = Counter(line["id"] for line in whole_lines(bot.log.path))
    assert {counts[each] for each in (*returned, "next", "and the one after")} == {1} and not counts["torn"]


def test_a_log_that_cannot_be_written_is_counted_and_reported_once(vendor_bot, tmp_path, caplog):
    (tmp_path / "logs").write_text("a file is in the way")
    bot = calibrant.load(vendor_bot[0], log=tmp_path / "logs")
    assert "Not a directory" in bot.log.problem
    assert len(ask(bot, "a", "b")) + len(ask(bot, "c")) == bot.log.unlogged == 3
    assert caplog.text.count("cannot write the decision log") == 1
    (tmp_path / "logs").unlink()
    ask(bot, "d")
    assert bot.log.problem is None and "3 answer(s) are missing" in caplog.text


def test_a_disk_that_fills_within_a_batch_counts_the_lines_that_are_not_whole(vendor_bot, tmp_path):
    bot = calibrant.load(vendor_bot[0], log=tmp_path)
    ask(bot, "a")

    def fill():
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(2.5 * bot.log.path.stat().st_size), limits[1]))
        answered = len(ask(bot, "b", "c", "d")) + len(ask(bot, "e"))
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        ask(bot, "f")
        os._exit(10 * answered + bot.log.unlogged)

    (child := FORK.Process(target=fill)).start()
    child.join()
    assert child.exitcode == 43 and [line["id"] for line in whole_lines(bot.log.path)] == ["a", "b", "f"]
