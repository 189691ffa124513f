"""Calibrates for the runtime that an export ships with. A converted model has its own logits and distances."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, cast, get_args

import numpy as np

from calibrant.calibration.calibrate import Calibration, calibrate
from calibrant.calibration.candidates import Candidate, Candidates
from calibrant.deploy.gains import Conversion, side_by_side
from calibrant.deploy.manifest import MODEL, REFERENCE_MODEL, Runtime
from calibrant.deploy.rerun import Runner, rerun
from calibrant.deploy.writer import Origin, SavedModel
from calibrant.errors import InputError, unknown_name
from calibrant.models.formats import Example
from calibrant.outputs.source import Role
from calibrant.signals import REFERENCE

_TYPICAL_ROWS = 64


class Shipped(NamedTuple):
    calibration: Calibration
    origin: Origin
    # None for torch.
    conversion: Conversion | None


def runtime_named(name: str) -> Runtime:
    if name not in get_args(Runtime):
        raise unknown_name("runtime", name, get_args(Runtime))
    return cast(Runtime, name)


@contextmanager
def calibrated_for(
    runtime: Runtime, candidates: Candidates, candidate: Candidate, origin: Origin, beside: Path
) -> Iterator[Shipped]:
    """Converted models last as long as the block, in a hidden folder within `beside`."""
    with_torch = candidates.calibrate(candidate)
    if runtime == "torch":
        yield Shipped(with_torch, origin, None)
        return
    # A method that only ranks is refused before the long work.
    _ = with_torch.calibrator
    uses_reference = any(signal.on == REFERENCE for signal in with_torch.signals)
    originals = {MODEL: origin.model, REFERENCE_MODEL: origin.reference if uses_reference else None}
    if not any(originals.values()):
        raise InputError(
            "a table of predictions has no model to convert, and this export needs no torch as it is; drop --runtime"
            if origin.table
            else f"--runtime {runtime} converts the model that made {candidates.name}; name it with --model"
        )
    from calibrant.models.onnx.convert import convert

    typical = _typical_examples(candidates, with_torch)
    beside.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=beside, prefix=".calibrant-") as scratch:
        runners = {}
        for name, saved in originals.items():
            if saved:
                record = convert(saved.folder(), saved.record, Path(scratch, name), typical, runtime == "onnx-int8")
                runners[name] = Runner(SavedModel(str(Path(scratch, name)), record))
        model, reference = runners.get(MODEL), runners.get(REFERENCE_MODEL)
        calibration = calibrate(rerun(candidates, model, reference), with_torch.spec)
        torch_runners = [Runner(saved) for saved in originals.values() if saved]
        conversion = side_by_side(runtime, (with_torch, torch_runners), (calibration, [*runners.values()]), typical)
        converted = replace(
            origin, model=model.saved if model else None, reference=reference.saved if reference else None
        )
        yield Shipped(calibration, replace(converted, runtime=runtime), conversion)


def _typical_examples(candidates: Candidates, calibration: Calibration) -> list[Example]:
    """Some of the fitting rows. They shape the int8 model, so no certifying or test row may be among them."""
    examples = [each for rows in candidates.source.having(Role.FIT, Role.CERTIFY) for each in candidates.examples(rows)]
    chosen = np.random.default_rng(0).permutation(np.flatnonzero(calibration.partition.fitting))[:_TYPICAL_ROWS]
    return [examples[row] for row in chosen]
