"""Scored rows with their truth, and an export's monitor over windows of them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from calibrant.arrays import Booleans, Integers
from calibrant.calibration.calibrate import Calibration
from calibrant.deploy.export.reference_rows import (
    Readings,
    ReferenceRows,
    Spelling,
    is_accepted,
    pooled_words,
    reference_rows_of,
)
from calibrant.monitoring.estimate import Estimate, TrafficMixture
from calibrant.monitoring.topics import growing_topics
from calibrant.monitoring.windows import MOST_GROUPED, Promise, Verdict, judge
from calibrant.outputs.source import OUT_OF_SCOPE_SET, TEST, Role, RowSet
from calibrant.storage.runs.resolve import open_outputs


@dataclass(frozen=True)
class Rows:
    """Messages as an export scores them, with what their labels say."""

    readings: Readings
    outside: Booleans
    correct: Booleans
    texts: NDArray[np.object_]

    def take(self, rows: Integers) -> "Rows":
        return Rows(self.readings.take(rows), self.outside[rows], self.correct[rows], self.texts[rows])

    def __add__(self, other: "Rows") -> "Rows":
        readings = Readings(
            **{name: np.r_[own, vars(other.readings)[name]] for name, own in vars(self.readings).items()}
        )
        return Rows(readings, *(np.r_[vars(self)[name], vars(other)[name]] for name in ("outside", "correct", "texts")))


def draw(rows: Rows, size: int, rate: float, seed: int) -> Rows:
    """A window with that share out of scope. A row repeats only once all of its kind are used."""
    generator, outside = np.random.default_rng(seed), round(size * rate)
    kinds = ((rows.outside, outside), (~rows.outside, size - outside))
    return rows.take(np.concatenate([np.resize(generator.permutation(np.flatnonzero(kind)), n) for kind, n in kinds]))


@dataclass(frozen=True)
class Bot:
    """`dac_plus`, certified for `bound` errors at `rate` out of scope."""

    rate: float
    bound: float
    accept_at: float
    spelling: Spelling
    held_out: Rows
    test: Rows
    # By noise: the stored copies of those validation rows that did not fit.
    noisy: dict[str, Rows]

    @classmethod
    def of(cls, outputs: str, rate: float, bound: float) -> "Bot":
        candidates = open_outputs(outputs, None, {}, oos_rate=rate, max_error=bound)
        calibration = candidates.calibrate(candidates.find("dac_plus"))
        source, reference, certificate = calibration.source, reference_rows_of(calibration), calibration.certificate
        assert reference and certificate and certificate.accept_at

        def scored(*sets: RowSet) -> Rows:
            parts = [_scored(calibration, rows, reference.spelling) for rows in sets]
            return sum(parts[1:], parts[0])

        unfitted = np.flatnonzero(~calibration.partition.fitting)
        held_out = scored(*source.having(Role.FIT, Role.CERTIFY)).take(unfitted)
        test = scored(*(rows for rows in source.sets if rows.name in (TEST, OUT_OF_SCOPE_SET)))
        copies = source.having(Role.COPY)
        noisy = {f"{c.noise}, level {c.level}": scored(c).take(unfitted[unfitted < len(c.labels)]) for c in copies}
        return cls(rate, bound, certificate.accept_at, reference.spelling, held_out, test, noisy)

    @cached_property
    def reference(self) -> ReferenceRows:
        rows = self.held_out
        words = pooled_words(rows.texts.tolist(), rows.outside, is_accepted(rows.readings.confidence, self.accept_at))
        return ReferenceRows(rows.readings, rows.outside, rows.correct, *words, self.spelling)

    @cached_property
    def mixture(self) -> TrafficMixture:
        return TrafficMixture(self.reference, self.accept_at)

    def accepted_error(self, window: Rows) -> float:
        return float(1 - window.correct[self.mixture.accepts(window.readings)].mean())

    def judge(self, window: Rows) -> tuple[Verdict, Estimate, list[Integers]]:
        """As the monitor does, with each group's rows."""
        estimate, left = self.mixture.estimate(window.readings), ~self.mixture.accepts(window.readings)
        sample = np.random.default_rng(0).permutation(np.flatnonzero(left))[:MOST_GROUPED]
        expected = self.mixture.expected_unaccepted(estimate)
        topics = growing_topics(window.texts[sample].tolist(), left.mean(), self.reference, expected)
        verdict = judge(estimate, topics, Promise(self.bound, self.rate))
        return verdict, estimate, [sample[topic.members] for topic in topics]


def _scored(calibration: Calibration, rows: RowSet, spelling: Spelling) -> Rows:
    sample, texts = calibration.source.sample(rows, calibration.signals), np.array(list(rows.read("texts")), object)
    given, method = (sample.logits, sample.distances), calibration.calibrator
    in_scope = method.in_scope(*given)
    assert in_scope is not None
    readings = Readings(method.confidence(*given), in_scope, np.array([spelling.odd_words(text) for text in texts]))
    return Rows(readings, sample.labels < 0, sample.correct, texts)
