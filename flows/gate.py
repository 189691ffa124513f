"""Compares a run with its suite's baseline, as `calibrant check` compares two models."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from itertools import chain, cycle
from statistics import mean
from typing import Literal

from calibrant.calibration.calibrate import scoring_for
from calibrant.calibration.candidates import SELECTORS
from calibrant.calibration.regression import Change, changes
from calibrant.calibrators import TopLabelCalibrator
from calibrant.catalogue import METHODS
from calibrant.errors import InputError, RunError, describe_failure
from calibrant.flows.planning.plan import Problem
from calibrant.storage.baselines import baseline_for
from calibrant.storage.database import connect, query
from calibrant.storage.saved_runs import SavedRun
from calibrant.storage.store import Store
from calibrant.storage.tables import append
from calibrant.suites.schema import Suite

_CHECKPOINTS = """
SELECT dataset, model, training, seed, list(cell ORDER BY cell) AS cells FROM cell_history
WHERE run_id = ? AND NOT ablation GROUP BY ALL ORDER BY ALL"""
_DEFAULT_METHOD = "dac_plus"


@dataclass(frozen=True)
class _Checkpoint:
    run_id: str
    dataset: str
    model: str
    training: str
    seed: int
    cells: list[str]

    def open(self, store: Store) -> SavedRun:
        return SavedRun.named(store, self.run_id, {key: getattr(self, key) for key in SELECTORS})


# A model's seeds, by its dataset, name and training.
_Models = dict[tuple[str, str, str], list[_Checkpoint]]


@dataclass(frozen=True)
class _Check:
    """A row of the view `baseline_checks`."""

    baseline_run_id: str
    dataset: str
    model: str
    training: str
    outcome: Literal["worse", "not_worse", "unchanged", "not_compared"]
    detail: str


def apply_gate(store: Store, suite: Suite, run_id: str) -> list[Problem]:
    """For a run that has ended, records each model's check, and a problem for each that is worse or not compared."""
    baseline = baseline_for(store, suite.name, run_id)
    checks = [] if baseline is None or baseline == run_id else list(_against(store, suite, baseline, run_id))
    problems = [_problem(check, run_id) for check in checks if check.outcome in ("worse", "not_compared")]
    append(store, "baseline_checks", run_id, list(map(asdict, checks)))
    append(store, "problems", run_id, list(map(asdict, problems)))
    return problems


def _against(store: Store, suite: Suite, baseline: str, run_id: str) -> Iterator[_Check]:
    old, new = _models_of(store, baseline), _models_of(store, run_id)
    for key, seeds in new.items():
        try:
            found = [_compare(store, *pair, suite.regression_tolerance) for pair in _pairs(_like(key, old, new), seeds)]
        except (InputError, RunError) as error:
            yield _Check(baseline, *key, "not_compared", describe_failure(error).partition(";")[0])
            continue
        if losses := list(_losses(found)):
            yield _Check(baseline, *key, "worse", "; ".join(losses))
        else:
            moves = [_move(each) for each in _by_metric(chain(*found)).values()]
            yield _Check(baseline, *key, "not_worse" if moves else "unchanged", "; ".join(moves))


def _problem(check: _Check, run_id: str) -> Problem:
    subject = "/".join(
        each for each in (check.dataset, check.model, check.training) if each not in ("standard", "as_is")
    )
    accept = f"`calibrant baseline {run_id}` makes this run the baseline"
    if check.outcome == "not_compared":
        return Problem("warning", subject, f"not compared with the baseline, as {check.detail}; {accept}")
    message = f"worse than run {check.baseline_run_id}: {check.detail}. If that is meant, {accept}"
    return Problem("regression", subject, message)


def _models_of(store: Store, run_id: str) -> _Models:
    models: _Models = defaultdict(list)
    with connect(store, only_current=True) as connection:
        for row in query(connection, _CHECKPOINTS, run_id):
            models[row["dataset"], row["model"], row["training"]].append(_Checkpoint(run_id, **row))
    return dict(models)


def _like(key: tuple[str, str, str], old: _Models, new: _Models) -> list[_Checkpoint]:
    """The same model in the baseline, or else the only one of that dataset which this run no longer has."""
    if key in old:
        return old[key]
    replaced = [seeds for other, seeds in old.items() if other[0] == key[0] and other not in new]
    if len(replaced) != 1:
        raise InputError("it has no such model")
    return replaced[0]


def _pairs(old: list[_Checkpoint], new: list[_Checkpoint]) -> list[tuple[_Checkpoint, _Checkpoint]]:
    """Seed with seed, so that adding a seed changes nothing. Only when none is shared do different seeds meet."""
    shared = [(before, after) for before in old for after in new if before.seed == after.seed]
    return shared or list(zip(cycle(old), new, strict=False))


def _compare(store: Store, old: _Checkpoint, new: _Checkpoint, tolerance: float) -> list[Change]:
    if old.cells == new.cells:
        return []
    before, after = old.open(store), new.open(store)
    method = _shared_method(before, after)
    was, now = (run.calibrate(run.find(method)) for run in (before, after))
    return changes(was, now, scoring_for(after.source, after.scoring), tolerance)


def _shared_method(before: SavedRun, after: SavedRun) -> str:
    """The one that `export` takes by default, or else the last in the suite that gives confidences."""
    earlier = {cell.method for cell in before.cells}
    cells = [cell for cell in after.cells if issubclass(METHODS.get(cell.spec.method), TopLabelCalibrator)]
    shared = [cell.method for cell in cells if cell.method in earlier] or ["uncalibrated"]
    return _DEFAULT_METHOD if _DEFAULT_METHOD in shared else shared[-1]


def _losses(by_seed: list[list[Change]]) -> Iterator[str]:
    """In words, each figure that is worse for more than half of the seeds."""
    for found in _by_metric(change for change in chain(*by_seed) if change.verdict == "worse").values():
        if len(found) > len(by_seed) / 2:
            interval = f"by {100 * found[0].low:.1f} to {100 * found[0].high:.1f} points"
            detail = interval if len(by_seed) == 1 else f"for {len(found)} of {len(by_seed)} seeds"
            yield f"{_move(found)} ({detail})"


def _by_metric(found: Iterable[Change]) -> dict[str, list[Change]]:
    by_metric: dict[str, list[Change]] = defaultdict(list)
    for change in found:
        by_metric[change.metric].append(change)
    return by_metric


def _move(of_seeds: list[Change]) -> str:
    old, new = (100 * mean(getattr(change, side) for change in of_seeds) for side in ("old", "new"))
    return f"{of_seeds[0].metric} went from {old:.1f} to {new:.1f}"
