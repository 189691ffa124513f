"""A source's rows in front of other models than those that made its outputs: converted, exported, or only claimed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from calibrant.arrays import Booleans, Floats
from calibrant.calibration.calibrate import Calibration
from calibrant.calibration.candidates import Candidate, ModelOutputs
from calibrant.calibration.partition import Partition
from calibrant.calibration.spec import Spec
from calibrant.calibrators._maths import log_softmax
from calibrant.catalogue import load_method
from calibrant.deploy.runtime import manifest as layout
from calibrant.deploy.runtime.manifest import Manifest, SavedModel
from calibrant.errors import InputError
from calibrant.models.formats import Columns, Example, Model
from calibrant.outputs.fitted_signal import FittedSignal
from calibrant.outputs.source import OutputSource, Role, RowSet
from calibrant.outputs.training_texts import TrainingTexts
from calibrant.signals import REFERENCE

# So many rows at random, and so many of the longest, must be reproduced, as nearly as half precision does.
_ROWS_TO_REPRODUCE, _REPRODUCED_WITHIN = 48, 0.05


class CachedModel:
    """Loads a model on first use, and runs it once for each set of texts."""

    def __init__(self, saved: SavedModel) -> None:
        self.saved = saved
        self._known: dict[tuple[Example, ...], Columns] = {}

    @cached_property
    def model(self) -> Model:
        return self.saved.open()

    def outputs(self, examples: Sequence[Example]) -> Columns:
        if (key := tuple(examples)) not in self._known:
            # No model takes an empty set, and its columns still need their widths.
            found = self.model.outputs(key or [("",)])
            self._known[key] = {name: values[: len(key)] for name, values in found.items()}
        return self._known[key]


def rerun(
    source: OutputSource, model: CachedModel | None, reference: CachedModel | None, only: str | None = None
) -> OutputSource:
    """The source with its columns, or `only` one, from these models. Where a model is None, its columns stay.

    A set is run when it is first read, and no index or distance is reused.
    """

    def read(rows: RowSet, column: str) -> Any:
        maker = reference if column == REFERENCE else model
        if maker is None or column == "texts" or only not in (None, column):
            return rows.read(column)
        return maker.outputs(rows.examples())["embeddings" if column == REFERENCE else column]

    sets = [replace(rows, read=cache(partial(read, rows))) for rows in source.sets]
    about = source.classes, sets, source.columns, source.train_columns, source.sampling
    return OutputSource(*about, vocabulary=source.vocabulary)


def as_made_by(source: OutputSource, saved: SavedModel, are_probabilities: bool) -> OutputSource:
    """Saved outputs, with what their model's tokenizer cannot read. Raises InputError unless it reproduces them."""
    model, rows = CachedModel(saved), source.having(Role.FIT)[0]
    examples = rows.examples()
    longest = np.argsort([-len(text) for (text,) in examples])[:_ROWS_TO_REPRODUCE]
    chosen = np.union1d(longest, np.random.default_rng(0).permutation(len(examples))[:_ROWS_TO_REPRODUCE])
    found = model.outputs([examples[row] for row in chosen])
    for column in sorted(source.columns - {"texts", REFERENCE}):
        if not _are_alike(found[column], rows.read(column)[chosen], column, are_probabilities):
            raise InputError(
                f"{saved.location} does not give the saved {column} for the saved texts; give the model that made "
                "them, with its classes in that order, and the --max-length that it had"
            )
    readable = replace(source, columns=source.columns | {"unreadable"}) if "texts" in source.columns else source
    return rerun(readable, model, None, only="unreadable")


def _are_alike(found: Floats, saved: Floats, column: str, are_probabilities: bool) -> bool:
    found, saved = (np.asarray(each, np.float64).reshape(len(each), -1) for each in (found, saved))
    if found.shape != saved.shape:
        return False
    if column == "logits" and are_probabilities:
        return bool(np.abs(np.exp(log_softmax(found)) - np.exp(saved)).max() <= _REPRODUCED_WITHIN)
    if column == "logits":
        # Logits and their log-softmax are the same outputs.
        found, saved = (each - each.mean(1, keepdims=True) for each in (found, saved))
    gaps, lengths = np.linalg.norm(found - saved, axis=1), np.linalg.norm(saved, axis=1)
    return bool(gaps.max() <= _REPRODUCED_WITHIN * lengths.mean())


@dataclass(kw_only=True)
class Exported(ModelOutputs):
    """An export as one side of `check`. It has no test rows, so it answers the other side's, as it was shipped."""

    calibration: Calibration

    @classmethod
    def on_rows_of(cls, other: ModelOutputs, folder: Path) -> "Exported":
        manifest = Manifest.read(folder)
        if not manifest.table and not (folder / layout.MODEL).exists():
            raise InputError(f"{folder} holds no model to answer with; check the run that it came from instead")
        if manifest.label_names != other.source.classes.names:
            raise InputError(f"{folder} has other labels than {other.name}; check the run that it came from instead")
        model, reference = (
            CachedModel(SavedModel(str(folder / name), record)) if record else None
            for name, record in ((layout.MODEL, manifest.model), (layout.REFERENCE_MODEL, manifest.reference))
        )
        signals = manifest.signals[: manifest.calibrator_signals]
        fitted = {each: FittedSignal.load(each, folder / layout.signal_file(at)) for at, each in enumerate(signals)}
        answers = other.source.columns - {REFERENCE} if manifest.table else frozenset({"logits", "texts"})
        columns = answers | {each.on for each in signals}
        source = replace(rerun(other.source, model, reference), columns=columns, train_columns=columns, _fitted=fitted)
        method = load_method(manifest.method, folder / layout.CALIBRATOR)
        spec = Spec(manifest.method, method.get_params(), signals[0] if method.takes_distance else Spec().distance)
        calibration = Calibration(spec, Partition.of(source), method, signals)
        count = 0
        if layout.TRAINED_ON in manifest.sha256 and not source.sampling.is_traffic:
            source.sets, count = _without_trained(source, TrainingTexts.load(folder / layout.TRAINED_ON))
        warnings = [f"{count:,} test rows were left out, as the export was trained on them."] if count else []
        return cls(f"the export {folder}", source, scoring=other.scoring, warnings=warnings, calibration=calibration)

    def find(self, label: str) -> Candidate:
        return Candidate(label, self.calibration.spec.method, self.calibration.spec)

    def calibrate(self, candidate: Candidate) -> Calibration:
        return self.calibration


def _without_trained(source: OutputSource, training: TrainingTexts) -> tuple[list[RowSet], int]:
    """New data moves some rows from the training rows to the test rows. Returns the sets, and how many they lost."""

    def part(rows: RowSet, keep: Booleans) -> RowSet:
        return replace(rows, labels=rows.labels[keep], read=lambda column: np.asarray(rows.read(column))[keep])

    new = {rows: ~training.include(rows.read("texts")) for rows in source.having(Role.EVALUATE) if not rows.noise}
    if not all(keep.any() for keep in new.values()):
        raise InputError("the export was trained on all of these test rows; check it on rows that are new to it")
    sets = [part(rows, new[rows]) if rows in new else rows for rows in source.sets]
    return sets, sum(int((~keep).sum()) for keep in new.values())
