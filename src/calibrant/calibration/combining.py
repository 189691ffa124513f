"""Fits a combination of classifiers on the rows that fit, and says which fit may answer for which row."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calibrant.arrays import Booleans, Floats, Integers, unit_length
from calibrant.calibration.partition import Partition, group_numbers
from calibrant.calibrators._maths import log_softmax
from calibrant.calibrators._solvers import minimise
from calibrant.calibrators._top_label import softened
from calibrant.data.corpus import stratified_order
from calibrant.distances._texts import linear_head
from calibrant.hashing import seed_of
from calibrant.outputs.combination import (
    MEMBER_FEATURES,
    NO_ENTRY,
    OWN_FEATURES,
    UNASKED,
    Combination,
    Curves,
    MemberColumns,
    Memory,
    Messages,
    Opinion,
    standardised,
    winner_features,
)

_FOLDS = 10
# The memory's cost is cubic in its entries. The head learns from every training row.
_MOST_TRAINING_ROWS_REMEMBERED = 2000
# In rows' worth of log loss, on standardised features.
_LABEL_RIDGE, _CURVE_RIDGE = 3.0, 2.0
# The weights that a fit on few rows stays near: it believes the head, the vote and each member's answer.
_OWN_PRIOR, _MEMBER_PRIOR = (0.3, 0.7, 0.0, 0.0), (0.0, 1.0, 0.0, 0.0, 0.0)
_BARRED = -100.0
_QUANTILES = np.linspace(0, 1, 1001)


@dataclass(frozen=True)
class Lesson:
    """The rows that a combination learns from, in the partition's order."""

    labels: Integers
    # Equal for the repeats of a text, and counted from 0.
    texts: Integers
    # A group's rows share a fold. Without groups, the repeats of a text do.
    folds: Integers

    @classmethod
    def of(cls, partition: Partition, texts: Sequence[str]) -> "Lesson":
        """`texts` has the `same_text` of each of the partition's fitting rows."""
        numbers = np.unique([seed_of("fold", text) for text in texts], return_inverse=True)[1]
        groups = group_numbers(partition.by_set(partition.fitting))
        return cls(partition.labels[partition.fitting], numbers, (numbers if groups is None else groups) % _FOLDS)

    def held_out_by(self, fold: int) -> Booleans:
        """The fold's rows, and every repeat of their texts."""
        return np.isin(self.texts, self.texts[self.folds == fold])


def fit_combination(
    lesson: Lesson,
    messages: Messages,
    members: Sequence[MemberColumns],
    class_of: Sequence[Sequence[int]],
    train: tuple[Messages, Integers],
    classes: int,
) -> Combination:
    """`messages` and `members` are of the lesson's rows, and `train` has the training rows with their labels."""
    meanings, vectors = messages.vectors(np.arange(len(lesson.labels)))
    head, bias = linear_head(unit_length(np.asarray(train[0].embeddings, np.float64)), train[1], classes)
    raw = [Opinion.of(*each, classes) for each in zip(members, class_of, strict=True)]
    scales = np.array([_centre_and_spread(each.score[each.answer >= 0]) for each in raw])
    opinions, by_head = standardised(raw, scales), log_softmax(meanings @ head.T + bias)
    memory, entry_of = _remember(lesson, vectors, opinions, train, classes)
    grounded = np.concatenate([train[1], lesson.labels, *class_of])
    barred = np.where(np.isin(np.arange(classes), grounded), 0.0, _BARRED)

    outs = [lesson.held_out_by(fold) for fold in range(lesson.folds.max() + 1)]
    held_out = np.array([np.isin(np.arange(len(memory.labels)), entry_of[out]) for out in outs])
    together, alone, needs = [], [], []
    for out, gone in zip([*outs, np.zeros_like(outs[0])], [*held_out, np.zeros_like(held_out[0])], strict=True):
        said, labels = [each.take(~out) for each in opinions], lesson.labels[~out]
        own = np.append(np.cumsum(~gone) - 1, NO_ENTRY)[entry_of[~out]]
        features = memory.without(gone).features(vectors[~out], by_head[~out], said, own)
        together.append(_curves(features, said, labels, barred))
        without_last = features[:, :, :-MEMBER_FEATURES], said[:-1]
        alone.append(_curves(*without_last, labels, barred))
        needs.append(np.quantile(alone[-1].judge(*without_last, barred).need, _QUANTILES))
    with_all, without_costly = (Curves(*map(np.array, zip(*each, strict=True))) for each in (together, alone))
    mapping = [np.array(each) for each in class_of]
    return Combination(head, bias, barred, mapping, scales, memory, held_out, with_all, without_costly, np.array(needs))


def _remember(
    lesson: Lesson, vectors: Floats, opinions: Sequence[Opinion], train: tuple[Messages, Integers], classes: int
) -> tuple[Memory, Integers]:
    """The memory, and for each of the lesson's rows the entry of its text."""
    inside = np.flatnonzero(lesson.labels >= 0)
    firsts = inside[np.unique(lesson.texts[inside], return_index=True)[1]]
    phrases = stratified_order(train[1], 0, "memory")[:_MOST_TRAINING_ROWS_REMEMBERED]
    labels = np.r_[lesson.labels[firsts], train[1][phrases]]
    answers = np.full((len(labels), len(opinions)), UNASKED)
    answers[: len(firsts)] = np.column_stack([each.answer[firsts] for each in opinions])
    order, entry_of_text = np.argsort(labels, kind="stable"), np.full(lesson.texts.max() + 1, NO_ENTRY)
    entry_of_text[lesson.texts[firsts]] = np.argsort(order)[: len(firsts)]
    remembered = np.r_[vectors[firsts], train[0].vectors(phrases)[1]]
    return Memory.of(remembered[order], labels[order], answers[order], classes), entry_of_text[lesson.texts]


def _centre_and_spread(scores: Floats) -> tuple[float, float]:
    return (float(scores.mean()), float(scores.std())) if len(scores) and scores.std() > 1e-6 else (0.0, np.inf)


def _curves(features: Floats, opinions: Sequence[Opinion], labels: Integers, barred: Floats) -> Curves:
    assert features.shape[2] == OWN_FEATURES + MEMBER_FEATURES * len(opinions)
    inside, prior = labels >= 0, np.array([*_OWN_PRIOR, *_MEMBER_PRIOR * len(opinions)])
    label = _softmax_weights(features[inside], labels[inside], barred, prior) if inside.any() else prior
    logits = log_softmax(features @ label + barred)
    summary = winner_features(features, logits, opinions)
    return Curves(label, _logistic(summary, logits.argmax(1) == labels), _logistic(summary, inside))


def _softmax_weights(features: Floats, labels: Integers, barred: Floats, prior: Floats) -> Floats:
    """A conditional logit: the classes share their weights."""
    spread, rows = _spread(features.reshape(-1, len(prior))), np.arange(len(labels))
    start, scaled = features @ prior + barred, features / spread
    of_truth, flat = scaled[rows, labels].sum(0), scaled.reshape(-1, len(prior))

    def loss(change: Floats) -> tuple[float, Floats]:
        log_chances = log_softmax(start + (flat @ change).reshape(start.shape))
        value = _LABEL_RIDGE * change @ change / 2 - log_chances[rows, labels].sum()
        gradient = np.exp(log_chances).ravel() @ flat - of_truth + _LABEL_RIDGE * change
        return float(value) / len(rows), gradient / len(rows)

    return np.asarray(prior + minimise(loss, np.zeros(len(prior)), [(None, None)] * len(prior)) / spread)


def _logistic(features: Floats, targets: Booleans) -> Floats:
    """An intercept, and then a weight for each feature as it is."""
    centre, spread, soft = features.mean(0), _spread(features), softened(targets)
    design = np.column_stack([np.ones(len(soft)), (features - centre) / spread])
    ridge = np.r_[0, np.full(len(centre), _CURVE_RIDGE)]

    def loss(weights: Floats) -> tuple[float, Floats]:
        odds = design @ weights
        value = (np.logaddexp(0, odds) - soft * odds).sum() + ridge @ weights**2 / 2
        gradient = (np.exp(-np.logaddexp(0, -odds)) - soft) @ design + ridge * weights
        return float(value) / len(soft), gradient / len(soft)

    fitted = minimise(loss, np.zeros(len(ridge)), [(None, None)] * len(ridge))
    return np.asarray(np.r_[fitted[0] - fitted[1:] @ (centre / spread), fitted[1:] / spread])


def _spread(features: Floats) -> Floats:
    """A feature that does not vary gets no weight."""
    return np.where((spread := features.std(0)) > 1e-6, spread, np.inf)
