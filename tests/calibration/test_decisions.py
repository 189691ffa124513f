"""`compare`, `thresholds` and `check`."""

import json
import zipfile

import numpy as np
import pytest
from helpers import SHARED, command, needs_shared, saved_arrays, simulate
from scipy import special, stats

import calibrant
from calibrant.calibration import calibrate as calibrating
from calibrant.calibration.bound import Counts, Risk, p_value
from calibrant.calibration.partition import Partition
from calibrant.calibration.rules import LabelledEvidence, with_effect
from calibrant.calibration.spec import Spec
from calibrant.calibrators import TemperatureScaling
from calibrant.certificate import Certificate, Evidence
from calibrant.errors import InputError
from calibrant.outputs.npz import NpzFile
from calibrant.storage.runs import history
from calibrant.storage.store import Store

RISK = ["--oos-rate", 0.22, "--max-error", 0.05]


@pytest.fixture
def npz(tmp_path):
    def save(arrays, name="outputs.npz"):
        np.savez(tmp_path / name, **arrays)
        return tmp_path / name

    return save


def source_of(arrays):
    return NpzFile.of(arrays).source()


def rows_of(result):
    return json.loads(result[0])


def scrambled_test(arrays):
    return arrays | {"test_labels": np.random.default_rng(0).permutation(arrays["test_labels"])}


@pytest.mark.slow
def test_compare_imports_no_torch(npz):
    path = npz(saved_arrays(sizes=((60, 0), (90, 40), (90, 30))))
    _, err = command("compare", path, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "scipy" in err and " torch\n" not in err


@pytest.mark.slow
def test_compare_chooses_on_validation(cli, npz):
    arguments = "--oos-rate", 0.22, "--format", "json"
    out, err = cli("compare", npz(saved_arrays()), *arguments)
    rows = json.loads(out)
    assert {row["method"] for row in rows if row["chosen"]} == {"dac_plus"}
    assert {"dac(grid_end=10)", "density_ts", "mahalanobis_relative"} < {row["method"] for row in rows}
    assert {"run_id", "ood_size", "noise_level", "n", "value", "low", "high"} < rows[0].keys()
    assert "dac(max_ece_increase=None) is worse than no calibration in ECE" in err
    other = rows_of(cli("compare", npz(scrambled_test(saved_arrays())), *arguments))
    assert [row["validation_brier"] for row in other] == pytest.approx([row["validation_brier"] for row in rows])


def test_without_embeddings_the_other_methods_still_run(cli, npz):
    arrays = {
        name: values for name, values in saved_arrays().items() if "embeddings" not in name and "train" not in name
    }
    out, err = cli("compare", npz(arrays))
    assert "dac_plus" in out and "isotonic" in out and "left out dac: it needs embeddings" in err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"validation_labels": None}, "validation_labels is missing"),
        ({"test_logits": np.zeros((5, 4))}, "test_logits has shape (5, 4)"),
        ({"test_embeddings": np.zeros((1200, 3))}, "test_embeddings has shape"),
        ({"train_embeddings": np.full((600, 10), np.nan)}, "train_embeddings holds NaN"),
        ({"validation_embeddings": np.zeros((1300, 0))}, "validation_embeddings has shape (1300, 0)"),
        ({"test_labels": np.full(1200, "refund")}, "add label_names"),
        ({"test_labels": np.full(1200, 4)}, "test_labels must be whole numbers from 0 to 3"),
        ({"test_logits": np.full((1200, 4), 0.25)}, "like probabilities"),
        ({"label_names": np.array(["a", None], object)}, "label_names holds Python objects"),
        ({"label_names": np.array(["a"])}, "label_names has 1 names"),
    ],
)
def test_bad_outputs(changes, message, cli, npz):
    arrays = {name: values for name, values in (saved_arrays() | changes).items() if values is not None}
    assert message in cli("compare", npz(arrays), expect=2)


def test_thresholds_come_from_validation_rows_only(cli, npz):
    other_test = {name: values for name, values in saved_arrays(seed=1).items() if name.startswith("test")}
    (row,), (other,) = (
        rows_of(cli("thresholds", npz(saved_arrays() | changes), *RISK, "--format", "json"))
        for changes in ({}, other_test)
    )
    assert (row["accept_at"], row["reject_below"]) == (other["accept_at"], other["reject_below"])
    assert row["held_on_test"] and row["test_error"] != other["test_error"]
    assert row["test_accepted"] > 0.5 and row["test_accepted"] + row["test_clarified"] + row[
        "test_rejected"
    ] == pytest.approx(1)
    assert "so the bound held" in cli("thresholds", npz(saved_arrays()), *RISK)[0]


def test_traffic_weighting():
    scores, labels = np.array([[0.9], [0.9], [0.5], [0.1], [0.95], [0.1]]), np.array([0, 1, 0, 0, -1, -1])
    rows = LabelledEvidence(Evidence(scores[:, 0], None, np.zeros(6, bool)), labels != 0, labels >= 0, labels < 0)
    found = with_effect(Certificate(True, 0.89, 0.2, max_error=0.1, oos_rate=0.2), rows)
    assert (found.test_accepted, found.test_error, found.test_rejected) == pytest.approx((0.5, 0.6, 0.3))
    assert (found.observed_oos_rate, found.observed_error) == pytest.approx((1 / 3, 2 / 3))


def test_the_observed_share_is_shown_beside_a_very_different_stated_one(cli, npz):
    out, _ = cli("thresholds", npz(saved_arrays(sizes=((600, 0), (900, 400), (440, 560)))), *RISK)
    assert "stated 22.0% out of scope" in out and "56.0% are out of scope" in out


def test_rows_too_few_to_keep_the_limit_reject_nothing_and_say_what_would_help(cli, npz):
    path = npz(saved_arrays(noise=0.5, sizes=((600, 0), (120, 60), (900, 300))))
    out, err = cli("thresholds", path, "--oos-rate", 0.22, "--max-error", 0.3, "--format", "json")
    (row,) = json.loads(out)
    assert row["reject_below"] == row["test_rejected"] == 0 and "add about 110 labelled in-scope" in err
    (row,) = calibrant.thresholds(path, oos_rate=0.22, max_error=0.3, max_reject=0.04).to_dict("records")
    assert row["test_rejected"] > 0.1 and row["reject_bound"] == pytest.approx(1 - 0.05 ** (1 / 80))


def test_a_picked_line_of_the_table_ships_as_it_is_shown_and_a_stated_error_accepts_more(npz, tmp_path):
    asked = {"outputs": npz(saved_arrays(noise=1.2)), "oos_rate": np.float64(0.22), "method": "ts"}
    table = calibrant.thresholds(**asked)
    assert table["picked"].all() and table["labels_needed"].notna().any() and not table["certified"][0]
    at = table["certified"].idxmax()
    shipped = calibrant.export(out=tmp_path / "bot", max_error=table.max_error[at], picked=np.True_, **asked)
    assert calibrant.load(shipped.folder).manifest.thresholds.accept_at == table.accept_at[at]
    stated = calibrant.thresholds(max_error=table.max_error[at], **asked)
    assert stated.accept_at[0] < table.accept_at[at] and not stated.picked[0]
    hint = calibrant.thresholds(max_error=0.01, **asked).attrs["notes"][-1]
    assert hint.endswith(f"--max-error {table.max_error[at]:g} --picked.")
    with pytest.raises(InputError, match="no line of the table"):
        calibrant.thresholds(max_error=0.11, picked=True, **asked)


def test_neither_certifying_nor_test_rows_inform_the_fit_or_the_choice(npz, tmp_path):
    arrays = saved_arrays(sizes=((300, 0), (450, 200), (90, 30)))
    certifying = Partition.of(source_of(arrays)).certifying
    spoilt = scrambled_test(arrays) | {"validation_logits": arrays["validation_logits"].copy()}
    spoilt["validation_logits"][certifying] *= -3
    first, second = (
        calibrant.export(npz(each), tmp_path / name, method="best", oos_rate=0.2, accept_at=0.5)
        for name, each in (("first", arrays), ("second", spoilt))
    )
    probe = arrays["test_logits"], arrays["test_embeddings"]
    was, now = ([p.confidence for p in calibrant.load(each.folder).predict_outputs(*probe)] for each in (first, second))
    assert first.method == second.method and was == now
    assert first.certificate.reject_below != second.certificate.reject_below


def with_repeats(arrays, seed):
    """The validation rows, each a Zipf-like number of times, under texts that differ only in case."""
    generator, rows = np.random.default_rng(seed), len(arrays["validation_labels"])
    drawn = generator.permutation(np.repeat(np.arange(rows), np.minimum(generator.zipf(2.0, rows), 60)))
    texts = np.array([f"{'Text' if place % 2 else 'text'} {row}" for place, row in enumerate(drawn)])
    return {k: v[drawn] if k.startswith("validation") else v for k, v in arrays.items()} | {"validation_texts": texts}


def test_a_repeated_text_certifies_once_and_never_if_it_fitted():
    arrays = with_repeats({k: v for k, v in saved_arrays().items() if not k.startswith("test")}, 0)
    partition, texts = Partition.of(source_of(arrays)), np.char.lower(arrays["validation_texts"])
    fitting, certifying = set(texts[partition.fitting]), list(texts[partition.certifying])
    assert len(texts) > 3000 and (len(fitting), len(certifying)) == (400, 900) and not fitting & set(certifying)


def test_options_hold_the_right_label_at_the_stated_rate_and_only_in_scope(npz, tmp_path):
    arrays = saved_arrays(noise=1.5, sizes=((600, 0), (4500, 600), (6000, 1000)))
    written = calibrant.export(npz(arrays), tmp_path / "bot", oos_rate=0.22, max_error=0.06)
    answers = calibrant.load(written.folder).predict_outputs(arrays["test_logits"], arrays["test_embeddings"])
    assert all(bool(p.options) == (p.decision == "clarify" and p.in_scope >= 0.5) for p in answers)
    asked = [(p.options, str(label)) for p, label in zip(answers, arrays["test_labels"], strict=True) if p.options]
    held = [label in options for options, label in asked if label != "-1"]
    assert len(held) > 1000 and 0.93 < np.mean(held) < 0.98
    assert written.certificate.options_rate == pytest.approx(np.mean(held), abs=0.02)
    assert np.mean([len(options) for options, _ in asked]) < 3 and len(asked) - len(held) < 250


def test_options_are_capped_and_their_rate_is_measured_under_the_cap(npz, tmp_path):
    arrays = saved_arrays(noise=2.5, sizes=((600, 0), (1500, 0), (1500, 0)))
    written = calibrant.export(npz(arrays), tmp_path / "bot", method="ts", accept_at=0.9, max_options=np.int64(2))
    answers = calibrant.load(written.folder).predict_outputs(arrays["test_logits"])
    asked = [(p.options, str(label)) for p, label in zip(answers, arrays["test_labels"], strict=True) if p.options]
    held = np.mean([label in options for options, label in asked])
    assert max(len(options) for options, _ in asked) == 2 and held < 0.9
    assert written.certificate.options_rate == pytest.approx(held, abs=0.05)


def test_a_sure_answer_is_one_option_and_too_few_rows_promise_nothing(npz, tmp_path):
    assert Certificate(True, 0.9, 0.1, option_at=1e-6).options(np.array([0.0, 1.0, 0.0])) == [1]
    assert Certificate(True, 0.9, 0.1, option_at=0.9).options(np.array([0.3, 0.3, 0.4])) == [2]
    few = npz(saved_arrays(sizes=((600, 0), (27, 20), (90, 30))))
    assert calibrant.export(few, tmp_path / "bot", oos_rate=0.2, accept_at=0.999).certificate.options_rate is None


def test_a_method_whose_solver_fails_is_left_out(npz, monkeypatch):
    def fail(*_):
        raise RuntimeError("the fit did not converge")

    monkeypatch.setattr(TemperatureScaling, "_choose", fail)
    frame = calibrant.compare(npz(saved_arrays(sizes=((60, 0), (90, 40), (90, 30)))))
    assert "ts" not in set(frame["method"]) and {"dac_plus", "platt"} < set(frame["method"])
    assert any("left out ts: the fit did not converge" in note for note in frame.attrs["notes"])


@pytest.mark.parametrize(
    "change",
    [
        lambda z: np.c_[z, np.full(len(z), -np.inf)],
        lambda z: np.c_[z, np.full(len(z), np.finfo(np.float32).min)].astype(np.float32),
        lambda z: z[:, 1:] - z[:, :1],
        lambda z: z[:, 1] - z[:, 0],
        lambda z: z / 1000,
    ],
    ids=["minus infinity", "masked", "one column", "one number", "cosines"],
)
@pytest.mark.parametrize("method", ["ts", "dac_plus"])
def test_logits_as_people_save_them(change, method):
    rows = simulate(0, 2000, classes=2, noise=2)

    def confidence(logits, labels, **names):
        source = source_of({"validation_logits": logits, "validation_labels": labels, **names})
        fitted = calibrating.calibrate(source, Spec(method)).calibrator
        assert not fitted.notes_
        return fitted.confidence(source.sets[0].read("logits"))

    expected = confidence(rows["logits"], rows["labels"])
    assert confidence(change(rows["logits"]), rows["labels"]) == pytest.approx(expected, abs=0.03)
    names = np.array(["b", "a"])
    assert confidence(rows["logits"], names[rows["labels"]], label_names=names) == pytest.approx(expected)


@pytest.mark.parametrize("digits", [2, 4])
def test_rounded_probabilities_are_probabilities(digits, npz, tmp_path):
    arrays = saved_arrays(sizes=((60, 0), (300, 0), (300, 0)))
    arrays = {name: values / 3 if "logits" in name else values for name, values in arrays.items()}
    rounded = {k: special.softmax(v, 1).round(digits) if "logits" in k else v for k, v in arrays.items()}
    exact, found = (
        calibrant.load(calibrant.export(npz(each), tmp_path / name, method="uncalibrated").folder).predict_outputs(
            each["test_logits"]
        )
        for name, each in (("logits", arrays), ("probabilities", rounded))
    )
    assert [each.confidence for each in found] == pytest.approx([each.confidence for each in exact], abs=0.025)


def test_many_classes_that_round_to_zero_leave_the_confidence_as_it_was():
    rows = np.c_[np.full(50, 0.92), np.full(50, 0.03), np.zeros((50, 148))]
    source = source_of({"validation_logits": rows, "validation_labels": np.zeros(50)})
    assert special.softmax(source.sets[0].read("logits"), 1)[:, 0] == pytest.approx(0.92)


def test_test_rows_that_are_training_texts_are_left_out_and_counted(npz):
    arrays = saved_arrays(sizes=((60, 0), (90, 0), (90, 0)))
    texts = {f"{split}_texts": [f"{split} {n}" for n in range(90)] for split in ("validation", "test")}
    frame = calibrant.compare(npz(arrays | texts | {"train_texts": [f"TEST {n}" for n in range(60)]}))
    assert set(frame["n"]) == {30} and "60 test row(s) are training texts" in frame.attrs["notes"][0]


def test_npz_files_that_are_no_outputs(cli, npz, tmp_path):
    sigmoids = {k: 1 / (1 + np.exp(-v / 6)) if "logits" in k else v for k, v in saved_arrays().items()}
    assert "like a sigmoid's" in cli("thresholds", npz(sigmoids), *RISK)[1]
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive, archive.open("validation_logits.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f8", "fortran_order": False, "shape": (10**9, 500)})
    assert "not a readable .npz" in cli("compare", tmp_path / "huge.npz", expect=2)
    np.savez_compressed(tmp_path / "zeros.npz", validation_logits=np.broadcast_to(0.0, (2**24, 3)))
    assert "nearly constant" in cli("compare", tmp_path / "zeros.npz", expect=2)
    with pytest.raises(InputError, match="22% is 0"):
        calibrant.thresholds(npz(saved_arrays()), oos_rate=22)


@pytest.mark.parametrize(
    ("outside", "noise", "advice"),
    [(8, 1, "more out-of-scope"), (0, 1, "label about 200 to 500"), (400, 30, "improve the model")],
)
def test_when_nothing_can_be_certified(outside, noise, advice, cli, npz):
    path = npz(saved_arrays(noise=noise, sizes=((600, 0), (900, outside), (100, 100))))
    result = cli("thresholds", path, *RISK, "--format", "json", expect=1)
    assert rows_of(result)[0]["accept_at"] is None and advice in result[1]


@pytest.mark.parametrize("error", [0, 0.01, 0.025, 0.045])
def test_the_p_value_is_exact_on_the_boundary(error):
    risk, accepted, outside = Risk(0.05, oos_rate=0.3), 400, 100
    leak = 0.7 * (0.05 - error) / (0.3 * 0.95)
    passing = [
        (w, k) for w in range(20) for k in range(14) if p_value(Counts(accepted, accepted, w, outside, k), risk) <= 0.05
    ]
    chance = sum(stats.binom.pmf(w, accepted, error) * stats.binom.pmf(k, outside, leak) for w, k in passing)
    assert 0.005 < chance <= 0.05


@pytest.mark.parametrize("leak", [0.0, 0.5, 0.9, 1.0])
def test_with_little_out_of_scope_traffic_the_bound_holds_and_a_good_model_passes(leak):
    risk, accepted, outside = Risk(0.1, oos_rate=0.02), 400, 20
    error = 0.1 - 0.02 * 0.9 * leak / 0.98
    passing = [
        (w, k) for w in range(45) for k in range(21) if p_value(Counts(accepted, accepted, w, outside, k), risk) <= 0.05
    ]
    chance = sum(stats.binom.pmf(w, accepted, error) * stats.binom.pmf(k, outside, leak) for w, k in passing)
    # 3% wrong, and every out-of-scope row accepted, is 5% of errors.
    assert 0.005 < chance <= 0.05 and (12, 20) in passing


@pytest.mark.slow
@pytest.mark.parametrize(("confidence", "repeats"), [(0.95, False), (0.95, True), (0.7, True)])
def test_the_bound_is_broken_no_more_often_than_it_allows(confidence, repeats):
    """The test rows are so many that they stand for all the distinct texts."""
    spec, draws = Spec(oos_rate=0.22, max_error=0.06, confidence=confidence, max_reject=0.05), 200
    fixed = saved_arrays(noise=1.2, sizes=((300, 0), (10, 0), (40_000, 20_000)))
    world = source_of(
        fixed | {"test_texts": np.arange(60_000).astype(str), "validation_texts": np.arange(10).astype(str)}
    )
    found = []
    for seed in range(draws):
        arrays = {f"validation_{name}": values for name, values in simulate([3, seed], 900, 300, noise=1.2).items()}
        arrays = with_repeats(arrays, seed) if repeats else arrays | {"validation_texts": np.arange(1200).astype(str)}
        world.sets[0] = source_of(arrays).sets[0]
        found.append(calibrating.calibrate(world, spec).certificate)
    certified = [each for each in found if each.certified]
    # So many test rows expose nearly every false bound, which is then refused. It counts as broken all the same.
    broken = sum(each.held_on_test is False or "contradict" in (each.advice or "") for each in found)
    over_rejected = sum(each.test_rejected_in_scope > spec.max_reject for each in found)
    print(f"{len(certified)} certified, {broken} broken, {over_rejected} rejected too many")
    assert len(certified) > 0.7 * draws and np.median([each.test_error for each in certified]) > spec.max_error / 2
    assert broken <= (1 - confidence) * draws
    # This bound is tight, so its count scatters around the allowance.
    assert over_rejected <= stats.binom.ppf(0.999, draws, 1 - confidence)


@needs_shared
@pytest.mark.slow
def test_thresholds_on_clinc(cli):
    path = SHARED / "outputs/clinc-minilm.npz"
    (row,) = rows_of(cli("thresholds", path, "--oos-rate", 0.22, "--max-error", 0.03, "--format", "json"))
    assert row["test_accepted"] >= 0.65 and row["test_error"] <= 0.03


def test_check_passes_a_model_against_itself_and_fails_a_degraded_one(cli, npz):
    old, new = npz(saved_arrays()), npz(saved_arrays(noise=1.5), "new.npz")
    assert "Nothing is worse" in cli("check", old, old)[1]
    assert "accuracy is worse by" in cli("check", old, new, expect=1)[1]
    cli("check", new, old)
    assert "rule out" not in cli("check", old, new, "--margin", 0.5)[1]
    (accuracy, _) = rows_of(cli("check", old, new, "--format", "json", expect=1))
    doubt = f"They do not rule out a loss of {100 * accuracy['high']:.1f} points in accuracy."
    assert doubt in cli("check", old, new, "--margin", accuracy["worse_by"] + 1e-4, "--max-error", 0.9)[1]


def test_check_compares_other_test_rows_unpaired(cli, npz):
    old, same, worse = (npz(saved_arrays(seed, noise), f"{seed}.npz") for seed, noise in ((0, 1), (1, 1), (2, 2)))
    rows = rows_of(cli("check", old, same, "--margin", 0.03, "--format", "json"))
    assert not any(row["paired"] for row in rows) and rows[0]["low"] < 0 < rows[0]["high"]
    assert "accuracy is worse by" in cli("check", old, worse, expect=1)[1]


def test_a_loss_that_few_rows_cannot_settle_has_its_own_exit_status(cli, npz):
    old = saved_arrays(noise=0.3, sizes=((60, 0), (90, 0), (20, 0)))
    new = old | {"test_logits": np.r_[np.roll(old["test_logits"][:3], 1, axis=1), old["test_logits"][3:]]}
    accuracy = rows_of(cli("check", npz(old), npz(new, "new.npz"), "--format", "json", expect=3))[0]
    assert (accuracy["old"], accuracy["new"], accuracy["verdict"]) == (1, pytest.approx(0.85), "unsettled")


def test_check_pairs_the_rows_that_both_tested_on(cli, npz):
    old = saved_arrays() | {"test_texts": np.arange(1200).astype(str)}

    def with_rows(rows):
        return npz(
            {name: values[rows] if name.startswith("test") else values for name, values in old.items()}, "new.npz"
        )

    rows = rows_of(cli("check", npz(old), with_rows(np.arange(1199, 99, -1)), "--format", "json"))
    assert rows[0]["n"] == 800 and all(row["high"] == row["low"] == 0 for row in rows)
    old["test_texts"] = np.r_[np.arange(1000), np.arange(2000, 2200)].astype(str)
    assert calibrant.check(npz(old), first := with_rows(np.arange(600, 1200)))["paired"].all()
    old["test_texts"] = np.arange(900, 2100).astype(str)
    assert not calibrant.check(npz(old), first)["paired"].any()


def test_a_run_without_results_is_not_passed_over(cli, store_copy):
    history.record_start(Store(store_copy), "broken", "tiny", "{}", "cpu", "")
    history.record_end(Store(store_copy), "broken", "failed")
    assert "run broken (failed) has no results" in cli("check", "tiny~1", "tiny", "--store", store_copy, expect=2)


@pytest.mark.slow
def test_a_run_in_a_store_serves_as_outputs(cli, finished):
    store = "--store", finished.store
    rows = rows_of(cli("compare", "latest", *store, "--format", "json"))
    accuracy = next(
        row["value"] for row in finished.figures if (row["eval_set"], row["metric"]) == ("test", "accuracy")
    )
    assert (rows[0]["dataset"], rows[0]["metric"], rows[0]["value"]) == ("travel", "accuracy", pytest.approx(accuracy))
    cli("check", "tiny", "latest", *store)
    assert "has only 1 run(s)" in cli("check", "tiny~1", "tiny", *store, expect=2)
    assert "--dataset travel" in cli("compare", "tiny", "--dataset", "other", *store, expect=2)
