"""A calibrator's certificates, from rows that informed neither its fit nor its choice."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from calibrant.arrays import Booleans
from calibrant.calibration.objections import objection
from calibrant.calibration.partition import FIT_SHARE, TRAFFIC_FIT_SHARE, Partition
from calibrant.calibration.rules import LabelledEvidence, with_accepting, with_counts, with_effect, with_rejecting
from calibrant.calibration.spec import Spec
from calibrant.calibrators import TopLabelCalibrator
from calibrant.calibrators._base import Sample
from calibrant.certificate import Certificate, Evidence
from calibrant.outputs.source import OUT_OF_SCOPE_SET, TEST, UNLABELLED_SET, RowSet
from calibrant.signals import REFERENCE, Signal

# The bounds that `thresholds` tries when no `max_error` is stated.
ERROR_LEVELS = (0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4)
# The thresholds whose decisions are counted for the report. Confident models crowd just below 1.
_THRESHOLDS_TRIED = (*(step / 100 for step in range(100)), 0.995, 0.999, 1.0)
_OPTIONS_RATE = 0.95
# With too few rows to promise anything, the labels that are at least this likely are offered.
_UNPROMISED_OPTION_AT = 0.1


def bonferroni(confidence: float) -> float:
    """The confidence that each of `ERROR_LEVELS` needs, so that all of them hold at once with `confidence`."""
    return round(1 - (1 - confidence) / len(ERROR_LEVELS), 12)


@dataclass(frozen=True)
class Certifier:
    """Certifies a `method` that was fitted on the partition's fitting rows alone."""

    method: TopLabelCalibrator
    signals: tuple[Signal, ...]
    partition: Partition

    def certificate(self, spec: Spec) -> Certificate:
        """For the spec's `max_error`, or for its own `accept_at`. `advice` says why if none can be given."""
        source, test = self.partition.source, self.test
        on_traffic = source.sampling.is_traffic
        oos_rate = spec.oos_rate or 0.0
        # The rows' own share stands in only where they are the traffic, or where nothing is promised.
        if spec.oos_rate is None and test and (on_traffic or spec.max_error is None):
            oos_rate = float(test.outside.mean())
        certificate = Certificate(
            certified=False,
            accept_at=spec.accept_at,
            reject_below=0.0,
            max_error=spec.max_error,
            oos_rate=oos_rate,
            confidence=spec.confidence,
            max_reject=spec.max_reject,
            on_traffic=on_traffic,
            checks_scope=(on_traffic or REFERENCE in source.columns) and self.certifying.evidence.in_scope is not None,
            checks_reading="unreadable" in source.columns,
            vouched=spec.vouch,
        )
        if spec.max_error is not None:
            if reason := objection(self.partition, spec):
                return replace(certificate, advice=reason)
            # The owner of a traffic sample picks an error from the table, so every certificate allows for that.
            risk = 1 - (bonferroni(spec.confidence) if on_traffic else spec.confidence)
            rows, shares = (self._proposing, self.certifying), source.sampling.validation_shares
            certificate = with_accepting(certificate, *rows, risk, oos_rate=spec.oos_rate, shares=shares)
        if certificate.accept_at is not None and certificate.certified and test and not on_traffic:
            on_test = test.scores(oos_rate).counts(certificate.accept_at, spec.max_error or 0.0)
            if reason := objection(self.partition, spec, on_test):
                certificate = replace(certificate, certified=False, accept_at=None, advice=reason)
        share = (1 - (TRAFFIC_FIT_SHARE if on_traffic else FIT_SHARE)) * source.sampling.validation_shares[0]
        certificate = with_rejecting(certificate, self.certifying, share)
        certificate = with_counts(self._with_options(certificate), self.certifying)
        return with_effect(certificate, test) if test else certificate

    def decision_counts(self, certificates: Sequence[Certificate]) -> Iterator[dict[str, object]]:
        """What the certified thresholds, and any other, decide for the rows on which a certificate is measured."""
        # The certificates share one rule for rejecting, except that each stops it at its own `accept_at`.
        rule, rows = max(certificates, key=lambda each: each.reject_below), self.test
        if rows is None or rule.reject_bound is None:
            return
        right = rows.wrong == 0
        kinds = {"n_right": right, "n_wrong": ~right & ~rows.outside, "n_out_of_scope": rows.outside}
        certified = (each.accept_at for each in certificates if each.accept_at is not None)
        for accept_at in sorted({*_THRESHOLDS_TRIED, *certified}):
            decisions = replace(rule, accept_at=accept_at).decide(rows.evidence)
            for decision in ("accept", "clarify", "reject"):
                counts = {name: int(((decisions == decision) & members).sum()) for name, members in kinds.items()}
                yield {"accept_at": accept_at, "decision": decision, **counts}

    @cached_property
    def certifying(self) -> LabelledEvidence:
        return self._judged(self.method, self.partition.by_set(self.partition.certifying))

    @cached_property
    def test(self) -> LabelledEvidence | None:
        """The rows on which a certificate's effect is measured. A sample of traffic has only its certifying rows."""
        source = self.partition.source
        if source.sampling.is_traffic:
            return self.certifying
        sets = [rows for rows in map(source.named, (TEST, OUT_OF_SCOPE_SET)) if rows]
        return self._judged(self.method, [(rows, np.ones(len(rows.labels), bool)) for rows in sets]) if sets else None

    @cached_property
    def _proposing(self) -> LabelledEvidence:
        return self._judged(self.method.forgetting_own_rows(), self.partition.by_set(self.partition.proposing))

    @cached_property
    def _certifying_sample(self) -> Sample:
        return self.partition.sample(self.partition.certifying, self.signals)

    def _judged(self, method: TopLabelCalibrator, parts: Sequence[tuple[RowSet, Booleans]]) -> LabelledEvidence:
        source = self.partition.source
        sample = Sample.of(*(source.sample(rows, self.signals).where(mask) for rows, mask in parts))
        unreadable = np.concatenate([source.unreadable(rows)[mask] for rows, mask in parts])
        outside = np.concatenate([(rows.labels[mask] < 0) & (rows.name != UNLABELLED_SET) for rows, mask in parts])
        evidence = Evidence.of(method, sample.logits, sample.distances, unreadable)
        return LabelledEvidence(evidence, ~sample.correct, sample.labels >= 0, outside)

    def _with_options(self, certificate: Certificate) -> Certificate:
        """Split conformal prediction, on the in-scope rows that would themselves be offered options."""
        rows = self.certifying
        asked = self._certifying_sample.where(rows.inside & certificate.gets_options(rows.evidence))
        rank = math.ceil(round((len(asked) + 1) * _OPTIONS_RATE, 9))
        if rank <= len(asked):
            chances = self.method.label_chances(asked.logits, asked.distances)
            of_right_label = chances[np.arange(len(asked)), asked.labels]
            if option_at := float(np.sort(of_right_label)[-rank]):
                return replace(certificate, option_at=option_at, options_rate=_OPTIONS_RATE)
        return replace(certificate, option_at=_UNPROMISED_OPTION_AT)
