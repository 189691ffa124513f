"""What every kind of classifier provides. Once its outputs are in the store, calibration asks only for their columns.

A `Classifier` is an entry of a suite's `models`, and its fields are that entry's keys. On a dataset it gives one
`Checkpoint` for each seed and way of training. A checkpoint says which columns it gives, which steps make them, and
what an export holds of it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from pydantic import ValidationInfo, model_serializer

from calibrant.arrays import Floats
from calibrant.classes import Classes
from calibrant.deploy.runtime.manifest import Origin, SavedAnswerer
from calibrant.hashing import key_of
from calibrant.models.recipe import Precision
from calibrant.outputs.source import Sampling
from calibrant.storage.artifacts import Artifacts, Ref
from calibrant.storage.runs.run_outputs import StoredRows
from calibrant.storage.texts import TextSet
from calibrant.suites.parts import Location, Name, Several, Sweepable
from calibrant.suites.sweeps import with_settings
from calibrant.tasks.embed import PlannedModel
from calibrant.tasks.prepare import StoreOutputs
from calibrant.tasks.step import Step

if TYPE_CHECKING:
    from calibrant.suites.planned_data import Corpora, PlannedData
    from calibrant.suites.schema import DatasetSpec, Suite

T = TypeVar("T")

AS_IS = "as_is"


@dataclass(frozen=True)
class Planning:
    """What a classifier may consult while a run is planned."""

    suite: "Suite"
    corpora: "Corpora"
    # The kinds of device that may get the work, as in "cpu, cuda", and the fastest precision that suits them all.
    device: str
    precision: Precision
    # What the store already has, if there is one.
    artifacts: Artifacts | None
    # False if the plan is only to be shown.
    may_pay: bool = True
    # Called before a model is tried. That takes seconds, and means that there will be something to compute.
    before_trial: Callable[[], object] = lambda: None
    _known: dict[object, Any] = field(default_factory=dict)

    def once(self, read: Callable[..., T], *arguments: object) -> T:
        """`read(*arguments)`, which is called once for the whole plan."""
        if (read, arguments) not in self._known:
            self._known[read, arguments] = read(*arguments)
        found: T = self._known[read, arguments]
        return found


class Classifier(Sweepable, ABC):
    """Anything that gives outputs for texts. The key under which it is registered tells it from the other kinds."""

    # Whether its own file has the rows to score, so that its dataset needs only a name.
    brings_rows: ClassVar[bool] = False
    # If False, its dataset may have no training rows.
    needs_training_rows: ClassVar[bool] = True

    kind: Location | None = None
    """A kind of your own: `mine.py:Kind` for one in a file beside the suite, or a package's entry point."""
    name: Name | None = None
    """What the results call it. By default the last part of `id`, or the stem of its file."""
    datasets: Several[Name] | None = None
    """The names of the datasets that it runs on. By default all."""

    @property
    @abstractmethod
    def location(self) -> str:
        """Its file, folder or Hub id."""

    @abstractmethod
    def checkpoints(self, dataset: "DatasetSpec", planning: Planning) -> Iterator["Checkpoint"]:
        """One for each seed and way of training. Raises InputError for whatever can be refused before the run."""

    @property
    def intents_table(self) -> str | None:
        """The path of its table of intents, if it has one. That gives a dataset without training rows its classes."""
        return getattr(self, "intents", None)

    @property
    def label(self) -> str:
        return self.name or Path(self.location).stem

    @property
    def asks_sparingly(self) -> tuple[str, ...]:
        """The names of the models that it asks about only some messages. A run spares them the others."""
        return ()

    def is_for(self, dataset: str) -> bool:
        return self.datasets is None or dataset in self.datasets

    def ways_of_training(self, suite: "Suite") -> int:
        """The most checkpoints that it gives for one seed, as far as the suite alone tells."""
        return 1

    def training_label(self, training: str) -> str:
        """A swept model stays one `model` in the results, and its settings join its way of training."""
        return with_settings("" if self.swept and training in ("standard", AS_IS) else training, self.swept)

    @model_serializer(mode="wrap")
    def _dump(self, dump: Any) -> Any:
        """A run's settings are compared with earlier runs', which had no `kind`."""
        dumped = self._with_lists(dump(self)) if self._variants else dump(self)
        return {key: value for key, value in dumped.items() if key != "kind" or value}

    @classmethod
    def _keys(cls, given: dict[Any, Any]) -> dict[Any, Any]:
        """Null asks for the default."""
        return super()._keys({key: value for key, value in given.items() if value is not None})

    @classmethod
    def _depths(cls, given: dict[str, Any], info: ValidationInfo) -> dict[str, int]:
        return {key: depth for key, depth in super()._depths(given, info).items() if key not in Classifier.model_fields}


@dataclass(frozen=True, kw_only=True, eq=False)
class Checkpoint(ABC):
    """One classifier on one dataset with one seed, before any of its outputs exist. It need not have weights."""

    # If False, a run skips the noisy copies, and other datasets as sources of out-of-scope rows.
    answers_new_texts: ClassVar[bool] = True
    # Each answer is paid for, so no method gets noisy copies of the rows that it fits on.
    is_costly: ClassVar[bool] = False
    # Used when the suite names none.
    default_methods: ClassVar[tuple[str, ...] | None] = None
    default_reference_encoder: ClassVar[str | None] = None

    data: "PlannedData"
    classes: Classes
    seed: int
    training: str = AS_IS
    # Whether someone else trained it, and so may have used rows that the dataset takes for new.
    trained_elsewhere: bool
    # What its outputs have for validation and test rows, and for training rows.
    columns: frozenset[str]
    train_columns: frozenset[str]
    # How it answers new texts, which is what an export holds of it.
    origin: Origin

    @abstractmethod
    def outputs_of(self, texts: TextSet) -> Ref:
        """The artifact for its outputs on these texts. Its key covers all that determines them."""

    @abstractmethod
    def steps(self, name: str, sets: Sequence[TextSet]) -> list[Step]:
        """The steps that make its outputs for `sets`, each after those that it needs. Their subject is `name`."""

    def outputs_for(self, name: str, texts: TextSet) -> Ref:
        """For the set of this name. Only a kind that learns from validation rows tells one set from another."""
        return self.outputs_of(texts)

    def steps_for(self, name: str, needed: Sequence[StoredRows]) -> list[Step]:
        """As `steps`, for named sets."""
        return self.steps(name, tuple(dict.fromkeys(rows.texts for rows in needed)))

    @abstractmethod
    def described(self, artifacts: Artifacts) -> dict[str, Any]:
        """Once it has run, its columns of the view `checkpoints`: at least `model_fingerprint` and `settings`."""

    @property
    def answerer(self) -> SavedAnswerer | None:
        """How it answers as a member of another classifier. None if it cannot."""
        return self.origin.as_answerer(self.classes.names)

    @property
    def sampling(self) -> Sampling:
        """How its validation rows came about, which decides whether they can carry a certificate."""
        may_have_trained = self.trained_elsewhere and self.data.corpus.is_cut_from_train
        return replace(self.data.sampling, may_have_trained=may_have_trained)

    def embedder(self, reference: PlannedModel) -> PlannedModel:
        """What gives the reference encoder's embeddings: a model that it runs anyway, or else that encoder."""
        return reference

    def method_options(self, method: str) -> dict[str, Any]:
        """Options that suit it better than the method's own defaults."""
        return {}

    def warnings_before(self, planning: Planning) -> Iterator[str]:
        """What the user should know before the run. Raises InputError if it cannot run."""
        yield from ()

    def warnings_after(self, artifacts: Artifacts) -> Iterator[str]:
        """What the user should know of its outputs."""
        yield from ()

    def warnings_about(self, artifacts: Artifacts, sets: Iterable[TextSet]) -> Iterator[str]:
        """The same for a costly member, which has answered only these sets."""
        yield from ()


@dataclass(frozen=True, kw_only=True, eq=False)
class SavedCheckpoint(Checkpoint):
    """A classifier that is known only by outputs that were saved in a file."""

    answers_new_texts = False

    trained_elsewhere: bool = True
    # Names the content of that file.
    fingerprint: str
    saved: Mapping[TextSet, Mapping[str, Floats]]

    def outputs_of(self, texts: TextSet) -> Ref:
        return Ref("outputs", key_of(StoreOutputs.version, self.fingerprint, texts.key))

    def steps(self, name: str, sets: Sequence[TextSet]) -> list[Step]:
        return [StoreOutputs(name, {self.outputs_of(texts): columns for texts, columns in self.saved.items()})]

    def described(self, artifacts: Artifacts) -> dict[str, Any]:
        return {"model_fingerprint": self.fingerprint, "settings": {"columns": sorted(self.columns)}}


def checkpoint_name(data: "PlannedData", model: str, training: str, seed: int) -> str:
    variant = [] if training in ("standard", AS_IS) else [training]
    return "/".join([data.name, model, *variant, f"seed-{seed}"])
