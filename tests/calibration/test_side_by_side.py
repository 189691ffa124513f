"""`thresholds` on a run with several models."""

import re
import shlex
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import built_once, record_run, saved_arrays

import calibrant
from calibrant.calibration.side_by_side import CertifiedModel, SideBySide

pytestmark = pytest.mark.slow
NOISES = {"fair": 1.5, "good": 1.0, "hopeless": 20}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    def build(folder):
        for name, noise in NOISES.items():
            np.savez(folder / f"{name}.npz", **saved_arrays(0, noise, ((50, 0), (900, 0), (400, 0))))
        models = [{"name": name, "outputs": str(folder / f"{name}.npz")} for name in NOISES]
        content = {"name": "three", "datasets": [{"name": "bot"}], "models": models, "methods": ["ts"]}
        record_run(content | {"oos_rate": 0, "resamples": 100}, folder / "store")

    return built_once(tmp_path_factory, "three-models", build)[0] / "store"


def test_models_that_accept_as_much_are_both_named(tmp_path):
    np.savez(tmp_path / "saved.npz", **saved_arrays(0, 1.0, ((50, 0), (900, 0), (400, 0))))
    models = [{"name": name, "outputs": str(tmp_path / "saved.npz")} for name in ("one", "other")]
    content = {"name": "twins", "datasets": [{"name": "bot"}], "models": models, "methods": ["ts"]}
    record_run(content | {"oos_rate": 0, "resamples": 100}, tmp_path / "store")
    frame = calibrant.thresholds("twins", method="ts", max_error=0.1, store=tmp_path / "store")
    assert any(note.startswith("Ship one or other: they are certified") for note in frame.attrs["notes"])


def test_a_rival_that_leads_at_some_errors_is_named():
    def model(name, *accepted):
        lines = [
            SimpleNamespace(certified=n > 0, max_error=error, n_accepted=n, n_certifying=100)
            for error, n in zip((0.05, 0.1, 0.2, 0.3, 0.4), accepted, strict=True)
        ]
        return CertifiedModel(name, None, None, None, lines)

    strict, loose = model("strict", 0, 20, 30, 40, 45), model("loose", 0, 10, 25, 40, 90)
    verdict = SideBySide([strict, loose], {}).verdict()
    assert verdict.startswith("Ship loose:") and verdict.endswith(". But strict accepts more at 10% or 20% errors.")
    assert "But" not in SideBySide([model("weak", 0, 10, 20, 30, 40), loose], {}).verdict()


def test_the_models_share_the_risk_and_the_best_is_named(store):
    frame = calibrant.thresholds("three", method="ts", max_error=0.1, store=store).set_index("classifier")
    assert frame["certified"].to_dict() == {"fair": True, "good": True, "hopeless": False}
    assert list(frame.index[frame["ship"]]) == ["good"] and (1 - frame["confidence"]).sum() == pytest.approx(0.05)
    notes = " ".join(frame.attrs["notes"])
    checked = calibrant.check("three", "three", method="ts", max_error=0.1, model=("fair", "good"), store=store)
    assert "Ship good:" in notes
    assert re.match(r"good of run (\S+) against fair of run \1, on", checked.attrs["notes"][0])
    for row in checked.itertuples():
        assert f"is {row.new:.1%} against {row.old:.1%} (clearly better)" in notes
    assert "classifier" not in calibrant.thresholds("three", method="ts", max_error=0.1, model="good", store=store)


def test_each_command_ships_what_the_table_shows(cli, store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    out, err = cli("thresholds", "three", "--method", "ts", "--store", store)
    assert "hopeless: No threshold is certified" in err
    cli(*shlex.split(next(line for line in out.splitlines() if "calibrant export" in line))[1:])
    shipped = calibrant.load("bot").manifest.thresholds
    shown = next(line.split() for line in out.splitlines() if line.startswith("good"))
    assert shipped.certified and next(cell for cell in shown[1:] if cell != "-") == f"{100 * shipped.test_accepted:.1f}"


def test_nothing_is_shipped_if_nothing_is_certified(cli, store):
    out, err = cli("thresholds", "three", "--method", "ts", "--max-error", 0.0001, "--store", store, expect=1)
    assert not out and "there is none to ship" in err
