"""A scored method's detail as Parquet files: predictions, reliability bins, φ curve and bootstrap draws."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from calibrant.arrays import Integers
from calibrant.calibrators import Dac, Detector
from calibrant.evaluation.figures import Figure
from calibrant.evaluation.outputs import Outputs, Scored
from calibrant.storage.tables import SHARED_TABLES, write_table

CALIBRATOR_FILE = "calibrator.npz"
_LONGEST_PARAMETER = 16


def predictions(
    eval_set: str, scored: Scored, outputs: Outputs, nearest: Integers | None, class_names: Sequence[str]
) -> dict[str, Any]:
    # The extra name is the one that -1, out of scope, selects.
    names = np.array([*class_names, None], dtype=object)
    return {
        "eval_set": [eval_set] * len(scored),
        "row": np.arange(len(scored)),
        "label": names[scored.labels],
        "predicted": names[scored.predicted],
        "correct": scored.correct == 1,
        "confidence": scored.confidence,
        "traffic_confidence": scored.traffic_confidence,
        "score": scored.score,
        "distance": outputs.distances[:, 0] if outputs.distances.shape[1] else None,
        "nearest": None if nearest is None else nearest.tolist(),
    }


def parameters(method: Detector) -> dict[str, Any]:
    """The fitted values that are short enough to read."""
    state = {k: v for k, v in method.fitted_state().items() if k not in ("notes_", "n_classes_", "n_signals_")}
    return {k.rstrip("_"): np.asarray(v).tolist() for k, v in state.items() if np.size(v) <= _LONGEST_PARAMETER}


def write(
    folder: Path,
    cell: str,
    method: Detector,
    figures: Sequence[Figure],
    bins: Sequence[dict[str, Any]],
    predicted: Sequence[dict[str, Any]],
) -> None:
    draws = [{"eval_set": f.eval_set, "metric": f.metric, "draws": f.draws.astype(np.float32)} for f in figures]
    for name, rows in (("draws", draws), ("bins", bins)):
        if rows:
            table = pa.Table.from_pylist([{"cell": cell, **row} for row in rows], SHARED_TABLES[name])
            write_table(folder / f"{name}.parquet", table)
    if predicted:
        tables = [_from_columns("predictions", cell, columns) for columns in predicted]
        write_table(folder / "predictions.parquet", pa.concat_tables(tables))
    if isinstance(method, Dac):
        curve = {"phi": method.phis_, "ece": method.eces_, "prauc": method.praucs_, "on_front": method.on_front_}
        curve["chosen"] = method.phis_ == method.phi_
        write_table(folder / "curves.parquet", _from_columns("curves", cell, curve))


def _from_columns(table: str, cell: str, columns: dict[str, Any]) -> pa.Table:
    rows = len(next(iter(columns.values())))
    filled = {name: [None] * rows if values is None else values for name, values in columns.items()}
    return pa.table({"cell": [cell] * rows, **filled}, SHARED_TABLES[table])
