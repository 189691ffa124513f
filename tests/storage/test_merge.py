import json
import shutil
import zipfile
from pathlib import Path

import pytest
from helpers import (
    FIGURES,
    ROOT,
    built_once,
    outputs_suite,
    own_suite,
    plan_of,
    record_run,
    running,
    sql,
    stall_env,
    wait_until,
)

import calibrant
from calibrant.hashing import file_digest
from calibrant.models.training import finetune
from calibrant.storage.merge import pooling
from calibrant.storage.runs import history
from calibrant.storage.runs.live import LiveRun
from calibrant.storage.store import Store
from calibrant.suites.schema import Suite

SEEDS = "SELECT DISTINCT seeds FROM over_seeds"
MEAN_CONFIDENCE = """SELECT seed, round(avg(confidence), 9) AS mean FROM predictions
                     WHERE eval_set = 'test' AND method = 'uncalibrated' GROUP BY ALL ORDER BY ALL"""


def contents(folder):
    return {path: path.is_file() and (file_digest(path), path.stat().st_mtime_ns) for path in folder.rglob("*")}


def as_summed_in_any_order(rows):
    return [pytest.approx(row, abs=1e-6) for row in rows]


def spoil(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 3] ^= 1
    path.write_bytes(content)
    return path


def to_compute(content, store):
    artifacts = Store(store).artifacts
    return [step.name for step in plan_of(content, None, artifacts).missing(artifacts)]


def exported_weights(run, store, out, **which):
    calibrant.export(run, out=out, store=store, method="ts", **which)
    return file_digest(next(out.rglob("model.safetensors")))


def weights_in(store, seed):
    (row,) = sql(store, "SELECT DISTINCT checkpoint FROM checkpoints WHERE seed = ?", seed)
    return file_digest(store / "artifacts/checkpoint" / row["checkpoint"] / "model.safetensors")


@pytest.fixture(scope="module")
def saved_parts(tmp_path_factory):
    """Stores `a` and `b`, each with one model of saved outputs, which lie in a folder of its own."""

    def build(folder):
        parts = {}
        for seed, name in enumerate("ab"):
            (folder / f"{name}-files").mkdir()
            parts[name] = outputs_suite(folder / f"{name}-files", seed) | {"resamples": 20}
            parts[name]["models"][0]["name"] = name
            record_run(parts[name], folder / name)
        return parts

    return built_once(tmp_path_factory, "saved-parts", build)


@pytest.fixture
def stores(saved_parts, tmp_path):
    return [shutil.copytree(saved_parts[0] / name, tmp_path / name) for name in "ab"]


@pytest.fixture(scope="module")
def trained_parts(tmp_path_factory, tiny_model):
    """Stores `zero` and `one`, named after their seeds, and `rival`, which has other weights for seeds 0 and 1."""

    def build(folder):
        content = own_suite(folder, tiny_model) | {"methods": ["uncalibrated", "ts", "dac_plus"], "resamples": 20}
        content["models"][0]["epochs"] = 1
        record_run(content | {"seeds": [0]}, folder / "zero")
        record_run(content | {"seeds": [1]}, folder / "one")
        original = finetune.fine_tune

        def on_another_machine(network, examples, labels, *arguments, **options):
            return original(network, examples[:-50], labels[:-50], *arguments, **options)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(finetune, "fine_tune", on_another_machine)
            record_run(content | {"seeds": [0, 1]}, folder / "rival")
        return content

    return built_once(tmp_path_factory, "trained-parts", build)


@pytest.mark.slow
def test_a_grid_split_by_model_is_pooled_once(cli, saved_parts, stores):
    mine, theirs = stores
    figures, before = sql(mine, FIGURES) + sql(theirs, FIGURES), contents(theirs)
    assert "pools both stores' results for own" in cli("store", "merge", theirs, "--store", mine)[0]
    assert sql(mine, FIGURES) == figures and contents(theirs) == before
    parts = saved_parts[1]
    assert not to_compute(parts["a"] | {"models": parts["a"]["models"] + parts["b"]["models"]}, mine)
    merged = contents(mine / "results")
    assert "Took 0 run(s) and 0 artifact(s)" in cli("store", "merge", theirs, "--store", mine)[0]
    assert contents(mine / "results") == merged


def test_what_cannot_be_merged_is_one_line(cli, tmp_path):
    mine, theirs = (Store(tmp_path / name).create().root for name in "ab")
    (tmp_path / "link").symlink_to(mine)
    assert "is the store itself" in cli("store", "merge", tmp_path / "link", "--store", mine, expect=2)
    assert "there is no store" in cli("store", "merge", tmp_path, "--store", tmp_path / "new", expect=2)
    assert "is inside" in cli("store", "merge", theirs, "--store", theirs / "new", expect=2)
    with LiveRun(Store(mine), "busy").held():
        assert "run busy is using the store" in cli("store", "merge", theirs, "--store", mine, expect=2)
    (theirs / "store.json").write_text('{"format": 99}')
    assert "upgrade calibrant" in cli("store", "merge", theirs, "--store", tmp_path / "new", expect=2)
    assert not (tmp_path / "new").exists()


@pytest.mark.slow
def test_a_grid_split_by_seed_is_the_whole_grid(cli, trained_parts, tmp_path):
    folder, content = trained_parts
    store, whole = tmp_path / "all", content | {"seeds": [0, 1]}
    history.accept_baseline(Store(shutil.copytree(folder / "zero", store)), "own")
    (pooled,) = calibrant.merge(folder / "one", store=store).pooled.values()
    assert sql(store, SEEDS) == sql(store, "SELECT DISTINCT seeds FROM leaderboard") == [{"seeds": 2}]
    assert sql(store, "SELECT run_id FROM baselines") == [{"run_id": pooled}]
    assert json.loads(sql(store, "FROM latest_runs")[0]["settings"])["seeds"] == [0, 1]
    cli("store", "clean", "--store", store)
    cli("store", "verify", "--store", store)
    cli("report", "--store", store)
    assert exported_weights("own", store, tmp_path / "bot", seed=1) == weights_in(folder / "one", 1)
    # Pooling the other way round gives the same run, so stores can be merged back and forth.
    back = shutil.copytree(folder / "one", tmp_path / "back")
    assert calibrant.merge(folder / "zero", store=back).pooled == {"own": pooled}
    assert not calibrant.merge(back, store=store).runs
    views = [FIGURES, "SELECT * EXCLUDE (run_id) FROM leaderboard ORDER BY ALL", MEAN_CONFIDENCE]
    before = [sql(store, view) for view in views]
    assert not to_compute(whole, store)
    record_run(whole, store)
    assert [sql(store, view) for view in views] == list(map(as_summed_in_any_order, before))


@pytest.mark.slow
def test_a_split_sweep_is_whole_again_in_the_printed_suite(cli, tiny_model, tmp_path):
    content = own_suite(tmp_path, tiny_model) | {"resamples": 20}
    for name, rate in {"a": 0.01, "b": 0.02}.items():
        model = content["models"][0] | {"epochs": 1, "learning_rate": [rate]}
        record_run(content | {"models": [model]}, tmp_path / name)
    calibrant.merge(tmp_path / "b", store=tmp_path / "a")
    (tmp_path / "again.yaml").write_text(cli("suite", "own", "--store", tmp_path / "a")[0])
    said = cli("plan", tmp_path / "again.yaml", "--store", tmp_path / "a")[1]
    assert "on 2 checkpoint(s)" in said and "0 step(s) to run" in said and "pinned as" not in said


@pytest.mark.parametrize(
    ("axis", "parts", "whole"),
    [
        (
            "models",
            [{"id": "a/b", "epochs": [1, 2]}, {"id": "a/b", "epochs": [2, 3]}],
            [{"id": "a/b", "epochs": [1, 2, 3]}],
        ),
        (
            "models",
            [{"id": "a/b", "name": "m", "epochs": [n]} for n in (1, 2)],
            [{"id": "a/b", "name": "m", "epochs": [1, 2]}],
        ),
        ("models", [{"id": "a/b", "precision": "bfloat16"}, "a/b"], ["a/b"]),
        ("models", ["a/b", "a/c"], ["a/b", "a/c"]),
        (
            "training",
            [{"name": "label_smoothing", "alpha": [a]} for a in (0.1, 0.2)],
            {"name": "label_smoothing", "alpha": [0.1, 0.2]},
        ),
    ],
)
def test_the_parts_of_an_axis_are_joined(axis, parts, whole):
    def settings(entries):
        return Suite.model_validate({"name": "s", "datasets": "travel", "models": "a/b", axis: entries}).model_dump(
            mode="json"
        )

    assert pooling._joined(axis, [settings(part) for part in parts]) == settings(whole)[axis]


@pytest.mark.slow
def test_a_grid_split_by_training_chooses_as_the_whole_does(trained_parts, tmp_path):
    folder, content = trained_parts
    store = shutil.copytree(folder / "zero", tmp_path / "all")
    record_run(content | {"training": "label_smoothing"}, tmp_path / "smoothed")
    calibrant.merge(tmp_path / "smoothed", store=store)
    losses = "SELECT series, choice_loss FROM cells ORDER BY ALL"
    pooled = sql(store, losses)
    record_run(content | {"training": ["standard", "label_smoothing"]}, store)
    assert pooled == sql(store, losses)


@pytest.mark.slow
def test_overlapping_parts_give_the_figures_of_the_whole(cli, tmp_path):
    whole = outputs_suite(tmp_path) | {"resamples": 20, "split_seed": [0, 5]}
    for name, seeds in {"whole": [0, 1, 2], "a": [0], "b": [1], "c": [2, 1]}.items():
        record_run(whole | {"seeds": seeds}, tmp_path / name)
    for name in "ab":
        calibrant.merge(tmp_path / name, store=tmp_path / "c")
    for view in (FIGURES, "SELECT * EXCLUDE (run_id) FROM leaderboard ORDER BY ALL"):
        assert sql(tmp_path / "c", view) == as_summed_in_any_order(sql(tmp_path / "whole", view))
    (tmp_path / "again.yaml").write_text(cli("suite", "own", "--store", tmp_path / "c")[0])
    assert "0 step(s) to run" in cli("plan", tmp_path / "again.yaml", "--store", tmp_path / "c")[1]


@pytest.mark.slow
@pytest.mark.parametrize("cleaned", [False, True])
def test_results_stay_with_their_weights(cli, trained_parts, tmp_path, cleaned):
    folder, content = trained_parts
    store, rival, whole = (
        shutil.copytree(folder / "zero", tmp_path / "all"),
        folder / "rival",
        content | {"seeds": [0, 1]},
    )
    assert weights_in(store, 0) != weights_in(rival, 0)
    if cleaned:
        shutil.rmtree(store / "artifacts")
    merged = calibrant.merge(rival, store=store)
    assert ["seed-0, to different weights" in note for note in merged.notes] == [True]
    assert sql(store, MEAN_CONFIDENCE) == [sql(folder / "zero", MEAN_CONFIDENCE)[0], sql(rival, MEAN_CONFIDENCE)[1]]
    assert exported_weights(merged.runs[0], store, tmp_path / "theirs", seed=0) == weights_in(rival, 0)
    compared = [calibrant.compare(merged.runs[0], store=each, seed=0) for each in (store, rival)]
    assert compared[0].equals(compared[1])
    again = calibrant.merge(rival, store=store)
    assert not (again.runs or again.artifacts or again.pooled)
    if cleaned:
        assert [name for name in to_compute(whole, store) if "seed-" in name and "seed-0" not in name] == []
        assert "finetune" in " ".join(to_compute(whole, store))
    else:
        assert exported_weights("own", store, tmp_path / "mine", seed=0) == weights_in(folder / "zero", 0)
        assert not to_compute(whole, store)


@pytest.mark.slow
def test_results_without_artifacts_stand_beside_a_later_run(cli, trained_parts, tmp_path):
    folder, content = trained_parts
    evidence, store = tmp_path / "evidence", tmp_path / "all"
    shutil.copytree(
        folder / "rival/results", evidence / "results", ignore=shutil.ignore_patterns("predictions", "texts")
    )
    shutil.copy(folder / "rival/store.json", evidence)
    before = contents(evidence)
    cli("store", "merge", evidence, "--store", store)
    assert contents(evidence) == before and sql(store, FIGURES) == sql(folder / "rival", FIGURES)
    for command in (["store", "verify"], ["store", "clean"], ["report"]):
        cli(*command, "--store", store)
    for command in (["compare", "own"], ["thresholds", "own"], ["export", "own", "--out", tmp_path / "bot"]):
        assert "only its results" in cli(*command, "--seed", 0, "--store", store, expect=2)
    board = "FROM leaderboard WHERE suite = 'own' ORDER BY ALL"
    record_run(content | {"name": "again"}, store)
    assert sql(store, board) == as_summed_in_any_order(sql(folder / "rival", board))


@pytest.mark.slow
def test_damaged_weights_are_named_and_never_meet_their_outputs(cli, trained_parts, tmp_path):
    folder, content = trained_parts
    theirs, store = shutil.copytree(folder / "one", tmp_path / "one"), tmp_path / "all"
    damaged = spoil(next(theirs.glob("artifacts/checkpoint/*/model.safetensors")))
    assert f"{damaged} is damaged" in cli("store", "merge", theirs, "--store", store, expect=1)[1]
    assert {name.split()[0] for name in to_compute(content | {"seeds": [1]}, store)} >= {"finetune", "embed"}
    cli("store", "verify", "--store", store)
    assert not calibrant.merge(folder / "one", store=store).damaged
    assert not to_compute(content | {"seeds": [1]}, store)


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["results/draws/[!s]*", "results/figures/2*"])
def test_a_damaged_file_is_named_and_taken_once_it_is_mended(saved_parts, stores, pattern):
    mine, theirs = stores
    figures = sql(mine, FIGURES) + sql(theirs, FIGURES)
    damaged = spoil(next(theirs.glob(pattern)))
    merged = calibrant.merge(theirs, store=mine)
    assert merged.damaged == [damaged] and not (mine / damaged.relative_to(theirs)).exists()
    assert bool(merged.runs) == ("figures" not in pattern)
    calibrant.merge(saved_parts[0] / "b", store=mine)
    assert sql(mine, FIGURES) == figures
    assert "figures" in pattern or (mine / damaged.relative_to(theirs)).exists()


@pytest.mark.slow
def test_seeds_that_were_scored_under_other_noise_are_not_pooled(trained_parts, tmp_path):
    folder, content = trained_parts
    store, noisier = (shutil.copytree(folder / name, tmp_path / name) for name in ("zero", "one"))
    record_run(content | {"seeds": [1], "datasets": [content["datasets"][0] | {"noise": {"ocr": 1}}]}, noisier)
    merged = calibrant.merge(noisier, store=store)
    assert "the noise and shifts of" in " ".join(merged.notes)
    assert sql(store, SEEDS) == [{"seeds": 1}]


@pytest.mark.slow
@pytest.mark.parametrize(("change", "named"), [({"ece_bins": 3}, "`ece_bins`"), ({}, "the files of bot/a")])
def test_unlike_runs_are_not_pooled(saved_parts, stores, tmp_path, change, named):
    part = saved_parts[1]["b"]
    model = part["models"][0] | {"name": "b" if change else "a"}
    newer = record_run(part | change | {"models": [model]}, tmp_path / "unlike")
    merged = calibrant.merge(tmp_path / "unlike", store=stores[0])
    assert not merged.pooled and named in merged.notes[0]
    assert sql(stores[0], "SELECT run_id FROM latest_runs") == [{"run_id": newer}]


@pytest.mark.slow
def test_a_run_that_goes_on_there_is_taken_when_it_has_ended(stores):
    mine, theirs = stores
    end = max(theirs.glob("results/runs/2*"), key=lambda path: path.stat().st_mtime_ns)
    aside, figures = end.rename(theirs / "end"), sql(mine, FIGURES)
    merged = calibrant.merge(theirs, store=mine)
    assert "has not ended" in merged.notes[0] and merged.artifacts and sql(mine, FIGURES) == figures
    aside.rename(end)
    assert calibrant.merge(theirs, store=mine).pooled


@pytest.mark.slow
def test_a_killed_merge_shows_nothing_and_can_be_repeated(cli, stores, tmp_path):
    mine, theirs = stores
    own, figures = sql(mine, FIGURES), sql(mine, FIGURES) + sql(theirs, FIGURES)
    with running(
        "store", "merge", theirs, "--store", mine, module="faults", env=stall_env("merge", tmp_path / "stalled")
    ):
        wait_until((tmp_path / "stalled").exists)
    assert sql(mine, FIGURES) == own and len(sql(mine, "FROM runs")) == 1
    for action in ("verify", "compact", "clean"):
        cli("store", action, "--store", mine)
    cli("store", "merge", theirs, "--store", mine)
    assert sql(mine, FIGURES) == figures and len(sql(mine, "FROM runs")) == 3
    cli("store", "verify", "--store", mine)


@pytest.mark.slow
def test_a_store_of_the_earlier_format_is_taken_and_left_as_it_is(cli, tmp_path):
    zipfile.ZipFile(ROOT / "tests/formats/release-0.2.zip").extractall(tmp_path / "old")
    old = Path(next((tmp_path / "old").rglob("store.json"))).parent
    before = contents(old)
    cli("store", "merge", old, "--store", tmp_path / "new")
    assert contents(old) == before
    assert not [path for path in (tmp_path / "new").rglob("*") if path.is_symlink()]
    cli("store", "verify", "--store", tmp_path / "new")
    for view in (
        FIGURES,
        "FROM certificates ORDER BY ALL",
        "FROM monitor_windows ORDER BY ALL",
        "FROM baselines ORDER BY ALL",
    ):
        assert sql(tmp_path / "new", view) == sql(old, view)
