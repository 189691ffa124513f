"""Keeps another store's results with the weights that gave them.

A key says how a checkpoint was trained, and two machines may train that to different weights. So the other store's
checkpoint keeps its key only if those very weights will be here under it. Otherwise it gets a key of its own, as do
its outputs and cells. No suite plans such a key, so no run ever takes them for its own.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import pyarrow as pa

from calibrant.calibration.candidates import SELECTORS
from calibrant.hashing import key_of
from calibrant.storage.artifacts import Artifacts, Ref
from calibrant.storage.merge.rows import RunTables
from calibrant.storage.runs.run_outputs import distances_between
from calibrant.storage.runs.saved_runs import CheckpointRecord

_KEY = re.compile(r"\b[0-9a-f]{24}\b")
_COLUMNS_WITH_KEYS = {"cell", "checkpoint", "outputs", "key", "record"}
_SAME_CHECKPOINT = ", ".join(("run_id", *SELECTORS))
_RECORDED = f"""
SELECT checkpoint, any_value(record) AS record, list(cell) AS cells
FROM stored.checkpoints JOIN stored.records USING ({_SAME_CHECKPOINT})
JOIN stored.cells USING ({_SAME_CHECKPOINT}) GROUP BY checkpoint, {_SAME_CHECKPOINT}"""
_TRAININGS = """
SELECT checkpoint, arg_max_null(train_seconds, started_at) AS seconds
FROM stored.checkpoints JOIN stored.runs USING (run_id) WHERE checkpoint IS NOT NULL GROUP BY checkpoint"""


@dataclass
class KeyChanges:
    """What becomes of the other store's keys."""

    renamed: dict[str, str] = field(default_factory=dict)
    # Made from weights that are not taken as they are, or perhaps so, and named by no result.
    left_behind: set[Ref] = field(default_factory=set)
    # The checkpoints that both stores have trained, each to its own weights.
    trained_twice: set[str] = field(default_factory=set)

    # Its checkpoints that were found whole.
    whole: set[Ref] = field(default_factory=set)

    def key(self, theirs: str) -> str:
        return self.renamed.get(theirs, theirs)

    def apply(self, rows: pa.Table) -> pa.Table:
        for name in _COLUMNS_WITH_KEYS.intersection(rows.column_names) if self.renamed else ():
            texts = [text and _KEY.sub(lambda found: self.key(found[0]), text) for text in rows[name].to_pylist()]
            rows = rows.set_column(rows.column_names.index(name), name, pa.array(texts, pa.string()))
        return rows


def key_changes(mine: RunTables, my_artifacts: Artifacts, theirs: RunTables, their_artifacts: Artifacts) -> KeyChanges:
    changes, apart = KeyChanges(), set[str]()
    listed: dict[str, set[Ref]] = defaultdict(set)
    for row in theirs.query("FROM stored.artifacts"):
        listed[row["run_id"]].add(Ref(row["kind"], row["key"]))
    my_trainings, their_trainings = _trainings(mine, my_artifacts), _trainings(theirs, their_artifacts)
    for key in {ref.key for refs in listed.values() for ref in refs if ref.kind == "checkpoint"}:
        ref = Ref("checkpoint", key)
        if their_artifacts.has(ref):
            changes.whole.add(ref)
        if key not in my_trainings:
            is_same = ref in changes.whole
        elif my_artifacts.has(ref) and ref in changes.whole:
            is_same = my_artifacts.checksums(ref) == their_artifacts.checksums(ref)
        else:
            is_same = my_trainings[key] is not None and my_trainings[key] == their_trainings.get(key)
        if not is_same:
            apart.add(key)
            if key in my_trainings and key in their_trainings:
                changes.trained_twice.add(key)
    if not apart:
        return changes

    unaffected = set[Ref]()
    for row in theirs.query(_RECORDED):
        outputs = CheckpointRecord.from_json(row["record"]).outputs
        sets, answerer = outputs.sets, outputs.origin.answerer
        # A head that serves as the reference encoder goes with its weights.
        is_stock = not (outputs.origin.reference and outputs.origin.reference.artifact)
        unaffected |= {rows.reference for rows in sets if rows.reference and is_stock}
        made = {rows.outputs for rows in sets} | {Ref("cell", cell) for cell in row["cells"]}
        # A combination's fit goes with its members' weights.
        made |= {Ref(*answerer.artifact)} if answerer and answerer.members and answerer.artifact else set()
        if keys := sorted(apart & {row["checkpoint"], *(model.artifact for model in outputs.origin.models)}):
            changes.renamed |= {key: key_of(key, their_trainings.get(key)) for key in keys}
            changes.renamed |= {ref.key: key_of(ref.key, *map(their_trainings.get, keys)) for ref in made}
        else:
            unaffected |= made
    for refs in listed.values():
        if any(ref.kind == "checkpoint" and ref.key in apart for ref in refs):
            changes.left_behind |= {
                ref
                for ref in refs - unaffected - _measured_on(refs & unaffected, refs)
                if ref.kind != "texts" and (ref.kind != "checkpoint" or ref.key in apart)
            }
    changes.left_behind = {ref for ref in changes.left_behind if ref.key not in changes.renamed}
    return changes


def _trainings(tables: RunTables, artifacts: Artifacts) -> dict[str, float | None]:
    """How long each checkpoint that the store knows of took to train, which tells one training from another.

    The results keep that figure when the weights are gone.
    """
    seconds = {row["checkpoint"]: row["seconds"] for row in tables.query(_TRAININGS)}
    for ref in (ref for ref in artifacts if ref.kind == "checkpoint"):
        seconds[ref.key] = artifacts.facts(ref).get("seconds") if artifacts.has(ref) else seconds.get(ref.key)
    return seconds


def _measured_on(sources: Iterable[Ref], among: set[Ref]) -> set[Ref]:
    """The distances of these outputs, and the indexes that gave them."""
    indexes, outputs = [ref for ref in among if ref.kind == "index"], [ref for ref in sources if ref.kind == "outputs"]
    pairs = ((index, distances_between(index, each)) for index in indexes for each in outputs)
    return {ref for pair in pairs if pair[1] in among for ref in pair}
