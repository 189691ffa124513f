"""`dac_plus` with a second opinion from a frozen encoder and a memory of labelled messages."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from calibrant.arrays import Booleans, Floats, Integers, unit_length
from calibrant.calibrators._base import FitRows, Sample, TopLabelCalibrator
from calibrant.calibrators._dac_plus import IDLE_RATE, DacPlus, allowing_for_damage, odds_of_both, slope_on_damage
from calibrant.calibrators._maths import cosine_kernel, expit, log_softmax, ridge_inverse, traffic_weights
from calibrant.calibrators._solvers import minimise, rising_logistic, with_intercept
from calibrant.calibrators._top_label import look_like_chances, score_features, softened
from calibrant.signals import DAMAGE, REFERENCE, SCORE, Signal

_OPINION, _EMBEDDING = Signal("second_opinion", REFERENCE), Signal(None, REFERENCE)
_OPINIONS, _RECALLED = 5, 5
# In rows' worth of log loss, on standardised features.
_RIDGE = 3.0
# The share of out-of-scope messages that are taken to be on topics which the memory has never met.
_NEW_TOPICS = 0.1
_SAME_TEXT = 0.9999
_ROWS_AT_ONCE = 256
_MOST_WEIGHTS = 2**22
NOBODY = -1


@dataclass(frozen=True)
class Memory:
    """Embeddings of unit length, no two alike, with their true labels and whether the model answered them rightly."""

    vectors: Floats
    labels: Integers
    right: Booleans
    # A kernel ridge regression's weights: a column for each class, then one for being in scope. If the classes are
    # very many, it has only that last column, and theirs are worked out when they are needed.
    weights: Floats

    @classmethod
    def of(cls, vectors: Floats, labels: Integers, right: Booleans, classes: int) -> "Memory":
        # Exact repeats go first, since real traffic has too many rows to compare each with each.
        firsts = np.sort(np.unique(vectors, axis=0, return_index=True)[1])
        distinct = firsts[~np.triu(vectors[firsts] @ vectors[firsts].T > _SAME_TEXT, 1).any(0)]
        vectors, labels = vectors[distinct].astype(np.float32), labels[distinct]
        kept = np.arange(classes if len(labels) * classes <= _MOST_WEIGHTS else 0)
        targets = np.column_stack([labels[:, None] == kept, (labels >= 0) - np.mean(labels >= 0)])
        memory = cls(vectors, labels, right[distinct], np.empty(targets.shape))
        memory.weights[:] = memory._inverse @ targets
        return memory

    def entries_of(self, vectors: Floats) -> Integers:
        """For each row, the entry that is the row itself, or NOBODY."""
        similarities = (vectors[part] @ self._exact.T for part in _batches(len(vectors)))
        return np.concatenate([np.where(each.max(1) > _SAME_TEXT, each.argmax(1), NOBODY) for each in similarities])

    def recall(self, vectors: Floats, predicted: Integers, without: Integers | None = None) -> Floats:
        """Five figures a row, all higher where its answer is more likely right.

        They are the similarity to the nearest out-of-scope entry (negated), to the nearest rightly answered one and to
        the nearest of the predicted class, and the regression on being in scope and on that class. Each row is judged
        as if the entry `without` had never been remembered.
        """
        figures = np.empty((len(vectors), _RECALLED))
        for part in _batches(len(vectors)):
            similarities, kernel = self._compared(vectors[part], None if without is None else without[part])
            groups = self.labels < 0, self.right, self.labels == predicted[part, None]
            outside, right, alike = (similarities.max(1, where=members, initial=0) for members in groups)
            own = np.einsum("ij,ij->i", kernel, self._weights_of(predicted[part]))
            figures[part] = np.column_stack([-outside, right, alike, kernel @ self.weights[:, -1], own])
        return figures

    def votes(self, vectors: Floats, classes: int, without: Integers | None = None) -> Floats:
        """Each row's regression on each class."""
        votes, inside = np.zeros((len(vectors), classes)), self.labels >= 0
        for part in _batches(len(vectors)):
            kernel = self._compared(vectors[part], None if without is None else without[part])[1]
            if self.weights.shape[1] > 1:
                votes[part] = kernel @ self.weights[:, :-1]
                continue
            for row, by_entry in zip(votes[part], kernel @ self._inverse, strict=True):
                row[:] = np.bincount(self.labels[inside], by_entry[inside], classes)
        return votes

    def _compared(self, vectors: Floats, without: Integers | None) -> tuple[Floats, Floats]:
        """Rows × entries: the similarities, and the kernel that the weights multiply."""
        similarities = vectors @ self._exact.T
        kernel = cosine_kernel(similarities)
        if without is not None:
            rows, entries = np.flatnonzero(without != NOBODY), without[without != NOBODY]
            # Removing one entry from a ridge regression has a closed form.
            kernel[rows, entries] -= (kernel[rows] * self._inverse[entries]).sum(1) / self._inverse[entries, entries]
            similarities[rows, entries] = 0
        return similarities, kernel

    def _weights_of(self, classes: Integers) -> Floats:
        """A row of the entries' weights for each of `classes`."""
        if self.weights.shape[1] > 1:
            return self.weights.T[classes]
        distinct, places = np.unique(classes, return_inverse=True)
        return np.array([self._inverse[self.labels == each].sum(0) for each in distinct])[places]

    @cached_property
    def _exact(self) -> Floats:
        return self.vectors.astype(np.float64)

    @cached_property
    def _inverse(self) -> Floats:
        return ridge_inverse(self._exact)


class DacPlusWithReference(TopLabelCalibrator):
    """confidence = s × r: the chance of being in scope, times that of being right if so.

    Both are logistic in the model's own evidence (`DacPlus`'s, or a vendor's score), in a `SecondOpinion` and in a
    `Memory` of the fitting rows, in which no row is its own neighbour. The odds of being out of scope mix two fits,
    with the memory and without, so that an unwanted topic is not let in just for being new. Both curves are fitted on
    clean rows, and allow for damaged words as `DacPlus`'s scope does. Without `oos_rate`, s only ranks.
    """

    signals = (*DacPlus.signals, SCORE, _OPINION, _EMBEDDING)
    signals_are_optional = True
    ood_rows = "optional"
    fit_noise = DacPlus.fit_noise
    _forgets_own_rows = False
    # What a calibrator of release 0.2 did not save. It used s whether or not a rate was stated.
    has_damage_, scope_only_ranks_ = False, False
    right_by_damage_ = scope_by_damage_ = 0.0

    def __init__(self, oos_rate: float | None = None, shift_weight: float = 0.5) -> None:
        self.oos_rate = oos_rate
        self.shift_weight = shift_weight

    def check_settings(self) -> None:
        DacPlus(**self.get_params()).check_settings()

    def expect(self, signals: Sequence[Signal]) -> None:
        self.has_score_, self.has_opinion_, self.has_memory_ = (s in signals for s in (SCORE, _OPINION, _EMBEDDING))
        self.has_damage_ = DAMAGE in signals
        self.own_signals_ = len(signals) - self.has_opinion_ - self.has_memory_

    def forgetting_own_rows(self) -> Self:
        forgetful = copy.copy(self)
        forgetful._forgets_own_rows = True
        return forgetful

    def in_scope(self, logits: ArrayLike, distances: ArrayLike | None = None) -> Floats | None:
        """s for each row. None without `oos_rate`, or if it was fitted without out-of-scope rows."""
        rows = self._as_fitted(logits, distances)
        if self.scope_ is None or self.scope_only_ranks_:
            return None
        return expit(self._scope_odds(self._standardised(*rows), self._damage(*rows)))

    def confidence_and_scope(self, logits: ArrayLike, distances: ArrayLike | None) -> tuple[Floats, Floats | None]:
        rows = self._as_fitted(logits, distances)
        if self.scope_ is None or self.scope_only_ranks_:
            return self.confidence(*rows), None
        evidence = self._standardised(*rows), self._damage(*rows)
        scope = self._scope_odds(*evidence)
        return self._chance(logits, odds_of_both(self._right_odds(*evidence), scope)), expit(scope)

    def _fit(self, rows: FitRows) -> None:
        if self.refuses(rows.clean.logits).all():
            raise ValueError("the model refused every in-scope row to fit on; check the predicted labels")
        originals = Sample.of(rows.clean, rows.out_of_scope)
        everything = Sample.of(originals, rows.shifted)
        self._fit_own_evidence(rows)
        own_entries = self._fit_memory(originals, rows) if self.has_memory_ else None
        features = self._features(everything.logits, everything.distances, own_entries)
        # A refusal's figures describe no answer, so it teaches the memory and not the curves.
        answered, is_copy = ~self.refuses(everything.logits), np.arange(len(everything)) >= len(originals)
        usual = features[answered & ~is_copy]
        self.centre_, self.spread_ = usual.mean(0), np.where(usual.std(0) > 1e-9, usual.std(0), 1)
        features = (features - self.centre_) / self.spread_

        used = answered & ~is_copy & (everything.labels >= 0)
        self.if_in_scope_ = _logistic(features[used], everything.correct[used], np.ones(used.sum()))

        self.scope_: Floats | None = None
        self.scope_only_ranks_ = self.oos_rate is None
        if len(rows.out_of_scope):
            shares = traffic_weights(len(rows.clean), len(rows.out_of_scope), self.oos_rate or 0.5)
            fitted = np.flatnonzero(answered & ~is_copy)
            targets, weights = everything.labels[fitted] >= 0, len(originals) * shares[fitted]
            self.scope_ = _logistic(features[fitted], targets, weights)
            self.scope_if_new_ = _logistic(self._without_memory(features[fitted]), targets, weights)
        elif self.oos_rate is not None:
            self.notes_.append(IDLE_RATE)

        inside, damage = answered & (everything.labels >= 0), self._damage(everything.logits, everything.distances)
        if damage[inside & is_copy].any():
            self._fit_damage(features[inside], damage[inside], everything.correct[inside])

    def _fit_damage(self, features: Floats, damage: Floats, right: Booleans) -> None:
        """On the in-scope rows and their copies."""
        curve, own = with_intercept(features) @ self.if_in_scope_, self._own_odds(features)
        base, step = allowing_for_damage(curve, damage, 0, own), allowing_for_damage(0 * curve, damage, 1, 0)

        def loss(slope: Floats) -> tuple[float, Floats]:
            odds = base + slope * step
            return float((np.logaddexp(0, odds) - right * odds).mean()), ((expit(odds) - right) * step).mean()[None]

        self.right_by_damage_ = float(minimise(loss, np.zeros(1), [(-50, 50)])[0])
        if self.scope_ is not None:
            self.scope_by_damage_ = slope_on_damage(self._scope_odds(features, np.zeros(len(damage))), damage)

    def _fit_memory(self, originals: Sample, rows: FitRows) -> Integers:
        """Returns the entry that each original row, and then each copy, must be judged without."""
        vectors = self._parts(originals.logits, originals.distances)[2]
        self._memory = memory = Memory.of(vectors, originals.labels, originals.correct, originals.logits.shape[1])
        self.remembered_, self.labels_ = memory.vectors, memory.labels
        self.right_, self.votes_ = memory.right, memory.weights
        entries = memory.entries_of(vectors)
        # The copies follow the clean rows' order.
        return np.concatenate([entries, np.resize(entries[: len(rows.clean)], len(rows.shifted))])

    def _fit_own_evidence(self, rows: FitRows) -> None:
        both = Sample.of(rows.clean, rows.shifted)
        own = self._parts(both.logits, both.distances)[0]
        if self.has_score_:
            self.are_chances_ = look_like_chances(own[:, -1])
            return
        gate = DacPlus(shift_weight=self.shift_weight)
        gate.expect([DAMAGE] if self.has_damage_ else [])
        gate.fit(both.logits, both.labels, own, shifted=np.arange(len(both)) >= len(rows.clean))
        self.notes_ += gate.notes_
        # Flat, so that it is saved with the rest.
        self.__dict__ |= {f"gate.{name}": value for name, value in gate.fitted_state().items()}
        self._gate = gate

    def _parts(self, logits: Floats, distances: Floats) -> list[Floats]:
        """The model's own signals, the second opinion, and the embedding at unit length."""
        widths = self.own_signals_, self.has_opinion_ * (_OPINIONS + logits.shape[1])
        own, opinion, vectors = np.split(distances, np.cumsum(widths), axis=1)
        return [own, opinion, unit_length(vectors)]

    def _features(self, logits: Floats, distances: Floats, without: Integers | None = None) -> Floats:
        """Features that rise with the chance of being right, the memory's last."""
        (own, opinion, vectors), predicted = self._parts(logits, distances), logits.argmax(1)
        if self.has_score_:
            # The score comes after any distances.
            features = np.column_stack([score_features(own[:, -1], self.are_chances_), -own[:, :-1]])
        else:
            features = np.column_stack([self._gate._certainty(logits, own), -self._gate._standardised(own)])
        if self.has_opinion_:
            features = np.column_stack([features, opinion[:, :_OPINIONS]])
        if self.has_memory_:
            without = self._memory.entries_of(vectors) if self._forgets_own_rows else without
            features = np.column_stack([features, self._memory.recall(vectors, predicted, without)])
        return features

    def _log_chances(self, logits: Floats, distances: Floats) -> Floats:
        """Rows × classes, to rank options by."""
        own, opinion, vectors = self._parts(logits, distances)
        log_chances = log_softmax(np.asarray(logits)) if self.has_score_ else self._gate._in_scope(logits, own)
        if self.has_opinion_:
            return log_chances + opinion[:, _OPINIONS:] / (1 if self.has_score_ else 2)
        if self.has_memory_:
            without = self._memory.entries_of(vectors) if self._forgets_own_rows else None
            log_chances += np.log(self._memory.votes(vectors, logits.shape[1], without).clip(1e-3))
        return log_chances

    def _standardised(self, logits: Floats, distances: Floats) -> Floats:
        return np.asarray((self._features(logits, distances) - self.centre_) / self.spread_)

    def _without_memory(self, features: Floats) -> Floats:
        return features[:, : features.shape[1] - _RECALLED * self.has_memory_]

    def _damage(self, logits: Floats, distances: Floats) -> Floats:
        return self._gate._damage(self._parts(logits, distances)[0]) if self.has_damage_ else np.zeros(len(logits))

    def _own_odds(self, features: Floats) -> Floats:
        """The first feature as it was. Where damage is measured, that is the log-odds of `DacPlus`'s p."""
        return np.asarray(features[:, 0] * self.spread_[0] + self.centre_[0])

    def _right_odds(self, features: Floats, damage: Floats) -> Floats:
        """The log-odds of r."""
        curve = with_intercept(features) @ self.if_in_scope_
        return allowing_for_damage(curve, damage, self.right_by_damage_, self._own_odds(features))

    def _scope_odds(self, features: Floats, damage: Floats) -> Floats:
        """The log-odds of s."""
        assert self.scope_ is not None
        recurring = np.log1p(-_NEW_TOPICS) - with_intercept(features) @ self.scope_
        new = np.log(_NEW_TOPICS) - with_intercept(self._without_memory(features)) @ self.scope_if_new_
        odds, rate = -np.logaddexp(recurring, new), self.oos_rate or 0.5
        return allowing_for_damage(odds, damage, self.scope_by_damage_, np.log((1 - rate) / rate))

    def _log_odds(self, logits: Floats, distances: Floats) -> Floats:
        if self.scope_only_ranks_:
            return self._right_odds(self._standardised(logits, distances), self._damage(logits, distances))
        return self._score(logits, distances)

    def _score(self, logits: Floats, distances: Floats) -> Floats:
        evidence = self._standardised(logits, distances), self._damage(logits, distances)
        right = self._right_odds(*evidence)
        return right if self.scope_ is None else odds_of_both(right, self._scope_odds(*evidence))

    def _label_chances(self, logits: Floats, distances: Floats) -> Floats:
        others, answer = self._log_chances(logits, distances), (np.arange(len(logits)), logits.argmax(1))
        right = expit(self._right_odds(self._standardised(logits, distances), self._damage(logits, distances)))
        others[answer], others[:, list(self.refusals_)] = -1e30, -1e30
        chances = np.exp(log_softmax(others)) * (1 - right[:, None])
        chances[answer] = right
        return np.asarray(chances)

    @cached_property
    def _memory(self) -> Memory:
        return Memory(self.remembered_, self.labels_, self.right_, self.votes_)

    @cached_property
    def _gate(self) -> DacPlus:
        gate = DacPlus(shift_weight=self.shift_weight)
        gate.__dict__ |= {key.removeprefix("gate."): v for key, v in vars(self).items() if key.startswith("gate.")}
        return gate.as_saved()


def _batches(rows: int) -> list[slice]:
    return [slice(start, start + _ROWS_AT_ONCE) for start in range(0, rows, _ROWS_AT_ONCE)]


def _logistic(features: Floats, targets: ArrayLike, weights: Floats) -> Floats:
    return rising_logistic(features, softened(np.asarray(targets)), weights, _RIDGE / weights.sum())
