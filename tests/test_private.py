"""Messages stay in the store, the store is its owner's, and the user's files stay as they are."""

import json
import os
import subprocess
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

import duckdb
import httpx
import pytest
from helpers import (
    FIGURES,
    answers,
    easy_rows,
    in_prefect,
    running,
    sql,
    tiny_suite,
    wait_until,
    with_answers,
    write_csv,
    write_suite,
)

import calibrant
from calibrant.errors import RunError
from calibrant.flows.servers.prefect_server import prefect_session
from calibrant.flows.servers.services import free_port
from calibrant.storage.files import replacing_privately
from calibrant.storage.results import tables
from calibrant.storage.store import Store
from calibrant.tasks.step import Step

# In two parts, so that no traceback's source line holds it.
MARKER = "zebra" + "quartz"


def mode(path):
    return path.stat().st_mode & 0o777


def test_a_new_store_is_private_and_git_sees_only_the_users_files(tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    for name in ("team", "project"):
        (tmp_path / name).mkdir()
        (tmp_path / name).chmod(0o775)
    (tmp_path / "project/train.csv").touch()
    for name, expected in (("new/store", 0o700), ("team", 0o775), ("project", 0o775)):
        tables.create_tables(store := Store(tmp_path / name).create())
        assert mode(store.root) == expected
    seen = subprocess.check_output(["git", "ls-files", "--others", "--exclude-standard"], cwd=tmp_path, text=True)
    assert seen.split() == ["project/.gitignore", "project/train.csv"]

    (tmp_path / ".gitignore").write_text("mine")
    Store(tmp_path).create()
    assert (tmp_path / ".gitignore").read_text() == "mine"


@pytest.mark.parametrize(
    ("folder_mode", "file_mode", "expected"),
    [(0o755, 0o644, 0o644), (0o755, 0o600, 0o600), (0o755, 0o640, 0o640), (0o700, 0o644, 0o600), (0o750, 0o644, 0o640)],
)
def test_a_copy_has_no_reader_that_its_source_lacks(folder_mode, file_mode, expected):
    # Not under pytest's folder, which is private.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        source, copy = Path(folder, "source"), Path(folder, "copy")
        for path, wanted in ((source, file_mode), (copy, 0o644), (Path(folder), folder_mode)):
            path.touch()
            path.chmod(wanted)
        with replacing_privately(copy, [source]) as draft:
            draft.write_text("a message")
            assert mode(draft.parent) == 0o700
        assert mode(copy) == expected and set(Path(folder).iterdir()) == {source, copy}


def test_store_export_holds_words_only_with_texts(cli, finished, store_copy, tmp_path):
    store = Store(store_copy)
    tables.append(store, "monitor_windows", "pass", [{"key": "k", "reason": f"a topic ({MARKER}) has grown"}])
    tables.append(store, "monitor_groups", "pass", [{"key": "k", "topic": MARKER, "examples": [MARKER]}])
    tables.append(store, "problems", "pass", [{"kind": "failed", "message": f"ValueError: {MARKER}"}])
    text = sql(store_copy, "SELECT max(text) AS text FROM texts")[0]["text"]
    for name, flags in (("plain", []), ("texts", ["--texts"])):
        cli("store", "export", path := tmp_path / f"{name}.duckdb", "--store", store_copy, *flags)
        with duckdb.connect(path, read_only=True) as connection:
            content = str([connection.sql(f"FROM stored.{table}").fetchall() for table in tables.TABLES])
            assert connection.sql(FIGURES).to_arrow_table().to_pylist() == finished.figures
        assert (content.count(MARKER), text in content) == ((4, True) if flags else (0, False))
    assert mode(path) == 0o600


@pytest.mark.parametrize("pattern", ["figures/2*", "predictions/[0-9a-f]*"])
def test_a_damaged_result_gives_no_partial_answer(pattern, cli, store_copy, tmp_path):
    os.truncate(path := min(store_copy.glob(f"results/{pattern}")), 100)
    for arguments in (("sql", "SELECT count(*) FROM predictions"), ("store", "export", tmp_path / "all.duckdb")):
        out, err = cli(*arguments, "--store", store_copy, expect=1)
        assert not out and err.count("\n") == 1 and f"{path.name} is damaged" in err
    with pytest.raises(RunError, match=path.name):
        calibrant.sql("latest", store=store_copy)


@pytest.mark.parametrize("ending", ["csv", "jsonl"])
def test_predict_replaces_only_its_own_answers(ending, cli, finished, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    calibrant.export("latest", tmp_path / "bot", method="ts", store=finished.store)
    (logs := tmp_path / "logs").mkdir()
    (log := logs / "monday.csv").write_text("text\nmy bag is lost\n")
    (linked := tmp_path / "linked.csv").write_text("text\nbook a flight\n")
    (logs / "tuesday.csv").symlink_to(linked)
    predict, out = ("predict", tmp_path / "bot", logs, "--out"), tmp_path / f"out.{ending}"
    for path in (log, linked, logs / "new.csv"):
        assert "is an input" in cli(*predict, path, expect=2)
    cli(*predict, out)
    assert "Replaced" in cli(*predict, out)[1] and mode(out) == 0o600

    def assert_kept(content):
        out.write_bytes(content)
        assert "remove it" in cli(*predict, out, expect=2) and out.read_bytes() == content

    answers = out.read_bytes()
    assert_kept(answers.replace(b"lost", b"late"))
    reviewed = out.rename(out.with_stem("reviewed"))
    assert "remove it" in cli(*predict, reviewed, expect=2) and b"late" in reviewed.read_bytes()
    assert_kept(answers.replace(b"\r\n", b",truth\r\n").replace(b"}\n", b', "truth": "bags"}\n'))
    for content in (b"text,label\nhello,greeting\n", b'{"text": "hello"}\n', b"a note", b"\xff\xfe"):
        assert_kept(content)
    out.write_bytes(answers)
    assert "Replaced" in cli(*predict, out)[1]


@dataclass(frozen=True)
class Quoting(Step):
    """Holds a message, and quotes it in its error."""

    stage, role, inputs, outputs, settings = "calibrate", "CPU", (), (), None
    text: str = MARKER

    def run(self, place):
        raise ValueError(f"cannot read {self.text}")


@pytest.mark.slow
def test_prefect_asks_for_the_password_and_never_learns_what_an_error_quotes(store_copy, monkeypatch):
    store = Store(store_copy)
    with prefect_session(store) as server:
        from calibrant.flows import benchmark
        from calibrant.flows.flow_runs import run_as_flow
        from calibrant.flows.run.runners import StepRunner
        from calibrant.flows.run.scheduling import run_steps
        from calibrant.flows.servers.recovery import settle_tasks
        from calibrant.storage.runs.live import LiveRun

        def work():
            from prefect import runtime

            with StepRunner(store) as runner, LiveRun(store, "run").held():
                runner.start()
                (outcome,) = run_steps([Quoting("bot")], runner, "run", lambda _: None)
            settle_tasks(runtime.flow_run.id, 1)
            raise KeyError(outcome.error)

        server.wait()
        assert httpx.post(f"{server.url}/api/flow_runs/filter").status_code == 401
        assert httpx.get(f"{server.url}/api/health", headers={"Origin": "http://other.test"}).status_code == 403
        with pytest.raises(KeyError, match=f"ValueError: cannot read {MARKER}"):
            run_as_flow("calibrant", "failing", store, work, None)
        monkeypatch.setattr(benchmark, "load_suite", lambda _: Quoting("bot").run(None))
        assert "failures.log" in benchmark.benchmark("any", str(store.root), return_state=True).message

    assert mode(store_copy / "prefect/password") == 0o600
    assert in_prefect(store_copy, "SELECT name FROM task_run WHERE state_type = 'FAILED'") == [("calibrate bot",)]
    assert len(in_prefect(store_copy, "SELECT name FROM flow_run WHERE state_type = 'FAILED'")) == 2
    assert (store.work / "failures.log").read_text().count(MARKER) == 3
    assert not any(MARKER.encode() in path.read_bytes() for path in store_copy.glob("prefect/**/*") if path.is_file())


def holding_the_marker(*folders):
    """The files that hold it, also inside an archive, and in the wide characters of NumPy's strings."""
    spellings = [MARKER.encode(encoding) for encoding in ("utf-8", "utf-16-le", "utf-32-le")]

    def contents(path):
        yield path.read_bytes()
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                yield from map(archive.read, archive.namelist())

    paths = [path for folder in folders for path in (folder, *folder.rglob("*")) if path.is_file()]
    assert len(paths) >= len(folders)
    return [path for path in paths if any(each in content for content in contents(path) for each in spellings)]


def marked(rows):
    return [(f"{text} {MARKER}", *rest) for text, *rest in rows]


@pytest.mark.slow
def test_a_marker_in_every_message_stays_in_the_store(cli, tiny_model, tmp_path, monkeypatch):
    inputs, outside, store = (tmp_path / name for name in ("inputs", "outside", "store"))
    for folder in (inputs, outside / "temporary", outside / "mlflow"):
        folder.mkdir(parents=True)
    # One text has two labels, which a warning is about.
    train = marked([*easy_rows(300, outside=0), ("cancel the hotel", "cancel"), ("cancel the hotel", "hotel")])
    dataset = {"name": "bot", "train": write_csv(inputs / "train.csv", train), "out_of_scope": "other"}
    dataset["traffic"] = write_csv(inputs / "traffic.csv", marked(with_answers(easy_rows(1200, seed=1))))
    content = tiny_suite(tiny_model, datasets=[dataset], methods=["dac_plus"], oos_rate=None, max_error=0.3)
    content["models"] = [content["models"][0] | {"name": "own"}, {"name": "vendor", "predictions": dataset["traffic"]}]
    suite = write_suite(inputs / "suite.yaml", content | {"reference_encoder": str(tiny_model)})
    # In the second week a new topic arrives, whose words all hold the marker too.
    usual = [(*row, "2026-03-02") for row in with_answers(easy_rows(600, seed=2))]
    topic = [(f"cruise{MARKER} cabin{MARKER} {n}", "", "hotel", 0.2, "2026-03-09") for n in range(400)]
    logged = marked([*usual, *((*row[:-1], "2026-03-09") for row in usual[:300]), *topic])
    log = write_csv(inputs / "log.csv", logged, ("text", "label", "predicted", "score", "time"))

    port = free_port()
    for name in ("TMPDIR", "XDG_CACHE_HOME", "HF_HOME"):
        monkeypatch.setenv(name, str(outside / "temporary"))
    monkeypatch.setattr(tempfile, "tempdir", str(outside / "temporary"))
    monkeypatch.chdir(outside)
    server = "server", "--port", port, "--workers", 1, "--backend-store-uri", "sqlite:///team.db"
    options = {"env": {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}, "log": outside / "mlflow/log"}
    with running(*server, module="mlflow", cwd=outside / "mlflow", **options):
        wait_until(lambda: answers(f"http://127.0.0.1:{port}/health"))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
        printed = [*cli("run", suite, "--store", store)]
        assert "warning: bot" in printed[1] and "train.csv" in printed[1] and "not updated" not in printed[1]
        for model, flags in (("own", []), ("vendor", ["--max-error", 0.1, "--mlflow"])):
            printed += cli("export", "tiny", "--model", model, "--out", model, *flags, "--store", store)
            out, err = cli("predict", model, log, "--format", "jsonl")
            answered = list(map(json.loads, out.splitlines()))
            assert [each.pop("text") for each in answered] == [row[0] for row in logged]
            printed += [json.dumps(answered), err]
        # Its topics and examples are its answer, to whoever gave it the logs.
        out, err = cli("monitor", "vendor", log, "--time", "time", "--every", "week", "--store", store, expect=1)
        assert MARKER in err and "MLflow" not in err
    assert MARKER in str(sql(store, "SELECT reason FROM monitor_windows WHERE status = 'alarm'"))
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    printed += [out, *cli("store", "mirror", "--store", store)]
    printed += cli("store", "export", "results.duckdb", "--store", store)
    printed += cli("report", "--no-texts", "--out", "report.html", "--store", store)

    assert not [text for text in printed if MARKER in text]
    assert sorted(in_prefect(store, "SELECT state_name FROM flow_run")) == [("Alarm",), ("Completed",)]
    assert holding_the_marker(store / "artifacts") and holding_the_marker(store / "reports")
    assert holding_the_marker(outside, store / "prefect", store / "mlflow", store / "work") == []
