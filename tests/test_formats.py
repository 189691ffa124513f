"""What was stored by each released format. Add an archive for a new format, and never change an old one."""

import json
import zipfile

import pytest
from helpers import FIGURES, ROOT, sql

import calibrant
from calibrant.deploy import manifest
from calibrant.storage import store
from calibrant.suites.loading import load_suite

FORMATS = ROOT / "tests/formats"
ARCHIVES = sorted(FORMATS.glob("store-*.zip"))


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.stem)
def kept(request, tmp_path):
    with zipfile.ZipFile(request.param) as archive:
        archive.extractall(tmp_path)
    return tmp_path, json.loads((tmp_path / "expected.json").read_text())


def assert_answers(export, expected):
    answers = calibrant.load(export).predict(expected["texts"])
    assert [[each.label, each.decision] for each in answers] == expected["decisions"]
    assert [each.confidence for each in answers] == pytest.approx(expected["confidences"], abs=1e-4)


def test_the_current_formats_have_an_archive():
    assert any(FORMATS.glob(f"store-{store.FORMAT}-*.zip")) and any(FORMATS.glob(f"*export-{manifest.FORMAT}.zip"))


def test_an_onnx_export_gives_the_same_answers(tmp_path):
    with zipfile.ZipFile(FORMATS / "export-2.zip") as archive:
        archive.extractall(tmp_path)
    assert_answers(tmp_path / "export", json.loads((tmp_path / "expected.json").read_text()))


def test_the_store_opens_whole(kept, cli):
    root, expected = kept
    assert json.loads(cli("sql", FIGURES, "--store", root / "store", "--format", "json")[0]) == expected["figures"]
    for view, (rows, columns) in expected["views"].items():
        selected = ", ".join(f'"{column}"' for column in columns)
        assert len(sql(root / "store", f"SELECT {selected} FROM {view}")) == rows
    cli("report", "--store", root / "store")
    cli("export", "latest", "--store", root / "store", "--out", root / "again")
    assert_answers(root / "again", expected)


def test_the_export_gives_the_same_answers(kept):
    assert_answers(kept[0] / "export", kept[1])


def test_the_suite_file_loads(kept):
    assert [method.name for method in load_suite(str(kept[0] / "suite.yaml")).methods] == kept[1]["methods"]
