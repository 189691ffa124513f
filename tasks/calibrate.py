"""Stage: fit one method on the calibration rows, and score it on every evaluation set."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from calibrant.calibrators import Detector, TopLabelCalibrator
from calibrant.catalogue import METHODS
from calibrant.classes import Classes
from calibrant.decisions.bound import Risk
from calibrant.decisions.thresholds import Judged, certify, report
from calibrant.evaluation.figures import OUT_OF_SCOPE_SET, TEST, Scoring, all_figures, reliability_bins
from calibrant.evaluation.outputs import Outputs, apply_method, fit_method, stack
from calibrant.hashing import key_of
from calibrant.storage import cell_files
from calibrant.storage.artifacts import Artifacts, Ref
from calibrant.storage.texts import TextSet
from calibrant.tasks.embed import Checkpoint
from calibrant.tasks.index import Gauge
from calibrant.tasks.step import Step, Workplace

_VERSION = 2


@dataclass(frozen=True)
class EvalSet:
    name: str
    texts: TextSet
    noise: str | None = None
    level: int | None = None


@dataclass(frozen=True)
class OodSample:
    """The first `size` rows of `blocks`. Samples of several sizes share blocks, and so embeddings."""

    blocks: tuple[TextSet, ...] = ()
    size: int = 0


@dataclass(frozen=True)
class Certification:
    """The risk that thresholds must keep to, and rows that no calibrator was fitted on."""

    risk: Risk
    sets: tuple[TextSet, ...]


@dataclass(frozen=True)
class View:
    """How one method sees a checkpoint's stored outputs."""

    checkpoint: Checkpoint
    classes: Classes
    gauges: tuple[Gauge, ...]

    def refs(self, texts: TextSet) -> list[Ref]:
        return [texts.ref, self.checkpoint.outputs_of(texts), *(gauge.values_of(texts) for gauge in self.gauges)]

    def read(self, artifacts: Artifacts, texts: TextSet) -> Outputs:
        labels = self.classes.columns(texts.labels(artifacts))
        columns = [gauge.read(artifacts, texts) for gauge in self.gauges]
        distances = np.column_stack(columns) if columns else np.empty((len(labels), 0))
        return Outputs(np.array(self.checkpoint.read(artifacts, texts, "logits"), np.float64), labels, distances)


@dataclass(frozen=True)
class Calibrate(Step):
    stage = "calibrate"
    role = "CPU"
    view: View
    method: str
    options: dict[str, Any]
    calibration: TextSet
    ood: OodSample
    shifted: tuple[TextSet, ...]
    eval_sets: tuple[EvalSet, ...]
    scoring: Scoring
    certification: Certification | None
    keeps_predictions: bool

    def unfitted(self) -> Detector:
        return METHODS.get(self.method)(**self.options)

    @property
    def sets(self) -> list[TextSet]:
        fitting = [self.calibration, *self.ood.blocks, *self.shifted]
        certifying = self.certification.sets if self.certification else ()
        return [*fitting, *certifying, *(each.texts for each in self.eval_sets)]

    @cached_property
    def ref(self) -> Ref:
        method = METHODS.identity(self.method), self.unfitted().get_params()
        rows = self.inputs, self.ood.size, len(self.shifted), [each.name for each in self.eval_sets]
        reporting = asdict(self.view.classes), asdict(self.scoring), self.keeps_predictions
        return Ref(
            "cell", key_of(_VERSION, method, rows, reporting, self.certification and asdict(self.certification.risk))
        )

    @property
    def inputs(self) -> list[Ref]:
        return [ref for texts in self.sets for ref in self.view.refs(texts)]

    @property
    def outputs(self) -> list[Ref]:
        return [self.ref]

    @property
    def settings(self) -> dict[str, Any]:
        return {"rows": self.calibration.size, "ood_rows": self.ood.size or None, **self.unfitted().get_params()}

    def run(self, place: Workplace) -> None:
        place.artifacts.ensure(self.ref, partial(self._build, place))

    def _build(self, place: Workplace, folder: Path) -> dict[str, Any]:
        read = partial(self.view.read, place.artifacts)
        rows = stack([read(texts) for texts in (self.calibration, *self.ood.blocks)])
        rows = rows.take(slice(self.calibration.size + self.ood.size))
        method = fit_method(self.unfitted(), rows, [read(texts) for texts in self.shifted])
        method.save(folder / cell_files.CALIBRATOR_FILE)
        scored, predictions = {}, []
        for done, each in enumerate(self.eval_sets):
            place.report(done / len(self.eval_sets) / 2)
            outputs = read(each.texts)
            scored[each.name] = apply_method(method, outputs)
            if self.keeps_predictions:
                nearest = (gauge.nearest(place.artifacts, each.texts) for gauge in self.view.gauges)
                found = next((rows for rows in nearest if rows is not None), None)
                predictions.append(
                    cell_files.predictions(each.name, scored[each.name], outputs, found, self.view.classes.names)
                )
        figures = all_figures(scored, self.scoring, [each.name for each in self.eval_sets if each.noise])
        cell_files.write(folder, self.ref.key, method, figures, reliability_bins(scored, self.scoring), predictions)
        return {
            "method": self.method,
            "signals": [asdict(gauge.signal) for gauge in self.view.gauges],
            "parameters": cell_files.parameters(method),
            "notes": method.notes_,
            "figures": [figure.row() for figure in figures],
            "thresholds": self._thresholds(method, rows, read),
        }

    def _thresholds(
        self, method: Detector, fitted: Outputs, read: Callable[[TextSet], Outputs]
    ) -> dict[str, Any] | None:
        if self.certification is None or not isinstance(method, TopLabelCalibrator):
            return None
        risk = self.certification.risk
        test = [each.texts for each in self.eval_sets if each.name in (TEST, OUT_OF_SCOPE_SET)]
        held_out, tested = (Judged.of(method, stack(list(map(read, sets)))) for sets in (self.certification.sets, test))
        return report(certify(Judged.of(method, fitted), held_out, risk), risk, tested)
