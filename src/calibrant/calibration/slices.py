"""A method's figures on each slice of its rows, and whether a slice is clearly past the bound of the whole.

A slice's rows keep the weights, the fits and the thresholds that they have in the whole. Nothing is certified for it.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from calibrant.arrays import Booleans, Floats, Integers
from calibrant.calibration.bound import Counts, Risk, p_value_of_excess, typical_group
from calibrant.calibration.certify import Certifier
from calibrant.calibration.figures import Scored, Scoring, calibration_errors
from calibrant.calibration.rules import LabelledEvidence
from calibrant.certificate import ANY_ANSWER, Certificate
from calibrant.outputs.source import OUT_OF_SCOPE_SET, TEST, UNLABELLED_SET

# The sets whose rows are sliced. One after another, those of a sample of traffic are its validation rows.
SLICED_SETS = (TEST, OUT_OF_SCOPE_SET, UNLABELLED_SET)
# The chance that any slice of a model is named although all keep the bound.
_FALSE_ALARMS = 0.05

# A slice's rows, by set.
Members = Mapping[str, Booleans]
Row = dict[str, float | bool | None]


def measure_slices(
    slices: Sequence[Members],
    scored: Mapping[str, Scored],
    scoring: Scoring,
    certifier: Certifier,
    certificates: Sequence[Certificate],
    oos_rate: float | None,
) -> list[list[Row]]:
    """For each slice, a row for each of the `certificates` that is certified, or else one row without decisions.

    `scored` and `scoring` gave the method's figures. `oos_rate` is None unless a share was stated.
    """
    partition, test = certifier.partition, certifier.test
    in_scope = partition.source.named(TEST)
    assert in_scope is not None and test is not None
    # Rows that cannot stand for the whole traffic, having none out of scope, cannot stand for a slice of it.
    measured = (each for each in certificates if each.certified and each.test_accepted is not None)
    lines = [_Line(each, test, oos_rate, each.decide(test.evidence) == "accept") for each in measured]
    found = []
    for members in slices:
        rows = np.concatenate([members[name] for name in SLICED_SETS if name in members])
        decided = rows[partition.certifying] if partition.source.sampling.is_traffic else rows
        figures: Row = {"n": len(np.flatnonzero(rows)), "n_decided": len(np.flatnonzero(decided))}
        figures |= _share("accuracy", scored[TEST].correct, members[TEST].astype(float), in_scope.groups)
        for figure in calibration_errors(scored, scoring, members):
            name, (low, high) = "ece" if figure.eval_set == TEST else "traffic_ece", figure.interval
            figures |= {name: figure.value, f"{name}_low": low, f"{name}_high": high, f"{name}_floor": figure.floor}
        found.append([figures | line.on(decided) for line in lines] or [figures])
    # Any line may be picked after looking, so the lines count as well as the slices.
    tested = [row for of_slice in found for row in of_slice if "p_value" in row]
    for row, p_value in zip(tested, _holm(np.array([row["p_value"] for row in tested])), strict=True):
        row |= {"p_value": p_value, "past_bound": p_value <= _FALSE_ALARMS}
    return found


@dataclass(frozen=True)
class _Line:
    """A certificate, and which of the rows that measure it are accepted."""

    certificate: Certificate
    test: LabelledEvidence
    oos_rate: float | None
    accepted: Booleans

    def on(self, rows: Booleans) -> Row:
        test, accepted = self.test, self.accepted & rows
        weights = test.weights(self.certificate.oos_rate or 0.0)
        row: Row = {"max_error": self.certificate.max_error, "n_accepted": len(np.flatnonzero(accepted))}
        row |= {"n_wrong": int(test.wrong[accepted].sum())}
        row |= _share("accepted", self.accepted, weights * rows, test.groups)
        row |= _share("accepted_error", test.wrong, weights * accepted, test.groups)
        return row | ({"p_value": self._p_value(accepted, weights)} if "accepted_error" in row else {})

    def _p_value(self, accepted: Booleans, weights: Floats) -> float:
        """The test by which test rows contradict a certificate, on counts that are divided by the design effect."""
        test, bound, effect = self.test, self.certificate.max_error or 0.0, 1.0
        counts = test.scores(self.oos_rate).only(accepted).counts(ANY_ANSWER, bound)
        if test.groups is not None:
            # About the bound, and not about the slice's own error, or one user's errors would look independent.
            effect = _clustering((test.wrong - bound) * weights * accepted, test.groups)
        inside, kept, outside = (math.ceil(n / effect) for n in (counts.in_scope, counts.accepted, counts.out_of_scope))
        wrong, leaked = (math.floor(n / effect) for n in (counts.wrong, counts.leaked))
        return p_value_of_excess(Counts(inside, kept, wrong, outside, leaked), Risk(bound, self.oos_rate or 0.0))


def _share(name: str, hits: Booleans | Floats, weights: Floats, groups: Integers | None) -> Row:
    """With Clopper and Pearson's interval on the effective number of rows. Empty if no row has a weight."""
    if not weights.any():
        return {}
    hits, weights, groups = hits[weights > 0], weights[weights > 0], None if groups is None else groups[weights > 0]
    share, rows = float(np.average(hits, weights=weights)), _effective(weights)
    if groups is not None:
        effect, count = typical_group(np.bincount(groups)), _effective(np.bincount(groups, weights))
        if 0 < share < 1 and count > 2:
            # Few groups show little of how rows cluster, for which Korn and Graubard widen by Student's t.
            doubt = (scipy.special.stdtrit(count - 1, 0.975) / scipy.special.ndtri(0.975)) ** 2
            effect = min(effect, doubt * _clustering((hits - share) * weights, groups))
        rows /= effect
    low = scipy.special.betaincinv(share * rows, (1 - share) * rows + 1, 0.025) if share > 0 else 0.0
    high = scipy.special.betaincinv(share * rows + 1, (1 - share) * rows, 0.975) if share < 1 else 1.0
    return {name: share, f"{name}_low": float(low), f"{name}_high": float(high)}


def _effective(weights: Floats | Integers) -> float:
    """Kish's number of equal weights that these are worth."""
    return float(weights.sum() ** 2 / (weights @ weights))


def _clustering(residuals: Floats, groups: Integers) -> float:
    """How much more their sum varies than if the rows were independent."""
    of_groups = np.bincount(groups, residuals)
    return max(float(of_groups @ of_groups / (residuals @ residuals)), 1.0)


def _holm(p_values: Floats) -> Iterator[float]:
    order = np.argsort(p_values, kind="stable")
    corrected = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return map(float, np.minimum(corrected, 1)[np.argsort(order)])
