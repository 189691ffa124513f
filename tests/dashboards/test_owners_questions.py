"""Which classifier to ship, which intents to automate, and what is live, in real Chromium."""

import json
import shlex
import shutil
from random import Random
from unittest.mock import patch

import pandas
import pytest
from helpers import HOSTILE, ROOT, built_once, record_run, sql, vendor_suite, write_csv
from pages import OUT_OF_SIGHT, PHONE, choose, page_of, rows_of

import calibrant
from calibrant.dashboards.figures import write_figures
from calibrant.dashboards.report import build_report
from calibrant.flows.monitor_pass import MonitorOptions, run_pass
from calibrant.monitoring.logs import LogFormat
from calibrant.monitoring.windows import MonitoredExport
from calibrant.storage.results import monitor_results, side_by_side
from calibrant.storage.results.tables import append
from calibrant.storage.store import Store

pytestmark = pytest.mark.slow
# How often each intent is answered, and what its confident errors really are.
ANSWERED = {"balance": 60, "hours": 20, "refund": 6, "cancel": 6, HOSTILE: 1, "shy": 4}
MISTAKEN = {"refund": "cancel", "cancel": "other"}


def answers(noise):
    """Every vendor has the same messages. `noise` is the share of them that it gets wrong, with a low score."""
    messages, own, rows = Random(0), Random(noise), []
    for number in range(2000):
        (said,) = messages.choices(list(ANSWERED), list(ANSWERED.values()))
        label, score = MISTAKEN[said] if said in MISTAKEN and messages.random() < 0.3 else said, own.uniform(0.7, 1)
        if said == "shy" or own.random() < noise:
            said, score = said if said == "shy" else own.choice(["balance", "hours"]), own.uniform(0.1, 0.3)
            label = messages.choice(["shy", "other"]) if said == "shy" else label
        rows.append((f"message {number}", label, said, round(score, 3)))
    return rows


def vendors(folder, **settings):
    noises = {"steady": 0.1, "erratic": 0.45}
    models = [
        {"name": name, "predictions": write_csv(folder / f"{name}.csv", answers(noise))}
        for name, noise in noises.items()
    ]
    content = {"name": "shop", "datasets": [{"name": "bot", "out_of_scope": "other"}], "models": models}
    return content | {"reference_encoder": None, "methods": ["platt"], "resamples": 50} | settings


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """The suite `shop` states an error, and `open` states none."""

    def build(folder):
        record_run(vendors(folder, name="open"), folder / "store")
        record_run(vendors(folder, max_error=0.1), folder / "store")
        page_of(folder / "store", folder / "report.html")

    return built_once(tmp_path_factory, "shop", build)[0]


@pytest.mark.parametrize("suite", ["shop", "open"])
def test_the_first_screen_says_what_thresholds_says_and_its_command_ships_that(opened, shop, suite, cli, tmp_path):
    asked = calibrant.thresholds(suite, method="best", store=shop / "store")
    verdict, against = asked.attrs["notes"][-2:]
    with opened(shop / "report.html", f"#suite={suite}", viewport={"width": 1280, "height": 800}) as page:
        assert page.inner_text("#ship .headline") == verdict and verdict.startswith("Ship steady")
        assert against in page.inner_text("#classifiers") and page.input_value("#filters [name=model]") == "steady"
        assert page.locator("#accepted-by-error svg").bounding_box()["y"] < 400
        shown = {row["Classifier"]: row for row in rows_of(page, "classifiers")}
        marks = page.locator("#accepted-by-error .role-mark > *").evaluate_all("m => m.map(m => m.__data__.tooltip)")
        words, command = page.inner_text("#ship"), page.locator("#ship .content pre").text_content()
    certified = asked[asked["certified"]]
    assert set(certified["classifier"]) == {"steady", "erratic"}
    for row in certified.itertuples():
        cell = shown[row.classifier][f"Accepted % within {100 * row.max_error:g}% errors"]
        assert cell == f"{100 * row.test_accepted:.1f}" + " best" * row.ship
    assert sum("Certified for errors of" in (mark or {}) for mark in marks) == len(certified)
    cli(*shlex.split(command)[1:], "--out", tmp_path / "bot")
    rule = calibrant.load(tmp_path / "bot").manifest.thresholds
    assert f"{rule.test_accepted:.1%} of the traffic, with at most {rule.max_error:.1%}" in words
    assert rule.confidence == 0.975 and rule.accept_at in set(certified["accept_at"])


def test_the_figures_have_the_picture_and_the_table(shop, tmp_path):
    report = build_report(Store(shop / "store"), "shop")
    titles = "Which classifier?", "Side by side"
    report.pages[0].sections[:] = [each for each in report.pages[0].sections if each.title in titles]
    assert write_figures(tmp_path, report) == 4
    assert (tmp_path / "accepted-by-error_shop_bot.png").read_bytes()[:4] == b"\x89PNG"
    assert "steady against erratic" in (tmp_path / "classifiers_shop_bot.md").read_text()


def test_a_store_without_the_comparison_says_so_and_a_regression_is_not_shipped(shop, tmp_path):
    def said():
        blocks = {block.about.name: block for block in build_report(Store(store), "shop").blocks()}
        return " ".join(row["text"] for row in blocks["ship"].rows), blocks

    store = shutil.copytree(shop / "store", tmp_path / "store")
    for table in ("classifiers", "side_by_side", "intent_verdicts"):
        shutil.rmtree(store / "results" / table)
    words, blocks = said()
    assert "has not compared" in words and "calibrant thresholds" in words and "Ship" not in words
    assert "intent-needs" not in blocks

    record_run(vendors(shop, max_error=0.1), store)
    lines = "SELECT * EXCLUDE (run_id) FROM side_by_side WHERE suite = 'shop' ORDER BY classifier"
    # An unchanged run copies the comparison.
    with patch.object(side_by_side.SideBySide, "of", side_effect=AssertionError):
        run_id = record_run(vendors(shop, max_error=0.1), store)
    assert sql(store, lines) == sql(shop / "store", lines)
    (best,) = sql(store, "SELECT dataset, model, training FROM classifiers WHERE to_ship")
    append(Store(store), "baseline_checks", run_id, [best | {"outcome": "worse", "baseline_run_id": "earlier"}])
    words, blocks = said()
    assert "worse than the baseline" in words and "export" not in words and "intent-needs" in blocks


def test_each_intent_has_its_verdict_and_what_it_lacks(opened, shop):
    with opened(shop / "report.html", "#suite=open&model=steady", **PHONE) as page:
        rows = {row["Intent"]: row for row in rows_of(page, "intent-needs")}
        assert "2 of 6 intents are safe to automate, within 7.0% errors" in page.inner_text("#safe-intents")
        assert page.locator("#intent-needs tr.alarm").count() == 2 and page.evaluate(OUT_OF_SIGHT) == []
    verdicts = ["Safe", "Safe", "Past the bound", "Past the bound", "Unproven", "Not accepted"]
    assert [rows[intent]["Verdict"] for intent in ANSWERED] == verdicts
    needs = {intent: row["What it needs"] for intent, row in rows.items()}
    assert "were cancel: add phrases" in needs["refund"] and "--max-error refund=0.07" in needs["refund"]
    assert "were out of scope" in needs["cancel"] and "training phrases" in needs["shy"]
    # It has made no error, and that proves nothing.
    assert rows[HOSTILE]["Wrong"] == "0" and "more labelled messages" in needs[HOSTILE]
    (rule,) = sql(shop / "store", "FROM certificates WHERE suite = 'open' AND model = 'steady' AND max_error = 0.07")
    assert sum(int(row["Wrong"]) for row in rows.values()) == rule["n_wrong"]


@pytest.fixture(scope="module")
def monitored(tmp_path_factory):
    """`old` served two weeks and `new` the next two, with an audit. A pass has had only the folder of `new`."""

    def build(folder):
        suite = vendor_suite(ROOT / "examples/answers.csv", None) | {"reference_encoder": None, "methods": ["platt"]}
        record_run(suite | {"max_error": 0.45}, store := folder / "store")
        weeks, lines = sorted((ROOT / "examples/logs").iterdir()), []
        for name, rule, files in (("old", {"accept_at": 0.7}, weeks[:2]), ("new", {}, weeks[2:])):
            calibrant.export("bot", folder / name, method="platt", store=store, **rule)
            rows, predictor = (
                pandas.concat(map(pandas.read_csv, files)),
                calibrant.load(folder / name, log=folder / f"{name}.jsonl"),
            )
            predictor.predict(rows)
            served = zip(predictor.log.path.read_text().splitlines(), pandas.to_datetime(rows.time), strict=True)
            lines += [json.dumps(json.loads(line) | {"time": time.isoformat()}) for line, time in served]
        (logs := folder / "served.jsonl").write_text("\n".join(lines) + "\n")

        def monitor(logs, **options):
            asked = MonitorOptions(logs, LogFormat(timezone="Asia/Tokyo"), "week", **options)
            return run_pass(MonitoredExport(folder / "new"), asked, Store(store)).notes

        with patch.object(monitor_results, "mirror_windows"):
            monitor(ROOT / "examples/logs")
            monitor(logs, to_label=folder / "audit")
            audit = pandas.read_csv(folder / "audit/audit.csv")
            audit.assign(label=audit["predicted"].where(audit.index % 5 > 0, "other")).to_csv(
                folder / "audit/audit.csv", index=False
            )
            notes = monitor(logs, labels=folder / "audit/audit.csv")
        page_of(store, folder / "report.html")
        return notes

    return built_once(tmp_path_factory, "monitored", build)


def test_what_is_live_is_what_the_monitor_said(opened, monitored):
    folder, notes = monitored
    old, new = (calibrant.load(folder / name).id for name in ("old", "new"))
    (now,), (audit,) = ([note for note in notes if note.startswith(start)] for start in ("Now: ", "Measured on"))
    with opened(folder / "report.html", "#page=Monitoring") as page:
        live = page.inner_text("#live")
        assert live.startswith(now.replace("Now", "new")) and audit in live and "served 1,200 messages" in live
        assert [(row["Id"], row["From"], row["To"], row["Last status"]) for row in rows_of(page, "exports")] == [
            (new, "2026-W12", "2026-W13 (the latest)", now.split()[1].title()),
            (old, "2026-W10", "2026-W11", "Not judged"),
        ]
        choose(page, "monitored", f"{old} on served.jsonl, by week (Asia/Tokyo)")
        assert page.inner_text("#live") == live
        choose(page, "monitored", "new on logs, by week (Asia/Tokyo)")
        assert "was judged on 2,400 messages" in page.inner_text("#live") and "No audit" in page.inner_text("#live")
        ticks = page.locator("#estimates .role-axis-label text").all_text_contents()
        assert {tick for tick in ticks if "%" not in tick} == {f"2026-W{week}" for week in range(10, 14)}


def test_monitoring_can_be_read_on_a_phone(opened, monitored):
    with opened(monitored[0] / "report.html", "#page=Monitoring", **PHONE) as page:
        assert page.locator("#live .content p").first.bounding_box()["y"] < 400 and page.inner_text("#live").startswith(
            "new"
        )
        choose(page, "monitored", "new on logs, by week (Asia/Tokyo)")
        assert page.evaluate(OUT_OF_SIGHT) == []
        assert page.locator("#windows .content").evaluate("box => box.scrollHeight <= box.clientHeight")
        shades = page.locator("#windows tbody tr").evaluate_all("rows => rows.map(r => getComputedStyle(r).background)")
        looks = set(zip((row["Status"] == "Alarm" for row in rows_of(page, "windows")), shades, strict=True))
        assert len({shade for _, shade in looks}) == len(looks) > 1
        examples = rows_of(page, "groups")[0]["Examples"].splitlines()
        assert len(examples) == 3 and all(each[0] + each[-1] == "“”" for each in examples)
