"""What programs, queries and stores written against a941a42 rely on. Nothing in `released/` ever changes."""

import inspect
import json
import pkgutil
import zipfile

import pytest
from helpers import ROOT, sql

import calibrant
from calibrant.cli.arguments import build_parser
from calibrant.flows.planning.plan import make_plan
from calibrant.storage.store import Store
from calibrant.storage.tables import create_tables
from calibrant.suites import schema
from calibrant.suites.loading import load_suite

SURFACE = json.loads((ROOT / "tests/released/surface.json").read_text())
CORRECTED_DEFAULTS = {("calibrant.calibrators:Dac", "max_ece_increase")}


def test_functions_and_classes_take_what_they_took():
    for name, released in SURFACE["python"].items():
        now = list(inspect.signature(pkgutil.resolve_name(name)).parameters.values())
        for position, (argument, kind, default) in enumerate(released):
            found = next(p for p in now if p.name == argument) if kind == "KEYWORD_ONLY" else now[position]
            assert (found.name, found.kind.name) == (argument, kind), name
            if default is not None and (name, argument) not in CORRECTED_DEFAULTS:
                assert repr(found.default) == default, name
        assert {p.name for p in now if p.default is p.empty} <= {argument for argument, *_ in released}, name


def test_commands_keep_their_flags(capsys):
    for command, flags in SURFACE["flags"].items():
        with pytest.raises(SystemExit):
            build_parser().parse_args([*command.split(), "--help"])
        assert set(flags) <= set(capsys.readouterr().out.replace(",", " ").split()), command


def test_suites_keep_their_keys():
    for section, keys in SURFACE["suite_keys"].items():
        assert set(keys) <= getattr(schema, section).model_fields.keys()


def test_views_keep_their_columns(tmp_path):
    create_tables(Store(tmp_path).create())
    found = sql(tmp_path, "SELECT table_name, column_name FROM duckdb_columns() WHERE schema_name = 'main'")
    released = {(view, column) for view, columns in SURFACE["views"].items() for column in columns}
    assert released <= {(row["table_name"], row["column_name"]) for row in found}


@pytest.fixture
def released(tmp_path):
    with zipfile.ZipFile(ROOT / "tests/released/two-runs.zip") as kept:
        kept.extractall(tmp_path)
    return tmp_path


def test_a_stored_suite_keeps_the_keys_of_its_texts_checkpoints_outputs_and_indexes(released):
    plan = make_plan(load_suite(str(released / "suite.yaml")), None, "cpu", "float32")
    assert {step.stage for step in plan.missing(Store(released / "store").artifacts)} == {"calibrate"}
    assert {"finetune", "embed", "index"} < {step.stage for step in plan.steps}


def test_the_released_store_opens_whole_with_one_current_row_and_its_change(released):
    expected = json.loads((released / "expected.json").read_text())
    stored = "SELECT run_id, method, ood_size, eval_set, metric, value, low, high FROM history ORDER BY ALL"
    assert sql(released / "store", stored) == expected["history"]
    # Its second run had more rows, and so a larger OOD sample.
    assert len({row["ood_size"] for row in expected["history"]} - {None}) == 2
    for view in ("thresholds", "results", "cells", "predictions", "changes"):
        assert len(sql(released / "store", f"SELECT DISTINCT run_id FROM {view}")) == 1, view
    changes = sql(released / "store", "FROM changes")
    assert all(row["change"] is not None for row in changes) and "dac_plus" in {row["method"] for row in changes}
    (viewed,) = sql(released / "store", "FROM thresholds WHERE method = 'dac_plus'")
    assert calibrant.thresholds("tickets", store=released / "store")["accept_at"][0] == viewed["accept_at"]
    assert calibrant.thresholds("tickets", store=released / "store", method="best")["certified"][0]


def test_the_released_export_of_dac_keeps_its_answers(released):
    expected = json.loads((released / "expected.json").read_text())
    answers = calibrant.load(released / "export").predict(expected["texts"])
    assert [[each.label, each.decision] for each in answers] == expected["decisions"]
    assert [each.confidence for each in answers] == pytest.approx(expected["confidences"], abs=1e-4)
