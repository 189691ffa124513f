"""A table of answers takes memory and space by its rows, however many classes it has."""

import tracemalloc

import numpy as np
import pytest
from helpers import record_run, write_csv

import calibrant
from calibrant.arrays import unit_length
from calibrant.calibration.calibrate import calibrate
from calibrant.calibration.spec import Spec
from calibrant.calibrators import _dac_plus_reference, _maths
from calibrant.classes import Classes
from calibrant.outputs.columns import answers_as_columns
from calibrant.outputs.source import OutputSource, Role, RowSet, Sampling
from calibrant.signals import REFERENCE


def source_of(rows, used, classes, spelt_out=False):
    """Answers that use only some of the classes. A fifth of the rows are out of scope."""
    generator = np.random.default_rng(0)
    topics, scores = generator.integers(used, size=rows), generator.beta(4, 1, rows)
    labels = np.where(topics < used / 5, -1, topics)
    predicted = np.where(generator.random(rows) < scores, labels, generator.integers(used, size=rows))
    columns = answers_as_columns(predicted, scores, None, classes)
    columns |= {"logits": np.eye(classes + 1)[predicted]} if spelt_out else {}
    columns[REFERENCE] = generator.normal(size=(used, 16))[topics] + generator.normal(size=(rows, 16))

    def part(name, role, own):
        read = lambda column: np.flatnonzero(own).astype(str) if column == "texts" else columns[column][own]  # noqa: E731
        return RowSet(name, role, labels[own], read)

    sets = [part("calibration", Role.FIT, labels >= 0), part("own_source", Role.FIT, labels < 0)]
    sets += [part("test", Role.EVALUATE, labels >= 0), part("out_of_scope", Role.EVALUATE, labels < 0)]
    names = Classes(tuple(map(str, range(classes + 1))), tuple(range(classes)), (classes,))
    return OutputSource(names, sets, frozenset({*columns, "texts", "chance"}), frozenset(), Sampling(is_traffic=True))


@pytest.mark.parametrize("method", ["platt", "dac_plus"])
def test_the_figures_are_those_of_a_value_for_every_class(method, monkeypatch):
    spec = Spec(method, accept_at=0.9)
    whole = calibrate(source_of(500, 30, 30, spelt_out=True), spec)
    scored, certificate = whole.scored["test"], whole.certificate
    monkeypatch.setattr(_dac_plus_reference, "_MOST_WEIGHTS", 0)
    lean = calibrate(source_of(500, 30, 30), spec)
    assert lean.scored["test"].confidence == pytest.approx(scored.confidence, abs=1e-6)
    assert certificate.options_rate and lean.certificate.to_json() == pytest.approx(certificate.to_json(), abs=1e-6)

    # The rate of its options, from every class's chance.
    rows, judged = whole.partition.sample(whole.partition.certifying, whole.signals), whole.certifier.certifying
    asked = rows.where(judged.inside & certificate.gets_options(judged.evidence))
    menus = map(certificate.options, whole.method.label_chances(asked.logits, asked.distances))
    assert certificate.options_rate == np.mean([label in menu for label, menu in zip(asked.labels, menus, strict=True)])


def test_no_step_holds_a_value_for_every_row_and_class():
    rows, classes = 400, 100_000
    source = source_of(rows, 30, classes)
    tracemalloc.start()
    try:
        calibration = calibrate(source, Spec(accept_at=0.9))
        assert calibration.certificate.options_rate and len(calibration.scored["test"])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * rows * classes / 4


def test_the_ridge_is_inverted_in_blocks_as_it_is_whole(monkeypatch):
    vectors = unit_length(np.random.default_rng(0).normal(size=(50, 4)))
    monkeypatch.setattr(_maths, "_BLOCK", 16)
    whole = np.linalg.inv(np.exp(2 * (vectors @ vectors.T - 1)) + 0.3 * np.eye(50))
    np.testing.assert_allclose(_maths.ridge_inverse(vectors), whole, atol=1e-12)


@pytest.mark.slow
def test_a_store_takes_space_by_the_rows_and_its_export_answers(tmp_path):
    rows = [(f"text {n}", f"c{n // 2}", f"c{n // 2 + (n % 5 == 0)}", 0.9 - 0.3 * (n % 5 == 0)) for n in range(1000)]
    table = write_csv(tmp_path / "answers.csv", rows, ("text", "label", "predicted", "score"))
    content = {"name": "s", "datasets": [{"name": "bot"}], "models": [{"predictions": table}], "methods": ["platt"]}
    record_run(content | {"reference_encoder": None, "resamples": 20}, store := tmp_path / "store")
    assert 0 < sum(path.stat().st_size for path in (store / "artifacts/outputs").rglob("*.*")) < 50 * len(rows)
    calibrant.export("s", tmp_path / "bot", method="platt", store=store)
    sure, unsure = calibrant.load(tmp_path / "bot").predict(["a", "b"], predicted=["c7", "c499"], scores=[0.9, 0.6])
    assert (sure.label, unsure.label) == ("c7", "c499") and sure.confidence > 0.9 > unsure.confidence
