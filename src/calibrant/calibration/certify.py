"""A calibrator's certificates, from rows that informed neither its fit nor its choice."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import special, stats

from calibrant.arrays import Booleans
from calibrant.calibration.accepting import Confidences, accept_threshold, just_below, rows_lacking
from calibrant.calibration.bound import Risk
from calibrant.calibration.objections import objection
from calibrant.calibration.partition import FIT_SHARE, TRAFFIC_FIT_SHARE, Partition
from calibrant.calibration.spec import Spec
from calibrant.calibrators import TopLabelCalibrator
from calibrant.calibrators._base import Sample
from calibrant.certificate import PROBABLY_IN_SCOPE, Certificate, Evidence
from calibrant.outputs.source import OUT_OF_SCOPE_SET, TEST, UNLABELLED_SET, RowSet
from calibrant.signals import REFERENCE, Signal

# The bounds that `thresholds` tries when no `max_error` is stated.
ERROR_LEVELS = (0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4)
# The thresholds whose decisions are counted for the report. Confident models crowd just below 1.
_THRESHOLDS_TRIED = (*(step / 100 for step in range(100)), 0.995, 0.999, 1.0)
_OPTIONS_RATE = 0.95
# With too few rows to promise anything, the labels that are at least this likely are offered.
_UNPROMISED_OPTION_AT = 0.1
# Rows are rejected in the order of one number. It is least for a refusal, then comes the chance of being in scope,
# shifted below 0, for a row that is probably out of scope, and then the confidence of the others.
_REFUSAL, _SCOPE_SHIFT = -2.0, -1.0


def bonferroni(confidence: float) -> float:
    """The confidence that each of `ERROR_LEVELS` needs, so that all of them hold at once with `confidence`."""
    return round(1 - (1 - confidence) / len(ERROR_LEVELS), 12)


@dataclass(frozen=True)
class JudgedRows:
    """Labelled rows with their evidence. A row whose label was left blank is neither `inside` nor `outside`."""

    sample: Sample
    evidence: Evidence
    outside: Booleans

    @property
    def inside(self) -> Booleans:
        return self.sample.labels >= 0

    @property
    def confidences(self) -> Confidences:
        values, outside = self.evidence.acceptance_score, self.outside
        return Confidences(values[~outside], values[~outside & ~self.sample.correct], values[outside])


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
            certificate = self._with_accepting(certificate, spec)
        if certificate.accept_at is not None and certificate.certified and test and not on_traffic:
            on_test = test.confidences.counts(certificate.accept_at)
            if reason := objection(self.partition, spec, on_test):
                certificate = replace(certificate, certified=False, accept_at=None, advice=reason)
        certificate = self._with_counts(self._with_options(self._with_rejecting(certificate)))
        return with_effect(certificate, test) if test else certificate

    def decision_counts(self, certificates: Sequence[Certificate]) -> Iterator[dict[str, object]]:
        """What the certified thresholds, and any other, decide for the rows on which a certificate is measured."""
        # The certificates share one rule for rejecting, except that each stops it at its own `accept_at`.
        rule, rows = max(certificates, key=lambda each: each.reject_below), self.test
        if rows is None or rule.reject_bound is None:
            return
        right = rows.sample.correct
        kinds = {"n_right": right, "n_wrong": ~right & ~rows.outside, "n_out_of_scope": rows.outside}
        certified = (each.accept_at for each in certificates if each.accept_at is not None)
        for accept_at in sorted({*_THRESHOLDS_TRIED, *certified}):
            decisions = replace(rule, accept_at=accept_at).decide(rows.evidence)
            for decision in ("accept", "clarify", "reject"):
                counts = {name: int(((decisions == decision) & members).sum()) for name, members in kinds.items()}
                yield {"accept_at": accept_at, "decision": decision, **counts}

    @cached_property
    def certifying(self) -> JudgedRows:
        return self._judged(self.method, self.partition.by_set(self.partition.certifying))

    @cached_property
    def test(self) -> JudgedRows | None:
        """The rows on which a certificate's effect is measured. A sample of traffic has only its certifying rows."""
        source = self.partition.source
        if source.sampling.is_traffic:
            return self.certifying
        sets = [rows for rows in map(source.named, (TEST, OUT_OF_SCOPE_SET)) if rows]
        return self._judged(self.method, [(rows, np.ones(len(rows.labels), bool)) for rows in sets]) if sets else None

    @cached_property
    def _proposing(self) -> JudgedRows:
        return self._judged(self.method.forgetting_own_rows(), self.partition.by_set(self.partition.proposing))

    def _judged(self, method: TopLabelCalibrator, parts: Sequence[tuple[RowSet, Booleans]]) -> JudgedRows:
        source = self.partition.source
        sample = Sample.of(*(source.sample(rows, self.signals).where(mask) for rows, mask in parts))
        unreadable = np.concatenate([source.unreadable(rows)[mask] for rows, mask in parts])
        outside = np.concatenate([(rows.labels[mask] < 0) & (rows.name != UNLABELLED_SET) for rows, mask in parts])
        return JudgedRows(sample, Evidence.of(method, sample.logits, sample.distances, unreadable), outside)

    def _with_accepting(self, certificate: Certificate, spec: Spec) -> Certificate:
        sampling = self.partition.source.sampling
        proposing, certifying = self._proposing.confidences, self.certifying.confidences
        # The owner of a traffic sample picks an error from the table, so every certificate allows for that.
        confidence = bonferroni(spec.confidence) if sampling.is_traffic else spec.confidence
        risk, kind = Risk(spec.max_error or 0.0, spec.oos_rate or 0.0, confidence), "in-scope "
        if spec.oos_rate is None:
            proposing, certifying, kind = proposing.as_one_sample(), certifying.as_one_sample(), ""
        if not len(certifying.inside):
            return replace(certificate, advice="no in-scope row is left to certify on; label messages that are new")
        if risk.oos_rate and not len(certifying.outside):
            return replace(certificate, advice="there are no out-of-scope rows to certify on; label about 200 to 500")
        if (accept_at := accept_threshold(proposing, certifying, risk)) is not None:
            return replace(certificate, certified=True, accept_at=accept_at)
        if (lacking := rows_lacking(proposing, certifying, risk)) is None:
            advice = "no threshold comes near that error, even with 20 times the rows; allow more errors or "
            blanks = self.partition.unlabelled.any()
            remedy = 'label the blank rows, which count as wrong (--out-of-scope "" says that no label fits them)'
            return replace(certificate, advice=advice + (remedy if blanks else "improve the model"))
        counts = [_in_tens(rows / share) for rows, share in zip(lacking, sampling.validation_shares, strict=True)]
        listed = "and ".join(f"{n} more {each}" for n, each in zip(counts, (kind, "out-of-scope "), strict=True) if n)
        which = "drawn at random" if sampling.is_traffic else "with new texts"
        advice = f"too few rows to certify; add about {listed}labelled rows, {which}, to your data"
        return replace(certificate, advice=advice, labels_needed=sum(counts))

    def _with_rejecting(self, certificate: Certificate) -> Certificate:
        """Rejects as much as keeps `max_reject`: refusals first, then by the chance of scope, then by confidence."""
        evidence, inside, risk = self.certifying.evidence, self.certifying.inside, 1 - certificate.confidence
        rank = evidence.confidence
        if certificate.checks_scope and evidence.in_scope is not None:
            rank = np.where(evidence.in_scope < PROBABLY_IN_SCOPE, evidence.in_scope + _SCOPE_SHIFT, rank)
        ranks = np.sort(np.where(evidence.confidence == 0, _REFUSAL, rank)[inside])
        rows, sampling = len(ranks), self.partition.source.sampling
        # The limit is an order statistic: the most in-scope rows that may lie at or below it.
        allowed = int((stats.binom.cdf(np.arange(rows), rows, certificate.max_reject) <= risk).sum())
        limit, advice = float(ranks[allowed - 1]) if allowed else _REFUSAL, certificate.advice
        if not allowed and certificate.max_reject and advice is None:
            share = (1 - (TRAFFIC_FIT_SHARE if sampling.is_traffic else FIT_SHARE)) * sampling.validation_shares[0]
            lacking = _in_tens((math.log(risk) / math.log1p(-certificate.max_reject) - rows) / share)
            advice = (
                f"nothing is rejected, since {rows} in-scope rows cannot promise to reject at most "
                f"{certificate.max_reject:.1%} of such messages; add about {lacking} labelled in-scope rows to your "
                "data, or raise --max-reject"
            )
        return replace(
            certificate,
            advice=advice,
            rejects_refusals=limit > _REFUSAL,
            checks_scope=certificate.checks_scope and limit > _SCOPE_SHIFT,
            out_of_scope_below=PROBABLY_IN_SCOPE if limit >= 0 else just_below(max(limit - _SCOPE_SHIFT, 0)),
            reject_below=min(just_below(max(limit, 0)), certificate.accept_at or 1.0),
            reject_bound=float(special.betaincinv(allowed, rows - allowed + 1, 1 - risk)) if limit > _REFUSAL else 0.0,
        )

    def _with_options(self, certificate: Certificate) -> Certificate:
        """Split conformal prediction, on the in-scope rows that would themselves be offered options."""
        rows = self.certifying
        asked = rows.sample.where(rows.inside & certificate.gets_options(rows.evidence))
        rank = math.ceil(round((len(asked) + 1) * _OPTIONS_RATE, 9))
        if rank <= len(asked):
            chances = self.method.label_chances(asked.logits, asked.distances)
            of_right_label = chances[np.arange(len(asked)), asked.labels]
            if option_at := float(np.sort(of_right_label)[-rank]):
                return replace(certificate, option_at=option_at, options_rate=_OPTIONS_RATE)
        return replace(certificate, option_at=_UNPROMISED_OPTION_AT)

    def _with_counts(self, certificate: Certificate) -> Certificate:
        rows = self.certifying
        accepted = certificate.decide(rows.evidence) == "accept"
        return replace(
            certificate,
            n_certifying=len(accepted),
            n_accepted=int(accepted.sum()),
            n_wrong=int((accepted & ~rows.sample.correct).sum()),
            n_unreadable=int(rows.evidence.unreadable.sum()),
        )


def with_effect(certificate: Certificate, test: JudgedRows) -> Certificate:
    """Adds what the thresholds do to these rows, at the certificate's share out of scope and at their own."""
    outside, rate = test.outside, certificate.oos_rate
    if not test.inside.any() or (rate and not outside.any()):
        return certificate
    decisions = certificate.decide(test.evidence)
    weights = np.where(outside, rate / max(outside.sum(), 1), (1 - rate) / (~outside).sum())
    accepted, clarified, rejected = (float(weights @ (decisions == each)) for each in ("accept", "clarify", "reject"))
    mistaken = (decisions == "accept") & ~test.sample.correct
    error = float(weights @ mistaken / accepted) if accepted else None
    # On traffic these are the certifying rows themselves, which are no check of the bound.
    can_check = error is not None and certificate.certified and not certificate.on_traffic
    return replace(
        certificate,
        test_error=error,
        test_accepted=accepted,
        test_clarified=clarified,
        test_rejected=rejected,
        test_rejected_in_scope=float((decisions[test.inside] == "reject").mean()),
        held_on_test=(error or 0) <= (certificate.max_error or 0) if can_check else None,
        observed_oos_rate=float(outside.mean()),
        observed_error=float(mistaken.sum() / (decisions == "accept").sum()) if accepted else None,
    )


def _in_tens(rows: float) -> int:
    return math.ceil(rows / 10) * 10
