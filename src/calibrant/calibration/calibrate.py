"""From a source and a spec to a fitted method, its certificate and its scores. Flows and commands all call this."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress

import numpy as np

from calibrant.arrays import Booleans, Integers
from calibrant.calibration.certify import Certifier
from calibrant.calibration.figures import Figure, Scored, Scoring, all_figures
from calibrant.calibration.partition import Partition
from calibrant.calibration.spec import OWN, Spec
from calibrant.calibrators import Calibrator, Detector, TopLabelCalibrator
from calibrant.calibrators._base import Sample
from calibrant.certificate import Certificate
from calibrant.errors import InputError, RunError, UnavailableError, place_in_plugin
from calibrant.outputs.columns import FOLD
from calibrant.outputs.source import OUT_OF_SCOPE_SET, TEST, OutputSource, Role
from calibrant.signals import Signal
from calibrant.text import same_text

_TRAFFIC_FOLDS = 10


@dataclass(frozen=True)
class Calibration:
    """A fitted method, with the signals that it takes. Its certificate and scores are computed when first asked for."""

    spec: Spec
    partition: Partition
    method: Detector
    signals: tuple[Signal, ...]

    @property
    def source(self) -> OutputSource:
        return self.partition.source

    @property
    def calibrator(self) -> TopLabelCalibrator:
        if not isinstance(self.method, TopLabelCalibrator):
            raise InputError(f"{self.spec.name} only ranks and gives no confidence; use a method such as dac_plus")
        return self.method

    @property
    def fitted_texts(self) -> list[str]:
        """The `same_text` of each validation row that fitted the method. Empty if their texts were not saved."""
        # A combination has learnt from the fitting rows, whatever fitted the method.
        rows = self.partition.to_fit(self.spec.decides) | (self.partition.fitting & (FOLD in self.source.columns))
        sets = [each for each in self.partition.by_set(rows) if each[0].has_texts]
        return [same_text(text) for each, fitted in sets for text in compress(each.read("texts"), fitted)]

    @cached_property
    def certifier(self) -> Certifier:
        assert self.spec.decides, "the certifying rows fitted this method"
        return Certifier(self.calibrator, self.signals, self.partition)

    @cached_property
    def certificate(self) -> Certificate | None:
        """None unless the spec asks for a decision."""
        return self.certifier.certificate(self.spec) if self.spec.decides else None

    @cached_property
    def scored(self) -> dict[str, Scored]:
        """Every evaluated set, by a fit that saw none of its rows. On traffic, that is a fit without the row's fold."""
        return self._scored(with_probabilities=False)

    @cached_property
    def scored_by_halves(self) -> dict[str, Scored]:
        """As `scored`, but on traffic each fit has half of the rows, as that of a certified export has."""
        return self._scored(with_probabilities=False, fold_count=2)

    def figures(self, scoring: Scoring) -> list[Figure]:
        noisy = [rows.name for rows in self.source.having(Role.EVALUATE) if rows.noise]
        takes_metrics = scoring.metrics and isinstance(self.method, Calibrator)
        return all_figures(self._scored(with_probabilities=True) if takes_metrics else self.scored, scoring, noisy)

    def _scored(self, with_probabilities: bool, fold_count: int = _TRAFFIC_FOLDS) -> dict[str, Scored]:
        sets = self.source.having(Role.EVALUATE)
        if not any(rows.name == TEST for rows in sets):
            raise InputError("there are no in-scope test rows to score on; save test_logits and test_labels too")
        samples = {rows.name: self.source.sample(rows, self.signals) for rows in sets}
        folded = [rows.name for rows in sets if rows.name in (TEST, OUT_OF_SCOPE_SET) or rows.noise]
        scored: dict[str, Scored] = {}
        if self.source.sampling.is_traffic:
            scored = self._out_of_fold({name: samples[name] for name in folded}, with_probabilities, fold_count)
        return {
            name: scored[name] if name in scored else Scored.by(self.method, sample, with_probabilities)
            for name, sample in samples.items()
        }

    def _out_of_fold(self, samples: dict[str, Sample], with_probabilities: bool, count: int) -> dict[str, Scored]:
        """Each sample is some of the validation rows, or a noisy copy of them. A fit is large, so none is kept."""
        partition = self.partition
        parts: dict[str, list[tuple[Scored, Integers]]] = {name: [] for name in samples}
        for other, fold in out_of_fold(partition, self.spec, ~partition.unlabelled, count, partition.usable):
            for name, sample in samples.items():
                members = ((partition.labels < 0) == (name == OUT_OF_SCOPE_SET)) & ~partition.unlabelled
                if (part := fold[members]).any():
                    scored = Scored.by(other.method, sample.where(part), with_probabilities)
                    parts[name].append((scored, np.flatnonzero(part)))
            del other
        return {
            name: Scored.joined([each for each, _ in its]).take(np.argsort(np.concatenate([rows for _, rows in its])))
            for name, its in parts.items()
        }


def calibrate(source: OutputSource, spec: Spec) -> Calibration:
    """Fits the spec's method on the source's validation rows, keeping the certifying rows out if it asks to decide.

    Raises InputError if the source lacks what the method needs, and RunError if its solver fails.
    """
    partition = Partition.of(source)
    return fit(partition, spec, partition.to_fit(spec.decides))


def out_of_fold(
    partition: Partition, spec: Spec, rows: Booleans, count: int, may_fit: Booleans | None = None
) -> Iterator[tuple[Calibration, Booleans]]:
    """Each of `count` folds of `rows`, with the method fitted on the other folds, or on their rows that `may_fit`."""
    for fold in partition.folds(rows, count):
        yield fit(partition, spec, (rows if may_fit is None else may_fit) & ~fold), fold


def fit(partition: Partition, spec: Spec, rows: Booleans) -> Calibration:
    """The spec's method, fitted on `rows` of the validation rows."""
    source, outside = partition.source, partition.labels < 0
    own_share = float(outside[rows].mean()) if source.sampling.is_traffic else None
    method = spec.unfitted(source.columns, source.sampling.is_traffic, own_share)
    signals = spec.signals(method, source.columns, source.train_columns)
    parts = [partition.sample(rows & ~outside, signals)]
    if method.ood_rows != "unused":
        parts.append(_out_of_scope_rows(partition, spec, rows & outside, signals))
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
        raise InputError(f"{spec.name}: {error}{place_in_plugin(error)}") from error
    except RuntimeError as error:
        raise RunError(f"{spec.name}: {error}{place_in_plugin(error)}; use another method") from error
    return Calibration(spec, partition, method, signals)


def _out_of_scope_rows(partition: Partition, spec: Spec, own: Booleans, signals: tuple[Signal, ...]) -> Sample:
    source, prefix = partition.source, f"source/{spec.ood_source}/"
    if spec.ood_source == OWN:
        rows = partition.sample(own, signals)
    elif blocks := [each for each in source.having(Role.OOD_SOURCE) if each.name.startswith(prefix)]:
        rows = Sample.of(*(source.sample(block, signals) for block in blocks))
    else:
        raise UnavailableError(f"{spec.name}: the run kept no rows of {spec.ood_source}; run its suite again")
    # A traffic sample's rows all count, so that they keep their shares.
    if spec.ood_size is None or (source.sampling.is_traffic and spec.ood_source == OWN):
        return rows
    return rows.where(np.arange(len(rows)) < spec.ood_size)


def scoring_for(source: OutputSource, scoring: Scoring) -> Scoring:
    """A traffic sample is scored at its own share of out-of-scope rows, unless one is stated."""
    if not source.sampling.is_traffic or scoring.oos_rate is not None:
        return scoring
    labels = np.concatenate([rows.labels for rows in source.having(Role.FIT)])
    return replace(scoring, oos_rate=float((labels < 0).mean()))
