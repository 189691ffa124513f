"""The contract that every kind of classifier keeps, from a suite's entry to a served decision."""

import pickle
import shutil
from random import Random
from urllib.parse import urlsplit

import numpy as np
import pytest
from checkpoints import as_setfit
from filelock import FileLock
from helpers import (
    INTENTS,
    built_once,
    easy_rows,
    plan_of,
    record_run,
    save_bayes,
    saved_arrays,
    sql,
    with_answers,
    write_csv,
)
from llm_server import llm_entry, stand_in
from sklearn.linear_model import LogisticRegression

import calibrant
from calibrant.calibration.partition import Partition
from calibrant.catalogue import CLASSIFIERS
from calibrant.dashboards.figures import write_figures
from calibrant.dashboards.report import build_report
from calibrant.errors import InputError
from calibrant.models.formats import ENCODER, ModelRecord, open_model
from calibrant.monitoring.logs import LogFormat, read_logs
from calibrant.outputs.source import Role
from calibrant.storage.runs.resolve import open_outputs
from calibrant.storage.store import Store

KINDS = ("fine_tuned", "ready", "head", "setfit", "zero_shot", "custom", "predictions", "combined", "outputs")
ALL_KINDS = (*KINDS, "llm")
WITH_A_MODEL = [kind for kind in KINDS if kind not in ("custom", "outputs")]
THAI = ("ยกเลิก", "โรงแรม", "คืนเงิน")


def traffic():
    """Frequent texts, training phrases, and a script that the tokenizer cannot read."""
    chance, pool = Random(0), [*easy_rows(300)[:30], *easy_rows(400, seed=1)]
    frequent = chance.choices(pool, [1 / rank for rank in range(1, len(pool) + 1)], k=500)
    return [*frequent, *easy_rows(300, seed=2), *((f"{chance.choice(THAI)}{'ก' * n}", "cancel") for n in range(60))]


@pytest.fixture(scope="session")
def kinds(tmp_path_factory, tiny_model):
    """A store with a run of each kind, under that kind's name, and each run's suite."""

    def build(folder):
        rows, store = easy_rows(300), folder / "store"
        tables = {
            "train": write_csv(folder / "train.csv", rows),
            "traffic": write_csv(folder / "traffic.csv", traffic()),
        }
        suites = {}

        def run(name, model, dataset=tables | {"out_of_scope": "other"}, **settings):
            content = {"name": name, "datasets": [{"name": "bot", **dataset}], "models": [model], "resamples": 20}
            suites[name] = content | {"methods": ["dac_plus"], "max_error": 0.2} | settings
            record_run(suites[name], store)

        run("fine_tuned", {"id": str(tiny_model), "learning_rate": 0.01, "epochs": 5, "precision": "float32"})
        (trained,) = store.glob("artifacts/checkpoint/*")
        run("ready", {"id": str(shutil.copytree(trained, folder / "ready"))})
        run("head", {"id": str(tiny_model), "finetune": "head"})
        texts, labels = zip(*(row for row in rows if row[1] != "other"), strict=True)
        embeddings = open_model(tiny_model, ModelRecord("", 32, kind=ENCODER.name)).outputs([(t,) for t in texts])
        head = LogisticRegression(C=100, max_iter=1000).fit(embeddings["embeddings"], labels)
        run(
            "setfit", {"id": str(as_setfit(shutil.copytree(tiny_model, folder / "setfit"), head)), "trust_pickle": True}
        )
        # A random encoder knows a text only by its words, so a few messages describe each intent.
        described = write_csv(folder / "intents.csv", [row[::-1] for row in rows[30:150]], ("label", "description"))
        sample = {"traffic": tables["traffic"], "out_of_scope": "other"}
        run("zero_shot", {"id": str(tiny_model), "intents": described}, sample, max_error=0.4)
        run("custom", {"kind": f"{save_bayes(folder)}:NaiveBayes", "alpha": 0.5})
        table = {"predictions": write_csv(folder / "answers.csv", with_answers(traffic()))}
        run(
            "predictions", table, {"train": tables["train"], "out_of_scope": "other"}, reference_encoder=str(tiny_model)
        )
        team = [{"combine": ["small"], "ask": {"small": 0.5}}, {"name": "small", "id": str(folder / "ready")}]
        run("combined", None, models=team, reference_encoder=str(tiny_model))
        np.savez(folder / "outputs.npz", **saved_arrays())
        run("outputs", {"outputs": str(folder / "outputs.npz")}, {}, oos_rate=0.2)
        with stand_in() as server:
            run("llm", llm_entry(folder, server.url), reference_encoder=str(tiny_model))
        return suites

    folder, suites = built_once(tmp_path_factory, "kinds", build)
    return folder / "store", suites


@pytest.fixture
def served(kind, kinds):
    """An LLM's server, where its run found it."""
    if kind != "llm":
        yield
        return
    with FileLock(kinds[0].with_name("llm.lock")), stand_in(urlsplit(kinds[1][kind]["models"][0]["endpoint"]).port):
        yield


def test_every_registered_kind_is_under_test(kinds):
    assert {key for suite in kinds[1].values() for key in suite["models"][0]} >= set(CLASSIFIERS.names())


@pytest.mark.parametrize("kind", ALL_KINDS)
@pytest.mark.usefixtures("served")
def test_a_run_stores_what_its_checkpoint_declares_and_records_its_plan(kind, kinds):
    store, content = Store(kinds[0]), kinds[1][kind]
    plan, run = plan_of(content, artifacts=store.artifacts), open_outputs(kind, store.root, {})
    assert plan.missing(store.artifacts) == [] and run.record == plan.checkpoints[0].record
    for rows in run.source.sets:
        columns = (
            run.source.train_columns if rows.role is Role.TRAIN else run.source.columns - {"chance", "probabilities"}
        )
        assert {len(rows.read(column)) for column in columns} == {len(rows.labels)}
    assert run.source.named("test").read("logits").shape[1] == len(run.source.classes.names)
    (row,) = sql(store.root, "FROM checkpoints WHERE suite = ?", kind)
    assert row["model_fingerprint"] and row["model_id"] == plan.suite.models[0].location


@pytest.mark.parametrize(
    ("kind", "runtime"),
    [
        *((kind, "torch") for kind in KINDS),
        pytest.param("llm", "torch", marks=pytest.mark.slow),
        *(pytest.param(k, "onnx", marks=pytest.mark.slow) for k in WITH_A_MODEL),
        *(pytest.param(k, "onnx-int8", marks=pytest.mark.slow) for k in WITH_A_MODEL),
    ],
)
@pytest.mark.usefixtures("served")
def test_predict_on_the_certifying_rows_gives_the_certificates_counts(kind, runtime, kinds, tmp_path):
    written = calibrant.export(kind, tmp_path / "bot", store=kinds[0], runtime=runtime)
    certificate, bot, source = (
        written.certificate,
        calibrant.load(written.folder),
        open_outputs(kind, kinds[0], {}).source,
    )
    partition, names = Partition.of(source), np.array([*source.classes.names, "no label"])

    def column(name):
        return np.concatenate(
            [np.asarray(rows.read(name))[mask] for rows, mask in partition.by_set(partition.certifying)]
        )

    def answer(rows):
        if kind == "outputs":
            return bot.predict_outputs(column("logits")[rows], column("embeddings")[rows])
        given = (
            {"predicted": names[column("logits").argmax(1)], "scores": column("score")} if kind == "predictions" else {}
        )
        return bot.predict(column("texts")[rows], **{name: values[rows] for name, values in given.items()})

    labels = names[partition.labels[partition.certifying]]
    assert certificate.certified and certificate.n_certifying == len(labels) and certificate.n_accepted > 100
    for batches in (1, 7):
        order = np.random.default_rng(batches).permutation(len(labels))
        answers = [each for rows in np.array_split(order, batches) for each in answer(rows)]
        right = [
            each.label == label for each, label in zip(answers, labels[order], strict=True) if each.decision == "accept"
        ]
        assert (len(right), right.count(False)) == (certificate.n_accepted, certificate.n_wrong)
    if kind in ("fine_tuned", "ready", "head", "setfit", "zero_shot"):
        assert certificate.n_unreadable > 15 and "accept" not in {each.decision for each in bot.predict(THAI)}
        with pytest.raises(InputError, match="cannot read"):
            bot.predict_outputs(np.zeros((1, len(INTENTS))))
    if runtime == "torch":
        (viewed,) = sql(kinds[0], "FROM thresholds WHERE suite = ?", kind)
        assert {name: viewed[name] for name in certificate.to_json()} == pytest.approx(certificate.to_json())


@pytest.mark.slow
@pytest.mark.parametrize("kind", [kind for kind in ALL_KINDS if kind != "outputs"])
@pytest.mark.usefixtures("served")
def test_an_export_needs_no_store_and_is_checked_and_monitored(kind, kinds, tmp_path):
    written = calibrant.export(kind, tmp_path / "written", store=kinds[0]).folder
    folder = written.rename(tmp_path / "moved")
    assert str(kinds[0].parent) not in (folder / "calibrant.json").read_text()
    bot = pickle.loads(pickle.dumps(calibrant.load(folder, log=tmp_path / "logs")))
    rows = with_answers(traffic()[300:700])
    texts, _, predicted, scores = map(list, zip(*rows, strict=True))
    answers = bot.predict(texts, **({"predicted": predicted, "scores": scores} if bot.answerer.takes else {}))
    accepted = np.mean([each.decision == "accept" for each in answers])
    assert accepted > 0.1 and not any(each.down for each in answers)

    with read_logs(tmp_path / "logs", bot, LogFormat(), print) as logs:
        assert sum(int(each["accepted"].sum()) for each in logs.scan()) == round(accepted * len(rows))
    checked = calibrant.check(folder, kind, store=kinds[0])
    assert checked.paired.all() and checked.old.tolist() == pytest.approx(checked.new.tolist())


@pytest.mark.slow
def test_saved_outputs_get_seeds_a_report_and_latex(tmp_path):
    arrays = saved_arrays(sizes=((200, 0), (300, 100), (300, 100)))
    np.savez(
        tmp_path / "outputs.npz", **{k: v for k, v in arrays.items() if "train" not in k and "embeddings" not in k}
    )
    content = {
        "name": "s",
        "datasets": ["mine"],
        "models": [{"outputs": str(tmp_path / "outputs.npz")}],
        "resamples": 20,
    }
    record_run(content | {"seeds": [0, 1, 2]}, tmp_path / "store")
    rows = sql(tmp_path / "store", "FROM over_seeds WHERE eval_set = 'test' AND metric = 'nll'")
    spread = {row["method"]: row["spread"] for row in rows}
    assert spread.keys() == {"uncalibrated", "ts", "dac_plus"} and spread["uncalibrated"] == 0 < spread["ts"]
    write_figures(tmp_path / "figures", build_report(Store(tmp_path / "store")))
    assert any("dac\\_plus" in path.read_text() for path in (tmp_path / "figures").rglob("*.tex"))

    record_run(content, tmp_path / "store")
    of_file = calibrant.compare(tmp_path / "outputs.npz").set_index(["method", "eval_set", "metric"])["value"]
    for row in sql(tmp_path / "store", "FROM results"):
        assert row["value"] == pytest.approx(of_file[row["method"], row["eval_set"], row["metric"]], abs=1e-5)
    with pytest.raises(InputError, match="for seeds, run a suite"):
        calibrant.compare(tmp_path / "outputs.npz", seed=2)


def test_a_key_of_another_kind_is_named():
    with pytest.raises(InputError, match="epochs goes with id, and this entry has outputs"):
        plan_of({"name": "s", "datasets": ["mine"], "models": [{"outputs": "a.npz", "epochs": 2}]})
