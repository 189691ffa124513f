"""What an ONNX export gained and lost beside the torch model."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from calibrant.arrays import Integers
from calibrant.calibration.calibrate import Calibration
from calibrant.deploy.rerun import Runner
from calibrant.models.formats import Example, format_named
from calibrant.outputs.source import TEST

_TIMED_ROWS = 25

# A calibration, and the models that made its outputs.
Side = tuple[Calibration, Sequence[Runner]]


@dataclass(frozen=True)
class RuntimeFigures:
    """The size and time are those of the model and the reference encoder together, without the calibrator."""

    megabytes: float
    # The median for one message at a time, on the machine that exported.
    milliseconds: float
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
        yield (
            f"With {self.runtime}, the weights take {now.megabytes:,.1f} MB against {was.megabytes:,.1f} with torch, "
            f"and {now.milliseconds:,.1f} ms a message against {was.milliseconds:,.1f}."
        )
        if self.changed_labels is not None:
            changed = f"{self.changed_labels:.1%} of the labels changed"
            yield f"Accuracy: {now.accuracy:.1%} against {was.accuracy:.1%}; {changed}."
        if now.accepted is not None:
            yield f"Accepted: {now.accepted:.1%} against {was.accepted or 0:.1%}."


def side_by_side(runtime: str, torch: Side, converted: Side, typical: Sequence[Example]) -> Conversion:
    was, now = (_test_answers(calibration) for calibration, _ in (torch, converted))
    changed = None if was is None or now is None else float((was != now).mean())
    return Conversion(runtime, _figures(*torch, typical), _figures(*converted, typical), changed)


def _figures(calibration: Calibration, runners: Sequence[Runner], typical: Sequence[Example]) -> RuntimeFigures:
    files = [path for each in runners for path in format_named(each.saved.record.kind).files(each.saved.folder())]
    test, certificate = calibration.source.named(TEST), calibration.certificate
    return RuntimeFigures(
        megabytes=sum(path.stat().st_size for path in files) / 1e6,
        milliseconds=1000 * sum(median(_seconds(each, one) for one in typical[:_TIMED_ROWS]) for each in runners),
        accuracy=float(np.mean(_test_answers(calibration) == test.labels)) if test else None,
        accepted=certificate.test_accepted if certificate and certificate.accept_at is not None else None,
    )


def _test_answers(calibration: Calibration) -> Integers | None:
    test = calibration.source.named(TEST)
    return calibration.method.predict(test.read("logits")) if test else None


def _seconds(runner: Runner, example: Example) -> float:
    model = runner.model
    started = time.perf_counter()
    model.outputs([example])
    return time.perf_counter() - started
