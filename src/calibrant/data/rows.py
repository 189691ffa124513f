"""Texts with their labels, and the seeded ways to divide them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from calibrant.arrays import OUT_OF_SCOPE, Booleans, Integers
from calibrant.hashing import key_of, seed_of

# One text, or the two of a pair.
Example = tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Rows:
    """Texts, each as a tuple of one or two strings, with their labels' numbers. -1 is out of scope."""

    examples: Sequence[Example]
    labels: Integers

    def __len__(self) -> int:
        return len(self.examples)

    @cached_property
    def text_key(self) -> str:
        """Names what depends on the texts alone, such as their embeddings."""
        return key_of(self.examples)

    @cached_property
    def key(self) -> str:
        return key_of(self.text_key, self.labels.tolist())

    @property
    def paired(self) -> bool:
        return bool(self.examples) and len(self.examples[0]) == 2

    def take(self, indices: Integers) -> "Rows":
        return Rows([self.examples[i] for i in indices.tolist()], self.labels[indices])

    def slice(self, start: int, stop: int) -> "Rows":
        return Rows(self.examples[start:stop], self.labels[start:stop])

    def where(self, keep: Booleans) -> "Rows":
        return self.take(np.flatnonzero(keep))

    def out_of_scope(self) -> "Rows":
        return Rows(self.examples, np.full(len(self), OUT_OF_SCOPE))

    def joined(self) -> "Rows":
        """Pairs as single texts, for a model that was trained on single texts."""
        return Rows([(" ".join(example),) for example in self.examples], self.labels) if self.paired else self

    def without(self, examples: set[Example]) -> "Rows":
        return self.where(np.array([example not in examples for example in self.examples], dtype=bool))

    def split(self, share: float, seed: int) -> tuple["Rows", "Rows"]:
        return self.divide(math.ceil(round(share * len(self), 6)), seed, "split")

    def at_most(self, count: int | None, seed: int) -> "Rows":
        return self if count is None or count >= len(self) else self.divide(count, seed)[0]

    def divide(self, count: int, seed: int, purpose: str = "limit") -> tuple["Rows", "Rows"]:
        """`count` rows and the rest, each stratified by label and in the original order."""
        order = self.stratified_order(seed, purpose)
        return self.take(np.sort(order[:count])), self.take(np.sort(order[count:]))

    def stratified_order(self, seed: int, purpose: str) -> Integers:
        """A shuffle in which every prefix has each class in its proportion."""
        return stratified_order(self.labels, seed, purpose)


def stratified_order(labels: Integers, seed: int, purpose: str) -> Integers:
    """A seeded shuffle of the rows that have these labels, in which every prefix has each class in its proportion."""
    shuffled = np.random.default_rng(seed_of(seed, purpose)).permutation(len(labels))
    position = np.empty(len(labels))
    for label in np.unique(labels):
        members = np.flatnonzero(labels[shuffled] == label)
        position[members] = (np.arange(len(members)) + 0.5) / len(members)
    return shuffled[np.argsort(position, kind="stable")]


def concatenate(parts: Iterable[Rows]) -> Rows:
    parts = list(parts)
    return Rows(
        [example for part in parts for example in part.examples],
        np.concatenate([np.empty(0, np.int64), *(part.labels for part in parts)]),
    )


NO_ROWS = concatenate([])
