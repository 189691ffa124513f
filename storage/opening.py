"""What commands call OUTPUTS, an .npz file or a run in a store, with what is asked of it now."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from calibrant.calibration.candidates import SELECTORS, Candidates
from calibrant.deploy.checking import Exported
from calibrant.deploy.manifest import MANIFEST
from calibrant.deploy.writer import Origin, SavedModel
from calibrant.errors import InputError, unknown_name
from calibrant.files.table import TABLE_SUFFIXES
from calibrant.models.checkpoints.folders import locate
from calibrant.models.checkpoints.source import inspect_model
from calibrant.models.formats import ModelRecord
from calibrant.outputs.npz import read_npz
from calibrant.signals import REFERENCE
from calibrant.storage.saved_runs import SavedRun
from calibrant.storage.store import Store

Location = str | Path

_LEAST = {"oos_rate": 0, "max_error": 1e-6, "confidence": 0.5, "max_reject": 0, "accept_at": 1e-9}
_BEYOND_EMBEDDINGS = ("texts", "mean_embeddings", "tokens_per_word", REFERENCE)


def open_outputs(name: Location, store: Location | None, which: Mapping[str, Any], **asked: float | None) -> Candidates:
    """`which` chooses among a run's checkpoints. `asked` has fields of `Spec` that overrule the run's, or None."""
    for key in which.keys() - SELECTORS:
        raise unknown_name("argument", key, SELECTORS)
    given: dict[str, Any] = {key: value for key, value in asked.items() if value is not None}
    for key, value in given.items():
        if not _LEAST[key] <= value < 1:
            raise InputError(f"{key} is {value}; give a fraction from {_LEAST[key]:g} to below 1 (22% is 0.22)")
    if given.keys() >= {"accept_at", "max_error"}:
        raise InputError("--accept-at is a threshold of your own and --max-error finds one; give only one of them")
    path = Path(name).expanduser()
    if path.is_file() and path.suffix.lower() in TABLE_SUFFIXES:
        raise InputError(
            f"{path} holds data, not a model's outputs; pass it to `calibrant run --data` or `--predictions`, "
            "then name that run"
        )
    if path.is_file():
        source, warnings = read_npz(path)
        candidates = Candidates(str(name), source, warnings=[f"warning: {each}" for each in warnings])
    elif path.suffix.lower() == ".npz":
        raise InputError(f"there is no file {path}; correct the path")
    else:
        candidates = SavedRun.named(Store(store).open(), str(name), which)
    if "accept_at" in given:
        given["max_error"] = None
    candidates.defaults = replace(candidates.defaults, **given)
    candidates.scoring = replace(candidates.scoring, oos_rate=candidates.defaults.oos_rate or None)
    return candidates


def open_for_export(
    name: Location,
    store: Location | None,
    which: Mapping[str, Any],
    max_length: int | None,
    embeddings_only: bool,
    **asked: float | None,
) -> tuple[Candidates, Origin]:
    """As `open_outputs`, with what made the outputs. For a file that is `which["model"]`, if it is given."""
    candidates = open_outputs(name, store, which, **asked)
    given = {key for key, value in asked.items() if value is not None}
    if given == {"oos_rate"}:
        candidates.defaults = replace(candidates.defaults, max_error=None)
    if given & {"confidence", "max_reject"} and not candidates.defaults.decides:
        raise InputError("--confidence and --max-reject describe thresholds, and none is asked for; add --max-error")
    if embeddings_only:
        candidates.source = candidates.source.without(_BEYOND_EMBEDDINGS)
    if isinstance(candidates, SavedRun):
        return candidates, candidates.origin()
    if not which.get("model"):
        return candidates, Origin()
    model, classes = inspect_model(locate(str(which["model"]), Path.cwd())), len(candidates.source.classes.names)
    if len(model.labels or ()) != classes:
        raise InputError(
            f"{which['model']} has no head for these {classes} classes; give the model that made the outputs"
        )
    record = ModelRecord(model.fingerprint, max_length or model.default_length, embedding=model.embedding)
    return candidates, Origin(SavedModel(model.location, record))


def open_pair(
    old: Location, new: Location, store: Location | None, which: Mapping[str, Any], oos_rate: float | None
) -> tuple[Candidates, Candidates]:
    """Two sides to check. A value in `which` is for both, or is a list with one for each."""
    listed = {key: list(value) if isinstance(value, list | tuple) else [value] for key, value in which.items()}
    if wrong := [key for key, values in listed.items() if len(values) not in (1, 2)]:
        raise InputError(f"--{wrong[0]} chooses one checkpoint for both sides, or one for each; give it once or twice")
    before, after = (
        _outputs_or_export(name, store, {key: values[side] for key, values in listed.items()}, oos_rate)
        for name, side in ((old, 0), (new, -1))
    )
    if isinstance(before, Path):
        if isinstance(after, Path):
            raise InputError("exports hold no test rows, so one side must be a run; check each export against that")
        return Exported.on_rows_of(after, before), after
    if isinstance(after, Path):
        return before, Exported.on_rows_of(before, after)
    if not (isinstance(before, SavedRun) and isinstance(after, SavedRun)):
        # Neither may win through a signal that only it saved.
        unshared = before.source.columns ^ after.source.columns
        before.source, after.source = before.source.without(unshared), after.source.without(unshared)
    return before, after


def _outputs_or_export(
    name: Location, store: Location | None, which: Mapping[str, Any], oos_rate: float | None
) -> Candidates | Path:
    """An export is often named after its suite, and that name still means the run."""
    try:
        return open_outputs(name, store, which, oos_rate=oos_rate)
    except InputError:
        if (Path(name).expanduser() / MANIFEST).is_file():
            return Path(name).expanduser().resolve()
        raise
