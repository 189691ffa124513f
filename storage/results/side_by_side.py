"""What `calibrant thresholds --method best` says of a run's classifiers, as rows for the report."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from calibrant._version import __version__
from calibrant.calibration.candidates import BEST, SELECTORS, ModelOutputs
from calibrant.calibration.rules import with_effect
from calibrant.calibration.side_by_side import CertifiedModel, SideBySide
from calibrant.hashing import key_of
from calibrant.storage.results.database import query
from calibrant.storage.results.tables import append
from calibrant.storage.store import Store

Row = dict[str, Any]

# The last makes the others visible.
_TABLES = ("side_by_side", "classifiers")
# All that a comparison depends on. A model that was trained again has the same keys, and other parameters.
_COMPARED = """
SELECT model, training, record, series, parameters, validation_brier, chosen
FROM stored.records JOIN cell_history USING (run_id, dataset, model, training, seed)
WHERE run_id = ? AND dataset = ? AND NOT ablation ORDER BY ALL"""
_POINTS_OF_CURVE, _FEWEST_ACCEPTED = 40, 20


def record_side_by_side(
    store: Store,
    connection: Any,
    run_id: str,
    dataset: str,
    models: Mapping[str, Row],
    open_model: Callable[[Row], ModelOutputs],
) -> None:
    """`models` has what selects each classifier, by its name. The same comparison in an earlier run is copied.

    Raises InputError if none of them has a method that gives confidences.
    """
    key = key_of(__version__, dataset, dict(models), repr(query(connection, _COMPARED, run_id, dataset)))
    earlier = [row["run_id"] for row in query(connection, "SELECT run_id FROM stored.classifiers WHERE key = ?", key)]
    if run_id in earlier:
        return
    if earlier:
        copy = "SELECT * EXCLUDE (run_id) FROM stored.{} WHERE run_id = ? AND dataset = ?"
        rows = {table: query(connection, copy.format(table), earlier[0], dataset) for table in _TABLES}
    else:
        opened = {name: open_model(which) for name, which in models.items()}
        table = SideBySide.of(opened, BEST)
        about = {name: {"key": key, "classifier": name, "which": json.dumps(models[name])} for name in models}
        classifiers = [
            {column: opened[name].dimensions[column] for column in SELECTORS} | about[name] | found
            for name, found in _findings(table)
        ]
        rows = {"side_by_side": table.rows(), "classifiers": classifiers}
    for name in _TABLES:
        append(store, name, run_id, rows[name])


def _findings(table: SideBySide) -> Iterator[tuple[str, Row]]:
    verdict, standings, best = table.verdict(), table.standings(), table.to_ship
    for model in table.models:
        found: Row = {"series": model.candidate.series, "to_ship": model is best, "verdict": verdict}
        yield model.name, found | {"standing": standings.get(model.name), **_curve(model)}
    for name, reason in table.left_out.items():
        yield name, {"to_ship": False, "verdict": verdict, "standing": reason}


def _curve(model: CertifiedModel) -> Row:
    """What other thresholds would accept and get wrong, on the rows that the certificates are measured on."""
    points = []
    if (test := model.calibration.certifier.test) is not None:
        scores, rule = test.evidence.acceptance_score, replace(model.certificates[-1], intents=())
        ranked = np.sort(scores[scores > 0])[::-1][_FEWEST_ACCEPTED - 1 :]
        places = np.linspace(0, len(ranked) - 1, min(_POINTS_OF_CURVE, len(ranked))).astype(int)
        points = [with_effect(replace(rule, accept_at=float(at)), test) for at in np.unique(ranked[places])]
    measured = [each for each in points if each.test_error is not None]
    return {"accepted": [each.test_accepted for each in measured], "error": [each.test_error for each in measured]}
