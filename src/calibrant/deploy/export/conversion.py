"""Calibrates for the runtime that an export ships with. A converted model has its own logits and distances."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast, get_args

import numpy as np

from calibrant.arrays import Integers
from calibrant.calibration.calibrate import Calibration, calibrate
from calibrant.deploy.export.rerun import CachedModel, rerun
from calibrant.deploy.runtime.answerers import open_answerer
from calibrant.deploy.runtime.manifest import Origin, Runtime, SavedModel
from calibrant.errors import InputError, unknown_name
from calibrant.models.formats import Example, format_named
from calibrant.outputs.source import TEST, Role
from calibrant.signals import REFERENCE

_TYPICAL_ROWS = 64


@dataclass(frozen=True)
class RuntimeFigures:
    """What a model and its reference encoder come to with one runtime."""

    megabytes: float
    # On the in-scope test rows; None if there are none.
    accuracy: float | None
    # Of test traffic; None without a threshold.
    accepted: float | None


@dataclass(frozen=True)
class Conversion:
    """Each side has its own fit and thresholds. `changed_labels` is the share of in-scope test rows that differ."""

    runtime: str
    torch: RuntimeFigures
    converted: RuntimeFigures
    changed_labels: float | None

    def described(self) -> Iterator[str]:
        was, now = self.torch, self.converted
        yield f"With {self.runtime}, the weights take {now.megabytes:,.1f} MB against {was.megabytes:,.1f} with torch."
        if self.changed_labels is not None:
            changed = f"{self.changed_labels:.1%} of the labels changed"
            yield f"Accuracy: {now.accuracy:.1%} against {was.accuracy:.1%}; {changed}."
        if now.accepted is not None:
            yield f"Accepted: {now.accepted:.1%} against {was.accepted or 0:.1%}."


def runtime_named(name: str) -> Runtime:
    if name not in get_args(Runtime):
        raise unknown_name("runtime", name, get_args(Runtime))
    return cast(Runtime, name)


def converted(
    runtime: Runtime, with_torch: Calibration, origin: Origin, scratch: Path
) -> tuple[Calibration, Origin, Conversion]:
    """Converts the models into `scratch`, and fits and certifies the method again on what they give."""
    # A method that only ranks is refused before the long work.
    _ = with_torch.calibrator
    uses_reference = any(signal.on == REFERENCE for signal in with_torch.signals)
    originals = list(dict.fromkeys(filter(None, [*origin.models, origin.reference if uses_reference else None])))
    if not originals:
        raise InputError(
            f"--runtime {runtime} converts a model, and this export would hold none; drop --runtime, or for saved "
            "outputs name the model with --model"
        )
    from calibrant.models.onnx.convert import convert

    typical, is_int8 = _typical_examples(with_torch), runtime == "onnx-int8"
    new = {
        saved: SavedModel(str(folder), convert(saved.folder(), saved.record, folder, typical, is_int8))
        for saved, folder in ((saved, scratch / f"model-{at}") for at, saved in enumerate(originals))
    }

    def of(saved: SavedModel | None) -> SavedModel | None:
        return new.get(saved) if saved else None

    answerer = origin.answerer and origin.answerer.changed(lambda each: replace(each, model=of(each.model)))
    origin = replace(origin, model=of(origin.model), reference=of(origin.reference), answerer=answerer, runtime=runtime)
    opened = {saved: CachedModel(saved) for saved in new.values()}
    model, reference = (opened[each] if each else None for each in (origin.model, origin.reference))
    maker = open_answerer(answerer) if answerer and answerer.models else model
    calibration = calibrate(rerun(with_torch.source, maker, reference), with_torch.spec)
    was, now = _test_answers(with_torch), _test_answers(calibration)
    changed = None if was is None or now is None else float((was != now).mean())
    before, after = _figures(with_torch, originals), _figures(calibration, new.values())
    return calibration, origin, Conversion(runtime, before, after, changed)


def _typical_examples(calibration: Calibration) -> list[Example]:
    """Some of the fitting rows. They shape the int8 model, so no certifying or test row may be among them."""
    examples = [each for rows in calibration.source.having(Role.FIT, Role.CERTIFY) for each in rows.examples()]
    chosen = np.random.default_rng(0).permutation(np.flatnonzero(calibration.partition.fitting))[:_TYPICAL_ROWS]
    return [examples[row] for row in chosen]


def _figures(calibration: Calibration, models: Iterable[SavedModel]) -> RuntimeFigures:
    files = [path for saved in models for path in format_named(saved.record.kind).files(saved.folder())]
    test, certificate = calibration.source.named(TEST), calibration.certificate
    return RuntimeFigures(
        megabytes=sum(path.stat().st_size for path in files) / 1e6,
        accuracy=float(np.mean(_test_answers(calibration) == test.labels)) if test else None,
        accepted=certificate.test_accepted if certificate and certificate.accept_at is not None else None,
    )


def _test_answers(calibration: Calibration) -> Integers | None:
    test = calibration.source.named(TEST)
    return calibration.method.predict(test.read("logits")) if test else None
