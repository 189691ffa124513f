"""From a source and a spec to a fitted method, its certificate and its scores. Flows and commands all call this."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from calibrant.arrays import Booleans
from calibrant.calibration.certify import certify
from calibrant.calibration.figures import Figure, Scoring, all_figures
from calibrant.calibration.partition import Partition
from calibrant.calibration.scored import Scored, apply_method
from calibrant.calibration.spec import Spec
from calibrant.calibrators import Detector, TopLabelCalibrator
from calibrant.calibrators._base import Sample
from calibrant.certificate import Certificate
from calibrant.errors import InputError, RunError
from calibrant.outputs.source import OUT_OF_SCOPE_SET, TEST, OutputSource, Role, RowSet
from calibrant.signals import Signal

_TRAFFIC_FOLDS = 10


@dataclass(frozen=True)
class Calibration:
    """A fitted method. `certificate` is None unless the spec asked for a decision and the method gives confidences."""

    spec: Spec
    partition: Partition
    method: Detector
    signals: tuple[Signal, ...]
    certificate: Certificate | None = None

    @property
    def source(self) -> OutputSource:
        return self.partition.source

    @property
    def calibrator(self) -> TopLabelCalibrator:
        if not isinstance(self.method, TopLabelCalibrator):
            raise InputError(f"{self.spec.method} only ranks and gives no confidence; use a method such as dac_plus")
        return self.method

    @cached_property
    def scored(self) -> dict[str, Scored]:
        """Every evaluated set, by a calibrator that saw none of its rows: on a traffic sample, that of another fold."""
        sets = self.source.having(Role.EVALUATE)
        if not any(rows.name == TEST for rows in sets):
            raise InputError("there are no in-scope test rows to score on; save test_logits and test_labels too")
        folds = list(self._cross_fits()) if self.source.sampling.is_traffic else []
        return {rows.name: self._score(rows, folds) for rows in sets}

    def figures(self, scoring: Scoring) -> list[Figure]:
        noisy = [rows.name for rows in self.source.having(Role.EVALUATE) if rows.noise]
        return all_figures(self.scored, scoring, noisy)

    def _cross_fits(self) -> Iterator[tuple[Detector, Booleans]]:
        for fold in self.partition.folds(np.ones_like(self.partition.offered), _TRAFFIC_FOLDS):
            yield fit(self.partition, self.spec, self.partition.offered & ~fold)[0], fold

    def _score(self, rows: RowSet, folds: list[tuple[Detector, Booleans]]) -> Scored:
        sample = self.source.sample(rows, self.signals)
        if not folds or not (rows.name in (TEST, OUT_OF_SCOPE_SET) or rows.noise):
            return apply_method(self.method, sample)
        members = (self.partition.labels < 0) == (rows.name == OUT_OF_SCOPE_SET)
        parts = [(method, fold[members]) for method, fold in folds if fold[members].any()]
        scored = Scored.joined([apply_method(method, sample.where(part)) for method, part in parts])
        return scored.take(np.argsort(np.concatenate([np.flatnonzero(part) for _, part in parts])))


def calibrate(
    source: OutputSource, spec: Spec, fitted: tuple[Detector, tuple[Signal, ...]] | None = None
) -> Calibration:
    """Fits the spec's method on the source's validation rows, and certifies thresholds if the spec asks.

    `fitted` is the stored result of that very fit, if there is one. Raises InputError if the source lacks what the
    method needs, and RunError if its solver fails.
    """
    partition = Partition.of(source)
    method, signals = fitted or fit(partition, spec, partition.fitting if spec.decides else partition.offered)
    certifies = spec.decides and isinstance(method, TopLabelCalibrator)
    return Calibration(
        spec, partition, method, signals, certify(method, signals, partition, spec) if certifies else None
    )


def fit(partition: Partition, spec: Spec, rows: Booleans) -> tuple[Detector, tuple[Signal, ...]]:
    """The spec's method, fitted on `rows` of the validation rows, with the signals that it takes."""
    source, outside = partition.source, partition.labels < 0
    own_share = float(outside[rows].mean()) if source.sampling.is_traffic else None
    method = spec.unfitted(source.columns, source.sampling.is_traffic, own_share)
    signals = spec.signals(method, source.columns, source.train_columns)
    parts = [partition.sample(rows & ~outside, signals)]
    if method.ood_rows != "unused":
        blocks = [each for each in source.having(Role.SOURCE) if each.name.startswith(f"source/{spec.ood_source}/")]
        # Stores of release 0.1 do not list another dataset's rows, so there the dataset's own stand in.
        if blocks:
            ood = Sample.of(*(source.sample(block, signals) for block in blocks))
        else:
            ood = partition.sample(rows & outside, signals)
        # A traffic sample's rows all count, so that they keep their shares.
        takes_all = spec.ood_size is None or (source.sampling.is_traffic and not blocks)
        parts.append(ood if takes_all else ood.where(np.arange(len(ood)) < (spec.ood_size or 0)))
    originals = sum(map(len, parts))
    for copy in source.having(Role.COPY):
        if (copy.noise, copy.level) in method.fit_noise:
            parts.append(source.sample(copy, signals).where(rows[: len(copy.labels)]))
    whole = Sample.of(*parts)
    if source.classes.refusals:
        method.refusals_ = list(source.classes.refusals)
    method.expect(signals)
    try:
        method.fit(whole.logits, whole.labels, whole.distances, shifted=np.arange(len(whole)) >= originals)
    except ValueError as error:
        raise InputError(f"{spec.method}: {error}") from error
    except RuntimeError as error:
        raise RunError(f"{spec.method}: {error}; use another method") from error
    return method, signals


def scoring_for(source: OutputSource, scoring: Scoring) -> Scoring:
    """A traffic sample is scored at its own share of out-of-scope rows, unless one is stated."""
    if not source.sampling.is_traffic or scoring.oos_rate is not None:
        return scoring
    labels = np.concatenate([rows.labels for rows in source.having(Role.FIT)])
    return Scoring(float((labels < 0).mean()), scoring.ece_bins, scoring.resamples)
