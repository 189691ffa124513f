"""What every stage has in common."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Literal

from calibrant.errors import RunError
from calibrant.hashing import key_of
from calibrant.plugins import own_files
from calibrant.storage.artifacts import Artifacts, Ref
from calibrant.storage.store import Store

# What a step asks of a worker. Where there is no GPU, a "GPU" step runs on the CPU. An "LLM" step waits for a server.
WorkerRole = Literal["GPU", "CPU", "LLM"]


class StepError(RunError):
    """Why a step failed, and what it had `paid` by then."""

    def __init__(self, message: str, paid: Mapping[str, int] | None = None) -> None:
        super().__init__(message)
        self.paid = dict(paid or {})

    def __repr__(self) -> str:
        """Prefect logs the repr of a failed state's data."""
        return "RunError(...)"


@dataclass(frozen=True)
class StepContext:
    """What a running step is given. `report` takes the fraction of the step that is done."""

    store: Store
    device: str = "cpu"
    report: Callable[[float], None] = lambda fraction: None
    # What the step has paid an endpoint for, by the columns of the view `steps`.
    paid: Counter[str] = field(default_factory=Counter)

    @property
    def artifacts(self) -> Artifacts:
        return self.store.artifacts

    def row_counter(self, total: int, share: float = 1.0) -> Callable[[int], None]:
        """Call it with each number of rows finished. `total` rows are `share` of the step."""
        done = 0

        def add(rows: int) -> None:
            nonlocal done
            done += rows
            self.report(share * min(done / total, 1.0))

        return add


@dataclass(frozen=True)
class Step(ABC):
    """A unit of work. It makes those of its outputs that are missing, so it may safely run twice.

    A step that makes one artifact defines `artifact_kind`, `key_parts` and `build`. Any other overrides `outputs`
    and `run`.
    """

    stage: ClassVar[str]
    role: ClassVar[WorkerRole] = "CPU"
    # It holds what planning read, and so runs in the flow's own process.
    stays_with_flow: ClassVar[bool] = False
    artifact_kind: ClassVar[str]
    # Keeps apart the keys of different steps that make one kind of artifact.
    key_prefix: ClassVar[tuple[str, ...]] = ()
    subject: str

    @property
    def name(self) -> str:
        return f"{self.stage} {self.subject}"

    @property
    def id(self) -> str:
        return key_of(self.name, self.outputs)

    @property
    def version(self) -> int:
        """Part of its keys. Raise it when a change to the code changes the step's results."""
        return 1

    def key_parts(self) -> tuple[object, ...]:
        """What determines its artifact and nothing else, as JSON values."""
        raise NotImplementedError

    @cached_property
    def ref(self) -> Ref:
        return Ref(self.artifact_kind, key_of(*self.key_prefix, self.version, *self.key_parts()))

    @property
    def inputs(self) -> list[Ref]:
        return []

    @property
    def outputs(self) -> list[Ref]:
        return [self.ref]

    @property
    def parts(self) -> list[str | None]:
        """The pinned names of the methods, distances, noises and metrics that it runs."""
        return []

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """A user's own code travels with the step, so a worker needs no file, and never meets a later edit."""
        return vars(self), own_files.sources_of(self.parts)

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
        vars(self).update(state[0])
        own_files.receive(state[1])

    @property
    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """For people: shown by `calibrant plan`."""

    def run(self, context: StepContext) -> None:
        context.artifacts.ensure(self.ref, partial(self.build, context))

    def build(self, context: StepContext, folder: Path) -> dict[str, Any] | None:
        """Writes the artifact into `folder`, and returns any facts to store with it."""
        raise NotImplementedError
