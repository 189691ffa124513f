"""Stage: put a table of predictions into the store, as a model's outputs are kept."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from calibrant.arrays import Floats
from calibrant.deploy.manifest import TableColumns
from calibrant.hashing import key_of
from calibrant.models.formats import TABLE
from calibrant.storage.artifacts import Ref
from calibrant.storage.texts import TextSet
from calibrant.tasks.step import Step, Workplace

_VERSION = 1


@dataclass(frozen=True, eq=False)
class Table:
    """A classifier that is known only by its answers to some sets of texts. It stands where a `Checkpoint` does."""

    location: str
    fingerprint: str
    header: TableColumns
    columns: tuple[str, ...]
    answers: Mapping[TextSet, Mapping[str, Floats]]

    @property
    def settings(self) -> dict[str, object]:
        return {"kind": TABLE.name, "columns": self.columns, **self.header.to_json()}

    def outputs_of(self, texts: TextSet) -> Ref:
        return Ref("outputs", key_of(_VERSION, self.fingerprint, texts.key))


@dataclass(frozen=True)
class Tabulate(Step):
    """Planning has already read the table, so this runs in the flow's process."""

    stage = "prepare"
    role = "CPU"
    stays_with_flow = True
    table: Table

    @property
    def inputs(self) -> list[Ref]:
        return []

    @property
    def outputs(self) -> list[Ref]:
        return list(map(self.table.outputs_of, self.table.answers))

    @property
    def settings(self) -> dict[str, Any]:
        return {"rows": sum(texts.size for texts in self.table.answers), **self.table.header.to_json()}

    def run(self, place: Workplace) -> None:
        for texts, columns in self.table.answers.items():
            place.artifacts.ensure(self.table.outputs_of(texts), partial(_save, columns))


def _save(columns: Mapping[str, Floats], folder: Path) -> None:
    for name, values in columns.items():
        np.save(folder / f"{name}.npy", values)
