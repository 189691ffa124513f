"""Slices in the report, in real Chromium."""

import pytest
from helpers import HOSTILE, outputs_suite, record_run, sql
from pages import OUT_OF_SIGHT, PHONE, choose, page_of, rows_of
from sliced import sliced_rows, sliced_suite

from calibrant.dashboards.blocks import with_ends

pytestmark = pytest.mark.slow
BAD = f"channel = {HOSTILE}"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slice-pages")
    record_run(outputs_suite(folder), folder / "store")
    record_run(sliced_suite(folder, sliced_rows(phone=HOSTILE), max_error=None), folder / "store")
    return folder / "store"


def test_a_bad_slice_is_named_at_the_top_and_is_a_filter(opened, store, tmp_path):
    found = sql(store, "FROM slices WHERE slice = ? ORDER BY max_error", HOSTILE)
    (featured,) = (row for row in found if row["featured"])
    with opened(page_of(store, tmp_path / "report.html"), "#suite=bot", **PHONE) as page:
        verdict = page.locator("#everyone")
        assert f"{BAD} is clearly past the bound" in verdict.inner_text() and verdict.bounding_box()["y"] < 800
        first, *others = rows_of(page, "slices")
        assert (first["Slice"], first["Past the bound"]) == (BAD, "clearly")
        assert first["Wrong among the accepted %"] == with_ends("accepted_error")(featured)
        assert first["Accuracy %"] == with_ends("accuracy")(featured)
        assert [(row["Slice"], row["Past the bound"] == "clearly") for row in others] == [
            ("channel = web", False),
            ("channel = app", False),
        ]

        choose(page, "slice", BAD)
        assert [row["Accepted %"] for row in rows_of(page, "slice-bounds")] == list(map(with_ends("accepted"), found))
        texts = {row[0] for row in sliced_rows() if row[4] == "phone" and row[1] != row[2]}
        assert len(mistakes := rows_of(page, "slice-mistakes")) == 8 and {row["Text"] for row in mistakes} <= texts
        assert "certified" not in page.inner_text("#section-slices").lower()
        assert "not for the chosen slice" in page.inner_text("#thousand .slice")
        assert not page.evaluate(OUT_OF_SIGHT)

        choose(page, "suite", "own")
        assert not page.locator("#filters [name=slice]").count() and not page.inner_text("#thousand .slice")


def test_a_report_without_texts_has_no_slices_value(store, tmp_path):
    content = page_of(store, tmp_path / "report.html", with_texts=False).read_text()
    assert "channel = value 3 is clearly past" in content and "hacked" not in content and "= web" not in content
