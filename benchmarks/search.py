"""Approximate against exact nearest neighbours. Run as a module, it is the process whose memory is measured."""

import sys
from collections.abc import Iterator

import numpy as np

from benchmarks.processes import cost_of
from benchmarks.setting import Setting
from benchmarks.timing import Line, alternate, timed
from calibrant.arrays import Floats
from calibrant.distances import NearestNeighbours
from calibrant.distances._base import unit_length

_WIDTH, _LATENT, _QUERIES = 768, 48, 4096
_EXACT_QUERIES = 1024


def search(setting: Setting) -> Iterator[Line]:
    import faiss

    rows, path = 110_000 if setting.quick else 550_000, setting.scratch / "vectors.npy"
    vectors = np.lib.format.open_memmap(path, "w+", np.float32, (rows, _WIDTH))
    exact = faiss.IndexFlatL2(_WIDTH)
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
