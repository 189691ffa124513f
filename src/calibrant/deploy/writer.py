"""Writes a calibration as an exported folder, whole or not at all."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

from calibrant._version import __version__
from calibrant.calibration.calibrate import Calibration
from calibrant.deploy import manifest as layout
from calibrant.deploy.held_out import reference_rows_of
from calibrant.deploy.manifest import Manifest, Runtime, TableColumns
from calibrant.deploy.unreadable import save_digests
from calibrant.errors import InputError
from calibrant.hashing import file_digest
from calibrant.models.formats import ModelRecord, format_named
from calibrant.outputs.source import OutputSource, Role
from calibrant.signals import REFERENCE, Signal


@dataclass(frozen=True)
class SavedModel:
    """A model's folder or Hub id, and how it was run."""

    location: str
    record: ModelRecord

    def folder(self) -> Path:
        """Raises InputError if its files are no longer those that were run."""
        kind = format_named(self.record.kind)
        folder = kind.fetch(self.location)
        if kind.fingerprint(folder) != self.record.fingerprint:
            raise InputError(f"{folder} has changed since the run; run the suite again, or export with --no-model")
        return folder


@dataclass(frozen=True)
class Origin:
    """What made the outputs that were calibrated: a model or a table, and maybe a reference encoder."""

    model: SavedModel | None = None
    reference: SavedModel | None = None
    table: TableColumns | None = None
    takes_pairs: bool | None = None
    runtime: Runtime = "torch"


def write_export(
    folder: Path, calibration: Calibration, origin: Origin, *, with_texts: bool, with_model: bool
) -> Manifest:
    """`folder` must not exist. Without the model's files, the export still has its fingerprint."""
    source, signals = calibration.source, _with_neighbours(calibration)
    reference = origin.reference if any(signal.on == REFERENCE for signal in signals) else None
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".calibrant-") as scratch:
        draft = Path(scratch) / "export"
        draft.mkdir()
        calibration.calibrator.save(draft / layout.CALIBRATOR)
        for position, signal in enumerate(signals):
            source.meter(signal).save(draft / layout.signal_file(position))
        _write_examples(source, draft / layout.EXAMPLES, with_texts)
        if origin.model:
            trained = source.having(Role.TRAIN) if "texts" in source.train_columns else []
            save_digests((text for rows in trained for text in rows.read("texts")), draft / layout.TRAINED_ON)
        if held_out := reference_rows_of(calibration):
            held_out.save(draft / layout.REFERENCE_ROWS)
        manifest = Manifest(
            calibrant=__version__,
            method=calibration.spec.method,
            label_names=source.classes.names,
            signals=signals,
            calibrator_signals=len(calibration.signals),
            thresholds=calibration.certificate,
            model=origin.model.record if origin.model else None,
            sha256={path.name: file_digest(path) for path in sorted(draft.iterdir())},
            takes_pairs=origin.takes_pairs,
            reference=reference.record if reference else None,
            table=origin.table,
            runtime=origin.runtime,
        )
        manifest.write(draft)
        if origin.model and with_model:
            _copy_model(origin.model, draft / layout.MODEL)
        if reference:
            _copy_model(reference, draft / layout.REFERENCE_MODEL)
        draft.rename(folder)
    return manifest


def _with_neighbours(calibration: Calibration) -> tuple[Signal, ...]:
    """Predictions show the nearest training examples even if the method has no use for them."""
    source, signals = calibration.source, calibration.signals
    has_some = any(str(signal.distance).startswith("knn") for signal in signals)
    can_search = "embeddings" in source.columns & source.train_columns
    return (*signals, Signal("knn")) if can_search and not has_some else signals


def _write_examples(source: OutputSource, path: Path, with_texts: bool) -> None:
    for train in source.having(Role.TRAIN):
        inside = (train.labels >= 0).nonzero()[0]
        texts = train.read("texts") if with_texts and "texts" in source.train_columns else None
        kept = None if texts is None else [texts[row] for row in inside]
        path.write_text(json.dumps({"labels": train.labels[inside].tolist(), "texts": kept}), "utf-8")


def _copy_model(model: SavedModel, target: Path) -> None:
    format_named(model.record.kind).copy(model.folder(), target)
