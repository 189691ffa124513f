"""Every library finds the same neighbours, and FAISS is used only where it is safe and quick."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from numpy._core import _multiarray_umath
from scipy.spatial.distance import cdist

from calibrant.distances import NearestNeighbours, _faiss, _knn
from calibrant.distances._search import open_search, product_search
from calibrant.outputs.fitted_signal import FittedSignal
from calibrant.signals import Signal
from calibrant.torch_search import torch_search

pytestmark = pytest.mark.skipif(sys.platform == "darwin", reason="macOS has no FAISS")
ROWS = np.random.default_rng(0).normal(size=(300, 40)).astype(np.float32)
AVX2, AVX512 = "AVX2 FMA3", "AVX2 FMA3 AVX512F AVX512CD AVX512BW AVX512DQ AVX512VL"
STAND_IN = """
import os, types
told, cvar = os.environ.get("KIND_OF_CPU"), types.SimpleNamespace(distance_compute_blas_threshold=128_000)
"""


@pytest.fixture
def faiss(monkeypatch):
    """As if no other test had imported it first."""
    module = _faiss.load_faiss()[0]
    monkeypatch.setattr(_faiss, "load_faiss", lambda: (module, True))
    return module


def hard_rows():
    """Rows with up to 40 copies, rows that float32 cannot tell apart from afar, and pairs at the same distance."""
    generator = np.random.default_rng(1)
    copies = np.repeat(ROWS[:8], [2, 3, 5, 9, 14, 15, 20, 40], axis=0)
    twins = np.repeat(ROWS[8:60], 2, axis=0) + 1e-6 * generator.normal(size=(104, 40))
    half = np.r_[ROWS[60:], copies, twins].astype(np.float32)
    # With each row's opposite, the centre is the origin, from which the two tie.
    return generator.permutation(np.r_[half, -half]), np.r_[ROWS[:60], ROWS[:60] + 0.3, ROWS[::-1] / 2, 0 * ROWS[:1]]


@pytest.mark.parametrize("k", [1, 10])
@pytest.mark.parametrize("library", ["faiss", "numpy", "torch", "one at a time"])
def test_the_neighbours_are_those_of_a_stable_sort_in_float64(library, k, faiss, monkeypatch):
    others = {"numpy": product_search, "torch": lambda rows: torch_search(rows, "cpu")}
    if library in others:
        monkeypatch.setattr(_knn, "open_search", lambda rows, *_: others[library](rows))
    reference, queries = hard_rows()
    index = NearestNeighbours(k, normalize=False).fit(reference)
    distances = cdist(queries - index.centre_, index.reference_)
    nearest = np.argsort(distances, kind="stable")
    expected = np.take_along_axis(distances, nearest, 1)
    batches = np.split(np.arange(len(queries)), len(queries) if library == "one at a time" else [3])
    for batch in batches:
        lengths, rows = index.neighbours(queries[batch], k)
        np.testing.assert_array_equal(rows, nearest[batch, :k])
        np.testing.assert_allclose(lengths, expected[batch, :k], rtol=1e-12)
        kth, rows = index.measure_with_rows(queries[batch], 3)
        np.testing.assert_array_equal(rows, nearest[batch, :3])
        np.testing.assert_array_equal([kth, index.measure(queries[batch])], [lengths[:, -1]] * 2)


def test_a_bare_product_in_several_blocks_gives_what_faiss_gives(faiss):
    reference = np.random.default_rng(0).normal(size=(70_000, 4)).astype(np.float32)
    expected, _ = faiss.knn(queries := ROWS[:, :4].copy(), reference, 5)
    for search in (product_search(reference), torch_search(reference, "cpu")):
        squares, rows = search(queries, 5)
        np.testing.assert_allclose(np.sort(squares), expected, atol=1e-4)
        np.testing.assert_allclose(((reference[rows] - queries[:, None]) ** 2).sum(2), squares, atol=1e-4)


@pytest.mark.parametrize(
    ("device", "platform", "searches"), [("cpu", "linux", 1), (None, "linux", 0), ("cpu", "darwin", 0)]
)
def test_faiss_searches_in_a_run_but_not_in_an_export_or_on_macos(
    device, platform, searches, faiss, tmp_path, monkeypatch
):
    NearestNeighbours().fit(ROWS).save(tmp_path / "index.npz")
    calls, search = [], faiss.IndexFlatL2.search
    monkeypatch.setattr(faiss.IndexFlatL2, "search", lambda *given: calls.append(1) or search(*given))
    monkeypatch.setattr(_faiss, "sys", SimpleNamespace(platform=platform))
    found = FittedSignal.load(Signal("knn"), tmp_path / "index.npz", device).measure(lambda _: ROWS)
    assert len(calls) == searches and found.nearest[:, 0].tolist() == list(range(len(ROWS)))


@pytest.mark.parametrize(("gpus", "count", "moved_to"), [(2, 14, [1]), (2, 2049, []), (0, 14, [])])
def test_a_gpu_gets_the_same_index_or_else_torch(gpus, count, moved_to, faiss, monkeypatch):
    moved = []
    monkeypatch.setattr(faiss, "get_num_gpus", lambda: gpus)
    monkeypatch.setattr(faiss, "StandardGpuResources", object, raising=False)
    monkeypatch.setattr(faiss, "index_cpu_to_gpu", lambda _, gpu, index: moved.append(gpu) or index, raising=False)
    monkeypatch.setattr("calibrant.torch_search.torch_search", lambda rows, device: torch_search(rows, "cpu"))
    assert open_search(ROWS, "cuda:1", count)(ROWS, 1)[1].ravel().tolist() == list(range(len(ROWS)))
    assert moved == moved_to


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads a stand-in that notes a stand-in variable, since some machines need the real one to stay as it is."""
    (tmp_path / "faiss.py").write_text(STAND_IN)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "faiss", None)
    del sys.modules["faiss"]
    monkeypatch.setattr(_faiss, "_KIND_OF_CPU", "KIND_OF_CPU")
    monkeypatch.setattr(_faiss, "load_faiss", _faiss.load_faiss.__wrapped__)

    def on_cpu_with(features):
        has = dict.fromkeys(AVX512.split(), False) | dict.fromkeys(features.split(), True)
        monkeypatch.setattr(_multiarray_umath, "__cpu_features__", has)
        module, knows_cpu = _faiss.load_faiss()
        return module.told, knows_cpu

    return on_cpu_with


@pytest.mark.parametrize(
    ("features", "kernels"),
    [(AVX512, "SkylakeX"), (f"{AVX2} AVX512F AVX512CD", "Haswell"), (AVX2, "Haswell"), ("AVX", None), ("NEON", None)],
)
def test_blas_is_told_only_of_instructions_that_the_cpu_has_and_only_while_it_loads(features, kernels, load):
    assert load(features) == (kernels, True)
    assert "KIND_OF_CPU" not in os.environ


def test_the_users_kind_of_cpu_wins(load, monkeypatch):
    monkeypatch.setenv("KIND_OF_CPU", "Zen")
    assert load(AVX512) == ("Zen", True)
    assert os.environ["KIND_OF_CPU"] == "Zen"


def test_a_faiss_that_was_imported_before_it_could_be_told_is_left_alone(load):
    import faiss

    assert load(AVX512) == (None, False)
    assert _faiss.flat_index(ROWS, "cpu", 14) is None and faiss.cvar.distance_compute_blas_threshold == 128_000


FRESH_PROCESS = """
import json, multiprocessing, sys, numpy as np, threadpoolctl
for name in sys.argv[1:]:
    __import__(name)
from calibrant.distances import NearestNeighbours
rows = np.random.default_rng(0).normal(size=(2000, 64))
index = NearestNeighbours().fit(rows)
expected = index.measure(rows)
if torch := sys.modules.get("torch"):
    assert torch.ones(10**6).add(1).sum() == 2e6
def again(): sys.exit(not np.array_equal(index.measure(rows), expected))
child = multiprocessing.get_context("fork").Process(target=again, daemon=True)
child.start()
child.join(60)
(blas,) = (each for each in threadpoolctl.threadpool_info() if "faiss" in each["filepath"] and "architecture" in each)
print(json.dumps([type(index._search.__self__).__name__, blas["architecture"].lower(), child.exitcode]))
"""


@pytest.mark.slow
@pytest.mark.skipif(not _multiarray_umath.__cpu_features__.get("AVX2"), reason="needs AVX2")
@pytest.mark.parametrize("first", [[], ["torch"]])
def test_faiss_searches_with_its_own_openmp_or_torchs_and_in_a_forked_child(first):
    """A child that asks for its parent's OpenMP threads waits for ever."""
    command = [sys.executable, "-c", FRESH_PROCESS, *first]
    printed = subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "2"})
    kernels = (_faiss.blas_kernels() or os.environ)["OPENBLAS_CORETYPE"]
    assert json.loads(printed) == ["IndexFlatL2", kernels.lower(), 0]
