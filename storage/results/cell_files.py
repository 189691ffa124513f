"""A scored method's detail as Parquet files: predictions, reliability bins, φ curve and bootstrap draws."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from calibrant.calibration.calibrate import Calibration
from calibrant.calibration.figures import Figure
from calibrant.calibrators import Dac, Detector
from calibrant.certificate import Certificate, Evidence
from calibrant.outputs.source import OUT_OF_SCOPE_SET, TEST, Role, RowSet
from calibrant.storage.results.tables import SHARED_TABLES, write_table

CALIBRATOR_FILE = "calibrator.npz"
_LONGEST_PARAMETER = 16


def parameters(method: Detector) -> dict[str, Any]:
    """The fitted values that are short enough to read."""
    state = {k: v for k, v in method.fitted_state().items() if k not in ("notes_", "n_classes_", "n_signals_")}
    return {k.rstrip("_"): np.asarray(v).tolist() for k, v in state.items() if np.size(v) <= _LONGEST_PARAMETER}


def write(
    folder: Path,
    cell: str,
    calibration: Calibration,
    figures: Sequence[Figure],
    bins: Sequence[Mapping[str, object]],
    with_predictions: bool,
) -> None:
    """The fitted method, and a file for each shared table that the cell has rows in."""
    method = calibration.method
    method.save(folder / CALIBRATOR_FILE)
    draws = [{"eval_set": f.eval_set, "metric": f.metric, "draws": f.draws.astype(np.float32)} for f in figures]
    for name, rows in (("draws", draws), ("bins", bins)):
        if rows:
            table = pa.Table.from_pylist([{"cell": cell, **row} for row in rows], SHARED_TABLES[name])
            write_table(folder / f"{name}.parquet", table)
    if with_predictions:
        sets = calibration.source.having(Role.EVALUATE)
        tables = [_from_columns("predictions", cell, _predictions(calibration, rows)) for rows in sets]
        write_table(folder / "predictions.parquet", pa.concat_tables(tables))
    if isinstance(method, Dac):
        curve = {"phi": method.phis_, "ece": method.eces_, "prauc": method.praucs_, "on_front": method.on_front_}
        curve["chosen"] = method.phis_ == method.phi_
        write_table(folder / "curves.parquet", _from_columns("curves", cell, curve))


def shipped(cell: str, calibration: Calibration, certificates: Sequence[Certificate]) -> pa.Table:
    """What an export with the strictest certificate decides for each evaluated row that did not fit it.

    The cell's predictions cannot say. They come from a fit on more rows, or on traffic from ten other fits.
    """
    source, partition, tables = calibration.source, calibration.partition, [SHARED_TABLES["shipped"].empty_table()]
    certified = (each for each in certificates if each.certified)
    if (strictest := min(certified, key=lambda each: each.max_error or 0, default=None)) is None:
        return tables[0]
    for rows in source.having(Role.EVALUATE):
        unseen = np.ones(len(rows.labels), bool)
        if source.sampling.is_traffic and (rows.name in (TEST, OUT_OF_SCOPE_SET) or rows.noise):
            members = ((partition.labels < 0) == (rows.name == OUT_OF_SCOPE_SET)) & ~partition.unlabelled
            unseen = partition.certifying[members]
        sample, unreadable = source.sample(rows, calibration.signals).where(unseen), source.unreadable(rows)[unseen]
        evidence = Evidence.of(calibration.calibrator, sample.logits, sample.distances, unreadable)
        columns: dict[str, Any] = {"eval_set": [rows.name] * len(sample), "row": np.flatnonzero(unseen)}
        columns |= {"confidence": evidence.confidence, "accepted": strictest.decide(evidence) == "accept"}
        tables.append(_from_columns("shipped", cell, columns))
    return pa.concat_tables(tables)


def _predictions(calibration: Calibration, rows: RowSet) -> dict[str, Any]:
    scored, source = calibration.scored[rows.name], calibration.source
    measured = [source.measure(signal, rows) for signal in calibration.signals if signal.distance]
    # The extra name is the one that -1, out of scope, selects.
    names = np.array([*source.classes.names, None], dtype=object)
    return {
        "eval_set": [rows.name] * len(scored),
        "row": np.arange(len(scored)),
        "label": names[scored.labels],
        "predicted": names[scored.predicted],
        "correct": scored.correct == 1,
        "confidence": scored.confidence,
        "traffic_confidence": scored.traffic_confidence,
        "score": scored.score,
        "distance": next((each.values for each in measured if each.values.ndim == 1), None),
        "nearest": next((each.nearest.tolist() for each in measured if each.nearest is not None), None),
        "unreadable": source.unreadable(rows),
    }


def _from_columns(table: str, cell: str, columns: dict[str, Any]) -> pa.Table:
    rows = len(next(iter(columns.values())))
    filled = {name: [None] * rows if values is None else values for name, values in columns.items()}
    return pa.table({"cell": [cell] * rows, **filled}, SHARED_TABLES[table])
