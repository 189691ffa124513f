"""Planning: the precision in which a model is trained, and that in which its scored outputs are computed."""

from dataclasses import dataclass, replace

from calibrant.models.recipe import Precision
from calibrant.storage.artifacts import Artifacts
from calibrant.suites.schema import ModelSpec
from calibrant.tasks.finetune import Finetune


@dataclass(frozen=True)
class Precisions:
    outputs: Precision
    # Each of these will do for training. The first is used unless the store has a checkpoint in another.
    training: tuple[Precision, ...]

    @classmethod
    def of(cls, model: ModelSpec, devices: str, fastest: Precision) -> "Precisions":
        """`devices` names the kinds of device that may get the work, and `fastest` suits them all."""
        if model.precision != "auto":
            return cls(model.precision, (model.precision,))
        if "cpu" not in devices.split(", "):
            return cls(fastest, (fastest,))
        # Outputs stay in float32, so that an export gives what was certified on any CPU.
        return cls("float32", (fastest, "float32", "bfloat16"))

    def training_step(self, step: Finetune, artifacts: Artifacts | None) -> Finetune:
        """`step` in the precision to train in. A move to another CPU must neither train again nor change results."""
        steps = [replace(step, recipe=replace(step.recipe, precision=precision)) for precision in self.training]
        stored = [each for each in steps if artifacts is not None and artifacts.has(each.ref)]
        return min(stored, key=lambda each: each.recipe.precision != "float32", default=steps[0])
