"""A calibrator's certificate, from rows that informed neither its fit nor its choice."""

import math
from dataclasses import replace

import numpy as np
from scipy import special, stats

from calibrant.arrays import Floats
from calibrant.calibration.accepting import Confidences, accept_threshold, rows_lacking
from calibrant.calibration.bound import Risk
from calibrant.calibration.partition import FIT_SHARE, Partition
from calibrant.calibration.spec import Spec
from calibrant.calibrators import TopLabelCalibrator
from calibrant.calibrators._base import Sample
from calibrant.certificate import Certificate, probably_in_scope
from calibrant.errors import InputError
from calibrant.outputs.source import OUT_OF_SCOPE_SET, TEST, Sampling
from calibrant.signals import REFERENCE, Signal

# The lines of the table of what can be certified.
ERROR_LEVELS = (0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4)
_OPTIONS_RATE = 0.95
# With too few rows to promise anything, the labels that are at least this likely are offered.
_UNPROMISED_OPTION_AT = 0.1


def for_any_level(confidence: float) -> float:
    """The confidence that each line of the table needs, so that all of them hold at once with `confidence`."""
    return round(1 - (1 - confidence) / len(ERROR_LEVELS), 12)


def certify(method: TopLabelCalibrator, signals: tuple[Signal, ...], partition: Partition, spec: Spec) -> Certificate:
    """`method` must have been fitted on the partition's fitting rows alone."""
    source = partition.source
    on_traffic, outside = source.sampling.is_traffic, partition.labels < 0
    if spec.oos_rate is None and spec.max_error and outside.any() and not on_traffic:
        raise InputError(
            "a bound such as --max-error needs --oos-rate, the share of your traffic that is out of scope (0 for none)"
        )
    certifying = partition.sample(partition.certifying, signals)
    if not len(certifying) and on_traffic:
        raise InputError("every held-out text of the traffic is also a training text; label messages that are new")
    test = tested_rows(partition, signals)
    observed = float((test.labels < 0).mean()) if test else 0.0
    certificate = Certificate(
        certified=False,
        accept_at=spec.accept_at,
        reject_below=0.0,
        max_error=spec.max_error,
        oos_rate=observed if spec.oos_rate is None and (on_traffic or not spec.max_error) else spec.oos_rate or 0.0,
        confidence=spec.confidence,
        max_reject=spec.max_reject,
        on_traffic=on_traffic,
        checks_scope=(on_traffic or REFERENCE in source.columns) and _estimates_scope(method, certifying),
    )
    if spec.max_error is not None:
        fitting = _confidences(method.forgetting_own_rows(), partition.sample(partition.fitting, signals))
        certificate = _with_accepting(certificate, fitting, _confidences(method, certifying), spec, source.sampling)
    inside = certifying.where(certifying.labels >= 0)
    if len(inside):
        certificate = _with_options(_with_rejecting(certificate, method, inside, source.sampling), method, inside)
    return with_effect(certificate, method, test) if test else certificate


def tested_rows(partition: Partition, signals: tuple[Signal, ...]) -> Sample | None:
    """The rows on which a certificate's effect is measured."""
    source = partition.source
    if source.sampling.is_traffic:
        # With their repeats, which the bound leaves out and the owner will meet.
        return partition.sample(partition.held_out, signals)
    tests = [rows for rows in map(source.named, (TEST, OUT_OF_SCOPE_SET)) if rows]
    return Sample.of(*(source.sample(rows, signals) for rows in tests)) if tests else None


def with_effect(certificate: Certificate, method: TopLabelCalibrator, test: Sample) -> Certificate:
    """Adds what the thresholds do to these rows, at the certificate's share out of scope and at their own."""
    outside, rate = test.labels < 0, certificate.oos_rate
    if outside.all() or (rate and not outside.any()):
        return certificate
    decisions = certificate.decide(
        method.confidence(test.logits, test.distances), method.in_scope(test.logits, test.distances)
    )
    weights = np.where(outside, rate / max(outside.sum(), 1), (1 - rate) / (~outside).sum())
    accepted, clarified, rejected = (float(weights @ (decisions == each)) for each in ("accept", "clarify", "reject"))
    mistaken = (decisions == "accept") & ~test.correct
    error = float(weights @ mistaken / accepted) if accepted else None
    # On traffic these are the certifying rows themselves, which are no check of the bound.
    can_check = error is not None and certificate.certified and not certificate.on_traffic
    return replace(
        certificate,
        test_error=error,
        test_accepted=accepted,
        test_clarified=clarified,
        test_rejected=rejected,
        test_rejected_in_scope=float((decisions[~outside] == "reject").mean()),
        held_on_test=(error or 0) <= (certificate.max_error or 0) if can_check else None,
        observed_oos_rate=float(outside.mean()),
        observed_error=float(mistaken.sum() / (decisions == "accept").sum()) if accepted else None,
    )


def _estimates_scope(method: TopLabelCalibrator, rows: Sample) -> bool:
    return bool(len(rows)) and method.in_scope(rows.logits[:1], rows.distances[:1]) is not None


def _confidences(method: TopLabelCalibrator, rows: Sample) -> Confidences:
    confidence: Floats = method.confidence(rows.logits, rows.distances) if len(rows) else np.empty(0)
    inside = rows.labels >= 0
    return Confidences(confidence[inside], confidence[inside & ~rows.correct], confidence[~inside])


def _with_accepting(
    certificate: Certificate, fitting: Confidences, certifying: Confidences, spec: Spec, sampling: Sampling
) -> Certificate:
    # The owner of a traffic sample picks an error from the table, so every certificate allows for that.
    confidence = for_any_level(spec.confidence) if sampling.is_traffic else spec.confidence
    risk, kind = Risk(spec.max_error or 0.0, spec.oos_rate or 0.0, confidence), "in-scope "
    if sampling.is_traffic and spec.oos_rate is None:
        fitting, certifying, kind = fitting.as_one_sample(), certifying.as_one_sample(), ""
    if risk.oos_rate and not len(certifying.outside):
        return replace(certificate, advice="there are no out-of-scope rows to certify on; label about 200 to 500")
    if (accept_at := accept_threshold(fitting, certifying, risk)) is not None:
        return replace(certificate, certified=True, accept_at=accept_at)
    if (lacking := rows_lacking(fitting, certifying, risk)) is None:
        advice = (
            "no threshold comes near that error, even with 20 times the rows; allow more errors or improve the model"
        )
        return replace(certificate, advice=advice)
    counts = [_in_tens(rows / share) for rows, share in zip(lacking, sampling.validation_shares, strict=True)]
    listed = [f"{n} more {each}" for n, each in zip(counts, (kind, "out-of-scope "), strict=True) if n]
    advice = f"too few rows to certify; add about {'and '.join(listed)}labelled rows, with new texts, to your data"
    return replace(certificate, advice=advice, labels_needed=sum(counts))


def _with_rejecting(
    certificate: Certificate, method: TopLabelCalibrator, inside: Sample, sampling: Sampling
) -> Certificate:
    """Rejects below the highest order statistic that has at most `max_reject` below it, or else below the lowest."""
    confidence, rows, risk = method.confidence(inside.logits, inside.distances), len(inside), 1 - certificate.confidence
    if certificate.checks_scope:
        confidence = confidence * probably_in_scope(method.in_scope(inside.logits, inside.distances), rows)
    safe = int((stats.binom.cdf(np.arange(rows), rows, certificate.max_reject) <= risk).sum())
    below = max(safe - 1, 0)
    threshold = float(np.sort(confidence)[below]) if certificate.max_reject else 0.0
    below = max(below, int((confidence == 0).sum()))
    bound = float(special.betaincinv(below + 1, rows - below, 1 - risk)) if below < rows else 1.0
    advice = certificate.advice
    if not safe and certificate.max_reject and not below and advice is None:
        lacking = math.log(risk) / math.log1p(-certificate.max_reject) - rows
        advice = (
            f"{rows} in-scope rows can only promise to reject at most {bound:.1%} of in-scope messages; for "
            f"{certificate.max_reject:.1%}, add about "
            f"{_in_tens(lacking / (1 - FIT_SHARE) / sampling.validation_shares[0])} labelled in-scope rows to your data"
        )
    elif below and bound > certificate.max_reject != Certificate.max_reject and advice is None:
        advice = f"refusals and the check of scope alone may reject {bound:.1%} of in-scope messages, over max_reject"
    reject_below = min(threshold, certificate.accept_at or 1.0)
    return replace(certificate, reject_below=reject_below, reject_bound=bound, advice=advice)


def _with_options(certificate: Certificate, method: TopLabelCalibrator, inside: Sample) -> Certificate:
    """Split conformal prediction, on the in-scope rows that would themselves be offered options."""
    in_scope = method.in_scope(inside.logits, inside.distances)
    asked = certificate.gets_options(
        certificate.decide(method.confidence(inside.logits, inside.distances), in_scope), in_scope
    )
    chances = method.label_chances(inside.logits, inside.distances)[np.arange(len(inside)), inside.labels][asked]
    rank = math.ceil(round((len(chances) + 1) * _OPTIONS_RATE, 9))
    if rank > len(chances) or not (option_at := float(np.sort(chances)[-rank])):
        return replace(certificate, option_at=_UNPROMISED_OPTION_AT)
    return replace(certificate, option_at=option_at, options_rate=_OPTIONS_RATE)


def _in_tens(rows: float) -> int:
    return math.ceil(rows / 10) * 10
