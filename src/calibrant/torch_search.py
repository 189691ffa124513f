"""Exact nearest-neighbour search that needs only torch, for a GPU without faiss-gpu."""

from collections.abc import Callable

import torch

from calibrant.arrays import Floats, Integers

_SCORES_AT_ONCE = 2**26


def torch_search(reference: Floats, device: str) -> Callable[[Floats, int], Integers]:
    rows = torch.as_tensor(reference, device=device)
    half_norms = (rows * rows).sum(1) / 2

    def search(queries: Floats, count: int) -> Integers:
        blocks = torch.as_tensor(queries, device=device).split(max(_SCORES_AT_ONCE // len(rows), 1))
        return torch.cat([(block @ rows.T - half_norms).topk(count).indices for block in blocks]).cpu().numpy()

    return search
