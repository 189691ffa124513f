"""GNU OpenMP's threads sleep between operations once they outnumber the cores, which suits only a busy machine."""

import json
import os
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

from calibrant import _environment

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="torch has GNU OpenMP only on Linux")

# The tests' own process is held to one thread.
COUNT_THREADS = '''
import json, os, queue, sys, time, types, psutil, torch
from calibrant import _environment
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

loads, spins = queue.Queue(), {}

def cores_taken(cores, done):
    while not done.wait(0.01):
        if not loads.empty():
            yield loads.get()
            loads.task_done()
_environment._cores_taken = cores_taken

def spin(moment, load):
    """The CPU time of all other threads, while this one sleeps after each of many small operations."""
    loads.put(load), loads.join()
    values, before = torch.ones(10**5), time.process_time() - time.thread_time()
    for _ in range(20):
        values.add_(1), time.sleep(0.02)
    spins[moment] = time.process_time() - time.thread_time() - before

def step(place):
    compute("step")
    spin("idle", 0.1), spin("busy", os.cpu_count()), spin("idle again", 0.1), spin("busy at the end", os.cpu_count())

compute("planning")
with StepRunner(store) as runner, LiveRun(store, "run").held():
    runner.start()
    count("before the step")
    run_step(types.SimpleNamespace(id="step", role="GPU", run=step), str(store.root), "run")
    count("after the step")
print(json.dumps([counts, spins]))
'''


@pytest.mark.slow
@pytest.mark.skipif(os.cpu_count() < 2, reason="two threads never spin on one core")
def test_a_steps_threads_spin_only_on_an_idle_machine_and_none_are_left_behind(tmp_path):
    printed = subprocess.check_output(
        [sys.executable, "-c", COUNT_THREADS, tmp_path], env=os.environ | {"OMP_NUM_THREADS": "2"}
    )
    counts, spins = json.loads(printed)
    assert counts["planning"] - counts["before the step"] == 1
    # torch's second thread, and the one that watches the load.
    assert counts["step"] - counts["after the step"] == 2
    assert min(spins["idle"], spins["idle again"]) > 2 * spins["busy"]


def test_only_other_processes_on_our_cores_count_as_load(tmp_path, monkeypatch):
    stat, tick, clock = tmp_path / "stat", os.sysconf("SC_CLK_TCK"), SimpleNamespace(seconds=0)

    def two_seconds_pass(_=None):
        clock.seconds += 2
        ticks = clock.seconds * tick
        # Core 0 is full, core 1 is half idle, and core 2 is not ours. One core's worth is our own work.
        lines = [f"cpu {9 * ticks} 0 0 0", f"cpu0 {ticks} 0 0 0", f"cpu1 0 {ticks // 4} {ticks // 4} {ticks // 2}"]
        stat.write_text("\n".join([*lines, f"cpu2 {ticks} 0 0 0", "ctxt 5"]))

    two_seconds_pass()
    clock.process_time = clock.monotonic = lambda: clock.seconds
    monkeypatch.setattr(_environment, "Path", lambda _: stat)
    monkeypatch.setattr(_environment, "time", clock)
    assert next(_environment._cores_taken({0, 1}, SimpleNamespace(wait=two_seconds_pass))) == pytest.approx(0.5)


@pytest.mark.parametrize("own", [None, "OMP_WAIT_POLICY", "GOMP_SPINCOUNT"])
def test_the_users_way_of_waiting_wins(own, monkeypatch):
    watched = threading.Event()
    monkeypatch.setattr(os, "environ", {own: "any"} if own else {})
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(get_num_threads=lambda: 2))
    monkeypatch.setattr(_environment, "_torchs_openmp", object)
    monkeypatch.setattr(_environment, "_give_way", lambda *_: watched.set())
    with _environment.sharing_cores():
        pass
    monkeypatch.undo()
    assert watched.is_set() == (own is None)
