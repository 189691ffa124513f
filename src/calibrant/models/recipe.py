"""Everything that decides what a fine-tuning run produces."""

import math
from dataclasses import dataclass
from typing import Literal

Precision = Literal["float32", "bfloat16", "float16"]
# Which state is a classifier's embedding: the first token's, or the one that its head reads. In BERT they are the same.
# A sentence encoder has "encode" if it needs the settings of `has_own_processing`, which exports with "first" ignore.
Embedding = Literal["first", "head", "encode"]
Schedule = Literal["linear", "constant"]

# Adam moves a weight by about its rate a step. At the encoder's rate, a new last layer cannot grow in a few epochs
# to the logit gaps that many classes need, and the model ends accurate but under-confident.
DEFAULT_HEAD_SPEEDUP = 10.0


@dataclass(frozen=True)
class SngpSettings:
    spectral_bound: float = 6.0
    random_features: int = 1024
    # Length of a random feature's weight vector. uncertainty-baselines' deviation of 0.05 gives
    # this at 768 dimensions; as a length it carries over to other widths.
    feature_scale: float = 1.386
    mean_field_factor: float = 30.0
    ridge: float = 1.0


@dataclass(frozen=True)
class Recipe:
    learning_rate: float
    epochs: int
    batch_size: int = 32
    weight_decay: float = 0.01
    schedule: Schedule = "linear"
    warmup: float = 0.06
    max_grad_norm: float = 1.0
    max_length: int = 256
    precision: Precision = "float32"
    label_smoothing: float = 0.0
    sngp: SngpSettings | None = None
    seed: int = 0
    # How many times faster than the encoder the last layer learns.
    head_speedup: float = 1.0

    def steps_per_epoch(self, rows: int) -> int:
        return math.ceil(rows / self.batch_size)

    def rate_at(self, step: int, steps: int) -> float:
        warmup_steps = round(self.warmup * steps)
        if step < warmup_steps:
            return self.learning_rate * (step + 1) / warmup_steps
        if self.schedule == "constant":
            return self.learning_rate
        return self.learning_rate * (steps - step) / (steps - warmup_steps)


def default_learning_rate(hidden_size: int) -> float:
    """5e-5 for a base model, and more for narrower ones, which barely move at that rate."""
    return float(f"{min(max(5e-5 * (768 / hidden_size) ** 2, 1e-5), 5e-4):.2g}")


def default_epochs(rows: int, batch_size: int) -> int:
    """Three, or up to twenty when three would be under 300 steps."""
    return min(max(3, math.ceil(300 / math.ceil(rows / batch_size))), 20)
