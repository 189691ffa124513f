"""What commands call OUTPUTS, an .npz file or a run in a store, with what is asked of it now."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from calibrant.calibration.candidates import SELECTORS, ModelOutputs
from calibrant.calibration.contenders import Contender
from calibrant.calibration.figures import Scoring
from calibrant.calibration.spec import split_errors
from calibrant.deploy.export.rerun import as_made_by, export_as_contender, run_as_contender
from calibrant.deploy.runtime.manifest import MANIFEST, Origin, SavedModel
from calibrant.errors import InputError, unknown_name
from calibrant.files.table import TABLE_SUFFIXES
from calibrant.models.checkpoints.folders import locate
from calibrant.models.checkpoints.source import inspect_model
from calibrant.models.formats import ModelRecord
from calibrant.outputs.columns import FOLD
from calibrant.outputs.npz import NpzFile
from calibrant.outputs.source import Role
from calibrant.signals import REFERENCE
from calibrant.storage.replies import Replies
from calibrant.storage.runs.saved_runs import SavedRun, models_of
from calibrant.storage.store import Store

Location = str | Path

_BEYOND_EMBEDDINGS = ("texts", "mean_embeddings", "tokens_per_word", "unreadable", REFERENCE)
_LEAST = {"oos_rate": 0, "confidence": 0.5, "max_reject": 0, "accept_at": 1e-9}


@dataclass(kw_only=True)
class _FileOutputs(ModelOutputs):
    probability_floor: float | None

    def origin(self) -> Origin:
        return Origin(probability_floor=self.probability_floor)


def open_outputs(
    name: Location, store: Location | None, which: Mapping[str, Any], vouch: bool = False, **asked: Any
) -> "SavedRun | _FileOutputs":
    """`which` chooses among a run's checkpoints. `asked` has fields of `Spec` that overrule the run's, or None."""
    if unknown := which.keys() - SELECTORS:
        raise unknown_name("argument", min(unknown), SELECTORS)
    given = _checked(asked)
    if _is_file(name):
        outputs: SavedRun | _FileOutputs = _read_file(Path(name).expanduser(), which)
    else:
        outputs = SavedRun.named(Store(store).open(), str(name), which)
    if "accept_at" in given or given.get("picked"):
        given.setdefault("max_error", None)
    if isinstance(outputs, SavedRun) and outputs.defaults.max_error is None:
        # Its report has shown the table, so none of that table's errors is known to have been stated beforehand.
        given.setdefault("picked", None)
    by_intent = {} if "accept_at" in given else outputs.defaults.max_error_by_intent
    given["max_error_by_intent"] = by_intent | given.get("max_error_by_intent", {})
    outputs.defaults = replace(outputs.defaults, vouch=vouch or outputs.defaults.vouch, **given)
    outputs.scoring = replace(outputs.scoring, oos_rate=outputs.defaults.oos_rate)
    return outputs


def _checked(asked: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are given, as fields of `Spec` with Python's own numbers."""
    given: dict[str, Any] = {key: float(asked[key]) for key in _LEAST if asked.get(key) is not None}
    for key, value in given.items():
        if not _LEAST[key] <= value < 1:
            raise InputError(f"{key} is {value}; give a fraction from {_LEAST[key]:g} to below 1 (22% is 0.22)")
    if (options := asked.get("max_options")) is not None and (options < 1 or options % 1):
        raise InputError(f"max_options is {options}; give a whole number from 1")
    overall, by_intent = split_errors(asked.get("max_error"))
    if "accept_at" in given and (overall or by_intent or asked.get("picked")):
        raise InputError("--accept-at is a threshold of your own and --max-error finds one; give only one of them")
    more = {"max_error": overall, "max_error_by_intent": by_intent, "max_options": options and int(options)}
    given |= {} if asked.get("picked") is None else {"picked": bool(asked["picked"])}
    return given | {key: value for key, value in more.items() if value}


def several_models(name: Location, store: Location | None, which: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """By name, the `which` of each model that the run has for one dataset. Empty unless there are several."""
    if _is_file(name) or which.keys() - SELECTORS:
        return {}
    models = models_of(Store(store).open(), str(name), which)
    return models if len(models) > 1 else {}


def open_for_export(
    name: Location,
    store: Location | None,
    which: Mapping[str, Any],
    max_length: int | None,
    embeddings_only: bool,
    vouch: bool,
    **asked: Any,
) -> tuple[ModelOutputs, Origin]:
    """As `open_outputs`, with what made the outputs. For a file that is `which["model"]`, if it is given."""
    model = which.get("model") if _is_file(name) else None
    outputs = open_outputs(name, store, {**which, "model": None} if model else which, vouch, **asked)
    given = _checked(asked).keys()
    if given == {"oos_rate"}:
        outputs.defaults = replace(outputs.defaults, max_error=None)
    if (needless := sorted(given - {"oos_rate"})) and not outputs.defaults.decides:
        what = "a bound by intent" if needless[0] == "max_error_by_intent" else f"--{needless[0].replace('_', '-')}"
        raise InputError(f"{what} describes thresholds, and none is asked for; add --max-error, as in --max-error 0.1")
    origin = outputs.origin()
    if model:
        claimed = _claimed_model(outputs, str(model), max_length)
        origin = replace(origin, model=claimed)
        if outputs.source.having(Role.FIT)[0].has_texts:
            outputs.source = as_made_by(outputs.source, claimed, origin.probability_floor is not None)
            origin = replace(origin, takes_pairs=False)
        elif outputs.defaults.max_error is not None and not vouch:
            raise InputError(
                f"{name} has no texts on which to check that {model} made it; save validation_texts too, or if you "
                "are sure of the model, its classes' order and --max-length, add --vouch"
            )
    if embeddings_only and FOLD in outputs.source.columns:
        raise InputError("a combination answers from texts, with all of its members; drop --embeddings-only")
    if embeddings_only:
        outputs.source = outputs.source.without(_BEYOND_EMBEDDINGS)
    return outputs, origin


def _is_file(name: Location) -> bool:
    return Path(name).expanduser().is_file() or Path(name).suffix.lower() == ".npz"


def _read_file(path: Path, which: Mapping[str, Any]) -> _FileOutputs:
    if path.suffix.lower() in TABLE_SUFFIXES:
        raise InputError(
            f"{path} holds data, not a model's outputs; pass it to `calibrant run --data` or `--predictions`, "
            "then name that run"
        )
    if not path.is_file():
        raise InputError(f"there is no file {path}; correct the path")
    for key in (key for key, value in which.items() if value is not None):
        seeds = f"; for seeds, run a suite with `models: [{{outputs: {path.name}}}]`" if key == "seed" else "; drop it"
        raise InputError(f"--{key} chooses among a run's checkpoints, and {path.name} is one model's outputs{seeds}")
    file = NpzFile.read(path)
    warnings = [f"warning: {each}" for each in file.warnings]
    return _FileOutputs(str(path), file.source(), warnings=warnings, probability_floor=file.probability_floor)


def _claimed_model(outputs: ModelOutputs, location: str, max_length: int | None) -> SavedModel:
    model, classes = inspect_model(locate(location, Path.cwd())), len(outputs.source.classes.names)
    if model.head is None or len(model.head.labels) != classes:
        raise InputError(f"{location} has no head for these {classes} classes; give the model that made the outputs")
    record = ModelRecord(model.fingerprint, max_length or model.default_length, embedding=model.embedding)
    return SavedModel(model.location, record)


def open_pair(
    old: Location, new: Location, store: Location | None, which: Mapping[str, Any], method: str, oos_rate: float | None
) -> tuple[Contender, Contender, Scoring]:
    """Two sides to check, and how to score them. A value in `which` is for both, or is a list with one for each."""
    listed = {key: list(value) if isinstance(value, list | tuple) else [value] for key, value in which.items()}
    if wrong := [key for key, values in listed.items() if len(values) not in (1, 2)]:
        raise InputError(f"--{wrong[0]} chooses one checkpoint for both sides, or one for each; give it once or twice")

    def side(name: Location, at: int) -> SavedRun | _FileOutputs | Path:
        # Beside a run, the choice of checkpoint is not meant for a file.
        is_for_other = _is_file(name) and not (_is_file(old) and _is_file(new))
        try:
            chosen = {} if is_for_other else {key: values[at] for key, values in listed.items()}
            return open_outputs(name, store, chosen, oos_rate=oos_rate)
        except InputError:
            # An export is often named after its suite, and that name still means the run.
            if (Path(name).expanduser() / MANIFEST).is_file():
                return Path(name).expanduser().resolve()
            raise

    sides = side(old, 0), side(new, -1)
    if not (runs := [each for each in sides if not isinstance(each, Path)]):
        raise InputError("exports hold no test rows, so one side must be a run; check each export against that")
    if not all(isinstance(each, SavedRun) for each in runs):
        # Neither may win through a signal that only it saved.
        unshared = runs[0].source.columns ^ runs[-1].source.columns
        for each in runs:
            each.source = each.source.without(unshared)
    replies = next((Replies(each.store.root) for each in runs if isinstance(each, SavedRun)), None)
    before, after = (
        export_as_contender(each, replies)
        if isinstance(each, Path)
        else run_as_contender(each, method, each.origin, replies)
        for each in sides
    )
    return before, after, runs[-1].scoring
