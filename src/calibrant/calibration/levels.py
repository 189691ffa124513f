"""The certificate that was asked for, or the table of what can be certified at each error level."""

from dataclasses import replace

from calibrant.calibration.calibrate import Calibration
from calibrant.calibration.candidates import Candidate, Candidates
from calibrant.calibration.certify import ERROR_LEVELS, certify, for_any_level
from calibrant.certificate import Certificate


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
