"""How a fitted combination answers. A run and an export both call this, and `calibration/combining.py` fits it.

Each class of a message gets the same few features, and one softmax with shared weights picks the label:

    the encoder    a linear head's log-probability; from the memory, the logarithm of a kernel ridge regression's vote,
                   the similarity to the class's nearest text, and the class's log-count among the rows that fit
    each member    its log-probability; whether it answered that class, by itself and times its score; how often that
                   class was the truth when it gave this answer wrongly; and how often this answer was right

The memory compares texts by their embeddings and by their letters, which tell of names and typos.
Two logistic curves on the winner's features give the chances that it is right, and that the message is in scope.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from calibrant.arrays import OUT_OF_SCOPE, Booleans, Floats, Integers, unit_length
from calibrant.calibrators._maths import cosine_kernel, expit, log_odds, log_softmax, ridge_inverse
from calibrant.distances._texts import ngram_counts
from calibrant.outputs.columns import ASKED, FOLD, NO_FOLD, member_column

COMBINATION_FILE = "combination.npz"
OWN_FEATURES, MEMBER_FEATURES = 4, 5
# A remembered training row has no member's answer.
UNASKED = -2
NO_ENTRY = -1
_LEAST_VOTE, _LEAST_LOG_CHANCE, _MOST_DEVIATIONS = 0.03, -12.0, 4.0
_ROWS_AT_ONCE = 512
_LETTER_COLUMNS, _SHARE_OF_LETTERS = 512, 0.4

MemberColumns = Mapping[str, Floats]


class Opinion(NamedTuple):
    """What one member said of some messages, in the combination's classes."""

    # With a last column for a refusal.
    log_chances: Floats
    # OUT_OF_SCOPE for a refusal.
    answer: Integers
    score: Floats

    @classmethod
    def of(cls, columns: MemberColumns, class_of: Sequence[int] | Integers, classes: int) -> "Opinion":
        """`class_of` has the class of each of the member's logits. Without a score, its top log-probability serves."""
        own, class_of = log_softmax(np.asarray(columns["logits"], np.float64)), np.asarray(class_of)
        chances = np.zeros((len(own), classes + 1))
        np.add.at(chances.T, class_of, np.exp(own).T)
        score = np.asarray(columns["score"], np.float64) if "score" in columns else own.max(1)
        return cls(np.log(chances.clip(np.exp(_LEAST_LOG_CHANCE))), class_of[own.argmax(1)], score)

    def take(self, rows: Integers | Booleans) -> "Opinion":
        return Opinion(self.log_chances[rows], self.answer[rows], self.score[rows])


def _with_letters(vectors: Floats, texts: Sequence[str]) -> Floats:
    """Embeddings of unit length, widened by the character n-grams of their texts, and again of unit length."""
    owners, ngrams, counts = ngram_counts(texts)
    # With random signs, the n-grams that share a column cancel on average.
    signs, letters = 1 - 2 * (ngrams // _LETTER_COLUMNS % 2), np.zeros((len(texts), _LETTER_COLUMNS))
    np.add.at(letters, (owners, ngrams % _LETTER_COLUMNS), signs * (1 + np.log(counts)))
    parts = vectors * np.sqrt(1 - _SHARE_OF_LETTERS), unit_length(letters) * np.sqrt(_SHARE_OF_LETTERS)
    return unit_length(np.hstack(parts))


class Messages(NamedTuple):
    """Texts, with the reference encoder's embeddings."""

    texts: Sequence[str]
    embeddings: Floats

    def vectors(self, rows: Integers) -> tuple[Floats, Floats]:
        """Those rows as the head takes them, and as the memory does."""
        meanings = unit_length(np.asarray(self.embeddings[rows], np.float64))
        return meanings, _with_letters(meanings, [self.texts[row] for row in rows])


@dataclass(frozen=True)
class Memory:
    """Labelled texts, in the order of their labels: training rows, and each in-scope text that fits, once."""

    # Each text's embedding and letters.
    vectors: Floats
    labels: Integers
    # Entries × members.
    answers: Integers
    # The kernel ridge regression's, entries × classes.
    weights: Floats
    # The diagonal of the kernel's inverse, with which an entry is left out of its own vote.
    diagonal: Floats

    @classmethod
    def of(cls, vectors: Floats, labels: Integers, answers: Integers, classes: int) -> "Memory":
        weights, diagonal = np.empty((len(labels), classes)), np.empty(len(labels))
        memory = cls(vectors.astype(np.float32), labels, answers, weights, diagonal)
        weights[:], diagonal[:] = memory._inverse @ np.eye(classes)[labels], np.diag(memory._inverse)
        return memory

    def without(self, out: Booleans) -> "Memory":
        """As if those entries had never been remembered. It follows from the inverse, by the Schur complement."""
        across = self._inverse[np.ix_(~out, out)]
        through = np.linalg.solve(self._inverse[np.ix_(out, out)], across.T).T
        weights = self.weights[~out] - through @ self.weights[out]
        diagonal = self.diagonal[~out] - (through * across).sum(1)
        return Memory(self.vectors[~out], self.labels[~out], self.answers[~out], weights, diagonal)

    def features(self, vectors: Floats, head: Floats, opinions: Sequence[Opinion], own: Integers) -> Floats:
        """Rows × classes × features. Each row is judged without the entry `own`, unless that is NO_ENTRY."""
        classes, rows = self.weights.shape[1], np.flatnonzero(own != NO_ENTRY)
        entries, similarities = own[rows], vectors @ self._exact.T
        votes, itself = cosine_kernel(similarities) @ self.weights, np.zeros((len(vectors), classes))
        itself[rows, self.labels[entries]] = 1
        votes[rows] = itself[rows] - self.weights[entries] / self.diagonal[entries, None]
        similarities[rows, entries] = 0
        nearest, (present, starts) = np.zeros_like(votes), np.unique(self.labels, return_index=True)
        nearest[:, present] = np.maximum.reduceat(similarities, starts, axis=1) if len(starts) else 0
        fitting = self.answers[:, 0] != UNASKED
        counts = np.bincount(self.labels[fitting], minlength=classes) - itself
        found = [head.clip(_LEAST_LOG_CHANCE), np.log(votes.clip(0) + _LEAST_VOTE), nearest, np.log1p(counts)]
        for member, opinion in enumerate(opinions):
            # For each answer, with a refusal last, how often each class was the truth.
            confusions = np.zeros((classes + 1, classes))
            np.add.at(confusions, (self.answers[fitting, member], self.labels[fitting]), 1)
            truths = confusions[opinion.answer]
            truths[rows] -= itself[rows] * (self.answers[entries, member] == opinion.answer[rows])[:, None]
            said = opinion.answer[:, None] == np.arange(classes)
            right, wrong = (truths * said).sum(1), truths * ~said
            record = np.log((right + 2) / (wrong.sum(1) + 1))
            found += [opinion.log_chances[:, :-1], said, said * opinion.score[:, None]]
            found += [np.log1p(wrong / 0.3), said * record[:, None]]
        return np.stack(found, axis=2)

    @cached_property
    def _exact(self) -> Floats:
        return self.vectors.astype(np.float64)

    @cached_property
    def _inverse(self) -> Floats:
        return ridge_inverse(self._exact)


class Verdict(NamedTuple):
    """Each message's log-probabilities if it is in scope, and the chance that its likeliest class is right."""

    logits: Floats
    score: Floats
    # How much another opinion is worth: the chance of being in scope, times the root of the doubt about the label.
    need: Floats


class Curves(NamedTuple):
    """The weights for one set of members. The last two start with an intercept."""

    label: Floats
    right: Floats
    scope: Floats

    def judge(self, features: Floats, opinions: Sequence[Opinion], barred: Floats) -> Verdict:
        logits = log_softmax(features @ self.label + barred)
        summary = winner_features(features, logits, opinions)
        right, scope = (expit(weights[0] + summary @ weights[1:]) for weights in (self.right, self.scope))
        return Verdict(logits, right, scope * np.sqrt(-np.expm1(logits.max(1))))


def winner_features(features: Floats, logits: Floats, opinions: Sequence[Opinion]) -> Floats:
    """The likeliest class's, with what tells of the whole message."""
    of_members = (
        column for each in opinions for column in (each.answer == OUT_OF_SCOPE, each.log_chances[:, -1], each.score)
    )
    winner, odds = features[np.arange(len(logits)), logits.argmax(1)], log_odds(logits).clip(-15, 15)
    return np.column_stack([odds, winner, features[:, :, 2].max(1), *of_members])


@dataclass(frozen=True)
class Combination:
    """The fit on all the rows that fit, which is the exported one, and for each of their folds the fit without it.

    A stack has a line for each fold, and a last one for the whole fit, which NO_FOLD therefore selects. A costly
    member is the last member.
    """

    # The head's, on embeddings of unit length.
    head: Floats
    bias: Floats
    # 0 for each class, or far below for one that it has no ground to answer with.
    barred: Floats
    # For each member, the class of each of its logits, and the centre and the spread of its scores.
    class_of: Sequence[Integers]
    score_scales: Floats
    memory: Memory
    # Folds × entries.
    held_out: Booleans
    # Stacks: with every member, and without the costly one.
    together: Curves
    alone: Curves
    # A stack of the evenly spaced quantiles of `need` on the rows that fit.
    needs: Floats

    def wanted(self, messages: Messages, members: Sequence[MemberColumns], folds: Integers, share: float) -> Booleans:
        """The messages to put to the costly member, given the others' columns. They are about `share` of all."""
        if share in (0, 1):
            return np.full(len(folds), bool(share))
        cuts = self.needs[:, round((1 - share) * (self.needs.shape[1] - 1))]
        return np.asarray(self._judged(messages, members, folds, np.zeros(len(folds), bool)).need > cuts[folds])

    def columns(
        self, messages: Messages, members: Sequence[MemberColumns], folds: Integers, asked: Booleans
    ) -> dict[str, Floats]:
        """Its outputs, with its members'. Those of the costly member are read only where it was `asked`."""
        verdict = self._judged(messages, members, folds, asked)
        kept: dict[str, Any] = {
            member_column(at, name): each[name]
            for at, each in enumerate(members)
            for name in each.keys() & {"logits", "score"}
        }
        unread = [each["unreadable"] for each in members if "unreadable" in each]
        kept |= {"unreadable": np.max(unread, axis=0)} if unread else {}
        own: dict[str, Any] = {"logits": verdict.logits, "score": verdict.score, FOLD: folds, ASKED: asked}
        return kept | own

    def opinions(self, members: Sequence[MemberColumns]) -> list[Opinion]:
        return standardised(
            [Opinion.of(*each, len(self.bias)) for each in zip(members, self.class_of, strict=False)], self.score_scales
        )

    def _judged(
        self, messages: Messages, members: Sequence[MemberColumns], folds: Integers, asked: Booleans
    ) -> Verdict:
        opinions = self.opinions(members)
        verdict = Verdict(np.empty((len(folds), len(self.bias))), np.empty(len(folds)), np.empty(len(folds)))
        for fold, memory, rows in self._batches(folds):
            for part, stack, heard in (
                (rows[asked[rows]], self.together, opinions),
                (rows[~asked[rows]], self.alone, opinions[: len(self.class_of) - 1]),
            ):
                if not len(part):
                    continue
                meanings, vectors = messages.vectors(part)
                said, head = [each.take(part) for each in heard], log_softmax(meanings @ self.head.T + self.bias)
                features = memory.features(vectors, head, said, np.full(len(part), NO_ENTRY))
                found = Curves(*(weights[fold] for weights in stack)).judge(features, said, self.barred)
                for column, values in zip(verdict, found, strict=True):
                    column[part] = values
        return verdict

    def _batches(self, folds: Integers) -> Iterator[tuple[int, Memory, Integers]]:
        for fold in np.unique(folds).tolist():
            memory = self.memory if fold == NO_FOLD else self.memory.without(self.held_out[fold])
            rows = np.flatnonzero(folds == fold)
            yield from ((fold, memory, rows[at : at + _ROWS_AT_ONCE]) for at in range(0, len(rows), _ROWS_AT_ONCE))

    def save(self, path: Path) -> None:
        arrays: dict[str, Any] = {name: getattr(self, name) for name in _PLAIN}
        arrays |= {f"class_of.{at}": each for at, each in enumerate(self.class_of)}
        arrays |= {f"memory.{each.name}": getattr(self.memory, each.name) for each in fields(Memory)}
        for stack in ("together", "alone"):
            arrays |= {f"{stack}.{name}": weights for name, weights in getattr(self, stack)._asdict().items()}
        np.savez(path, allow_pickle=False, **arrays)

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path, allow_pickle=False) as saved:
            together, alone = (
                Curves(*(saved[f"{stack}.{name}"] for name in Curves._fields)) for stack in ("together", "alone")
            )
            return cls(
                **{name: saved[name] for name in _PLAIN},
                class_of=[saved[f"class_of.{at}"] for at in range(len(saved["score_scales"]))],
                memory=Memory(*(saved[f"memory.{each.name}"] for each in fields(Memory))),
                together=together,
                alone=alone,
            )


_PLAIN = ("head", "bias", "barred", "score_scales", "held_out", "needs")


def standardised(opinions: Sequence[Opinion], scales: Floats) -> list[Opinion]:
    """With scores in deviations from their centre. A refusal has none."""
    return [
        each._replace(
            score=((each.score - centre) / spread).clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS) * (each.answer >= 0)
        )
        for each, (centre, spread) in zip(opinions, scales, strict=False)
    ]


def spread_out(columns: MemberColumns, rows: Booleans, width: int, has_score: bool) -> dict[str, Floats]:
    """A member's columns for some `rows` as columns for all, with zeros for the others. It has `width` logits."""
    whole: dict[str, Floats] = {"logits": np.zeros((len(rows), width))}
    if has_score:
        whole["score"] = np.zeros(len(rows))
    for name in whole if rows.any() else ():
        whole[name][rows] = columns[name]
    return whole
