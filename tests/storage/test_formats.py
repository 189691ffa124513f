"""What users stored with each release. Add an archive for a new format, and never change an old one."""

import json
import shutil
import zipfile

import duckdb
import pyarrow.parquet as pq
import pytest
from helpers import FIGURES, ROOT, sql

import calibrant
from calibrant.errors import InputError
from calibrant.flows.planning.plan import make_plan
from calibrant.storage import artifacts, files, migration, store
from calibrant.storage.housekeeping import verify
from calibrant.storage.results import tables
from calibrant.storage.store import Store
from calibrant.suites.loading import load_suite

# These are computed again, as a corrected result, and 0.1 lacked some. The mistakes follow the certified method.
CERTIFIED = {"thresholds", "certificates", "decision_counts", "mistakes"}


@pytest.fixture
def unpack(tmp_path):
    def unpack(name):
        with zipfile.ZipFile(ROOT / "tests/formats" / f"{name}.zip") as archive:
            archive.extractall(tmp_path / name)
        return tmp_path / name, json.loads((tmp_path / name / "expected.json").read_text())

    return unpack


def assert_answers(export, expected, texts, **given):
    answers = calibrant.load(export).predict(texts, **given)
    assert [[each.label, each.decision] for each in answers] == expected["decisions"]
    assert [each.confidence for each in answers] == pytest.approx(expected["confidences"], abs=1e-4)
    return answers


@pytest.mark.parametrize("name", ["store-1-export-1", "two-runs", "export-2"])
def test_an_export_gives_the_same_answers(name, unpack):
    root, expected = unpack(name)
    assert_answers(root / "export", expected, expected["texts"])


def test_exports_of_0_2_give_the_same_answers_and_a_bound_on_a_samples_texts_is_withdrawn(unpack):
    root, expected = unpack("release-0.2")
    for name in ("onnx-export", "torch-export"):
        assert assert_answers(root / name, expected["answers"][name], expected["texts"])[0].certified
    given = {key: expected[key] for key in ("texts", "predicted", "scores")}
    with pytest.warns(UserWarning, match="export it again"):
        assert not assert_answers(root / "vendor-export", expected["answers"]["vendor-export"], **given)[0].certified


@pytest.mark.parametrize("name", ["store-1-export-1", "release-0.2"])
@pytest.mark.slow
def test_a_store_opens_whole(name, unpack, cli):
    root, expected = unpack(name)
    assert json.loads(cli("sql", FIGURES, "--store", root / "store", "--format", "json")[0]) == expected["figures"]
    for view, (rows, columns) in expected["views"].items():
        found = sql(root / "store", f"""SELECT "{'", "'.join(columns)}" FROM {view}""")
        assert len(found) == rows or (view in CERTIFIED and found), view
    with duckdb.connect(root / "store/results.duckdb", read_only=True) as shell:
        assert shell.sql("SELECT count(*) FROM thresholds WHERE n_certifying > 0").fetchall() != [(0,)]
    assert verify(Store(root / "store")) == [] and sql(root / "store", "FROM choices WHERE chosen")
    cli("report", "--store", root / "store")
    for row in sql(root / "store", "FROM thresholds WHERE method = 'dac_plus'"):
        # The vendor's reference encoder lay outside the store, so its export cannot be written here.
        if row["on_traffic"]:
            (again,) = calibrant.thresholds(row["suite"], store=root / "store").to_dict("records")
        else:
            again = calibrant.export(row["suite"], root / row["suite"], store=root / "store").certificate.to_json()
        assert again == pytest.approx({key: row[key] for key in again})
    if name == "release-0.2":
        assert sql(root / "store", "SELECT DISTINCT n_certifying FROM thresholds WHERE on_traffic") == [
            {"n_certifying": 502}
        ]
        assert (
            sql(root / "store", f"""SELECT "{'", "'.join(expected["windows"][0])}" FROM monitor_windows ORDER BY ALL""")
            == expected["windows"]
        )
    else:
        again = calibrant.load(root / row["suite"]).predict(expected["texts"])
        assert [each.confidence for each in again] == pytest.approx(expected["confidences"], abs=1e-4)


@pytest.mark.parametrize(
    ("name", "suite"), [("two-runs", "suite"), ("release-0.2", "tickets"), ("release-0.2", "vendor")]
)
def test_a_stored_suite_trains_and_embeds_nothing_again(name, suite, unpack):
    root, _ = unpack(name)
    plan = make_plan(load_suite(str(root / f"{suite}.yaml")), None, "cpu", "float32")
    missing = plan.missing(Store(root / "store").open().artifacts)
    assert {step.stage for step in missing if "damaged_words" not in step.name} == {"calibrate"}
    assert {"embed", "index"} < {step.stage for step in plan.steps}


@pytest.mark.slow
def test_a_store_of_two_runs_has_one_current_row_and_its_change(unpack):
    root, expected = unpack("two-runs")
    stored = "SELECT run_id, method, ood_size, eval_set, metric, value, low, high FROM history ORDER BY ALL"
    assert sql(root / "store", stored) == expected["history"]
    for view in ("thresholds", "results", "cells", "predictions", "changes"):
        assert len(sql(root / "store", f"SELECT DISTINCT run_id FROM {view}")) == 1, view
    changes = sql(root / "store", "FROM changes")
    assert all(row["change"] is not None for row in changes) and "dac_plus" in {row["method"] for row in changes}
    assert calibrant.thresholds("tickets", store=root / "store", method="best")["certified"][0]
    calibrant.check("tickets~1", "tickets", store=root / "store")


@pytest.mark.slow
def test_a_migration_that_is_killed_again_and_again_ends_as_one_that_was_not(unpack, monkeypatch, tmp_path):
    root, _ = unpack("two-runs")
    views = [f"FROM {view} ORDER BY ALL" for view in ("cells", "thresholds", "certificates", "history")]
    undisturbed = shutil.copytree(root / "store", tmp_path / "undisturbed")
    expected, kills = [sql(undisturbed, view) for view in views], 0

    def write_or_die(path, content):
        if next(writes_left, None) is None:
            raise KeyboardInterrupt
        files.write_whole(path, content)

    for module in (artifacts, migration, store, tables):
        monkeypatch.setattr(module, "write_whole", write_or_die)
    while json.loads((root / "store/store.json").read_text())["format"] < store.FORMAT:
        writes_left = iter(range(25 if kills < 5 else 5))
        try:
            Store(root / "store").open()
        except KeyboardInterrupt:
            kills += 1
    assert kills > 5 and [sql(root / "store", view) for view in views] == expected


@pytest.mark.slow
def test_a_store_that_is_read_only_opens_and_is_left_as_it_was(unpack, monkeypatch):
    root, expected = unpack("release-0.2")
    before = {path: path.read_bytes() for path in (root / "store").rglob("*") if path.is_file()}
    # File modes mean nothing to root, who runs some test machines.
    monkeypatch.setattr(store.os, "access", lambda path, mode: not str(path).startswith(str(root)))
    assert len(calibrant.sql(FIGURES, store=root / "store")) == len(expected["figures"])
    assert calibrant.thresholds("vendor", store=root / "store")["n_certifying"][0] == 502
    assert {path: path.read_bytes() for path in (root / "store").rglob("*") if path.is_file()} == before


@pytest.mark.slow
def test_a_fit_on_another_datasets_rows_is_never_made_again_on_the_datasets_own(unpack):
    root, _ = unpack("two-runs")
    for path in root.glob("store/results/cells/2*"):
        cells = pq.read_table(path)
        rows = [row | {"ood_source": row["ood_source"] and "sst2"} for row in cells.to_pylist()]
        pq.write_table(cells.from_pylist(rows, cells.schema), path)
    with pytest.raises(InputError, match="kept no rows of sst2"):
        calibrant.export("tickets", root / "bot", oos_rate=0.4, store=root / "store")


def test_a_rule_that_this_release_cannot_apply_is_refused(unpack):
    root, _ = unpack("export-2")
    entry = json.loads((root / "export/calibrant.json").read_text())
    entry["thresholds"]["accept_at_by_intent"] = {"refund": 0.99}
    (root / "export/calibrant.json").write_text(json.dumps(entry))
    with pytest.raises(InputError, match="cannot apply, 'accept_at_by_intent'"):
        calibrant.load(root / "export")
