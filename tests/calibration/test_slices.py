"""Figures by slice, from a table to the views."""

import json
from collections import Counter

import duckdb
import numpy as np
import pandas
import pytest
from helpers import easy_rows, plan_of, record_run, run_steps, sql, tiny_suite, write_csv
from llm_server import llm_entry, stand_in
from scipy import stats
from sliced import HEADER, sliced_rows, sliced_suite

import calibrant
from calibrant.calibration.rules import LabelledEvidence
from calibrant.calibration.slices import _holm, _Line, _share
from calibrant.certificate import Certificate, Evidence
from calibrant.data import Reader
from calibrant.data.tables.own import OwnData
from calibrant.errors import InputError
from calibrant.flows.run.summary import summarise
from calibrant.metrics import ece
from calibrant.storage.results.database_file import export_database
from calibrant.storage.runs.slices import measure_run
from calibrant.storage.store import Store

ROWS = sliced_rows()
BY_CHANNEL = "FROM slices WHERE slice_by = 'channel' AND featured ORDER BY slice_number"


@pytest.fixture(scope="module")
def sliced(tmp_path_factory):
    """A store whose suite ran without slices, and then with them."""
    folder = tmp_path_factory.mktemp("sliced")
    record_run(sliced_suite(folder, ROWS, dataset={"slice": None}), store := folder / "store")
    suite = sliced_suite(folder, ROWS, dataset={"slice": ["channel", "language"]})
    assert not run_steps(suite, Store(store))
    return store, suite, record_run(suite, store)


def slices_of(content):
    """By column, each measured row's text and slice."""
    found = {}
    for data in (each.data for each in plan_of(content).checkpoints):
        for each in data.slicings:
            found[each.column] = [
                (text, each.names[number])
                for name, numbers in each.numbers.items()
                for (text,), number in zip(data.named[name].examples, numbers, strict=True)
            ]
    return found


def test_only_the_bad_slice_is_past_the_bound(sliced):
    found = sql(sliced[0], "SELECT slice, n, past_bound FROM slices ORDER BY slice")
    sizes = {name: sum(name in row[4:] for row in ROWS) for name in ("app", "de", "en", "phone", "web")}
    assert found == [{"slice": name, "n": n, "past_bound": name == "phone"} for name, n in sizes.items()]
    assert sql(sliced[0], "SELECT certified FROM certificates") == [{"certified": True}]


def test_a_slice_has_the_figures_of_its_own_predictions(sliced):
    for row in sql(sliced[0], BY_CHANNEL):
        own = sql(sliced[0], "FROM slice_predictions WHERE slice = ?", row["slice"])
        assert sorted(each["text"] for each in own) == sorted(each[0] for each in ROWS if each[4] == row["slice"])
        inside = [each for each in own if each["label"]]
        right = stats.binomtest(sum(each["correct"] for each in inside), len(inside))
        assert [row[f"accuracy{end}"] for end in ("", "_low", "_high")] == pytest.approx(
            [right.statistic, *right.proportion_ci()]
        )
        for name, column, rows in (("ece", "confidence", inside), ("traffic_ece", "traffic_confidence", own)):
            assert row[name] == pytest.approx(ece([each[column] for each in rows], [each["correct"] for each in rows]))
            assert row[f"{name}_low"] <= row[name] <= row[f"{name}_high"]


def test_the_slices_add_up_to_the_certificate(sliced):
    rows, (whole,) = sql(sliced[0], BY_CHANNEL), sql(sliced[0], "FROM certificates")
    totals = [sum(row[name] for row in rows) for name in ("n_decided", "n_accepted", "n_wrong")]
    assert totals == [whole[name] for name in ("n_certifying", "n_accepted", "n_wrong")]
    for row in rows:
        assert row["accepted"] == pytest.approx(row["n_accepted"] / row["n_decided"])
        assert row["accepted_error"] == pytest.approx(row["n_wrong"] / row["n_accepted"])
    # The worst of five slices.
    assert rows[2]["p_value"] == pytest.approx(5 * stats.binom.sf(rows[2]["n_wrong"] - 1, rows[2]["n_accepted"], 0.1))


def test_a_stated_share_weights_each_slice_as_the_whole_is(tmp_path):
    rows = [(*row[:3], 0.9 if row[1] == "other" and at % 9 == 0 else row[3], *row[4:]) for at, row in enumerate(ROWS)]
    rows = [(*row[:4], "strays" if row[1] == "other" else "others") for row in rows]
    record_run(sliced_suite(tmp_path, rows, oos_rate=0.3, max_error=None), tmp_path / "store")
    lines = sql(tmp_path / "store", "FROM certificates WHERE certified")
    assert len(lines) > 1
    for whole in lines:
        inside, outside = sql(tmp_path / "store", "FROM slices WHERE max_error = ? ORDER BY slice", whole["max_error"])
        assert 0.7 * inside["accepted"] + 0.3 * outside["accepted"] == pytest.approx(whole["test_accepted"])
        wrong = 0.7 * inside["accepted"] * inside["accepted_error"] + 0.3 * outside["accepted"]
        assert wrong / whole["test_accepted"] == pytest.approx(whole["test_error"]) and outside["accuracy"] is None
        assert 0 <= inside["p_value"] <= 1 and (not outside["n_accepted"] or 0 <= outside["p_value"] <= 1)


def test_a_slices_value_stays_in_the_store(sliced, tmp_path):
    store, _, run_id = sliced
    (warning,) = measure_run(Store(store), run_id)
    assert warning.message.startswith("1 slice(s) have clearly more errors") and "phone" not in str(warning)
    for with_texts, names in ((False, ["value 1", "value 2", "value 3"]), (True, ["web", "app", "phone"])):
        export_database(Store(store), path := tmp_path / f"{with_texts}.duckdb", with_texts)
        with duckdb.connect(path, read_only=True) as copy:
            assert copy.sql(BY_CHANNEL).df()["slice"].tolist() == names
            assert ("phone" in str(copy.sql("FROM stored.row_slices").fetchall())) == with_texts


def test_run_prints_the_slices_and_names_the_bad_one(sliced, cli, monkeypatch):
    store, suite, run_id = sliced
    monkeypatch.setattr("calibrant.api.run", lambda **_: summarise(Store(store), plan_of(suite), run_id, []))
    out, err = cli("run", "demo", "--store", store)
    assert "channel = web" in out and "certified" not in out
    assert "bot/vendor: channel = phone is clearly past the bound of 10.0%" in err and "web" not in err
    out, err = cli("run", "demo", "--store", store, "--format", "json")
    assert json.loads(out) and "channel = phone" in err


def test_a_merge_brings_the_slices(sliced, tmp_path):
    calibrant.merge(sliced[0], store=tmp_path / "other")
    for text in ("FROM slices ORDER BY ALL", "SELECT slice, text FROM slice_predictions ORDER BY ALL"):
        assert sql(tmp_path / "other", text) == sql(sliced[0], text) != []


def test_spellings_blanks_and_rare_values(tmp_path):
    spelt = ["Web", "Web", "web ", " WEB", "1", "1.0", "01", "", " ", "=1+1", "<b>app</b>"]
    meant = ["Web", "Web", "Web", "Web", "1", "1", "01", "(blank)", "(blank)", "=1+1", "<b>app</b>"]
    cells, names = [*spelt * 12, "fax", "someone@example.com"], [*meant * 12, *["(rare values)"] * 2]
    # Each text is in two channels.
    rows = [(*ROWS[at // 2][:4], cell) for at, cell in enumerate(cells)]
    suite = sliced_suite(tmp_path, rows)
    assert sorted(slices_of(suite)["channel"]) == sorted(zip((row[0] for row in rows), names, strict=True))
    assert any(each.message.startswith("2 value(s) of channel count together") for each in plan_of(suite).problems)


@pytest.mark.parametrize("column", ["user", "text"])
def test_ids_and_messages_make_no_slices(column, tmp_path):
    rows = [(*row[:4], f"user-{at // 2}") for at, row in enumerate([*ROWS[:300], *[ROWS[0]] * 30])]
    record_run(sliced_suite(tmp_path, rows, (*HEADER[:4], "user"), {"slice": column}), store := tmp_path / "store")
    assert not sql(store, "FROM stored.row_slices") and not sql(store, "FROM slices")
    (said,) = sql(store, "SELECT message FROM problems WHERE message LIKE 'nothing is sliced%'")
    assert "name a column with a few values" in said["message"]


def test_a_column_has_at_most_fifty_slices_and_the_rest(tmp_path):
    rows = [(*row[:4], f"shop {at % 70}") for at, row in enumerate(ROWS)]
    assert len({name for _, name in slices_of(sliced_suite(tmp_path, rows))["channel"]}) == 51


def test_a_misspelt_column_is_one_message(cli, tmp_path):
    table = write_csv(tmp_path / "answers.csv", ROWS, HEADER)
    said = cli("plan", "--predictions", table, "--slice", "chanel", "--store", tmp_path / "store", expect=2)
    assert "answers.csv: no column is called 'chanel'" in said and "'channel'" in said and "`slice`" in said


def test_an_expression_and_records_that_lack_its_key(tmp_path):
    records = [dict(zip(HEADER[:4], row, strict=False)) | {"meta": {"via": row[4]}} for row in ROWS[:200]]
    del records[0]["meta"]
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, records)))
    suite = sliced_suite(tmp_path, ROWS, dataset={"slice": "meta.via"})
    suite["models"][0]["predictions"] = str(tmp_path / "log.jsonl")
    expected = [(ROWS[0][0], "(blank)"), *((row[0], row[4]) for row in ROWS[1:200])]
    assert sorted(slices_of(suite)["meta.via"]) == sorted(expected)


@pytest.mark.parametrize(("of_log", "of_labels"), [((0, 2, 3, 4), (0, 1)), ((0, 2, 3), (0, 1, 4))])
def test_either_of_two_joined_tables_may_have_the_column(of_log, of_labels, tmp_path):
    def only(columns):
        return [[row[at] for at in columns] for row in ROWS[:200]], [HEADER[at] for at in columns]

    suite = sliced_suite(tmp_path, *only(of_log), {"traffic": write_csv(tmp_path / "labels.csv", *only(of_labels))})
    assert sorted(slices_of(suite)["channel"]) == sorted((row[0], row[4]) for row in ROWS[:200])


def own_tables(folder, model, **tables):
    header, rows = ("text", "label", "channel"), [(*row[:2], row[4]) for row in ROWS[:400]]
    files = {"with": write_csv(folder / "with.csv", rows, header)}
    files["without"] = write_csv(folder / "without.csv", easy_rows(90, seed=5))
    dataset = {"name": "bot", "out_of_scope": "other", "slice": "channel", **{k: files[v] for k, v in tables.items()}}
    models = [{"id": str(model), "finetune": "head"}]
    return tiny_suite(model, datasets=[dataset], models=models, methods=["ts"], resamples=20)


@pytest.mark.parametrize("tables", [{"file": "with"}, *({"train": "without", k: "with"} for k in ("test", "traffic"))])
def test_only_the_measured_rows_need_the_column_and_no_key_changes(tables, tiny_model, tmp_path):
    suite = own_tables(tmp_path, tiny_model, **tables)
    found = slices_of(suite)["channel"]
    assert len(found) > 70 and all(
        (text, name) in {(r[0], r[4]) for r in ROWS} or name[0] == "(" for text, name in found
    )
    plain = suite | {"datasets": [suite["datasets"][0] | {"slice": None}]}
    assert [step.outputs for step in plan_of(suite).steps] == [step.outputs for step in plan_of(plain).steps]


@pytest.mark.parametrize("key", ["test", "out_of_scope_file"])
def test_measured_rows_without_the_column_are_refused(key, tiny_model, tmp_path):
    with pytest.raises(InputError, match=r"without\.csv: no column is called 'channel'"):
        plan_of(own_tables(tmp_path, tiny_model, **{"train": "with", key: "without"}))


@pytest.mark.slow
def test_a_models_test_rows_and_their_noisy_copies_are_sliced(tiny_model, tmp_path):
    record_run(own_tables(tmp_path, tiny_model, train="without", test="with"), store := tmp_path / "store")
    sizes = "SELECT slice, count(*) AS n FROM slice_predictions WHERE eval_set = ? GROUP BY ALL ORDER BY ALL"
    assert sql(store, sizes, "keyboard-3") == sql(store, sizes, "test")
    rows, (whole,) = sql(store, BY_CHANNEL), sql(store, "FROM summary")
    inside = {row["slice"]: row["n"] for row in sql(store, sizes, "test")}
    accuracy = np.average([row["accuracy"] for row in rows], weights=[inside[row["slice"]] for row in rows])
    assert len(rows) == 3 and accuracy == pytest.approx(whole["accuracy"]) and rows[0]["n"] == rows[0]["n_decided"]


def test_a_hub_datasets_rows_carry_the_column(tmp_path):
    (folder := tmp_path / "some/chats/plain_text").mkdir(parents=True)
    pandas.DataFrame(ROWS[:100], columns=HEADER).to_parquet(folder / "train.parquet")
    test = OwnData("t", "train", hub="some/chats", slice=["channel"]).load(Reader(tmp_path)).test
    assert {(*text, *cells) for text, cells in zip(test.examples, test.slices, strict=True)} < {r[::4] for r in ROWS}


@pytest.mark.slow
def test_every_kind_of_classifier_with_groups_and_blank_labels(tiny_model, tmp_path):
    rows = [(*row[:5], f"user {at // 3}") for at, row in enumerate(ROWS[:330])]
    rows = [(row[0], "", *row[2:4], "fax", row[5]) if at < 12 else row for at, row in enumerate(rows)]
    tables = {
        "train": write_csv(tmp_path / "train.csv", easy_rows(60, seed=5)),
        "traffic": str(tmp_path / "answers.csv"),
    }
    suite = sliced_suite(tmp_path, rows, (*HEADER[:5], "user"), tables | {"group": "user"}, max_error=0.45)
    suite |= {"reference_encoder": str(tiny_model), "methods": ["uncalibrated"], "noise": {}, "resamples": 20}
    with stand_in() as server:
        llm = llm_entry(tmp_path, server.url)
        described = {"name": "described", "id": str(tiny_model), "intents": llm["intents"]}
        suite["models"] += [llm, described, {"name": "team", "combine": ["vendor"]}]
        record_run(suite, store := tmp_path / "store")
    wholes = sql(store, "FROM certificates")
    assert len(wholes) == 4 and sum(each["certified"] for each in wholes) > 2
    for whole in wholes:
        found = {row["slice"]: row for row in sql(store, "FROM slices WHERE model = ?", whole["model"])}
        assert {name: row["n"] for name, row in found.items()} == Counter(row[4] for row in rows)
        if whole["certified"]:
            assert sum(row["n_wrong"] for row in found.values()) == whole["n_wrong"]
            assert found["fax"]["n_wrong"] == found["fax"]["n_accepted"] and found["fax"]["accuracy"] is None


def p_value(wrong, groups):
    rows = np.ones(len(wrong), bool)
    test = LabelledEvidence(Evidence(rows * 1.0, None, ~rows), wrong, rows, ~rows, groups)
    return _Line(Certificate(True, 0.5, 0.0, max_error=0.1), test, None, rows).on(rows)["p_value"]


def test_users_who_err_together_name_no_slice_by_chance():
    """Five slices of 30 users each, all right at the bound. One user in eight is wrong four times in five."""
    generator, named, covered = np.random.default_rng(0), {True: 0, False: 0}, []
    for _ in range(200):
        groups = [np.repeat(np.arange(30), generator.geometric(1 / 8, 30)) for _ in range(5)]
        wrong = [generator.random(len(each)) < 0.8 * (generator.random(30) < 1 / 8)[each] for each in groups]
        for allows in named:
            found = [p_value(*each) for each in zip(wrong, groups if allows else [None] * 5, strict=True)]
            named[allows] += min(_holm(np.array(found))) <= 0.05
        ends = _share("error", wrong[0], np.ones(len(wrong[0])), groups[0])
        covered.append(ends["error_low"] <= 0.1 <= ends["error_high"])
    assert named[True] <= 10 < 60 < named[False] and np.mean(covered) > 0.85


def test_many_users_can_show_what_one_cannot():
    wrong = np.arange(300) % 3 == 0
    assert p_value(wrong, np.zeros(300, int)) > 0.05 > 1e-6 > p_value(wrong, np.arange(300) // 5)
    assert p_value(wrong, np.arange(300)) == p_value(wrong, None)
