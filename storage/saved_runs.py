"""One checkpoint of a run in a store, as saved outputs."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from calibrant.catalogue import METHODS
from calibrant.classes import Classes
from calibrant.decisions.fitting import Fitted
from calibrant.errors import InputError
from calibrant.evaluation.saved import SavedModel, SavedOutputs, Split
from calibrant.models.kinds import ModelRecord, kind_named
from calibrant.signals import Signal
from calibrant.storage.artifacts import Ref
from calibrant.storage.cell_files import CALIBRATOR_FILE
from calibrant.storage.database import connect, query, require_sound_records
from calibrant.storage.store import Store
from calibrant.storage.texts import TextSet, read_column

SELECTORS = ("dataset", "model", "training", "seed")
_COLUMNS = ("logits", "embeddings", "mean_embeddings", "tokens_per_word")
_RUNS_NAMED = """SELECT *, run_id IN (SELECT run_id FROM stored.cells) AS has_results FROM runs
                 WHERE ? IN (run_id, suite, 'latest') AND status <> 'running' ORDER BY started_at DESC"""


@dataclass(frozen=True)
class SavedRun:
    store: Store
    checkpoint: dict[str, Any]
    suite_settings: dict[str, Any]

    @classmethod
    def find(cls, store: Store, name: str, wanted: dict[str, Any]) -> "SavedRun":
        """`name` is a run's id, a suite's name or `latest`; `NAME~1` is the run before that."""
        base, _, back = name.rpartition("~") if name.rpartition("~")[2].isdigit() and "~" in name else (name, "", "0")
        require_sound_records(store)
        with connect(store) as connection:
            ended = query(connection, _RUNS_NAMED, base)
            # Passing over it would check or export an older model in the place of the new one.
            if ended and not ended[0]["has_results"] and not int(back):
                raise InputError(
                    f"run {ended[0]['run_id']} ({ended[0]['status']}) has no results; "
                    "run its suite again, or give an earlier run's id"
                )
            runs = [*ended[:1], *(run for run in ended[1:] if run["has_results"])][int(back) :]
            if not runs:
                raise InputError(
                    f"{name!r} is neither a file nor a run in {store.root}; `calibrant sql 'FROM runs'` lists the runs"
                )
            every = query(connection, "FROM checkpoints WHERE run_id = ?", runs[0]["run_id"])
        matching = [row for row in every if all(value in (None, row[key]) for key, value in wanted.items())]
        if len(matching) != 1:
            options = {key: sorted({str(row[key]) for row in matching or every}) for key in SELECTORS}
            listed = " ".join(
                f"--{key} {'|'.join(values)}" for key, values in options.items() if len(values) > 1 or not matching
            )
            raise InputError(f"{len(matching)} checkpoints of run {runs[0]['run_id']} match; choose one with {listed}")
        return cls(store, matching[0], json.loads(runs[0]["settings"]))

    @property
    def dimensions(self) -> dict[str, Any]:
        return {key: self.checkpoint[key] for key in ("run_id", "suite", *SELECTORS)}

    def outputs(self) -> SavedOutputs:
        checkpoint, sets = self.checkpoint, self._rows("row_sets")
        classes = Classes(**json.loads(checkpoint["classes"]))

        def split(*purposes: str) -> Split:
            return self._split([row for name in purposes for row in sets if row["row_set"] == name], classes)

        location, fingerprint = checkpoint["model_id"], checkpoint["model_fingerprint"]
        record = ModelRecord.from_json(json.loads(checkpoint["settings"]) | {"fingerprint": fingerprint})
        if checkpoint["checkpoint"]:
            trained = self._present(Ref("checkpoint", checkpoint["checkpoint"]))
            location = str(self.store.artifacts.path(trained))
            record = replace(record, fingerprint=kind_named(record.kind).fingerprint(Path(location)))
        copies = sorted(row["row_set"] for row in sets if row["row_set"].startswith("calibration/"))
        return SavedOutputs(
            tuple(classes.names),
            split("train"),
            split("calibration", "spare_validation", "own_source", "spare_out_of_scope"),
            split("test", "out_of_scope"),
            tuple(map(split, copies)),
            SavedModel(location, record),
        )

    def fitted(self, method: str) -> Fitted | None:
        """The very calibrator that the run scored: of several, the one fitted on the most of its own OOD rows."""
        cells = [cell for cell in self._rows("cell_history") if cell["method"] == method and not cell["ablation"]]
        if not cells:
            return None
        cell = max(
            cells, key=lambda cell: (cell["ood_source"] == "own", cell["ood_size"] or 0, cell["distance"] == "knn")
        )
        ref = self._present(Ref("cell", cell["cell"]))
        facts = self.store.artifacts.facts(ref)
        calibrator = METHODS.get(facts["method"]).load(self.store.artifacts.path(ref) / CALIBRATOR_FILE)
        return Fitted(facts["method"], calibrator, tuple(map(Signal.from_json, facts["signals"])), facts["thresholds"])

    def _rows(self, view: str) -> list[dict[str, Any]]:
        keys = ("run_id", *SELECTORS)
        sql = f"FROM {view} WHERE {' AND '.join(f'{key} = ?' for key in keys)}"
        with connect(self.store) as connection:
            return query(connection, sql, *(self.checkpoint[key] for key in keys))

    def _split(self, sets: list[dict[str, Any]], classes: Classes) -> Split:
        artifacts = self.store.artifacts
        parts = [
            (TextSet(row["fingerprint"], "", row["n"]), self._present(Ref("outputs", row["outputs"]))) for row in sets
        ]
        columns: dict[str, Any] = {}
        for name in _COLUMNS:
            arrays = [read_column(artifacts, *part, name) for part in parts]
            columns[name] = arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
        columns["texts"] = [text for part in parts for text in read_column(artifacts, *part, "texts")]
        return Split(columns, classes.columns(np.concatenate([texts.labels(artifacts) for texts, _ in parts])))

    def _present(self, ref: Ref) -> Ref:
        self.store.artifacts.require(ref)
        return ref
