import subprocess
import sys

from helpers import ROOT

BARE_IMAGE = """
import runpy, sys
absent = "accelerate datasets duckdb faiss mlflow pandas prefect pyarrow pydantic scipy sklearn"
sys.modules.update(dict.fromkeys(absent.split()))
runpy.run_module("benchmarks.gpu", run_name="__main__")
"""


def test_the_gpu_check_needs_only_torch_transformers_and_numpy():
    done = subprocess.run([sys.executable, "-c", BARE_IMAGE, "--rehearse"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("\n|") == 6 and "accelerate is missing" in done.stdout
