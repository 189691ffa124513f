"""How a caller follows a run."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from calibrant.flows.planning.plan import Plan
    from calibrant.flows.run.scheduling import Outcome
    from calibrant.tasks.step import Step


class Watcher:
    """Told how a run goes. This one does nothing; the command's draws progress bars."""

    def launched(self, plan: "Plan", address: str) -> None:
        """The suite is planned, and can be watched in Prefect at `url`."""

    def started(self, steps: "list[Step]", reused: int) -> None:
        """These steps will run, and `reused` others are already stored."""

    def running(self, fractions: "list[tuple[Step, float]]") -> None:
        """How far each running step has come."""

    def ended(self, outcome: "Outcome") -> None:
        """One step has ended, well or not."""
