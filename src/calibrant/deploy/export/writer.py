"""Writes a calibration as an exported folder, whole or not at all."""

import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from calibrant._version import __version__
from calibrant.calibration.calibrate import Calibration
from calibrant.catalogue import CLASSIFIERS, DISTANCES, METHODS, Registry, distance_signal
from calibrant.certificate import Certificate
from calibrant.deploy.export.reference_rows import reference_rows_of
from calibrant.deploy.runtime import manifest as layout
from calibrant.deploy.runtime.manifest import Manifest, Origin, SavedAnswerer
from calibrant.deploy.runtime.predictor import Predictor
from calibrant.distances import NearestNeighbours
from calibrant.errors import InputError
from calibrant.hashing import file_digest
from calibrant.models.formats import format_named
from calibrant.outputs.source import OutputSource, Role
from calibrant.outputs.training_texts import TrainingTexts
from calibrant.plugins.names import PartName, short_name
from calibrant.signals import REFERENCE, Signal

_FOLDERS = {layout.MODEL, layout.REFERENCE_MODEL, layout.ANSWERER}
_SCRATCH = ".calibrant-unfinished-export-"


@contextmanager
def scratch_beside(folder: Path) -> Iterator[Path]:
    """A private folder in which to draft the new export `folder`. Those that killed exports left there are removed."""
    if folder.exists():
        raise _taken(folder)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            with _locked(folder.parent):
                for left in folder.parent.glob(f"{_SCRATCH}*"):
                    with suppress(OSError), _locked(left, fcntl.LOCK_NB):
                        shutil.rmtree(left)
                scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=folder.parent, prefix=_SCRATCH)))
                stack.enter_context(_locked(scratch))
            yield scratch
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise InputError(f"cannot write {folder} ({error.strerror}); give --out another place") from error


def check_code(calibration: Calibration) -> None:
    """An export names its method and its distances, and holds no code. So each must be installed, as it was fitted."""
    parts: list[tuple[Registry[Any], str]] = [(METHODS, calibration.spec.method)]
    parts += [(DISTANCES, signal.distance) for signal in calibration.signals if signal.distance]
    for registry, name in parts:
        if (parsed := PartName.parse(name)).file:
            raise InputError(
                f"the {registry.kind} {parsed.short} is in {parsed.file}, and an export holds no code; put it in a "
                "package with an entry point, as docs/plugins.md shows, or export another --method"
            )
        if parsed.fingerprint and registry.identity(parsed.short) != name:
            raise InputError(f"the plugin {parsed.short} has changed since the run; run the suite again")


def check_kinds(origin: Origin) -> list[str]:
    """The same for a kind of classifier, which may also be in a file. Returns a note for each that is."""
    notes = []
    for name in dict.fromkeys(each.code for each in (origin.answerer.walk() if origin.answerer else ()) if each.code):
        if (parsed := PartName.parse(name)).file:
            notes.append(
                f"An export holds no code, so {parsed.short} answers only where a suite of yours has named it. "
                f"Elsewhere, install a package that has it as the entry point {parsed.short}."
            )
        elif CLASSIFIERS.identity(parsed.short) != name:
            raise InputError(f"the plugin {parsed.short} has changed since the run; run the suite again")
    return notes


def _as_exported(answerer: SavedAnswerer) -> SavedAnswerer:
    """It names an installed kind as it does a method, and one in a file without that file's folder."""
    if not answerer.code:
        return answerer
    name = PartName.parse(answerer.code)
    return replace(answerer, code=str(name._replace(file=Path(name.file).name)) if name.file else name.short)


def write_export(
    folder: Path, scratch: Path, calibration: Calibration, origin: Origin, *, with_texts: bool, with_model: bool
) -> None:
    """Drafts it in `scratch`. Without the model's files, the export still has its fingerprint."""
    source, signals, draft = calibration.source, _with_neighbours(calibration), scratch / "export"
    encoder = origin.separate_reference if any(signal.on == REFERENCE for signal in signals) else None
    draft.mkdir(0o700 if with_texts else 0o777)
    calibration.calibrator.save(draft / layout.CALIBRATOR)
    for position, signal in enumerate(signals):
        source.fitted(signal).save(draft / layout.signal_file(position))
    _write_examples(source, draft / layout.EXAMPLES, with_texts)
    if origin.model or origin.table or origin.answerer or "unreadable" in source.columns:
        source.training_texts.save(draft / layout.TRAINED_ON)
    if fitted_on := calibration.fitted_texts:
        TrainingTexts.of(fitted_on, with_repeats=True).save(draft / layout.FITTED_ON)
    if for_monitor := reference_rows_of(calibration):
        for_monitor.save(draft / layout.REFERENCE_ROWS)
    if origin.answerer:
        _copy_files(origin.answerer, draft)
    files = sorted(path for path in draft.rglob("*") if path.is_file())
    Manifest(
        calibrant=__version__,
        method=calibration.spec.name,
        label_names=source.classes.names,
        signals=tuple(replace(each, distance=each.distance and short_name(each.distance)) for each in signals),
        calibrator_signals=len(calibration.signals),
        thresholds=calibration.certificate,
        model=origin.model.record if origin.model else None,
        sha256={path.relative_to(draft).as_posix(): file_digest(path) for path in files},
        takes_pairs=origin.takes_pairs,
        reference=encoder.record if encoder else None,
        table=origin.answerer.table if origin.answerer else origin.table,
        runtime=origin.runtime,
        text_columns=origin.text_columns,
        probability_floor=origin.probability_floor,
        embeddings_only=source.columns <= {"logits", "embeddings"},
        run=origin.run,
        answerer=origin.answerer and origin.answerer.changed(_as_exported),
    ).write(draft)
    for name, saved in ((layout.MODEL, origin.model if with_model else None), (layout.REFERENCE_MODEL, encoder)):
        if saved:
            format_named(saved.record.kind).copy(saved.folder(), draft / name)
    for part, placed in _places(origin.answerer, draft) if origin.answerer else ():
        if part.model and placed.model:
            format_named(part.model.record.kind).copy(part.model.folder(), Path(placed.model.location))
    _publish(draft, folder)


def _places(answerer: SavedAnswerer, draft: Path) -> Iterator[tuple[SavedAnswerer, SavedAnswerer]]:
    """It and each of its members, as it is now and as the export lays it out."""
    return zip(answerer.walk(), answerer.placed_in(draft / layout.ANSWERER).walk(), strict=True)


def _copy_files(answerer: SavedAnswerer, draft: Path) -> None:
    # The store's own list of an artifact's files stays there.
    ignore = shutil.ignore_patterns("artifact.json")
    for part, placed in _places(answerer, draft):
        if part.folder:
            shutil.copytree(part.folder, str(placed.folder), ignore=ignore, copy_function=shutil.copyfile)


def write_with_thresholds(
    old: Path, manifest: Manifest, thresholds: Certificate, topics: Mapping[str, Any], folder: Path
) -> None:
    """A copy of the export in `old`, whose `manifest` this is, with new thresholds and their traffic's topics."""
    if folder.is_relative_to(old):
        raise InputError(f"{folder} is inside the export, which is never changed; give --out another place")
    with scratch_beside(folder) as scratch:
        (draft := scratch / "export").mkdir(old.stat().st_mode & 0o777 | 0o700)
        for name in {Path(name).parts[0] for name in manifest.sha256} | _FOLDERS:
            if (old / name).exists():
                (shutil.copytree if (old / name).is_dir() else shutil.copy)(old / name, draft / name)
        (draft / layout.TOPICS).unlink(missing_ok=True)
        (draft / layout.TOPICS).write_text(json.dumps(topics), "utf-8")
        sha256 = {**manifest.sha256, layout.TOPICS: file_digest(draft / layout.TOPICS)}
        replace(manifest, calibrant=__version__, thresholds=thresholds, sha256=sha256).write(draft)
        # It checks the copies against the manifest, since `old` may have been replaced meanwhile.
        Predictor(draft, load_models=False)
        _publish(draft, folder)


def _publish(draft: Path, folder: Path) -> None:
    try:
        draft.rename(folder)
    except OSError as error:
        raise _taken(folder) if folder.exists() else error from None


def _taken(folder: Path) -> InputError:
    return InputError(f"{folder} already exists; remove it, or give --out a new name")


@contextmanager
def _locked(folder: Path, flags: int = 0) -> Iterator[None]:
    """The system frees the lock when its process dies, which tells a killed export from a slow one."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        yield
    finally:
        os.close(descriptor)


def _with_neighbours(calibration: Calibration) -> tuple[Signal, ...]:
    """Predictions show the nearest training examples even if the method has no use for them."""
    source, signals = calibration.source, calibration.signals
    has_some = any(str(signal.distance).startswith("knn") for signal in signals)
    can_search = "embeddings" in source.columns & source.train_columns
    if has_some or not can_search:
        return signals
    # A few descriptions may be all the training rows that there are.
    rows = sum(int((each.labels >= 0).sum()) for each in source.having(Role.TRAIN))
    return (*signals, distance_signal("knn", {"k": min(rows, NearestNeighbours().k)}))


def _write_examples(source: OutputSource, path: Path, with_texts: bool) -> None:
    for train in source.having(Role.TRAIN):
        inside = (train.labels >= 0).nonzero()[0]
        texts = train.read("texts") if with_texts and train.has_texts else None
        kept = None if texts is None else [texts[row] for row in inside]
        path.write_text(json.dumps({"labels": train.labels[inside].tolist(), "texts": kept}), "utf-8")
