"""What a run writes down about each checkpoint, so that no command has to work its plan out again."""

from dataclasses import dataclass

from pydantic import TypeAdapter

from calibrant.calibration.figures import Scoring
from calibrant.calibration.spec import Spec
from calibrant.storage.runs.run_outputs import RunOutputs


@dataclass(frozen=True)
class RecordedCell:
    """A method and a distance by their labels, what those meant, and the key of the cell's artifact."""

    method: str
    distance: str | None
    spec: Spec
    key: str
    # False if its calibrator was fitted on rows that now certify.
    can_reuse_fit: bool = True


@dataclass(frozen=True)
class CheckpointRecord:
    """It is stored as JSON in the table `records`. A new field needs a default, and none is ever renamed."""

    outputs: RunOutputs
    # The share out of scope and the decision that the suite asked for.
    asked: Spec
    scoring: Scoring
    # In the suite's order, without ablations.
    cells: tuple[RecordedCell, ...]

    @classmethod
    def from_json(cls, text: str) -> "CheckpointRecord":
        return _JSON.validate_json(text)

    def to_json(self) -> str:
        return _JSON.dump_json(self).decode()


_JSON = TypeAdapter(CheckpointRecord)
