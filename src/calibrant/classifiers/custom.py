"""A kind of classifier in two methods: one that learns into a folder, and one that answers from it."""

import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from calibrant.arrays import Integers, untensored
from calibrant.catalogue import CLASSIFIERS
from calibrant.classes import Classes
from calibrant.classifiers.base import Checkpoint, Classifier, Planning
from calibrant.data.tables.intents import Intents
from calibrant.deploy.runtime.answerers import DOWN, Answerer, Given
from calibrant.deploy.runtime.manifest import Origin, SavedAnswerer
from calibrant.errors import InputError, RunError, UnavailableError, one_line
from calibrant.hashing import file_digest, key_of
from calibrant.models.formats import Columns, Example
from calibrant.outputs.columns import as_logits
from calibrant.plugins.names import PartName, short_name
from calibrant.storage.artifacts import Artifacts, Ref
from calibrant.storage.runs.run_outputs import TRAIN, located, write_outputs
from calibrant.storage.texts import TextSet
from calibrant.tasks.step import Step, StepContext

if TYPE_CHECKING:
    from calibrant.suites.schema import DatasetSpec

_ROWS_AT_ONCE = 1024


class CustomClassifier(Classifier):
    """The short way to a kind of your own. Its fields are its entry's keys, and must be JSON values.

    Set `trained_elsewhere = False` if it learns from nothing but the rows that `fit` is given, and
    `needs_training_rows = False` if it can do without them.
    """

    trained_elsewhere: ClassVar[bool] = True

    def fit(self, texts: list[str], labels: Integers, classes: tuple[str, ...], folder: Path) -> None:
        """Learns from the training rows, whose `labels` are places in `classes`, and saves all it needs in `folder`.

        The store keeps that folder, and an export has a copy of it.
        """

    @abstractmethod
    def load(self, classes: tuple[str, ...], folder: Path) -> Callable[[list[str]], ArrayLike]:
        """A function from texts to their logits, with a column for each of `classes`. One thread calls it at a time.

        If it raises ConnectionError or TimeoutError, an export counts it as down for those texts.
        """

    @property
    def location(self) -> str:
        return short_name(str(self.kind))

    def checkpoints(self, dataset: "DatasetSpec", planning: Planning) -> Iterator[Checkpoint]:
        data = planning.corpora.planned(dataset)
        classes = Classes.in_order(data.corpus.label_names)
        if self.intents_table:
            classes = planning.once(Intents.read, self.intents_table).for_corpus(data.corpus)[1]
        own = type(self).model_fields.keys() - Classifier.model_fields.keys()
        settings = self.model_dump(mode="json", include=own)
        saved = SavedAnswerer("custom", classes.names, settings, code=self.kind)
        keyed = {key: _content_of(value) for key, value in settings.items()}
        subject = f"{data.name}/{self.label}/{self.training_label('fit')}"
        fit = _Fit(subject, saved, key_of(CLASSIFIERS.identity(str(self.kind)), keyed), data.sets.get(TRAIN))
        for seed in planning.suite.seeds:
            yield _Fitted(
                data=data.drawn_by(seed),
                classes=classes,
                seed=seed,
                trained_elsewhere=self.trained_elsewhere,
                columns=frozenset({"texts", "logits"}),
                train_columns=frozenset({"texts"}),
                origin=Origin(answerer=fit.fitted),
                fit=fit,
            )


def _content_of(value: object) -> object:
    """A setting that names a file counts by what is in the file."""
    is_file = isinstance(value, str) and value.startswith("/") and len(value) < 255 and Path(value).is_file()
    return file_digest(Path(str(value))) if is_file else value


def _rebuilt(saved: SavedAnswerer) -> CustomClassifier:
    """Where no suite has named the file that it was in, an installed kind of the same name stands in."""
    name, short = str(saved.code), short_name(str(saved.code))
    try:
        kind = CLASSIFIERS.get(name)
    except UnavailableError:
        if not PartName.parse(name).file:
            raise
        if short not in CLASSIFIERS.names():
            raise InputError(
                f"the classifier {short} is code from {PartName.parse(name).file}, which no suite of yours has named "
                f"here in that version; install a package that has it as the entry point {short}"
            ) from None
        kind = CLASSIFIERS.get(short)
    if not issubclass(kind, CustomClassifier):
        raise InputError(f"the installed classifier {short} is not the one that was run; install that one")
    return kind.model_validate(saved.settings)


class CustomAnswerer(Answerer):
    """Calls what a `CustomClassifier` loads."""

    def __init__(self, saved: SavedAnswerer) -> None:
        self.classes, self._name = saved.classes, short_name(str(saved.code))
        self._logits_of = _rebuilt(saved).load(saved.classes, Path(str(saved.folder)))
        self._in_use = threading.Lock()

    @classmethod
    def open(cls, saved: SavedAnswerer) -> Self:
        return cls(saved)

    def outputs(self, examples: Sequence[Example], given: Given) -> Columns:
        if given.predicted is not None:
            raise InputError("this export runs its own model; leave out the predicted labels")
        shape = len(examples), len(self.classes)
        try:
            with self._in_use:
                found = self._logits_of([" ".join(example) for example in examples])
        except (ConnectionError, TimeoutError) as error:
            return {"logits": np.zeros(shape), DOWN: np.full(len(examples), one_line(error))}
        logits = as_logits(untensored(found), f"what {self._name} gave")
        if logits.shape != shape:
            raise RunError(f"{self._name} gave logits of the shape {logits.shape}; give texts × classes, {shape}")
        # As the store keeps them, so that an export decides as the certificate did.
        return {"logits": logits.astype(np.float32)}


@dataclass(frozen=True, eq=False)
class _Fit(Step):
    stage = "finetune"
    artifact_kind = "checkpoint"
    key_prefix = ("custom",)
    unfitted: SavedAnswerer
    # Of its code and its settings.
    fingerprint: str
    train: TextSet | None

    def key_parts(self) -> tuple[object, ...]:
        return self.fingerprint, self.train and self.train.key, self.unfitted.classes

    @property
    def fitted(self) -> SavedAnswerer:
        return replace(self.unfitted, artifact=(self.ref.kind, self.ref.key))

    @property
    def inputs(self) -> list[Ref]:
        return [self.train.ref] if self.train else []

    @property
    def parts(self) -> list[str | None]:
        return [self.unfitted.code]

    @property
    def settings(self) -> dict[str, Any]:
        return self.unfitted.settings

    def build(self, context: StepContext, folder: Path) -> None:
        rows = self.train.read(context.artifacts) if self.train else None
        texts = [" ".join(example) for example in rows.examples] if rows else []
        labels = rows.labels if rows else np.empty(0, np.int64)
        _rebuilt(self.unfitted).fit(texts, labels, self.unfitted.classes, folder)


@dataclass(frozen=True, eq=False)
class _Answer(Step):
    stage = "embed"
    fit: _Fit
    sets: tuple[TextSet, ...]

    def outputs_of(self, texts: TextSet) -> Ref:
        return Ref("outputs", key_of(self.version, self.fit.ref, texts.text_key))

    @property
    def inputs(self) -> list[Ref]:
        return [self.fit.ref, *(texts.ref for texts in self.sets)]

    @property
    def outputs(self) -> list[Ref]:
        return list(map(self.outputs_of, self.sets))

    @property
    def parts(self) -> list[str | None]:
        return self.fit.parts

    @property
    def settings(self) -> dict[str, Any]:
        return {"sets": len(self.sets), "rows": sum(texts.size for texts in self.sets)}

    def run(self, context: StepContext) -> None:
        artifacts = context.artifacts
        missing = [texts for texts in self.sets if not artifacts.has(self.outputs_of(texts))]
        answerer = CustomAnswerer(located(self.fit.fitted, artifacts))
        on_rows = context.row_counter(sum(texts.size for texts in missing))

        def chunks(examples: Sequence[Example]) -> Iterator[Columns]:
            yield {"logits": np.empty((0, len(answerer.classes)))}
            for start in range(0, len(examples), _ROWS_AT_ONCE):
                columns = answerer.outputs(chunk := examples[start : start + _ROWS_AT_ONCE], Given())
                if DOWN in columns:
                    raise RunError(f"the classifier is down: {columns[DOWN][0]}")
                on_rows(len(chunk))
                yield columns

        for texts in missing:
            examples = texts.read(artifacts).examples
            artifacts.ensure(self.outputs_of(texts), partial(write_outputs, chunks(examples), len(examples), "cpu"))


@dataclass(frozen=True, kw_only=True, eq=False)
class _Fitted(Checkpoint):
    fit: _Fit

    def outputs_of(self, texts: TextSet) -> Ref:
        return _Answer("", self.fit, ()).outputs_of(texts)

    def steps(self, name: str, sets: Sequence[TextSet]) -> list[Step]:
        return [self.fit, _Answer(name, self.fit, tuple(sets))]

    def described(self, artifacts: Artifacts) -> dict[str, Any]:
        return {
            "checkpoint": self.fit.ref.key,
            "model_fingerprint": self.fit.fingerprint,
            "settings": self.fit.settings,
        }
