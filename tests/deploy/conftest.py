import zipfile

import pytest
from helpers import ROOT, built_once, record_run
from travel import table_suite, vendor_rows

import calibrant


@pytest.fixture(scope="session")
def released_bot(tmp_path_factory):
    """An ONNX export that release 0.2 wrote. It opens without torch."""

    def build(folder):
        with zipfile.ZipFile(ROOT / "tests/formats/release-0.2.zip") as archive:
            archive.extractall(folder, [name for name in archive.namelist() if name.startswith("onnx-export/")])

    return built_once(tmp_path_factory, "released-bot", build)[0] / "onnx-export"


@pytest.fixture(scope="session")
def vendor_bot(tmp_path_factory):
    """An export of a vendor's answers, and the id of its run."""

    def build(folder):
        run = record_run(table_suite(folder, vendor_rows(), None) | {"methods": ["platt"]}, folder / "store")
        calibrant.export("bot", folder / "bot", store=folder / "store", method="platt", accept_at=0.7)
        return run

    folder, run = built_once(tmp_path_factory, "vendor-bot", build)
    return folder / "bot", run
