import csv
import io
import json
import re
import shutil

import duckdb
import pytest
from helpers import FIGURES, ROOT, command, sql

from calibrant.cli.output import jsonable
from calibrant.storage.artifacts import Ref
from calibrant.storage.results import tables
from calibrant.storage.results.database import connect
from calibrant.storage.results.database_file import refresh_database
from calibrant.storage.results.named_queries import named_queries
from calibrant.storage.runs import history
from calibrant.storage.runs.live import LiveRun
from calibrant.storage.store import Store

VIEWS = "SELECT view_name FROM duckdb_views() WHERE NOT internal AND schema_name = 'main'"


def test_a_failed_or_truncated_artifact_does_not_count(tmp_path):
    artifacts, ref = Store(tmp_path).create().artifacts, Ref("kind", "key")

    def fail(folder):
        (folder / "half").write_text("x")
        raise OSError

    with pytest.raises(OSError):
        artifacts.ensure(ref, fail)
    assert not artifacts.has(ref) and not list(tmp_path.rglob("half"))
    for attempt in (1, 2):
        artifacts.ensure(ref, lambda folder, n=attempt: {"attempt": n, "bytes": (folder / "data").write_text("whole")})
        artifacts.ensure(ref, fail)
        assert artifacts.facts(ref)["attempt"] == attempt
        (artifacts.path(ref) / "data").write_text("who")


def test_a_newer_format_is_refused(cli, tmp_path):
    (tmp_path / "store.json").write_text('{"format": 3}')
    for arguments in (["sql", "FROM runs"], ["run", "demo"], ["store", "clean"]):
        assert "has format 3" in cli(*arguments, "--store", tmp_path, expect=2)


def test_a_moved_store_opens_and_keeps_the_users_own_tables(cli, finished, store_copy):
    with duckdb.connect(store_copy / "results.duckdb") as connection:
        connection.execute("CREATE TABLE notes AS SELECT 'mine' AS note")
        for view in ("results", "texts"):
            with pytest.raises(duckdb.Error, match="run any `calibrant sql` on this store"):
                connection.sql(f"SELECT count(*) FROM {view}").fetchall()
    cli("sql", "latest", "--store", store_copy)
    with duckdb.connect(store_copy / "results.duckdb") as connection:
        assert connection.sql("FROM notes").fetchall() == [("mine",)]
        assert connection.sql(FIGURES).to_arrow_table().to_pylist() == finished.figures
        assert not connection.execute("FROM duckdb_views() WHERE contains(sql, ?)", [str(finished.store)]).fetchall()


@pytest.mark.slow
def test_every_view_and_named_query_works_full_or_empty(cli, finished, tmp_path):
    refresh_database(Store(tmp_path).create())
    assert len(json.loads(cli("sql", "--list", "--format", "json")[0])) >= 12
    for store in (finished.store, tmp_path):
        assert bool(json.loads(cli("sql", "latest", "--store", store, "--format", "json")[0])) == (store != tmp_path)
        views = [f"FROM {row['view_name']} LIMIT 2" for row in sql(store, VIEWS)]
        with connect(Store(store)) as connection:
            for text in [*(each.sql for each in named_queries().values()), *views]:
                rows = connection.sql(text).to_arrow_table().to_pylist()
                assert len(json.loads(json.dumps(jsonable(rows)))) == len(rows)


def test_every_view_and_column_is_documented(finished):
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs/sql.md").read_text()))
    columns = sql(
        finished.store,
        "SELECT table_name, column_name FROM duckdb_columns() WHERE NOT internal AND schema_name = 'main'",
    )
    assert not {name for row in columns for name in row.values()} - documented


def test_sql_output(cli, finished):
    text = "SELECT '=1+1' AS a, '[bold]x' || chr(27) AS a, -2 AS b, 'nan'::DOUBLE AS c, now() AS d"
    table, sheet, rows = (
        cli("sql", text, "--store", finished.store, "--format", form)[0] for form in ("table", "csv", "json")
    )
    assert "[bold]x" in table and "\x1b" not in table
    assert list(csv.reader(io.StringIO(sheet)))[1][:3] == ["'=1+1", "[bold]x\x1b", "-2"]
    assert json.loads(rows)[0] | {"d": 0} == {"a": "=1+1", "a_1": "[bold]x\x1b", "b": -2, "c": None, "d": 0}
    assert "SHOW TABLES" in cli("sql", "FROM resluts", "--store", finished.store, expect=2)


def test_the_leaderboard_pairs_its_differences(finished):
    rows = sql(finished.store, "FROM leaderboard WHERE eval_set = 'test'")
    assert {(row["rank"], row["behind_high"]) for row in rows if row["metric"] == "accuracy"} == {("tie", 0)}
    own = sql(finished.store, "SELECT method, metric, low, high FROM results WHERE eval_set = 'test'")
    for end in ("low", "high"):
        assert {(r["method"], r["metric"]): r[end] for r in rows} == pytest.approx(
            {(r["method"], r["metric"]): r[end] for r in own}, abs=1e-5
        )
    assert all(r["low"] <= r["value"] <= r["high"] for r in sql(finished.store, "FROM leaderboard WHERE floor > 0"))
    assert all((row["rank"] == "behind") == (row["behind_low"] > 1e-6) for row in rows)


def test_clean_removes_only_what_no_run_uses(cli, store_copy):
    store, stray = Store(store_copy), Ref("checkpoint", "stray")
    kept = list(store.artifacts)
    store.artifacts.ensure(stray, lambda folder: None)
    assert "stray" in cli("store", "clean", "--dry-run", "--store", store_copy)[0] and store.artifacts.has(stray)
    with LiveRun(store, "busy").held():
        assert "is using the store" in cli("store", "clean", "--store", store_copy, expect=2)
    cli("store", "clean", "--store", store_copy)
    assert list(store.artifacts) == kept
    sizes = json.loads(cli("store", "size", "--store", store_copy, "--format", "json")[0])
    assert next(row for row in sizes if row["part"] == "artifacts/checkpoint")["bytes"] > 100_000


@pytest.mark.slow
def test_compaction_loses_and_doubles_nothing(cli, store_copy):
    store = Store(store_copy)
    for number in range(3):
        history.record_start(store, f"run{number}", "other", "{}", "cpu", "")
        tables.append(store, "problems", f"run{number}", [{"kind": "warning", "message": str(number)}])
    before = [sql(store_copy, f"FROM {view} ORDER BY ALL") for view in ("runs", "problems", "results")]
    cli("store", "compact", "--store", store_copy)
    assert [sql(store_copy, f"FROM {view} ORDER BY ALL") for view in ("runs", "problems", "results")] == before
    assert len(list((store.results / "problems").iterdir())) == 2


def test_an_exported_database_stands_alone(cli, finished, store_copy, tmp_path):
    cli("store", "export", tmp_path / "all's.duckdb", "--store", store_copy)
    assert "already exists" in cli("store", "export", tmp_path / "all's.duckdb", "--store", store_copy, expect=2)
    shutil.rmtree(store_copy)
    with duckdb.connect(tmp_path / "all's.duckdb", read_only=True) as connection:
        assert connection.sql(FIGURES).to_arrow_table().to_pylist() == finished.figures
        assert connection.sql("FROM mistakes").fetchall()


@pytest.mark.slow
def test_output_is_utf8_in_any_locale(finished):
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    out, _ = command("sql", "SELECT chr(233) AS text", "--format", "csv", "--store", finished.store, env=ascii_only)
    assert out.split() == ["text", "é"]
