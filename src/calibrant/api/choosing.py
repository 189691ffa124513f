"""Choosing a method, thresholds and a classifier, from outputs that exist."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from calibrant._environment import require_full_package
from calibrant.api._frames import Location, frame_of
from calibrant.errors import InputError

if TYPE_CHECKING:
    from pandas import DataFrame

    from calibrant.calibration.spec import Errors


def compare(
    outputs: Location, *, oos_rate: float | None = None, store: Location | None = None, **which: str | int | None
) -> "DataFrame":
    """Every method on one model's outputs: a row for each method and figure, with its interval and rank.

    Args:
        outputs: An .npz file, or a run: its id, a suite's name, `latest`, or `NAME~1` for the run before.
        oos_rate: The share of traffic that is out of scope. By default the run's.
        store: Where the run is.
        which: Any of `dataset`, `model`, `training`, `seed` and `split_seed`, to choose one of a run's checkpoints.
            Of a swept model's variants, the best on validation rows is taken unless `training` names one.

    The column `chosen` marks the choice, which was made on validation rows. For a run it is among the run's own
    methods, whose figures are those that the run stored.
    """
    require_full_package("calibrant.compare")
    from calibrant.calibration import comparison
    from calibrant.calibration.summaries import comparison_notes
    from calibrant.storage.runs.resolve import open_outputs

    candidates = open_outputs(outputs, store, which, oos_rate=oos_rate)
    result, choice = comparison.compare(candidates), candidates.choice()
    rows = result.rows()
    for row in rows:
        standing = choice.standings.get(str(row["series"]))
        row |= {"chosen": row["series"] == choice.best, "validation_brier": standing and standing.validation_brier}
    return frame_of([candidates.dimensions | row for row in rows], comparison_notes(candidates, result, choice))


def thresholds(
    outputs: Location,
    *,
    method: str = "dac_plus",
    oos_rate: float | None = None,
    max_error: "Errors | None" = None,
    picked: bool | None = None,
    confidence: float | None = None,
    max_reject: float | None = None,
    max_options: int | None = None,
    vouch: bool = False,
    store: Location | None = None,
    **which: str | int | None,
) -> "DataFrame":
    """When to accept, clarify or reject: one row, with the fields of a `Certificate`.

    Args:
        outputs: As for `compare`, and so are `oos_rate`, `store` and `which`.
        method: A method's name, a cell's label or series, or `best` for the run's choice.
        max_error: The share of accepted messages that may be wrong or out of scope. By default the run's. With
            neither, there is a row for each of several error levels, and all of their bounds hold at once.
            A list adds stricter bounds by intent, as in `[0.1, {"cancel_order": 0.02}]`.
        picked: True if the error was picked from those rows, which gives that very row. False if it was stated
            beforehand, which gets the whole risk. By default it is picked if the run stated none and it has a row.
        confidence: That the bounds hold. By default the run's, else 0.95.
        max_reject: The share of in-scope messages that may be rejected. By default the run's, else 0.02.
        max_options: The most labels that a clarified message is offered. By default the run's, else 3.
        vouch: Your word that the rows are a whole sample and new to the model, where calibrant cannot tell.

    Nothing is raised when no threshold is found: `certified` is then false, and `advice` says what would help.

    If `which` leaves several of a run's models open, each has its rows under its name in `classifier`, and
    `frame.attrs["which"]` has what selects it. They share the risk, so any row may be exported with its `confidence`.
    `ship` marks the model that accepts most at each error.
    """
    require_full_package("calibrant.thresholds")
    from calibrant.calibration.side_by_side import SideBySide
    from calibrant.calibration.summaries import method_notes, next_error_notes
    from calibrant.storage.runs.resolve import open_outputs, several_models

    asked: dict[str, Any] = {
        "oos_rate": oos_rate,
        "max_error": max_error,
        "confidence": confidence,
        "max_reject": max_reject,
    }
    asked |= {"picked": picked, "max_options": max_options}
    if models := several_models(outputs, store, which):
        opened = {name: open_outputs(outputs, store, each, vouch, **asked) for name, each in models.items()}
        table = SideBySide.of(opened, method)
        frame = frame_of(table.rows(), table.notes())
        frame.attrs["which"] = models
        return frame
    candidates = open_outputs(outputs, store, which, vouch, **asked)
    candidate = candidates.find(method)
    calibration, certificates = candidates.certificates(candidate)
    rows = [{"method": candidate.method, **each.to_json()} for each in certificates]
    hint = () if certificates[1:] else next_error_notes(calibration, certificates[0])
    return frame_of(rows, [*method_notes(candidates, candidate, calibration), *hint])


def check(
    old: Location,
    new: Location,
    *,
    method: str = "dac_plus",
    margin: float = 0.005,
    oos_rate: float | None = None,
    max_error: float | None = None,
    store: Location | None = None,
    **which: str | int | Sequence[str | int] | None,
) -> "DataFrame":
    """Whether the `new` model is worse than the `old` one, each under its own calibrator.

    Args:
        old: As `outputs` for `compare`, and so is `new`. One of them may be an export, which then answers the
            other's rows as it was shipped, whatever `method` is.
        margin: The loss to tolerate, as a fraction.
        max_error: The error at which their answered shares are compared. By default the one that either side was
            certified for, else about half of what the better one makes by answering everything.
        which: As for `compare`. A pair of values, as in `model=("a", "b")`, gives one for each side.

    Returns:
        A row for `accuracy` and one for `answered`, on rows that neither side was trained or fitted on. A `verdict` of
        "worse" or "unsettled" does not pass. `paired` is false if neither side could answer the other's rows.
    """
    require_full_package("calibrant.check")
    from calibrant.calibration.regression import changes
    from calibrant.storage.runs.resolve import open_pair

    if not 0 <= margin < 1:
        raise InputError(f"margin is {margin}; give a fraction from 0 to below 1")
    if max_error is not None and not 0 < max_error < 1:
        raise InputError(f"max_error is {max_error}; give a fraction between 0 and 1 (10% is 0.1)")
    before, after, scoring = open_pair(old, new, store, which, method, oos_rate)
    found, meeting = changes(before, after, scoring, margin, max_error)
    return frame_of(list(map(asdict, found)), dict.fromkeys([*meeting.notes, *meeting.about_intents]))
