"""The labelled rows that an export keeps for `calibrant monitor`: figures and pooled word counts, and no text."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from calibrant.arrays import Booleans, Floats, Integers
from calibrant.calibration.calibrate import Calibration, out_of_fold
from calibrant.calibrators import Detector, TopLabelCalibrator
from calibrant.calibrators._base import Sample
from calibrant.deploy.runtime.spelling import Spelling, plain_words
from calibrant.distances._texts import word_hash
from calibrant.errors import InputError, RunError
from calibrant.outputs.source import Role

# A word is counted if so many different texts have it, or else so many rows and such a share of them, as "hello" has.
_SHARED_TEXTS, _COMMON_ROWS, _COMMON_SHARE = 3, 5, 0.01
_FOLDS = 5
# Without thresholds, fewer held-out rows than this are only what a large fit left over.
_ENOUGH_ROWS = 200


@dataclass(frozen=True)
class Readings:
    """What can be seen of messages without their labels, a value for each."""

    confidence: Floats
    # NaN if the method gives no such chance.
    in_scope: Floats
    odd_words: Integers

    def __len__(self) -> int:
        return len(self.confidence)

    def take(self, rows: Integers | Booleans) -> "Readings":
        """The readings of these rows."""
        return Readings(self.confidence[rows], self.in_scope[rows], self.odd_words[rows])


@dataclass(frozen=True)
class ReferenceRows:
    """Rows that the calibrator met as it meets traffic, with what their labels say."""

    readings: Readings
    outside: Booleans
    correct: Booleans
    # As `pooled_words` gives them. An export of release 0.2 has every word, with the very row that had it.
    words: Integers
    word_rows: Integers
    spelling: Spelling

    @property
    def had_texts(self) -> bool:
        """False for saved outputs without texts."""
        return bool(len(self.words) or len(self.spelling.trigrams))

    def save(self, path: Path) -> None:
        """As an .npz file."""
        labelled = {name: getattr(self, name) for name in ("outside", "correct", "words", "word_rows")}
        np.savez_compressed(path, trigrams=self.spelling.trigrams, **vars(self.readings), **labelled)

    @classmethod
    def load(cls, path: Path) -> Self:
        """From the file that `save` wrote."""
        with np.load(path) as saved:
            readings = Readings(saved["confidence"], saved["in_scope"], saved["odd_words"])
            labelled = saved["outside"], saved["correct"], saved["words"], saved["word_rows"]
            return cls(readings, *labelled, Spelling(saved["trigrams"]))


def is_accepted(confidence: Floats, accept_at: float | None) -> Booleans:
    """Without a threshold, the messages that are more likely right than wrong."""
    return confidence >= (accept_at or 0.5)


def pooled_words(texts: Sequence[str], outside: Booleans, accepted: Booleans) -> tuple[Integers, Integers]:
    """How often the rows that are not accepted have each common word, in scope and out of it.

    Returns a word's hash once for each row that has it, in the order of the hashes, and beside it the first row of
    that kind. Hashes can be looked up, so nothing may show which words were in one text.
    """
    left = np.flatnonzero(~accepted).tolist()
    words = {row: frozenset(plain_words(texts[row])) for row in left}
    in_rows = Counter(word for each in words.values() for word in each)
    in_texts = Counter(word for each in set(words.values()) for word in each)
    often, first = max(_COMMON_ROWS, _COMMON_SHARE * len(texts)), {outside[row]: row for row in reversed(left)}
    kept = {word for word in in_rows if in_texts[word] >= _SHARED_TEXTS or in_rows[word] >= often}
    pairs = sorted((word_hash(word), first[outside[row]]) for row in left for word in words[row] & kept)
    hashes, rows = np.array(pairs, np.int64).reshape(-1, 2).T
    return hashes, rows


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
