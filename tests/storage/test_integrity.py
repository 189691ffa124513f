"""A store that checks itself: damage is named, and never reaches a figure or an export."""

import json
import os
import random
import shutil
import threading
import zipfile

import duckdb
import pytest
from helpers import FIGURES, ROOT, plan_of, run_steps, running, sql, wait_until

import calibrant
from calibrant.dashboards.page import render_page
from calibrant.dashboards.report import build_report
from calibrant.flows.run.recording import clear_damage
from calibrant.storage.artifacts import Ref
from calibrant.storage.housekeeping import verify
from calibrant.storage.results import tables
from calibrant.storage.results.compaction import compact, compact_if_due
from calibrant.storage.results.database import connect, query
from calibrant.storage.results.database_file import refresh_database
from calibrant.storage.results.tables import matches_checksum
from calibrant.storage.runs import history
from calibrant.storage.runs.reports import keep_report
from calibrant.storage.store import Store


def flip(path, position=None):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if position is None else position] ^= 1
    path.write_bytes(content)


def repeat_run(store, run_id, suite="tiny", artifacts=None):
    """Records the store's first run once more, as an unchanged rerun would."""
    with connect(store) as connection:
        first, settings = connection.execute("SELECT run_id, settings FROM runs ORDER BY started_at").fetchone()
        history.record_start(store, run_id, suite, settings, "cpu", "")
        for name in tables.RUN_TABLES.keys() - {"runs", "baselines"}:
            rows = query(connection, f"SELECT * EXCLUDE (run_id) FROM stored.{name} WHERE run_id = ?", first)
            tables.append(store, name, run_id, artifacts if artifacts and name == "artifacts" else rows)
    history.record_end(store, run_id, "completed")


def in_shell(store, text):
    with duckdb.connect(store / "results.duckdb", read_only=True) as shell:
        return shell.sql(text).to_arrow_table().to_pylist()


@pytest.mark.slow
def test_verify_names_a_flip_or_a_cut_in_every_kind_of_file(store_copy):
    store, chance = Store(store_copy), random.Random(0)
    every = [path for part in ("artifacts", "results") for path in (store_copy / part).rglob("*.*")]
    kinds = {(path.parts[-3], path.name) if "artifacts" in path.parts[-4:-2] else path.parent: path for path in every}
    assert verify(store) == [] and len(kinds) > 25
    for turn, path in enumerate(kinds.values()):
        whole = path.read_bytes()
        position = chance.randrange(len(whole) - 200)
        flip(path, position) if turn % 2 else os.truncate(path, position)
        assert [damage.path for damage in verify(store)] == [path.relative_to(store_copy).as_posix()]
        path.write_bytes(whole)


def test_no_bit_of_a_result_file_can_change_unseen(finished):
    whole = min(finished.store.glob("results/problems/2*.parquet")).read_bytes()
    assert matches_checksum(whole)
    for position in range(len(whole)):
        assert not matches_checksum(whole[:position] + bytes([whole[position] ^ 4]) + whole[position + 1 :])


@pytest.mark.slow
def test_damaged_results_are_named_and_left_out_until_a_run_sets_them_aside(cli, finished, store_copy, caplog):
    store = Store(store_copy)
    repeat_run(store, "second")
    (figures,), bins = store_copy.glob("results/figures/second-*"), min(store_copy.glob("results/bins/[0-9a-f]*"))
    flip(figures)
    bins.write_bytes(b"")
    assert len(sql(store_copy, "FROM history")) == len(finished.figures)
    assert figures.name in caplog.text and bins.name in caplog.text
    assert figures.name in render_page(build_report(store))
    assert figures.name in cli("store", "verify", "--store", store_copy, expect=1)[0]
    assert figures.name in cli("store", "clean", "--store", store_copy, expect=1)[1]
    named = [problem.subject for problem in clear_damage(store, plan_of(finished.content))]
    assert named == [f"results/figures/{figures.name}", f"results/bins/{bins.name}"]
    assert ["lost a file of run second" in damage.remedy for damage in verify(store)] == [True]
    assert refresh_database(store) and len(in_shell(store_copy, "FROM history")) == len(finished.figures)


@pytest.mark.parametrize("pattern", ["artifacts/checkpoint/*/model.safetensors", "results/runs/2*.parquet"])
def test_export_writes_nothing_from_a_damaged_store(pattern, cli, store_copy, tmp_path):
    flip(path := min(store_copy.glob(pattern)))
    _, err = cli("export", "latest", "--store", store_copy, "--out", tmp_path / "bot", expect=1)
    assert f"{path.name} is damaged" in err and [each.name for each in tmp_path.iterdir()] == [store_copy.name]


def test_a_removed_checkpoint_takes_with_it_all_that_came_from_it(finished, store_copy):
    shutil.rmtree(min(store_copy.glob("artifacts/checkpoint/*")))
    clear_damage(Store(store_copy), plan_of(finished.content))
    assert {ref.kind for ref in Store(store_copy).artifacts} == {"texts"}


@pytest.mark.slow
def test_a_damaged_checkpoint_is_made_again_with_all_that_came_from_it(finished, store_copy):
    store = Store(store_copy)
    flip(min(store_copy.glob("artifacts/checkpoint/*/model.safetensors")))
    (problem,) = clear_damage(store, plan_of(finished.content))
    assert problem.subject.endswith("model.safetensors") and {ref.kind for ref in store.artifacts} == {"texts"}
    run_steps(finished.content, store)
    assert list(store.artifacts) == list(Store(finished.store).artifacts)


@pytest.mark.parametrize("table", ["runs", "artifacts", "records", "cells", "figures"])
def test_a_lost_file_of_the_newest_run_is_named_and_stops_clean_and_export(table, cli, store_copy, tmp_path):
    repeat_run(Store(store_copy), "29990101-000000-abcdef")
    for path in store_copy.glob(f"results/{table}/2999*"):
        path.unlink()
    assert "lost a file of run 2999" in cli("store", "verify", "--store", store_copy, "--format", "csv", expect=1)[0]
    for command in (("store", "clean"), ("export", "tiny", "--out", tmp_path / "bot")):
        assert "lost a file of run 2999" in cli(*command, "--store", store_copy, expect=1)[1]


@pytest.mark.parametrize("text", [":end-of-checksum-->", f"<!--calibrant-sha256:{'0' * 64}:end-of-checksum-->"])
def test_any_text_is_stored(text, tmp_path):
    store = Store(tmp_path).create()
    tables.create_tables(store)
    tables.append(store, "problems", "run", [{"message": text}])
    assert verify(store) == [] and sql(tmp_path, "SELECT message FROM stored.problems") == [{"message": text}]


@pytest.mark.slow
def test_stray_files_are_ignored(cli, finished, store_copy, caplog):
    store, predictions = Store(store_copy), min(store_copy.glob("results/predictions/[0-9a-f]*"))
    count = sql(store_copy, "SELECT count(*) FROM predictions")
    for folder in [path for path in store_copy.glob("[ar][re][ts]*/**") if path.is_dir()]:
        for name in ("._x.parquet", ".DS_Store", "notes.parquet"):
            (folder / name).write_bytes(b"\0" * 9)
    for path in (predictions, min(store_copy.glob("results/figures/2*"))):
        shutil.copy(path, path.with_stem(f"{path.stem} copy"))
    assert sql(store_copy, FIGURES) == finished.figures and sql(store_copy, "SELECT count(*) FROM predictions") == count
    assert verify(store) == [] and clear_damage(store, plan_of(finished.content)) == [] and not caplog.text
    assert refresh_database(store) and in_shell(store_copy, "SELECT count(*) FROM predictions") == count
    assert plan_of(finished.content).missing(store.artifacts) == []


@pytest.mark.slow
def test_a_backup_restored_over_a_compacted_store_counts_once(finished, store_copy, tmp_path):
    store = Store(store_copy)
    repeat_run(store, "second")
    backup = shutil.copytree(store_copy / "results", tmp_path / "backup")
    views = [f"FROM {view} ORDER BY ALL" for view in ("history", "summary", "steps")]
    before = [sql(store_copy, view) for view in views]
    for _ in range(2):
        assert compact(store) and len(list(store_copy.glob("results/figures/*"))) == 2
        shutil.copytree(backup, store_copy / "results", dirs_exist_ok=True)
        assert [sql(store_copy, view) for view in views] == before
    assert refresh_database(store) and in_shell(store_copy, views[0]) == before[0]


@pytest.mark.slow
def test_readers_see_whole_results_beside_compaction(finished, store_copy):
    store, stop = Store(store_copy), threading.Event()
    (figures,) = store_copy.glob("results/figures/2*")
    content = figures.read_bytes()

    def churn():
        while not stop.is_set():
            tables.write_whole(figures, content)
            compact(store)

    compactor = threading.Thread(target=churn)
    compactor.start()
    try:
        assert all(sql(store_copy, FIGURES) == finished.figures for _ in range(6))
    finally:
        stop.set()
        compactor.join()


def test_compaction_is_due_at_a_dozen_files_and_waits_for_an_open_shell(tmp_path):
    store = Store(tmp_path / "store").create()
    refresh_database(store)
    for number in range(12):
        compact_if_due(store)
        tables.append(store, "problems", f"run{number}", [{"kind": "warning"}])
    (tmp_path / "shell.py").write_text(
        "import duckdb, sys\nheld = duckdb.connect(sys.argv[1], read_only=True)\nprint(flush=True)\ninput()"
    )
    with running(store.database, module="shell", cwd=tmp_path, stdin=-1) as shell:
        shell.stdout.readline()
        compact_if_due(store)
        assert len(list(store.results.glob("problems/run*"))) == 12
    wait_until(lambda: shell.poll() is not None)
    compact_if_due(store)
    assert not list(store.results.glob("problems/run*")) and len(sql(store.root, "FROM stored.problems")) == 12


@pytest.mark.slow
def test_a_released_store_gets_its_checksums_when_first_opened(tmp_path):
    with zipfile.ZipFile(ROOT / "tests/formats/store-1-export-1.zip") as archive:
        archive.extractall(tmp_path)
    store = Store(tmp_path / "store").open()
    assert verify(store) == []
    assert sql(store.root, FIGURES) == json.loads((tmp_path / "expected.json").read_text())["figures"]
    for pattern in ("artifacts/checkpoint/*/model.safetensors", "results/figures/2*"):
        flip(min(store.root.glob(pattern)))
    assert len(verify(store)) == 2


@pytest.mark.slow
def test_a_report_is_of_its_own_run_and_an_unchanged_rerun_takes_its_place(store_copy):
    store = Store(store_copy)
    (first,) = store_copy.glob("reports/*")
    repeat_run(store, "second")
    own = render_page(build_report(store, "tiny", as_of=first.stem))
    assert first.stem in own and '"second"' not in own
    keep_report(store, "second", render_page(build_report(store, "tiny", as_of="second")))
    assert '"second"' in store.report_of("second").read_text()


@pytest.mark.slow
def test_clean_keeps_the_baseline_and_the_previous_run(cli, store_copy):
    store = Store(store_copy)
    of_baseline, made = set(store.artifacts), [Ref("checkpoint", run_id) for run_id in ("second", "third", "fourth")]
    for ref in made:
        store.artifacts.ensure(ref, lambda folder: None)
        repeat_run(store, ref.key, artifacts=[ref._asdict()])
    cli("store", "clean", "--store", store_copy)
    assert set(store.artifacts) == of_baseline | set(made[1:])


@pytest.mark.slow
def test_clean_keeps_the_weights_of_an_export_without_its_model(cli, store_copy, tmp_path):
    store, other = Store(store_copy), Ref("checkpoint", "other")
    cli("export", "tiny", "--store", store_copy, "--out", tmp_path / "bot", "--no-model")
    (weights,) = store_copy.glob("artifacts/checkpoint/*")
    store.artifacts.ensure(other, lambda folder: None)
    for run_id in ("second", "third"):
        repeat_run(store, run_id, artifacts=[other._asdict()])
    cli("baseline", "tiny", "--store", store_copy)
    cli("store", "clean", "--store", store_copy)
    assert {ref.kind for ref in store.artifacts} == {"checkpoint"}
    assert calibrant.load(tmp_path / "bot", weights).predict(["my bag"])[0].certified
