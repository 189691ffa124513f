"""A suite's sweeps as a whole: which settings vary, and what the results call them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from calibrant.classifiers.base import Classifier
from calibrant.storage.results.tables import RESULT_COLUMNS
from calibrant.suites.parts import Part
from calibrant.suites.schema import Ablation, Suite


class SweptSettings:
    """The settings that are written as a list, or that differ between the unlabelled entries of one name.

    Every part of that name then has the setting, at its default if need be. So an ablation of `k` includes the suite's
    own `knn`.
    """

    def __init__(self, suite: Suite) -> None:
        grids: list[Suite | Ablation] = [suite, *suite.ablations]
        parts: dict[str, Sequence[Part]] = {
            "training": suite.training,
            "method": [part for grid in grids for part in grid.methods or ()],
            "distance": [part for grid in grids for part in grid.distances or ()],
        }
        self._keys: dict[tuple[str, str], list[str]] = {}
        swept = {("model", key) for model in suite.models for key in model.swept}
        for kind, entries in parts.items():
            by_name = defaultdict(list)
            for entry in entries:
                by_name[entry.name].append(entry)
            for name, namesakes in by_name.items():
                self._keys[kind, name] = _varying(namesakes)
                swept |= {(kind, key) for key in self._keys[kind, name]}
        # SQL does not tell `K` from `k`.
        uses = Counter([*RESULT_COLUMNS, *(key for _, key in {(kind, key.lower()) for kind, key in swept})])
        self._columns = {(kind, key): f"{kind}_{key}" if uses[key.lower()] > 1 else key for kind, key in swept}

    @property
    def names(self) -> set[str]:
        return set(self._columns.values())

    def of_model(self, model: Classifier) -> dict[str, Any]:
        return {self._columns["model", key]: value for key, value in model.swept.items()}

    def of_part(self, kind: str, part: Part) -> dict[str, Any]:
        """By the names of their columns. `kind` is training, method or distance."""
        if not (keys := self._keys.get((kind, part.name))):
            return {}
        values = part.with_defaults
        return {self._columns[kind, key]: values.get(key) for key in keys}

    def family(self, kind: str, part: Part) -> str:
        """Its label without the swept settings, which all of its variants share."""
        return part.family(self._keys.get((kind, part.name), ()))


def _varying(entries: Sequence[Part]) -> list[str]:
    listed = {key for entry in entries for key in entry.swept}
    unlabelled = [entry.with_defaults for entry in entries if not entry.stated_label]
    differing = {key for each in unlabelled for key in each if each[key] != unlabelled[0].get(key)}
    return sorted(listed | differing)
