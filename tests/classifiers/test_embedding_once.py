"""No text goes through the same weights twice, and none is embedded that nothing reads."""

import shutil
from collections import Counter

import numpy as np
import pytest
from checkpoints import as_encoder, edit
from helpers import INTENTS, easy_rows, plan_of, record_run, sql, write_csv

import calibrant
from calibrant.models.encoders import SentenceEncoder
from calibrant.outputs.source import Role

TEXTS = [text for text, _ in easy_rows(20, seed=9)]
CONFIDENCES = "SELECT confidence FROM predictions WHERE model = ? ORDER BY eval_set, row"


@pytest.fixture
def embedded(monkeypatch):
    """Counts each list of texts that any sentence encoder is given."""
    chunks, seen = SentenceEncoder.chunks, Counter()

    def counting(self, examples, on_rows):
        seen[tuple(examples)] += 1
        return chunks(self, examples, on_rows)

    monkeypatch.setattr(SentenceEncoder, "chunks", counting)
    return seen


@pytest.fixture
def encoder(tiny_model, tmp_path):
    return as_encoder(shutil.copytree(tiny_model, tmp_path / "encoder"))


def suite(folder, encoder, kind):
    sizes = {"train": 100, "validation": 200, "test": 60}
    tables = {name: write_csv(folder / f"{name}.csv", easy_rows(sizes[name], seed)) for seed, name in enumerate(sizes)}
    intents = write_csv(folder / "intents.csv", [(name, name) for name in INTENTS], ("label", "description"))
    head = {"name": "head", "id": str(encoder), "finetune": "head"}
    zero_shot = {"name": "zero_shot", "id": str(encoder), "intents": intents}
    team = [head, {"name": "team", "combine": ["head"]}]
    return {
        "name": "s",
        "datasets": [{"name": "bot", "out_of_scope": "other", **tables}],
        "models": {"head": [head], "zero_shot": [zero_shot], "team": team}[kind],
        "reference_encoder": str(encoder),
        **{"methods": ["dac_plus"], "noise": {}, "oos_rate": 0.2, "resamples": 20},
    }


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["head", "zero_shot", "team"])
def test_one_encoder_under_a_head_and_as_reference_embeds_and_ships_once(kind, encoder, embedded, tmp_path):
    # The same weights under another fingerprint, which are therefore run apart.
    edit((twin := shutil.copytree(encoder, tmp_path / "twin")) / "config.json", note="a twin")
    content, found = suite(tmp_path, encoder, kind), {}
    for times, reference in enumerate((encoder, twin), 1):
        store, export = tmp_path / f"store-{times}", tmp_path / f"export-{times}"
        embedded.clear()
        record_run(content | {"reference_encoder": str(reference)}, store)
        calibrant.export("s", export, model=kind, accept_at=0.8, store=store)
        answers = calibrant.load(export).predict(TEXTS)
        assert max(count for texts, count in embedded.items() if len(texts) > 1) == times
        assert embedded[tuple((text,) for text in TEXTS)] == len(list(export.rglob("model.safetensors"))) == times
        stored = [row["confidence"] for row in sql(store, CONFIDENCES, kind)]
        found[times] = [*stored, *(each.confidence for each in answers)]
    assert np.std(found[1]) > 0.05 and found[1] == pytest.approx(found[2], abs=1e-4)


@pytest.mark.slow
def test_a_head_that_is_its_own_reference_is_converted_once_and_checked(encoder, tmp_path):
    record_run(suite(tmp_path, encoder, "head") | {"methods": ["ts"]}, store := tmp_path / "store")
    # Its run had no use for the noisy copies, which the head must now embed.
    for runtime in ("torch", "onnx"):
        calibrant.export("s", tmp_path / runtime, runtime=runtime, store=store)
    assert len(list((tmp_path / "onnx").rglob("*.onnx"))) == 1
    ours, converted = (calibrant.load(tmp_path / name).predict(TEXTS) for name in ("torch", "onnx"))
    assert [each.confidence for each in converted] == pytest.approx([each.confidence for each in ours], abs=1e-2)
    assert "worse" not in set(calibrant.check(tmp_path / "torch", "s", store=store)["verdict"])


@pytest.mark.parametrize("setting", [{"prefix": "query: "}, {"max_length": 8}, {"finetune": True}])
def test_a_model_that_embeds_otherwise_is_not_the_reference(setting, encoder, tmp_path):
    content = suite(tmp_path, encoder, "head")
    assert plan_of(content).checkpoints[0].outputs.origin.separate_reference is None
    content["models"][0] |= setting
    assert plan_of(content).checkpoints[0].outputs.origin.separate_reference.record.kind == "encoder"


def test_an_ood_sample_embeds_only_its_own_rows(encoder, tmp_path):
    def embedded_rows(**settings):
        content = suite(tmp_path, encoder, "head")
        content["datasets"].append("travel")
        content |= {"methods": ["dac"], "ood_sources": ["travel"], **settings}
        planned = plan_of(content).checkpoints[0]
        run = {texts for step in planned.steps if step.stage == "embed" for texts in step.sets}
        blocks = [rows.texts for rows in planned.sets if rows.role is Role.OOD_SOURCE and rows.texts in run]
        return [example for texts in blocks for example in planned.data.rows[texts].examples]

    whole = embedded_rows()
    assert len(whole) > 100 and embedded_rows(ood_sizes=[20, 50]) == whole[:50]
    assert embedded_rows(ood_sizes=20, ablations=[{"ood_sizes": 70}]) == whole[:70]
    assert embedded_rows(ood_sizes=20, ablations=[{"ood_sizes": 70, "ood_sources": "own"}]) == whole[:20]
