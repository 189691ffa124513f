"""The exported folder. docs/deploy.md describes the format; nothing in it is a pickle."""

import json
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from calibrant import __version__
from calibrant.decisions.fitting import Fitted
from calibrant.errors import InputError
from calibrant.evaluation.saved import SavedModel, SavedOutputs
from calibrant.hashing import file_digest
from calibrant.models.kinds import kind_named
from calibrant.signals import Signal

FORMAT = 1
MANIFEST, CALIBRATOR, EXAMPLES, MODEL = "calibrant.json", "calibrator.npz", "examples.json", "model"


def signal_file(position: int) -> str:
    return f"signal-{position}.npz"


def write_folder(folder: Path, saved: SavedOutputs, fitted: Fitted, *, with_texts: bool, with_model: bool) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".calibrant-") as scratch:
        draft = Path(scratch) / "export"
        draft.mkdir()
        fitted.calibrator.save(draft / CALIBRATOR)
        signals = _with_neighbours(saved, fitted.signals)
        for position, signal in enumerate(signals):
            saved.meter(signal).save(draft / signal_file(position))
        if saved.train is not None:
            inside = (saved.train.labels >= 0).nonzero()[0]
            texts = saved.train.columns.get("texts") if with_texts else None
            examples = {"labels": saved.train.labels[inside].tolist(), "texts": texts and [texts[i] for i in inside]}
            (draft / EXAMPLES).write_text(json.dumps(examples), "utf-8")
        manifest = {
            "format": FORMAT,
            "calibrant": __version__,
            "method": fitted.name,
            "label_names": saved.label_names,
            "signals": [asdict(signal) for signal in signals],
            "calibrator_signals": len(fitted.signals),
            "thresholds": fitted.thresholds,
            "model": saved.model and saved.model.record.to_json(),
            "sha256": {path.name: file_digest(path) for path in sorted(draft.iterdir())},
        }
        (draft / MANIFEST).write_text(json.dumps(manifest, indent=1), "utf-8")
        if saved.model and with_model:
            _copy_model(saved.model, draft / MODEL)
        draft.rename(folder)


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_text("utf-8"))
        found = int(manifest["format"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder} has no readable {MANIFEST}; give a folder that `calibrant export` wrote") from error
    if found > FORMAT:
        raise InputError(f"{folder} has format {found}, and this calibrant reads up to {FORMAT}; upgrade calibrant")
    for name, digest in manifest["sha256"].items():
        if not (folder / name).is_file() or file_digest(folder / name) != digest:
            raise InputError(f"{folder / name} is missing or damaged; copy or export the folder again")
    return manifest


def _with_neighbours(saved: SavedOutputs, signals: tuple[Signal, ...]) -> tuple[Signal, ...]:
    """Predictions show the nearest training examples even if the method has no use for them."""
    nearest = Signal("knn")
    has_some = any(str(signal.distance).startswith("knn") for signal in signals)
    return signals if has_some or not saved.can_measure(nearest) else (*signals, nearest)


def _copy_model(model: SavedModel, target: Path) -> None:
    kind = kind_named(model.record.kind)
    source = kind.fetch(model.location)
    if kind.fingerprint(source) != model.record.fingerprint:
        raise InputError(f"{source} has changed since the run; run the suite again, or export with --no-model")
    kind.copy(source, target)
