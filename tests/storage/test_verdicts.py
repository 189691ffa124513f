"""The views that compare methods, on figures that are made up so that the right answer is known."""

import csv
import io
import json
from itertools import combinations, product

import duckdb
import numpy as np
import pytest
from helpers import made_up_run, outputs_suite, plan_of, record_run, saved_arrays, sql
from scipy import stats

from calibrant.dashboards.report import build_report
from calibrant.flows.run.summary import summarise
from calibrant.storage.results.database import connect, query
from calibrant.storage.results.database_file import refresh_database
from calibrant.storage.results.verdicts import record_tests
from calibrant.storage.store import Store


def test_current_views_hold_only_the_latest_run(tmp_path):
    made_up_run(tmp_path, [{"method": "ts", "value": 0.3}, {"method": "platt", "value": 0.1}])
    made_up_run(tmp_path, [{"method": "ts", "value": 0.2}])
    with connect(Store(tmp_path)) as connection:
        for view in ("cells", "results", "over_seeds", "leaderboard", "changes", "main_table"):
            assert query(connection, f"SELECT method FROM {view}") == [{"method": "ts"}], view
        assert len(query(connection, "FROM history")) == 3


def test_unlike_figures_are_not_subtracted(tmp_path):
    def figures(value, noise, code):
        rows = [{"metric": "ece"}, {"metric": "nll"}, {"metric": "mine", "metric_code": code}]
        rows += [{"metric": "nll", "eval_set": name} for name in ("traffic", "noise_mean")]
        return [row | {"value": value} for row in [*rows, {"metric": "nll", "eval_set": noise, "noise": "drop"}]]

    made_up_run(tmp_path, figures(0.5, "drop-1", "a"), ece_bins=50, oos_rate=0.1)
    made_up_run(tmp_path, figures(0.25, "drop-3", "b"), ece_bins=2, oos_rate=0.2)
    changes = sql(tmp_path, "FROM changes")
    assert len(changes) == 6
    assert [(r["eval_set"], r["metric"], r["change"]) for r in changes if r["change"]] == [("test", "nll", -0.25)]


@pytest.mark.slow
def test_rivals_are_compared_on_the_seeds_that_they_share(tmp_path):
    values = {"standard": [0.30, 0.32, 0.10], "sngp": [0.30, 0.32]}
    rows = [{"training": name, "seed": s, "value": v} for name in values for s, v in enumerate(values[name])]
    rows += [{"dataset": "apart", "method": method, "seed": seed, "value": 0.1} for seed, method in enumerate("ab")]
    made_up_run(tmp_path, rows, seeds=[0, 1, 2])
    board = sql(tmp_path, "SELECT rank, round(value, 6), seeds, seeds_planned FROM leaderboard ORDER BY dataset")
    assert [tuple(row.values()) for row in board] == [(None, 0.1, 1, 3)] * 2 + [("tie", 0.31, 2, 3)] * 2
    shown = {block.about.name: str(block.rows) for block in build_report(Store(tmp_path)).blocks()}
    assert all(shown[name].count("(2 of 3 seeds)") == 2 for name in ("overview", "leaderboard", "main-table", "shifts"))


def test_a_verdict_allows_for_the_spread_of_seeds_and_splits(tmp_path):
    gaps = {"disagree": [0.071, -0.007], "agree": [0.05, 0.052, 0.048], "many": np.linspace(0, 0.06, 6).tolist()}
    rows = [
        {"dataset": name, "method": method, "seed": number // 2, "split_seed": number % 2, "value": value, "error": 0}
        for name in gaps
        for number, gap in enumerate(gaps[name])
        for method, value in (("first", 0.2), ("second", 0.2 + gap))
    ]
    made_up_run(tmp_path, rows)
    found = {row["dataset"]: row for row in sql(tmp_path, "FROM leaderboard WHERE method = 'second'")}
    assert [found[name]["rank"] for name in gaps] == ["tie", "behind", "behind"]
    for name, row in found.items():
        expected = stats.ttest_1samp(gaps[name], 0).confidence_interval()
        assert (row["behind_low"], row["behind_high"]) == pytest.approx(expected, abs=1e-4)


def test_the_main_table_is_scipys_ranks_and_tests_with_holms_correction(tmp_path):
    chance, methods, rows, tables = np.random.default_rng(0), "abcd", [], {}
    for model, (datasets, lead) in enumerate(product((7, 8, 14), (0, 1, 6))):
        # In whole percent, so that some tie.
        tables[str(model)] = values = chance.integers(10, 15, (datasets, 4)) + lead * np.arange(4)
        cells = np.ndenumerate(values / 100)
        rows += [{"model": str(model), "dataset": f"{d:02}", "method": methods[m], "value": v} for (d, m), v in cells]
    rows += [{"model": "8", "dataset": "lacks some", "method": "d", "value": 0.0}]
    made_up_run(tmp_path, rows, resamples=0)
    assert {row["verdict"] for row in sql(tmp_path, "FROM main_table")} == {"too few datasets", "not tested"}
    record_tests(Store(tmp_path))
    found = {(row["model"], row["series"]): row for row in sql(tmp_path, "FROM main_table WHERE dataset = '00'")}
    for model, values in tables.items():
        ranks, table = stats.rankdata(values, axis=1).mean(0), [found[model, method] for method in methods]
        assert [row["average_rank"] for row in table] == pytest.approx(ranks)
        if len(values) < 8:
            said = {(row["verdict"], row["p_value"], row["datasets_needed"]) for row in table}
            assert said == {("too few datasets", None, 8)}
            continue
        gaps = {(a, b): values[:, a] - values[:, b] for a, b in combinations(range(4), 2)}
        raw = {pair: stats.wilcoxon(gap[gap != 0], method="exact").pvalue for pair, gap in gaps.items()}
        order, leader = sorted(raw, key=raw.get), ranks.argmin()
        holm = dict(zip(order, np.maximum.accumulate([raw[p] * (6 - i) for i, p in enumerate(order)]), strict=True))
        for other in set(range(4)) - {leader}:
            p_value = min(holm[tuple(sorted((leader, other)))], 1)
            assert table[other]["p_value"] == pytest.approx(p_value)
            assert table[other]["verdict"] == ("behind" if p_value <= 0.05 else "tie")
    assert (found["5", "a"]["verdict"], found["3", "a"]["verdict"]) == ("best", "tie")


@pytest.mark.slow
def test_the_main_table_has_the_setting_that_validation_rows_chose(tmp_path):
    rows = [
        {"method": f"mine(k={k})", "method_family": "mine", "swept": json.dumps({"k": k}), "seed": seed}
        | {"validation_brier": brier, "value": value, "metric": "own", "higher_is_better": True}
        for seed, briers in enumerate([(0.1, 0.2, 0.3), (0.2, 0.1, 0.3)])
        for k, brier, value in zip((2, 10, 50), briers, (0.5, 0.7, 0.9), strict=True)
    ]
    rows += [{"seed": seed, "value": 0.65, "metric": "own", "higher_is_better": True} for seed in (0, 1)]
    made_up_run(tmp_path, rows, seeds=[0, 1])
    blocks = {block.about.name: block.rows for block in build_report(Store(tmp_path)).blocks()}
    assert [(row["Figure"], row["Method"], row["bot "], row["Average rank"]) for row in blocks["main-table"]] == [
        ("own ↑", "ts", "65.0 ± 0.0", "1.00"),
        ("own ↑", "mine", "60.0 ± 14.1", "2.00"),
    ]
    assert "Too few datasets to test: 1, where these methods need 6." in blocks["main-table"][0]["notes"]
    assert blocks["chosen-settings"][0]["bot "] == "k=2 (1); k=10 (1)"
    points = [(row["setting_value"], row["mean"], row["times_best"]) for row in blocks["sweep-k"]]
    assert points == [("2", 0.5, 1), ("10", 0.7, 1), ("50", 0.9, 0)]


@pytest.mark.slow
def test_every_ablation_is_shown(tmp_path):
    loose = {"name": "dac", "max_ece_increase": None}
    ablations = [
        {"distances": {"name": "knn", "k": 3}},
        {"methods": [loose], "distances": [{"name": "knn", "k": 1}, {"name": "knn", "k": 20}, "mahalanobis"]},
        {"methods": [loose], "ood_sizes": [10, 20]},
        {"methods": ["platt"]},
    ]
    suite = outputs_suite(tmp_path) | {"methods": ["dac"], "ablations": ablations, "resamples": 20}
    np.savez(tmp_path / "outputs.npz", **saved_arrays())
    record_run(suite, tmp_path / "store")
    blocks = {block.about.name: block.rows for block in build_report(Store(tmp_path / "store")).blocks()}
    ticks = {name: {row["setting_value"] for row in blocks[name]} for name in blocks if name.startswith("sweep-")}
    assert ticks["sweep-k"] == {"1", "3", "10", "20"} and "mahalanobis" in ticks["sweep-distance"]
    assert {"10", "20"} <= ticks["sweep-ood_size"]
    assert not any(row["times_best"] for row in blocks["sweep-k"])
    fitted = {row["series"] for row in sql(tmp_path / "store", "FROM cells WHERE ablation")}
    assert {row["Method"] for row in blocks["ablations"]} == fitted > {"platt"}


def test_the_papers_views_have_dac_with_options(tmp_path):
    noisy = {"method": "dac(max_ece_increase=None)", "eval_set": "random-3", "noise": "random", "noise_level": 3}
    made_up_run(tmp_path, [noisy | {"distance": f"knn(k={k})", "ablation": True, "value": k / 100} for k in (1, 50)])
    for view in ("paper_distances", "paper_sources"):
        assert [row["mean"] for row in sql(tmp_path, f"FROM {view} ORDER BY distance")] == [0.01, 0.5]


def test_a_runs_table_calls_a_mean_of_shifts_a_mean_and_has_the_suites_own_metrics(tmp_path):
    rows = [{"eval_set": "big", "n": 600, "value": 0.107}, {"eval_set": "small", "n": 12, "value": 0.787}]
    rows = [row | {"model": "saved", "training": "as_is"} for row in [*rows, {"metric": "seeds", "value": 0.5}]]
    run_id = made_up_run(tmp_path / "store", rows, seeds=[0, 1])
    table = summarise(Store(tmp_path / "store"), plan_of(outputs_suite(tmp_path)), run_id, []).markdown()
    header, _, line, _, sizes = table.splitlines()[:5]
    assert header.endswith("| seeds % | ECE shift mean % |") and sizes.endswith("| 100 | 600 + 12 |")
    assert line.endswith("| ts (1 of 2 seeds) | 50.0 | 44.7 |")


def test_times_compare_with_now_in_any_zone(tmp_path):
    made_up_run(tmp_path, [{"value": 0.1}])
    refresh_database(Store(tmp_path))
    with duckdb.connect(tmp_path / "results.duckdb") as shell:
        for zone in ("Asia/Tokyo", "America/Denver"):
            shell.execute(f"SET TimeZone = '{zone}'")
            assert shell.sql("FROM results WHERE started_at BETWEEN now() - INTERVAL 1 HOUR AND now()").fetchall()


def test_columns_of_one_name_keep_their_values(cli, tmp_path):
    made_up_run(tmp_path, [{"value": 0.1}])
    asked = "sql", "SELECT 1 AS value, 2 AS value_1, 3 AS value", "--store", tmp_path, "--format"
    assert list(csv.reader(io.StringIO(cli(*asked, "csv")[0]))) == [["value", "value_1", "value_2"], ["1", "2", "3"]]
    assert json.loads(cli(*asked, "json")[0]) == [{"value": 1, "value_1": 2, "value_2": 3}]


@pytest.mark.slow
def test_the_leaderboard_does_not_hold_every_draw(tmp_path):
    grid = product(range(50), range(3), range(20))
    rows = [{"method": str(m), "seed": s, "eval_set": str(e), "value": m / 99} for m, s, e in grid]
    made_up_run(tmp_path, rows, resamples=10_000)
    with connect(Store(tmp_path)) as connection:
        # The draws take 120 MB.
        connection.execute("SET threads = 2; SET temp_directory = ''; SET memory_limit = '100MB'")
        assert len(connection.sql("FROM leaderboard").to_arrow_table()) == 50 * 20
