"""The report in real Chromium, with the network off."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import HOSTILE, sql
from pages import OUT_OF_SIGHT, PHONE, choose, rows_of, settled

from calibrant.storage.results.database import connect, query
from calibrant.storage.store import Store

pytestmark = pytest.mark.slow


def test_it_opens_with_the_answers_and_shows_the_stored_figures(opened, busy_report, busy_store):
    with opened(busy_report) as page:
        assert page.input_value("#filters [name=suite]") == HOSTILE
        for block in ("overview", "leaderboard", "mistakes", "two-runs", "problems"):
            assert HOSTILE in page.inner_text(f"#{block}"), block
        assert "No. Nothing has changed." in page.inner_text("#baseline") and "1 step(s)" in page.inner_text("#next")
        assert all(name in page.text_content("#shifts svg") for name in ("voice-2", "keyboard-3", "traffic"))
        assert "the shift voice-2" in page.inner_text("#verdict") and "Brier, voice-2 ↓" in rows_of(page, "overview")[0]
        assert page.locator("#history svg, #sweep-distance svg").count() == 2

        choose(page, "suite", "tiny")
        (certificate,) = sql(busy_store, "FROM certificates WHERE suite = 'tiny'")
        assert f"Use {certificate['series']}." in page.inner_text("#choice")
        assert f"{certificate['test_accepted']:.1%}, with at most 45.0% errors" in page.inner_text("#thousand")
        assert page.locator("#history").count() == 0
        answered = sql(busy_store, "FROM intent_decisions WHERE suite = 'tiny' AND series = ?", certificate["series"])
        assert {row["Answered"]: row["Wrong"] for row in rows_of(page, "intents")} == {
            row["intent"]: f"{row['n_wrong']} ({row['n_wrong'] / row['n']:.1%})" for row in answered
        }
        for shift, metric, heading in (("keyboard-3", "ece", "ECE ↓"), ("out_of_scope", "auroc", "AUROC ↑")):
            choose(page, "eval_set", shift)
            stored = sql(busy_store, "FROM results WHERE suite = 'tiny' AND eval_set = ? AND metric = ?", shift, metric)
            assert {row["Method"]: row[heading].split()[0] for row in rows_of(page, "leaderboard")} == {
                row["series"]: f"{row['value'] * 100:.1f}" for row in stored
            }


def test_blocks_stay_in_place_and_the_address_keeps_the_filters(opened, busy_report):
    with opened(busy_report, "#suite=tiny&section=mistakes") as page:
        page.evaluate("document.getElementById('mistakes').scrollIntoView()")
        place = "[Math.round(mistakes.getBoundingClientRect().top), document.querySelectorAll('article, nav a').length]"
        before = page.evaluate(place)
        for shift in ("noise_mean", "out_of_scope", "traffic"):
            choose(page, "eval_set", shift)
            assert page.evaluate(place) == pytest.approx(before, abs=1) and page.is_visible("#mistakes")
            assert ("needs one set of rows" in page.inner_text("#risk-coverage")) == (shift != "traffic")
        assert page.locator("#risk-coverage svg").count() == 1
        page.reload()
        assert [settled(page).input_value(f"[name={name}]") for name in ("suite", "eval_set")] == ["tiny", "traffic"]


def test_each_blocks_command_gives_its_rows(opened, busy_report, busy_store):
    with opened(busy_report, "#eval_set=traffic") as page, connect(Store(busy_store)) as connection:
        commands = {}
        for title in ("Runs", "Monitoring"):
            page.get_by_role("link", name=title, exact=True).click()
            for article in settled(page).locator("article:visible").all():
                name = article.get_attribute("id")
                commands[name] = article.locator("details pre").text_content()
                found = query(connection, "\n".join(commands[name].splitlines()[1:-1]))
                assert bool(found) != bool(article.locator(".empty:visible").count()), name
                if "table" in article.get_attribute("class"):
                    assert len(found) == len(rows_of(page, name)), name
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    pasted = commands["leaderboard"].replace(" <<", " --format json <<", 1)
    printed = subprocess.run(["sh"], input=pasted, text=True, capture_output=True, check=True, env=os.environ | path)
    assert {row["series"] for row in json.loads(printed.stdout)} == {"uncalibrated", HOSTILE, "dac", "dac_plus"}


@pytest.mark.parametrize("suite", ["tiny", "bot"])
def test_the_explorer_agrees_with_each_certificate_and_promises_nothing_else(opened, busy_report, busy_store, suite):
    certified = sql(busy_store, "FROM certificates WHERE suite = ? AND certified ORDER BY max_error DESC", suite)
    with opened(busy_report, f"#suite={suite}") as page:
        for row in {row["accept_at"]: row for row in certified}.values():
            page.get_by_role("button", name=f"Certified at {100 * row['max_error']:g}%").click()
            shares = [float(line["Share %"]) for line in rows_of(page, "explorer")]
            expected = [100 * row[f"test_{name}"] for name in ("accepted", "clarified", "rejected")]
            assert shares == pytest.approx(expected, abs=0.051)
            assert f"Errors among the accepted: {row['test_error']:.1%}" in page.inner_text("#explorer")
        for slider in ("accept_at", "oos_rate"):
            page.press(f"[name={slider}]", "ArrowRight")
            assert page.locator("#explorer .uncertified").count() == 1
            page.press(f"[name={slider}]", "ArrowLeft")
            assert page.locator("#explorer .certified").count() == 1
        page.press("[name=oos_rate]", "Home")
        assert {line["Out of scope %"] for line in rows_of(page, "explorer")} <= {"0.0", "–"}


def test_on_a_phone_everything_is_in_reach(opened, busy_report):
    with opened(busy_report, **PHONE) as page:
        assert page.evaluate(OUT_OF_SIGHT) == []
        for size in ({"width": 800, "height": 390}, PHONE["viewport"]):
            page.set_viewport_size(size)
            page.wait_for_function("width => innerWidth === width", arg=size["width"])
            page.evaluate("new Promise(requestAnimationFrame)")
            assert settled(page).evaluate(OUT_OF_SIGHT) == []
        page.tap("#roc .plot")
        assert "In-scope rows kept" in page.inner_text("#roc .readout")
        assert 0 <= page.locator("[name=eval_set]").bounding_box()["y"] < 100
        page.get_by_role("link", name="Monitoring").click()
        assert settled(page).evaluate(OUT_OF_SIGHT) == []


def test_every_chart_answers_the_mouse_and_the_keyboard(opened, busy_report):
    with opened(busy_report) as page:
        charts = page.locator(".plot:visible").all()
        assert len(charts) == 10
        for chart in charts:
            chart.hover(position={"x": 5, "y": 5})
            assert "%" in chart.locator(".readout").inner_text()
            chart.press("ArrowLeft")
            first = chart.locator(".readout").inner_text()
            chart.press("PageDown")
            assert chart.locator(".readout").inner_text() != first


def test_the_monitoring_page(opened, busy_report, busy_store):
    windows = sql(busy_store, "FROM monitor_windows ORDER BY starts_at DESC")
    with opened(busy_report, "#page=Monitoring") as page:
        assert "Alarm: 2026-W13" in page.inner_text("#status") and "cruise" in rows_of(page, "groups")[0]["Examples"]
        assert [
            (row["Window"], row["Status"].lower(), row["Accuracy %"].split()[0]) for row in rows_of(page, "windows")
        ] == [(row["window"], row["status"], f"{100 * row['accuracy']:.1f}") for row in windows]
        shown = page.locator("#estimates .role-mark > *").evaluate_all(
            "marks => marks.map(m => m.__data__.tooltip ?? {})"
        )
        assert {each["Bound"] for each in shown if "Bound" in each} == {"30.0%"}
        assert sum(each.get("status") == "alarm" for each in shown) == 2 * 4
        choose(page, "period", "2026-W10")
        assert "OK: 2026-W10" in page.inner_text("#status")
        page.get_by_role("link", name="Runs", exact=True).click()
        page.wait_for_selector("#choice")
        page.go_back()
        assert "OK: 2026-W10" in page.inner_text("#status")


def test_section_links_scroll_inside_a_frame_like_mlflows(chromium, busy_report):
    with chromium.new_page(offline=True) as page:
        page.set_content("<iframe sandbox='allow-scripts' width=1000 height=600></iframe>")
        show = (
            "html => document.querySelector('iframe').src = URL.createObjectURL(new Blob([html], {type: 'text/html'}))"
        )
        page.evaluate(show, busy_report.read_text())
        frame = page.frame_locator("iframe")
        frame.locator("main[aria-busy=false]").wait_for(timeout=120_000)
        frame.get_by_role("link", name="Mistakes").click()
        assert 0 <= frame.locator("#section-mistakes").evaluate("node => node.getBoundingClientRect().top") < 100
