"""What every stage has in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from calibrant.hashing import key_of
from calibrant.storage.artifacts import Artifacts, Ref
from calibrant.storage.store import Store

# "GPU" is a role: without one, the same step uses the CPU.
Role = Literal["GPU", "CPU"]


@dataclass(frozen=True)
class Workplace:
    store: Store
    device: str = "cpu"
    report: Callable[[float], None] = lambda fraction: None

    @property
    def artifacts(self) -> Artifacts:
        return self.store.artifacts


@dataclass(frozen=True)
class Step(ABC):
    """A unit of work. It makes those of its outputs that are missing, so it may safely run twice.

    An output's key covers what determines it and nothing else. The stage's `version` is part of it:
    raise that when a change to the code changes the stage's results.
    """

    stage: ClassVar[str]
    role: ClassVar[Role] = "CPU"
    version: ClassVar[int] = 1
    # It holds what planning read, and so runs in the flow's own process.
    stays_with_flow: ClassVar[bool] = False
    subject: str

    @property
    def name(self) -> str:
        return f"{self.stage} {self.subject}"

    @property
    def id(self) -> str:
        return key_of(self.name, self.outputs)

    @property
    def inputs(self) -> list[Ref]:
        return []

    @property
    @abstractmethod
    def outputs(self) -> list[Ref]: ...

    @property
    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """For people: shown by `calibrant plan`."""

    @abstractmethod
    def run(self, place: Workplace) -> None: ...
