"""The exported folder and its manifest. docs/deploy.md describes the format; nothing in it is a pickle."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, Self

from calibrant.certificate import Certificate
from calibrant.errors import InputError
from calibrant.hashing import file_digest
from calibrant.models.formats import Model, ModelRecord, format_named, open_model
from calibrant.signals import Signal

# Raise it with any new rule, since the readers of formats 1 and 2 ignore fields that they do not know.
FORMAT = 3
Runtime = Literal["torch", "onnx", "onnx-int8"]
MANIFEST, CALIBRATOR, EXAMPLES = "calibrant.json", "calibrator.npz", "examples.json"
TRAINED_ON, FITTED_ON = "trained-on.npz", "fitted-on.npz"
REFERENCE_ROWS = "monitor.npz"
# Only in an export that `certify` wrote: the topics of the traffic that it was certified on.
TOPICS = "topics.json"
MODEL, REFERENCE_MODEL = "model", "reference"
_ID_LENGTH = 24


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


@dataclass(frozen=True)
class SavedModel:
    """A model's folder or Hub id, and how it was run."""

    location: str
    record: ModelRecord
    # The key of its folder in the store, if a run made it.
    artifact: str | None = None
    # The Hub commit that `location` meant at the time.
    commit: str | None = None

    def folder(self) -> Path:
        """Raises InputError if its files are no longer those that were run."""
        kind = format_named(self.record.kind)
        folder = kind.fetch(self.location)
        if kind.fingerprint(folder) != self.record.fingerprint:
            raise InputError(f"{folder} has changed since the run; run the suite again, or export with --no-model")
        return folder

    def open(self) -> Model:
        return open_model(self.folder(), self.record)


@dataclass(frozen=True)
class Origin:
    """What made some outputs, and so what their export takes: texts for a `model`, a `table`'s answers, or logits."""

    model: SavedModel | None = None
    reference: SavedModel | None = None
    table: TableColumns | None = None
    takes_pairs: bool | None = None
    # The columns that the run was told to read its texts from.
    text_columns: tuple[str, ...] = ()
    # Set if the outputs were probabilities.
    probability_floor: float | None = None
    runtime: Runtime = "torch"
    # The id of the run, once it is opened for an export.
    run: str | None = None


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
    text_columns: tuple[str, ...] = ()
    probability_floor: float | None = None
    embeddings_only: bool = False
    # The run that it came from, if any, and when it was written. Formats 1 and 2 have neither.
    run: str | None = None
    created: str | None = None
    # The start of the SHA-256 of the manifest's file, which covers every other. Only `read` sets it.
    id: str = ""

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Raises InputError unless the folder is a whole export, all of whose rules this calibrant can apply."""
        try:
            entry = json.loads(content := (folder / MANIFEST).read_bytes())
            entry["id"] = hashlib.sha256(content).hexdigest()[:_ID_LENGTH]
            if (found := int(entry.pop("format"))) > FORMAT:
                raise InputError(
                    f"{folder} has format {found}, and this calibrant reads up to {FORMAT}; upgrade calibrant"
                )
            for kind, given in ((cls, entry), (Certificate, entry["thresholds"] or {})):
                for name in sorted(given.keys() - {field.name for field in fields(kind)}):
                    raise InputError(
                        f"{folder} has a rule that this calibrant cannot apply, {name!r}; upgrade calibrant"
                    )
            manifest = cls._from_json(entry if found == FORMAT else _from_earlier_format(entry))
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{folder} has no readable {MANIFEST}; give a folder that `calibrant export` wrote"
            ) from error
        for name, digest in manifest.sha256.items():
            if not (folder / name).is_file() or file_digest(folder / name) != digest:
                raise InputError(f"{folder / name} is missing or damaged; copy or export the folder again")
        return manifest

    def write(self, folder: Path) -> None:
        """It is dated now, and so gets an id of its own."""
        models = {
            name: each and each.to_json() for name, each in (("model", self.model), ("reference", self.reference))
        }
        entry = {"format": FORMAT, **asdict(self), **models, "created": datetime.now(UTC).isoformat("T", "seconds")}
        del entry["id"]
        (folder / MANIFEST).write_text(json.dumps(entry, indent=1), "utf-8")

    def needs_torch(self, folder: Path) -> bool:
        """Whether the export in `folder` holds weights that only the full package can run."""
        return self.runtime == "torch" and any((folder / name).exists() for name in (MODEL, REFERENCE_MODEL))

    @classmethod
    def _from_json(cls, entry: Mapping[str, Any]) -> Self:
        readers: dict[str, Callable[[Any], Any]] = {
            "label_names": tuple,
            "text_columns": tuple,
            "signals": lambda signals: tuple(map(Signal.from_json, signals)),
            "thresholds": Certificate.from_json,
            "model": ModelRecord.from_json,
            "reference": ModelRecord.from_json,
            "table": TableColumns.from_json,
        }
        return cls(
            **{**entry, **{name: read(entry[name]) for name, read in readers.items() if entry.get(name) is not None}}
        )


def _from_earlier_format(entry: dict[str, Any]) -> dict[str, Any]:
    """Formats 1 and 2 decide as they always did. But on traffic their bound counted distinct texts, and is void."""
    if (rule := entry["thresholds"]) is not None:
        rule["checks_reading"] = TRAINED_ON in entry["sha256"]
        if rule.get("on_traffic") and rule["certified"]:
            rule["certified"] = False
            rule["advice"] = "its bound counted each distinct text once, and may not hold for messages; export it again"
    return entry | {"embeddings_only": all(signal["on"] == "embeddings" for signal in entry["signals"])}
