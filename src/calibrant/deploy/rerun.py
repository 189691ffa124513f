"""A source's rows, with the outputs of other models than those that made it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

from calibrant.calibration.candidates import Candidates
from calibrant.deploy.writer import SavedModel
from calibrant.models.formats import Columns, Example, Model, open_model
from calibrant.outputs.source import OutputSource, RowSet
from calibrant.signals import REFERENCE


class Runner:
    """Loads a model on first use, and runs it once for each set of texts."""

    def __init__(self, saved: SavedModel) -> None:
        self.saved = saved
        self._known: dict[tuple[Example, ...], Columns] = {}

    @cached_property
    def model(self) -> Model:
        return open_model(self.saved.folder(), self.saved.record)

    def outputs(self, examples: Sequence[Example]) -> Columns:
        if (key := tuple(examples)) not in self._known:
            # No model takes an empty set, and its columns still need their widths.
            found = self.model.outputs(key or [("",)])
            self._known[key] = {name: values[: len(key)] for name, values in found.items()}
        return self._known[key]


def rerun(candidates: Candidates, model: Runner | None, reference: Runner | None) -> OutputSource:
    """A set is run when it is first read, and no index or distance is reused. Without a runner, its columns stay."""

    def read(rows: RowSet, column: str) -> Any:
        runner = None if column == "texts" else reference if column == REFERENCE else model
        if runner is None:
            return rows.read(column)
        return runner.outputs(candidates.examples(rows))["embeddings" if column == REFERENCE else column]

    source = candidates.source
    sets = [replace(rows, read=cache(partial(read, rows))) for rows in source.sets]
    return OutputSource(source.classes, sets, source.columns, source.train_columns, source.sampling)
