"""A round of labels for `certify`: the record of what was drawn, and the labels that come back for it.

The certificate is made from the record. The file that people fill in gives only each row's label, so nothing that is
done to that file can take a message out of the sample, or put one in.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from calibrant.calibration.aiming import Aim, Messages, Stratum
from calibrant.certificate import Certificate
from calibrant.data.corpus import Example
from calibrant.data.labels import match_label
from calibrant.deploy.runtime.manifest import TOPICS
from calibrant.deploy.runtime.predictor import Predictor
from calibrant.errors import InputError
from calibrant.files.table import tables_in
from calibrant.hashing import key_of
from calibrant.monitoring.sheets import (
    AUDIT,
    RECORD,
    FilledRow,
    is_as_written,
    merge_copies,
    read_sheet,
    write_privately,
)
from calibrant.text import same_text

# Raise it with any change to the rounds' sizes or risks, since a series must end under the rule that it began with.
_FORMAT = 1


@dataclass(frozen=True)
class Round:
    """What one round drew."""

    folder: Path
    # The model and calibrator that it was drawn for, as `scorer_of` names them.
    scorer: str
    aim: Aim
    group: str | None
    # The ids of the rounds before it.
    earlier: Sequence[str]
    drawn: Messages
    # For each drawn message, the key of the row that has its text. That row may be in an earlier round.
    row_keys: Sequence[str]
    # The rows of this round's file, by their keys.
    texts: Mapping[str, Example]
    # The `MarkCounts` of the logs, as JSON, against which the monitor will look for new topics.
    topics: Mapping[str, Any]

    @cached_property
    def id(self) -> str:
        return key_of(self._entry())

    def save(self) -> None:
        entry = {"format": _FORMAT, "id": self.id, "round": self._entry()}
        write_privately(self.folder / RECORD, json.dumps(entry).encode())

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            saved = json.loads(path.read_bytes())
            if saved["format"] > _FORMAT:
                raise InputError(f"{path} was written by a later calibrant; upgrade calibrant")
            if key_of(entry := saved["round"]) != saved["id"]:
                raise ValueError("its checksum differs")
        except InputError:
            raise
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{path} is damaged; the same command on the same logs draws it again, into a new folder"
            ) from error
        planning, drawn = (Messages(*map(np.array, entry[name])) for name in ("planning", "drawn"))
        strata = tuple(Stratum(*each) for each in entry["strata"])
        aim = Aim(Certificate.from_json(entry["asked"]), planning, entry["group"] is not None, strata)
        texts = {key: tuple(example) for key, example in entry["texts"].items()}
        loaded = cls(
            path.parent,
            entry["scorer"],
            aim,
            entry["group"],
            entry["earlier"],
            drawn,
            entry["rows"],
            texts,
            entry["topics"],
        )
        # A later release may give a certificate more fields, which must not change the id.
        vars(loaded)["id"] = saved["id"]
        return loaded

    def _entry(self) -> dict[str, Any]:
        def columns(messages: Messages) -> list[Any]:
            return [column.tolist() for column in vars(messages).values()]

        aim = {"asked": self.aim.asked.to_json(), "planning": columns(self.aim.planning), "strata": self.aim.strata}
        draw = {"drawn": columns(self.drawn), "rows": self.row_keys, "texts": self.texts, "topics": self.topics}
        return {"scorer": self.scorer, "group": self.group, "earlier": self.earlier, **aim, **draw}


def scorer_of(predictor: Predictor) -> str:
    """Equal for exports that give every message the same label and confidence, whatever their thresholds."""
    manifest = predictor.manifest
    models = [each and each.fingerprint for each in (manifest.model, manifest.reference)]
    files = {name: digest for name, digest in manifest.sha256.items() if name != TOPICS}
    answerer = [manifest.answerer.to_json()] if manifest.answerer else []
    return key_of(files, models, manifest.table and asdict(manifest.table), predictor.parts.checks_reading, *answerer)


def open_rounds(given: Sequence[Path], predictor: Predictor) -> list[Round]:
    """The rounds in or around these folders and files, from the first. Raises InputError unless they are one series."""
    found: dict[str, Round] = {}
    for path in given:
        if not path.exists():
            raise InputError(f"there is no folder {path}; correct the path")
        if not (records := sorted(path.rglob(RECORD) if path.is_dir() else path.parent.glob(RECORD))):
            raise InputError(
                f"{path} has no {RECORD}, so nothing shows how its rows were drawn; put the labelled file back in the "
                "folder that `calibrant certify --to-label` wrote, or give a random sample to a run as --traffic"
            )
        found |= {each.id: each for each in map(Round.load, records)}
    rounds = sorted(found.values(), key=lambda each: len(each.earlier))
    for position, each in enumerate(rounds):
        if each.scorer != scorer_of(predictor):
            raise InputError(f"{each.folder} was drawn for another model or calibrator; draw again for this export")
        if len(each.earlier) > position:
            raise InputError(f"{each.folder} is round {len(each.earlier) + 1}; give --labels each earlier round too")
        if list(each.earlier) != [before.id for before in rounds[:position]]:
            raise InputError(
                f"{each.folder} was not drawn to add to {rounds[position - 1].folder}; give --labels one series of "
                "rounds, each drawn with --labels for those before it"
            )
    return rounds


def labelled(
    rounds: Sequence[Round], given: Sequence[Path], predictor: Predictor, say: Callable[[str], None]
) -> list[Messages]:
    """Each round's messages with their outcomes. One whose row was skipped, removed or edited is wrong."""
    written = {key: example for each in rounds for key, example in each.texts.items()}
    key_of_text, edited = {same_text(*example): key for key, example in written.items()}, {}

    def checked(row: FilledRow) -> FilledRow:
        if (key := row.key or key_of_text.get(same_text(*row.example), "")) not in written:
            raise InputError(
                f"{row.place} is not a row that was drawn for these rounds, and rows chosen in any other way cannot "
                "certify; remove it, or give --labels its own round too"
            )
        if is_as_written(written[key], row.example):
            return row._replace(key=key)
        edited[key] = row.place
        return row._replace(key=key, label="")

    # A round whose texts were all labelled before has no file.
    empty = {each.folder for each in rounds if not each.texts}
    files = dict.fromkeys(file for path in given if path not in empty for file in tables_in(path))
    rows = merge_copies([list(map(checked, read_sheet(file, predictor, say))) for file in files])
    labels = {key: row.label for key, row in rows.items() if row.label}
    for each in rounds:
        if each.texts and labels.keys().isdisjoint(each.texts) and edited.keys().isdisjoint(each.texts):
            raise InputError(f"{each.folder / AUDIT} has no labels yet; fill in its column `label`")

    lost = [key for key in written if key not in labels]
    faults = {
        "have another text than was drawn": [edited[key] for key in lost if key in edited],
        "have no label": [rows[key].place for key in lost if key in rows and key not in edited],
        "were removed": [f"the one with the key {key}" for key in lost if key not in rows],
    }
    for fault, places in faults.items():
        if places:
            say(f"warning: {len(places):,} row(s) {fault}, such as {places[0]}; they count as wrong until mended.")
    column_of = {label: match_label(label, predictor.answerer.classes) for label in set(labels.values())}
    if unknown := [rows[key].place for key, label in labels.items() if column_of[label] is None]:
        say(f"{len(unknown):,} row(s) have a label that the classifier lacks, as in {unknown[0]}: out of scope.")

    def outcomes(each: Round) -> Messages:
        truth = [column_of[labels[key]] if key in labels else None for key in each.row_keys]
        return replace(each.drawn, wrong=(np.array(truth) != each.drawn.predicted).astype(np.float64))

    return list(map(outcomes, rounds))
