"""Stages: measure a signal on a checkpoint's outputs; fit one method, and score it on every evaluation set."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from calibrant.arrays import Floats
from calibrant.calibration.calibrate import calibrate, scoring_for
from calibrant.calibration.choice import held_out_auroc, held_out_brier
from calibrant.calibration.figures import Scoring, reliability_bins, undefined_metrics
from calibrant.calibration.spec import Spec
from calibrant.calibrators import Calibrator, Detector, TopLabelCalibrator
from calibrant.catalogue import METHODS, METRICS
from calibrant.errors import InputError
from calibrant.estimator import Estimator
from calibrant.outputs.fitted_signal import FittedSignal
from calibrant.outputs.source import Role, RowSet
from calibrant.plugins.names import PartName
from calibrant.signals import Signal
from calibrant.storage.artifacts import Ref
from calibrant.storage.results import cell_files
from calibrant.storage.results.tables import shared_path
from calibrant.storage.runs.run_outputs import INDEX_FILE, RunOutputs, StoredRows
from calibrant.tasks.step import Step, StepContext

_ROWS_TO_TRY = 200


@dataclass(frozen=True)
class Index(Step):
    """Fits a distance on the training rows of `run_outputs`, and measures each of its other sets."""

    stage = "index"
    role = "GPU"
    run_outputs: RunOutputs
    signal: Signal

    @property
    def parts(self) -> list[str | None]:
        return [self.signal.distance]

    @property
    def measured(self) -> list[StoredRows]:
        return [rows for rows in self.run_outputs.sets if rows.role is not Role.TRAIN]

    @property
    def inputs(self) -> list[Ref]:
        sets = self.run_outputs.sets
        read = [*(rows.artifact_with(self.signal.on) for rows in sets), *(rows.outputs for rows in self.measured)]
        return [*(rows.texts.ref for rows in sets), *read]

    @property
    def outputs(self) -> list[Ref]:
        values = self.run_outputs.values_of(self.signal, *self.measured)
        return list(dict.fromkeys([self.run_outputs.index_of(self.signal), *values]))

    @property
    def settings(self) -> dict[str, Any]:
        train = self.run_outputs.train
        parameters = FittedSignal.unfitted(self.signal).estimator.get_params()
        return {"rows": train and train.texts.size, "on": self.signal.on, **parameters}

    def run(self, context: StepContext) -> None:
        source = self.run_outputs.open(context.artifacts, context.device)

        def fit(folder: Path) -> None:
            (train,) = source.having(Role.TRAIN)
            fitted = FittedSignal.unfitted(self.signal)
            fitted.fit(train.read, train.labels, len(source.classes.names), source.vocabulary)
            fitted.save(folder / INDEX_FILE)
            if PartName.parse(str(self.signal.distance)).fingerprint:
                vectors = train.read(self.signal.on)[:_ROWS_TO_TRY]
                _check_saved(fitted.estimator, folder / INDEX_FILE, lambda distance: distance.measure(vectors))

        def measure(rows: RowSet | None, folder: Path) -> None:
            assert rows is not None
            values, nearest = source.fitted(self.signal).measure(rows.read)
            np.save(folder / "distances.npy", values)
            if nearest is not None:
                np.save(folder / "nearest.npy", nearest)

        context.artifacts.ensure(self.run_outputs.index_of(self.signal), fit)
        for done, rows in enumerate(self.measured):
            context.report(done / len(self.measured))
            (values,) = self.run_outputs.values_of(self.signal, rows)
            context.artifacts.ensure(values, partial(measure, source.named(rows.name)))


@dataclass(frozen=True)
class Calibrate(Step):
    """Fits and scores one method. An ablation keeps no predictions, and is no candidate in the choice of method."""

    stage = "calibrate"
    artifact_kind = "cell"
    version = 9
    run_outputs: RunOutputs
    spec: Spec
    scoring: Scoring
    is_ablation: bool

    @property
    def _only_ranks(self) -> bool:
        return not isinstance(self.unfitted(), TopLabelCalibrator)

    def unfitted(self) -> Detector:
        return self.spec.unfitted(self.run_outputs.columns, self.run_outputs.sampling.is_traffic)

    @property
    def parts(self) -> list[str | None]:
        return [self.spec.method, self.spec.distance.distance, *self.scoring.metrics]

    @property
    def metrics(self) -> tuple[str, ...]:
        """Those of the suite's further metrics that the method can be scored by."""
        return self.scoring.metrics if self.scoring.metrics and isinstance(self.unfitted(), Calibrator) else ()

    @cached_property
    def signals(self) -> tuple[Signal, ...]:
        return self.spec.signals(self.unfitted(), self.run_outputs.columns, self.run_outputs.train_columns)

    @cached_property
    def measured(self) -> list[StoredRows]:
        """The sets whose outputs it reads. Of the others it needs only the texts and labels."""
        unread = (Role.TRAIN,) if self.spec.decides else (Role.TRAIN, Role.CERTIFY)
        return [rows for rows in self.run_outputs.sets if rows.role not in unread]

    def key_parts(self) -> tuple[object, ...]:
        outputs, unfitted = self.run_outputs, self.unfitted()
        identity, scoring = METHODS.identity(self.spec.method), _fields_of(self.scoring)
        spec = _fields_of(self.spec) | {"method": identity, "options": unfitted.get_params(), "distance": None}
        del scoring["metrics"]
        metrics = sorted(map(METRICS.identity, self.metrics))
        method = identity, type(unfitted).__name__, spec
        rows = self.inputs, [each.name for each in outputs.sets], _fields_of(outputs.sampling), outputs.split_seed
        return method, rows, _fields_of(outputs.classes), scoring, self.is_ablation, *metrics

    @cached_property
    def inputs(self) -> list[Ref]:
        signals = [ref for signal in self.signals for ref in self.run_outputs.values_of(signal, *self.measured)]
        texts = [rows.texts.ref for rows in self.run_outputs.sets]
        return [*texts, *(rows.outputs for rows in self.measured), *signals]

    @property
    def settings(self) -> dict[str, Any]:
        rows = next(each.texts.size for each in self.run_outputs.sets if each.role is Role.FIT)
        return {"rows": rows, "ood_rows": self.spec.ood_size, **self.unfitted().get_params()}

    def build(self, context: StepContext, folder: Path) -> dict[str, Any]:
        # The model may have been trained again, to other weights than those that were certified.
        shared_path(context.store, "certificates", self.ref.key).unlink(missing_ok=True)
        source = self.run_outputs.open(context.artifacts)
        calibration, scoring = calibrate(source, self.spec), scoring_for(source, self.scoring)
        context.report(0.25)
        validation = None if self.is_ablation else held_out_brier(calibration.partition, self.spec)
        ranking = (
            held_out_auroc(calibration.partition, self.spec) if self._only_ranks and not self.is_ablation else None
        )
        context.report(0.5)
        figures, bins = calibration.figures(scoring), reliability_bins(calibration.scored, scoring)
        cell_files.write(folder, self.ref.key, calibration, figures, bins, with_predictions=not self.is_ablation)
        if self.spec.runs_plugin:
            rows = source.sample(source.having(Role.FIT)[0], calibration.signals)
            saved = folder / cell_files.CALIBRATOR_FILE
            _check_saved(calibration.method, saved, lambda method: method.score(rows.logits, rows.distances))
        return {
            "signals": [asdict(signal) for signal in calibration.signals],
            "parameters": cell_files.parameters(calibration.method),
            "notes": [*calibration.method.notes_, *undefined_metrics(figures, self.metrics)],
            "figures": [figure.stored_row() for figure in figures],
            "held_out_brier": None if validation is None else validation.tolist(),
            "held_out_auroc": ranking,
        }


def _check_saved(fitted: Estimator, path: Path, answer: Callable[[Any], Floats]) -> None:
    """Later steps and commands have only the saved copy, and a plugin may have kept some of its state out of that."""
    expected = answer(fitted)
    with suppress(AttributeError):
        if np.allclose(answer(type(fitted).load(path)), expected, rtol=1e-4, equal_nan=True):
            return
    raise InputError(
        f"{type(fitted).__name__} answers otherwise once it is saved and loaded; keep all that it learns in attributes "
        "that end in _, and answer without chance"
    )


def _fields_of(flat: Any) -> dict[str, Any]:
    """`asdict` copies every value, which would be much of the time that a large grid takes to plan."""
    return {each.name: getattr(flat, each.name) for each in fields(flat)}
