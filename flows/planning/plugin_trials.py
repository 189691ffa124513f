"""What can be learnt of a suite's own noises and metrics before anything runs."""

from collections.abc import Sequence

from calibrant.errors import InputError, Problem, describe_failure
from calibrant.flows.planning.cells import PlannedCheckpoint
from calibrant.noise import NOISES
from calibrant.plugins.names import PartName, short_name
from calibrant.suites.schema import Suite
from calibrant.tasks.prepare import Corrupt

_TEXTS_TO_TRY = 200


def try_plugins(suite: Suite, checkpoints: Sequence[PlannedCheckpoint]) -> list[Problem]:
    """Raises InputError for a noise that cannot be relied on, and returns a note of the methods that lack `metrics`."""
    noises = {
        (step.noise, step.level, step.clean): (step, planned.data)
        for planned in checkpoints
        for step in planned.steps
        if isinstance(step, Corrupt) and PartName.parse(step.noise).fingerprint
    }
    for step, data in noises.values():
        _try_noise(step, [side for example in data.rows[step.clean].examples[:_TEXTS_TO_TRY] for side in example])
    cells = [cell for planned in checkpoints for cell in planned.cells] if suite.metrics else []
    lacking = ", ".join(dict.fromkeys(short_name(cell.step.spec.method) for cell in cells if not cell.step.metrics))
    subject = ", ".join(map(short_name, suite.metrics))
    return [Problem("skipped", subject, f"not scored for {lacking}, for lack of each class's probability")] * bool(
        lacking
    )


def _try_noise(step: Corrupt, texts: list[str]) -> None:
    noise, name = NOISES.get(step.noise), short_name(step.noise)
    try:
        # In the other order too, which shows a generator that the texts share.
        first, second = (noise.apply(each, step.level, step.seed, step.max_words) for each in (texts, texts[::-1]))
    except Exception as error:  # a plugin may raise anything
        raise InputError(f"the noise {name} fails: {describe_failure(error)}") from error
    if not all(isinstance(text, str) for text in first):
        raise InputError(f"the noise {name} gives something other than a text; return a str")
    if first != second[::-1]:
        raise InputError(
            f"the noise {name} gives other texts each time, so no result could be repeated; draw only from the "
            "generator that comes with each text"
        )
