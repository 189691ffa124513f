"""Only the step that is computing may hold OpenMP threads, or GNU OpenMP puts them to sleep between operations."""

import json
import os
import subprocess
import sys

import pytest

# The tests' own process is held to one thread.
COUNT_THREADS = """
import json, sys, time, types, psutil, torch
from calibrant.flows.run.runners import StepRunner
from calibrant.storage.runs.live import LiveRun
from calibrant.storage.store import Store
from calibrant.tasks.prefect_tasks import run_step

torch.set_num_threads(2)
store, counts = Store(sys.argv[1]).create(), {}

def count(moment):
    time.sleep(0.3)  # the system lists a thread for a moment after it has been joined
    counts[moment] = psutil.Process().num_threads()

def compute(moment):
    assert torch.ones(10**6).add(1).sum() == 2e6
    count(moment)

compute("planning")
with StepRunner(store) as runner, LiveRun(store, "run").held():
    runner.start()
    count("before the step")
    run_step(types.SimpleNamespace(id="step", role="GPU", run=lambda place: compute("step")), str(store.root), "run")
    count("after the step")
print(json.dumps(counts))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="torch has GNU OpenMP only on Linux")
@pytest.mark.slow
def test_planning_and_finished_steps_leave_no_openmp_threads_behind(tmp_path):
    printed = subprocess.check_output(
        [sys.executable, "-c", COUNT_THREADS, tmp_path], env=os.environ | {"OMP_NUM_THREADS": "2"}
    )
    counts = json.loads(printed)
    assert counts["planning"] - counts["before the step"] == 1
    assert counts["step"] - counts["after the step"] == 1
