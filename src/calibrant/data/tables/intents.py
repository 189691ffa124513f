"""A table of intents: each label with the descriptions that say what it means."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from calibrant.classes import Classes
from calibrant.data.corpus import Corpus
from calibrant.data.labels import class_names, match_label
from calibrant.data.tables.labelled import MOST_CLASSES, cite
from calibrant.errors import InputError
from calibrant.files.columns import USUAL_LABEL, Column, matches
from calibrant.files.table import read_table
from calibrant.text import clean_text

_LABEL = Column("label", (*USUAL_LABEL, "name", "intent_name"))
_DESCRIPTION = Column("description", ("description", "definition", "meaning", "desc"), required=False)
_REMEDY = "call its columns `label` and `description`"
_BETWEEN_WORDS = re.compile(r"[\s_./:-]+|(?<=[a-z])(?=[A-Z])")


@dataclass(frozen=True)
class Intents:
    """By label, in order, its descriptions. A label may have none. `notes` are warnings for the user."""

    descriptions: Mapping[str, tuple[str, ...]]
    notes: tuple[str, ...] = ()

    @classmethod
    def read(cls, path: str, encoding: str | None = None) -> Self:
        """A label with several descriptions has a row for each."""
        notes: list[str] = []
        try:
            records = list(read_table(Path(path), [_LABEL, _DESCRIPTION], encoding, notes.append))
        except InputError as error:
            # A table of intents has no setting by which to name a column.
            raise InputError(
                re.sub(r"name yours with `label`.*|rename one, or name it.*", _REMEDY, str(error))
            ) from error
        rows = []
        for record in records:
            label, description = record.cells[0].strip(), " ".join(clean_text(record.cells[1]).split())
            if description and not label:
                raise InputError(f"{path}, {record.place} has a description and no label; give each row its label")
            is_header = matches([label], _LABEL.names) and matches([description], _DESCRIPTION.names)
            if label and not is_header:
                rows.append((label, description))
        name_of = class_names(label for label, _ in rows)
        found: dict[str, dict[str, None]] = {name: {} for name in name_of.values()}
        if not 2 <= len(found) <= MOST_CLASSES:
            raise InputError(f"{path} has {len(found)} intent(s); give it 2 to {MOST_CLASSES:,}, with a row for each")
        for label, description in rows:
            found[name_of[label]] |= {description: None} if description else {}
        if not any(found.values()):
            if records[0].taken[1] is None and any(" " in cell.strip() for cell in records[0].others.values()):
                raise InputError(f"{path} has a column of text, and none of descriptions; {_REMEDY}")
            notes.append(f"{Path(path).name} has no `description` of any intent, so they go by their labels' words")
        return cls({name: tuple(texts) for name, texts in found.items()}, tuple(notes))

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(self.descriptions)

    def texts(self, label: str) -> tuple[str, ...]:
        """The label's descriptions, or else its own words: "card lost" for `card_lost`."""
        return self.descriptions[label] or (words_of(label),)

    def for_corpus(self, corpus: Corpus) -> tuple["Intents", Classes]:
        """The corpus's labels in its order and spelling, and then the table's others but for those out of scope."""
        names, notes = corpus.label_names, list(self.notes)
        described: dict[str, tuple[str, ...]] = dict.fromkeys(names, ())
        listed = set()
        for label, texts in self.descriptions.items():
            if match_label(label, corpus.out_of_scope_labels) is None:
                listed.add(name := label if (found := match_label(label, names)) is None else names[found])
                described[name] = (*described.get(name, ()), *texts)
        if listed.isdisjoint(names):
            raise spelt_otherwise(names)
        if lacking := [name for name in names if name not in listed]:
            notes.append(f"its table of intents lacks {cite(lacking, [])}, which go by their labels' words; add them")
        return Intents(described, tuple(notes)), Classes(tuple(described), tuple(range(len(names))))


def words_of(label: str) -> str:
    return " ".join(_BETWEEN_WORDS.split(label)).strip().lower() or label


def spelt_otherwise(labels: Sequence[str]) -> InputError:
    return InputError(
        f"the table of intents has none of the data's labels, such as {cite(labels[:1], [])}; spell them alike"
    )
