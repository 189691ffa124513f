"""The files of an `outputs` artifact: a model's columns for one set of texts."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from calibrant.arrays import Floats
from calibrant.models.formats import FLAGS


def write_outputs(chunks: Iterator[dict[str, Floats]], rows: int, device: str, folder: Path) -> dict[str, str | int]:
    """Appends to .npy files, and counts the rows with each flag. A memory map would turn a full disk into a crash."""
    flagged = dict.fromkeys(FLAGS, 0)
    with ExitStack() as stack:
        files = {}
        for chunk in chunks:
            for name in chunk.keys() & FLAGS:
                flagged[name] += int(chunk.pop(name).sum())
            for name, values in chunk.items():
                if not np.isfinite(values).all():
                    raise FloatingPointError(f"the model's {name} hold NaN or infinity; try precision: float32")
                if name not in files:
                    files[name] = stack.enter_context((folder / f"{name}.npy").open("wb"))
                    header = {"descr": "<f4", "fortran_order": False, "shape": (rows, *values.shape[1:])}
                    np.lib.format.write_array_header_1_0(files[name], header)
                files[name].write(values.astype("<f4").tobytes())
    return {"device": device, **flagged}
