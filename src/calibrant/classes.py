"""How a dataset's labels line up with a model's outputs."""

from dataclasses import dataclass

import numpy as np

from calibrant.arrays import OUT_OF_SCOPE, Integers


@dataclass(frozen=True)
class Classes:
    """The names of the model's columns, and the column of each of the data's labels."""

    names: tuple[str, ...]
    column_of: tuple[int, ...]
    # The columns by which the model itself says that a text is out of scope.
    refusals: tuple[int, ...] = ()

    @classmethod
    def in_order(cls, names: tuple[str, ...]) -> "Classes":
        """For a model whose columns are the data's labels."""
        return cls(names, tuple(range(len(names))))

    def columns(self, labels: Integers) -> Integers:
        # The extra entry is the one that -1 selects.
        return np.array([*self.column_of, OUT_OF_SCOPE])[labels]
