"""The views, the report, the commands, the export and the Python API agree about a run."""

import json
import os
import subprocess
import sys

import pytest
from helpers import finish, record_run, sql, start, tiny_suite

import calibrant
from calibrant.calibrators import Dac
from calibrant.certificate import Certificate
from calibrant.dashboards.report import build_report
from calibrant.data import DATASETS, Reader
from calibrant.errors import InputError
from calibrant.storage.artifacts import Ref
from calibrant.storage.store import Store


def report_text(store):
    blocks = build_report(Store(store)).blocks()
    return " ".join(row["text"] for block in blocks if block.kind == "words" for row in block.rows)


def test_one_method_one_set_of_figures_and_one_certificate(cli, finished, tmp_path):
    store, flags = finished.store, ("--store", finished.store, "--format", "json")
    (chosen,) = calibrant.sql("choice", store=store)["series"]
    (viewed,) = sql(store, "FROM thresholds WHERE series = ?", chosen)
    certificate = Certificate.from_json(viewed)
    assert certificate.certified

    compared = json.loads(cli("compare", "tiny", *flags)[0])
    assert {row["series"] for row in compared if row["chosen"]} == {chosen}
    keys = "method", "distance", "ood_source", "ood_size", "eval_set", "metric"
    found = {tuple(row[key] for key in keys): row for row in compared}
    for stored in finished.figures:
        again = found[tuple(stored[key] for key in keys)]
        assert [again[key] for key in ("value", "low", "high")] == pytest.approx(
            [stored[k] for k in ("value", "low", "high")]
        )

    report = report_text(store)
    assert report.startswith(f"Use {chosen}.") and f"{certificate.accept_at:.6f}" in report
    for asked in ((), ("--oos-rate", 0.22, "--max-error", 0.45)):
        (row,) = json.loads(cli("thresholds", "tiny", "--method", "best", *asked, *flags)[0])
        assert (row["method"], Certificate.from_json(row)) == (chosen, certificate)
    assert calibrant.thresholds("tiny", method="best", store=store)["accept_at"][0] == certificate.accept_at
    written = calibrant.export("tiny", tmp_path / "bot", method="best", store=store)
    assert (written.method, calibrant.load(written.folder).manifest.thresholds) == (chosen, certificate)


def test_what_is_computed_again_is_what_was_stored(finished, store_copy):
    stored = calibrant.thresholds("tiny", store=store_copy)
    for ref in (artifacts := Store(store_copy).artifacts):
        if ref.kind in ("cell", "distances", "index"):
            artifacts.remove(ref)
    assert calibrant.thresholds("tiny", store=store_copy).equals(stored)


def test_stating_the_bound_later_gives_the_same_certificate_and_choice(finished, store_copy):
    record_run({key: value for key, value in finished.content.items() if key != "max_error"}, store_copy)
    before, after = (
        calibrant.thresholds(run, max_error=0.45, method="best", store=store_copy) for run in ("tiny~1", "tiny")
    )
    assert (after["method"][0], after["accept_at"][0]) == (
        before["method"][0],
        pytest.approx(before["accept_at"][0], abs=1e-4),
    )


@pytest.mark.slow
def test_export_applies_its_flags_and_finds_a_cell_by_name_or_label(finished, store_copy, tmp_path):
    methods = [{"name": "dac", "phi": 0.5, "label": "mine"}]
    record_run(finished.content | {"methods": methods}, store_copy)

    def export(name, **options):
        return calibrant.load(
            calibrant.export("tiny", tmp_path / name, store=store_copy, no_model=True, **options).folder
        )

    def fitted(name, method):
        export(name, method=method)
        return Dac.load(tmp_path / name / "calibrator.npz").phi_

    assert [fitted(f"{at}", method) for at, method in enumerate(("dac", "mine", "dac(phi=0.25)"))] == [0.5, 0.5, 0.25]
    usual, strict = (
        export(name, **flags).manifest.thresholds
        for name, flags in (("a", {}), ("b", {"confidence": 0.999, "max_reject": 0.2}))
    )
    assert (strict.confidence, strict.max_reject) == (0.999, 0.2) and strict.reject_below > usual.reject_below
    with pytest.raises(InputError, match="did you mean 'grid_end'"):
        export("c", method="dac(grid_ends=2)")
    with pytest.raises(InputError, match="option of dac"):
        export("c", method="dac(0.1)")


@pytest.mark.slow
def test_a_dropped_seed_is_not_averaged_in_and_two_models_of_a_run_can_be_checked(cli, finished, store_copy):
    trained = Store(store_copy).artifacts.path(next(r for r in Store(store_copy).artifacts if r.kind == "checkpoint"))
    models = [
        {"id": str(trained), "name": "whole", "max_length": 32},
        {"id": str(trained), "name": "cut", "max_length": 8},
    ]
    content = finished.content | {"name": "two", "models": models, "methods": ["uncalibrated"]}
    record_run(content | {"seeds": [0, 1, 2]}, store_copy)
    run = record_run(content | {"seeds": [1]}, store_copy)
    where = "WHERE suite = 'two' AND metric = 'ece' AND noise_level = 3 ORDER BY model"
    expected = [row["value"] for row in sql(store_copy, f"FROM (FROM history WHERE run_id = ?) {where}", run)]
    assert [row["mean"] for row in sql(store_copy, f"FROM noise_curves {where}")] == expected
    arguments = "two", "two", "--model", "whole", "--model", "cut", "--method", "ts", "--store", store_copy
    _, err = cli("check", *arguments, expect=1)
    assert f"cut of run {run} against whole of run {run}, on" in err


@pytest.mark.slow
def test_a_models_own_out_of_scope_class_is_a_rejection(tiny_model, tmp_path):
    corpus = DATASETS.get("travel")(Reader(None))
    rows = [
        (text, corpus.label_names[label])
        for (text,), label in zip(corpus.train.examples, corpus.train.labels, strict=True)
    ]
    rows += [(f"zzz {text}", "other") for (text,) in corpus.out_of_scope_test.examples]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"text": t, "label": label}) + "\n" for t, label in rows))
    dataset, store = {"name": "bot", "file": str(tmp_path / "rows.jsonl")}, tmp_path / "store"
    record_run(tiny_suite(tiny_model, datasets=[dataset], methods=["ts"], noise={}), store)
    trained = Store(store).artifacts.path(next(ref for ref in Store(store).artifacts if ref.kind == "checkpoint"))
    ready = {"datasets": [dataset | {"out_of_scope": "other"}], "models": [{"id": str(trained), "max_length": 32}]}
    record_run(tiny_suite(tiny_model, methods=["ts"], noise={}, **ready), store)
    written = calibrant.export("tiny", tmp_path / "bot", method="ts", accept_at=0.5, max_reject=0.2, store=store)
    (answer,) = calibrant.load(written.folder).predict([rows[-1][0]])
    assert (answer.label, answer.confidence, answer.decision) == ("other", 0, "reject")


def test_a_repeated_flag_is_not_dropped_in_silence(cli, finished):
    assert (
        "--format takes one value, so only the last is used: csv"
        in cli("sql", "latest", "--store", finished.store, "--format", "json", "--format", "csv")[1]
    )


@pytest.mark.slow
def test_the_exit_status_survives_a_closed_pipe_and_tells_of_a_full_disk(finished):
    reading, writing = os.pipe()
    os.close(reading)
    uncertified = "thresholds", "tiny", "--max-error", 0.001, "--format", "json", "--store", finished.store
    finish(start(*uncertified, stdout=writing, env={"PYTHONUNBUFFERED": "1"}), expect=1)
    if os.path.exists("/dev/full"):  # noqa: PTH110
        full = start("sql", "latest", "--store", finished.store, stdout=os.open("/dev/full", os.O_WRONLY))
        assert finish(full, expect=1)[1].startswith("calibrant: ")


def test_importing_calibrant_loads_no_library():
    code = "import sys, calibrant; calibrant.run, calibrant.check; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.slow
def test_a_run_embeds_only_what_its_methods_read_and_a_command_adds_the_rest(finished, store_copy):
    store = Store(store_copy)
    for ref in list(store.artifacts):
        if ref.kind in ("outputs", "distances", "index", "cell"):
            store.artifacts.remove(ref)
    record_run(finished.content | {"methods": ["ts"]}, store_copy)

    def lacking():
        sets = sql(store_copy, "FROM row_sets SEMI JOIN latest_runs USING (run_id)")
        return {row["row_set"] for row in sets if not store.artifacts.has(Ref("outputs", row["outputs"]))}

    assert lacking() == {"train", "calibration/random-2", "calibration/random-3"}
    late, at_once = (calibrant.thresholds("tiny", store=each)["accept_at"][0] for each in (store_copy, finished.store))
    assert late == pytest.approx(at_once, abs=1e-6) and not lacking()
