"""Picks an export's reference rows among the validation rows, and scores them. No test row is one."""

from collections.abc import Sequence

import numpy as np

from calibrant.arrays import Booleans, Floats
from calibrant.calibration.calibrate import Calibration, out_of_fold
from calibrant.calibrators import Detector, TopLabelCalibrator
from calibrant.calibrators._base import Sample
from calibrant.deploy.export.reference_rows import Readings, ReferenceRows, Spelling, is_accepted, pooled_words
from calibrant.errors import InputError, RunError
from calibrant.outputs.source import Role

_FOLDS = 5
# Without thresholds, fewer held-out rows than this are only what a large fit left over.
_ENOUGH_ROWS = 200


def reference_rows_of(calibration: Calibration) -> ReferenceRows | None:
    """The rows that did not fit the calibrator. If too few are left, the others too, each by a fit that lacked it.

    None if there are too few rows even for such fits.
    """
    partition, spec = calibration.partition, calibration.spec
    fitted = partition.to_fit(spec.decides)
    held_out = ~fitted & ~partition.unlabelled
    parts: list[tuple[Detector, Booleans]] = [(calibration.method, held_out)] if held_out.any() else []
    if held_out.sum() < (1 if spec.decides else _ENOUGH_ROWS):
        try:
            parts += [(other.method, fold) for other, fold in out_of_fold(partition, spec, fitted, _FOLDS)]
        except (InputError, RunError):
            return None
    samples = [partition.sample(mask, calibration.signals) for _, mask in parts]
    rows = np.concatenate([np.flatnonzero(mask) for _, mask in parts])
    texts = _texts(calibration, Role.FIT, Role.CERTIFY)
    own = [texts[row] for row in rows] if texts else [""] * len(rows)
    # Only other texts may teach the spelling, or these would look more familiar than traffic does.
    others = [texts[row] for row in np.setdiff1d(np.arange(len(texts)), rows)]
    spelling = Spelling.of([*_texts(calibration, Role.TRAIN), *others] if texts else [])
    chances = np.concatenate([_chances(method, sample) for (method, _), sample in zip(parts, samples, strict=True)])
    accept_at = calibration.certificate.accept_at if calibration.certificate else None
    hashes, word_rows = pooled_words(own, partition.labels[rows] < 0, is_accepted(chances[:, 0], accept_at))
    return ReferenceRows(
        readings=Readings(chances[:, 0], chances[:, 1], np.array([spelling.odd_words(text) for text in own])),
        outside=partition.labels[rows] < 0,
        correct=np.concatenate([sample.correct for sample in samples]),
        words=hashes,
        word_rows=word_rows,
        spelling=spelling,
    )


def _chances(method: Detector, sample: Sample) -> Floats:
    """Each row's confidence and its chance of being in scope."""
    assert isinstance(method, TopLabelCalibrator)
    confidence = method.confidence(sample.logits, sample.distances)
    in_scope = method.in_scope(sample.logits, sample.distances)
    return np.column_stack([confidence, np.full(len(sample), np.nan) if in_scope is None else in_scope])


def _texts(calibration: Calibration, *roles: Role) -> Sequence[str]:
    sets = calibration.source.having(*roles)
    return [text for rows in sets for text in rows.read("texts")] if all(rows.has_texts for rows in sets) else []
