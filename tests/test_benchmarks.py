import re
import subprocess
import sys

import pytest
from helpers import ROOT, SHARED, needs_shared, record_run, sql
from ruamel.yaml import YAML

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
    assert done.stdout.count("\n|") == 6 and "accelerate is missing" in done.stdout


@pytest.mark.slow
@needs_shared
def test_the_papers_tables_come_from_the_store_beside_the_published_figures(tiny_model, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setenv("CALIBRANT_STORE", str(tmp_path))
    from benchmarks.paper import tables_of
    from benchmarks.study import SUITES, stored_cells

    def tables(name):
        content = YAML(typ="safe").load(SUITES / f"{name}.yaml")
        dataset = content["datasets"][0]
        small = {"name": dataset if isinstance(dataset, str) else dataset["name"], "limit": 300}
        model = {"id": str(tiny_model), "epochs": 1, "max_length": 16}
        for ablation in content.get("ablations", [])[:1]:
            ablation |= {"ood_sources": ["qqp"], "ood_sizes": [20, 40]}
        content |= {"name": name, "datasets": [small], "models": [model], "resamples": 20, "ood_sizes": 40}
        record_run(content, tmp_path, SHARED / "data")
        return tables_of(name, stored_cells(SUITES / f"{name}.yaml"))

    def stored(suite, method, eval_set, metric):
        condition = "(suite, method, eval_set, metric, ablation) = (?, ?, ?, ?, false)"
        (row,) = sql(tmp_path, f"FROM results WHERE {condition}", suite, method, eval_set, metric)
        return "{:.1f} ({:.1f}–{:.1f})".format(*(100 * row[name] for name in ("value", "low", "high")))

    found = tables("paper-sst2") | tables("paper-clinc-bert")
    assert stored("paper-sst2", "ts", "keyboard-2", "ece") in re.search(r"\| keyboard 2 .*", found["paper-sst2"])[0]
    assert stored("paper-sst2", "dac", "noise_mean", "ece") in found["paper-sst2-distances"]
    auroc = stored("paper-clinc-bert", "dac", "out_of_scope", "auroc")
    assert f"| dac | {auroc}; paper 97.2, above |" in found["paper-clinc-bert"]
