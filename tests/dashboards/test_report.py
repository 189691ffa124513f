"""The report's content and its command. test_report_pages.py looks at it in a browser."""

import itertools
import os
import shlex
from xml.etree import ElementTree

import numpy as np
import pytest
import vl_convert
from helpers import HOSTILE, made_up_run, sql
from starlette.testclient import TestClient

import calibrant
from calibrant.dashboards.charts import COLOURS, fitted_to
from calibrant.dashboards.figures import write_figures
from calibrant.dashboards.markup import latex_table, markdown_table
from calibrant.dashboards.report import build_report
from calibrant.errors import InputError
from calibrant.flows.servers import apps
from calibrant.storage.store import Store


@pytest.mark.parametrize(("suite", "selectors"), [("bot", {}), ("tiny", {}), (HOSTILE, {"seed": 0})])
@pytest.mark.slow
def test_its_certificates_are_those_of_the_command(busy_store, suite, selectors):
    stored = sql(busy_store, "FROM certificates WHERE suite = ? ORDER BY max_error", suite)
    asked = calibrant.thresholds(suite, method="best", store=busy_store, **selectors)
    assert len(stored) in ((1,) if suite == "tiny" else (8, 9, 10)) and any(row["certified"] for row in stored)
    for name in ("max_error", "accept_at", "test_accepted", "test_error"):
        np.testing.assert_array_equal(np.array([row[name] for row in stored], float), asked[name].astype(float))


@pytest.mark.slow
def test_the_next_step_exports_the_certificate_that_is_shown(cli, busy_store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (block,) = (block for block in build_report(Store(busy_store), HOSTILE).blocks() if block.about.name == "next")
    (command,) = (row["text"] for row in block.rows if row["style"] == "command")
    cli(*shlex.split(command)[1:])
    shown = sql(busy_store, "FROM certificates WHERE suite = ? AND certified ORDER BY max_error", HOSTILE)[0]
    assert calibrant.load(next(tmp_path.glob("bot-*"))).manifest.thresholds.accept_at == shown["accept_at"]


@pytest.mark.slow
def test_accepting_all_of_the_traffic_risks_its_wrong_and_its_out_of_scope_rows(busy_store):
    accuracy = sql(busy_store, "SELECT accuracy FROM summary WHERE suite = 'tiny'")[0]["accuracy"]
    ends = sql(busy_store, "SELECT risk FROM traffic_risk_coverage WHERE suite = 'tiny' AND coverage > 0.999999")
    assert [row["risk"] for row in ends] == pytest.approx([1 - 0.78 * accuracy] * 4)


@pytest.mark.slow
def test_the_named_query_of_mistakes_has_the_latest_runs_own_texts(busy_store):
    found = calibrant.sql("mistakes", store=busy_store)
    assert set(found["suite"]) == {HOSTILE} and {"test", "voice-2"} <= set(found["eval_set"])
    assert not any(name.startswith("keyboard") for name in found["eval_set"])
    assert found["model"].notna().all()


@pytest.mark.slow
def test_no_texts(cli, busy_store, tmp_path):
    for flags in ([], ["--no-texts"]):
        cli("report", "--store", busy_store, "--out", tmp_path / "report.html", *flags)
        page = (tmp_path / "report.html").read_text()
        assert [word in page for word in ("secret \\u003c", "cruise")] == [not flags] * 2


def test_it_is_served_only_at_the_printed_address(finished, monkeypatch):
    monkeypatch.setenv("CALIBRANT_STORE", str(finished.store))
    monkeypatch.setenv("CALIBRANT_REPORT_TOKEN", "abc")
    client = TestClient(apps.report(), "http://127.0.0.1:8050")
    assert "Which method?" in client.get("/?token=abc&x=1").text
    assert client.get("/other?token=abc").status_code == 404
    for wrong in ("/", "/?token=ab", "/?token=abcé"):
        assert client.get(wrong).status_code == 403
    for header in ({"Host": "other.test:8050"}, {"Origin": "http://other.test"}):
        assert client.get("/?token=abc", headers=header).status_code == 403


def test_a_report_replaces_only_a_report(cli, finished, tmp_path):
    (page := tmp_path / "index.html").write_text("<title>mine</title>")
    flags = "report", "--store", finished.store, "--out", page
    assert "not a report" in cli(*flags, expect=2) and page.read_text() == "<title>mine</title>"
    page.unlink()
    cli(*flags)
    page.chmod(0o644)
    cli(*flags)
    assert page.stat().st_mode & 0o777 == 0o600


def test_figures_replace_only_unedited_figures(finished, tmp_path):
    report = build_report(Store(finished.store))
    for section in report.pages[0].sections:
        section.blocks[:] = [block for block in section.blocks if block.kind == "table"]
    assert write_figures(tmp_path, report) == write_figures(tmp_path, report)
    table = min(tmp_path.glob("*.tex"))
    table.write_text(edited := table.read_text().replace("toprule", "hline"))
    with pytest.raises(InputError, match=table.name):
        write_figures(tmp_path, report)
    assert table.read_text() == edited


@pytest.mark.slow
def test_files_of_an_earlier_run_are_named(tmp_path, caplog):
    def write(dataset):
        made_up_run(tmp_path / "store", [{"dataset": dataset, "value": 0.1}], resamples=0)
        report = build_report(Store(tmp_path / "store"))
        for section in report.pages[0].sections:
            section.blocks[:] = [block for block in section.blocks if block.about.name == "leaderboard"]
        write_figures(tmp_path / "paper", report)

    write("dropped")
    outdated = sorted(path.name for path in (tmp_path / "paper").iterdir())
    (tmp_path / "paper" / outdated[0]).with_suffix(".txt").write_text("My notes.")
    assert not caplog.messages
    write("kept")
    (warning,) = caplog.messages
    assert warning.endswith(": " + ", ".join(outdated)) and (tmp_path / "paper" / outdated[0]).exists()


def test_a_place_that_cannot_be_written_gets_one_line(cli, finished, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    flags = ("report", "--store", finished.store, "--out", tmp_path / "report.html")
    assert "is a file; give --figures a folder" in cli(*flags, "--figures", tmp_path / "file", expect=2)

    def refuse(*_):
        raise PermissionError(13, "Permission denied")

    # Root may write anywhere, whatever a folder's mode.
    monkeypatch.setattr(os, "fsync", refuse)
    assert "(Permission denied); give --out another place" in cli(*flags, expect=2)


# Machado, Oliveira and Fernandes (2009): normal sight, protanopia, deuteranopia and tritanopia, on linear RGB.
@pytest.mark.parametrize(
    "sight",
    [
        np.eye(3),
        [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
        [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
        [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
    ],
)
def test_the_methods_colours_stay_apart(sight):
    to_xyz = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])

    def lab(colour):
        linear = (np.array(list(bytes.fromhex(colour[1:]))) / 255) ** 2.2
        x, y, z = np.cbrt(np.maximum(to_xyz @ np.clip(sight @ linear, 0, 1) / to_xyz.sum(1), 0.0026))
        return np.array([116 * y - 16, 500 * (x - y), 200 * (y - z)])

    assert min(np.linalg.norm(lab(a) - lab(b)) for a, b in itertools.combinations(COLOURS.values(), 2)) > 18


def test_a_runs_table_has_the_score_that_chose_with_margins_and_row_counts(finished):
    lines = {line.split()[0]: line for line in finished.out.splitlines() if line.strip()}
    (chosen,) = sql(finished.store, "FROM summary WHERE chosen")
    (accuracy, *_) = (row for row in finished.figures if (row["eval_set"], row["metric"]) == ("test", "accuracy"))
    margin = max(accuracy["high"] - accuracy["value"], accuracy["value"] - accuracy["low"])
    rows = sql(finished.store, "SELECT n FROM row_sets WHERE row_set = 'test'")[0]["n"]
    assert lines[chosen["series"]].split()[-1] == f"{100 * chosen['validation_brier']:.1f}"
    assert lines["95%"].split()[2] == f"{100 * margin:.1f}" and lines["rows"].split()[1] == str(rows)


@pytest.mark.slow
def test_figure_files_stay_in_their_folder(cli, busy_store, tmp_path):
    cli("report", "--store", busy_store, "--suite", HOSTILE, "--figures", tmp_path / "figures")
    files = list((tmp_path / "figures").iterdir())
    assert {path.suffix for path in files} == {".pdf", ".png", ".tex", ".md"}
    assert all(path.read_bytes()[:4] in (b"%PDF", b"\x89PNG") for path in files if path.suffix in (".pdf", ".png"))
    assert not any(path.stat().st_mode & 0o077 for path in files)
    assert not any("<script>" in path.read_text() for path in files if path.suffix in (".tex", ".md"))


def test_tables_escape_users_text():
    lines = [["a_b", "50%"], ["x|y\nz", r"\input{x} & _i_"]]
    assert markdown_table(lines).splitlines()[2] == r"| x\|y z | \\input{x} \& \_i\_ |"
    assert latex_table(lines).splitlines()[4] == r"x\textbar{}y z & \textbackslash{}input\{x\} \& \_i\_ \\"


@pytest.mark.slow
def test_every_series_of_a_chart_can_be_told_apart(tmp_path):
    trainings = ["standard", *(f"label_smoothing(alpha=0.{number},which_has_a_long_name=1)" for number in range(9))]
    rows = [
        {"training": training, "method": method, "eval_set": f"drop-{level}", "noise": "drop", "noise_level": level}
        for training, method, level in itertools.product(trainings, ("ts", "mine"), (1, 2))
    ]
    made_up_run(tmp_path, [row | {"value": number / 100} for number, row in enumerate(rows)], resamples=0)
    (block,) = (block for block in build_report(Store(tmp_path)).blocks() if block.about.name == "noise")
    spec = fitted_to(block.spec, block.rows)
    line, marks = (layer["encoding"] for layer in spec["spec"]["layer"])
    for encoding, channel in ((line, "strokeDash"), (marks, "shape")):
        looks = zip(encoding["color"]["scale"]["range"], map(str, encoding[channel]["scale"]["range"]), strict=True)
        assert len(set(looks)) == 20
    drawn = ElementTree.fromstring(vl_convert.vegalite_to_svg(spec | {"data": {"values": block.rows}}))
    texts = ["".join(each.itertext()).replace(" ", "") for each in drawn.findall(".//{*}text")]
    assert {row["series"].replace(" ", "") for row in block.rows} <= set(texts)
    assert [text for text in texts if text.isdigit()] == ["1", "2"]
    assert "(label_smoothing(alpha=0.0," in {line.text for line in drawn.findall(".//{*}tspan")}


@pytest.mark.slow
def test_tables_compile_whatever_the_names_hold(compile_latex, tmp_path):
    latin = "".join(map(chr, range(1, 0x180)))
    names = ["a_b % & # ^ ~ \\ $ { }", "[1] *", "Größe café", "φ Привет 日本語 🙂", "e\u0301", "model", latin]
    rows = [{"dataset": a, "method": b, "metric": a, "value": 0.1} for a, b in itertools.product(names, names)]
    made_up_run(tmp_path / "store", rows, resamples=0)
    report = build_report(Store(tmp_path / "store"))
    for section in report.pages[0].sections:
        section.blocks[:] = [block for block in section.blocks if block.about.name == "main-table"]
    write_figures(tmp_path / "paper", report)
    (table,) = (tmp_path / "paper").glob("*.tex")
    assert "Größe café" in table.read_text() and "Too few datasets" in table.read_text()
    compile_latex([table])


def test_an_empty_store(cli, tmp_path):
    Store(tmp_path).create()
    assert "has no results yet; run a suite" in cli("report", "--store", tmp_path, expect=2)
