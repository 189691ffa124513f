"""The exported folder and its manifest. docs/deploy.md describes the format; nothing in it is a pickle."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, Self

from calibrant.certificate import Certificate
from calibrant.errors import InputError
from calibrant.hashing import file_digest
from calibrant.models.formats import ModelRecord
from calibrant.signals import Signal

# Format 2 adds ONNX models. Any other export is still written as format 1, which earlier releases open.
FORMAT = 2
Runtime = Literal["torch", "onnx", "onnx-int8"]
MANIFEST, CALIBRATOR, EXAMPLES = "calibrant.json", "calibrator.npz", "examples.json"
TRAINED_ON = "trained-on.npz"
REFERENCE_ROWS = "monitor.npz"
MODEL, REFERENCE_MODEL = "model", "reference"


def signal_file(position: int) -> str:
    return f"signal-{position}.npz"


@dataclass(frozen=True)
class TableColumns:
    """The columns of a vendor's answers that a calibrator was fitted on, and the labels by which it refuses."""

    predicted: str | None
    score: str | None
    probabilities: tuple[str, ...]
    out_of_scope: tuple[str, ...]
    # The lowest and the highest score of an answer.
    score_range: tuple[float, ...]

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> Self:
        lists = (tuple(entry[name]) for name in ("probabilities", "out_of_scope", "score_range"))
        return cls(entry["predicted"], entry["score"], *lists)

    def to_json(self) -> dict[str, object]:
        return asdict(self)


@dataclass(frozen=True)
class Manifest:
    """What an export holds. The first `calibrator_signals` of its `signals` feed the calibrator."""

    calibrant: str
    method: str
    label_names: tuple[str, ...]
    signals: tuple[Signal, ...]
    calibrator_signals: int
    thresholds: Certificate | None
    model: ModelRecord | None
    # By file name.
    sha256: Mapping[str, str]
    # None where the export does not know whether its classifier takes pairs of texts.
    takes_pairs: bool | None = None
    reference: ModelRecord | None = None
    table: TableColumns | None = None
    # What runs its model and its reference encoder.
    runtime: Runtime = "torch"

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Raises InputError unless the folder is a whole export of a format that this calibrant knows."""
        try:
            entry = json.loads((folder / MANIFEST).read_text("utf-8"))
            found = int(entry["format"])
            manifest = cls._from_json(entry) if found <= FORMAT else None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{folder} has no readable {MANIFEST}; give a folder that `calibrant export` wrote"
            ) from error
        if manifest is None:
            raise InputError(f"{folder} has format {found}, and this calibrant reads up to {FORMAT}; upgrade calibrant")
        for name, digest in manifest.sha256.items():
            if not (folder / name).is_file() or file_digest(folder / name) != digest:
                raise InputError(f"{folder / name} is missing or damaged; copy or export the folder again")
        return manifest

    def write(self, folder: Path) -> None:
        models = {
            name: each and each.to_json() for name, each in (("model", self.model), ("reference", self.reference))
        }
        entry = {"format": 1 if self.runtime == "torch" else FORMAT, **asdict(self), **models}
        (folder / MANIFEST).write_text(json.dumps(entry, indent=1), "utf-8")

    def needs_torch(self, folder: Path) -> bool:
        """Whether the export in `folder` holds weights that only the full package can run."""
        return self.runtime == "torch" and any((folder / name).exists() for name in (MODEL, REFERENCE_MODEL))

    @classmethod
    def _from_json(cls, entry: Mapping[str, Any]) -> Self:
        return cls(
            calibrant=entry["calibrant"],
            method=entry["method"],
            label_names=tuple(entry["label_names"]),
            signals=tuple(map(Signal.from_json, entry["signals"])),
            calibrator_signals=entry["calibrator_signals"],
            thresholds=entry["thresholds"] and Certificate.from_json(entry["thresholds"]),
            model=entry["model"] and ModelRecord.from_json(entry["model"]),
            sha256=dict(entry["sha256"]),
            takes_pairs=entry.get("takes_pairs"),
            reference=ModelRecord.from_json(entry["reference"]) if entry.get("reference") else None,
            table=TableColumns.from_json(entry["table"]) if entry.get("table") else None,
            runtime=entry.get("runtime", "torch"),
        )
