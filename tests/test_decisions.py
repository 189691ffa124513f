"""`compare`, `thresholds` and `check`."""

import json
import threading

import numpy as np
import pytest
from helpers import SHARED, command, needs_shared, saved_arrays, simulate
from scipy import stats

from calibrant.decisions import comparison
from calibrant.decisions.bound import Counts, Risk, p_value
from calibrant.decisions.fitting import fit_with_thresholds
from calibrant.decisions.thresholds import Judged, Thresholds, report
from calibrant.evaluation.figures import Scoring
from calibrant.evaluation.saved import SavedOutputs, Split, read_npz
from calibrant.storage import runs
from calibrant.storage.store import Store

RISK = ["--oos-rate", 0.22, "--max-error", 0.05]


@pytest.fixture
def npz(tmp_path):
    def save(arrays, name="outputs.npz"):
        np.savez(tmp_path / name, **arrays)
        return tmp_path / name

    return save


def rows_of(result):
    return json.loads(result[0])


def scrambled_test(arrays):
    return arrays | {"test_labels": np.random.default_rng(0).permutation(arrays["test_labels"])}


def test_compare_chooses_on_validation_and_imports_no_torch(cli, npz):
    arguments = "--oos-rate", 0.22, "--format", "json"
    out, err = command("compare", npz(saved_arrays()), *arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
    rows = json.loads(out)
    assert "scipy" in err and " torch\n" not in err
    assert {row["method"] for row in rows if row["chosen"]} == {"dac_plus"}
    assert {"dac(grid_end=10)", "density_ts", "mahalanobis_relative"} < {row["method"] for row in rows}
    assert {"run_id", "ood_size", "noise_level", "n", "value", "low", "high"} < rows[0].keys()
    assert "dac(grid_end=10) is worse than no calibration in ECE" in err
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
    (row,), (other,) = (
        rows_of(cli("thresholds", npz(a), *RISK, "--format", "json"))
        for a in (saved_arrays(), scrambled_test(saved_arrays()))
    )
    assert (row["accept_at"], row["reject_below"]) == (other["accept_at"], other["reject_below"])
    assert row["held_on_test"] and not other["held_on_test"]
    assert row["test_accepted"] > 0.5 and row["test_accepted"] + row["test_clarified"] + row[
        "test_rejected"
    ] == pytest.approx(1)
    assert "so the bound held" in cli("thresholds", npz(saved_arrays()), *RISK)[0]


def test_traffic_weighting():
    test = Judged(np.array([0.9, 0.9, 0.5, 0.1]), np.array([0.9]), np.array([0.95, 0.1]))
    row = report(Thresholds(0.9, 0.2), Risk(0.1, oos_rate=0.2), test)
    assert (row["test_accepted"], row["test_error"], row["test_rejected"]) == pytest.approx((0.5, 0.6, 0.3))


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


@pytest.mark.slow
@pytest.mark.parametrize("confidence", [0.95, 0.7])
def test_the_bound_is_broken_no_more_often_than_it_allows(confidence):
    def split(seed, *sizes):
        rows = simulate(seed, *sizes, noise=1.2)
        return Split(rows, rows["labels"])

    risk, draws = Risk(0.06, 0.22, confidence, max_reject=0.05), 300
    saved = SavedOutputs(("a", "b", "c", "d"), split(0, 300), split(1, 10), split(2, 40_000, 20_000))
    rows = []
    for seed in range(draws):
        saved.validation = split([3, seed], 900, 300)
        rows.append(fit_with_thresholds(saved, "dac_plus", risk).thresholds)
    certified = [row for row in rows if row["certified"]]
    broken = sum(not row["held_on_test"] for row in certified)
    over_rejected = sum(row["test_rejected_in_scope"] > risk.max_reject for row in rows)
    print(f"{len(certified)} certified, {broken} broken, {over_rejected} rejected too many")
    assert len(certified) > 0.8 * draws and np.median([row["test_error"] for row in certified]) > risk.max_error / 2
    assert broken <= (1 - confidence) * draws
    # This bound is tight, so its count scatters around the allowance.
    assert over_rejected <= stats.binom.ppf(0.999, draws, 1 - confidence)


@needs_shared
def test_thresholds_on_clinc(cli):
    path = SHARED / "outputs/clinc-minilm.npz"
    (row,) = rows_of(cli("thresholds", path, "--oos-rate", 0.22, "--max-error", 0.03, "--format", "json"))
    assert row["test_accepted"] >= 0.65 and row["test_error"] <= 0.03


def test_check_passes_a_model_against_itself_and_fails_a_degraded_one(cli, npz):
    old, new = npz(saved_arrays()), npz(saved_arrays(noise=1.5), "new.npz")
    assert "Nothing is significantly worse" in cli("check", old, old)[1]
    assert "accuracy is worse by" in cli("check", old, new, expect=1)[1]
    cli("check", new, old)
    cli("check", old, new, "--margin", 0.5)
    assert "same test rows" in cli("check", old, npz(saved_arrays(seed=1), "other.npz"), expect=2)


def test_check_pairs_the_rows_that_both_tested_on(cli, npz):
    old = saved_arrays() | {"test_texts": np.arange(1200).astype(str)}

    def with_rows(rows):
        return npz(
            {name: values[rows] if name.startswith("test") else values for name, values in old.items()}, "new.npz"
        )

    rows = rows_of(cli("check", npz(old), with_rows(np.arange(1199, 99, -1)), "--format", "json"))
    assert rows[0]["n"] == 800 and all(row["high"] == row["low"] == 0 for row in rows)
    assert "same test rows" in cli("check", npz(old), with_rows(np.arange(600, 1200)), expect=2)


def test_a_run_without_results_is_not_passed_over(cli, store_copy):
    runs.record_start(Store(store_copy), "broken", "tiny", "{}", "cpu", "")
    runs.record_end(Store(store_copy), "broken", "failed")
    assert "run broken (failed) has no results" in cli("check", "tiny~1", "tiny", "--store", store_copy, expect=2)


def test_a_run_in_a_store_serves_as_outputs(cli, finished):
    store = "--store", finished.store
    rows = rows_of(cli("compare", "latest", *store, "--format", "json"))
    accuracy = next(
        row["value"] for row in finished.figures if (row["eval_set"], row["metric"]) == ("test", "accuracy")
    )
    assert (rows[0]["dataset"], rows[0]["metric"], rows[0]["value"]) == ("travel", "accuracy", pytest.approx(accuracy))
    cli("check", "tiny", "latest", *store)
    assert "neither a file nor a run" in cli("check", "tiny~1", "tiny", *store, expect=2)
    assert "--dataset travel" in cli("compare", "tiny", "--dataset", "other", *store, expect=2)


def test_an_interrupted_compare_does_not_wait_for_queued_scoring(monkeypatch, tmp_path):
    np.savez(tmp_path / "outputs.npz", **saved_arrays())
    released, scored, fit = threading.Event(), [], comparison.fit_saved

    def fit_until_dac(saved, name, *arguments, **options):
        if name == "dac":
            raise KeyboardInterrupt
        return fit(saved, name, *arguments, **options)

    monkeypatch.setattr(comparison, "fit_saved", fit_until_dac)
    monkeypatch.setattr(comparison, "figures_on_test", lambda *_: scored.append(released.wait(5)))
    with pytest.raises(KeyboardInterrupt):
        comparison.compare(read_npz(tmp_path / "outputs.npz"), Scoring())
    assert not scored
    released.set()
