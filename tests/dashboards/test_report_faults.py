"""The report says nothing that is not so. One store, in which nothing is trained, and one report in real Chromium."""

import re
import shlex
from functools import partial
from unittest.mock import patch

import numpy as np
import pyarrow.parquet as pq
import pytest
from helpers import (
    INTENTS,
    built_once,
    easy_rows,
    made_up_run,
    outputs_suite,
    plan_of,
    record_run,
    saved_arrays,
    sql,
    with_answers,
    write_csv,
)
from pages import OUT_OF_SIGHT, PHONE, choose, page_of, rows_of, settled

import calibrant
from calibrant.flows.run.gate import apply_gate
from calibrant.storage.results import tables
from calibrant.storage.runs import history
from calibrant.storage.store import Store

pytestmark = pytest.mark.slow
ARRAYS = saved_arrays(noise=1.3, sizes=((100, 0), (900, 300), (500, 200)))
ANSWERS = with_answers(easy_rows(500, seed=3, wrong=0.08))
# Each pair of texts in one axis, or among the explorer's labels, that lie on one another.
COLLISIONS = """[...document.querySelectorAll('.role-axis-label, #explorer .mark-text.role-mark')].flatMap(group => {
    const shown = [...group.children].filter(text => text.getAttribute('opacity') !== '0');
    const meet = (a, b) => a.left < b.right && b.left < a.right && a.top + 2 < b.bottom && b.top + 2 < a.bottom;
    const box = text => text.getBoundingClientRect();
    return shown.flatMap((a, i) => shown.slice(i + 1).filter(b => meet(box(a), box(b)))
        .map(b => [group.closest('article').id, a.textContent, b.textContent]));
})"""


def add_nights(folder, store):
    """Suites whose model fell from good to bad, each named after what became of the bad run."""

    def night(suite, noise, ending):
        content = outputs_suite(folder, noise=noise) | {"name": suite, "max_error": 0.6, "oos_rate": 0}
        with patch.object(history, "record_end"):
            run_id = record_run(content, store.root)
        if ending == "running":
            (store.work / "running" / run_id).mkdir(parents=True)
        else:
            history.record_end(store, run_id, ending)
        if suite == "worse":
            apply_gate(store, plan_of(content).suite, run_id)

    for suite in ("running", "interrupted", "uncompared", "worse"):
        night(suite, 1, "completed")
        night(suite, 3, suite if suite in ("running", "interrupted") else "completed")
    night("first", 1, "running")


def add_grid(folder, store):
    """Two models with two seeds, and far less of the traffic out of scope than of the rows."""
    np.savez(folder / "one.npz", **ARRAYS)
    np.savez(folder / "two.npz", **ARRAYS | {name: ARRAYS[name] / 2 for name in ARRAYS if "logits" in name})
    models = [{"name": name, "outputs": str(folder / f"{name}.npz")} for name in ("one", "two")]
    content = {"name": "grid", "datasets": [{"name": "bot"}], "models": models, "methods": ["uncalibrated", "dac"]}
    record_run(content | {"seeds": [0, 1], "oos_rate": 0.05, "max_error": 0.1, "resamples": 20}, store.root)
    for row in sql(store.root, "SELECT cell FROM cells WHERE (suite, model, seed) = ('grid', 'one', 1)"):
        (stored,) = pq.read_table(tables.shared_path(store, "certificates", row["cell"])).to_pylist()
        tables.write_for_cell(store, "certificates", row["cell"], [stored | {"certified": False, "accept_at": None}])


def add_vendor(folder, store, encoder):
    """A vendor whose scores come in tenths, so that many thresholds accept the same rows, and a cascade over it."""
    dataset = {"name": "bot", "train": write_csv(folder / "train.csv", easy_rows(60)), "out_of_scope": "other"}
    models = [
        {"name": "vendor", "predictions": write_csv(folder / "answers.csv", ANSWERS)},
        {"name": "team", "combine": ["vendor"], "ask": {"vendor": [0, 1]}},
    ]
    content = {"name": "vendor", "datasets": [dataset], "models": models, "methods": ["dac_plus"], "resamples": 20}
    record_run(content | {"reference_encoder": str(encoder)}, store.root)


def add_ties(folder, store):
    """Nine intents, of which each is right nine times in ten."""
    labels = np.arange(90) // 10
    logits = 3.0 * np.eye(9)[(labels + (np.arange(90) % 10 == 0)) % 9] + np.random.default_rng(0).random((90, 9))
    arrays = {
        "test_logits": logits,
        "test_labels": labels,
        "validation_logits": logits / 2,
        "validation_labels": labels,
    }
    np.savez(folder / "ties.npz", **arrays)
    models = [{"outputs": str(folder / "ties.npz")}]
    record_run({"name": "ties", "datasets": ["bot"], "models": models, "methods": ["ts"], "resamples": 20}, store.root)


def add_paper(store):
    """Two models on one of the paper's datasets, with two methods whose figures are equal."""
    sets = [{"eval_set": "test"}, {"eval_set": "out_of_scope", "metric": "auroc"}]
    sets += [{"eval_set": f"drop-{level}", "noise": "drop", "noise_level": level} for level in (1, 2)]
    rows = [
        {"dataset": "clinc", "model": model, "method": method, "value": value + place / 100} | each
        for model, value in (("big", 0.9), ("small", 0.7))
        for method in ("ts", "dac")
        for place, each in enumerate(sets)
    ]
    run_id = made_up_run(store.root, rows, resamples=0)
    # Without these the store counts as damaged, and exports nothing.
    for table in ("artifacts", "records"):
        tables.append(store, table, run_id, [{}])


@pytest.fixture(scope="module")
def store(tmp_path_factory, tiny_model):
    def build(folder):
        store = Store(folder / "store").create()
        add_nights(folder, store)
        add_grid(folder, store)
        add_paper(store)
        add_ties(folder, store)
        add_vendor(folder, store, tiny_model)

    folder = built_once(tmp_path_factory, "faults-store", build)[0]
    return folder / "store"


@pytest.fixture(scope="module")
def page_file(tmp_path_factory, store):
    def build(folder):
        page_of(store, folder / "report.html")

    return built_once(tmp_path_factory, "faults-page", build)[0] / "report.html"


@pytest.fixture
def report(opened, page_file):
    return partial(opened, page_file)


def exported(cli, command):
    """Runs a command from the page, and loads what it wrote."""
    words = shlex.split(command)[1:]
    cli(*words)
    return calibrant.load(next(word for word in words if word.startswith("--out=")).removeprefix("--out="))


def sections(page):
    assert page.locator("#sections a").all_inner_texts() == page.locator("main h2:visible").all_inner_texts()
    return page.locator("#sections a").all_inner_texts()


def test_a_run_that_is_under_way_or_was_cut_short_is_named_and_not_shown(report, store):
    with report("#suite=running") as page:
        for suite, words in (("running", "had not ended"), ("interrupted", "was interrupted")):
            choose(page, "suite", suite)
            good, bad = sql(store, "FROM runs WHERE suite = ? ORDER BY started_at", suite)
            notice = page.inner_text("main > :first-child")
            assert re.search(f"Run {bad['run_id']}, .* {words}.* shows run {good['run_id']} ", notice)
            assert f"export {good['run_id']} " in page.inner_text("#next")
            (accuracy,) = sql(store, "SELECT accuracy FROM summary WHERE run_id = ?", good["run_id"])
            assert rows_of(page, "leaderboard")[0]["Accuracy ↑"].startswith(f"{100 * accuracy['accuracy']:.1f} ")

            times = [f"{run['started_at']:%Y-%m-%d %H:%M:%S} UTC" for run in (good, bad)]
            listed = [(row["Started"], row["Status"], row["This page"]) for row in rows_of(page, "runs")]
            assert listed == [(times[1], suite, ""), (times[0], "completed", "shows it")]
            offered = page.locator("#two-runs [name=to] option").all_inner_texts()
            assert [each.partition(" (")[0] for each in offered] == [f"{times[0]}, completed", f"{times[1]}, {suite}"]
            page.press("#history .plot", "PageDown")
            assert f"{times[1]}\n{suite}" in page.inner_text("#history .readout")
        assert page.evaluate(COLLISIONS) == []


def test_no_export_is_offered_of_a_run_that_is_unfinished_uncompared_or_worse(report, store):
    with report("#suite=first") as page:
        assert "they are not final" in page.inner_text("#unfinished")
        for suite, reason in (("first", "until it has ended"), ("worse", "It is worse"), ("uncompared", "compared")):
            choose(page, "suite", suite)
            assert "with at most 60.0% errors" in page.inner_text("#thousand")
            assert reason in page.inner_text("#next") and reason in page.inner_text("#explorer .shipping")
            assert "calibrant export" not in page.inner_text("main")
        assert page.inner_text("#baseline .content").startswith("Unknown.") and not page.is_visible("#unfinished")


def test_each_diamond_reads_as_certified_and_a_click_picks_it(report, store):
    lines = "FROM certificates WHERE (suite, model) = ('vendor', 'vendor') AND certified ORDER BY max_error"
    strictest = {row["test_accepted"]: row for row in reversed(sql(store, lines))}
    with report("#suite=vendor&model=vendor") as page:
        diamonds = page.locator("#explorer .role-mark.mark-symbol > [fill='#0072B2']")
        assert diamonds.count() >= len(strictest) > 1
        for diamond in diamonds.all():
            accepted = diamond.evaluate("mark => mark.__data__.datum.accepted")
            line = strictest[min(strictest, key=lambda share: abs(share - accepted))]
            page.press("[name=accept_at]", "Home")
            diamond.click(force=True)
            assert page.inner_text("#explorer .readout").startswith(f"Certified: at most {100 * line['max_error']:g}%")
            assert f"at most {line['max_error']:.1%}" in page.inner_text("#explorer .certified")
            assert f"--max-error={line['max_error']} --picked" in page.inner_text("#explorer .shipping pre")
        assert page.evaluate(COLLISIONS) == []


def test_the_explorers_command_and_the_address_hold_the_point_shown(report, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with report("#suite=grid&model=one") as page:
        assert page.inner_text("#explorer .shipping pre") == page.inner_text("#next .content pre")
        page.press("[name=accept_at]", "PageUp")
        shown, figures = page.inner_text("#explorer label b >> nth=0"), rows_of(page, "explorer")
        rule = exported(cli, page.inner_text("#explorer .shipping pre")).manifest.thresholds
        assert (rule.accept_at, rule.certified) == (float(shown), False)
        assert f"{100 * rule.test_accepted:.1f}" == figures[0]["Share %"]

        page.press("[name=oos_rate]", "PageUp")
        figures = rows_of(page, "explorer")
        page.reload()
        assert rows_of(settled(page), "explorer") == figures and f"--accept-at={shown}" in page.inner_text("#explorer")
        choose(page, "model", "two")
        assert page.is_visible("#explorer .certified") and "accept_at" not in page.url
        page.evaluate("location.hash += '&accept_at=0.12345'")
        page.get_by_text("no point at the address's accept_at=0.12345").wait_for()


def test_two_models_export_to_their_own_folders_and_accept_the_mistakes_listed(
    report, store, cli, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    inside = ARRAYS["test_labels"] >= 0
    places = [f"test {row}" for row in range(inside.sum())] + [f"out_of_scope {row}" for row in range((~inside).sum())]
    with report("#suite=grid") as page:
        for model, scale in (("one", 1), ("two", 2)):
            choose(page, "model", model)
            bot = exported(cli, page.inner_text("#next .content pre"))
            answers = bot.predict_outputs(ARRAYS["test_logits"] / scale, ARRAYS["test_embeddings"])
            accepted = [
                (each.confidence, place, each.label, each.label != str(label))
                for each, place, label in zip(answers, places, ARRAYS["test_labels"], strict=True)
                if each.decision == "accept"
            ]
            surest = sorted((each for each in accepted if each[3]), key=lambda each: -each[0])[:10]
            listed = [(row["Confidence %"], row["Row"]) for row in rows_of(page, "mistakes")]
            assert listed == [(f"{100 * each[0]:.1f}", each[1]) for each in surest] and len(listed) == 10

            intents = rows_of(page, "intents")
            counts = [[int(row[name].split()[0]) for name in ("Wrong, of those", "Wrong")] for row in intents]
            assert counts == sorted(counts, reverse=True) and len(intents) == 4
            for row, (accepted_wrong, wrong) in zip(intents, counts, strict=True):
                own = [is_wrong for _, _, label, is_wrong in accepted if label == row["Answered"]]
                assert (int(row["Accepted"].split()[0]), accepted_wrong) == (len(own), sum(own))
                assert row["Wrong"] == f"{wrong} ({wrong / int(row['Rows']):.1%})"


def test_on_traffic_the_mistakes_are_the_certificates_and_neighbours_have_intents(
    report, store, cli, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    named = sql(
        store, "FROM mistakes WHERE (suite, model) = ('vendor', 'vendor') AND accepted ORDER BY confidence DESC"
    )
    with report("#suite=vendor&model=vendor") as page:
        bot, listed = exported(cli, page.inner_text("#next .content pre")), rows_of(page, "mistakes")
    assert len(named) == bot.manifest.thresholds.n_wrong > 0
    assert {row["Text"] for row in listed} == {row["text"] for row in named[:10]}
    said = {text: (label, score) for text, _, label, score in ANSWERS}
    predicted, scores = zip(*(said[row["text"]] for row in named), strict=True)
    answers = bot.predict([row["text"] for row in named], predicted=predicted, scores=scores)
    assert {each.decision for each in answers} == {"accept"}
    assert [each.confidence for each in answers] == pytest.approx([row["confidence"] for row in named], abs=1e-4)
    neighbours = {row[name] for row in listed for name in ("Nearest training text", "Second nearest")}
    assert neighbours <= {f"{text} [{label}]" for text, label in easy_rows(60) if label in INTENTS}


def test_the_named_query_lists_only_accepted_mistakes(store):
    found = calibrant.sql("mistakes", store=store)
    assert set(found["suite"]) == {"vendor"} and len(found) and found["accepted"].all()
    assert found["confidence"].is_monotonic_decreasing and found.groupby("model")["series"].nunique().max() == 1


def test_each_block_says_which_seeds_it_shows(report):
    with report("#suite=grid&model=one") as page:
        for block in ("choice", "thousand", "explorer", "reliability", "intents", "mistakes", "roc", "methods"):
            assert "For seed 0 alone, of 2 seeds." in page.inner_text(f"#{block} .scope"), block
        for block in ("verdict", "overview", "shifts", "leaderboard"):
            assert "The mean over 2 seeds." in page.inner_text(f"#{block} .scope"), block
        assert "nothing is certified for seed 1." in page.inner_text("#thousand .trouble")
        assert page.evaluate(COLLISIONS) == [] and "undefined" not in page.inner_text("main")
        on_top = page.locator("#knee .mark-symbol.role-mark >> nth=0").locator("> :last-child")
        assert on_top.get_attribute("fill") == "#0072B2" and "On the front" in page.text_content("#knee svg")
        choose(page, "model", "two")
        assert re.search(r"it accepts [\d.]+% for seed 1\.", page.inner_text("#thousand"))
        choose(page, "suite", "ties")
        assert "seed" not in "".join(page.locator(".scope:visible").all_inner_texts())
        assert "only one" in page.inner_text("#choice") and "best" not in page.inner_text("#overview table")
        assert len(rows_of(page, "classes")) == 6 and "3 more intents are also 90.0%" in page.inner_text("#classes")


def test_an_address_that_names_what_is_not_there_shows_nothing_else(report):
    with report("#suite=gone") as page:
        for address, lacking in (
            ("#suite=gone", "no suite “gone”"),
            ("#page=Monitoring", "no page “Monitoring”"),
            ("#suite=ties&eval_set=traffic", "no shift “traffic”"),
            ("#suite=ties&model=two", "no model “two” for suite “ties”"),
        ):
            page.evaluate("address => location.hash = address", address)
            page.get_by_text(lacking).wait_for()
            assert page.locator("article").count() == 0 and page.url.split("#")[1].startswith(address[1:].split("&")[0])
        choose(page, "model", "ties")
        assert page.is_visible("#choice") and not page.is_visible("#missing")
        page.evaluate("location.hash = '#model=small'")
        page.wait_for_selector("#paper-table3")
        assert settled(page).input_value("[name=suite]") == "made-up"


def test_the_papers_table_follows_the_model_and_equal_methods_are_both_named(report):
    with report("#suite=made-up") as page:
        for model, auroc in (("big", "91.0"), ("small", "71.0")):
            choose(page, "model", model)
            assert [row["Ours"] for row in rows_of(page, "paper-table3")] == [auroc] * 2
        page.hover("#noise .plot")
        assert page.inner_text("#noise .readout").startswith("dac and ts\n")
        assert "dac and ts have the same figures" in page.inner_text("#noise")


def test_the_first_screen_has_the_classifier_to_ship_and_then_the_answers(report):
    with report("#suite=grid", viewport={"width": 1280, "height": 900}) as page:
        assert sections(page)[:2] == ["Which classifier?", "Answers"]
        assert page.locator("#thousand .headline").bounding_box()["y"] < 850


def test_a_vendor_gets_no_researchers_sections_and_a_cascade_fits_a_phone(report, store):
    with report("#suite=vendor&model=team", **PHONE) as page:
        needless = {"The paper's figures", "Behind the figures", "Across datasets", "History"}
        assert not needless & set(sections(page)) and "Asking a costly member" in sections(page)
        assert page.evaluate(OUT_OF_SIGHT) == [] and page.evaluate(COLLISIONS) == []
        lines = sql(store, "FROM cascades ORDER BY max_error, ask")
        assert [row["Accepted %"] for row in rows_of(page, "cascades")] == [
            f"{100 * row['accepted']:.1f}" if row["certified"] else "not certified" for row in lines
        ]
        legend = page.locator("#accepted-by-asked .role-legend-label").all_text_contents()
        bounds = {f"at most {100 * row['max_error']:g}% errors" for row in lines if row["certified"]}
        assert sorted(legend) == sorted(bounds)
        choose(page, "suite", "grid")
        assert "Behind the figures" in sections(page) and "Asking a costly member" not in sections(page)
