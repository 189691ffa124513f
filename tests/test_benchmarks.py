import json
import re
import subprocess
import sys
from itertools import permutations

import duckdb
import numpy as np
import pytest
from helpers import ROOT, SHARED, needs_shared, record_run, sql
from ruamel.yaml import YAML

from calibrant.calibration.figures import Figure, verdict, worsening

BARE_IMAGE = """
import runpy, sys
absent = "accelerate datasets duckdb faiss mlflow pandas prefect pyarrow pydantic scipy sklearn"
sys.modules.update(dict.fromkeys(absent.split()))
runpy.run_module("benchmarks.gpu", run_name="__main__")
"""


@pytest.mark.slow
def test_the_gpu_check_needs_only_torch_transformers_and_numpy():
    done = subprocess.run([sys.executable, "-c", BARE_IMAGE, "--rehearse"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("\n|") == 8 and "accelerate is missing" in done.stdout


@pytest.mark.slow
@needs_shared
def test_the_papers_tables_come_from_the_store_beside_the_published_figures(tiny_model, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setenv("CALIBRANT_STORE", str(tmp_path))
    from benchmarks import kept, paper, study

    monkeypatch.setattr(study, "run", lambda file: record_run(json.loads(file.read_text()), tmp_path, SHARED / "data"))
    suites = study.SUITES
    monkeypatch.setattr(study, "SUITES", tmp_path)

    def tables(name):
        content = YAML(typ="safe").load(suites / f"{name}.yaml")
        dataset = content["datasets"][0]
        small = {"name": dataset if isinstance(dataset, str) else dataset["name"], "limit": 300}
        model = {"id": str(tiny_model), "epochs": 1, "max_length": 16}
        for ablation in content.get("ablations", [])[:1]:
            ablation |= {"ood_sources": ["qqp"], "ood_sizes": [20, 40]}
        content |= {"name": name, "datasets": [small], "models": [model], "resamples": 20, "ood_sizes": 40}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(content))
        study.of_suite(name).save(tmp_path / "kept")
        return paper.own_tables(kept.Study.load(name, tmp_path / "kept"))

    def stored(suite, method, eval_set, metric):
        condition = "(suite, method, eval_set, metric, ablation) = (?, ?, ?, ?, false)"
        (row,) = sql(tmp_path, f"FROM results WHERE {condition}", suite, method, eval_set, metric)
        return "{:.1f} ({:.1f}–{:.1f})".format(*(100 * row[name] for name in ("value", "low", "high")))

    found = tables("paper-sst2") | tables("paper-clinc-bert")
    assert stored("paper-sst2", "ts", "keyboard-2", "ece") in re.search(r"\| keyboard 2 .*", found["paper-sst2"])[0]
    assert stored("paper-sst2", "dac", "noise_mean", "ece") in found["paper-sst2-distances"]
    auroc = stored("paper-clinc-bert", "dac", "out_of_scope", "auroc")
    assert f"| dac | {auroc}; paper's 97.2 is above |" in found["paper-clinc-bert"]


def test_the_tables_of_the_evidence_are_those_of_its_kept_figures(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks.evidence import rewritten_pages
    from benchmarks.kept import kept_studies

    assert kept_studies()
    for page, text in rewritten_pages().items():
        assert page.read_text("utf-8") == text, f"run `make paper` to rewrite {page.name}"


def test_every_study_is_kept_and_every_marked_table_comes_from_one(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import evidence, kept

    studies = {study.name: study for study in kept.kept_studies()}
    assert studies.keys() == set(evidence.NAMES)
    for page, module in evidence.PAGES.items():
        marks = re.findall(r"<!-- ([\w-]+) -->", (ROOT / "docs/evidence" / page).read_text("utf-8"))
        assert set(marks) - {"end"} == module.tables(studies).keys(), page


def test_the_kept_gaps_of_every_study_can_be_queried_as_the_page_says(monkeypatch):
    monkeypatch.chdir(ROOT)
    queries = re.findall(r"```sql\n(.*?)```", (ROOT / "docs/evidence/paper.md").read_text("utf-8"), re.DOTALL)
    (of_gaps,) = (query for query in queries if "gaps.parquet" in query)
    assert {"paper-imdb", "paper-snli-seed-2"} <= {suite for suite, *_ in duckdb.sql(of_gaps).fetchall()}


def test_one_query_reads_the_kept_figures_of_every_study(monkeypatch):
    monkeypatch.chdir(ROOT)
    found = duckdb.sql("SELECT suite, distance, ood_source, ood_size FROM 'docs/evidence/figures/*/results.parquet'")
    assert {("combining", None, None, None), ("paper-sst2", "gmm", "clinc", 1000)} <= set(found.fetchall())


@pytest.mark.parametrize("metric", ["ece", "auroc"])
def test_a_kept_gap_is_the_paired_gap_either_way_round(metric, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks.kept import Cell, Study

    chance, key = np.random.default_rng(0), ("test", metric)
    figures = {
        Cell("d", "m", "standard", name): Figure(*key, 100, value, chance.normal(value + 0.01, 0.01, 200))
        for name, value in (("a", 0.2), ("b", 0.3), ("c", 0.205))
    }
    Study.of("s", {cell: {key: figure} for cell, figure in figures.items()}, {}).save(tmp_path)
    study = Study.load("s", tmp_path)
    for ours, theirs in permutations(figures, 2):
        gap, pair = study.gap(ours, theirs, key), (figures[ours], figures[theirs])
        assert [gap["gap"], gap["low"], gap["high"]] == pytest.approx(worsening(*pair), abs=1e-6)
        assert gap["verdict"] == verdict(*pair)
