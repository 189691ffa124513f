"""Nearest neighbours, exact and at scale. Run as a module, it is the process whose memory is measured."""

import os
import sys
from collections.abc import Callable, Iterator

import numpy as np

from benchmarks.processes import cost_of
from benchmarks.setting import Setting
from benchmarks.timing import Line, alternate, timed
from calibrant.arrays import Floats, unit_length
from calibrant.distances import NearestNeighbours
from calibrant.distances._faiss import load_faiss

_WIDTH, _LATENT, _QUERIES = 768, 48, 4096
_EXACT_QUERIES = 1024
# Seconds until the threads of numpy's BLAS stop spinning, which would slow whoever comes next.
_REST = 0.2


def search(setting: Setting) -> Iterator[Line]:
    """Ours is what a run calls, which also scales the queries, and measures the distance and near ties in float64."""
    import torch

    reference, queries = _synthetic(15_000, 1), _synthetic(1000 if setting.quick else 5500, 0)
    ours, faiss = NearestNeighbours().fit(reference), load_faiss()[0]

    def in_numpy(block: Floats) -> Floats:
        return np.partition(block @ reference.T, -ours.k)[:, -ours.k]

    def in_torch(block: Floats) -> Floats:
        return (torch.from_numpy(block) @ torch.from_numpy(reference).T).topk(ours.k).values[:, -1].numpy()

    def by_cosines(kth_cosines: Callable[[Floats], Floats]) -> Floats:
        return np.asarray(np.sqrt(2 - 2 * np.concatenate(list(map(kth_cosines, np.array_split(queries, 5))))))

    peers = {
        "a bare product and top-k, numpy": lambda: by_cosines(in_numpy),
        "a bare product and top-k, torch": lambda: by_cosines(in_torch),
        "FAISS's exact search, with a working BLAS": lambda: np.sqrt(faiss.knn(queries, reference, ours.k)[0][:, -1]),
    }
    rivals = [lambda: ours.measure_with_rows(queries, 3)[0], *peers.values()]
    (spent, *seconds), (found, *answers) = alternate(3 if setting.quick else 5, *rivals, rest=_REST)
    kernels = os.environ.get("OPENBLAS_CORETYPE")
    remark = f"; OPENBLAS_CORETYPE holds numpy and FAISS to {kernels}" if kernels else ""
    for peer, theirs, expected in zip(peers, seconds, answers, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)
        yield Line.ratio(f"Exact search, {len(reference):,} × {_WIDTH}", peer, spent, theirs, remark)


def scale(setting: Setting) -> Iterator[Line]:
    rows, path = 110_000 if setting.quick else 550_000, setting.scratch / "vectors.npy"
    vectors = np.lib.format.open_memmap(path, "w+", np.float32, (rows, _WIDTH))
    exact = load_faiss()[0].IndexFlatL2(_WIDTH)
    for start in range(0, rows, 10_000):
        vectors[start : start + 10_000] = block = _synthetic(10_000, start + 1)
        exact.add(block)
    vectors.flush()
    cost = cost_of(setting.scratch, __name__, path, path.with_suffix(".npz"))
    ours, queries = NearestNeighbours.load(path.with_suffix(".npz")), _synthetic(_QUERIES, 0)
    seconds, (found, squares) = alternate(
        2, lambda: ours.measure(queries), lambda: exact.search(queries[:_EXACT_QUERIES], ours.k)[0][:, -1]
    )
    excess = float((found[:_EXACT_QUERIES] / np.sqrt(squares)).mean() - 1)
    np.testing.assert_allclose(excess, 0, atol=0.02)
    remark = f" a query; distances {excess:.2%} longer; built in {cost.output.strip()} s and {cost.gigabytes:.1f} GB"
    stage = f"Distances, {rows:,} × {_WIDTH}, synthetic"
    yield Line.ratio(stage, "FAISS's exact index", seconds[0] / _QUERIES, seconds[1] / _EXACT_QUERIES, remark)


def _synthetic(rows: int, seed: int) -> Floats:
    """Three classes, a few strong directions and many weak ones, as a fine-tuned encoder gives."""
    shape, generator = np.random.default_rng(0), np.random.default_rng([1, seed])
    basis = shape.normal(size=(_LATENT, _WIDTH)) / np.arange(1, _LATENT + 1)[:, None]
    latent = 2 * shape.normal(size=(3, _LATENT))[generator.integers(3, size=rows)]
    latent += generator.normal(size=latent.shape)
    return unit_length(latent @ basis + 0.1 * generator.standard_normal((rows, _WIDTH), np.float32)).astype(np.float32)


if __name__ == "__main__":
    spent, index = timed(lambda: NearestNeighbours().fit(np.load(sys.argv[1], mmap_mode="r")))
    index.measure(_synthetic(_QUERIES, 0))
    index.save(sys.argv[2])
    print(round(spent))
