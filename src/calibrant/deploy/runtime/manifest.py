"""The exported folder and its manifest. docs/deploy.md describes the format; nothing in it is a pickle."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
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
MODEL, REFERENCE_MODEL, ANSWERER = "model", "reference", "answerer"
# The answerers of a model that calibrant runs, and of a vendor's answers.
OWN_MODEL, GIVEN_ANSWERS = "model", "table"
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
    # The share of the sample's answers that were no label, such as an LLM's own words.
    invented: float = 0.0

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> Self:
        lists = {name: tuple(entry[name]) for name in ("probabilities", "out_of_scope", "score_range")}
        return cls(entry["predicted"], entry["score"], invented=entry.get("invented", 0.0), **lists)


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
class SavedAnswerer:
    """All that it takes to rebuild an `Answerer`, in a run's record and in an export alike.

    `name` is the answerer's in the catalogue, and `classes` names the columns of its logits. `settings` are JSON
    values, and never a secret. An export gets a copy of `model`, of the files of `artifact`, and of each of `members`.
    """

    name: str
    classes: tuple[str, ...]
    settings: dict[str, Any] = field(default_factory=dict)
    model: SavedModel | None = None
    members: "dict[str, SavedAnswerer]" = field(default_factory=dict)
    # The kind and the key of the store's artifact that has its files.
    artifact: tuple[str, str] | None = None
    # For a kind that is not ours, its name among the classifiers.
    code: str | None = None
    # Where those files are now. calibrant sets it.
    folder: str | None = None

    def walk(self) -> "Iterator[SavedAnswerer]":
        """Itself, and then its members and theirs."""
        yield self
        for member in self.members.values():
            yield from member.walk()

    def changed(self, change: "Callable[[SavedAnswerer], SavedAnswerer]") -> "SavedAnswerer":
        """With `change` applied to its members and theirs, and then to itself."""
        return change(replace(self, members={name: each.changed(change) for name, each in self.members.items()}))

    @property
    def models(self) -> list[SavedModel]:
        """Its own and its members'."""
        return [each.model for each in self.walk() if each.model]

    @property
    def table(self) -> TableColumns | None:
        """The vendor's answers that it, or one of its members, must be given."""
        return next((TableColumns.from_json(each.settings) for each in self.walk() if each.name == GIVEN_ANSWERS), None)

    def placed_in(self, folder: Path) -> "SavedAnswerer":
        """As an export lays it out. A member's folder is numbered, since its name is the user's."""
        members = enumerate(self.members.items())
        return replace(
            self,
            model=self.model and SavedModel(str(folder / MODEL), self.model.record),
            members={name: each.placed_in(folder / f"member-{at}") for at, (name, each) in members},
            artifact=None,
            folder=str(folder / "files"),
        )

    def to_json(self) -> dict[str, Any]:
        """An export's entry, which has no path."""
        members = {name: each.to_json() for name, each in self.members.items()}
        model = self.model and self.model.record.to_json()
        return {
            "name": self.name,
            "classes": self.classes,
            "settings": self.settings,
            "model": model,
            "members": members,
            "code": self.code,
        }

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> "SavedAnswerer":
        """From what `to_json` gave. It must then be `placed_in` its folder."""
        _refuse_unknown(cls, entry, "this export")
        model = entry["model"] and SavedModel("", ModelRecord.from_json(entry["model"]))
        members = {name: cls.from_json(each) for name, each in entry["members"].items()}
        return cls(entry["name"], tuple(entry["classes"]), entry["settings"], model, members, code=entry["code"])


@dataclass(frozen=True)
class Origin:
    """What made some outputs, and so what their export holds.

    That is a `model` that calibrant runs, the columns of a vendor's `table`, or any other `answerer`. With none of
    them, the export takes logits.
    """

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
    answerer: SavedAnswerer | None = None

    @property
    def models(self) -> list[SavedModel]:
        """Those that its classifier runs."""
        return self.answerer.models if self.answerer else [self.model] if self.model else []

    @property
    def separate_reference(self) -> SavedModel | None:
        """The reference encoder, unless the classifier runs it anyway, and gives its embeddings as a column."""
        run = [self.model]
        if answerer := self.answerer:
            run = [answerer.model, *(each.model for each in answerer.members.values() if each.name == OWN_MODEL)]
        return None if self.reference in run else self.reference

    def as_answerer(self, classes: tuple[str, ...]) -> SavedAnswerer | None:
        """How it answers new messages, whatever its kind. None for saved outputs, which cannot."""
        if self.answerer or not (self.model or self.table):
            return self.answerer
        if self.table:
            return SavedAnswerer(GIVEN_ANSWERS, classes, json.loads(json.dumps(asdict(self.table))))
        return SavedAnswerer(OWN_MODEL, classes, model=self.model)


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
    # Of a classifier that is not just a `model` or a `table`. `table` is then that of its member, if it has one.
    answerer: SavedAnswerer | None = None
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
            _refuse_unknown(cls, entry, folder)
            _refuse_unknown(Certificate, entry["thresholds"] or {}, folder)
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
        return replace(manifest, answerer=manifest.answerer and manifest.answerer.placed_in(folder / ANSWERER))

    def write(self, folder: Path) -> None:
        """It is dated now, and so gets an id of its own."""
        models = {
            name: each and each.to_json() for name, each in (("model", self.model), ("reference", self.reference))
        }
        entry = {"format": FORMAT, **asdict(self), **models, "created": datetime.now(UTC).isoformat("T", "seconds")}
        del entry["id"], entry["answerer"]
        # Only where there is one, since a reader that does not know the field refuses the export.
        entry |= {"answerer": self.answerer.to_json()} if self.answerer else {}
        (folder / MANIFEST).write_text(json.dumps(entry, indent=1), "utf-8")

    def needs_torch(self, folder: Path) -> bool:
        """Whether the export in `folder` holds weights, or names a kind, that only the full package can run."""
        holds_some = any((folder / name).exists() for name in (MODEL, REFERENCE_MODEL))
        if self.answerer and any(each.code for each in self.answerer.walk()):
            return True
        return self.runtime == "torch" and bool(holds_some or (self.answerer and self.answerer.models))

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
            "answerer": SavedAnswerer.from_json,
        }
        return cls(
            **{**entry, **{name: read(entry[name]) for name, read in readers.items() if entry.get(name) is not None}}
        )


def _refuse_unknown(kind: Any, entry: Mapping[str, Any], export: object) -> None:
    for name in sorted(entry.keys() - {each.name for each in fields(kind)}):
        raise InputError(f"{export} has a rule that this calibrant cannot apply, {name!r}; upgrade calibrant")


def _from_earlier_format(entry: dict[str, Any]) -> dict[str, Any]:
    """Formats 1 and 2 decide as they always did. But on traffic their bound counted distinct texts, and is void."""
    if (rule := entry["thresholds"]) is not None:
        rule["checks_reading"] = TRAINED_ON in entry["sha256"]
        if rule.get("on_traffic") and rule["certified"]:
            rule["certified"] = False
            rule["advice"] = "its bound counted each distinct text once, and may not hold for messages; export it again"
    return entry | {"embeddings_only": all(signal["on"] == "embeddings" for signal in entry["signals"])}
