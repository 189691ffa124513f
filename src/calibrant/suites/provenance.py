"""A finished run as a suite that runs it again, and the check that what such a suite meets is still the same."""

import io
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from calibrant._version import __version__
from calibrant.catalogue import CLASSIFIERS
from calibrant.errors import Problem
from calibrant.hashing import key_of
from calibrant.plugins.names import PartName, short_name
from calibrant.signals import REFERENCE
from calibrant.storage.runs.history import connect_to_whole_runs, run_named
from calibrant.storage.runs.saved_runs import CheckpointRecord, Row, checkpoints_of
from calibrant.storage.store import Store
from calibrant.suites.schema import Suite

# A checkpoint's dataset, model, training and seeds, with its record.
Checkpoints = Sequence[tuple[Row, CheckpointRecord]]

_MOST_LISTED = 5


def pinned_suite(store: Store, name: str) -> str:
    """As YAML. It comes from the run's rows alone, so none of the run's files is read, and none of its code runs."""
    with connect_to_whole_runs(store) as connection:
        run = run_named(connection, store, name)
        rows = checkpoints_of(connection, run["run_id"])
    settings = json.loads(run["settings"])
    checkpoints = [(row, CheckpointRecord.from_json(row["record"])) for row in rows]
    records = [record for _, record in checkpoints]
    origins = [record.outputs.origin for record in records]
    models = [each for origin in origins for each in (*origin.models, origin.reference) if each]
    on_hub = {each.location: each.commit for each in models if not Path(each.location).is_absolute()}

    commits = settings.get("commits", {}) | {
        location: commit for location, commit in on_hub.items() if commit and not location.endswith(f"@{commit}")
    }
    found = _fingerprints(settings, checkpoints, run["code_version"].partition("+")[0], run["device"])
    pins = ({"commits": commits} if commits else {}) | {"fingerprints": _without_repeats(found)}

    libraries = ", ".join(f"{library} {version}" for library, version in json.loads(run["libraries"]).items())
    notes = [f"Run {run['run_id']} ({run['status']}), by calibrant {run['code_version']}.", f"It had {libraries}."]
    notes += [f"The run did not record the commit of {location}." for location, commit in on_hub.items() if not commit]
    heading = "".join(f"# {' '.join(note.split())}\n" for note in notes)
    return heading + _yaml(_unpinned(_as_written(settings, records))) + _yaml(pins, line_each=True)


def differences(suite: Suite, checkpoints: Checkpoints, device: str) -> Iterator[Problem]:
    """A warning for each of the suite's `fingerprints` that its plan does not match."""
    found = _fingerprints(suite.model_dump(mode="json"), checkpoints, __version__, device)
    for name, pinned in suite.fingerprints.items():
        if found.get(name, pinned) != pinned:
            yield Problem("warning", name, f"it was pinned as {pinned} and is now {found[name]}, so figures may differ")
    if absent := [name for name in suite.fingerprints if name not in found]:
        listed = ", ".join(absent[:_MOST_LISTED]) + (", ..." if absent[_MOST_LISTED:] else "")
        yield Problem(
            "warning", "fingerprints", f"{len(absent)} are of nothing in this run, and were not checked: {listed}"
        )


def _fingerprints(settings: Row, checkpoints: Checkpoints, release: str, device: str) -> dict[str, str]:
    """Of all that decides the figures besides the settings. No name has a folder in it, so files may move."""
    found = {"calibrant": release, "device": device}
    for about, record in checkpoints:
        outputs, model = record.outputs, f"{about['dataset']}/{about['model']}"
        # Saved outputs are data, and a noisy copy follows from its rows and its code.
        is_saved = outputs.origin.model is None
        rows = {each.name: (each.texts.key, is_saved and each.outputs.key) for each in outputs.sets if not each.noise}
        split_seed = settings["split_seed"] if about.get("split_seed") is None else about["split_seed"]
        found[f"data {model}/split-{split_seed}/seed-{about['seed']}"] = key_of(rows, outputs.classes.names)
        if saved := outputs.origin.model:
            found[f"model {about['model']}/{about['training']}"] = saved.record.fingerprint
        if encoder := outputs.origin.reference:
            found["reference_encoder"] = encoder.record.fingerprint
    code = defaultdict(set)
    for part in map(PartName.parse, _texts(settings)):
        if part.fingerprint:
            code[f"code {part._replace(file=part.file and Path(part.file).name).unpinned}"].add(part.fingerprint)
    return found | {name: ",".join(sorted(fingerprints)) for name, fingerprints in code.items()}


def _without_repeats(fingerprints: Mapping[str, str]) -> dict[str, str]:
    """Seeds mostly share their rows, and ways of training their model. The first of them stands for the others."""
    first: dict[tuple[str, str], str] = {}
    for name, fingerprint in fingerprints.items():
        first.setdefault((name.partition("/")[0], fingerprint), name)
    return {name: fingerprints[name] for name in first.values()}


def _as_written(settings: Row, records: Sequence[CheckpointRecord]) -> dict[str, Any]:
    """A run stores every key, filled in. This is the suite that means the same, even if a default later changes."""
    content = _stated(settings) | {
        "datasets": list(map(_dataset, settings["datasets"])),
        "models": list(map(_model, settings["models"])),
        "ablations": [_stated(each) | _parts(each) for each in settings["ablations"]],
    } | _parts(settings)  # fmt: skip
    # Left out, these two depend on each model's kind, and only the records tell whether they were.
    default = Suite.model_fields["methods"].default
    has_default = all(set(default) <= {cell.method for cell in record.cells} for record in records)
    if content["methods"] == default and not has_default:
        del content["methods"]
    if not any(REFERENCE in record.outputs.columns for record in records):
        content.setdefault("reference_encoder", None)
    return {key: value for key, value in content.items() if key not in ("commits", "fingerprints")}


def _stated(section: Row) -> dict[str, Any]:
    return {key: value for key, value in section.items() if value is not None}


def _dataset(dataset: Row) -> dict[str, Any]:
    stated = _stated(dataset) | {"limit": _stated(dataset["limit"])}
    idle = [key for key in ("limit", "shifts") if not stated.get(key)] + ([] if "hub" in stated else ["config"])
    return {key: value for key, value in stated.items() if key not in idle}


def _model(model: Row) -> dict[str, Any]:
    # Up to 0.2, a table was stored with a network's keys too.
    keys = CLASSIFIERS.get("predictions").model_fields if model.get("predictions") else model
    return {key: value for key, value in _stated(model).items() if key in keys}


def _parts(grid: Row) -> dict[str, list[Any]]:
    def written(part: Any) -> Any:
        if isinstance(part, str):
            return part
        is_bare = not part["options"] and part["label"] == short_name(part["name"])
        return part["name"] if is_bare else {"name": part["name"], "label": part["label"], **part["options"]}

    return {axis: list(map(written, grid[axis])) for axis in ("training", "methods", "distances") if grid.get(axis)}


def _texts(value: Any) -> Iterable[str]:
    """Every key and every text in a JSON value."""
    if isinstance(value, dict | list):
        inner = [*value, *value.values()] if isinstance(value, dict) else value
        return [text for each in inner for text in _texts(each)]
    return [value] if isinstance(value, str) else []


def _unpinned(value: Any) -> Any:
    if isinstance(value, dict):
        return {_unpinned(key): _unpinned(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_unpinned, value))
    return PartName.parse(value).unpinned if isinstance(value, str) else value


def _yaml(content: Row, line_each: bool = False) -> str:
    yaml: Any = YAML(typ="safe", pure=True)
    yaml.width, yaml.sort_base_mapping_type_on_output = 10_000, False
    yaml.default_flow_style = False if line_each else None
    yaml.dump(content, text := io.StringIO())
    return text.getvalue()
