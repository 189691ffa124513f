"""Exact search for one query at a time, where reading every row from memory is the whole cost.

A row's sketch is its coordinates on the main axes, and the length of the rest. Sketches are never further
apart than their rows, so they rule most rows out.
"""

import numpy as np

from calibrant.arrays import Floats, Integers
from calibrant.distances._base import chunks
from calibrant.distances._search import Search

_AXES = 64
_ROWS_FOR_AXES = 4096
_FIRST_GUESSES = 64
# Far above float32's rounding of a squared distance, as a share of the squared lengths.
_SLACK = 1e-4


def sketch_search(reference: Floats, scan: Search) -> Search:
    """`scan` answers when the sketches rule out too little."""
    sample = reference[:: max(len(reference) // _ROWS_FOR_AXES, 1)].astype(np.float64)
    axes = np.linalg.eigh(sample.T @ sample)[1][:, -_AXES:].copy()

    def sketch(vectors: Floats) -> Floats:
        main = vectors @ axes
        rest = np.einsum("ij,ij->i", vectors, vectors) - np.einsum("ij,ij->i", main, main)
        return np.column_stack([main, np.sqrt(np.maximum(rest, 0))]).astype(np.float32)

    # Column by column, a product with one vector is quickest.
    sketches = np.asfortranarray(np.concatenate([sketch(chunk) for chunk in chunks(reference)]))
    squares = (1 - _SLACK) * np.einsum("ij,ij->i", sketches, sketches)

    def search(query: Floats, count: int) -> Integers:
        def squared_distances(rows: Integers) -> Floats:
            gaps = reference[rows] - query
            return np.asarray(np.einsum("ij,ij->i", gaps, gaps))

        (own,) = sketch(query.astype(np.float64))
        at_least = squares - sketches @ (2 * own) + (1 - _SLACK) * (own @ own)
        guesses = min(count + _FIRST_GUESSES, len(reference))
        reach = np.sort(squared_distances(np.argpartition(at_least, guesses - 1)[:guesses]))[count - 1]
        rows = np.flatnonzero(at_least <= reach)
        if not count <= len(rows) <= len(reference) / 5:
            return scan(query, count)
        return rows[np.argsort(squared_distances(rows), kind="stable")[None, :count]]

    return search
