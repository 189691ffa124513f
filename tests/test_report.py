"""The report in real Chromium, with the network off."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import sql

from calibrant.dashboards.markup import latex_table, markdown_table
from calibrant.storage import runs, tables
from calibrant.storage.store import Store

HOSTILE = "</script><script>window.hacked=1</script><img src=x onerror='window.hacked=1'>/../{{data}}"


@pytest.fixture
def hostile_store(store_copy):
    """The run, and a second one in which the suite, a method and every text have a hostile name."""
    store = Store(store_copy)
    recorded = {
        name: sql(store_copy, f"FROM stored.{name}")
        for name in ("cells", "figures", "row_sets", "checkpoints", "thresholds")
    }
    for run_id in ("second", "third"):
        runs.record_start(store, run_id, HOSTILE, "{}", "cpu", "")
        for name, rows in recorded.items():
            renamed = [
                row | {"run_id": run_id} | ({"method": HOSTILE} if row.get("method") == "ts" else {}) for row in rows
            ]
            tables.append(store, name, run_id, renamed)
    for path in (store.results / "texts").glob("*.parquet"):
        table = pq.read_table(path)
        pq.write_table(table.set_column(2, "text", pa.array([f"secret {HOSTILE}"] * len(table), pa.string())), path)
    return store_copy


def choose(page, name, value):
    page.select_option(f"#filters [name={name}]", value)
    page.wait_for_selector("main[aria-busy=false]")


def test_in_a_browser(cli, hostile_store, browser, tmp_path):
    cli("report", "--store", hostile_store, "--out", tmp_path / "report.html")
    with browser(offline=True) as page:
        complaints, requests = [], []
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "report.html").as_uri())
        page.wait_for_selector("main[aria-busy=false]")

        assert page.input_value("#filters [name=suite]") == HOSTILE
        assert all(
            HOSTILE in page.inner_text(block) for block in ("#overview", "#leaderboard", "#mistakes", "#two-runs")
        )
        assert page.locator("#history svg").count() == 1

        choose(page, "suite", "tiny")
        assert page.locator("h2").all_inner_texts() == [
            "Verdict",
            "Leaderboard",
            "Reliability",
            "The paper's figures",
            "Behind the figures",
            "Mistakes",
            "How it was made",
        ]
        assert "1,000 messages" in page.inner_text("#thousand")
        for shift, metric, heading in (
            ("test", "ece", "ECE ↓"),
            ("keyboard-3", "ece", "ECE ↓"),
            ("out_of_scope", "auroc", "AUROC ↑"),
        ):
            choose(page, "eval_set", shift)
            column = page.locator("#leaderboard th").all_inner_texts().index(heading)
            lines = [row.locator("td").all_inner_texts() for row in page.locator("#leaderboard tbody tr").all()]
            stored = sql(
                hostile_store, "FROM results WHERE suite = 'tiny' AND eval_set = ? AND metric = ?", shift, metric
            )
            expected = {row["series"]: f"{row['value'] * 100:.1f}" for row in stored}
            assert {line[0]: line[column].split()[0] for line in lines} == expected

        choose(page, "eval_set", "keyboard-3")
        charts = page.locator("article:has(svg)").all()
        assert len(charts) == 6 and all(chart.locator(".role-axis-title").count() >= 2 for chart in charts)
        for statement in page.locator("pre").all_text_contents():
            assert sql(hostile_store, statement)
        page.set_viewport_size({"width": 380, "height": 700})
        choose(page, "eval_set", "test")
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
        assert page.evaluate("window.hacked") is None
        assert not complaints and len(requests) == 1


def test_no_texts(cli, hostile_store):
    for flags in ([], ["--no-texts"]):
        cli("report", "--store", hostile_store, *flags)
        assert ("secret \\u003c" in (hostile_store / "report.html").read_text()) == (not flags)


def test_figure_files_stay_in_their_folder(cli, hostile_store, tmp_path):
    cli("report", "--store", hostile_store, "--suite", HOSTILE, "--figures", tmp_path / "figures")
    files = list((tmp_path / "figures").iterdir())
    assert {path.suffix for path in files} == {".pdf", ".png", ".tex", ".md"}
    assert all(path.read_bytes()[:4] in (b"%PDF", b"\x89PNG") for path in files if path.suffix in (".pdf", ".png"))
    assert not any("<script>" in path.read_text() for path in files if path.suffix in (".tex", ".md"))


def test_tables_escape_users_text():
    lines = [["a_b", "50%"], ["x|y\nz", r"\input{x} & _i_"]]
    assert markdown_table(lines).splitlines()[2] == r"| x\|y z | \\input{x} \& \_i\_ |"
    assert latex_table(lines).splitlines()[4] == r"x\textbar{}y z & \textbackslash{}input\{x\} \& \_i\_ \\"


def test_an_empty_store(cli, tmp_path):
    Store(tmp_path).create()
    assert "has no results yet; run a suite" in cli("report", "--store", tmp_path, expect=2)
