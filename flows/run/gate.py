"""Compares a run with its suite's baseline, as `calibrant check` compares two models."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from itertools import chain, cycle
from operator import itemgetter
from statistics import mean
from typing import Any, Literal

from calibrant.calibration.regression import Change, changes
from calibrant.calibrators import TopLabelCalibrator
from calibrant.catalogue import METHODS
from calibrant.deploy.export.rerun import run_as_contender
from calibrant.errors import InputError, Problem, RunError, describe_failure
from calibrant.storage.replies import Replies
from calibrant.storage.results.database import connect_to_runs
from calibrant.storage.results.tables import append
from calibrant.storage.runs.history import baseline_for
from calibrant.storage.runs.saved_runs import CheckpointRecord, Row, SavedRun, checkpoints_of
from calibrant.storage.store import Store
from calibrant.suites.schema import Suite

_DEFAULT_METHOD = "dac_plus"
_REPEAT = itemgetter("seed", "split_seed")
_MODEL = ("dataset", "model", "training")

Verdict = Literal["worse", "unsettled", "not_worse", "unchanged", "not_compared"]
# A model's seeds, as rows of `checkpoints_of`, by its dataset, name and training.
_Models = dict[tuple[str, ...], list[Row]]


def apply_gate(store: Store, suite: Suite, run_id: str) -> list[Problem]:
    """For a run that has ended, records each model's check, and a problem for each that did not pass."""
    if (baseline := baseline_for(store, suite.name, run_id)) in (None, run_id):
        return []
    checks, tolerance = [], suite.regression_tolerance
    with connect_to_runs(store) as connection:
        old, new = _models_of(connection, str(baseline)), _models_of(connection, run_id)
        open_run = partial(SavedRun.of, store, connection)
        for key, seeds in new.items():
            try:
                pairs = _pairs(_like(key, old, new), seeds)
                by_seed, notes = zip(*(_compare(open_run, *pair, tolerance) for pair in pairs), strict=True)
                outcome, detail = judge(list(by_seed))
                detail = ". ".join(each.removesuffix(".") for each in (detail, *notes[0]))
            except (InputError, RunError) as error:
                outcome, detail = "not_compared", describe_failure(error).partition(";")[0]
            model = dict(zip(_MODEL, key, strict=True))
            checks.append(model | {"baseline_run_id": baseline, "outcome": outcome, "detail": detail})
    problems = [_problem(check, run_id) for check in checks if check["outcome"] not in ("not_worse", "unchanged")]
    append(store, "baseline_checks", run_id, checks)
    append(store, "problems", run_id, list(map(asdict, problems)))
    return problems


def judge(by_seed: list[list[Change]]) -> tuple[Verdict, str]:
    """A model's outcome from each seed's changes, and the figures behind it in words. Most seeds must agree."""
    if losses := list(_losses(by_seed, {"worse"})):
        return "worse", "; ".join(losses)
    if losses := list(_losses(by_seed, {"worse", "unsettled"})):
        return "unsettled", "; ".join(losses)
    moves = [_move(each) for each in _by_metric(chain(*by_seed)).values()]
    return "not_worse" if moves else "unchanged", "; ".join(moves)


def _problem(check: Row, run_id: str) -> Problem:
    subject = "/".join(check[key] for key in _MODEL if check[key] not in ("standard", "as_is"))
    accept, detail = f"`calibrant baseline {run_id}` makes this run the baseline", check["detail"]
    worse = f"worse than run {check['baseline_run_id']}: {detail}"
    if check["outcome"] == "worse":
        return Problem("regression", subject, f"{worse}. If that is meant, {accept}")
    if check["outcome"] == "unsettled":
        return Problem("unsettled", subject, f"perhaps {worse}. More test rows would settle it, or {accept}")
    return Problem("unsettled", subject, f"not compared with the baseline, as {detail}; {accept}")


def _models_of(connection: Any, run_id: str) -> _Models:
    models: _Models = {}
    for row in checkpoints_of(connection, run_id):
        models.setdefault(tuple(row[key] for key in _MODEL), []).append(row)
    return models


def _like(key: tuple[str, ...], old: _Models, new: _Models) -> list[Row]:
    """The same model in the baseline, or else the only one of that dataset which this run no longer has."""
    if key in old:
        return old[key]
    replaced = [seeds for other, seeds in old.items() if other[0] == key[0] and other not in new]
    if len(replaced) != 1:
        raise InputError("it has no such model")
    return replaced[0]


def _pairs(old: list[Row], new: list[Row]) -> list[tuple[Row, Row]]:
    """Seed with seed, so that adding a seed changes nothing. Only when none is shared do different seeds meet."""
    shared = [(before, after) for before in old for after in new if _REPEAT(before) == _REPEAT(after)]
    return shared or list(zip(cycle(old), new, strict=False))


def _compare(
    open_run: Callable[[Row], SavedRun], old: Row, new: Row, tolerance: float
) -> tuple[list[Change], Sequence[str]]:
    """The changes, and in words how the two differ in their intents."""
    old_cells, new_cells = ({c.key for c in CheckpointRecord.from_json(row["record"]).cells} for row in (old, new))
    if old_cells == new_cells:
        return [], ()
    before, after = open_run(old), open_run(new)
    method = _shared_method(before, after)
    was, now = (run_as_contender(run, method, run.origin, Replies(run.store.root)) for run in (before, after))
    found, meeting = changes(was, now, after.scoring, tolerance)
    return found, meeting.about_intents


def _shared_method(before: SavedRun, after: SavedRun) -> str:
    """The one that `export` takes by default, or else the last in the suite that gives confidences."""
    earlier = {cell.method for cell in before.cells}
    cells = [cell for cell in after.cells if issubclass(METHODS.get(cell.spec.method), TopLabelCalibrator)]
    shared = [cell.method for cell in cells if cell.method in earlier] or ["uncalibrated"]
    return _DEFAULT_METHOD if _DEFAULT_METHOD in shared else shared[-1]


def _losses(by_seed: list[list[Change]], verdicts: set[str]) -> Iterator[str]:
    """In words, each figure that has one of these verdicts for more than half of the seeds."""
    for found in _by_metric(change for change in chain(*by_seed) if change.verdict in verdicts).values():
        if len(found) > len(by_seed) / 2:
            unpaired = "" if found[0].paired else ", unpaired"
            interval = f"by {100 * found[0].low:.1f} to {100 * found[0].high:.1f} points{unpaired}"
            detail = interval if len(by_seed) == 1 else f"for {len(found)} of {len(by_seed)} seeds"
            yield f"{_move(found)} ({detail})"


def _by_metric(found: Iterable[Change]) -> dict[str, list[Change]]:
    by_metric: dict[str, list[Change]] = defaultdict(list)
    for change in found:
        by_metric[change.metric].append(change)
    return by_metric


def _move(of_seeds: list[Change]) -> str:
    old, new = (100 * mean(getattr(change, side) for change in of_seeds) for side in ("old", "new"))
    return f"{of_seeds[0].title} went from {old:.1f} to {new:.1f}"
