"""The certificate that was asked for, or the table of what can be certified at each error level."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from calibrant.calibration.calibrate import Calibration
from calibrant.calibration.candidates import Candidate, Candidates
from calibrant.calibration.certify import ERROR_LEVELS, certify, for_any_level, tested_rows
from calibrant.certificate import Certificate

# Confident models crowd just below 1.
_THRESHOLDS_TRIED = (*(step / 100 for step in range(100)), 0.995, 0.999, 1.0)


def certificates_by_level(candidates: Candidates, candidate: Candidate) -> tuple[Calibration, list[Certificate]]:
    """Each line is what its own `max_error` and `confidence` give when they are asked for alone."""
    asked = candidates.defaults
    if asked.max_error is None:
        # On a traffic sample, every certificate already allows for the other lines.
        confidence = asked.confidence if candidates.source.sampling.is_traffic else for_any_level(asked.confidence)
        candidates = replace(candidates, defaults=replace(asked, max_error=ERROR_LEVELS[0], confidence=confidence))
    first = candidates.calibrate(candidate)
    method = first.calibrator
    assert first.certificate is not None
    others = (replace(first.spec, max_error=level) for level in (ERROR_LEVELS[1:] if asked.max_error is None else ()))
    return first, [first.certificate, *(certify(method, first.signals, first.partition, spec) for spec in others)]


def decision_counts(calibration: Calibration, certificates: Sequence[Certificate]) -> Iterator[dict[str, object]]:
    """What the certified thresholds, and any other, decide for the rows on which a certificate is measured."""
    if (rows := tested_rows(calibration.partition, calibration.signals)) is None:
        return
    method, outside = calibration.calibrator, rows.labels < 0
    confidence, in_scope = method.confidence(rows.logits, rows.distances), method.in_scope(rows.logits, rows.distances)
    kinds = {"n_right": rows.correct, "n_wrong": ~rows.correct & ~outside, "n_out_of_scope": outside}
    # They share one threshold for rejecting, except that each stops it at its own `accept_at`.
    rule = max(certificates, key=lambda each: each.reject_below)
    certified = (each.accept_at for each in certificates if each.accept_at is not None)
    for accept_at in sorted({*_THRESHOLDS_TRIED, *certified}):
        decisions = replace(rule, accept_at=accept_at).decide(confidence, in_scope)
        for decision in ("accept", "clarify", "reject"):
            taken = decisions == decision
            counts = {name: int(np.count_nonzero(taken & members)) for name, members in kinds.items()}
            yield {"accept_at": accept_at, "decision": decision, **counts}
