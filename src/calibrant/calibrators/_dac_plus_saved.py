"""Answers from a `dac_plus` that release 0.1 or 0.2 fitted, since an export never changes an answer. It cannot fit."""

from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from calibrant.arrays import Floats
from calibrant.calibrators._base import FitRows
from calibrant.calibrators._dac_plus import DacPlus
from calibrant.calibrators._maths import log_sigmoid, log_softmax, mix_with_uniform
from calibrant.calibrators._solvers import with_intercept


class SavedDacPlus(DacPlus):
    """T = exp(c + e·x) and w = sigmoid(-a - b·x), whatever the damage. Without `oos_rate`, s is mixed into p."""

    temperature_: Floats
    gate_: Floats
    damage_ = "none"
    scope_by_damage_ = 0.0

    @classmethod
    def of(cls, loaded: DacPlus) -> Self:
        saved = cls(loaded.oos_rate, loaded.shift_weight)
        saved.__dict__ = dict(vars(loaded))
        return saved

    def save(self, path: Path | str) -> None:
        """Under the name that it was loaded by."""
        plain = DacPlus()
        plain.__dict__ = dict(vars(self))
        plain.save(path)

    def in_scope(self, logits: ArrayLike, distances: ArrayLike | None = None) -> Floats | None:
        rows = self._as_fitted(logits, distances)
        return None if self.scope_ is None else np.exp(log_sigmoid(self._scope_odds(*rows)))

    def _fit(self, rows: FitRows) -> None:
        raise ValueError("this calibrator was saved by an earlier release, and only answers; fit a new DacPlus")

    def _in_scope(self, logits: Floats, distances: Floats) -> Floats:
        design = with_intercept(self._standardised(distances))
        log_soft = log_softmax(logits * np.exp(-np.clip(design @ self.temperature_, -20, 20))[:, None])
        return mix_with_uniform(log_soft, log_sigmoid(-design @ self.gate_)[:, None])

    def _log_proba(self, logits: Floats, distances: Floats) -> Floats:
        in_scope = self._in_scope(logits, distances)
        if self.scope_ is None or self.oos_rate is not None:
            return in_scope
        return mix_with_uniform(in_scope, log_sigmoid(self._scope_odds(logits, distances))[:, None])

    def _score(self, logits: Floats, distances: Floats) -> Floats:
        return self._log_odds(logits, distances)
