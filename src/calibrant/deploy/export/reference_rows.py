"""The labelled rows that an export keeps for `calibrant monitor`: figures and pooled word counts, and no text."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import numpy as np

from calibrant.arrays import Booleans, Floats, Integers
from calibrant.calibration.calibrate import Calibration, out_of_fold
from calibrant.calibrators import Detector, TopLabelCalibrator
from calibrant.calibrators._base import Sample
from calibrant.deploy.runtime.spelling import Spelling, plain_words
from calibrant.distances._texts import word_hash
from calibrant.errors import InputError, RunError
from calibrant.outputs.source import Role
from calibrant.text import same_text

# A mark is counted if so many different texts have it, or else so many rows and such a share of them, as "hello" has.
_SHARED_TEXTS, _COMMON_ROWS, _COMMON_SHARE = 3, 5, 0.01
# The kinds of mark, and the two ways of counting them.
WORD, LABEL, WORD_AND_LABEL, WORD_IN_DOUBT, LABEL_IN_DOUBT = range(5)
TEXTS, MESSAGES = range(2)
_IN_DOUBT_BELOW = 0.9
# Its kind, its word and its label. Either may be empty.
Mark = tuple[int, str, str]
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
class MarkCounts:
    """How many of some messages have each mark: a word, the label that was answered, or both, or either in doubt.

    Hashes can be looked up, so rare marks are left out, and nothing shows which words were in one text.
    """

    # In rising order.
    hashes: Integers
    # Marks × (TEXTS, MESSAGES) × (in scope, out of it), and the same for all of the messages.
    counts: Integers
    totals: Integers
    kinds: Integers
    # The confidence below which a message is in doubt.
    in_doubt_below: float
    # Whether the messages repeat as traffic does.
    is_traffic: bool

    @classmethod
    def of(
        cls, texts: Sequence[str], labels: Sequence[str], confidence: Floats, outside: Booleans, is_traffic: bool
    ) -> Self:
        """`labels` are the classifier's answers. Saved outputs may have empty texts."""
        has_texts = any(texts)
        kinds = [LABEL, LABEL_IN_DOUBT, *((WORD, WORD_AND_LABEL, WORD_IN_DOUBT) if has_texts else ())]
        # By mark and place in the counts. None is the mark that every message has.
        tally, seen = Counter[tuple[Mark | None, int, int]](), set[str]()
        for text, label, chance, side in zip(texts, labels, confidence, outside.astype(int).tolist(), strict=True):
            views = (MESSAGES,) if has_texts and same_text(text) in seen else (TEXTS, MESSAGES)
            seen.add(same_text(text))
            marks = marks_of(plain_words(text), label, chance < _IN_DOUBT_BELOW, kinds)
            tally.update((mark, view, side) for mark in (None, *marks) for view in views)

        def counts_of(mark: Mark | None) -> list[list[int]]:
            return [[tally[mark, view, side] for side in (0, 1)] for view in (TEXTS, MESSAGES)]

        often, counts = max(_COMMON_ROWS, _COMMON_SHARE * len(texts)), {}
        for mark in filter(None, {mark for mark, _, _ in tally}):
            in_texts, in_messages = own = counts_of(mark)
            if sum(in_texts) >= _SHARED_TEXTS or sum(in_messages) >= often:
                counts[mark_hash(mark)] = own
        hashes = np.array(sorted(counts), np.int64)
        found = np.array([counts[each] for each in hashes.tolist()], np.int64).reshape(-1, 2, 2)
        return cls(hashes, found, np.array(counts_of(None)), np.array(kinds), _IN_DOUBT_BELOW, is_traffic)

    def to_json(self) -> dict[str, Any]:
        return {name: np.asarray(values).tolist() for name, values in vars(self).items()}

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> Self:
        arrays = (np.array(entry[name], np.int64) for name in ("hashes", "counts", "totals", "kinds"))
        hashes, counts, totals, kinds = arrays
        return cls(hashes, counts.reshape(-1, 2, 2), totals, kinds, entry["in_doubt_below"], entry["is_traffic"])

    @classmethod
    def of_earlier_words(cls, saved: Mapping[str, Any], accept_at: float | None) -> Self:
        """An earlier export has the words of the rows that were not accepted, each beside a row of its kind."""
        threshold, outside = accept_at or 0.5, saved["outside"].astype(int)
        in_doubt = saved["confidence"][saved["word_rows"]] < threshold
        hashes, places = np.unique(saved["words"][in_doubt], return_inverse=True)
        counts = np.zeros((len(hashes), 2, 2), np.int64)
        np.add.at(counts.swapaxes(1, 2), (places, outside[saved["word_rows"][in_doubt]]), 1)
        kinds = np.array([WORD_IN_DOUBT] if len(saved["words"]) else [], np.int64)
        return cls(hashes, counts, np.tile(np.bincount(outside, minlength=2), (2, 1)), kinds, threshold, False)


def marks_of(words: Sequence[str], label: str, is_in_doubt: bool, kinds: Collection[int]) -> list[Mark]:
    """A message's marks of these kinds."""
    found = [(LABEL, "", label), *((WORD, word, "") for word in words)]
    found += [(WORD_AND_LABEL, word, label) for word in words]
    if is_in_doubt:
        found += [(LABEL_IN_DOUBT, "", label), *((WORD_IN_DOUBT, word, "") for word in words)]
    return [mark for mark in found if mark[0] in kinds]


def mark_hash(mark: Mark) -> int:
    """A word in doubt goes by the word's own hash, under which earlier exports have it."""
    kind, word, label = mark
    return word_hash(word if kind == WORD_IN_DOUBT else f"{kind} {word} {label}")


@dataclass(frozen=True)
class ReferenceRows:
    """Rows that the calibrator met as it meets traffic, with what their labels say. The marks are of all its rows."""

    readings: Readings
    outside: Booleans
    correct: Booleans
    marks: MarkCounts
    spelling: Spelling

    def save(self, path: Path) -> None:
        """As an .npz file."""
        arrays = vars(self.readings) | {f"mark_{name}": values for name, values in vars(self.marks).items()}
        np.savez_compressed(path, trigrams=self.spelling.trigrams, outside=self.outside, correct=self.correct, **arrays)

    @classmethod
    def load(cls, path: Path, accept_at: float | None) -> Self:
        """From the file that `save` wrote, in an export with this threshold."""
        with np.load(path) as saved:
            if "words" in saved:
                marks = MarkCounts.of_earlier_words(dict(saved), accept_at)
            else:
                marks = MarkCounts(*(saved[f"mark_{field.name}"][()] for field in fields(MarkCounts)))
            readings = Readings(saved["confidence"], saved["in_scope"], saved["odd_words"])
            return cls(readings, saved["outside"], saved["correct"], marks, Spelling(saved["trigrams"]))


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
    return ReferenceRows(
        readings=Readings(chances[:, 0], chances[:, 1], np.array([spelling.odd_words(text) for text in own])),
        outside=partition.labels[rows] < 0,
        correct=np.concatenate([sample.correct for sample in samples]),
        marks=_marks(calibration, texts, rows, chances[:, 0]),
        spelling=spelling,
    )


def _marks(calibration: Calibration, texts: Sequence[str], known_rows: Integers, known: Floats) -> MarkCounts:
    """No fit changes a word or a label, so the fitting rows count too, with the confidence of a new text."""
    partition, source = calibration.partition, calibration.source
    sample = partition.sample(np.ones(len(partition.labels), bool), calibration.signals)
    confidence = calibration.calibrator.forgetting_own_rows().confidence(sample.logits, sample.distances)
    confidence[known_rows] = known
    labels = [source.classes.names[label] for label in sample.logits.argmax(1)]
    outside = (partition.labels < 0) & ~partition.unlabelled
    return MarkCounts.of(texts or [""] * len(labels), labels, confidence, outside, source.sampling.is_traffic)


def _chances(method: Detector, sample: Sample) -> Floats:
    """Each row's confidence and its chance of being in scope."""
    assert isinstance(method, TopLabelCalibrator)
    confidence, in_scope = method.confidence_and_scope(sample.logits, sample.distances)
    return np.column_stack([confidence, np.full(len(sample), np.nan) if in_scope is None else in_scope])


def _texts(calibration: Calibration, *roles: Role) -> Sequence[str]:
    sets = calibration.source.having(*roles)
    return [text for rows in sets for text in rows.read("texts")] if all(rows.has_texts for rows in sets) else []
