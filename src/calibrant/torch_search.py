"""Exact nearest-neighbour search that needs only torch, for a GPU without faiss-gpu."""

from collections.abc import Callable

import torch

from calibrant.arrays import Floats, Integers

_SCORES_AT_ONCE = 2**26


def torch_search(reference: Floats, device: str) -> Callable[[Floats, int], tuple[Floats, Integers]]:
    rows = torch.as_tensor(reference, device=device)
    half_norms = (rows * rows).sum(1) / 2

    def search(queries: Floats, count: int) -> tuple[Floats, Integers]:
        asked = torch.as_tensor(queries, device=device)
        best = [
            (block @ rows.T - half_norms).topk(count) for block in asked.split(max(_SCORES_AT_ONCE // len(rows), 1))
        ]
        squares = (asked * asked).sum(1, keepdim=True) - 2 * torch.cat([each.values for each in best])
        return squares.cpu().numpy(), torch.cat([each.indices for each in best]).cpu().numpy()

    return search
