"""`calibrant certify`, from an export and its logs to a new export."""

import json
import shutil
import zipfile
from dataclasses import asdict

import numpy as np
import pandas
import pytest
from helpers import ROOT, built_once, easy_rows, record_run, with_answers, write_csv
from travel import table_suite

import calibrant
from calibrant.data.hub import Reader
from calibrant.data.tables.own import OwnData
from calibrant.errors import InputError, RunError
from calibrant.hashing import file_digest

TRAINED = [("cancel it", "cancel"), ("a hotel", "hotel"), ("my refund", "refund")]
SAMPLE = with_answers(easy_rows(400))
pytestmark = pytest.mark.filterwarnings("ignore:.*is not certified")


@pytest.fixture(scope="session")
def bot(tmp_path_factory):
    """A vendor's export with a certificate of its own."""

    def build(folder):
        suite = table_suite(folder, SAMPLE, None, train=write_csv(folder / "train.csv", TRAINED))
        record_run(suite | {"methods": ["platt"]}, folder / "store")
        calibrant.export("bot", folder / "bot", store=folder / "store", method="platt", max_error=0.2, max_reject=0.1)

    return built_once(tmp_path_factory, "bot-to-certify", build)[0] / "bot"


def traffic(seed=1, rows=2000, more=()):
    """As the vendor logs it, under the name `label`. Every tenth message is one greeting."""
    answered = [*with_answers(easy_rows(rows, seed), seed), *[("=hotel please", "hotel", "hotel", 1.0)] * (rows // 9)]
    frame = pandas.DataFrame([*answered, *more], columns=["text", "truth", "label", "score"])
    return frame.assign(id=[f"{seed}-{row}" for row in frame.index], user=frame.index % 500)


def log(path, frame):
    frame.drop(columns="truth").to_csv(path, index=False)
    return path


def fill(folder, frame):
    truth, rows = frame.groupby("text").truth.first(), pandas.read_csv(folder / "audit.csv")
    rows["label"] = rows.text.str.removeprefix("'").map(truth)
    rows.to_csv(folder / "audit.csv", index=False)
    return rows


@pytest.fixture(scope="module")
def first(bot, tmp_path_factory):
    """A labelled first round, its logs, and what it certifies."""
    folder = tmp_path_factory.mktemp("first")
    calibrant.certify(bot, log(folder / "log.csv", traffic()), max_error=0.08, rows=400, to_label=folder / "round-1")
    fill(folder / "round-1", traffic())
    return folder / "round-1", folder / "log.csv", calibrant.certify(bot, labels=folder / "round-1").certificate


@pytest.fixture
def round_1(first, tmp_path):
    return shutil.copytree(first[0], tmp_path / "round-1")


def test_from_logs_to_a_new_export(bot, first, tmp_path, cli):
    before, asked = {path: file_digest(path) for path in bot.iterdir()}, ("--max-error", 0.08, "--rows", 400)
    _, said = cli("certify", bot, first[1], *asked)
    rows = pandas.read_csv(first[0] / "audit.csv")
    assert f"has {len(rows)} texts to label, for 400 acceptable messages" in said and "Nothing was written" in said
    assert (
        rows.text.is_unique
        and len(rows) < 380
        and "nlu_fallback" not in set(rows.predicted)
        and rows.score.min() > 0.1
        and {"id", "user"} < set(rows)
    )

    out, _ = cli("certify", bot, "--labels", first[0], "--out", tmp_path / "new")
    assert "at most 8.0% of accepted messages are wrong" in out and "are rejected" not in out
    assert before == {path: file_digest(path) for path in bot.iterdir()}
    old, new, later = calibrant.load(bot), calibrant.load(tmp_path / "new"), traffic(2)
    was, now = (
        pandas.DataFrame(each.predict(later.text, predicted=later.label, scores=later.score)) for each in (old, new)
    )
    assert (
        was[["label", "confidence"]].equals(now[["label", "confidence"]]) and old.id != new.id and now.certified.all()
    )
    accepted, rule = now.decision == "accept", new.manifest.thresholds
    assert (later.label != later.truth)[accepted].mean() < 0.08 and rule == first[2] and rule.n_certifying == 400
    assert accepted.mean() == pytest.approx(rule.test_accepted, abs=0.06) and accepted.mean() > 0.4

    kept = {name for name, value in asdict(rule).items() if value and value == getattr(old.manifest.thresholds, name)}
    rules = {"reject_below", "rejects_refusals", "out_of_scope_below", "option_at", "max_options", "accept_at"}
    assert old.manifest.thresholds.reject_bound and kept <= {"certified", "confidence", "on_traffic", *rules}
    assert (rule.reject_bound, rule.options_rate, rule.oos_rate, rule.test_error) == (None,) * 4


def test_the_draw_does_not_depend_on_the_files(bot, first, tmp_path):
    (logs := tmp_path / "logs").mkdir()
    frame = traffic()
    log(logs / "a.csv", frame[900:]), log(logs / "b.csv", frame[:1000])
    calibrant.certify(bot, logs, max_error=0.08, rows=400, to_label=tmp_path / "again")
    drawn = [pandas.read_csv(each / "audit.csv").id for each in (tmp_path / "again", first[0])]
    assert drawn[0].equals(drawn[1])


def test_a_second_round_adds_to_the_first(bot, first, tmp_path):
    folder, logs, found = first
    calibrant.certify(bot, labels=folder, out=(newer := tmp_path / "new"))
    for flags in ({"rows": 400}, {"max_error": 0.1}, {"group": "user"}):
        with pytest.raises(InputError, match="fixed"):
            calibrant.certify(newer, logs, labels=folder, **flags)
    grown = pandas.concat([traffic(), traffic(2)])
    done = calibrant.certify(newer, log(tmp_path / "grown.csv", grown), labels=folder, to_label=tmp_path / "round-2")
    assert done.messages == 800
    with pytest.raises(InputError, match="no labels yet"):
        calibrant.certify(bot, labels=[folder, done.folder])
    assert set(fill(done.folder, grown).text).isdisjoint(pandas.read_csv(folder / "audit.csv").text)
    both = calibrant.certify(bot, labels=[done.folder, folder, folder]).certificate
    assert (both.rounds, both.n_certifying) == (2, 1200) and both.accept_at <= found.accept_at
    with pytest.raises(InputError, match="is round 2"):
        calibrant.certify(bot, labels=done.folder)


def test_a_file_may_be_sorted_split_copied_and_saved_by_a_spreadsheet(bot, first, round_1):
    rows = pandas.read_csv(round_1 / "audit.csv").sort_values("text")
    (round_1 / "audit.csv").unlink()
    rows[:200].assign(text=rows.text.str.removeprefix("'")[:200] + " ").to_csv(
        round_1 / "ann.csv", sep=";", decimal=",", encoding="cp1252", index=False
    )
    rows[150:].assign(label=rows.label.str.upper()).drop(columns="row_key").to_excel(round_1 / "bo.xlsx", index=False)
    assert calibrant.certify(bot, labels=round_1).certificate == first[2]


@pytest.mark.parametrize(
    ("spoil", "warning"),
    [
        (lambda rows, at: rows.assign(label=rows.label.mask(at)), "have no label"),
        (lambda rows, at: rows[~at], "were removed"),
        (lambda rows, at: rows.assign(text=rows.text.mask(at, "hotel")), "have another text"),
    ],
)
def test_a_row_that_is_skipped_removed_or_edited_is_wrong_for_all_its_messages(bot, round_1, tmp_path, spoil, warning):
    rows = pandas.read_csv(round_1 / "audit.csv")
    spoil(rows, rows.text == "'=hotel please").to_csv(round_1 / "audit.csv", index=False)
    with pytest.raises(RunError, match=rf"1 row\(s\) {warning}.*No threshold is certified"):
        calibrant.certify(bot, labels=round_1, out=tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_rows_that_were_not_drawn_are_refused(bot, first, round_1, tmp_path, cli):
    other = calibrant.certify(bot, log(tmp_path / "b.csv", traffic(2)), rows=50, to_label=tmp_path / "other").folder
    fill(other, traffic(2))
    assert "one series" in cli("certify", bot, "--labels", round_1, "--labels", other, expect=2)
    by_hand = write_csv(round_1 / "mine.csv", [("a fine hotel", "hotel")])
    assert "mine.csv, line 2 is not a row that was drawn" in cli("certify", bot, "--labels", round_1, expect=2)
    shutil.move(other / "audit.csv", by_hand)
    assert "is not a row that was drawn" in cli("certify", bot, "--labels", round_1, expect=2)
    (other / "draw.record").write_text((other / "draw.record").read_text().replace("false", "true", 1))
    assert "is damaged" in cli("certify", bot, "--labels", other, expect=2)
    (round_1 / "draw.record").unlink()
    assert "has no draw.record" in cli("certify", bot, "--labels", round_1, expect=2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "give the logs"),
        ("LOGS --out new", "drop either"),
        ("LOGS --to-label ROUND", "already has rows"),
        ("LOGS --rows 0", "--rows is 0"),
        ("LOGS --group customer", "no message has a value in a column 'customer'"),
        ("LOGS --max-error cancle=0.05", "cancel"),
        ("--labels ROUND --out BOT", "never changed"),
    ],
)
def test_bad_input(bot, first, cli, flags, message):
    places = {"LOGS": first[1], "ROUND": first[0], "BOT": bot / "inside"}
    assert message in cli("certify", bot, *(places.get(each, each) for each in flags.split()), expect=2)


def test_a_filled_file_trains_but_is_no_sample_of_traffic(first):
    trained = OwnData("bot", str(first[0])).read(Reader(None)).train
    assert ("=hotel please", "hotel") in {(*row.example, row.label) for row in trained}
    with pytest.raises(InputError, match="not drawn at random"):
        OwnData("bot", traffic=str(first[0])).read(Reader(None))


def test_what_the_export_has_learnt_from_does_not_certify(bot, tmp_path):
    def certified(name, more):
        frame = traffic(rows=900, more=more)
        logs = log(tmp_path / f"{name}.csv", frame)
        # The draw depends on the export's files, so it is large enough for luck not to decide.
        done = calibrant.certify(bot, logs, max_error=0.2, rows=300, to_label=tmp_path / name)
        fill(done.folder, frame)
        return done, calibrant.certify(bot, labels=done.folder).certificate

    # Counted, the training phrase would hide that a third of the new messages are wrong.
    mistakes = [(f"hotel {number}", "refund", "hotel", 1.0) for number in range(400)]
    assert not certified("hidden", [*mistakes, *[("a hotel", "hotel", "hotel", 1.0)] * 5000])[1].certified
    assert not certified("wrong", [("a hotel", "refund", "hotel", 1.0)] * 400)[1].certified
    done, found = certified("fitted", SAMPLE)
    assert found.certified and any(note.startswith(("200 m", "201 m", "202 m")) for note in done.notes)


def test_bounds_by_intent_and_groups(bot, tmp_path):
    frame = traffic(rows=4000, more=[(f"refund {number}", "cancel", "refund", 1.0) for number in range(100)])
    bounds = [0.15, "hotel=0.08", "refund=0.01"]
    calibrant.certify(bot, log(tmp_path / "log.csv", frame), max_error=bounds, group="user", to_label=tmp_path / "1")
    fill(tmp_path / "1", frame)
    found = calibrant.certify(bot, labels=tmp_path / "1", out=tmp_path / "new").certificate
    assert 50 < found.n_groups <= 500 and [each.accept_at is None for each in found.intents] == [False, True]
    labels = ["cancel", "hotel", "refund"]
    answers = calibrant.load(tmp_path / "new").predict(["x"] * 3, predicted=labels, scores=[1.0] * 3)
    assert [each.decision for each in answers] == ["accept", "accept", "clarify"]
    assert "1.0% for refund" in " ".join(calibrant.certify(tmp_path / "new", tmp_path / "log.csv").notes)


def test_a_decision_log_is_read_with_no_flags(bot, tmp_path):
    frame = traffic(rows=900)
    for name, log_texts in (("logs", True), ("private", False)):
        predictor = calibrant.load(bot, log=tmp_path / name, log_texts=log_texts)
        predictor.predict(frame.text, predicted=frame.label, scores=frame.score, keep=[{"channel": "web"}] * len(frame))
    done = calibrant.certify(bot, tmp_path / "logs", rows=300, to_label=tmp_path / "round")
    assert set(fill(done.folder, frame).channel) == {"web"}
    assert calibrant.certify(bot, labels=done.folder).certificate.certified
    with pytest.raises(InputError, match="without texts"):
        calibrant.certify(bot, tmp_path / "private")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("archive", "name"),
    [
        ("store-1-export-1", "export"),
        ("export-2", "export"),
        ("release-0.2", "onnx-export"),
        ("release-0.2", "vendor-export"),
    ],
)
def test_exports_of_earlier_releases(first, tmp_path, cli, archive, name):
    with zipfile.ZipFile(ROOT / f"tests/formats/{archive}.zip") as saved:
        saved.extractall(tmp_path, [each for each in saved.namelist() if each.startswith(f"{name}/")])
    old, new, logs = tmp_path / name, tmp_path / "new", tmp_path / "log.csv"
    frame = pandas.read_csv(ROOT / "examples/logs/2026-03-02.csv")
    frame[list(frame) if "vendor" in name else ["text"]].to_csv(logs, index=False)
    assert "another model" in cli("certify", old, "--labels", first[0], expect=2)
    cli("certify", old, logs, "--max-error", 0.4, "--to-label", tmp_path / "round")
    cli("predict", old, logs, "--out", tmp_path / "was.csv")
    was = pandas.read_csv(tmp_path / "was.csv")
    fill(tmp_path / "round", was.assign(truth=was.label))
    cli("certify", old, "--labels", tmp_path / "round", "--out", new)
    cli("predict", new, logs, "--out", tmp_path / "now.csv")
    now, rule = pandas.read_csv(tmp_path / "now.csv"), json.loads((new / "calibrant.json").read_text())["thresholds"]
    assert now.label.equals(was.label) and np.allclose(now.confidence, was.confidence) and now.certified.all()
    assert (now.decision == "accept").mean() == pytest.approx(rule["test_accepted"], abs=0.1) and rule["n_wrong"] == 0
